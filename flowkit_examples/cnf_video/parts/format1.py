"""What only runs of format 1 use: their way to follow a subject, and their number of steps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.spatial import AffineMatrix, warp
from flowkit_examples.cnf_video.parts.codecs import Codec, ImageAutoencoder

# Latents are about this much wider than the coordinates of a frame, which run from −1 to 1.
_SCALE = 4.0
# Centring must remove this share of the frames' variance to be worth two latents.
_LEAST_GAIN = 0.25


class Centring(nn.Module):
    """Takes a subject's place out of a frame, and puts it back."""

    background: Tensor
    used: Tensor

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.family = AffineMatrix()
        self.register_buffer("background", torch.zeros(channels, size, size))
        self.register_buffer("used", torch.tensor(False))

    def initialize(self, frames: Tensor) -> None:
        """Decide from some frames whether centring makes them much more alike."""
        self.background.copy_(frames.median(0).values)
        before, after = (
            x.var(0, correction=0).sum() for x in (frames, self.moved(frames, -self.place(frames)))
        )
        self.used.copy_(after < (1 - _LEAST_GAIN) * before)

    def place(self, frames: Tensor) -> Tensor:
        """The centre of what differs from the background, as two latents."""
        mass = (frames - self.background).abs().sum(1) + 1e-6
        pixels = torch.linspace(-_SCALE, _SCALE, mass.shape[-1]).to(mass)
        moments = torch.stack([(mass.sum(axis) * pixels).sum(1) for axis in (1, 2)], 1)
        return moments / mass.sum((1, 2))[:, None]

    def moved(self, pictures: Tensor, place: Tensor) -> Tensor:
        # The family refuses NaN, which must instead reach the loss, where training names it.
        shift = (place / _SCALE).nan_to_num(0.0).clamp(-2, 2)
        theta = F.pad(shift[:, :, None], (2, 0)).flatten(1)
        return warp(pictures, self.family(theta))


class CentringAutoencoder(ImageAutoencoder):
    """If centring is used, the first two latents hold the place."""

    def __init__(self, shape: tuple[int, ...], latents: int, may_centre: bool) -> None:
        super().__init__(shape, latents)
        self.centring, self.may_centre = Centring(*shape[:2]), may_centre and latents > 2

    def initialize(self, frames: Tensor) -> None:
        if self.may_centre:
            self.centring.initialize(frames)
        super().initialize(frames)

    def encode(self, frames: Tensor) -> Tensor:
        if not self.centring.used:
            return super().encode(frames)
        place = self.centring.place(frames)
        return torch.cat([place, super().encode(self.centring.moved(frames, -place))[:, 2:]], 1)

    def perturbed(self, latents: Tensor, generator: torch.Generator) -> Tensor:
        exact = 2 if self.centring.used else 0
        return torch.cat([latents[:, :exact], super().perturbed(latents[:, exact:], generator)], 1)

    def logits(self, latents: Tensor) -> Tensor:
        if not self.centring.used:
            return super().logits(latents)
        centred = super().logits(F.pad(latents[:, 2:], (2, 0)))
        return self.centring.moved(centred.to(latents.dtype), latents[:, :2].detach())


def most_steps(codec: Codec) -> tuple[int, int]:
    """For the autoencoder and for the flow."""
    centred = isinstance(codec, CentringAutoencoder) and codec.centring.used
    return (1500, 2400) if centred else (6500, 4800)
