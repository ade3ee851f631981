"""The application as the driver knows it, and ``train`` for programs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowkit.flows import frame_mask
from flowkit_examples import pretrained
from flowkit_examples.cnf_video.data import Dataset, open_for_training
from flowkit_examples.cnf_video.model import APPLICATION, ModelConfig, VideoModel, load
from flowkit_examples.cnf_video.models.baselines import CDSVAE, restyled
from flowkit_examples.cnf_video.models.motion_prior import MotionPrior
from flowkit_examples.cnf_video.recipe import MAX_WIDTH, Recipe, Train
from flowkit_examples.cnf_video.report import add_pictures
from flowkit_examples.cnf_video.scoring import judge
from flowkit_examples.cnf_video.scoring.evaluation import all_scores, validation_scores
from flowkit_examples.cnf_video.scoring.tables import score_tables
from flowkit_examples.cnf_video.segments import Latents, Segments
from flowkit_examples.data import Clips
from flowkit_examples.errors import InputError
from flowkit_examples.training.driver import Application, Scores
from flowkit_examples.training.loop import Stage
from flowkit_examples.training.run import Run

_BORROWED = "autoencoder"
_MOST_MOTION_STEPS, _MOST_SOUND_STEPS = 1800, 400
_LEAST_CARRIED = 32


def train(data: Any, out: str | Path | None = None, **options: Any) -> VideoModel:
    """Do what ``flowkit-video train`` does, and return what :func:`load` gives for its folder.

    Args:
        data: A path; an array or tensor, such as ``(N, T, C, H, W)`` or ``(N, T, D)``; or a list of
            paths or of recordings. What is not a path is saved in the run folder.
        out: The run folder.
        **options: The command's flags, with underscores. Beside data in memory, ``labels``,
            ``groups`` and ``split`` may hold a value for each recording.

    Example:
        >>> import torch
        >>> model = train(torch.randn(6, 5, 3), out=folder, steps=2)  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...
        >>> model.size
        3
    """
    return load(VIDEO.train(data, out, options))


def _read(run: Run[Train]) -> Dataset:
    options = run.options
    data = open_for_training(options, _earlier(run) if options.autoencoder else None)
    if data.clips.shape[-1] > MAX_WIDTH:
        raise InputError(
            f"expected at most {MAX_WIDTH} values in a time step, but {options.data} has "
            f"{data.clips.shape[-1]}; check --layout, or reduce the vectors first"
        )
    data.divide(run, _recipe(run, data).validation)
    data.label(options)
    return data


def _earlier(run: Run[Train]) -> ModelConfig:
    """The configuration that a resumed run began with, or else that of ``--autoencoder``."""
    return run.recipe or load(str(run.options.autoencoder)).config


def _recipe(run: Run[Train], data: Dataset) -> Recipe:
    if run.is_resumed:
        return run.recipe.recipe
    if not run.options.autoencoder:
        return run.options.recipe(data.kind)
    lender = _earlier(run)
    return run.options.recipe_on(lender.recipe.codec, data.kind, max(lender.shape[-2:]))


def _configure(run: Run[Train], data: Dataset) -> ModelConfig:
    clips, recipe = data.clips, _recipe(run, data)
    # Drawn sets have no pixels of the user's, and tiny frames too few to track.
    if not isinstance(clips, Clips) or min(clips.shape[-2:]) < _LEAST_CARRIED:
        recipe = replace(recipe, retoucher_steps=0)
    config = ModelConfig(data.kind, clips.shape, int(data.lengths.max()), recipe, clips.fps)
    if isinstance(clips, Clips):
        columns = tuple(clips.columns)
        return replace(config, step_shape=clips.step_shape, columns=columns, whites=clips.whites)
    return config


def _fit(run: Run[Train], model: VideoModel, data: Dataset) -> None:
    if model.retoucher:
        pretrained.dino()  # The report needs it, so a failed download should come first.
    if not run.options.autoencoder:
        model.codec.fit(data, run)
    elif run.has_tensors(_BORROWED):
        model.codec.load_state_dict(run.read_tensors(_BORROWED)[0])
    else:
        model.codec.load_state_dict(load(run.options.autoencoder).codec.state_dict())
        if run.is_writer:  # The other run may be gone when this one is resumed.
            run.write_tensors(_BORROWED, model.codec.state_dict(), {})
    fit_codes(model, encoded(model, data, run), run)
    if model.retoucher:
        steps = model.config.recipe.retoucher_steps
        model.retoucher.fit(data, min(run.options.steps or steps, steps), run)
    model.cpu()


@torch.no_grad()
def encoded(model: VideoModel, data: Dataset, run: Run[Train]) -> Latents:
    """Cache the latents of the clips to fit, and of those held out."""
    codec = model.codec.to(run.device)

    def encode(frames: Tensor) -> Tensor:
        return codec.encode(frames.to(run.device)).cpu()

    def segments(clips: Tensor) -> Segments:
        values = data.map_frames(encode, clips)
        if isinstance(model.codes, CDSVAE):
            generator = torch.Generator().manual_seed(run.seed_for("restyle"))
            batches = map(data.batch, data.in_groups(clips))
            copies = [encode(restyled(x, generator)[frame_mask(x, real)]) for x, real in batches]
            values = torch.cat([values, torch.cat(copies)], 1)
        return Segments.of(values, data, clips, model.config.recipe.segment)

    fitted, held_out, _ = data.split
    return Latents(segments(fitted), segments(held_out) if len(held_out) else None)


def fit_codes(model: VideoModel, latents: Latents, run: Run[Train]) -> None:
    """Train the model of the latents, and then the prior of its finished λ."""
    options, lengths = run.options, latents.fitted.lengths
    # A flow soon learns a few clips by heart, and then takes any other for an outlier.
    usual = min(max(round(55 * len(lengths) ** 0.5), 900), model.config.recipe.most_steps)
    pace = options.steps or usual, options.batch_size, options.learning_rate
    unequal = lengths if lengths.min() < lengths.max() else None
    stage = Stage("flow", *pace, max_gradient_norm=5, lengths=unequal)
    model.codes.fit(latents, stage, run)
    if isinstance(model.motion_prior, MotionPrior):
        codes = model.codes.cpu()
        dynamic = latents.mapped(lambda x, lengths: codes.encode(x, lengths)[1])
        # A sound has many frames, and its next one depends on the last few alone.
        of_sound = model.config.kind == "audio"
        most = _MOST_SOUND_STEPS if of_sound else _MOST_MOTION_STEPS
        stage = replace(stage, name="motion", steps=min(stage.steps, most))
        dynamic.fit(
            model.motion_prior, Segments.excerpts if of_sound else Segments.batch, stage, run
        )


def _score(run: Run[Train], model: VideoModel, data: Dataset) -> Scores:
    # A trial run of a few steps should not wait for a full judge.
    steps = min(run.options.steps or judge.STEPS, judge.STEPS)
    scores = all_scores(model, data, run.path, run.options.device, steps)
    return scores | validation_scores(run.history)


VIDEO = Application(
    name=APPLICATION,
    options=Train,
    recipe=ModelConfig,
    read=_read,
    configure=_configure,
    fit=_fit,
    score=_score,
    tables=score_tables,
    report=add_pictures,
)
