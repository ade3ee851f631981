"""What a run settles of its model and its training, the presets, and the flags of ``train``."""

from dataclasses import dataclass
from typing import Literal

from flowkit_examples.data.read.series import Layout
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import (
    TrainOptions,
    overridden,
    require_at_most,
    require_positive,
)

BUILT_IN = ("beats",)
_LIMITS = {"cells": 256, "batch_size": 4096, "jitter": 2, "passes": 8, "refinements": 8}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A run stores all of it. Each default is what a run of format 1 meant, so none may change.

    The last three fields are the loop's, and the others are described in ``Aligner``.
    """

    cells: int = 16
    fixed_ends: bool = False
    stiffness: float = 0.1
    separation: float = 0.1
    jitter: float = 0.15
    passes: int = 1
    refinements: int = 0
    misfit: Literal["inverse", "variance"] = "inverse"
    steps: int = 400
    batch_size: int = 16
    learning_rate: float = 3e-3


PRESETS = {
    "refined": Recipe(refinements=1),
    "plain": Recipe(),
    "paper": Recipe(misfit="variance", separation=0.0, jitter=0.0),
}


@dataclass(frozen=True, kw_only=True)
class Train(TrainOptions):
    """Learn to align time series, and write a report.

    Example: flowkit-align train --data heartbeats.csv --out runs/heart
    """

    built_in = BUILT_IN

    data: str = "beats"
    """beats; or a table, an array, a .ts or .arff file, a UCR set's folder or a folder of files."""
    layout: Layout | None = None
    """Whether time runs along the rows or down the columns; by default the file must show it."""
    split: str | None = None
    """A table of names and train, validation or test; by default --held-out decides."""
    held_out: float = 0.0
    """The share of the series that a hash of their names keeps for the scores."""
    preset: Literal["refined", "plain", "paper"] = "refined"
    """A named recipe. The flags below override it."""
    cells: int | None = None
    """The pieces of a warp. More give finer warps."""
    fixed_ends: bool = False
    """Keep each series' first and last steps in place."""
    stiffness: float | None = None
    """The cost of stretching time. Raise it if peaks get squeezed."""
    separation: float | None = None
    """The reward for keeping classes apart. With 0, warps only fit each class."""
    jitter: float | None = None
    """The strength of the random warps that vary the series in training."""
    passes: int | None = None
    """How often the trained network warps a series. A second pass can line up sharp peaks."""
    refinements: int | None = None
    """The least-squares steps towards the nearest template that follow the network."""
    steps: int | None = None
    """Raise it for more than a few hundred series."""
    batch_size: int | None = None
    """Over all processes."""
    learning_rate: float | None = None
    """Adam's peak rate."""

    def check(self) -> None:
        require_positive(self, "passes", "steps", "batch_size", "learning_rate")
        require_positive(self, "stiffness", "separation", "jitter", "refinements", or_zero=True)
        require_at_most(self, _LIMITS)
        if self.cells is not None and self.cells < 2:
            raise InputError(f"expected --cells to be at least 2, got {self.cells}")
        if not 0 <= self.held_out < 1:
            raise InputError(f"expected --held-out from 0 to under 1, got {self.held_out}")
        if self.held_out and self.split:
            raise InputError("expected --held-out or --split, got both; leave one out")

    def recipe(self) -> Recipe:
        return overridden(PRESETS[self.preset], self)
