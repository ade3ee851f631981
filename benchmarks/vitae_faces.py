"""The paper's experiment on faces, with Labeled Faces in the Wild, judged by MediaPipe.

    FLOWKIT_DATA=FOLDER FLOWKIT_JUDGE_PYTHON=PYTHON python -m benchmarks.vitae_faces [PATTERN ...]

FOLDER/lfw/portraits.zip holds personNNNN_K.jpg. It resumes as benchmarks.vitae_table does.
"""

import os
import zipfile
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from benchmarks import vitae_runs
from benchmarks.landmarks import landmarks
from benchmarks.pages import Tables, markdown, publish_all
from benchmarks.vitae_runs import PAGE, Scores, finished, measure, missing
from flowkit_examples import files, launch
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.models.base import Autoencoder, Warping
from flowkit_examples.vitae.scoring import mean_elbo

FOLDER = vitae_runs.RUNS / "faces"
FLAGS = {"data": str(FOLDER), "split": str(FOLDER.with_suffix(".csv"))}
RUNS = {
    "C-VITAE, `portraits`": ("faces-c-vitae", FLAGS),
    "U-VITAE": ("faces-u-vitae", FLAGS | {"preset": "portraits", "model": "u-vitae"}),
    "VAE": ("faces-vae", FLAGS | {"preset": "portraits", "model": "vae"}),
}
# By the people's numbers. Those under 400 chose the settings.
VALIDATION, TEST = range(64), range(2200, 2400)
FIRST_TRAINED, TRAINING_PICTURES = 400, 512
EYE_CORNERS = [33, 263]


def write_pictures() -> None:
    with zipfile.ZipFile(Path(os.environ["FLOWKIT_DATA"], "lfw", "portraits.zip")) as archive:
        people = {name: int(name[6:10]) for name in sorted(archive.namelist())}
        later = [name for name, person in people.items() if person >= FIRST_TRAINED]
        sides = dict.fromkeys(later[:TRAINING_PICTURES], "train")
        for side, chosen in ("validation", VALIDATION), ("test", TEST):
            sides |= {f"person{person:04d}_1.jpg": side for person in chosen}
        archive.extractall(FOLDER, sides)
    files.write_csv(FOLDER.with_suffix(".csv"), [("name", "side"), *sides.items()])


def scatter(paths: list[Path]) -> Scores:
    """How far a face's landmarks lie from the median face's, as a share of the eyes' span."""
    points = landmarks(np.stack([Image.open(path).convert("RGB") for path in paths]), "face")
    found = points[~np.isnan(points[:, 0, 0])]
    usual = np.median(found, 0)
    span = np.linalg.norm(np.diff(usual[EYE_CORNERS], axis=0))
    each = np.linalg.norm(found - usual, axis=2).mean(1) / span
    return {"median": np.median(each), "mean": each.mean(), "found": len(found) / len(points)}


@torch.no_grad()
def score(name: str, model: Autoencoder, data: ImageSet) -> Scores:
    """Judge the files that ``canonicalize`` writes."""
    scores: Scores = {"elbo": mean_elbo(model, data, data.split.test)}
    if isinstance(model, Warping):
        names = [Path(data.names[row]) for row in data.split.test.tolist()]
        with TemporaryDirectory() as out:
            launch.vitae(["canonicalize", str(vitae_runs.RUNS / name), "--out", out])
            scores["after"] = scatter([Path(out, file.with_suffix(".png")) for file in names])
        scores["before"] = scatter([FOLDER / file for file in names])
    return scores


def tables() -> Tables:
    def cells(marks: Scores | None) -> list[str]:
        return [f"{marks[key]:.1%}" if marks else "" for key in ("median", "mean", "found")]

    runs = {title: run for title, (name, _) in RUNS.items() for run in finished([name])}
    rows = [["as they come", *cells(next(iter(runs.values()))["before"]), "", ""]]
    for title, run in runs.items():
        rows.append([title, *cells(run.get("after")), f"{run['elbo']:.0f}", run["cpu_seconds"]])
    header = ["pictures", "landmarks apart, median", "mean", "a face found", "ELBO", "CPU seconds"]
    return {(PAGE, "faces"): markdown(header, rows)}


if __name__ == "__main__":
    for name in missing(flags := dict(RUNS.values()), __doc__):
        if not FOLDER.with_suffix(".csv").exists():
            write_pictures()
        measure(name, flags[name], partial(score, name))
    publish_all(tables())
