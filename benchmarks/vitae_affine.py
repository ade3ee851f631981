"""C-VITAE on MNIST with each of the three affine parametrisations, across learning rates.

    FLOWKIT_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.vitae_affine

It resumes as benchmarks.vitae_table does, and writes a table and docs/images/vitae-affine.png.
"""

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.pages import IMAGES, markdown, publish
from benchmarks.vitae_runs import Scores, measure, stored
from flowkit_examples.training.pictures import save_figure
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.datasets import ImageSet
from flowkit_examples.vitae.evaluation import mean_elbo
from flowkit_examples.vitae.training import Options

FAMILIES = {"matrix": "AffineMatrix", "decomposed": "AffineDecomposed", "expm": "AffineExpm"}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
STEPS, BATCH_SIZE = 900, 64


@torch.no_grad()
def score(model: Autoencoder, data: ImageSet) -> Scores:
    return {"elbo": mean_elbo(model, data, data.test)}


def elbo(family: str, rate: float) -> float:
    """Return the test ELBO, or NaN for a run that diverged."""
    name = f"affine-{family}-{rate:g}"
    options = Options(
        data="mnist", transform=family, learning_rate=rate, steps=STEPS, batch_size=BATCH_SIZE
    )
    measure(name, options, score)
    return stored(name).get("elbo", np.nan)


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


def main() -> None:
    elbos = {title: np.array([elbo(name, r) for r in RATES]) for name, title in FAMILIES.items()}
    rows = [
        [title, *("diverged" if np.isnan(value) else f"{value:.1f}" for value in values)]
        for title, values in elbos.items()
    ]
    table = markdown(["learning rate", *(f"{rate:g}" for rate in RATES)], rows)
    publish("vitae-results.md", "affine", table)
    save_figure(IMAGES / "vitae-affine.png", plot(elbos))


if __name__ == "__main__":
    main()
