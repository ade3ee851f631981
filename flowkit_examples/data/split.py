"""Splitting items for training, validation and testing, without a recording on two sides."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowkit_examples.errors import InputError

_ENOUGH_SOURCES = 10
_LEAST_TO_TEST, _LEAST_TO_VALIDATE = 5, 10

logger = logging.getLogger(__name__)


class Split(NamedTuple):
    """The indices on each side, rising. With too few items to hold any out, all are in ``test``."""

    train: Tensor
    validation: Tensor
    test: Tensor

    @classmethod
    def of(cls, sides: Sequence[str]) -> "Split":
        """From each item's side."""
        split = cls(*(torch.from_numpy(np.flatnonzero(np.equal(sides, s))) for s in cls._fields))
        if len(split.test):
            return split
        logger.warning("no data is held out: the test figures are of the training data")
        return split._replace(test=torch.arange(len(sides)))

    @classmethod
    def among(cls, names: Sequence[str], sides: Mapping[str, Collection[str]]) -> "Split":
        """From the names on each side. An item that none of them has is on no side."""
        members = (set(sides[side]) for side in cls._fields)
        rows = ([row for row, name in enumerate(names) if name in side] for side in members)
        return cls(*(torch.tensor(side, dtype=torch.long) for side in rows))

    @property
    def held_out(self) -> bool:
        return not torch.isin(self.test, self.train).any()

    def names(self, names: Sequence[str]) -> dict[str, list[str]]:
        return {side: [names[i] for i in rows.tolist()] for side, rows in self._asdict().items()}


def by_name(
    sources: Sequence[str], seed: int, *, test: float = 0.2, validation: float = 0.1
) -> Split:
    """Give each recording a side by a hash of its name and the seed, so that new ones move nothing.

    Under ten recordings that are cut into clips give up their ends instead, so that each is trained
    on. ``validation`` is a share of what the test leaves.

    Example:
        >>> by_name(["a.mp4"] * 5 + ["b.mp4"] * 2, seed=0).test
        tensor([4, 6])
    """
    sides = ["train"] * len(sources)
    _set_aside(sides, sources, "test", test, seed)
    _set_aside(sides, sources, "validation", validation, seed)
    return Split.of(sides)


def by_table(
    words: Sequence[str], sources: Sequence[str], seed: int, *, validation: float = 0.1
) -> Split:
    """Take each item's side from a table. If that names none for validation, draw some by name."""
    sides = [word.strip().lower() for word in words]
    for side, source in zip(sides, sources, strict=True):
        if side not in Split._fields:
            raise InputError(
                f"expected train, validation or test in --split, got {side!r} for {source!r}"
            )
    if "train" not in sides:
        raise InputError("expected --split to give at least one item the side train, got none")
    if "validation" not in sides:
        _set_aside(sides, sources, "validation", validation, seed)
    return Split.of(sides)


def by_position(sources: Sequence[str], *, test: float = 0.2, validation: float = 0.0) -> Split:
    """Draw recordings by their place in the list: for fixed sets, and for runs of format 1."""
    sides = ["train"] * len(sources)
    _set_aside(sides, sources, "test", test, None)
    _set_aside(sides, sources, "validation", validation, None)
    return Split.of(sides)


def _set_aside(
    sides: list[str], sources: Sequence[str], side: str, share: float, seed: int | None
) -> None:
    """Move a share of the training items to ``side``, by name or, with no seed, by position."""
    items = defaultdict(list)
    for index, source in enumerate(sources):
        if sides[index] == "train":
            items[source].append(index)
    groups, total = list(items.values()), sides.count("train")
    if not share or (side == "validation" and total < _LEAST_TO_VALIDATE):
        return

    def part(count: int) -> int:
        return min(count - 1, max(1, round(share * count)))

    few = len(groups) < _ENOUGH_SOURCES
    if few and len(groups) < total:
        chosen = [group[len(group) - part(len(group)) :] for group in groups]
    elif seed is None:
        order = np.random.default_rng(int(side == "validation")).permutation(len(groups))
        chosen = [groups[i] for i in order[: int(share * total) if few else part(len(groups))]]
    else:
        chosen = [group for name, group in items.items() if _draw(seed, side, name) < share]
        if total < _LEAST_TO_TEST or len(chosen) == len(groups):
            return
    for index in (index for group in chosen for index in group):
        sides[index] = side


def _draw(*key: object) -> float:
    """A number from 0 to 1 that depends on the key alone."""
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=6).digest()) / 2**48
