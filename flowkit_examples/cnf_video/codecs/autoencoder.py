"""Autoencoders that redraw a frame from its latent."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.losses import bernoulli_log_likelihood
from flowkit.posteriors import sample_gaussian
from flowkit.spatial import warp
from flowkit_examples.cnf_video.augmentation import displaced
from flowkit_examples.cnf_video.codecs.base import Codec
from flowkit_examples.cnf_video.codecs.perspective import Perspective
from flowkit_examples.cnf_video.data import Dataset
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.networks import mlp
from flowkit_examples.training.run import Run

# Noise makes neighbouring latents decode alike, and the norm's price stops the encoder from
# outgrowing the noise.
_LATENT_NOISE = 0.1
_NORM_WEIGHT = 0.05

_PATCH = 4
_HUE_WEIGHT = 3.0
# The latents that hold a perspective, and the factor that lifts its steps above the flow's noise.
_WARPED, _WARP_SCALE = 3, 6.0
_PERSPECTIVE = Stage("perspective", 200, 32, 3e-2)


@dataclass(frozen=True, kw_only=True)
class AutoencoderSettings:
    latents: int = 32
    autoencoder_steps: int | None = None
    autoencoder_batch_size: int = 32
    most_steps: int = 5000
    rate: float = 0.25
    """As a share of the flows' learning rate."""
    augment: bool = False
    """Change the place and gain of half the frames at random."""


@dataclass(frozen=True, kw_only=True)
class Settings(AutoencoderSettings):
    name: Literal["autoencoder"] = "autoencoder"
    centre: bool = True
    true_colours: bool = False
    """Charge for a wrong hue, beside the likelihood."""

    def build(self, shape: tuple[int, ...]) -> "ImageAutoencoder":
        if self.centre and self.latents > _WARPED:
            return WarpingAutoencoder(self, shape)
        return ImageAutoencoder(self, shape, self.latents, self.true_colours)


class NoisyAutoencoder(Codec):
    """A codec that is trained on single frames, with noise on its latents, and then frozen."""

    def __init__(self, settings: AutoencoderSettings) -> None:
        super().__init__()
        self.settings, self.features = settings, settings.latents

    def fit(self, data: Dataset, run: Run) -> None:
        super().fit(data, run)
        settings, frames = self.settings, data.frame_indices(data.split.train)
        steps = settings.autoencoder_steps or min(max(5 * len(frames), 1500), settings.most_steps)
        self.prepare(data, steps, run)

        def load(rows: Tensor, generator: torch.Generator) -> tuple[Tensor]:
            x = data.frames(frames[rows])
            if settings.augment:  # The other half stays sharp, as the frames to encode will be.
                x[::2] = displaced(data, (x[::2, None], None), generator)[:, 0]
            return (x,)

        held_out, rate = data.split.validation, settings.rate * run.options.learning_rate
        # It cannot learn to draw new people, who would choose the blur of its first steps.
        watched = (data.some_frames(held_out),) if len(held_out) and data.people != "new" else None
        size = settings.autoencoder_batch_size
        fit(
            self,
            load,
            len(frames),
            Stage("autoencoder", steps, size, rate, validation=watched),
            run,
        )

    def prepare(self, data: Dataset, steps: int, run: Run) -> None:
        """Train whatever the autoencoder builds on, for at most as many steps."""

    def error(self, latents: Tensor, frames: Tensor) -> Tensor:
        """What it costs that the latents do not decode to the frames, ``(N,)``."""
        raise NotImplementedError

    def perturbed(self, latents: Tensor, generator: torch.Generator) -> Tensor:
        return sample_gaussian(latents, _LATENT_NOISE, generator=generator)

    def loss(self, frames: Tensor, *, progress: float, generator: torch.Generator) -> Loss:
        latents = self.encode(frames).float()
        error = self.error(self.perturbed(latents, generator), frames)
        norm = latents.square().sum(1)
        return Loss((error + _NORM_WEIGHT * norm).mean(), reconstruction=error, latent_norm=norm)


def colour_error(differences: Tensor) -> Tensor:
    """The absolute error of each pixel, and of each patch's hue, summed over ``(N, C, H, W)``.

    A likelihood of pixels pays mostly for edges, and hardly tells two dull colours apart.
    """
    patches = F.avg_pool2d(differences, _PATCH, ceil_mode=True, divisor_override=1)
    hues = patches - patches.mean(1, keepdim=True)
    return differences.abs().sum((1, 2, 3)) + _HUE_WEIGHT * hues.abs().sum((1, 2, 3))


