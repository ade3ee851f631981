"""The data sets of the video benchmarks, each with its split, frozen autoencoder and judge."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.cnf_video.codecs import Codec
from flowkit_examples.cnf_video.dataset import Dataset, Reading, Sequences, open_dataset
from flowkit_examples.cnf_video.judge import STEPS, Judge, judge_for
from flowkit_examples.cnf_video.model import APPLICATION, ModelConfig, VideoModel
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.cnf_video.stages import train_codec
from flowkit_examples.cnf_video.train import Train
from flowkit_examples.training.run import training_run

RUNS = Path("runs", "video-benchmarks")
SETS = ("s-dsprites", "c-dsprites", "lpc", "digits", "depth", "skeletons")

_MHAD_STRIDE = 4


@dataclass
class Prepared:
    data: Dataset
    train: Tensor
    test: Tensor
    codec: Codec
    latents: Sequences
    judge: Judge

    def model(self, recipe: Recipe) -> VideoModel:
        model = VideoModel(ModelConfig.fitting(self.data, self.train, recipe))
        model.codec = self.codec
        return model


@cache
def prepared(name: str, validation: bool = False) -> Prepared:
    """Train the set's autoencoder and judge, or take them from their checkpoints.

    With ``validation``, a part of the training clips stands in for the test clips. The autoencoder
    and the judge never see that part, so both splits share them.
    """
    data, held_out = _open(name)
    train, test = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    sources = [data.clips.sources[clip] for clip in train.tolist()]
    rank = {source: index for index, source in enumerate(dict.fromkeys(sources))}
    aside = torch.tensor([rank[source] % 11 == 5 for source in sources])
    train, test = train[~aside], train[aside] if validation else test
    codec, latents = _encoded(data, train, RUNS / name / "codec")
    judge = judge_for(data, train, STEPS, RUNS / name, "cpu")
    return Prepared(data, train, test, codec.requires_grad_(False), latents, judge)


def _encoded(data: Dataset, train: Tensor, out: Path) -> tuple[Codec, Sequences]:
    codec = VideoModel(ModelConfig.fitting(data, train, Recipe())).codec
    path = out / "cache.safetensors"
    if not path.exists():
        with training_run(Train(out=out, resume=out.exists()), APPLICATION) as run:
            run.write_config(model={}, data=data.facts())
            latents = train_codec(codec, data, train, run)
        tensors = codec.state_dict() | {"latents": latents.values}
        files.write_bytes(path, save({name: x.contiguous() for name, x in tensors.items()}))
    tensors = load_file(path)
    latents = Sequences(tensors.pop("latents"), data.lengths[train])
    codec.load_state_dict(tensors)
    return codec.eval(), latents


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
