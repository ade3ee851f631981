"""Maps that have a homogeneous matrix, and the family of plane homographies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from flowkit.spatial._base import Composition, Diffeomorphism, Family, FieldMap
from flowkit.spatial._checks import check_sizes, finite_rows, no_autocast, working_dtype
from flowkit.spatial._exponential import affine_exp
from flowkit.spatial._matrices import apply, aspect


class Projective(Diffeomorphism):
    """A batch of maps x ↦ y / w, where (y, w) = M(x, 1)."""

    @property
    def matrix(self) -> Tensor:
        """The homogeneous matrices, ``(B, ndim + 1, ndim + 1)``."""
        dtype = self._layout.dtype
        with no_autocast(self._layout.device):
            return self._finite(self._matrix(working_dtype(dtype))).to(dtype)

    def _after(self, first: Diffeomorphism) -> Diffeomorphism:
        if isinstance(first, Projective):
            return ProjectiveProduct(self, first)
        return super()._after(first)

    @abstractmethod
    def _matrix(self, dtype: torch.dtype) -> Tensor:
        """M, unchecked."""

    @abstractmethod
    def _logdet(self, dtype: torch.dtype) -> Tensor:
        """log|det M|, of shape ``(B,)``."""

    def _finite(self, rows: Tensor) -> Tensor:
        message = f"the matrix overflows {rows.dtype}" + " in rows {rows}; scale theta down"
        return finite_rows(rows, message)

    def _move(self, points: Tensor) -> Tensor:
        lifted = apply(self._finite(self._matrix(points.dtype)), points)
        return lifted[..., :-1] / lifted[..., -1:]

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        lifted = apply(self._finite(self._matrix(points.dtype)), points)
        shrinking = (self.ndim + 1) * lifted[..., -1].abs().log()
        return lifted[..., :-1] / lifted[..., -1:], self._logdet(points.dtype)[:, None] - shrinking


class ProjectiveProduct(Projective, Composition):
    """``second @ first``, as one matrix."""

    _second: Projective
    _first: Projective

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        return self._second._matrix(dtype) @ self._first._matrix(dtype)

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        return self._second._logdet(dtype) + self._first._logdet(dtype)


class HomographyMap(FieldMap, Projective):
    """The exponential of a generator ``(B, 3, 3)`` that has no trace."""

    def velocity(self, points: Tensor) -> Tensor:
        """The field at points ``(N, 2)`` or ``(B, N, 2)``, of shape ``(B, N, 2)``."""
        return self._at(points, self._velocity)

    def _velocity(self, points: Tensor) -> Tensor:
        lifted = apply(self._theta.to(points.dtype), points)
        return lifted[..., :2] - points * lifted[..., 2:]

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        return affine_exp(pad(self._theta.to(dtype), (0, 1)))[:, :, :3]

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(self._theta[:, 0, 0], dtype=dtype)


class Homography(Family):
    r"""Plane projective maps, as the exponential of sl(3): how a plane looks from another place.

    .. math:: M = \exp\left(X - \tfrac{1}{3} \operatorname{tr}(X) I\right), \qquad
        X = \begin{pmatrix} G & g \\ p^\top & 0 \end{pmatrix}

    theta holds :math:`[G \mid g]` row by row, as for :class:`AffineExpm`, and then the tilt p.
    Negating it inverts the map. The transforms have ``matrix``, whose determinant is 1, and
    ``velocity``. A tilt sends one line, the horizon, to infinity, and mirrors what lies beyond it.
    With G and g zero, that line misses the image while :math:`|p_x| + |p_y| < 1`.

    Args:
        shape: The image's ``(H, W)``, as in :class:`AffineExpm`.

    Example:
        >>> tilt = Homography()(torch.tensor([[0, 0, 0, 0, 0, 0, 0.25, 0]]))
        >>> tilt(torch.tensor([[1.0, 1.0], [-1.0, 1.0]]))
        tensor([[[ 0.8000,  0.8000],
                 [-1.3333,  1.3333]]])
    """

    if TYPE_CHECKING:

        def __call__(self, theta: Tensor) -> HomographyMap: ...

    def __init__(self, *, shape: Sequence[int] | None = None) -> None:
        super().__init__(2, 8)
        self.shape = None if shape is None else check_sizes("shape", shape, 2, least=2)

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    def _build(self, theta: Tensor, dtype: torch.dtype) -> HomographyMap:
        x = pad(theta, (0, 1)).unflatten(1, (3, 3))
        x = torch.cat([aspect(self.shape, x[:, :2]), x[:, 2:]], 1)
        third = (x[:, :1, :1] + x[:, 1:2, 1:2]) / 3
        return HomographyMap(x - third * torch.eye(3, dtype=x.dtype, device=x.device), 2, dtype)
