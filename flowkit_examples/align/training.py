"""The application as the driver knows it, and ``train`` for programs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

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
    preset = run.options.preset or ("refined" if classes > 1 else "cautious")
    recipe = overridden(PRESETS[preset], run.options)
    if recipe.model.cautious and classes > 1:
        raise InputError(
            f"expected no labels with --preset cautious, got {classes} classes; leave the preset "
            "out, or pass --label-column none"
        )
    model = replace(recipe.model, channels=channels, length=data.length, classes=classes)
    return replace(recipe, model=overridden(model, run.options))


def _fit(run: Run[Train], model: Aligner, data: Data) -> None:
    recipe = overridden(run.recipe, run.options)
    (values, classes), (rows, held, _) = data.tensors, data.split
    series = select(data.series, rows.tolist())
    if run.is_writer:
        print(f"Training on {summary(series)}")
    validation = (values[held], classes[held]) if len(held) else None
    pace = recipe.steps, recipe.batch_size, recipe.learning_rate
    stage = Stage("model", *pace, max_gradient_norm=1.0, validation=validation)
    model.initialize(values[rows])
    fit(model, lambda at, _: (values[rows[at]], classes[rows[at]]), len(rows), stage, run)
    model.cpu().calibrate(values[rows])
    model.centroids.copy_(torch.from_numpy(align(model, series).means()))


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
