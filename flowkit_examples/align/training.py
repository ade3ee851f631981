"""The application as the driver knows it, and ``train`` for programs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

from flowkit_examples.align.data import Data, class_names, for_training, select, summary
from flowkit_examples.align.model import Aligner
from flowkit_examples.align.recipe import PRESETS, Recipe, Train
from flowkit_examples.align.report import add_pictures, score_tables
from flowkit_examples.align.scoring import align, all_scores
from flowkit_examples.errors import InputError
from flowkit_examples.training.driver import Application
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.options import overridden
from flowkit_examples.training.run import Run

# A further template needs this many series, and must explain this share of their first variance.
_SERIES_PER_SHAPE, _LEAST_GAIN = 5, 0.02
_CLUSTERED_SERIES = 2000


def train(data: Any, out: str | Path | None = None, **options: Any) -> Aligner:
    """Do what ``flowkit-align train`` does, and return what :func:`load` gives for its folder.

    Args:
        data: A path; an array or tensor, ``(N, L)`` or ``(N, C, L)``; or a list of paths or of
            series, each ``(L,)`` or ``(L, C)``. What is not a path is saved in the run folder.
        out: The run folder.
        **options: The command's flags, with underscores. Beside data in memory, ``labels`` and
            ``split`` may hold a value for each series.

    Example:
        >>> model = train(torch.randn(6, 20), out=folder, steps=2)  # doctest: +ELLIPSIS
        Training on 6 series of 20 steps, 1 channel, no labels
        ...
        >>> model.length
        20
    """
    return load(ALIGN.train(data, out, options))


def load(run_folder: str | Path) -> Aligner:
    """Load a finished run of ``flowkit-align train``, on the CPU and in eval mode.

    Example:
        >>> aligned, t = load(align_run)(torch.randn(4, 1, 16))
        >>> aligned.shape, t.batch_size
        (torch.Size([4, 1, 16]), 4)
    """
    return RunFolder(run_folder, ALIGN.name).load_model(Recipe)


def _configure(run: Run[Train], data: Data) -> Recipe:
    channels, classes = len(data.series.values[0]), max(len(class_names(data.series)), 1)
    recipe = overridden(PRESETS[run.options.preset], run.options)
    if classes > 1 and run.options.templates:
        raise InputError(
            "expected --templates only without labels, since each class has its own; leave it out, "
            "or pass --label-column none"
        )
    model = replace(recipe.model, channels=channels, length=data.length, classes=classes)
    return replace(recipe, model=overridden(model, run.options))


def _fit(run: Run[Train], model: Aligner, data: Data) -> None:
    """Align each class; or align all series, tell their shapes apart, and align each shape."""
    recipe = overridden(run.recipe, run.options)
    (values, classes), (rows, held, _) = data.tensors, data.split
    series = select(data.series, rows.tolist())
    if run.is_writer:
        print(f"Training on {summary(series)}")

    def stage(name: str, steps: int, groups: Tensor) -> None:
        validation = (values[held], groups[held]) if len(held) else None
        pace = steps, recipe.batch_size, recipe.learning_rate
        plan = Stage(name, *pace, max_gradient_norm=1.0, validation=validation)
        fit(model, lambda at, _: (values[rows[at]], groups[rows[at]]), len(rows), plan, run)

    most = min(recipe.templates, len(rows) // _SERIES_PER_SHAPE) if model.classes == 1 else 1
    later = 2 * recipe.steps // 5 if most > 1 else 0
    model.initialize(values[rows])
    stage("model", recipe.steps - later, classes)
    if later:
        stage("shapes", later, _shapes(model.cpu(), data, most))
    model.cpu().centroids.copy_(torch.from_numpy(align(model, series).means()))


def _shapes(model: Aligner, data: Data, most: int) -> Tensor:
    """Cluster the aligned series, give the model a template for each shape, and say whose it is.

    Series that differ in timing alone are alike once aligned, and so keep one template.
    """
    found, rows = align(model, data.series), data.split.train.numpy()
    rows = rows[:: -(-len(rows) // _CLUSTERED_SERIES)]
    both = torch.from_numpy(np.stack([found.before, found.after]))
    before, after = model.standardize(both).flatten(2).numpy()
    price = _LEAST_GAIN * len(rows) * before[rows].var(0).sum()
    counts = range(1, min(most, len(np.unique(after[rows], axis=0))) + 1)
    fits = [KMeans(count, n_init=3, random_state=0).fit(after[rows]) for count in counts]
    best = min(fits, key=lambda clusters: clusters.inertia_ + price * clusters.n_clusters)
    model.set_templates(torch.from_numpy(best.cluster_centers_).unflatten(1, (model.channels, -1)))
    return torch.from_numpy(best.predict(after)).long()


ALIGN = Application(
    name="align",
    options=Train,
    recipe=Recipe,
    read=for_training,
    configure=_configure,
    fit=_fit,
    score=lambda run, model, data: all_scores(model, class_names(data.series), data),
    tables=score_tables,
    report=add_pictures,
)
