"""The flags of a training run, and the run itself."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flowkit_examples.align.evaluation import set_centroids
from flowkit_examples.align.model import Aligner
from flowkit_examples.align.series import Series
from flowkit_examples.align.sources import BUILT_IN, Source
from flowkit_examples.errors import InputError
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.options import TrainOptions, require_at_most, require_positive
from flowkit_examples.training.run import Run

# A warp has few cells, so a longer series says no more about it.
MAX_TRAINING_LENGTH = 1024
MAX_TEMPLATE_VALUES = 10_000_000
_LIMITS = {"cells": 256, "batch_size": 4096, "jitter": 2, "passes": 8}


@dataclass(frozen=True, kw_only=True)
class Options(Source, TrainOptions):
    """What a run learns, and from what."""

    built_in = BUILT_IN
    changeable = (*TrainOptions.changeable, "labels")

    data: str = "beats"
    """beats; or a CSV or TSV table, an array, a UCR set's folder, or a folder of series."""
    cells: int = 16
    """The pieces of a warp. More give finer warps."""
    fixed_ends: bool = False
    """Keep each series' first and last steps in place."""
    stiffness: float = 0.1
    """The cost of stretching time. Raise it if peaks get squeezed."""
    separation: float = 0.1
    """The reward for keeping classes apart. With 0, warps only fit each class."""
    jitter: float = 0.15
    """The strength of the random warps that vary the series in training."""
    passes: int = 1
    """How often the trained network warps a series. A second pass can line up sharp peaks."""
    steps: int = 400
    """Raise it for more than a few hundred series."""
    batch_size: int = 16
    """Over all processes."""
    learning_rate: float = 3e-3
    """Adam's peak rate."""

    def check(self) -> None:
        require_positive(self, "passes", "steps", "batch_size", "learning_rate")
        require_positive(self, "stiffness", "separation", "jitter", or_zero=True)
        if self.cells < 2:
            raise InputError(f"expected --cells to be at least 2, got {self.cells}")
        require_at_most(self, _LIMITS)


def train(run: Run[Options], series: Series) -> Aligner:
    """Train on every series, or go on training, and save the weights with the classes' means."""
    options = run.options
    length = min(int(np.median(series.lengths)), MAX_TRAINING_LENGTH)
    _check_classes(series, length)
    values = torch.from_numpy(series.resampled(length)).float()
    classes = torch.from_numpy(series.class_indices())
    config: dict[str, Any] = {
        "channels": series.channels,
        "length": length,
        "classes": max(len(series.classes), 1),
    }
    for name in ("cells", "fixed_ends", "stiffness", "separation", "jitter", "passes"):
        config[name] = getattr(options, name)
    checksum = zlib.crc32(values.numpy().data, zlib.crc32(classes.numpy().data))
    facts = {"series": len(series), "classes": series.classes, "checksum": checksum}
    run.write_config(model=config, data=facts)

    model = Aligner(**config)
    model.initialize(values)
    stage = Stage(
        "model", options.steps, options.batch_size, options.learning_rate, max_gradient_norm=1.0
    )
    fit(model, lambda rows, _: (values[rows], classes[rows]), len(series), stage, run)
    set_centroids(model.cpu(), series)
    if run.is_writer:
        run.save_weights(model)
    return model


def _check_classes(series: Series, length: int) -> None:
    classes = max(len(series.classes), 1)
    if classes == len(series):
        raise InputError(
            f"expected at least two series of one class to align, got {series.summary()}; "
            "check --layout and --label-column"
        )
    if classes * series.channels * length > MAX_TEMPLATE_VALUES:
        raise InputError(
            f"expected classes × channels × steps of at most {MAX_TEMPLATE_VALUES:,}, got "
            f"{classes} × {series.channels} × {length}; use fewer classes or channels"
        )
