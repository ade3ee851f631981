"""Splitting items into a training and a test set, without a recording on both sides."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np

from flowkit_examples.errors import InputError

_ENOUGH_SOURCES = 10

logger = logging.getLogger(__name__)


def split(
    sources: Sequence[Hashable], *, test_fraction: float = 0.2, seed: int = 0
) -> tuple[list[int], list[int]]:
    """The indices of the training items and of the test items, each in rising order.

    With ten sources or more, ``test_fraction`` of the sources are held out whole. With fewer,
    the end of each source is held out, so that every source is trained on. If each has only one
    item, the fraction is rounded down; where that leaves nothing to test, both lists hold every
    item and a warning says so.

    Args:
        sources: For each item, the recording that it is from. A recording's items are in order.
        test_fraction: The share to hold out, between 0 and 1.
        seed: Chooses the sources that are held out.

    Example:
        >>> split(["a.mp4"] * 5 + ["b.mp4"] * 2)
        ([0, 1, 2, 3, 5], [4, 6])
    """
    if not 0 < test_fraction < 1:
        raise InputError(f"expected a test fraction between 0 and 1, got {test_fraction}")
    if len(sources) == 0:
        raise InputError("expected at least one item to split, got none")
    items: dict[Hashable, list[int]] = {}
    for index, source in enumerate(sources):
        items.setdefault(source, []).append(index)
    groups = list(items.values())

    def share(count: int) -> int:
        return min(count - 1, max(1, round(test_fraction * count)))

    if len(groups) < _ENOUGH_SOURCES and len(groups) < len(sources):
        test = {index for group in groups for index in group[len(group) - share(len(group)) :]}
    else:
        few = len(groups) < _ENOUGH_SOURCES
        count = int(test_fraction * len(groups)) if few else share(len(groups))
        chosen = np.random.default_rng(seed % 2**64).permutation(len(groups))[:count]
        test = {index for group in chosen for index in groups[group]}
    train = [index for index in range(len(sources)) if index not in test]
    if not test:
        logger.warning("too little data to hold any out: the test figures are of the training data")
    return train, sorted(test or train)
