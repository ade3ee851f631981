"""Scores that hold one factor fixed and ask a classifier which it was.

The papers draw new items from a simulator. Here they are drawn from the given ones that share the
factor's value, so the classifier is fitted on 80% of the items and scored on the others.
"""

from collections.abc import Callable

import numpy as np

from flowkit.metrics._arrays import (
    Factors,
    Values,
    as_codes,
    as_factors,
    class_indices,
    held_out,
    is_continuous,
    standardized,
)

_VOTES, _BATCH, _BINS = 400, 64, 10

Votes = tuple[np.ndarray, np.ndarray]
"""A statistic of each batch ``(votes, codes)``, and which factor the batch had fixed."""


def beta_vae_score(codes: Values, factors: Factors, *, seed: int = 0) -> float:
    r"""Return how often a linear classifier tells which factor pairs of items share.

    It reads :math:`\lvert z_1 - z_2 \rvert`, averaged over 64 pairs. Chance is 1 / K, and 1 is
    best. From Higgins et al., "β-VAE: Learning Basic Visual Concepts with a Constrained
    Variational Framework", 2017.

    Args:
        codes: Shape ``(N, D)``.
        factors: Shape ``(N, K)`` with K > 1, or a mapping from names to columns. Integers are
            classes. Floats are cut into ten bins of equal counts.
        seed: Fixes the split and the draws.

    Example:
        >>> factors = [[a, b] for a in range(4) for b in range(4)] * 20
        >>> beta_vae_score(factors, factors)
        1.0
    """
    from sklearn.linear_model import LogisticRegression

    def distances(
        rng: np.random.Generator, matrix: np.ndarray, groups: list[np.ndarray]
    ) -> np.ndarray:
        sizes, rows = np.array([len(group) for group in groups]), np.concatenate(groups)
        chosen = rng.choice(len(groups), (_VOTES, _BATCH), p=sizes / sizes.sum())
        start, size = (sizes.cumsum() - sizes)[chosen], sizes[chosen]
        first = rng.integers(size)
        second = (first + rng.integers(1, size)) % size
        return abs(matrix[rows[start + first]] - matrix[rows[start + second]]).mean(1)

    train, test = _votes(as_codes(codes), factors, distances, seed)
    return float(LogisticRegression(max_iter=1000).fit(*train).score(*test))


def factor_vae_score(
    codes: Values, factors: Factors, *, threshold: float = 0.05, seed: int = 0
) -> float:
    r"""Return how often the code that varies least in a batch tells which factor is fixed in it.

    Codes are standardised, a batch has up to 64 items, and each code votes for the factor with
    which it was seen most. Chance is 1 / K, and 1 is best. From Kim and Mnih, "Disentangling by
    Factorising", 2018.

    Args:
        codes: Shape ``(N, D)``.
        factors: As in :func:`beta_vae_score`.
        threshold: Codes whose standard deviation is no more than this share of the largest are
            taken to have collapsed, and left out. Pass 0 if the codes have different units. With no
            code left the score is 0.
        seed: Fixes the split and the draws.

    Example:
        >>> factors = [[a, b] for a in range(4) for b in range(4)] * 20
        >>> factor_vae_score(factors, factors)
        1.0
    """
    if not 0 <= threshold < 1:
        raise ValueError(f"expected a threshold from 0 to below 1, got {threshold}")

    def variances(
        rng: np.random.Generator, matrix: np.ndarray, groups: list[np.ndarray]
    ) -> np.ndarray:
        sizes = np.array([len(group) for group in groups])
        chosen = rng.choice(len(groups), _VOTES, p=sizes / sizes.sum())
        batches = (rng.choice(groups[i], min(sizes[i], _BATCH), replace=False) for i in chosen)
        return np.stack([matrix[batch].var(0) for batch in batches])

    matrix = as_codes(codes)
    active = (matrix.std(0) > threshold * matrix.std(0).max()) & (np.ptp(matrix, axis=0) > 0)
    (train, fixed), (test, truth) = _votes(matrix[:, active], factors, variances, seed)
    if not active.any():
        return 0.0
    tally = np.zeros((active.sum(), fixed.max() + 1))
    np.add.at(tally, (train.argmin(1), fixed), 1)
    return float(np.mean(tally.argmax(1)[test.argmin(1)] == truth))


def _votes(
    matrix: np.ndarray,
    factors: Factors,
    statistic: Callable[[np.random.Generator, np.ndarray, list[np.ndarray]], np.ndarray],
    seed: int,
) -> tuple[Votes, Votes]:
    columns = [_classes(column) for column in as_factors(factors, len(matrix))]
    if len(columns) < 2:
        raise ValueError("expected at least 2 factors to tell apart, got 1; use sap or mig")
    rng, test = np.random.default_rng(seed), held_out(np.arange(len(matrix)), seed)
    matrix = standardized(matrix, ~test)

    def of(side: np.ndarray) -> Votes:
        parts = [
            statistic(rng, matrix, _groups(column, side, k)) for k, column in enumerate(columns)
        ]
        return np.concatenate(parts), np.arange(len(columns)).repeat(_VOTES)

    return of(~test), of(test)


def _classes(column: np.ndarray) -> np.ndarray:
    if not is_continuous(column):
        return column
    if len(np.unique(column)) <= _BINS:
        return class_indices(column)
    return np.digitize(column, np.quantile(column, np.arange(1, _BINS) / _BINS))


def _groups(column: np.ndarray, side: np.ndarray, index: int) -> list[np.ndarray]:
    """The rows on one side of the split that share each value, where there are two or more."""
    shared = np.flatnonzero(np.bincount(column[side]) > 1)
    if not shared.size:
        raise ValueError(
            f"expected items that share a value of factor {index}, got none among "
            f"{side.sum()} on one side of the split; give more items, or floats to have it binned"
        )
    return [np.flatnonzero(side & (column == value)) for value in shared]
