"""The mutual information gap."""

import numpy as np

from flowkit.metrics._arrays import Factors, Values, as_codes, as_factors, entropy, is_continuous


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
        information = [
            total + _entropy_of(code) - _entropy_of(classes * bins + code) for code in binned
        ]
        second, first = sorted([0.0, *information])[-2:]
        gaps.append((first - second) / total)
    return float(np.clip(np.mean(gaps), 0, 1))


def _binned(column: np.ndarray, bins: int) -> np.ndarray:
    position = (column - column.min()) / (np.ptp(column) or 1)
    return np.minimum((position * bins).astype(np.int64), bins - 1)


def _entropy_of(classes: np.ndarray) -> float:
    return float(entropy(np.unique(classes, return_counts=True)[1]))
