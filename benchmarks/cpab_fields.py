"""The fields of the CPAB benchmarks, in flowkit's terms and in libcpab's.

Every field is standard normal at the free vertices, drawn with seed 0 and scaled row by row.
libcpab builds its basis on first use, which takes minutes on the 16×16 mesh, and keeps it.
"""

import numpy as np
import torch
from libcpab import Cpab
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


def in_peer_basis(peer: Cpab, family: CPAB, theta: Tensor) -> Tensor:
    """The same field as libcpab's theta. Its domain is [0, 1], and its triangles are ours."""
    corners = peer.tesselation.verts
    points = torch.from_numpy(2 * corners[..., :2].reshape(-1, 2) - 1)
    velocities = family(theta).velocity(points).numpy().reshape(len(theta), -1, 3, 2) / 2
    matrices = np.linalg.solve(corners, velocities).swapaxes(2, 3).reshape(len(theta), -1)
    coefficients = matrices @ peer.params.basis
    np.testing.assert_allclose(coefficients @ peer.params.basis.T, matrices, atol=1e-8)
    return torch.from_numpy(coefficients).float()
