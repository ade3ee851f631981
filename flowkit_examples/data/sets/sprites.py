"""Procedural dSprites (after Matthey et al. 2017): a square, an ellipse or a heart."""

import math

import torch
from torch import Tensor

SHAPES = ("square", "ellipse", "heart")
SIZES = 6
POSITIONS = 32
ANGLES = 40

# In frame widths: the span of the centre's positions, and the largest sprite's radius.
# A step on the grid is one pixel of a 64 × 64 frame.
_TRAVEL = (POSITIONS - 1) / 64
_RADIUS = 0.16


def centre(position: Tensor) -> Tensor:
    """Map a position on the grid, 0 to 31, to frame widths."""
    return 0.5 + _TRAVEL * (position / (POSITIONS - 1) - 0.5)


def render(
    shape: Tensor, size: Tensor, angle: Tensor, x: Tensor, y: Tensor, resolution: int
) -> Tensor:
    """Draw ``(N, resolution, resolution)`` sprites, as the share of each pixel that is covered.

    Each argument is ``(N,)``: an index into ``SHAPES``, a size from 0 to 5 (half to full scale),
    a clockwise angle in radians, and a position from 0 to 31.
    """
    pixels = (torch.arange(resolution) + 0.5) / resolution
    radius = (_RADIUS * (0.5 + 0.1 * size))[:, None]
    dx = ((pixels - centre(x)[:, None]) / radius)[:, None, :]
    dy = ((pixels - centre(y)[:, None]) / radius)[:, :, None]
    cos, sin = angle.cos()[:, None, None], angle.sin()[:, None, None]
    u, v = cos * dx + sin * dy, cos * dy - sin * dx
    distance = torch.empty_like(u)
    for index, outline in enumerate((_square, _ellipse, _heart)):
        chosen = shape == index
        distance[chosen] = outline(u[chosen], v[chosen])
    return distance.mul_(-radius[:, None] * resolution).add_(0.5).clamp_(0, 1)


# Each outline gives the signed distance to its edge, in radii, about the shape's centre of mass.


def _square(u: Tensor, v: Tensor) -> Tensor:
    return torch.maximum(u.abs(), v.abs()) - 0.9


def _ellipse(u: Tensor, v: Tensor, a: float = 1.25, b: float = 0.65) -> Tensor:
    level = torch.hypot(u / a, v / b).clamp_(min=1e-3)
    return (level - 1) * level / torch.hypot(u / a**2, v / b**2).clamp_(min=1e-3)


def _heart(u: Tensor, v: Tensor, side: float = 1.2) -> Tensor:
    """A square on its corner, with a disc on each of its two upper sides."""
    centre_of_mass = (math.pi / 4) * (0.5 + 2 / (3 * math.pi)) * side / math.sqrt(2)
    u, v = u.abs(), v - centre_of_mass / (1 + math.pi / 4)
    across, along = (u - v) / math.sqrt(2), (u + v) / math.sqrt(2)
    disc = torch.hypot(across - side / 2, along) - side / 2
    body = torch.maximum(along - side / 2, across - side / 2)
    return torch.minimum(disc, body)
