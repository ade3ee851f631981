"""The CPAB family and its transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from flowkit.spatial._checks import check_sizes
from flowkit.spatial.base import Diffeomorphism, Family, Layout
from flowkit.spatial.cpab.mesh import Mesh, build_mesh


class CPABMap(Diffeomorphism):
    def __init__(self, velocities: Tensor, mesh: Mesh, backend: str, layout: Layout) -> None:
        super().__init__(layout)
        self._velocities, self._mesh, self._backend = velocities, mesh, backend

    @property
    def inv(self) -> CPABMap:
        return CPABMap(-self._velocities, self._mesh, self._backend, self._layout)

    @torch.compiler.disable
    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        from flowkit.spatial.cpab.compiled import integrate

        velocities = self._velocities.to(points.dtype)
        if len(velocities) == 1:
            moved, logdet = integrate(self._mesh, velocities, points.reshape(1, -1, self.ndim))
            return moved.view(points.shape), logdet.view(points.shape[:2])
        return integrate(self._mesh, velocities, points)


class CPAB(Family):
    def __init__(
        self,
        cells: Sequence[int] = (4, 4),
        zero_boundary: bool = True,
        *,
        backend: Literal["auto", "numba", "torch"] = "auto",
    ) -> None:
        cells = check_sizes("cells", cells, None, least=1)
        mesh = build_mesh(cells, zero_boundary)
        super().__init__(len(cells), mesh.vertices.size)
        self.cells, self.zero_boundary, self.backend = cells, zero_boundary, backend
        self._mesh = mesh

    @property
    def vertices(self) -> Tensor:
        return torch.tensor(self._mesh.vertices).float()

    def _build(self, theta: Tensor, layout: Layout) -> CPABMap:
        return CPABMap(theta.unflatten(1, (-1, self.ndim)), self._mesh, self.backend, layout)
