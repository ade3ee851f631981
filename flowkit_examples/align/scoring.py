"""Aligning a whole set, and scoring the result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist

from flowkit_examples.align.data import Data, class_numbers, resampled, select
from flowkit_examples.align.model import Aligner
from flowkit_examples.data.read.series import SeriesSet
from flowkit_examples.errors import InputError
from flowkit_examples.training.driver import Scores

_VALUES_AT_ONCE, _SERIES_AT_ONCE = 2**18, 256


@dataclass(frozen=True)
class Alignment:
    """A set at one length, before and after, each ``(N, C, L)``."""

    series: SeriesSet
    before: np.ndarray
    after: np.ndarray
    sources: np.ndarray
    """``(N, L)``: where each aligned step came from, as a share of its series' duration."""

    def means(self) -> np.ndarray:
        """Return each class's mean before and after, ``(2, classes, C, L)``."""
        return np.array([_means(x, class_numbers(self.series)) for x in (self.before, self.after)])


@torch.no_grad()
def align(model: Aligner, series: SeriesSet, length: int | None = None) -> Alignment:
    """Align series at one length, by default the model's."""
    if (channels := len(series.values[0])) != model.channels:
        raise InputError(
            f"expected {model.channels} channel{'s' * (model.channels > 1)} as in training, got "
            f"{channels}; check --data and --layout"
        )
    before, device = resampled(series.values, length or model.length), model.scale.device
    dtype = torch.float32 if device.type == "mps" else torch.float64
    grid = torch.linspace(-1, 1, before.shape[2], dtype=dtype, device=device)[:, None]
    after, sources = [], []
    size = min(max(_VALUES_AT_ONCE // before[0].size, 1), _SERIES_AT_ONCE)
    for batch in torch.from_numpy(before).to(dtype).split(size):
        aligned, t = model(batch.to(device))
        after.append(aligned.cpu())
        sources.append((t.inv(grid)[..., 0].cpu() + 1) / 2)
    return Alignment(series, before, torch.cat(after).numpy(), torch.cat(sources).numpy())


def align_each(
    model: Aligner, series: SeriesSet, length: int | None = None
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Align each series, by default at its own length, and give the step that each step was."""
    groups, aligned, warps = defaultdict(list), list(series.values), list(series.values)
    for row, values in enumerate(series.values):
        groups[length or values.shape[1]].append(row)
    for steps, rows in groups.items():
        result = align(model, select(series, rows), steps)
        for row, after, sources in zip(rows, result.after, result.sources, strict=True):
            aligned[row], warps[row] = after, sources * (series.values[row].shape[1] - 1)
    return aligned, warps


def all_scores(model: Aligner, classes: Sequence[str], data: Data) -> Scores:
    about = {"data": data.about, "series": len(data.test.names)}
    return about | score(model, classes, align(model, data.test))


def score(model: Aligner, classes: Sequence[str], alignment: Alignment) -> Scores:
    """Score a set at the model's length. ``classes`` are the names that the model trained on."""
    series, scale = alignment.series, model.scale.cpu().numpy()
    indices, means = class_numbers(series), alignment.means()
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
    scores: Scores = {"variance": variance, "fit_error": fit}
    groups = indices if series.classes else _shapes(model, alignment.after)
    if not series.classes:
        scores["shapes"] = int(groups.max()) + 1
    if groups.any():
        scores["between"] = {
            k: error(_means(x, groups)[groups], x.mean(0)) for k, x in stages.items()
        }
    if len(classes) > 1 and series.classes:
        if unknown := sorted(set(series.classes) - set(classes)):
            raise InputError(
                f"expected the classes of training ({', '.join(classes[:10])}), got "
                f"{unknown[0]!r}; correct it, or pass --label-column none"
            )
        scores["accuracy"] = {}
        for (name, x), centroids in zip(stages.items(), model.centroids.cpu().numpy(), strict=True):
            flat = [(values / scale).reshape(len(values), -1) for values in (x, centroids)]
            nearest = np.array(classes)[cdist(*flat).argmin(1)]
            scores["accuracy"][name] = float(np.mean(nearest == np.array(series.classes)))
    return scores


def _shapes(model: Aligner, aligned: np.ndarray) -> np.ndarray:
    """Number the templates that some series is nearest to, and give each series' number."""
    batches = torch.from_numpy(aligned).split(_SERIES_AT_ONCE)
    nearest = [model.nearest(batch.to(model.scale)).cpu() for batch in batches]
    return np.unique(torch.cat(nearest), return_inverse=True)[1]


def _means(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.array([x[groups == group].mean(0) for group in range(groups.max() + 1)])
