"""s-dSprites and c-dSprites (Simon et al. 2024): a coloured sprite on a random walk."""

import math

import torch
from torch import Tensor

from flowkit_examples.data.sets import sprites

COLOURS = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]])

_TOP_SPEED = 4
_TOP_SPEED_BY_SIZE = torch.tensor([5, 5, 4, 4, 3, 3])
_ROTATING_SHARE = 0.65
_TOP_SPIN = 3


class MovingSprites:
    """Clips whose frames are drawn on demand.

    Args:
        count: The number of clips.
        frames: The length of each.
        size: The side of a frame, in pixels.
        causal: Make c-dSprites, in which a sprite's size limits its range and speed, and most
            sprites rotate.
        seed: Decides the factors and the tracks.

    Attributes:
        factors: Each clip's colour, shape and size.
        positions: ``(count, frames, 2)``, x and y on the grid from 0 to 31.
        margins: How far each clip's sprite must stay from the ends of that grid.
    """

    fps = 8.0

    def __init__(self, count: int, frames: int, size: int, causal: bool, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(seed)
        classes = {"colour": len(COLOURS), "shape": len(sprites.SHAPES), "size": sprites.SIZES}
        self.factors = {
            name: torch.randint(n, (count,), generator=generator) for name, n in classes.items()
        }
        sizes = self.factors["size"]
        self.margins = 2 * sizes * causal
        speeds = _TOP_SPEED_BY_SIZE[sizes] if causal else torch.full((count,), _TOP_SPEED)
        limits = self.margins, sprites.POSITIONS - 1 - self.margins
        tracks = [random_walk(*limits, speeds, frames, generator) for _ in "xy"]
        self.positions = torch.stack(tracks, -1)
        self._angles = _spin(count, frames, generator) * causal
        self.shape: tuple[int, ...] = (3, size, size)
        self.lengths = [frames] * count
        self.names = self.sources = [f"clip {index}" for index in range(count)]

    def frames(self, indices: Tensor) -> Tensor:
        """Draw single frames as floats in [0, 1], counted through all the clips in order."""
        clips = indices // self.lengths[0]
        colour, shape, size = (factor[clips] for factor in self.factors.values())
        x, y = self.positions.flatten(0, 1)[indices].T
        cover = sprites.render(shape, size, self._angles.flatten()[indices], x, y, self.shape[-1])
        return cover[:, None] * COLOURS[colour, :, None, None]


def centres(videos: Tensor) -> Tensor:
    """Locate the sprite in each frame of ``(..., C, H, W)``, as x and y in frame widths."""
    # A decoder's background is never quite black, and would pull every centre to the middle.
    mass = (videos.amax(-3) - 0.1).clamp(min=1e-9)
    pixels = (torch.arange(mass.shape[-1], device=mass.device) + 0.5) / mass.shape[-1]
    moments = torch.stack([mass.sum(-2) @ pixels, mass.sum(-1) @ pixels], -1)
    return moments / mass.sum((-2, -1))[..., None]


def _uniform(low: Tensor, high: Tensor, generator: torch.Generator) -> Tensor:
    return low + (torch.rand(low.shape, generator=generator) * (high - low + 1)).long()


def _nudged(velocity: Tensor, limit: Tensor, generator: torch.Generator) -> Tensor:
    """Keep each velocity half of the time, and otherwise change it by one."""
    change = torch.tensor([-1, 0, 0, 1])[torch.randint(4, velocity.shape, generator=generator)]
    return (velocity + change).clamp(-limit, limit)


def random_walk(
    low: Tensor, high: Tensor, speed: Tensor, frames: int, generator: torch.Generator
) -> Tensor:
    """Whole positions ``(N, frames)`` within each row's limits and top speed, all ``(N,)``."""
    track, velocity = [_uniform(low, high, generator)], _uniform(-speed, speed, generator)
    for _ in range(frames - 1):
        free = track[-1] + velocity
        track.append(2 * free.clamp(low, high) - free)  # Mirrored at the edges.
        velocity = _nudged(torch.where(track[-1] == free, velocity, -velocity), speed, generator)
    return torch.stack(track, 1)


def _spin(count: int, frames: int, generator: torch.Generator) -> Tensor:
    limit = _TOP_SPIN * (torch.rand(count, generator=generator) < _ROTATING_SHARE)
    steps = [torch.randint(sprites.ANGLES, (count,), generator=generator)]
    velocity = _uniform(-limit, limit, generator)
    for _ in range(frames - 1):
        steps.append(steps[-1] + velocity)
        velocity = _nudged(velocity, limit, generator)
    return torch.stack(steps, 1) * (2 * math.pi / sprites.ANGLES)
