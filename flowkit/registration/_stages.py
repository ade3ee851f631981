"""The steps of a registration.

Each refines ``pull``, which takes the fixed image's pixels to their sources in the moving one.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flowkit.losses import smoothness_penalty
from flowkit.registration._lbfgs import minimise
from flowkit.registration._pyramid import Level, resized
from flowkit.spatial import CPAB, AffineExpm, Diffeomorphism
from flowkit.spatial.pixels import grid
from flowkit.spatial.sampling import sample

_EVALUATIONS = 15
_SHIFTS, _ANGLES = (0.0, -0.2, 0.2, -0.4, 0.4), (0.0, -0.3, 0.3, -0.6, 0.6)
# The weights of the two penalties, and the derivatives above which they grow only in proportion.
_BENDING, _BENDING_KNEE = 20.0, 0.01
_STRAIN, _STRAIN_KNEE = 2.0, 0.05
_STIFFNESS = 2.0
_MOST_CELLS, _MOST_CELLS_ON_AN_AXIS = 2**14, 512
# How far beyond the image the earlier steps are tabulated.
_REACH = 1.2


def roughly_placed(level: Level, family: AffineExpm, pull: Diffeomorphism) -> Diffeomorphism:
    """The best of a few shifts, and in 2-D turns, that lie beyond the reach of a gradient."""
    ndim, mismatch = family.ndim, level.mismatch()
    starts = list(itertools.product(_ANGLES if ndim == 2 else [0.0], *[_SHIFTS] * ndim))
    table = level.fixed.new_tensor(starts)
    rows = table.new_zeros(len(starts), ndim, ndim + 1)
    rows[:, :, -1] = table[:, 1:]
    if ndim == 2:
        rows[:, 0, 1], rows[:, 1, 0] = -table[:, 0], table[:, 0]
    candidates = family(rows.flatten(1))
    places = candidates(_grid(level.shape, table))
    costs = torch.stack([mismatch(_field(pull(points), level.shape)) for points in places])
    # The margin prefers the nearer of two equal fits.
    return pull @ candidates[(costs + 0.05 * table.norm(dim=1, keepdim=True)).argmin(0)]


def affine_step(level: Level, family: AffineExpm, pull: Diffeomorphism) -> Diffeomorphism:
    points = _grid(level.shape, level.fixed)
    mismatch = level.mismatch(_field(pull(points), level.shape))

    def cost(theta: Tensor) -> Tensor:
        sources = (pull @ family(theta))(points)
        return mismatch(_field(sources, level.shape)) + 0.1 * theta.square().sum(1)

    zeros = points.new_zeros(len(level.fixed), family.num_params)
    return pull @ family(minimise(cost, zeros, _EVALUATIONS, max_step=2 / max(level.shape)))


def cpab_step(
    level: Level, pull: Diffeomorphism, affine: Diffeomorphism, cell_size: float, smoothness: float
) -> Diffeomorphism:
    """One more CPAB map. The penalties fall on the whole chain, so it can undo earlier roughness.

    Only the corners of the cells are moved exactly here, and the pixels between are interpolated.
    """
    shape, like, ndim = level.shape, level.fixed, len(level.shape)
    side = max(
        cell_size,
        (math.prod(shape) / _MOST_CELLS) ** (1 / ndim),
        max(shape) / _MOST_CELLS_ON_AN_AXIS,
    )
    lattice = [max(round(n / side), 2) + 1 for n in shape]
    family = CPAB([n - 1 for n in reversed(lattice)], zero_boundary=False).to(like)
    vertices = family.vertices.view(1, -1, *[1] * (ndim - 1), ndim)
    vertices = vertices.expand(len(like), *vertices.shape[1:])
    pixels = like.new_tensor([(n - 1) / 2 for n in reversed(shape)]).view(ndim, *[1] * ndim)
    corners, smoothed = _grid(lattice, like), _smoother(lattice, smoothness * _STIFFNESS, like)
    earlier, plain = _tabulated(pull, lattice, like), _field(affine(corners), lattice)
    mismatch = level.mismatch(resized(earlier(corners.expand(len(like), -1, -1), lattice), shape))

    def transform(x: Tensor) -> Diffeomorphism:
        velocities = smoothed(x.unflatten(1, (ndim, *lattice))) / pixels
        return family(sample(velocities, vertices, "linear", "border").flatten(2).mT.flatten(1))

    def cost(x: Tensor) -> Tensor:
        sources = earlier(transform(x)(corners), lattice)
        field = (sources - plain) * (pixels / side)
        bending = smoothness_penalty(field / side, knee=_BENDING_KNEE)
        strain = smoothness_penalty(field, order=1, knee=_STRAIN_KNEE)
        penalty = _BENDING * bending + _STRAIN * strain
        return mismatch(resized(sources, shape)) + smoothness * penalty

    zeros = like.new_zeros(len(like), ndim * math.prod(lattice))
    return pull @ transform(minimise(cost, zeros, _EVALUATIONS, max_step=2))


def _grid(shape: Sequence[int], like: Tensor) -> Tensor:
    return grid(tuple(shape), like.dtype, like.device)


def _field(points: Tensor, shape: Sequence[int]) -> Tensor:
    """Points ``(B, N, ndim)`` as ``(B, ndim, *shape)``."""
    return points.mT.unflatten(2, shape)


def _tabulated(
    pull: Diffeomorphism, lattice: Sequence[int], like: Tensor
) -> Callable[[Tensor, Sequence[int]], Tensor]:
    """``_field(pull(points), shape)`` from a table, whose cost does not grow with the chain."""
    size = [round(2 * _REACH * n) for n in lattice]
    table = _field(pull(_REACH * _grid(size, like)), size)
    return lambda points, shape: sample(
        table, (points / _REACH).unflatten(1, shape), "linear", "border"
    )


def _smoother(lattice: Sequence[int], stiffness: float, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The filter (1 + stiffness Δ²)^−½, by cosine transforms.

    Searching through it undoes the penalty's bad conditioning: blank regions fill in a few steps.
    """
    counts = [torch.arange(n).to(like) for n in lattice]
    bases = [torch.cos(math.pi / len(k) * (k[:, None] + 0.5) * k) for k in counts]
    bases = [basis / basis.norm(dim=0) for basis in bases]
    by_axis = [2 - 2 * torch.cos(math.pi / len(k) * k) for k in counts]
    laplacian = torch.stack(torch.meshgrid(by_axis, indexing="ij")).sum(0)
    gain = (1 + stiffness * laplacian.square()).rsqrt()

    def smoothed(field: Tensor) -> Tensor:
        for basis in bases:
            field = field.movedim(2, -1) @ basis
        field = field * gain
        for basis in bases:
            field = field.movedim(2, -1) @ basis.T
        return field

    return smoothed
