"""Table 1 of Detlefsen and Hauberg (2019), and C-VITAE on MNIST over three seeds.

    FLOWKIT_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.vitae_table [PATTERN ...]

FOLDER/mnist holds the IDX files. Patterns such as 'bodies-*' choose runs, so that several workers
can share them. A run whose figures are in benchmarks/results/vitae is skipped: delete its file,
and its folder under runs/vitae-benchmarks, to train it again.
"""

import argparse
from fnmatch import fnmatch
from statistics import mean

from benchmarks.pages import markdown, publish
from benchmarks.vitae_runs import Scores, measure, stored
from flowkit_examples.vitae.evaluation import evaluate
from flowkit_examples.vitae.training import Options

MODELS = {
    "vae": "VAE",
    "beta-vae": "β-VAE",
    "beta-tcvae": "β-TCVAE",
    "dip-vae": "DIP-VAE-II",
    "u-vitae": "U-VITAE",
    "c-vitae": "C-VITAE",
}
# The paper's ELBO, log p(x) and Dscore as it prints them, in the order of MODELS.
PUBLISHED = {
    "mnist": [
        (-169, -172, 0.579),
        (-150, -152, 0.653),
        (-141, -144, 0.679),
        (-140, -155, 0.733),
        (-142, -143, 0.782),
        (-139, -141, 0.884),
    ],
    "bodies": [
        (-8620, -8620, 0.485),
        (-8620, -8600, 0.525),
        (-8620, -8560, 0.651),
        (-8620, -8540, 0.743),
        (-8620, -8550, 0.673),
        (-8620, -8520, 0.943),
    ],
    "dsprites": [
        (-47.05, -49.32, 0.05),
        (-79.45, -81.38, 0.18),
        (-66.48, -68.12, 0.30),
        (-46.32, -48.92, 0.12),
        (-55.25, -57.29, 0.22),
        (-68.26, -70.49, 0.38),
    ],
}
# About nine minutes of one core for C-VITAE, the slowest model.
STEPS = {"mnist": 10_000, "bodies": 4_800, "dsprites": 4_800}
SEEDS = ("mnist-c-vitae", "mnist-c-vitae-seed1", "mnist-c-vitae-seed2")
TWO_AND_TWO = "mnist-c-vitae-2+2"
RUNS = {
    **{
        f"{data}-{model}": Options(data=data, model=model, steps=STEPS[data])
        for data in PUBLISHED
        for model in MODELS
    },
    **{
        name: Options(data="mnist", steps=STEPS["mnist"], seed=seed)
        for seed, name in enumerate(SEEDS)
    },
    TWO_AND_TWO: Options(data="mnist", steps=STEPS["mnist"], perspective=2),
}


def comparison(data: str) -> str:
    rows = []
    for (model, title), published in zip(MODELS.items(), PUBLISHED[data], strict=True):
        ours = ["not run", "", "", "", ""]
        if run := stored(f"{data}-{model}"):
            ours = ["diverged", *ours[1:]] if "diverged" in run else _headline(run)
        rows.append([title, *ours, " / ".join(map(str, published))])
    header = ["model", "ELBO", "log p(x)", "Dscore", "parameters", "CPU minutes", "published"]
    return markdown(header, rows)


def _headline(run: Scores) -> list[str]:
    return [
        f"{run['elbo']:.1f}",
        f"{run['log_likelihood']:.1f}",
        f"{run['dscore']:.3f}",
        f"{run['parameters'] / 1e6:.2f} M",
        f"{run['cpu_seconds'] / 60:.1f}",
    ]


def digits() -> str:
    rows = {f"2 + 4, seed {seed}": _digit_scores(name) for seed, name in enumerate(SEEDS)}
    if all(rows.values()):
        rows["2 + 4, mean"] = [mean(column) for column in zip(*rows.values(), strict=True)]
    rows["2 + 2, seed 0"] = _digit_scores(TWO_AND_TWO)
    header = [
        "dimensions",
        "ELBO",
        "digit from z_A",
        "digit from z_P",
        "R² rotation",
        "R² x",
        "R² y",
    ]
    cells = [
        [title, f"{row[0]:.1f}", *(f"{score:.3f}" for score in row[1:])]
        if row
        else [title, "not run", *[""] * 5]
        for title, row in rows.items()
    ]
    return markdown(header, cells)


def _digit_scores(name: str) -> list[float]:
    run = stored(name)
    if run is None or "diverged" in run:
        return []
    digit = run["factors"]["digit"]
    return [run["elbo"], digit["appearance"], digit["perspective"], *run["paired_r2"].values()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help=", ".join(RUNS))
    for pattern in parser.parse_args().patterns:
        if not (names := [name for name in RUNS if fnmatch(name, pattern)]):
            parser.error(f"no run matches {pattern!r}")
        for name in names:
            measure(name, RUNS[name], evaluate)
    for data in PUBLISHED:
        publish("vitae-results.md", data, comparison(data))
    publish("vitae-results.md", "codes", digits())


if __name__ == "__main__":
    main()
