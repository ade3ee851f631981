"""``flowkit-video train``."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from flowkit_examples.cnf_video.dataset import BUILT_IN, Reading, open_for_training
from flowkit_examples.cnf_video.judge import STEPS, judge_for
from flowkit_examples.cnf_video.model import APPLICATION, ModelConfig, VideoModel
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.cnf_video.report import write_report
from flowkit_examples.cnf_video.score_tables import format_scores
from flowkit_examples.cnf_video.scores import flow_scores, swap_scores
from flowkit_examples.cnf_video.stages import train_model
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import (
    TrainOptions,
    part_of,
    require_at_most,
    require_positive,
)
from flowkit_examples.training.run import Run, training_run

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
    steps: int | None = None
    """The flow's steps: by default from 900 to 4800, growing with the clips, and at most 2400 if
    the autoencoder follows a subject. The motion prior then takes as many, up to 1800."""
    batch_size: int = 48
    """The clips in a step of either flow, over all processes."""
    autoencoder_steps: int | None = None
    """The frame autoencoder's steps: by default 5 for each training frame, from 1500 to 6500,
    or 1500 if it follows a subject."""
    autoencoder_batch_size: int = 32
    """The frames in one of them."""
    learning_rate: float = 1e-2
    """Adam's top rate for the flows. The autoencoder's is a quarter of it."""


@dataclass(frozen=True, kw_only=True)
class Train(Recipe, Reading, TrainOptions, _Plan):
    """Train a model, score it on held-out clips and write report.html.

    Example: flowkit-video train --data my_videos --size 64 --frames 8 --out runs/mine
    """

    built_in: ClassVar[tuple[str, ...]] = BUILT_IN

    def run(self) -> None:
        require_positive(self, "steps", "autoencoder_steps", "learning_rate", "fps", *_LIMITS)
        require_at_most(self, _LIMITS | {"memory": _MAX_WIDTH})
        require_positive(self, "memory", "lstms", "beta", "agreement", "noise", or_zero=True)
        with training_run(self, APPLICATION) as run:
            _train(run)


def _train(run: Run[Train]) -> None:
    options = run.options
    data = open_for_training(options.data, part_of(Reading, options))
    if data.clips.shape[-1] > _MAX_WIDTH:
        raise InputError(
            f"expected at most {_MAX_WIDTH} values in a time step, but {options.data} has "
            f"{data.clips.shape[-1]}; check --layout, or reduce the vectors first"
        )
    train, test = data.split()
    config = ModelConfig.fitting(data, train, part_of(Recipe, options))
    run.write_config(model=dataclasses.asdict(config), data=data.facts())
    model = VideoModel(config)
    train_model(model, data, train, run)
    if run.is_writer:
        run.save_weights(model)
    judge = None
    if data.factors:
        # A trial run of a few steps should not wait for a full judge.
        judge = judge_for(data, train, min(options.steps or STEPS, STEPS), run.path, options.device)
    if run.is_writer:
        scores = swap_scores(model, data, test, judge, data.dynamic) | flow_scores(
            model, data, test
        )
        run.write_metrics(scores)
        report = write_report(run, model, data, test, scores)
        print(f"\n{format_scores(scores)}\n\nReport: {report}")
