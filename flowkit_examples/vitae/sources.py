"""What ``--data`` may name, and the flags that say how to read it."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from flowkit_examples.data import read_images
from flowkit_examples.data.listing import existing
from flowkit_examples.data.read.labels import read_labels
from flowkit_examples.data.sets.dsprites import holds_dsprites
from flowkit_examples.data.sets.mnist import holds_mnist
from flowkit_examples.data.split import split
from flowkit_examples.errors import InputError
from flowkit_examples.vitae import datasets
from flowkit_examples.vitae.datasets import ImageSet

BUILT_IN = ("bodies", "dsprites", "mnist")
DEFAULT_LONGEST_SIDE = 256

Crop = Literal["center", "pad", "stretch"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a user's files become images."""

    size: tuple[int, ...] | None = None
    """A side, or a height and a width. None: the commonest size, at most 256 pixels a side."""
    channels: Literal[1, 3] | None = None
    """None: 1 if no image has any colour."""
    crop: Crop = "center"
    """For an image of another shape: keep its middle, add black bars, or distort it."""
    layout: str | None = None
    """The axes of an array, such as NHWC. None: inferred."""
    skip_damaged: bool = False
    """Leave out damaged files, and name them, instead of stopping."""


def open_images(source: str, reading: Reading, labels: Path | None = None) -> ImageSet:
    """Open a built-in set or a path. The paper's sets keep their own size and factors."""
    if (data := _paper_set(source)) is None:
        return _files(source, reading, labels)
    if labels is not None:
        raise InputError(f"{source} has labels of its own; leave out --labels")
    channels, *sides = data.shape
    size = list(reading.size or sides)
    if (size * 2 if len(size) == 1 else size) != sides or reading.channels not in (None, channels):
        raise InputError(
            f"{source} has grey images {sides[0]} high and {sides[1]} wide, which are never "
            "resized; leave out --size and --channels, or use a run that was trained on it"
        )
    return data


def _paper_set(source: str) -> ImageSet | None:
    if source == "bodies":
        return datasets.bodies()
    if source == "dsprites":
        return datasets.dsprites()
    if source == "mnist":
        for folder in (Path(os.environ.get("FLOWKIT_DATA", ""), "mnist"), Path("mnist")):
            if holds_mnist(folder):
                return datasets.mnist(folder)
        raise InputError(
            "expected MNIST's four IDX files in $FLOWKIT_DATA/mnist or ./mnist, found none; "
            "pass their folder as --data"
        )
    try:
        path = existing(source)
    except InputError as error:
        raise InputError(f"{error}, or use one of {', '.join(BUILT_IN)}") from error
    if holds_mnist(path):
        return datasets.mnist(path)
    return datasets.dsprites(path) if holds_dsprites(path) else None


def _files(source: str, reading: Reading, labels: Path | None) -> ImageSet:
    flags = {field.name: getattr(reading, field.name) for field in dataclasses.fields(Reading)}
    if reading.size is not None and len(reading.size) == 1:
        flags["size"] = reading.size[0]
    images = read_images(source, longest=DEFAULT_LONGEST_SIDE, **flags)
    # Scores read the first rows of a split, and folders are often sorted by class.
    shuffle = np.random.default_rng(0).permutation
    train, test = (torch.from_numpy(shuffle(rows)) for rows in split(images.names))
    return ImageSet(
        "files",
        len(images),
        lambda rows: images.frames(rows.numpy()) / 255,
        train,
        train[9::10],
        test,
        {} if labels is None else read_labels(labels, images.names),
        images.names,
    )
