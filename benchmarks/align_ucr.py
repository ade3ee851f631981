"""Nearest-centroid accuracy after alignment, on twelve UCR sets, with no setting chosen by set.

    FLOWKIT_DATA=FOLDER python -m benchmarks.align_ucr

A run whose result is stored is not run again, so delete results/align_ucr.json to start afresh.
"""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn.neighbors import NearestCentroid

from benchmarks import pages
from benchmarks.align_sets import TUNING, UNSEEN, Split, folder, splits
from flowkit_examples.align import Aligner
from flowkit_examples.align.recipe import PRESETS, Train
from flowkit_examples.align.training import ALIGN
from flowkit_examples.training.run import training_run

NAME = "align_ucr"
SEEDS = 3
RUNS: dict[str, dict[str, Any]] = {"labels": {}, "no labels": {"label_column": "none"}}


def trained(name: str, **flags: Any) -> Aligner:
    """What ``flowkit-align train`` learns from a set's training split, without its report."""
    with TemporaryDirectory() as out:
        options = Train(data=str(folder(name)), out=Path(out), **flags)
        with training_run(options, ALIGN.name) as run:
            data = ALIGN.read(run)
            run.settled = asdict(ALIGN.configure(run, data))
            ALIGN.fit(run, model := ALIGN.build(run.settled), data)
    return model.requires_grad_(False)


def aligned(model: Aligner, split: Split) -> Split:
    return Split(model(torch.from_numpy(split.series)[:, None])[0][:, 0].numpy(), split.classes)


def scores(train: Split, test: Split) -> dict[str, float]:
    variance = np.concatenate([(x - x.mean(0)) ** 2 for x in test.by_class()]).mean()
    return {"accuracy": NearestCentroid().fit(*train).score(*test), "variance": float(variance)}


def main() -> None:
    torch.set_num_threads(1)
    settings = {"recipe": asdict(PRESETS[Train().preset]), "runs": RUNS}
    figures = pages.stored(NAME) if pages.is_stored(NAME) else {}
    for seed in range(SEEDS):
        for name in (*UNSEEN, *TUNING):
            sides = splits(name)
            results = figures.setdefault(name, {"none": [scores(*sides)]})
            for run, flags in RUNS.items():
                if len(results.setdefault(run, [])) == seed:
                    model = trained(name, seed=seed, **flags)
                    results[run].append(scores(*(aligned(model, side) for side in sides)))
                    pages.store(NAME, settings, figures)


if __name__ == "__main__":
    main()
