"""The affine families."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from flowkit.spatial._base import Diffeomorphism, Family, FieldMap, Parametrised
from flowkit.spatial._checks import check_sizes, checked_rows
from flowkit.spatial._exponential import affine_exp
from flowkit.spatial._matrices import apply, aspect, homogeneous, inverse_and_determinant
from flowkit.spatial._projective import Projective, ProjectiveProduct


class Affine(Projective):
    """A batch of maps x ↦ Ax + b: what the affine families give, and their products.

    Example:
        >>> shift = AffineExpm(ndim=1)(torch.tensor([[0.0, 0.25]]))
        >>> (shift @ shift).matrix.tolist()
        [[[1.0, 0.5], [0.0, 1.0]]]
    """

    def _after(self, first: Diffeomorphism) -> Diffeomorphism:
        return AffineProduct(self, first) if isinstance(first, Affine) else super()._after(first)

    @abstractmethod
    def _rows(self, dtype: torch.dtype) -> Tensor:
        """[A | b], of shape ``(B, ndim, ndim + 1)``."""

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        return homogeneous(self._rows(dtype))

    def _move(self, points: Tensor) -> Tensor:
        return apply(self._finite(self._rows(points.dtype)), points)

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        moved = self._move(points)
        return moved, self._logdet(points.dtype)[:, None].expand(moved.shape[:2])


class AffineProduct(Affine, ProjectiveProduct):
    """``second @ first``, as one matrix."""

    _second: Affine
    _first: Affine

    def _rows(self, dtype: torch.dtype) -> Tensor:
        return self._second._rows(dtype) @ homogeneous(self._first._rows(dtype))


class ExponentialMap(FieldMap, Affine):
    """Where the field v(x) = Gx + g carries a point in unit time. It holds [G | g]."""

    def velocity(self, points: Tensor) -> Tensor:
        """The field at points ``(N, ndim)`` or ``(B, N, ndim)``, of shape ``(B, N, ndim)``."""
        return self._at(points, lambda x: apply(self._theta.to(x.dtype), x))

    def _rows(self, dtype: torch.dtype) -> Tensor:
        return affine_exp(self._theta.to(dtype))

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        return self._theta.to(dtype).diagonal(dim1=1, dim2=2).sum(1)


@dataclass(eq=False, repr=False)
class DecomposedMap(Parametrised, Affine):
    """Scale, shear, rotate and shift, or undo those in the opposite order."""

    _shape: tuple[int, ...] | None
    _inverted: bool = False

    @property
    def inv(self) -> Self:
        return replace(self, _inverted=not self._inverted)

    def _rows(self, dtype: torch.dtype) -> Tensor:
        theta = self._theta.to(dtype)
        angle, shear, shift = theta[:, 2], theta[:, 3], theta[:, 4:, None]
        cos, sin = angle.cos(), angle.sin()
        # Rotation · shear is [[cos, b], [sin, d]], with determinant 1.
        b, d = shear * cos - sin, shear * sin + cos
        if self._inverted:
            linear = torch.stack([d, -b, -sin, cos], 1).view(-1, 2, 2) * (-theta[:, :2, None]).exp()
        else:
            linear = torch.stack([cos, b, sin, d], 1).view(-1, 2, 2) * theta[:, None, :2].exp()
        rows = aspect(self._shape, torch.cat([linear, shift], 2))
        return _undoing(rows[:, :, :2], shift) if self._inverted else rows

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        logdet = self._theta[:, :2].to(dtype).sum(1)
        return -logdet if self._inverted else logdet


def _undoing(inverse: Tensor, shift: Tensor) -> Tensor:
    """The rows of x ↦ A⁻¹(x − b)."""
    return torch.cat([inverse, -inverse @ shift], 2)


@dataclass(eq=False, repr=False)
class MatrixMap(Parametrised, Affine):
    """x ↦ Ax + b for any A, or its inverse. It holds [A − I | b]."""

    _inverted: bool = False

    @property
    def inv(self) -> Self:
        if self._inverted:
            return replace(self, _inverted=False)
        linear = self._forward_rows(self._theta.dtype).detach()[:, :, :-1]
        # Rounding often hides a determinant of zero, but then it leaves a huge condition number.
        inverse, _ = inverse_and_determinant(linear)
        condition = (inverse.abs() * linear.abs().sum(2)[:, None]).sum(2).amax(1)
        theta = checked_rows(
            self._theta,
            condition * torch.finfo(linear.dtype).eps < 0.25,
            "expected an invertible A, got a singular one in rows {rows}; "
            "AffineExpm is invertible for every theta",
        )
        return replace(self, _theta=theta, _inverted=True)

    def _forward_rows(self, dtype: torch.dtype) -> Tensor:
        theta = self._theta.to(dtype)
        return theta + torch.eye(self._ndim, self._ndim + 1, dtype=dtype, device=theta.device)

    def _rows(self, dtype: torch.dtype) -> Tensor:
        rows = self._forward_rows(dtype)
        if not self._inverted:
            return rows
        return _undoing(inverse_and_determinant(rows[:, :, :-1])[0], rows[:, :, -1:])

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        logdet = inverse_and_determinant(self._forward_rows(dtype)[:, :, :-1])[1].abs().log()
        return -logdet if self._inverted else logdet


class _AffineFamily(Family):
    if TYPE_CHECKING:

        def __call__(self, theta: Tensor) -> Affine: ...

    def __init__(self, ndim: int = 2, *, shape: Sequence[int] | None = None) -> None:
        if ndim not in (1, 2, 3):
            raise ValueError(f"expected an ndim of 1, 2 or 3, got {ndim!r}")
        super().__init__(int(ndim), int(ndim * (ndim + 1)))
        self.shape = None if shape is None else check_sizes("shape", shape, self.ndim, least=2)

    def extra_repr(self) -> str:
        return f"ndim={self.ndim}, shape={self.shape}"

    def _as_rows(self, theta: Tensor) -> Tensor:
        return aspect(self.shape, theta.unflatten(1, (self.ndim, self.ndim + 1)))


class AffineExpm(_AffineFamily):
    r"""Affine maps as matrix exponentials, which are invertible for every theta.

    .. math:: T = \exp \begin{pmatrix} G & g \\ 0 & 0 \end{pmatrix}

    theta holds :math:`[G \mid g]` row by row, and negating it inverts the map. The transforms have
    ``matrix`` and ``velocity``. From Detlefsen and Hauberg, "Explicit Disentanglement of Appearance
    and Perspective in Generative Models", NeurIPS 2019.

    Args:
        ndim: 1, 2 or 3.
        shape: The image's ``(H, W)`` or ``(D, H, W)``. The linear part then acts on square pixels,
            so that a rotation of a non-square image is a rotation. Shifts keep their units.

    Example:
        >>> quarter_turn = torch.tensor([[0, -torch.pi / 2, 0, torch.pi / 2, 0, 0]])
        >>> AffineExpm()(quarter_turn)(torch.tensor([[1.0, 0.5]]))
        tensor([[[-0.5000,  1.0000]]])
    """

    if TYPE_CHECKING:

        def __call__(self, theta: Tensor) -> ExponentialMap: ...

    def _build(self, theta: Tensor, dtype: torch.dtype) -> Affine:
        return ExponentialMap(self._as_rows(theta), self.ndim, dtype)


class AffineDecomposed(_AffineFamily):
    r"""Plane affine maps from scales, an angle, a shear and a shift.

    .. math::
        x \mapsto \begin{pmatrix} \cos\alpha & -\sin\alpha \\ \sin\alpha & \cos\alpha \end{pmatrix}
        \begin{pmatrix} 1 & m \\ 0 & 1 \end{pmatrix}
        \begin{pmatrix} s_x & 0 \\ 0 & s_y \end{pmatrix} x + t

    theta is :math:`(\log s_x, \log s_y, \alpha, m, t_x, t_y)`. A positive angle, in radians, turns
    clockwise on screen. The factors do not commute, so negating theta does not invert the map, as
    Detlefsen and Hauberg (NeurIPS 2019) have it; ``t.inv`` does.

    Args:
        shape: The image's ``(H, W)``, as in :class:`AffineExpm`.

    Example:
        >>> t = AffineDecomposed()(torch.tensor([[0, 0, torch.pi / 2, 0, 0.25, 0]]))
        >>> t(torch.tensor([[1.0, 0.0]]))
        tensor([[[0.2500, 1.0000]]])
    """

    def __init__(self, *, shape: Sequence[int] | None = None) -> None:
        super().__init__(2, shape=shape)

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    def _build(self, theta: Tensor, dtype: torch.dtype) -> Affine:
        return DecomposedMap(theta, 2, dtype, self.shape)


class AffineMatrix(_AffineFamily):
    r"""Affine maps :math:`x \mapsto Ax + b`, with theta holding :math:`[A - I \mid b]` row by row.

    This is the parametrisation of Jaderberg et al., "Spatial Transformer Networks", NeurIPS 2015.
    It can mirror an image, and it can collapse one: inverting a singular A is a ValueError.

    Args:
        ndim: 1, 2 or 3.
        shape: The image's ``(H, W)`` or ``(D, H, W)``, as in :class:`AffineExpm`.

    Example:
        >>> AffineMatrix(ndim=1)(torch.tensor([[1.0, 0.5]])).inv.matrix
        tensor([[[ 0.5000, -0.2500],
                 [ 0.0000,  1.0000]]])
    """

    def _build(self, theta: Tensor, dtype: torch.dtype) -> Affine:
        return MatrixMap(self._as_rows(theta), self.ndim, dtype)
