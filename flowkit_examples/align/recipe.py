"""What a run settles of its model and its training, the presets, and the flags of ``train``."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic

from flowkit_examples.align.model import Aligner
from flowkit_examples.data.read.series import Layout
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import Count, Rate, TrainOptions, Weight, Whole, at_most

BUILT_IN = ("beats",)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of ``Aligner``."""

    cells: int = 16
    fixed_ends: bool = False
    stiffness: float = 0.1
    separation: float = 0.1
    jitter: float = 0.15
    passes: int = 1
    refinements: int = 0
    cautious: bool = False
    misfit: Literal["inverse", "variance"] = "inverse"
    channels: int = 0
    length: int = 0
    classes: int = 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: Settings
    steps: int = 400
    batch_size: int = 16
    learning_rate: float = 3e-3

    def build(self) -> Aligner:
        return Aligner(**vars(self.model))


PRESETS = {
    "cautious": Recipe(model=Settings(refinements=2, cautious=True)),
    "refined": Recipe(model=Settings(refinements=1)),
    "plain": Recipe(model=Settings()),
    "paper": Recipe(model=Settings(misfit="variance", separation=0, jitter=0)),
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
    held_out: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    """The share of the series that a hash of their names keeps for the scores."""
    preset: Literal["cautious", "refined", "plain", "paper"] | None = None
    """By default refined with labels, and cautious without. The flags below override it."""
    cells: Annotated[int, pydantic.Field(ge=2, le=256)] | None = None
    """The pieces of a warp. More give finer warps."""
    fixed_ends: bool = False
    """Keep each series' first and last steps in place."""
    stiffness: Weight | None = None
    """The network's cost of stretching time. Raise it if peaks get squeezed."""
    separation: Weight | None = None
    """The reward for keeping classes apart. With 0, warps only fit each class."""
    jitter: Annotated[Weight, at_most(2)] | None = None
    """The strength of the random warps that vary the series in training."""
    passes: Annotated[Count, at_most(8)] | None = None
    """How often the trained network warps a series. A second pass can line up sharp peaks."""
    refinements: Annotated[Whole, at_most(8)] | None = None
    """The least-squares steps towards the templates that follow the network."""
    steps: Count | None = None
    """Raise it for more than a few hundred series."""
    batch_size: Annotated[Count, at_most(4096)] | None = None
    """Over all processes."""
    learning_rate: Rate | None = None
    """Adam's peak rate."""

    def check(self) -> None:
        if self.held_out and self.split:
            raise InputError("expected --held-out or --split, got both; leave one out")
