"""Image sets behind one interface, and the three sets of the paper's Table 1."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from flowkit_examples.data.sets.bodies import make_bodies
from flowkit_examples.data.sets.dsprites import DSprites
from flowkit_examples.data.sets.mnist import perturb, read_mnist
from flowkit_examples.errors import InputError

VALUES_AT_ONCE = 2**19


@dataclass(frozen=True)
class ImageSet:
    """Images by row number, with the rows of each split.

    Attributes:
        read: Takes rows to floats ``(B, C, H, W)`` in [0, 1].
        validation: Rows on which a baseline's dimensions are chosen. A user's images are too
            precious to set aside for that, so theirs are a part of ``train``.
        factors: One value for each row: integers are classes. Training never sees them.
        names: Each row's file name, where rows have one.
    """

    kind: Literal["mnist", "dsprites", "bodies", "files"]
    count: int
    read: Callable[[Tensor], Tensor]
    train: Tensor
    validation: Tensor
    test: Tensor
    factors: dict[str, np.ndarray]
    names: Sequence[str] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.read(torch.tensor([0])).shape
        return channels, height, width

    def spread(self, most: int) -> Tensor:
        """Return rows at even steps from the first to the last."""
        return torch.linspace(0, self.count - 1, min(most, self.count), dtype=torch.float64).long()

    def draw(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Read images as a model is trained and scored on them: digits are turned and shifted."""
        images = self.read(rows)
        return perturb(images, generator)[0] if self.kind == "mnist" else images

    def load_batch(self, indices: Tensor, generator: torch.Generator) -> tuple[Tensor]:
        """Give the training loop the images at these positions in the training split."""
        return (self.draw(self.train[indices], generator),)

    def chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Cut rows into groups whose images take little memory."""
        return rows.split(max(1, VALUES_AT_ONCE // int(np.prod(self.shape))))

    def batches(self, rows: Tensor) -> Iterator[Tensor]:
        """Draw the images of these rows, a chunk at a time and the same on every call."""
        generator = torch.Generator().manual_seed(0)
        return (self.draw(chunk, generator) for chunk in self.chunks(rows))


def mnist(folder: Path) -> ImageSet:
    """MNIST's own test split; the last twelfth of its training images serves for validation."""
    (train, train_digits), (test, test_digits) = (read_mnist(folder, p) for p in ("train", "t10k"))
    if train.shape[1:] != test.shape[1:] or len(train) < 24 or len(test) < 2:
        raise InputError(
            f"expected at least 24 training and 2 test images of one size in {folder}, "
            f"got {tuple(train.shape)} and {tuple(test.shape)}"
        )
    images, held_out = torch.cat([train, test]), len(train) // 12
    rows = torch.arange(len(images)).split([len(train) - held_out, held_out, len(test)])
    factors = {"digit": torch.cat([train_digits, test_digits]).numpy()}
    return ImageSet(
        "mnist", len(images), lambda at: images[at] / 255, rows[0], rows[1], rows[2], factors
    )


def dsprites(path: Path | None = None) -> ImageSet:
    """dSprites, shuffled and split 80 : 10 : 10."""
    sprites = DSprites(path)
    if len(sprites) < 20:
        raise InputError(f"expected at least 20 sprites in {path}, got {len(sprites)}")
    rows = torch.from_numpy(np.random.default_rng(0).permutation(len(sprites)))
    tenth = len(rows) // 10
    train, validation, test = rows.split([len(rows) - 2 * tenth, tenth, tenth])
    factors = {name: column.numpy() for name, column in sprites.factors().items()}
    return ImageSet("dsprites", len(rows), sprites.images, train, validation, test, factors)


def bodies() -> ImageSet:
    """The bodies: 2,000 for testing as in the paper, and 1,000 of the rest for validation."""
    images, columns = make_bodies()
    train, validation, test = torch.arange(len(images)).split([7000, 1000, 2000])
    factors = {name: column.numpy() for name, column in columns.items()}
    return ImageSet(
        "bodies", len(images), lambda rows: images[rows] / 255, train, validation, test, factors
    )
