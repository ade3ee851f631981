"""Following a subject that moves as a whole over a plain background."""

import torch
from torch import Tensor, nn

from flowkit.spatial import AffineMatrix, warp

# Latents are about this much wider than the coordinates of a frame, which run from −1 to 1.
_SCALE = 4.0
# Centring must remove this share of the frames' variance to be worth two latents.
_LEAST_GAIN = 0.25


class Centring(nn.Module):
    """Takes a subject's place out of a frame, and puts it back.

    A small autoencoder otherwise spends itself on learning every shape anew in every place.
    """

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
        theta = torch.nn.functional.pad(shift[:, :, None], (2, 0)).flatten(1)
        return warp(pictures, self.family(theta))
