"""Scores of a classifier's predictions on generated data."""

import math
from dataclasses import dataclass

import numpy as np

from flowkit.metrics._arrays import Values, as_matrix, entropy

_SUM_TOLERANCE = 0.01  # Admits a softmax in bfloat16.


@dataclass(frozen=True)
class JudgeScores:
    """The result of :func:`judge_scores`.

    Attributes:
        inception_score: From 1 to the number of classes. Higher is better.
        intra_entropy: :math:`H(y|x)` in nats. It is low when the judge is sure of each item.
        inter_entropy: :math:`H(y)` in nats. It is high when the items cover every class.

    Example:
        >>> round(judge_scores([[1.0, 0.0], [0.0, 1.0]]).inter_entropy, 3)
        0.693
    """

    inception_score: float
    intra_entropy: float
    inter_entropy: float


def judge_scores(probabilities: Values) -> JudgeScores:
    r"""Score how sure and how varied a classifier's predictions are.

    .. math::
        H(y|x) = \frac1N \sum_n H(p_n), \quad H(y) = H\Big(\frac1N \sum_n p_n\Big), \quad
        \mathrm{IS} = e^{H(y) - H(y|x)}

    The inception score is from Salimans et al., "Improved Techniques for Training GANs", 2016.

    Args:
        probabilities: Shape ``(N, classes)``, with rows that sum to 1.

    Example:
        >>> round(judge_scores([[1.0, 0.0], [0.0, 1.0]]).inception_score, 6)
        2.0
    """
    p = as_matrix(probabilities, "probabilities", "(items, classes)")
    totals = p.sum(1)
    wrong = np.flatnonzero((p < 0).any(1) | (abs(totals - 1) > _SUM_TOLERANCE))
    if wrong.size:
        row = wrong[0]
        raise ValueError(
            f"expected probabilities of at least 0 that sum to 1, got a sum of {totals[row]:.4g} "
            f"and a least value of {p[row].min():.4g} in row {row}; apply a softmax to logits"
        )
    p = p / totals[:, None]
    intra, inter = float(entropy(p).mean()), float(entropy(p.mean(0)))
    return JudgeScores(math.exp(inter - intra), intra, inter)
