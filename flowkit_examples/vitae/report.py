"""A run's scores, pictures and ``report.html``."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.training.pictures import save_figure, save_image
from flowkit_examples.training.report import Report, format_table
from flowkit_examples.vitae import views
from flowkit_examples.vitae.architecture import count_parameters
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.datasets import ImageSet
from flowkit_examples.vitae.model import UnconditionalVITAE

HISTORY = "history.png"
SHOWN = 8

Table = tuple[str, str, list[list[object]]]


def tables(scores: dict[str, Any]) -> list[Table]:
    """Return a heading, a caption and rows for each group of scores."""
    rows: list[list[object]] = [
        ["score", "value"],
        ["ELBO, nats", f"{scores['elbo']:.1f}"],
        ["log p(x), nats", f"{scores['log_likelihood']:.1f}"],
    ]
    if "dscore" in scores:
        rows.append(["Dscore", f"{scores['dscore']:.3f}"])
    rows += [[f"paired R², {k}", f"{r2:.3f}"] for k, r2 in scores.get("paired_r2", {}).items()]
    images = "held-out images" if scores["held_out"] else "training images: too few to hold any out"
    caption = (
        f"On {scores['test_images']:,} {images}. Higher is better. log p(x) is an "
        "importance-weighted bound."
    )
    if "dscore" in scores:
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


def as_text(scores: dict[str, Any]) -> str:
    return "\n\n".join(format_table(rows) for _, _, rows in tables(scores))


@torch.no_grad()
def write_report(
    folder: Path, run: Path, model: Autoencoder, data: ImageSet, source: str, scores: dict[str, Any]
) -> None:
    """Write ``metrics.json``, the pictures and the page into ``folder``."""
    files.write_json(folder / "metrics.json", scores)
    channels, height, width = model.shape
    report = Report(
        f"{model.title} on {Path(source).name or source}",
        f"{data.count:,} {'grey' if channels == 1 else 'colour'} images, {width} wide and {height} "
        f"high. {model.sizes[0]} appearance and {model.sizes[1]} perspective dimensions; "
        f"{count_parameters(model):,} parameters.",
    )
    for table in tables(scores):
        report.table(*table)
    rows = data.test[:SHOWN]
    images = torch.cat(list(data.batches(rows))).to(next(model.parameters()).device)
    names = ""
    if data.names is not None:
        names = f" From the left: {', '.join(data.names[row] for row in rows.tolist())}."
    for name, (heading, caption, sheet) in _sheets(model, images, names).items():
        save_image(folder / name, sheet)
        report.picture(heading, caption, folder / name)
    if isinstance(model, UnconditionalVITAE):
        save_figure(path := folder / "deformations.png", views.deformations(model, images))
        caption = "A square grid of the canonical frame, moved by each image's transform."
        report.picture("Learned deformations", caption, path)
    if (run / HISTORY).is_file():
        report.picture("Training", "The terms of the loss, in nats an image.", run / HISTORY)
    report.write(folder / "report.html")


def _sheets(model: Autoencoder, images: Tensor, names: str) -> dict[str, tuple[str, str, Tensor]]:
    sheets = {
        "reconstructions.png": (
            "Reconstructions",
            f"Test images above what their codes decode to.{names}",
            views.above(images, model.decode(*model.encode(images))),
        )
    }
    moved = "A row for each dimension of the first image's code, which goes from −3 to 3."
    swapped = "The appearance of the image at the left, in the perspective of the image above."
    first, total = model.sizes[0], sum(model.sizes)
    if isinstance(model, UnconditionalVITAE):
        parts = {"appearance": range(first), "perspective": range(first, total)}
        sheets["canonical.png"] = (
            "Canonical images",
            "The same images above themselves with their perspective undone.",
            views.above(images, model.canonicalize(images)),
        )
    else:
        parts = {"latent": range(total)}
        swapped = (
            f"The first {first} dimensions from the image at the left, and the rest from the image "
            "above. Nothing in this model gives the two parts a meaning."
        )
    for part, dimensions in parts.items():
        sheet = views.traversals(model, images[0], dimensions)
        sheets[f"traversals-{part}.png"] = (f"Traversals of the {part} code", moved, sheet)
    return sheets | {
        "swaps.png": ("Swaps", swapped, views.swaps(model, images[:6], images[:6])),
        "samples.png": ("Samples", "Codes drawn from the prior.", views.samples(model, 24, seed=0)),
    }
