"""Batches of small matrices, in operations that wait for no device and that ONNX has."""

import torch
from torch import Tensor

from flowkit.spatial._checks import constant


def apply(rows: Tensor, points: Tensor) -> Tensor:
    """Ax + b, for ``rows`` = [A | b]."""
    # With the points along the last axis, the product and its gradient are several times faster.
    ones = points.new_ones(points.shape[0], 1, points.shape[1])
    return (rows @ torch.cat([points.mT, ones], 1)).mT


def homogeneous(rows: Tensor) -> Tensor:
    """[A | b], with (0, …, 0, 1) below it."""
    last = torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device)[-1:]
    return torch.cat([rows, last.expand(rows.shape[0], -1, -1)], 1)


def aspect(shape: tuple[int, ...] | None, rows: Tensor) -> Tensor:
    """Replace the A of [A | b] by S⁻¹AS, where S holds the image's extents in pixels."""
    return rows if shape is None else rows * constant(rows, _ratios, shape)


def _ratios(shape: tuple[int, ...]) -> list[list[float]]:
    extents = [size - 1 for size in reversed(shape)]
    return [[*(other / extent for other in extents), 1] for extent in extents]


def inverse_and_determinant(linear: Tensor) -> tuple[Tensor, Tensor]:
    """A⁻¹ and det(A) from the adjugate, for one to three rows."""
    if linear.shape[1] == 1:
        adjugate = torch.ones_like(linear)
    elif linear.shape[1] == 2:
        a, b, c, d = linear.flatten(1).unbind(1)
        adjugate = torch.stack([d, -b, -c, a], 1).view(-1, 2, 2)
    else:
        adjugate = torch.linalg.cross(linear.roll(-1, 1), linear.roll(1, 1)).mT
    determinant = (linear[:, 0] * adjugate[:, :, 0]).sum(1)
    return adjugate / determinant[:, None, None], determinant
