"""The application as the driver knows it, and ``train`` for programs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flowkit_examples.cnf_video import judge, stages
from flowkit_examples.cnf_video.data import Dataset, open_for_training
from flowkit_examples.cnf_video.evaluation import all_scores, validation_scores
from flowkit_examples.cnf_video.model import APPLICATION, ModelConfig, VideoModel, build, load
from flowkit_examples.cnf_video.recipe import MAX_WIDTH, Train
from flowkit_examples.cnf_video.report import add_pictures
from flowkit_examples.cnf_video.tables import score_tables
from flowkit_examples.data import Clips
from flowkit_examples.errors import InputError
from flowkit_examples.training.driver import Application, Scores
from flowkit_examples.training.options import flag, from_stored
from flowkit_examples.training.run import Run

_BORROWED = "autoencoder"
_OF_CODEC = ("latents", "centre", "warp", "sound_autoencoder")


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
    options, like = run.options, _earlier(run) if run.options.autoencoder else None
    data = open_for_training(options, like)
    if data.clips.shape[-1] > MAX_WIDTH:
        raise InputError(
            f"expected at most {MAX_WIDTH} values in a time step, but {options.data} has "
            f"{data.clips.shape[-1]}; check --layout, or reduce the vectors first"
        )
    recipe = _earlier(run).recipe if run.stored_model() else options.recipe(bool(options.groups))
    if options.groups:
        if (recipe.model, recipe.look) != ("flow", "contrast"):
            raise InputError(
                "expected --groups with the flow of --preset recordings, whose f can come from "
                "another clip; leave out the flags that choose another model or loss"
            )
        data.group(options)
    data.label(options)
    if isinstance(data.clips, Clips) or options.split:
        data.split = run.split(data.clips.names, data.clips.sources, validation=recipe.validation)
    else:
        data.split = data.fixed_split(recipe.validation)
    return data


def _earlier(run: Run[Train]) -> ModelConfig:
    """The configuration that a resumed run began with, or else that of ``--autoencoder``."""
    if stored := run.stored_model():
        with run.reading("config.json"):
            return from_stored(ModelConfig, stored)
    return load(str(run.options.autoencoder)).config


def _configure(run: Run[Train], data: Dataset) -> ModelConfig:
    options, clips = run.options, data.clips
    recipe = options.recipe(grouped=bool(options.groups))
    if options.autoencoder:
        lender = _earlier(run)
        _check_no_conflict(options, lender)
        recipe = replace(recipe, **{name: getattr(lender.recipe, name) for name in _OF_CODEC})
    config = ModelConfig(data.kind, clips.shape, int(data.lengths.max()), recipe, clips.fps)
    if isinstance(clips, Clips):
        columns = tuple(clips.columns)
        return replace(config, step_shape=clips.step_shape, columns=columns, whites=clips.whites)
    return config


def _check_no_conflict(options: Train, lender: ModelConfig) -> None:
    if lender.recipe.centre and not options.centre:
        raise InputError(
            "expected no --no-centre beside --autoencoder, whose run settles it; leave one out"
        )
    theirs = {"size": max(lender.shape[-2:]), "latents": lender.recipe.latents}
    for name in (*theirs, "autoencoder_steps"):
        if getattr(options, name) not in (None, theirs.get(name)):
            raise InputError(
                f"expected no {flag(name)} beside --autoencoder, whose run settles it, got "
                f"{getattr(options, name)}; leave one of them out"
            )


def _fit(run: Run[Train], model: VideoModel, data: Dataset) -> None:
    if not run.options.autoencoder:
        stages.train_codec(model, data, run)
    elif run.has_tensors(_BORROWED):
        model.codec.load_state_dict(run.read_tensors(_BORROWED)[0])
    else:
        model.codec.load_state_dict(load(run.options.autoencoder).codec.state_dict())
        if run.is_writer:  # The other run may be gone when this one is resumed.
            run.write_tensors(_BORROWED, model.codec.state_dict(), {})
    latents = stages.encoded(model, data, run)
    stages.train_codes(model, latents, run)
    stages.train_motion_prior(model, latents, run)
    model.cpu()


def _score(run: Run[Train], model: VideoModel, data: Dataset) -> Scores:
    # A trial run of a few steps should not wait for a full judge.
    steps = min(run.options.steps or judge.STEPS, judge.STEPS)
    referee = judge.judge_for(data, steps, run.path, run.options.device) if data.factors else None
    return all_scores(model, data, referee) | validation_scores(run.history)


VIDEO = Application(
    name=APPLICATION,
    options=Train,
    read=_read,
    configure=_configure,
    build=build,
    fit=_fit,
    score=_score,
    tables=score_tables,
    report=add_pictures,
)
