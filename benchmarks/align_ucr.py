"""Nearest-centroid accuracy on four UCR sets, with settings chosen on their training splits.

    python -m benchmarks.align_ucr --data FOLDER

FOLDER holds ECGFiveDays/ECGFiveDays_TRAIN.tsv and so on. Each finished run is kept, so the same
command goes on after an interruption.
"""

import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import tyro
from sklearn.model_selection import StratifiedKFold

from flowkit_examples import files
from flowkit_examples.align.evaluation import Scores, align, score, set_centroids
from flowkit_examples.align.model import APPLICATION, load
from flowkit_examples.align.series import Series
from flowkit_examples.align.sources import Source
from flowkit_examples.align.training import Options, train
from flowkit_examples.training.run import training_run

# Shapira Weber et al., "Diffeomorphic Temporal Alignment Nets", 2019.
PUBLISHED = {"ECGFiveDays": 0.978, "GunPoint": 0.880, "Trace": 0.780, "CBF": 0.914}
FOLDS, SEEDS = 3, 5


class Setting(NamedTuple):
    stiffness: float
    jitter: float
    passes: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


# A tie goes to the earlier, and the first is the default.
SETTINGS = [
    Setting(*pair, passes) for passes in (1, 2) for pair in ((0.1, 0.15), (0.03, 0.05), (0.3, 0.3))
]


@dataclass(frozen=True)
class Benchmark:
    data: Path = Path(os.environ.get("FLOWKIT_DATA", "data"), "ucr")
    """The folder of UCR sets."""
    runs: Path = Path("runs/align-ucr")
    """Where the runs are kept."""
    out: Path = Path("benchmarks/results/align_ucr.md")
    """The table."""

    def run(self) -> None:
        lines = [
            "| set | stiffness, jitter, passes | cross-validation | no alignment | flowkit "
            "| worst seed | published | variance left | mean's error left |",
            "|---" * 9 + "|",
        ]
        accuracies = []
        for name, published in PUBLISHED.items():
            series = Source().read(str(self.data / name))
            validated = [self.validate(name, series, setting) for setting in SETTINGS]
            print(
                name,
                *(f"({s}): {v:.3f}" for s, v in zip(SETTINGS, validated, strict=True)),
                flush=True,
            )
            setting = SETTINGS[validated.index(max(validated))]
            test = Source().read(str(self.data / name), test=True)
            runs = [self.scores(name, "test", series, test, setting, s) for s in range(SEEDS)]
            after = [run["accuracy"]["after"] for run in runs]
            plain, mean = runs[0]["accuracy"]["before"], statistics.mean(after)
            accuracies.append((plain, mean, published))
            variance, fit = (
                statistics.mean(run[key]["after"] / run[key]["before"] for run in runs)
                for key in ("variance", "fit_error")
            )
            lines.append(
                f"| {name} | {setting} | {max(validated):.3f} | {plain:.3f} "
                f"| {mean:.3f} ± {statistics.stdev(after):.3f} | {min(after):.3f} "
                f"| {published:.3f} | {variance:.0%} | {fit:.0%} |"
            )
        plain, mean, published = map(statistics.mean, zip(*accuracies, strict=True))
        lines.append(f"| mean | | | {plain:.3f} | {mean:.3f} | | {published:.3f} | | |")
        files.write_bytes(self.out, ("\n".join(lines) + "\n").encode())
        print("\n".join(lines))

    def validate(self, name: str, series: Series, setting: Setting) -> float:
        """Return the share of the training series that are classed rightly when held out."""
        folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
        right = 0
        for fold, (kept, held) in enumerate(folds.split(series.names, series.labels)):
            parts = series.select(kept), series.select(held)
            scores = self.scores(name, "fold", *parts, setting, fold)
            right += round(scores["accuracy"]["after"] * len(held))
        return right / len(series)

    def scores(
        self,
        name: str,
        purpose: str,
        series: Series,
        test: Series,
        setting: Setting,
        seed: int,
    ) -> Scores:
        stiffness, jitter, passes = setting
        out = self.runs / name / f"{stiffness}-{jitter}-{purpose}-{seed}"
        if not (out / "model.safetensors").exists():
            options = Options(
                data=str(self.data / name),
                out=out,
                resume=out.exists(),
                seed=seed,
                stiffness=stiffness,
                jitter=jitter,
            )
            with training_run(options, APPLICATION) as run:
                train(run, series)
        # The passes play no part in training, so settings that differ only in them share a run.
        model = load(out)
        model.passes = passes
        set_centroids(model, series)
        return score(model, series.classes, align(model, test, model.length))


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.cli(Benchmark, description=__doc__).run()