class ImageAutoencoder(NoisyAutoencoder):
    """Strided convolutions down to at most 4 × 4, a dense layer, and their mirror image.

    Working on 4 × 4 patches from the first layer learns more in a second than halving does. There
    is no batch norm, so a frame's latent and gradient do not depend on the rest of its batch.
    """

    def __init__(
        self,
        settings: AutoencoderSettings,
        shape: tuple[int, ...],
        latents: int,
        true_colours: bool = False,
    ) -> None:
        super().__init__(settings)
        self.true_colours = true_colours
        channels, self.height, self.width = shape
        halvings = max(math.ceil(math.log2(max(shape[1:]) / (4 * _PATCH))), 0)
        self.stride, widths = _PATCH * 2**halvings, [32] + [64] * halvings
        smallest = (widths[-1], *(math.ceil(side / self.stride) for side in shape[1:]))
        self.encoder = nn.Sequential(nn.Conv2d(channels, 32, _PATCH + 2, _PATCH, 1), nn.SiLU())
        self.decoder = mlp(latents, 256, math.prod(smallest))
        self.decoder.extend([nn.SiLU(), nn.Unflatten(1, smallest)])
        for inputs, outputs in pairwise(widths):
            self.encoder.extend([nn.Conv2d(inputs, outputs, 4, 2, 1), nn.SiLU()])
        for inputs, outputs in pairwise(reversed(widths)):
            self.decoder.extend([nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.SiLU()])
        self.encoder.extend([nn.Flatten(), *mlp(math.prod(smallest), 256, latents)])
        for weight in self.parameters():
            if weight.ndim > 1:
                weight.data *= 2  # PyTorch's default lets the signal fade with each layer.
        self.get_parameter("encoder.0.weight").data *= 2  # Pixels vary by far less than 1.
        self.output = nn.Conv2d(32, _PATCH**2 * channels, 3, padding=1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def initialize(self, frames: Tensor) -> None:
        brightness = frames.mean((0, 2, 3)).logit(1e-2)
        self.get_parameter("output.bias").data.copy_(brightness.repeat_interleave(_PATCH**2))

    def encode(self, frames: Tensor) -> Tensor:
        if any(extra := (0, -self.width % self.stride, 0, -self.height % self.stride)):
            frames = F.pad(frames, extra, mode="replicate")
        return self.encoder(frames.contiguous(memory_format=torch.channels_last))

    def decode(self, latents: Tensor) -> Tensor:
        return self.logits(latents).sigmoid()

    def error(self, latents: Tensor, frames: Tensor) -> Tensor:
        logits = self.logits(latents)
        error = -bernoulli_log_likelihood(logits, frames)
        return error + colour_error(logits.sigmoid() - frames) if self.true_colours else error

    def logits(self, latents: Tensor) -> Tensor:
        logits = F.pixel_shuffle(self.output(self.decoder(latents)), _PATCH)
        return logits[..., : self.height, : self.width].contiguous()


class WarpingAutoencoder(ImageAutoencoder):
    """Encodes a frame with its perspective undone, and puts that perspective before the latents.

    A small autoencoder otherwise spends itself on learning every shape anew in every place and
    size. The perspective is trained first, and has no gradient here.
    """

    placed = 2

    def __init__(self, settings: Settings, shape: tuple[int, ...]) -> None:
        super().__init__(settings, shape, settings.latents - _WARPED, settings.true_colours)
        self.perspective = Perspective(shape)

    def initialize(self, frames: Tensor) -> None:
        super().initialize(frames)
        self.perspective.initialize(frames)

    def prepare(self, data: Dataset, steps: int, run: Run) -> None:
        frames = data.frame_indices(data.split.train)
        stage = replace(_PERSPECTIVE, steps=min(_PERSPECTIVE.steps, steps))
        fit(self.perspective, lambda rows, _: (data.frames(frames[rows]),), len(frames), stage, run)
        self.perspective.freeze(data.some_frames(data.split.train).to(run.device))

    def encode(self, frames: Tensor) -> Tensor:
        with torch.autocast(frames.device.type, enabled=False):
            perspectives = self.perspective(frames)
        upright = warp(frames, self.perspective.transform(perspectives).inv)
        return torch.cat([_WARP_SCALE * perspectives, super().encode(upright)], 1)

    def perspectives(self, latents: Tensor) -> Tensor:
        return latents[..., :_WARPED] / _WARP_SCALE

    def moved(self, latents: Tensor, perspectives: Tensor) -> Tensor:
        return torch.cat([_WARP_SCALE * perspectives.to(latents), latents[..., _WARPED:]], -1)

    def perturbed(self, latents: Tensor, generator: torch.Generator) -> Tensor:
        # Noise on the perspective would only teach it to blur.
        noisy = super().perturbed(latents[:, _WARPED:], generator)
        return torch.cat([latents[:, :_WARPED].detach(), noisy], 1)

    def logits(self, latents: Tensor) -> Tensor:
        upright = super().logits(latents[:, _WARPED:]).to(latents.dtype)
        return warp(upright, self.perspective.transform(self.perspectives(latents)))
