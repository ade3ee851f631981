"""``flowkit-video train``."""

import dataclasses
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from flowkit_examples.cnf_video.dataset import BUILT_IN, Dataset, Reading, open_for_training
from flowkit_examples.cnf_video.flags import RecipeFlags
from flowkit_examples.cnf_video.judge import STEPS, judge_for
from flowkit_examples.cnf_video.model import APPLICATION, ModelConfig, VideoModel, load
from flowkit_examples.cnf_video.report import write_report
from flowkit_examples.cnf_video.score_tables import format_scores
from flowkit_examples.cnf_video.scores import flow_scores, swap_scores, validation_scores
from flowkit_examples.cnf_video.stages import train_model
from flowkit_examples.data.sequences import Clips
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import (
    TrainOptions,
    flag,
    from_stored,
    part_of,
    require_at_most,
    require_positive,
)
from flowkit_examples.training.run import Run, training_run

_BORROWED = "autoencoder"
_OF_CODEC = ("latents", "centre", "warp", "sound_autoencoder")
_MAX_WIDTH = 2048
_LIMITS = {
    **dict.fromkeys(("latents", "static", "hidden"), _MAX_WIDTH),
    **dict.fromkeys(("frames", "batch_size", "autoencoder_batch_size"), 4096),
    "layers": 64,
    "size": 512,
}


@dataclass(frozen=True, kw_only=True)
class _Plan:
    data: str = "s-dsprites"
    """s-dsprites, c-dsprites, or a path: videos, frames, arrays, sounds or tables."""
    groups: str | None = None
    """Which recordings show the same person or thing: folders, for their top folder, or a table of
    file names and groups. f then comes from another recording of the group."""
    autoencoder: Path | None = None
    """A finished run whose autoencoder is reused, with its frame size."""
    steps: int | None = None
    """The flow's steps: by default from 900 up to the preset's limit, growing with the clips. The
    look takes as many, up to 1000, and the motion prior up to 1800."""
    batch_size: int = 48
    """The clips in a step of either flow, over all processes."""
    autoencoder_steps: int | None = None
    """The frame autoencoder's steps: by default 5 for each training frame, from 1500 up to the
    preset's limit."""
    autoencoder_batch_size: int = 32
    """The frames in one of them."""
    learning_rate: float = 1e-2
    """Adam's top rate for the flows. The autoencoder's is a quarter of it."""


@dataclass(frozen=True, kw_only=True)
class Train(RecipeFlags, Reading, TrainOptions, _Plan):
    """Train a model, score it on held-out clips and write report.html.

    Example: flowkit-video train --data my_videos --size 64 --frames 8 --out runs/mine
    """

    built_in: ClassVar[tuple[str, ...]] = BUILT_IN

    def run(self) -> None:
        require_positive(self, "steps", "autoencoder_steps", "learning_rate", "fps", *_LIMITS)
        require_at_most(self, _LIMITS | {"memory": _MAX_WIDTH})
        require_positive(self, "memory", "lstms", "beta", "agreement", "noise", or_zero=True)
        require_positive(self, "blur", "evenness", "cycle", "static_kl", "dynamic_kl", or_zero=True)
        groups = self.groups
        if groups not in (None, "folders"):
            groups = str(Path(str(groups)).absolute())  # So that it holds from anywhere.
        with training_run(replace(self, groups=groups), APPLICATION) as run:
            _train(run)


def _train(run: Run[Train]) -> None:
    options = run.options
    data, config, codec = _settle(run)
    if options.groups:
        if (config.recipe.model, config.recipe.look) != ("flow", "contrast"):
            raise InputError(
                "expected --groups with the flow of --preset recordings, whose f can come from "
                "another clip; leave out the flags that choose another model or loss"
            )
        data.group(options.groups)
    train, test = data.split()
    stored = run.stored_model() or dataclasses.asdict(config)
    facts = data.facts() | data.group_facts()
    run.write_config(model=stored | {"shape": config.shape}, data=facts)
    model = VideoModel(config)
    if codec is not None:
        model.codec.load_state_dict(codec)
        if run.is_writer:
            run.write_tensors(_BORROWED, codec, {})
    train_model(model, data, train, run, codec=codec is None)
    if run.is_writer:
        run.save_weights(model)
    judge = None
    if data.factors:
        # A trial run of a few steps should not wait for a full judge.
        judge = judge_for(data, train, min(options.steps or STEPS, STEPS), run.path, options.device)
    if run.is_writer:
        scores = swap_scores(model, data, test, judge) | flow_scores(model, data, test)
        scores |= validation_scores(run.history)
        run.write_metrics(scores)
        report = write_report(run, model, data, test, scores)
        print(f"\n{format_scores(scores)}\n\nReport: {report}")


def _settle(run: Run[Train]) -> tuple[Dataset, ModelConfig, dict[str, Tensor] | None]:
    """Give the data, the model's configuration, and the weights of a codec that is reused."""
    options, codec, lender = run.options, None, None
    recipe = options.recipe(grouped=bool(options.groups))
    if run.has_tensors(_BORROWED):
        codec = run.read_tensors(_BORROWED)[0]
    elif options.autoencoder is not None:
        model = load(options.autoencoder)
        codec, lender = model.codec.state_dict(), model.config
        recipe = replace(recipe, **{name: getattr(lender.recipe, name) for name in _OF_CODEC})
        _check_no_conflict(options, model)
    if stored := run.stored_model():
        # A run keeps the recipe that it began with, whatever the presets have become.
        with run.reading("config.json"):
            lender = from_stored(ModelConfig, stored)
        recipe = lender.recipe
    like = lender.shape if lender and options.autoencoder else None
    data = open_for_training(options.data, part_of(Reading, options), like)
    if like and lender:
        data.check_fits(lender.kind, like, options.data)
    if data.clips.shape[-1] > _MAX_WIDTH:
        raise InputError(
            f"expected at most {_MAX_WIDTH} values in a time step, but {options.data} has "
            f"{data.clips.shape[-1]}; check --layout, or reduce the vectors first"
        )
    clips = data.clips
    config = ModelConfig(data.kind, clips.shape, int(data.lengths.max()), recipe, clips.fps)
    if isinstance(clips, Clips):
        config = replace(config, step_shape=clips.step_shape, columns=tuple(clips.columns))
    return data, config, codec


def _check_no_conflict(options: Train, lender: VideoModel) -> None:
    recipe = lender.config.recipe
    theirs = {"size": lender.size, "latents": recipe.latents, "autoencoder_steps": None}
    if recipe.centre and not options.centre:
        raise InputError(
            "expected no --no-centre beside --autoencoder, whose run settles it; leave one out"
        )
    for name, value in theirs.items():
        if getattr(options, name) not in (None, value):
            raise InputError(
                f"expected no {flag(name)} beside --autoencoder, whose run settles it, got "
                f"{getattr(options, name)}; leave one of them out"
            )
