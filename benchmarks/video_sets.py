"""The data sets of the video benchmarks, each with its split and its judge."""

import os
import re
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowkit_examples.cnf_video.data import Dataset, open_dataset
from flowkit_examples.cnf_video.recipe import Train
from flowkit_examples.cnf_video.scoring.judge import STEPS, Judge, judge_for
from flowkit_examples.data.split import Split

RUNS = Path("runs", "video-benchmarks")
RECORDINGS = ("digits", "skeletons", "depth")
SPRITES = ("s-dsprites", "c-dsprites", "lpc")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_MHAD_STRIDE = 4


@cache
def prepared(name: str) -> Dataset:
    """Open the set and split it. Its validation clips choose the best weights and the settings."""
    data, held_out = _open(name)
    train, test = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    sources = [data.clips.sources[clip] for clip in train.tolist()]
    rank = {source: index for index, source in enumerate(dict.fromkeys(sources))}
    # UTD-MHAD has 24 training clips of each action, so every eighth would be of three people only.
    every = 11 if name in ("skeletons", "depth") else 8
    aside = torch.tensor([rank[source] % every == 5 for source in sources])
    data.split = Split(train[~aside], train[aside], test)
    return data


@cache
def judge_of(name: str) -> Judge:
    return judge_for(prepared(name), STEPS, RUNS / name, DEVICE)


def _open(name: str) -> tuple[Dataset, Tensor]:
    """Give the set, and a mask of its test clips."""
    if name == "digits":
        return _spoken_digits()
    if name in ("depth", "skeletons"):
        return _mhad(name.removesuffix("s"))
    if name == "lpc":
        data = open_dataset(Train(data=str(folder_of("lpc_sprites"))))
    else:
        data = open_dataset(Train(data=name, size=64, frames=16))
    return data, torch.isin(torch.arange(len(data.lengths)), data.fixed_split().test)


def _spoken_digits() -> tuple[Dataset, Tensor]:
    data = open_dataset(Train(data=str(folder_of("fsdd") / "recordings.zip")))
    digit, speaker, take = zip(
        *(re.findall(r"(\d)_(\w+)_(\d+)\.wav", name)[0] for name in data.clips.names), strict=True
    )
    data.factors = {"speaker": _classes(speaker), "digit": _classes(digit)}
    data.dynamic = ("digit",)
    return data, torch.tensor([int(index) < 5 for index in take])  # The official test set.


def _mhad(signal: str) -> tuple[Dataset, Tensor]:
    with np.load(folder_of("utd_mhad") / f"{signal}.npz") as stored:
        subject, action, trial = (stored[column] for column in ("subject", "action", "trial"))
        path = RUNS / f"{signal}.npz"
        if not path.exists():
            parts = [p[::_MHAD_STRIDE] for p in np.split(stored[signal], stored["offsets"][1:-1])]
            offsets = np.cumsum([0, *map(len, parts)])
            RUNS.mkdir(parents=True, exist_ok=True)
            np.savez(path, **{signal: np.concatenate(parts)}, offsets=offsets)
    data = open_dataset(Train(data=str(path)))
    data.factors = {"subject": _classes(subject), "action": _classes(action)}
    data.dynamic = ("action",)
    return data, torch.from_numpy(trial == 4)


def _classes(values: object) -> Tensor:
    return torch.from_numpy(np.unique(values, return_inverse=True)[1])


def folder_of(name: str) -> Path:
    folder = Path(os.environ.get("FLOWKIT_DATA", ""), name)
    if not folder.is_dir():
        raise SystemExit(f"expected {name}/ in the folder that FLOWKIT_DATA names, got {folder}")
    return folder
