"""Nearest-centroid accuracy with tslearn's DBA and soft-DTW barycentres, on twelve UCR sets.

    FLOWKIT_DATA=FOLDER python -m benchmarks.align_rivals

A set whose result is stored is not run again. `benchmarks.align_ucr` publishes the figures.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold

from benchmarks import pages
from benchmarks.align_sets import TUNING, UNSEEN, Split, splits

NAME = "align_rivals"
# A tie goes to the earlier.
BANDS = (0.1, 0.05, 1.0, 0.02)
GAMMAS = (1.0, 0.1, 10.0, 0.01)
FOLDS, FOLD_ITERATIONS, ITERATIONS = 3, 6, 30


@dataclass(frozen=True)
class Rival:
    band: float
    """The radius of the Sakoe-Chiba band, as a share of the length."""
    gamma: float = 0.0
    """Soft-DTW's smoothing. With 0, this is DBA and DTW."""

    def constraint(self, length: int) -> dict[str, Any]:
        radius = max(round(self.band * length), 1)
        band = {"global_constraint": "sakoe_chiba", "sakoe_chiba_radius": radius}
        return band if self.band < 1 else {}

    def barycentres(self, train: Split, iterations: int) -> np.ndarray:
        from tslearn.barycenters import dtw_barycenter_averaging, softdtw_barycenter

        band = self.constraint(train.series.shape[1])
        return np.stack(
            [
                softdtw_barycenter(x[..., None], self.gamma, max_iter=iterations, **band)
                if self.gamma
                else dtw_barycenter_averaging(x, max_iter=iterations, metric_params=band or None)
                for x in train.by_class()
            ]
        )

    def nearest(self, series: np.ndarray, barycentres: np.ndarray) -> np.ndarray:
        from tslearn.metrics import cdist_dtw, cdist_soft_dtw

        band = self.constraint(series.shape[1])
        if self.gamma:
            return cdist_soft_dtw(series[..., None], barycentres, self.gamma, **band).argmin(1)
        return cdist_dtw(series[..., None], barycentres, **band).argmin(1)

    def hits(self, train: Split, test: Split, barycentres: np.ndarray) -> np.ndarray:
        return np.unique(train.classes)[self.nearest(test.series, barycentres)] == test.classes


def validate(rival: Rival, train: Split) -> float:
    hits = []
    for rows in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(*train):
        kept, held = map(train.select, rows)
        hits.append(rival.hits(kept, held, rival.barycentres(kept, FOLD_ITERATIONS)))
    return float(np.concatenate(hits).mean())


def best(rivals: Sequence[Rival], train: Split, test: Split) -> dict[str, Any]:
    """Choose a setting on the training split, and score it on the test split."""
    validated = [validate(rival, train) for rival in rivals]
    rival = rivals[int(np.argmax(validated))]
    start = time.process_time()
    barycentres = rival.barycentres(train, ITERATIONS)
    seconds = time.process_time() - start
    accuracy = float(rival.hits(train, test, barycentres).mean())
    return asdict(rival) | {"validated": validated, "accuracy": accuracy, "seconds": seconds}


def main() -> None:
    settings = {"bands": BANDS, "gammas": GAMMAS, "folds": FOLDS}
    settings |= {"fold_iterations": FOLD_ITERATIONS, "iterations": ITERATIONS}
    figures = pages.stored(NAME) if pages.is_stored(NAME) else {}
    for name in (name for name in (*UNSEEN, *TUNING) if name not in figures):
        train, test = splits(name)
        dba = best([Rival(band) for band in BANDS], train, test)
        soft = best([Rival(dba["band"], gamma) for gamma in GAMMAS], train, test)
        figures[name] = {"dba": dba, "soft_dtw": soft}
        pages.store(NAME, settings, figures)
        print(name, figures[name], flush=True)


if __name__ == "__main__":
    main()
