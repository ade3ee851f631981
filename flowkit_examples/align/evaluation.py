"""Aligning a whole set, and scoring the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist

from flowkit_examples.align.model import Aligner
from flowkit_examples.align.series import Series
from flowkit_examples.errors import InputError

_VALUES_AT_ONCE = 2**18

Scores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Alignment:
    """A set at one length, before and after, each ``(N, C, L)``."""

    series: Series
    before: np.ndarray
    after: np.ndarray
    sources: np.ndarray
    """``(N, L)``: where each aligned step came from, as a share of its series' duration."""

    def means(self) -> np.ndarray:
        """Return each class's mean before and after, ``(2, classes, C, L)``."""
        classes = self.series.class_indices()
        members = [classes == index for index in range(classes.max() + 1)]
        return np.array([[x[rows].mean(0) for rows in members] for x in (self.before, self.after)])


@torch.no_grad()
def align(model: Aligner, series: Series, length: int) -> Alignment:
    if series.channels != model.channels:
        raise InputError(
            f"expected {model.channels} channel{'s' * (model.channels > 1)} as in training, got "
            f"{series.channels}; check --data and --layout"
        )
    before = series.resampled(length)
    grid = torch.linspace(-1, 1, length, dtype=torch.float64)[:, None]
    after, sources = [], []
    for batch in torch.from_numpy(before).split(
        max(min(_VALUES_AT_ONCE // before[0].size, 256), 1)
    ):
        aligned, t = model(batch)
        after.append(aligned)
        sources.append((t.inv(grid)[..., 0] + 1) / 2)
    return Alignment(series, before, torch.cat(after).numpy(), torch.cat(sources).numpy())


def set_centroids(model: Aligner, series: Series) -> None:
    model.centroids.copy_(torch.from_numpy(align(model, series, model.length).means()))


def score(model: Aligner, classes: Sequence[str], alignment: Alignment) -> Scores:
    """Score a set at the model's length. ``classes`` are the names that the model trained on."""
    series, scale = alignment.series, model.scale.numpy()
    indices, means = series.class_indices(), alignment.means()
    stages = {"before": alignment.before, "after": alignment.after}
    # A warp can lower the variance by squeezing away what differs. Warping the mean back onto each
    # series, whose every step then counts, cannot be helped that way.
    grid = np.linspace(0, 1, model.length)
    restored = [
        [np.interp(grid, sources, channel) for channel in means[1, index]]
        for sources, index in zip(alignment.sources, indices, strict=True)
    ]

    def error(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.mean(((a - b) / scale) ** 2))

    variance = {name: error(x, means[i, indices]) for i, (name, x) in enumerate(stages.items())}
    fit = {"before": variance["before"], "after": error(alignment.before, np.array(restored))}
    scores = {"variance": variance, "fit_error": fit}
    if len(classes) > 1 and series.labels:
        if unknown := sorted(set(series.labels) - set(classes)):
            raise InputError(
                f"expected the classes of training ({', '.join(classes[:10])}), got "
                f"{unknown[0]!r}; correct it, or pass --label-column none"
            )
        scores["accuracy"] = {}
        for (name, x), centroids in zip(stages.items(), model.centroids.numpy(), strict=True):
            flat = [(values / scale).reshape(len(values), -1) for values in (x, centroids)]
            nearest = np.array(classes)[cdist(*flat).argmin(1)]
            scores["accuracy"][name] = float(np.mean(nearest == np.array(series.labels)))
    return scores
