"""Sizes, grids and blurs of pictures ``(N, C, H, W)``, in ``flowkit.spatial``'s coordinates."""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit.registration import track
from flowkit.spatial import Diffeomorphism

SIDE = 192
"""Motion is followed at the size of a square of this side, or at its own if that is smaller."""

_TRACKED, _CELLS = 128, 42


def side_of(pictures: Tensor) -> float:
    """That of a square with as many pixels."""
    return pictures.shape[-2:].numel() ** 0.5


def shape_at(shape: Sequence[int], side: float) -> tuple[int, ...]:
    """The same proportions, with no more pixels than a square of this side."""
    return tuple(max(round(n * min(side / math.prod(shape) ** 0.5, 1)), 2) for n in shape)


def resized(pictures: Tensor, shape: Sequence[int]) -> Tensor:
    if pictures.shape[2:] == shape:
        return pictures
    shrinks = shape[0] < pictures.shape[2]
    return F.interpolate(pictures, shape, mode="bilinear", antialias=shrinks)


def shrunk(pictures: Tensor, side: float = SIDE) -> Tensor:
    return resized(pictures, shape_at(pictures.shape[2:], side))


def coloured(pictures: Tensor) -> Tensor:
    return pictures.expand(-1, 3, -1, -1)


def ramp(x: Tensor, zero: float, one: float) -> Tensor:
    return ((x - zero) / (one - zero)).clamp(0, 1)


@functools.lru_cache(16)
@torch.inference_mode(False)
def grid(shape: tuple[int, ...]) -> Tensor:
    """Each pixel's (x, y), as ``(1, 2, H, W)``. It is shared, so leave it unchanged."""
    return torch.stack(
        torch.meshgrid([torch.linspace(-1, 1, n) for n in shape[::-1]], indexing="xy")
    )[None]


def table(t: Diffeomorphism, shape: Sequence[int], side: float = SIDE) -> Tensor:
    """Where ``t`` takes each pixel, ``(B, 2, H, W)``, interpolated from ``side``² points."""
    fewer = shape_at(shape, side)
    moved = t(grid(fewer)[0].flatten(1).T).mT.unflatten(2, fewer)
    return F.interpolate(moved, shape, mode="bilinear", align_corners=True)


def sources_in(
    reference: Tensor,
    frames: Tensor,
    before: Diffeomorphism | None = None,
    subject: Tensor | None = None,
) -> tuple[Tensor, Diffeomorphism]:
    """Where each pixel of the frames came from in a reference ``(1, 3, H, W)``, and the maps."""
    small, reference = shrunk(frames, _TRACKED), shrunk(reference, _TRACKED)[0]
    cell_size = max(side_of(small) / _CELLS, 3)
    mask = None if subject is None else shrunk(subject, _TRACKED)[0].clamp(0, 1)
    m = track(small, reference, mask=mask, cell_size=cell_size, stillness=0.2, initial=before)
    return table(m.inv, frames.shape[2:], 1.5 * side_of(small) / cell_size), m


def read_at(pictures: Tensor, places: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample pictures at places ``(B, 2, H, W)``. A batch of 1 broadcasts."""
    count = max(len(pictures), len(places))
    pictures, places = (x.expand(count, -1, -1, -1) for x in (pictures, places))
    return F.grid_sample(pictures, places.movedim(1, -1), mode, "border", align_corners=True)


def blurred(pictures: Tensor, spread: float, least: float = 0) -> Tensor:
    """A Gaussian blur, whose spread is in pixels of a picture of ``SIDE``, whatever the size."""
    spread = max(spread * side_of(pictures) / SIDE, least)
    rows, columns = (_blur(n, spread).to(pictures) for n in pictures.shape[2:])
    return rows @ pictures @ columns.T


@functools.lru_cache(32)
@torch.inference_mode(False)
def _blur(count: int, spread: float) -> Tensor:
    offsets = torch.arange(count)[:, None] - torch.arange(count)
    weights = (-0.5 * (offsets / spread) ** 2).softmax(1)
    return weights.where(weights > 1e-6, 0)  # Subnormal numbers would slow the products.
