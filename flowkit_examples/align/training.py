"""The application as the driver knows it, and ``train`` for programs."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from flowkit_examples.align.data import Data, class_names, for_training, select, summary
from flowkit_examples.align.evaluation import align, all_scores
from flowkit_examples.align.model import APPLICATION, Aligner, build, load
from flowkit_examples.align.recipe import Recipe, Train
from flowkit_examples.align.report import add_pictures, score_tables
from flowkit_examples.training.driver import Application
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.options import from_stored, overridden
from flowkit_examples.training.run import Run


@dataclass(frozen=True, kw_only=True)
class _Config(Recipe):
    channels: int
    length: int
    classes: int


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


def _configure(run: Run[Train], data: Data) -> _Config:
    channels, classes = len(data.series.values[0]), max(len(class_names(data.series)), 1)
    recipe = asdict(run.options.recipe())
    return _Config(channels=channels, length=data.length, classes=classes, **recipe)


def _fit(run: Run[Train], model: Aligner, data: Data) -> None:
    """Train, or go on training, and then take the classes' means."""
    rows, held = data.split.train, data.split.validation
    series = select(data.series, rows.tolist())
    if run.is_writer:
        print(f"Training on {summary(series)}")
    recipe = overridden(from_stored(_Config, run.settled), run.options)
    pace = recipe.steps, recipe.batch_size, recipe.learning_rate
    validation = data.batch(held) if len(held) else None
    stage = Stage("model", *pace, max_gradient_norm=1.0, validation=validation)
    model.initialize(data.batch(rows)[0])
    fit(model, lambda indices, _: data.batch(rows[indices]), len(rows), stage, run)
    model.cpu().centroids.copy_(torch.from_numpy(align(model, series).means()))


ALIGN = Application(
    name=APPLICATION,
    options=Train,
    read=for_training,
    configure=_configure,
    build=build,
    fit=_fit,
    score=lambda run, model, data: all_scores(model, class_names(data.series), data),
    tables=score_tables,
    report=add_pictures,
)
