"""C-VITAE on MNIST with each of the three affine parametrisations, across learning rates.

    FLOWKIT_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.vitae_affine

It resumes as benchmarks.vitae_table does, and writes a table and docs/images/vitae-affine.png.
"""

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.pages import IMAGES, Tables, markdown, publish_all
from benchmarks.vitae_runs import PAGE, Scores, measure, missing, stored
from flowkit_examples.training.pictures import save_figure
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.models.base import Autoencoder
from flowkit_examples.vitae.scoring import mean_elbo

FAMILIES = {"matrix": "AffineMatrix", "decomposed": "AffineDecomposed", "expm": "AffineExpm"}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
FLAGS = {"data": "mnist", "preset": "paper", "steps": 900, "batch_size": 64}
RUNS = {
    f"affine-{family}-{rate:g}": FLAGS | {"transform": family, "learning_rate": rate}
    for family in FAMILIES
    for rate in RATES
}


@torch.no_grad()
def score(model: Autoencoder, data: ImageSet) -> Scores:
    return {"elbo": mean_elbo(model, data, data.split.test)}


def stored_elbos() -> dict[str, np.ndarray]:
    """Each family's test ELBO at each rate, with NaN for a run that diverged."""
    return {
        title: np.array([stored(f"affine-{name}-{rate:g}").get("elbo", np.nan) for rate in RATES])
        for name, title in FAMILIES.items()
    }


def plot(elbos: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="test ELBO, nats")
    for row, ((title, values), marker) in enumerate(zip(elbos.items(), "s^o", strict=True)):
        (line,) = axes.plot(RATES, values, marker=marker, fillstyle="none", label=title)
        for rate in np.array(RATES)[np.isnan(values)]:
            where = {"transform": axes.get_xaxis_transform(), "ha": "center"}
            axes.text(rate, 0.03 + 0.06 * row, "diverged", color=line.get_color(), **where)
    axes.set_xlim(RATES[0] / 1.5, RATES[-1] * 1.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def tables() -> Tables:
    rows = [
        [title, *("diverged" if np.isnan(value) else f"{value:.1f}" for value in values)]
        for title, values in stored_elbos().items()
    ]
    return {(PAGE, "affine"): markdown(["learning rate", *(f"{r:g}" for r in RATES)], rows)}


if __name__ == "__main__":
    for name in missing(RUNS, __doc__):
        measure(name, RUNS[name], score)
    publish_all(tables())
    save_figure(IMAGES / "vitae-affine.png", plot(stored_elbos()))
