"""Scores of a representation or a forecast, as plain functions of arrays or tensors.

Codes and factors have one row for each item. Integer factors are classes and floating ones are
continuous. To mix the two, pass a mapping from each factor's name to its column. scikit-learn is
imported on first use.
"""

from flowkit.metrics._dci import DCI, dci, dci_from_importances
from flowkit.metrics._forecasts import coverage, crps
from flowkit.metrics._gaps import mig, sap
from flowkit.metrics._interventions import beta_vae_score, factor_vae_score
from flowkit.metrics._judge import JudgeScores, judge_scores
from flowkit.metrics._probe import probe_accuracy

__all__ = [
    "DCI",
    "JudgeScores",
    "beta_vae_score",
    "coverage",
    "crps",
    "dci",
    "dci_from_importances",
    "factor_vae_score",
    "judge_scores",
    "mig",
    "probe_accuracy",
    "sap",
]
