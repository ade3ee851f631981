"""Scores of how far a factor's best code is ahead of the next."""

from collections.abc import Iterable

import numpy as np

from flowkit.metrics._arrays import (
    Factors,
    Values,
    as_codes,
    as_factors,
    entropy,
    held_out,
    is_continuous,
    standardized,
)


def mig(codes: Values, factors: Factors, bins: int = 20) -> float:
    r"""Return the mutual information gap, from 0 to 1. Higher is better.

    .. math::
        \mathrm{MIG} = \frac1K \sum_k \frac{I(z_{(1)}; v_k) - I(z_{(2)}; v_k)}{H(v_k)}

    where :math:`z_{(1)}` and :math:`z_{(2)}` are the two codes that say most about factor
    :math:`v_k`. From Chen et al., "Isolating Sources of Disentanglement in Variational
    Autoencoders", 2018, estimated here from histograms.

    Args:
        codes: Shape ``(N, D)``. With a single code the second term is 0.
        factors: Shape ``(N, K)`` or ``(N,)``, or a mapping from names to columns. Integers are
            classes. Floats are binned like the codes.
        bins: The number of equal bins between a column's least and greatest value.

    Example:
        >>> factors = [[a, b] for a in range(4) for b in range(4)]
        >>> round(mig(factors, factors), 6)
        1.0
    """
    if not isinstance(bins, int | np.integer) or bins < 2:
        raise ValueError(f"expected bins to be a whole number of at least 2, got {bins!r}")
    matrix = as_codes(codes)
    binned = [_binned(code, bins) for code in matrix.T]
    gaps = []
    for factor in as_factors(factors, len(matrix)):
        classes = _binned(factor, bins) if is_continuous(factor) else factor
        total = _entropy_of(classes)
        shared = (total + _entropy_of(code) - _entropy_of(classes * bins + code) for code in binned)
        gaps.append(_gap(shared) / total)
    return float(np.clip(np.mean(gaps), 0, 1))


def _binned(column: np.ndarray, bins: int) -> np.ndarray:
    position = (column - column.min()) / (np.ptp(column) or 1)
    return np.minimum((position * bins).astype(np.int64), bins - 1)


def _entropy_of(classes: np.ndarray) -> float:
    return float(entropy(np.unique(classes, return_counts=True)[1]))


def sap(codes: Values, factors: Factors, *, seed: int = 0) -> float:
    r"""Return how much better a factor's best single code predicts it than the next, on average.

    .. math:: \mathrm{SAP} = \frac1K \sum_k S_{(1),k} - S_{(2),k}

    For a continuous factor, :math:`S_{ik}` is the R² of a line on code :math:`i`. For classes it is
    the balanced accuracy of thresholds on that code, one fewer than there are classes, fitted to
    80% of the items and scored on the rest. A useless code then scores 1 / classes, which keeps the
    best gap below 1. From Kumar et al., "Variational Inference of Disentangled Latent Concepts from
    Unlabeled Observations", 2018.

    Args:
        codes: Shape ``(N, D)``. With a single code the second term is 0.
        factors: Shape ``(N, K)`` or ``(N,)``, or a mapping from names to columns.
        seed: Fixes the split.

    Example:
        >>> factors = [[float(a), float(b)] for a in range(4) for b in range(4)]
        >>> round(sap(factors, factors), 6)
        1.0
    """
    matrix = as_codes(codes)
    columns = as_factors(factors, len(matrix))
    every, test = np.ones(len(matrix), dtype=bool), held_out(np.arange(len(matrix)), seed)
    matrix = standardized(matrix, every)
    gaps = []
    for factor in columns:
        if is_continuous(factor):
            gaps.append(_gap((standardized(factor, every) @ matrix / len(matrix)) ** 2))
        else:
            gaps.append(_gap(_balanced_accuracy(code[:, None], factor, test) for code in matrix.T))
    return float(np.clip(np.mean(gaps), 0, 1))


def _balanced_accuracy(code: np.ndarray, classes: np.ndarray, test: np.ndarray) -> float:
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(
        max_leaf_nodes=int(classes.max()) + 1, class_weight="balanced", random_state=0
    )
    truth = classes[test]
    right = tree.fit(code[~test], classes[~test]).predict(code[test]) == truth
    return float(np.mean([right[truth == value].mean() for value in np.unique(truth)]))


def _gap(scores: Iterable[float]) -> float:
    """How far the best code is ahead of the next, or of 0 if it is alone."""
    second, first = sorted([0.0, *scores])[-2:]
    return first - second
