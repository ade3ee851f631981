"""Table 1 of Detlefsen and Hauberg (2019), and C-VITAE on MNIST with and without a map.

    FLOWKIT_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.vitae_table [PATTERN ...]

FOLDER/mnist holds the IDX files. Patterns such as 'map-*' choose runs, so that several workers
can share them. A run whose figures are in benchmarks/results/vitae is skipped: delete its file,
and its folder under runs/vitae-benchmarks, to train it again.
"""

from functools import partial
from statistics import mean

import numpy as np
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from benchmarks.pages import Tables, markdown, publish_all
from benchmarks.vitae_runs import PAGE, Scores, finished, measure, missing, spread, stored
from flowkit_examples.data.sets.mnist import perturb
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.models.base import Autoencoder
from flowkit_examples.vitae.scoring import (
    SCORED_IMAGES,
    Coded,
    encode_all,
    evaluate,
    factor_scores,
    mean_elbo,
    neighbour_score,
)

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
SEEDS = range(3)
PAPER = {
    "mnist": {"data": "mnist", "preset": "paper"},
    "dsprites": {"data": "dsprites", "preset": "paper", "steps": 4_800},
}
BODIES = {
    "data": "hard-bodies",
    "preset": "paper",
    "width": 0.5,
    "steps": 700,
    "learning_rate": 2e-3,
}
EXPM = {"transform": "expm"}
MAP = {"data": "mnist", "preset": "map"}
MAP_PACE = {"width": 0.5, "steps": 800, "learning_rate": 2e-3}


def seeded(name: str, flags: Scores) -> dict[str, Scores]:
    return {f"{name}-seed{seed}" if seed else name: flags | {"seed": seed} for seed in SEEDS}


DIGITS = {
    "`paper`, 2 + 4": seeded("mnist-c-vitae", PAPER["mnist"]),
    "`paper`, 2 + 2": {"mnist-c-vitae-2+2": PAPER["mnist"] | {"perspective": 2}},
    "`map`, 2 + 4": seeded("map-2+4", MAP),
    "`map`, 2 + 2": seeded("map-2+2", MAP | {"perspective": 2}),
}
CAUSES = {
    "2 + 2, by the ELBO alone": ("map-none-2+2", PAPER["mnist"] | MAP_PACE | {"perspective": 2}),
    "2 + 2": ("map-2+2", MAP | {"perspective": 2}),
    "2 + 4": ("map-2+4", MAP),
    "the map with no alignment": ("map-alone", MAP | {"steps": 1, "map_steps": 1200}),
}
POSES = {
    model: seeded(f"bodies-{model}", BODIES | {"model": model} | (EXPM if "vitae" in model else {}))
    for model in MODELS
}
RUNS = {
    **{f"{data}-{model}": PAPER[data] | {"model": model} for data in PAPER for model in MODELS},
    **dict(CAUSES.values()),
    **{name: flags for runs in (*DIGITS.values(), *POSES.values()) for name, flags in runs.items()},
}


