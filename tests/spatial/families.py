"""Every family that is under contract, and the truths that it is held to."""

import copy
import os

import numpy as np
import pytest
import torch

from flowkit.spatial import (
    CPAB,
    AffineDecomposed,
    AffineExpm,
    AffineMatrix,
    CustomFamily,
    Homography,
)


class Stretch(CustomFamily):
    """A shift along x, and then a stretch along y that depends on x."""

    def move(self, theta, points):
        x = points[..., 0] + theta[:, :1]
        rate = theta[:, 1:] * x
        return torch.stack([x, points[..., 1] * rate.exp()], 2), rate

    def move_back(self, theta, points):
        x, y = points.unbind(2)
        rate = -theta[:, 1:] * x
        return torch.stack([x - theta[:, :1], y * rate.exp()], 2), rate


class Zoom(CustomFamily):
    has_velocity = True

    def move(self, theta, points):
        return points * theta[:, None].exp(), theta.sum(1, keepdim=True).expand(points.shape[:2])


USUAL = [
    AffineExpm(1),
    AffineExpm(2),
    AffineExpm(3, shape=(3, 5, 9)),
    AffineDecomposed(),
    AffineDecomposed(shape=(5, 9)),
    AffineMatrix(1),
    AffineMatrix(2, shape=(5, 9)),
    AffineMatrix(3),
    Homography(),
    Homography(shape=(5, 9)),
    Stretch(2, 2),
    Zoom(3, 3),
    CPAB((2, 3), sliding=True),
    CPAB((2, 1, 2), sliding=True),
    CPAB((2, 3), sliding=True, backend="torch"),
    CPAB((3, 4), volume_preserving=True),
    *(
        CPAB(cells, zero_boundary, backend=backend)
        for cells in [(5,), (2, 3), (2, 3, 2)]
        for zero_boundary in (True, False)
        for backend in ("numba", "torch")
    ),
]
FUSED = [
    CPAB((2, 3), sliding=True, backend="triton"),
    *(
        CPAB(cells, zero_boundary, backend="triton")
        for cells in [(5,), (2, 3), (2, 3, 2)]
        for zero_boundary in (True, False)
    ),
]
FAMILIES = USUAL + FUSED
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Triton's kernels run on a GPU, or in its interpreter if that was asked for.
on_triton = [] if INTERPRETED else [pytest.mark.cuda]


def over(*kinds):
    chosen = [f for f in FAMILIES if isinstance(f, kinds)]
    cases = [pytest.param(f, marks=_marks(f), id=repr(f)) for f in chosen]
    return pytest.mark.parametrize("family", cases)


def _marks(family):
    if family in FUSED:
        return on_triton
    # The plain backend is slow, and test_cpab.py holds all its cases to the kernel.
    plain = getattr(family, "backend", None) == "torch"
    return [pytest.mark.slow] if plain and (family.ndim != 2 or family.zero_boundary) else []


def draw(family, seed, strength=0.3, count=20):
    """Two thetas, and for each some points inside the domain and outside it."""
    generator = torch.Generator().manual_seed(seed)
    options = {"generator": generator, "dtype": torch.float64}
    theta = strength * torch.randn(2, family.num_params, **options)
    if isinstance(family, Homography):
        theta = theta / 4  # The horizon stays far from the points.
    return theta, 2.4 * torch.rand(2, count, family.ndim, **options) - 1.2


def results(family, theta, points):
    """The moved points and log-determinants, and the gradients of both."""
    inputs = theta.clone().requires_grad_(), points.clone().requires_grad_()
    moved, logdet = family(inputs[0]).with_logdet(inputs[1])
    return moved, logdet, *torch.autograd.grad(moved.sin().sum() + logdet.sin().sum(), inputs)


def kinks(family):
    """Every vertex, and points on the edges, the faces and the border between them."""
    axes = [torch.linspace(-1, 1, 4 * size + 1, dtype=torch.float64) for size in family.cells]
    return torch.cartesian_prod(*axes).reshape(-1, family.ndim)


def jacobians(t, points):
    points = points.clone().requires_grad_()
    moved = t(points).sum((0, 1))
    return torch.stack([torch.autograd.grad(y, points, retain_graph=True)[0] for y in moved], 2)


def written_out_field(family, theta):
    """A CPAB field straight from its definition, with none of the library's tables."""
    cells, vertices = np.array(family.cells), copy.deepcopy(family).double().vertices.numpy()
    keys = map(tuple, np.rint((vertices + 1) * cells))
    velocities = theta.numpy().reshape(vertices.shape)
    if family.volume_preserving:  # test_constraints.py holds the projection to its own truth.
        velocities = family(theta[None]).velocity(torch.from_numpy(vertices))[0].numpy()
    if family.sliding:
        velocities = velocities * (np.abs(vertices) < 1)
    known = dict(zip(keys, velocities, strict=True))

    def field(_, x):
        scaled = (x.clip(-1, 1) + 1) * cells / 2
        cell = np.minimum(scaled.astype(int), cells - 1)
        u = scaled - cell

        def at(offset):
            return known.get(tuple(2 * (cell + offset)), np.zeros(len(x)))

        if len(x) == 2:
            axis = np.abs(u - 0.5).argmax()
            side, along = np.eye(2)[axis] * (u[axis] > 0.5), np.eye(2)[1 - axis]
            centre = 1 - 2 * abs(u[axis] - 0.5)
            far = u[1 - axis] - centre / 2
            return centre * at(0.5) + far * at(side + along) + (1 - centre - far) * at(side)
        corner = np.zeros(len(x))
        total = at(corner)
        for axis in np.argsort(-u):
            previous, corner = corner, corner + np.eye(len(x))[axis]
            total = total + u[axis] * (at(corner) - at(previous))
        return total

    return field
