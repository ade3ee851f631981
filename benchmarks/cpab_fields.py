"""The fields of the CPAB benchmarks, in flowkit's terms and in libcpab's.

Every field is standard normal at the free vertices, drawn with seed 0 and scaled row by row.
"""

from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from flowkit.spatial import CPAB

# Cells, images and the side of an image.
SIZES = [((2, 4), 64, 28), ((4, 4), 32, 64), ((16, 16), 4, 64)]
# In domain widths for each unit of time.
TOP_SPEEDS = {"mild": 0.1, "strong": 1.0}


def noise(family: CPAB, rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, family.num_params, generator=generator, dtype=torch.float64)


def field(family: CPAB, rows: int, top_speed: float) -> Tensor:
    theta = noise(family, rows)
    fastest = theta.view(rows, -1, family.ndim).norm(dim=2).amax(1, keepdim=True)
    return (theta * 2 * top_speed / fastest).float()


def grid(side: int, ndim: int) -> Tensor:
    return torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * ndim).view(-1, ndim).flip(1)


def libcpab_on(cells: tuple[int, int], device: str = "cpu") -> Any:
    """libcpab on a 2-D mesh, with its basis ready in float32.

    It would spend minutes finding an orthonormal basis of the fields that slide along the border,
    so it is handed one.
    """
    from libcpab import Cpab, tesselation

    def hand_over(mesh: Any, nc: list[int], low: list[int], high: list[int], *_: object) -> None:
        mesh.nc, mesh.domain_min, mesh.domain_max, mesh.L = nc, low, high, None
        mesh.find_verts()
        family = CPAB(cells, sliding=True).double()
        thetas = torch.eye(family.num_params).double()[family.vertices.abs().flatten() < 1]
        mesh.B = np.linalg.qr(_matrices(mesh.verts, family, thetas).T)[0]

    with mock.patch.object(tesselation.Tesselation, "__init__", hand_over):
        peer = Cpab(list(cells), device)
    peer.params.basis = np.ascontiguousarray(peer.params.basis, np.float32)
    return peer


def _matrices(corners: np.ndarray, family: CPAB, theta: Tensor) -> np.ndarray:
    """The field's [A | b] on each of libcpab's triangles. They are ours, in a domain of [0, 1]."""
    points = torch.from_numpy(2 * corners[..., :2].reshape(-1, 2) - 1)
    velocities = family(theta).velocity(points).numpy().reshape(len(theta), -1, 3, 2) / 2
    return (np.linalg.inv(corners) @ velocities).swapaxes(2, 3).reshape(len(theta), -1)


def in_peer_basis(peer: Any, family: CPAB, theta: Tensor) -> Tensor:
    """The same field as libcpab's theta."""
    matrices, basis = _matrices(peer.tesselation.verts, family, theta), peer.tesselation.B
    coefficients = matrices @ basis
    np.testing.assert_allclose(coefficients @ basis.T, matrices, atol=1e-8)
    return torch.from_numpy(coefficients).float()
