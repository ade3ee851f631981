"""Frame codecs, which turn each frame into the vector that the flow models, and back."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.losses import bernoulli_log_likelihood, gaussian_log_likelihood
from flowkit.posteriors import sample_gaussian
from flowkit.spatial import warp
from flowkit_examples.cnf_video.parts.perspective import Perspective
from flowkit_examples.training.loop import Loss
from flowkit_examples.training.networks import mlp

# Noise makes neighbouring latents decode alike, and the norm's price stops the encoder from
# outgrowing the noise.
_LATENT_NOISE = 0.1
_NORM_WEIGHT = 0.05

_PATCH = 4
_HUE_WEIGHT = 3.0
# The latents that hold a perspective, and the factor that lifts its steps above the flow's noise.
_WARPED, _WARP_SCALE = 3, 6.0


class Codec(nn.Module):
    """Maps frames ``(N, *shape)`` to latents ``(N, D)`` and back."""

    placed = 0
    """How many of the first latents say where the subject stands."""

    def initialize(self, frames: Tensor) -> None:
        """Take the data's scale from some of its frames, before training."""
        raise NotImplementedError

    def encode(self, frames: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        raise NotImplementedError


class Standardizer(Codec):
    """For sequences of vectors, which need only a common scale."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def initialize(self, frames: Tensor) -> None:
        scale, mean = torch.std_mean(frames.double(), 0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(scale > 1e-7 * mean.abs(), scale, 1.0))

    def encode(self, frames: Tensor) -> Tensor:
        return (frames - self.mean) / self.scale

    def decode(self, latents: Tensor) -> Tensor:
        return latents * self.scale + self.mean


class NoisyAutoencoder(Codec):
    """A codec that is trained on single frames, with noise on its latents, and then frozen."""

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

    def __init__(self, shape: tuple[int, ...], latents: int, true_colours: bool = False) -> None:
        super().__init__()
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

    def __init__(self, shape: tuple[int, ...], latents: int, true_colours: bool = False) -> None:
        super().__init__(shape, latents - _WARPED, true_colours)
        self.perspective = Perspective(shape)

    def initialize(self, frames: Tensor) -> None:
        super().initialize(frames)
        self.perspective.initialize(frames)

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


class SpectrumAutoencoder(NoisyAutoencoder):
    """Two MLPs, for the frames of a log-mel spectrogram."""

    def __init__(self, bands: int, latents: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(bands)
        self.encoder = mlp(bands, 256, latents)
        self.decoder = mlp(latents, 256, bands)

    def initialize(self, frames: Tensor) -> None:
        self.standardizer.initialize(frames)

    def encode(self, frames: Tensor) -> Tensor:
        return self.encoder(self.standardizer.encode(frames))

    def decode(self, latents: Tensor) -> Tensor:
        return self.standardizer.decode(self.decoder(latents))

    def error(self, latents: Tensor, frames: Tensor) -> Tensor:
        target = self.standardizer.encode(frames)
        return -gaussian_log_likelihood(self.decoder(latents), target, 0.1)