def paired_r2(model: Autoencoder, data: ImageSet, dimensions: list[int]) -> dict[str, float]:
    """Perturb each image twice, and regress the change in pose on the change in its code.

    A writer's own slant hides the applied rotation, and cancels in the difference.
    """
    generator = torch.Generator().manual_seed(2)

    def changes(rows: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        codes, poses = [], []
        for chunk in data.chunks(rows[:SCORED_IMAGES]):
            (first, start), (second, end) = (perturb(data.read(chunk), generator) for _ in "12")
            codes.append(encode_all(model, [second]) - encode_all(model, [first]))
            poses.append((end - start).numpy())
        return np.concatenate(codes)[:, dimensions], np.concatenate(poses)

    regression = LinearRegression().fit(*changes(data.split.train))
    codes, poses = changes(data.split.test)
    scores = r2_score(poses, regression.predict(codes), multioutput="raw_values")
    return dict(zip(("rotation", "x", "y"), scores.tolist(), strict=True))


@torch.no_grad()
def scored(model: Autoencoder, data: ImageSet, elbo_only: bool = True) -> Scores:
    if elbo_only:
        scores = {"elbo": mean_elbo(model, data, data.split.test)} | factor_scores(model, data)
    else:
        scores = evaluate(model, data)
    if data.kind == "mnist":
        rest = [i for i in range(sum(model.sizes)) if i not in scores["appearance_dimensions"]]
        scores["paired_r2"] = paired_r2(model, data, rest)
    return scores


@torch.no_grad()
def with_causes(model: Autoencoder, data: ImageSet) -> Scores:
    """Also ask the canonical pixels for the digit, and z_A for the turn that was applied."""
    generator, pixels, codes = torch.Generator().manual_seed(0), [], []
    for rows in (data.split.train[:10_000], data.split.test[:2_000]):
        images, poses = perturb(data.read(rows), generator)
        factors = {"digit": data.factors["digit"][rows], "turn": poses[:, 0].numpy()}
        canonical = torch.cat([model.canonicalize(some) for some in images.split(500)])
        pixels.append(Coded(canonical.flatten(1).numpy(), factors))
        codes.append(Coded(encode_all(model, images.split(500)), factors))
    return scored(model, data) | {
        "digit_from_pixels": neighbour_score(*pixels, "digit", list(range(images[0].numel()))),
        "turn_from_appearance": neighbour_score(*codes, "turn", [0, 1]),
    }


def comparison(data: str) -> str:
    rows = []
    for (model, title), published in zip(MODELS.items(), PUBLISHED[data], strict=True):
        run = stored(f"{data}-{model}")
        bounds = f"{run['elbo']:.1f}", f"{run['log_likelihood']:.1f}"
        size = f"{run['parameters'] / 1e6:.2f} M"
        rows.append([title, *bounds, f"{run['dscore']:.3f}", size, " / ".join(map(str, published))])
    return markdown(["model", "ELBO", "log p(x)", "Dscore", "parameters", "published"], rows)


def bodies() -> str:
    rows = []
    for (model, title), published in zip(MODELS.items(), PUBLISHED["bodies"], strict=True):
        if not (runs := finished(POSES[model])):
            continue
        elbo, dscore = ([run[key] for run in runs] for key in ("elbo", "dscore"))
        rows.append([title, len(runs), f"{mean(elbo):.1f}", spread(dscore), published[2]])
    return markdown(["model", "seeds", "ELBO", "Dscore", "published Dscore"], rows)


def digits() -> str:
    rows = []
    for title, names in DIGITS.items():
        runs = finished(names)
        known = [run["factors"]["digit"] for run in runs]
        elbo, dscore = mean(run["elbo"] for run in runs), spread([run["dscore"] for run in runs])
        rest = [mean(digit["perspective"] for digit in known)]
        rest += [mean(run["paired_r2"][pose] for run in runs) for pose in ("rotation", "x", "y")]
        rows.append([title, len(runs), f"{elbo:.1f}", dscore, *(f"{score:.2f}" for score in rest)])
    header = ["preset", "seeds", "ELBO", "digit from z_A", "digit from z_P"]
    return markdown([*header, "R² turn", "R² x", "R² y"], rows)


def causes() -> str:
    keys = ("digit_from_pixels", "dscore", "turn_from_appearance")
    rows = [
        [title, *(f"{run[key]:.3f}" for key in keys)]
        for title, (name, _) in CAUSES.items()
        for run in finished([name])
    ]
    header = ["`map`, seed 0", "digit from canonical pixels", "digit from z_A", "R² turn from z_A"]
    return markdown(header, rows)


def tables() -> Tables:
    own = {"bodies": bodies(), "codes": digits(), "causes": causes()}
    return {(PAGE, k): table for k, table in (own | {d: comparison(d) for d in PAPER}).items()}


if __name__ == "__main__":
    for name in missing(RUNS, __doc__):
        score = partial(scored, elbo_only=name.startswith(("map", "bodies")))
        measure(name, RUNS[name], with_causes if name in dict(CAUSES.values()) else score)
    publish_all(tables())
