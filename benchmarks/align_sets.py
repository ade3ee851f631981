"""The sets of the UCR Time Series Classification Archive that the alignment benchmarks use."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

TUNING = ("CBF", "ECGFiveDays", "GunPoint", "Trace")
"""Both splits of these sets had a say in the defaults."""
UNSEEN = (
    "ArrowHead",
    "BeetleFly",
    "Car",
    "ECG200",
    "FaceFour",
    "ItalyPowerDemand",
    "Lightning7",
    "SyntheticControl",
)
"""These set no value. docs/align.md says what they did decide."""


class Split(NamedTuple):
    series: np.ndarray
    """``(N, L)``"""
    classes: np.ndarray

    def select(self, rows: np.ndarray) -> "Split":
        return Split(self.series[rows], self.classes[rows])

    def by_class(self) -> list[np.ndarray]:
        """Each class's series, in the order of ``np.unique(classes)``."""
        return [self.series[self.classes == name] for name in np.unique(self.classes)]


def folder(name: str) -> Path:
    return Path(os.environ.get("FLOWKIT_DATA", "data"), "ucr", name)


def splits(name: str) -> tuple[Split, Split]:
    """The archive's own training and test splits."""
    train, test = (np.loadtxt(folder(name) / f"{name}_{side}.tsv") for side in ("TRAIN", "TEST"))
    return Split(train[:, 1:], train[:, 0]), Split(test[:, 1:], test[:, 0])
