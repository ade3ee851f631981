"""Training, stage by stage: the perspective, the frame codec, the look, the flow and the motion."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flowkit.flows import frame_mask
from flowkit_examples.cnf_video.changes import displaced
from flowkit_examples.cnf_video.data import Dataset, spread
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.parts import format1, look
from flowkit_examples.cnf_video.parts.baselines import CDSVAE, restyled
from flowkit_examples.cnf_video.parts.codecs import Codec, NoisyAutoencoder, WarpingAutoencoder
from flowkit_examples.cnf_video.parts.codes import ContrastedFlow, StaticDynamicFlow
from flowkit_examples.cnf_video.parts.priors import MotionPrior
from flowkit_examples.cnf_video.takes import Takes
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.run import Run

Draw = Callable[[Takes, Tensor, torch.Generator], tuple[Tensor | None, ...]]
"""From some clips of the latents to the arguments of a loss."""

_AT_ONCE = 256
_PERSPECTIVE = Stage("perspective", 200, 32, 3e-2)
_LOOK = Stage("look", 1000, 256, 5e-3, warmup=0.0)
_FRAMES_DRAWN = 12
_MOST_WHITENING_STEPS = 600
_MOST_MOTION_STEPS = 1800


class Latents(NamedTuple):
    fitted: Takes
    held_out: Takes | None

    @torch.no_grad()
    def mapped(self, apply: Callable[[Tensor, Tensor | None], Tensor]) -> "Latents":
        """Put every clip through a function of padded clips and their lengths."""

        def each(takes: Takes) -> Takes:
            batches = map(takes.batch, torch.arange(len(takes)).split(_AT_ONCE))
            return takes.holding(torch.cat([apply(*b)[frame_mask(*b)] for b in batches]))

        return Latents(each(self.fitted), self.held_out and each(self.held_out))


def train_codec(model: VideoModel, data: Dataset, run: Run) -> None:
    codec, recipe, options = model.codec, model.config.recipe, run.options
    clips, held_out, _ = data.split
    codec.initialize(data.some_frames(clips))
    if not isinstance(codec, NoisyAutoencoder):
        return
    frames = data.frame_indices(clips)
    most = recipe.most_autoencoder_steps or format1.most_steps(codec)[0]
    steps = options.autoencoder_steps or min(max(5 * len(frames), 1500), most)

    def load_frames(rows: Tensor, generator: torch.Generator) -> tuple[Tensor]:
        x = data.frames(frames[rows])
        if recipe.augment:  # The other half stays sharp, as the frames to encode will be.
            x[::2] = displaced(data, (x[::2, None], None), generator)[:, 0]
        return (x,)

    if isinstance(codec, WarpingAutoencoder):
        stage = replace(_PERSPECTIVE, steps=min(_PERSPECTIVE.steps, steps))
        fit(
            codec.perspective, lambda rows, _: (data.frames(frames[rows]),), len(frames), stage, run
        )
        codec.perspective.freeze(data.some_frames(clips).to(run.device))
    validation = (data.some_frames(held_out),) if len(held_out) else None
    rate = recipe.autoencoder_rate * options.learning_rate
    stage = Stage("autoencoder", steps, options.autoencoder_batch_size, rate, validation=validation)
    fit(codec, load_frames, len(frames), stage, run)


@torch.no_grad()
def encoded(model: VideoModel, data: Dataset, run: Run) -> Latents:
    """Cache the latents of the clips to fit, and of those held out."""
    codec = model.codec.to(run.device)

    def takes(clips: Tensor) -> Takes:
        values = data.map_frames(lambda x: codec.encode(x.to(run.device)).cpu(), clips)
        if isinstance(model.codes, CDSVAE):
            values = torch.cat([values, _restyled_latents(codec, data, clips, run)], 1)
        return Takes.of(values, data, clips, model.config.recipe.take)

    fitted, held_out, _ = data.split
    return Latents(takes(fitted), takes(held_out) if len(held_out) else None)


def _restyled_latents(codec: Codec, data: Dataset, clips: Tensor, run: Run) -> Tensor:
    """The latents of a copy of each clip with another look."""
    generator, copies = torch.Generator().manual_seed(run.seed_for("restyle")), []
    for x, lengths in map(data.batch, data.in_groups(clips)):
        frames = restyled(x, generator)[frame_mask(x, lengths)]
        copies.append(codec.encode(frames.to(run.device)).cpu())
    return torch.cat(copies)


def train_codes(model: VideoModel, latents: Latents, run: Run) -> None:
    codes = model.codes
    draw: Draw = Takes.windows
    some = latents.fitted.batch(spread(len(latents.fitted), _AT_ONCE))
    stage = _sequence_stage("flow", _flow_steps(model, latents, run), latents, run)
    if isinstance(codes, ContrastedFlow):
        looking = replace(_LOOK, steps=min(_LOOK.steps, stage.steps))
        _fit(codes.static_encoder, latents, _pairs, looking, run)
        codes.static_encoder.cpu().requires_grad_(False).calibrate(*some)
        draw = _windows_and_looks
        if not codes.recipe.lstms:
            draw, stage = _frames_and_looks, replace(stage, lengths=None)
    codes.initialize(*some, torch.Generator().manual_seed(run.seed_for("start")))
    _fit(codes, latents, draw, stage, run)
    if isinstance(codes, StaticDynamicFlow):
        _train_whitening(codes.cpu(), latents, min(stage.steps, _MOST_WHITENING_STEPS), run)


def _train_whitening(codes: StaticDynamicFlow, latents: Latents, steps: int, run: Run) -> None:
    if codes.whitening is None:
        return

    def joined(x: Tensor, lengths: Tensor | None) -> Tensor:
        static = codes.posterior(x, lengths).mean
        dynamic = codes.flow.encode(x, static, lengths=lengths)
        return torch.cat([dynamic, static[:, None].expand(-1, x.shape[1], -1)], 2)

    latents = latents.mapped(joined)
    codes.whitening.requires_grad_().looks.initialize(latents.fitted.values[:, codes.features :])
    _fit(codes.whitening, latents, _whole, _sequence_stage("whitening", steps, latents, run), run)


def _whole(takes: Takes, clips: Tensor, generator: torch.Generator) -> tuple:
    return takes.batch(clips)


def _pairs(takes: Takes, clips: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    frames = takes.scattered(clips, 1, generator)[:, 0]
    return frames, takes.same_look(clips, look.CANDIDATES, generator)


def _windows_and_looks(takes: Takes, clips: Tensor, generator: torch.Generator) -> tuple:
    return *takes.windows(clips, generator), takes.same_look(clips, _FRAMES_DRAWN, generator)


def _frames_and_looks(takes: Takes, clips: Tensor, generator: torch.Generator) -> tuple:
    """A flow with no LSTM needs no order, and learns more from frames that lie far apart."""
    frames = takes.scattered(clips, _FRAMES_DRAWN, generator)
    return frames, None, takes.same_look(clips, _FRAMES_DRAWN, generator)


def train_motion_prior(model: VideoModel, latents: Latents, run: Run) -> None:
    if not isinstance(prior := getattr(model, "motion_prior", None), MotionPrior):
        return
    codes = model.codes.cpu()
    dynamic = latents.mapped(lambda x, lengths: codes.encode(x, lengths)[1])
    steps = min(_flow_steps(model, latents, run), _MOST_MOTION_STEPS)
    _fit(prior, dynamic, _whole, _sequence_stage("motion", steps, latents, run), run)


def _flow_steps(model: VideoModel, latents: Latents, run: Run) -> int:
    # A flow soon learns a few clips by heart, and then takes any other for an outlier.
    most = model.config.recipe.most_steps or format1.most_steps(model.codec)[1]
    return run.options.steps or min(max(round(55 * len(latents.fitted) ** 0.5), 900), most)


def _sequence_stage(name: str, steps: int, latents: Latents, run: Run) -> Stage:
    options, lengths = run.options, latents.fitted.lengths
    unequal = lengths if lengths.min() < lengths.max() else None
    return Stage(
        name, steps, options.batch_size, options.learning_rate, max_gradient_norm=5, lengths=unequal
    )


def _fit(part: nn.Module, latents: Latents, draw: Draw, stage: Stage, run: Run) -> None:
    fitted, held_out = latents
    if held_out is not None:
        clips = torch.arange(_AT_ONCE) * len(held_out) // _AT_ONCE
        generator = torch.Generator().manual_seed(0)
        clips = clips[torch.randperm(_AT_ONCE, generator=generator)]  # Neighbours swap their f.
        stage = replace(stage, validation=draw(held_out, clips, generator))
    fit(part, lambda rows, generator: draw(fitted, rows, generator), len(fitted), stage, run)
