"""Disentanglement, completeness and informativeness."""

import math
from dataclasses import dataclass, replace

import numpy as np

from flowkit.metrics._arrays import (
    Factors,
    Values,
    as_codes,
    as_factors,
    as_matrix,
    entropy,
    held_out,
    is_continuous,
    standardized,
)

_TREES = 20
_FEWEST_ITEMS = 10  # R² needs two held-out items.


@dataclass(frozen=True, eq=False)
class DCI:
    """The result of :func:`dci`. Higher is better, and 1 is the best of each score.

    Attributes:
        disentanglement: How nearly each code serves a single factor.
        completeness: How nearly each factor rests on a single code.
        informativeness: Held-out accuracy or R², averaged over the factors. It is NaN from
            :func:`dci_from_importances`, which predicts nothing.
        importances: Shape ``(codes, factors)``.

    Example:
        >>> round(dci_from_importances([[0.8, 0.2], [0.2, 0.8]]).completeness, 3)
        0.278
    """

    disentanglement: float
    completeness: float
    informativeness: float
    importances: np.ndarray


def dci(codes: Values, factors: Factors, *, seed: int = 0) -> DCI:
    """Predict each factor with a random forest, and score the codes that the forests used.

    Each forest has 20 trees and sees a random 80% of the items. The rest give the
    informativeness. :func:`dci_from_importances` has the formula and the source.

    Args:
        codes: Shape ``(N, D)``.
        factors: Shape ``(N, K)`` or ``(N,)``, or a mapping from names to columns. Integers are
            classes, scored by accuracy. Floats are continuous, scored by R².
        seed: Fixes the split and the forests.

    Example:
        >>> factors = [[a, b] for a in range(4) for b in range(4)] * 10
        >>> scores = dci(factors, factors)
        >>> round(scores.disentanglement, 2), round(scores.informativeness, 2)
        (1.0, 1.0)
    """
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    matrix = as_codes(codes)
    columns = as_factors(factors, len(matrix))
    if len(matrix) < _FEWEST_ITEMS:
        raise ValueError(
            f"expected at least {_FEWEST_ITEMS} items, to hold some out, got {len(matrix)}"
        )
    test = held_out(np.arange(len(matrix)), seed)
    # Trees take values closer than 1e-7 to be equal, which would make the score depend on units.
    matrix = standardized(matrix, ~test)
    importances, scores = [], []
    for column in columns:
        continuous = is_continuous(column)
        target = standardized(column, ~test) if continuous else column
        kind = RandomForestRegressor if continuous else RandomForestClassifier
        # Offering each split only some of the codes would credit codes that say nothing.
        forest = kind(_TREES, max_features=None, random_state=seed)
        forest.fit(matrix[~test], target[~test])
        importances.append(forest.feature_importances_.clip(min=0))
        scores.append(forest.score(matrix[test], target[test]))
    result = dci_from_importances(np.stack(importances, axis=1))
    return replace(result, informativeness=float(np.mean(scores)))


def dci_from_importances(importances: Values) -> DCI:
    r"""Score a matrix :math:`R` of each code's importance for each factor.

    .. math::
        D = \sum_i \frac{\sum_k R_{ik}}{\sum_{jk} R_{jk}}
            \left(1 - \frac{H(R_{i\cdot})}{\log K}\right)

    where :math:`H` is the entropy of a normalised row and :math:`K` the number of factors.
    Completeness is the same for the transposed matrix. From Eastwood and Williams, "A Framework
    for the Quantitative Evaluation of Disentangled Representations", 2018.

    A code that no factor uses has no weight in :math:`D`. With a single factor :math:`D` is 1,
    and for a matrix of zeros both scores are 0.

    Args:
        importances: Shape ``(codes, factors)``, not negative.

    Example:
        >>> round(dci_from_importances([[0.8, 0.2], [0.2, 0.8]]).disentanglement, 6)
        0.278072
    """
    matrix = as_matrix(importances, "importances", "(codes, factors)")
    if (matrix < 0).any():
        raise ValueError(
            f"expected importances of at least 0, got {matrix.min()}; pass their absolute values"
        )
    return DCI(_concentration(matrix), _concentration(matrix.T), math.nan, matrix)


def _concentration(rows: np.ndarray) -> float:
    if not rows.any():
        return 0.0
    spread = entropy(rows) / math.log(max(rows.shape[1], 2))
    return float(np.clip(1 - np.average(spread, weights=rows.sum(1)), 0, 1))
