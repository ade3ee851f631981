"""Nearest-centroid accuracy after alignment, on twelve UCR sets, with no setting chosen by set.

    FLOWKIT_DATA=FOLDER python -m benchmarks.align_ucr

It takes two minutes a seed. A run whose result is stored is not run again,
so delete results/align_ucr.json to start afresh.
"""

from dataclasses import asdict
from itertools import product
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
SHOWN = {"labels": ("refined", "plain"), "no labels": ("cautious", "refined")}
"""The default comes first."""
RUNS: dict[str, dict[str, Any]] = {"labels": {}, "no labels": {"label_column": "none"}}


def trained(path: Path, **flags: Any) -> Aligner:
    """What ``flowkit-align train`` learns from a set's training split, without its report."""
    with TemporaryDirectory() as out:
        options = Train(data=str(path), out=Path(out), **flags)
        with training_run(options, ALIGN.name) as run:
            data = ALIGN.read(run)
            run.recipe = ALIGN.configure(run, data)
            ALIGN.fit(run, model := run.recipe.build(), data)
    return model.requires_grad_(False)


def aligned(model: Aligner, split: Split) -> Split:
    return Split(model(torch.from_numpy(split.series)[:, None])[0][:, 0].numpy(), split.classes)


def scores(train: Split, test: Split) -> dict[str, float]:
    variance = np.concatenate([(x - x.mean(0)) ** 2 for x in test.by_class()]).mean()
    return {"accuracy": NearestCentroid().fit(*train).score(*test), "variance": float(variance)}


def measure(name: str, seed: int, run: str) -> dict[str, dict[str, float]]:
    """Refinements play no part in training, so the presets share one run."""
    model, result = trained(folder(name), seed=seed, **RUNS[run]), {}
    for preset in SHOWN[run]:
        settings = PRESETS[preset].model
        model.refinements = settings.refinements
        model.posterior = model.posterior if settings.cautious else None
        result[preset] = scores(*(aligned(model, side) for side in splits(name)))
    return result


def tables() -> pages.Tables:
    ours, rivals = pages.stored(NAME), pages.stored("align_rivals")
    count = min(len(figures[run]) for figures in ours.values() for run in RUNS)

    def seeds(name: str, run: str, preset: str, score: str = "accuracy") -> np.ndarray:
        return np.array([result[preset][score] for result in ours[name][run][:count]])

    def accuracies(name: str) -> list[np.ndarray]:
        others = ours[name]["none"], rivals[name]["dba"], rivals[name]["soft_dtw"]
        fixed = [np.array([other["accuracy"]]) for other in others]
        return fixed + [seeds(name, run, preset) for run in RUNS for preset in SHOWN[run]]

    def cell(values: np.ndarray) -> str:
        spread = f" ± {100 * values.std(ddof=1):.1f}" if len(values) > 1 else ""
        return f"{100 * values.mean():.1f}{spread}"

    def variance_left(names: tuple[str, ...], run: str, preset: str) -> str:
        left = [seeds(n, run, preset, "variance") / ours[n]["none"]["variance"] for n in names]
        return f"{np.mean(left):.0%}"

    rows, variances = [], []
    for title, names in ("these eight", UNSEEN), ("these four", TUNING):
        columns = zip(*map(accuracies, names), strict=True)
        rows += [[name, *map(cell, accuracies(name))] for name in names]
        rows.append([f"**mean of {title}**", *(cell(np.mean(column, 0)) for column in columns)])
        left = (variance_left(names, run, preset) for run in RUNS for preset in SHOWN[run])
        variances.append([title.replace("these", "the"), *left])
    rows.append(["seeds", "", "", "", *[count] * sum(map(len, SHOWN.values()))])
    header = [f"{run}, `{preset}`" for run in RUNS for preset in SHOWN[run]]
    return {
        ("align.md", "accuracy"): pages.markdown(
            ["set", "no alignment", "DBA", "soft-DTW", *header], rows
        ),
        ("align.md", "variance"): pages.markdown(["sets", *header], variances),
    }


def main() -> None:
    torch.set_num_threads(1)
    settings = {
        "presets": {name: asdict(PRESETS[name]) for shown in SHOWN.values() for name in shown},
        "runs": RUNS,
    }
    figures = pages.stored(NAME) if pages.is_stored(NAME) else {}
    for seed, run, name in product(range(SEEDS), RUNS, (*UNSEEN, *TUNING)):
        results = figures.setdefault(name, {"none": scores(*splits(name))}).setdefault(run, [])
        if len(results) == seed:
            results.append(measure(name, seed, run))
            pages.store(NAME, settings, figures)
    pages.publish_all(tables())


if __name__ == "__main__":
    main()
