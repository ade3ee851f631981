"""Launches the Triton kernels. Nothing here waits for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowkit.spatial._checks import constant
from flowkit.spatial._cpab.limits import FUSED_STEPS, MAX_GRADIENT, SLACK, TERMS
from flowkit.spatial._cpab.mesh import build_mesh

try:
    import triton
except ImportError as error:
    raise ImportError(
        "the fused kernel needs Triton, which comes with the CUDA builds of PyTorch for Linux"
    ) from error

from flowkit.spatial._cpab import fused_kernel

INTERPRETED = not isinstance(fused_kernel.flow, triton.JITFunction)
# A program is one warp, so that a long path holds up few others and a sum needs no shared memory.
# The interpreter's time goes by the number of programs.
BLOCK = 1024 if INTERPRETED else 32
# The backward pass has at most so many programs, pieces in a lane's ring, and partial sums.
PROGRAMS, RING, PARTIAL_SUMS = 4096, 32, 2**26
OPTIONS = {"num_warps": 1, "enable_fp_fusion": True}


def _table(cells: tuple[int, ...], border: str, index: int) -> np.ndarray:
    mesh = build_mesh(cells, border)
    if index == 0:
        return np.stack([mesh.to_weights, mesh.to_point], 1)
    if index == 1:
        return np.stack([mesh.vertex_ids, mesh.neighbours, mesh.hop_ids], 1).astype("i4")
    sizes = [len(mesh.vertices), *cells, 0, 0][:4]
    return mesh.hops if index == 2 else np.append(sizes, mesh.lookup).astype("i4")


def _launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    # The interpreter computes in NumPy, which warns of the infinities that the steps count on.
    with torch.cuda.device_of(arguments[0]), np.errstate(all="ignore"):
        kernel[(programs,)](*arguments, **options, **OPTIONS)


def _inputs(
    cells: tuple[int, ...], border: str, velocities: Tensor, points: Tensor
) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors that both kernels take first, and the numbers that both take by name."""
    if not (points.is_cuda or INTERPRETED):
        raise ValueError(
            f'backend="triton" needs theta on a CUDA device, got {points.device}; '
            'use backend="auto", or set TRITON_INTERPRET=1 to try a few points without one'
        )
    (batch, count, ndim), shared = points.shape, points.stride(0) == 0
    tables = [constant(points, _table, cells, border, index) for index in range(4)]
    tensors = [x.detach().contiguous() for x in (velocities, points[:1] if shared else points)]
    return [*tables, *tensors], {
        "width": velocities.shape[1] * ndim,
        "count": count,
        "total": batch * count,
        "row_stride": 0 if shared else count * ndim,
        "NDIM": ndim,
        "BLOCK": BLOCK,
        "SLACK": SLACK[points.dtype],
        "TERMS": TERMS[points.dtype],
        "STEPS": FUSED_STEPS,
    }


def flow(
    cells: tuple[int, ...], border: str, velocities: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """The ends and log-determinants of points ``(B, N, ndim)``; NaN for a path that fails."""
    tensors, options = _inputs(cells, border, velocities, points)
    moved, logdet = points.new_empty(points.shape), points.new_empty(points.shape[:2])
    if blocks := -(-options["total"] // BLOCK):
        closed = border != "free"
        _launch(fused_kernel.flow, blocks, *tensors, moved, logdet, **options, CLOSED=closed)
    return moved, logdet


def pull_back(
    cells: tuple[int, ...],
    border: str,
    velocities: Tensor,
    points: Tensor,
    grad_moved: Tensor,
    grad_logdet: Tensor,
) -> tuple[Tensor, Tensor]:
    """The gradients in the velocities and in the points."""
    tensors, options = _inputs(cells, border, velocities, points)
    by_velocities, by_points = (
        velocities.new_zeros(velocities.shape),
        points.new_empty(points.shape),
    )
    if not (total := options["total"]):
        return by_velocities, by_points
    batch, count, ndim = points.shape
    most = max(min(PROGRAMS, PARTIAL_SUMS // options["width"]), 1)
    share = -(-total // (BLOCK * most)) * BLOCK
    programs = -(-total // share)
    sums = velocities.new_zeros(programs + batch, *velocities.shape[1:])
    ring = points.new_empty(programs, RING, ndim + 2, BLOCK)
    codes = points.new_empty(programs, RING, BLOCK, dtype=torch.int32)
    tensors += [x.detach().contiguous() for x in (grad_moved, grad_logdet)]
    tensors += [by_points, sums, ring, codes]
    options |= {"share": share, "RING": RING, "MAX_GRADIENT": MAX_GRADIENT[points.dtype]}
    _launch(fused_kernel.pull_back, programs, *tensors, **options)
    # Row r's sums begin at r plus the number of the program that took its first point.
    rows, places = (torch.arange(len(x), device=x.device) for x in (velocities, sums))
    owners = torch.searchsorted(rows + rows * count // share, places, right=True) - 1
    return by_velocities.index_add_(0, owners, sums), by_points
