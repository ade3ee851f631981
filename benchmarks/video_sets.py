"""The data sets of the video benchmarks, each with its split and its judge."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowkit_examples.cnf_video.dataset import Dataset, Reading, open_dataset
from flowkit_examples.cnf_video.judge import STEPS, Judge, judge_for

RUNS = Path("runs", "video-benchmarks")
RECORDINGS = ("digits", "skeletons", "depth")
SPRITES = ("s-dsprites", "c-dsprites", "lpc")

_MHAD_STRIDE = 4


@dataclass
class Prepared:
    data: Dataset
    train: Tensor
    validation: Tensor
    """These choose the best weights and the settings. Neither model nor judge is fitted to them."""
    test: Tensor
    judge: Judge


@cache
def prepared(name: str) -> Prepared:
    """Open the set, and train its judge or take it from its checkpoint."""
    data, held_out = _open(name)
    train, test = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    sources = [data.clips.sources[clip] for clip in train.tolist()]
    rank = {source: index for index, source in enumerate(dict.fromkeys(sources))}
    # UTD-MHAD has 24 training clips of each action, so every eighth would be of three people only.
    every = 11 if name in ("skeletons", "depth") else 8
    aside = torch.tensor([rank[source] % every == 5 for source in sources])
    judge = judge_for(data, train[~aside], STEPS, RUNS / name, "cpu")
    return Prepared(data, train[~aside], train[aside], test, judge)


def _open(name: str) -> tuple[Dataset, Tensor]:
    """Give the set, and a mask of its test clips."""
    if name == "digits":
        return _spoken_digits()
    if name in ("depth", "skeletons"):
        return _mhad(name.removesuffix("s"))
    if name == "lpc":
        data = open_dataset(str(_folder("lpc_sprites")), Reading())
    else:
        data = open_dataset(name, Reading(size=64, frames=16))
    return data, torch.isin(torch.arange(len(data.lengths)), data.split()[1])


def _spoken_digits() -> tuple[Dataset, Tensor]:
    data = open_dataset(str(_folder("fsdd") / "recordings.zip"), Reading())
    digit, speaker, take = zip(
        *(re.findall(r"(\d)_(\w+)_(\d+)\.wav", name)[0] for name in data.clips.names), strict=True
    )
    data.factors = {"speaker": _classes(speaker), "digit": _classes(digit)}
    data.dynamic = ("digit",)
    return data, torch.tensor([int(index) < 5 for index in take])  # The official test set.


def _mhad(signal: str) -> tuple[Dataset, Tensor]:
    with np.load(_folder("utd_mhad") / f"{signal}.npz") as stored:
        subject, action, trial = (stored[column] for column in ("subject", "action", "trial"))
        path = RUNS / f"{signal}.npz"
        if not path.exists():
            parts = [p[::_MHAD_STRIDE] for p in np.split(stored[signal], stored["offsets"][1:-1])]
            offsets = np.cumsum([0, *map(len, parts)])
            RUNS.mkdir(parents=True, exist_ok=True)
            np.savez(path, **{signal: np.concatenate(parts)}, offsets=offsets)
    data = open_dataset(str(path), Reading())
    data.factors = {"subject": _classes(subject), "action": _classes(action)}
    data.dynamic = ("action",)
    return data, torch.from_numpy(trial == 4)


def _classes(values: object) -> Tensor:
    return torch.from_numpy(np.unique(values, return_inverse=True)[1])


def _folder(name: str) -> Path:
    folder = Path(os.environ.get("FLOWKIT_DATA", ""), name)
    if not folder.is_dir():
        raise SystemExit(f"expected {name}/ in the folder that FLOWKIT_DATA names, got {folder}")
    return folder
