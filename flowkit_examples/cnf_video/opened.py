"""What every subcommand that uses a finished run shares."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from tyro.conf import Positional

from flowkit_examples.cnf_video.dataset import BUILT_IN, Dataset, Reading, open_dataset
from flowkit_examples.cnf_video.model import APPLICATION, VideoModel, load
from flowkit_examples.cnf_video.train import Train
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored


@dataclass(frozen=True, kw_only=True)
class UsesRun:
    folder: Positional[Path]
    """The run folder that train wrote."""
    data: str | None = None
    """A built-in name or a path, read as in training; by default the run's own test clips."""
    layout: str | None = None
    """The axes of an array, such as NTHWC or TNHW; by default they are inferred."""
    skip_damaged: bool = False
    """Leave out damaged files, naming each, instead of stopping."""
    overwrite: bool = False
    """Replace --out if it exists."""

    @cached_property
    def model(self) -> VideoModel:
        return load(self.folder)

    @cached_property
    def trained(self) -> Train:
        folder = RunFolder(self.folder, APPLICATION)
        with folder.reading("config.json"):
            return from_stored(Train, folder.config()["options"])

    def read(self, data: str | None, frames: int | None) -> tuple[Dataset, Tensor]:
        """Open the data as the model needs it, and say which of its clips are meant."""
        config, trained = self.model.config, self.trained
        own = data is None
        name = trained.data if data is None else data
        reading = Reading(
            frames=config.frames if own or (name in BUILT_IN and not frames) else frames,
            fps=trained.fps,
            crop=trained.crop,
            layout=self.layout or (trained.layout if own else None),
            skip_damaged=self.skip_damaged or (own and trained.skip_damaged),
        )
        known = {} if own else {"step_shape": config.step_shape, "columns": config.columns}
        dataset = open_dataset(name, reading, config.shape, **known)
        dataset.check_fits(config.kind, config.shape, name)
        held_out = own or name in BUILT_IN
        return dataset, dataset.split()[1] if held_out else torch.arange(len(dataset.lengths))
