"""Separated attribute predictability."""

import numpy as np

from flowkit.metrics._arrays import (
    Factors,
    Values,
    as_codes,
    as_factors,
    held_out,
    is_continuous,
    standardized,
)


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
            scores = list((standardized(factor, every) @ matrix / len(matrix)) ** 2)
        else:
            scores = [_balanced_accuracy(code[:, None], factor, test) for code in matrix.T]
        second, first = sorted([0.0, *scores])[-2:]
        gaps.append(first - second)
    return float(np.clip(np.mean(gaps), 0, 1))


def _balanced_accuracy(code: np.ndarray, classes: np.ndarray, test: np.ndarray) -> float:
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(
        max_leaf_nodes=int(classes.max()) + 1, class_weight="balanced", random_state=0
    )
    truth = classes[test]
    right = tree.fit(code[~test], classes[~test]).predict(code[test]) == truth
    return float(np.mean([right[truth == value].mean() for value in np.unique(truth)]))
