"""Scores of a representation, as plain functions of arrays or tensors with one row for each item.

Integer factors are classes and floating ones are continuous. To mix the two, pass a mapping from
each factor's name to its column. scikit-learn is imported on first use.
"""

from flowkit.metrics._dci import DCI, dci, dci_from_importances
from flowkit.metrics._judge import JudgeScores, judge_scores
from flowkit.metrics._mig import mig
from flowkit.metrics._probe import probe_accuracy

__all__ = [
    "DCI",
    "JudgeScores",
    "dci",
    "dci_from_importances",
    "judge_scores",
    "mig",
    "probe_accuracy",
]
