"""A run's tables and pictures, for ``report.html``."""

from typing import Any

import torch

from flowkit_examples.training.report import Report, Table
from flowkit_examples.vitae import plots
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.models.base import Autoencoder, Warping

SHOWN, AVERAGED = 8, 256


def tables(scores: dict[str, Any]) -> list[Table]:
    """Return a heading, a caption and rows for each group of scores."""
    rows: list[list[object]] = [
        ["score", "value"],
        ["ELBO, nats", f"{scores['elbo']:.1f}"],
        ["log p(x), nats", f"{scores['log_likelihood']:.1f}"],
    ]
    images = "held-out images" if scores["held_out"] else "training images: none is held out"
    caption = (
        f"On {scores['test_images']:,} {images}. Higher is better. log p(x) is an "
        "importance-weighted bound."
    )
    if "dscore" in scores:
        rows.append(["Dscore", f"{scores['dscore']:.3f}"])
        caption += " The Dscore measures disentanglement, from 0 to 1."
    if "factors" not in scores:
        return [("Scores", caption, rows)]
    columns = ("appearance", "perspective", "chance")
    factors: list[list[object]] = [["factor", "z_A", "z_P", "chance"]]
    for name, factor in scores["factors"].items():
        measure = "R²" if factor["measure"] == "r2" else "accuracy"
        factors.append([f"{name} ({measure})", *(f"{factor[key]:.3f}" for key in columns)])
    known = (
        "Each factor, predicted by the five nearest neighbours in the appearance code z_A and in "
        "the perspective code z_P. A baseline's z_A is its best dimensions for the Dscore."
    )
    return [("Scores", caption, rows), ("What each code knows", known, factors)]


@torch.no_grad()
def add_pictures(report: Report, model: Autoencoder, data: ImageSet, _: dict[str, Any]) -> None:
    channels, height, width = model.shape
    report.title = f"{model.title} on {data.name}"
    report.summary = (
        f"{data.count:,} {'grey' if channels == 1 else 'colour'} images, {width} wide and {height} "
        f"high. {model.sizes[0]} appearance and {model.sizes[1]} perspective dimensions; "
        f"{model.count_parameters():,} parameters."
    )
    rows = data.split.test[:SHOWN]
    images = torch.cat(list(data.batches(rows))).to(model.device)
    names = ""
    if data.images:
        names = f" From the left: {', '.join(data.names[row] for row in rows.tolist())}."
    caption = f"Test images above what their codes decode to.{names}"
    decoded = plots.above(images, model.decode(*model.encode(images)))
    report.picture("reconstructions.png", "Reconstructions", caption, decoded)
    first, total = model.sizes[0], sum(model.sizes)
    if isinstance(model, Warping):
        parts = {"appearance": range(first), "perspective": range(first, total)}
        swapped = "The appearance of the image at the left, in the perspective of the image above."
        caption = "The same images above themselves with their perspective undone."
        canonical = plots.above(images, model.canonicalize(images))
        report.picture("canonical.png", "Canonical images", caption, canonical)
        caption = f"The mean of up to {AVERAGED} test images, before and after they are canonical."
        means = plots.means(model, data.batches(data.split.test[:AVERAGED]))
        report.picture("means.png", "The mean image", caption, means)
        caption = "A square grid of the canonical frame, moved by each image's transform."
        figure = plots.deformations(model, images)
        report.picture("deformations.png", "Learned deformations", caption, figure)
    else:
        parts = {"latent": range(total)}
        swapped = (
            f"The first {first} dimensions from the image at the left, and the rest from the image "
            "above. Nothing in this model gives the two parts a meaning."
        )
    caption = f"Each of the first image's dimensions, up to {SHOWN}, goes from −3 to 3 along a row."
    for part, dimensions in parts.items():
        sheet = plots.traversals(model, images[0], dimensions[:SHOWN])
        report.picture(f"traversals-{part}.png", f"Traversals of the {part} code", caption, sheet)
    report.picture("swaps.png", "Swaps", swapped, plots.swaps(model, images[:6], images[:6]))
    caption = "Codes drawn from the prior."
    report.picture("samples.png", "Samples", caption, plots.samples(model, 24, seed=0))
