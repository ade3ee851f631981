"""The application as the driver knows it, and ``train`` and ``load`` for programs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from flowkit_examples.errors import InputError, NotFiniteError
from flowkit_examples.training.driver import Application
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.run import Run
from flowkit_examples.vitae.data import ImageSet, open_images
from flowkit_examples.vitae.features import described, needs_features
from flowkit_examples.vitae.models.base import Autoencoder
from flowkit_examples.vitae.models.map import Map, MappedVITAE, Pairs
from flowkit_examples.vitae.models.portraits import Congealing, Imitation, PortraitVITAE
from flowkit_examples.vitae.recipe import Recipe, Train
from flowkit_examples.vitae.report import add_pictures, tables
from flowkit_examples.vitae.scoring import evaluate

_VALIDATION_IMAGES = 64
_MAP_BATCH = 256
_DESCRIBED_IMAGES = 2048
_SCHEDULE: dict[str, Any] = {"warmup": 0.02, "decay": 0.4, "max_gradient_norm": 100.0}


def train(data: Any, out: str | Path | None = None, **options: Any) -> Autoencoder:
    """Do what ``flowkit-vitae train`` does, and return what :func:`load` gives for its folder.

    Args:
        data: A path or a built-in name; an array or tensor, such as ``(N, C, H, W)``; or a list of
            paths or of images. What is not a path is saved in the run folder.
        out: The run folder.
        **options: The command's flags, with underscores. Beside data in memory, ``labels`` and
            ``split`` may hold a value for each image.

    Example:
        >>> model = train(torch.rand(6, 1, 8, 8), out=folder, steps=2)  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...
        >>> model.shape
        (1, 8, 8)
    """
    return load(VITAE.train(data, out, options))


def load(run_folder: str | Path) -> Autoencoder:
    """Return the model of a finished ``flowkit-vitae train``, on the CPU and in eval mode.

    ``model.encode(images)`` takes floats in [0, 1] of shape ``(B, *model.shape)`` to the appearance
    and perspective codes, and ``model.decode(appearance, perspective)`` takes them back.

    Raises:
        ValueError: If the folder is damaged, unfinished or from a newer flowkit.

    Example:
        >>> model = load(vitae_run)
        >>> appearance, perspective = model.encode(torch.rand(3, *model.shape))
        >>> model.decode(appearance, perspective.flip(0)).shape
        torch.Size([3, 1, 16, 16])
    """
    return RunFolder(run_folder, VITAE.name).load_model(Recipe)


def _read(run: Run[Train]) -> ImageSet:
    recipe = run.recipe or run.options.chosen("files")[1]
    data = open_images(run.options, recipe.longest)
    if data.images is None:
        return data
    split = run.split(data.names, validation=recipe.validation, contents=data.images.contents)
    return data.divided(split)


def _configure(run: Run[Train], data: ImageSet) -> Recipe:
    options = run.options
    if data.images and not options.preset and options.model == "c-vitae" and needs_features(data):
        options = replace(options, preset="portraits")
        if run.is_writer:
            print(
                "These pictures show many different things, so they are aligned by DINOv2's "
                "features. To align them by their pixels, pass --preset photographs."
            )
    return options.recipe(data.kind, data.shape)


def _fit_perspective(run: Run[Train], model: PortraitVITAE, data: ImageSet, steps: int) -> None:
    """Align the training pictures by their features, teach the encoder those warps, and fix it."""
    rows = data.split.train[:_DESCRIBED_IMAGES]
    features, congealing = described(data, rows), Congealing(model, len(rows))
    stage = Stage("features", 40, max(len(rows), 64), 0.02, warmup=0, decay=1, betas=(0.8, 0.99))
    fit(congealing, lambda at, _: (features[at], at), len(rows), stage, run)
    codes, stage = congealing.codes(model, features), Stage("perspective", steps, 32, 3e-3)
    imitation = Imitation(model.to(run.device))
    model.perspective_decoder.requires_grad_(False)
    fit(imitation, lambda at, _: (data.read(rows[at]), codes[at]), len(rows), stage, run)
    imitation.requires_grad_(False)


def _fit(run: Run[Train], model: Autoencoder, data: ImageSet) -> None:
    recipe = run.recipe
    watched = data.split.validation[: _VALIDATION_IMAGES if recipe.validation else 0]
    stage = Stage(
        "model",
        run.options.steps or recipe.steps,  # A resumed run may be given more.
        recipe.batch_size,
        recipe.learning_rate,
        **_SCHEDULE,
        validation=(torch.cat(list(data.batches(watched))),) if len(watched) else None,
    )
    if isinstance(model, PortraitVITAE):
        _fit_perspective(run, model, data, recipe.model.perspective_steps)
    try:
        fit(model, data.load_batch, len(data.split.train), stage, run)
    except InputError:
        raise
    except ValueError as error:
        # A family refuses a singular or overflowing transform before there is a loss to check.
        step = max((row["step"] for row in run.history.get(stage.name, ())), default=0)
        raise NotFiniteError(
            f"the transform broke down after step {step} ({str(error).partition(' in rows')[0]}); "
            "train with a lower --learning-rate"
        ) from error
    if isinstance(model, MappedVITAE):
        # A trial run of a few steps should not wait for a whole map.
        steps = run.options.map_steps or min(recipe.model.map_steps, 4 * stage.steps)
        pace = Stage("map", steps, _MAP_BATCH, 2 * stage.learning_rate, **_SCHEDULE)
        rows = data.split.train[: Pairs.most(model.shape)]
        pairs = Pairs(model, torch.cat(list(data.batches(rows))))
        fit(Map(model), pairs.load_batch, len(rows), pace, run)


VITAE = Application(
    name="vitae",
    options=Train,
    recipe=Recipe,
    read=_read,
    configure=_configure,
    fit=_fit,
    score=lambda run, model, data: evaluate(model, data),
    tables=tables,
    report=add_pictures,
)
