"""The affine families."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from flowkit.spatial._checks import (
    check_sizes,
    failing_rows,
    no_autocast,
    nonfinite_rows,
    working_dtype,
)
from flowkit.spatial.base import Composition, Diffeomorphism, Family, Layout
from flowkit.spatial.exponential import affine_exp


def _apply(rows: Tensor, points: Tensor) -> Tensor:
    """Ax + b, for ``rows`` = [A | b]."""
    # With the points along the last axis, the product and its gradient are several times faster.
    ones = points.new_ones(len(points), 1, points.shape[1])
    return (rows @ torch.cat([points.mT, ones], 1)).mT


def _homogeneous(rows: Tensor) -> Tensor:
    last = torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device)[-1:]
    return torch.cat([rows, last.expand(len(rows), -1, -1)], 1)


def _aspect(shape: tuple[int, ...] | None, rows: Tensor) -> Tensor:
    """Replace the A of [A | b] by S⁻¹AS, where S holds the image's extents in pixels."""
    if shape is None:
        return rows
    extents = [size - 1 for size in reversed(shape)]
    return rows * rows.new_tensor([[*(s / extent for s in extents), 1] for extent in extents])


class Affine(Diffeomorphism):
    """A batch of maps x ↦ Ax + b: what the affine families give, and their products.

    Example:
        >>> shift = AffineExpm(ndim=1)(torch.tensor([[0.0, 0.25]]))
        >>> (shift @ shift).matrix.tolist()
        [[[1.0, 0.5], [0.0, 1.0]]]
    """

    @property
    def matrix(self) -> Tensor:
        """The homogeneous matrices, ``(B, ndim + 1, ndim + 1)``."""
        dtype = self._layout.dtype
        with no_autocast(self._layout.device):
            return _homogeneous(self._finite_rows(working_dtype(dtype))).to(dtype)

    @property
    @abstractmethod
    def inv(self) -> Affine:
        """The exact inverse, x ↦ A⁻¹(x − b)."""

    def __matmul__(self, first: Diffeomorphism) -> Diffeomorphism:
        return (
            AffineProduct(self, first) if isinstance(first, Affine) else super().__matmul__(first)
        )

    @abstractmethod
    def _rows(self, dtype: torch.dtype) -> Tensor:
        """[A | b], of shape ``(B, ndim, ndim + 1)``."""

    @abstractmethod
    def _logdet(self, dtype: torch.dtype) -> Tensor:
        """log|det A|, of shape ``(B,)``."""

    def _finite_rows(self, dtype: torch.dtype) -> Tensor:
        rows = self._rows(dtype)
        if bad := nonfinite_rows(rows):
            raise ValueError(f"the matrix overflows {dtype} in rows {bad}; scale theta down")
        return rows

    def _move(self, points: Tensor) -> Tensor:
        return _apply(self._finite_rows(points.dtype), points)

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        moved = self._move(points)
        return moved, self._logdet(points.dtype)[:, None].expand(moved.shape[:2])


class AffineProduct(Affine, Composition):
    """``second @ first``, as one matrix."""

    _second: Affine
    _first: Affine

    @property
    def inv(self) -> Affine:
        return AffineProduct(self._first.inv, self._second.inv)

    def _rows(self, dtype: torch.dtype) -> Tensor:
        return self._second._rows(dtype) @ _homogeneous(self._first._rows(dtype))

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        return self._second._logdet(dtype) + self._first._logdet(dtype)


class ExponentialMap(Affine):
    """Where the field v(x) = Gx + g carries a point in unit time."""

    def __init__(self, generator: Tensor, layout: Layout) -> None:
        super().__init__(layout)
        self._generator = generator

    @property
    def inv(self) -> Affine:
        return ExponentialMap(-self._generator, self._layout)

    def velocity(self, points: Tensor) -> Tensor:
        """The field at points ``(N, ndim)`` or ``(B, N, ndim)``, of shape ``(B, N, ndim)``."""
        points, dtype = self._prepare(points)
        with no_autocast(points.device):
            return _apply(self._generator.to(points.dtype), points).to(dtype).contiguous()

    def _rows(self, dtype: torch.dtype) -> Tensor:
        return affine_exp(self._generator.to(dtype))

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        return self._generator.to(dtype).diagonal(dim1=1, dim2=2).sum(1)


class DecomposedMap(Affine):
    """Scale, shear, rotate and shift, or undo those in the opposite order."""

    def __init__(
        self, theta: Tensor, shape: tuple[int, ...] | None, layout: Layout, inverted: bool = False
    ) -> None:
        super().__init__(layout)
        self._theta, self._shape, self._inverted = theta, shape, inverted

    @property
    def inv(self) -> Affine:
        return DecomposedMap(self._theta, self._shape, self._layout, not self._inverted)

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
        rows = _aspect(self._shape, torch.cat([linear, shift], 2))
        return _undoing(rows[:, :, :2], shift) if self._inverted else rows

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        logdet = self._theta[:, :2].to(dtype).sum(1)
        return -logdet if self._inverted else logdet


def _undoing(inverse: Tensor, shift: Tensor) -> Tensor:
    """The rows of x ↦ A⁻¹(x − b)."""
    return torch.cat([inverse, -inverse @ shift], 2)


class MatrixMap(Affine):
    """x ↦ Ax + b for any A, or its inverse."""

    def __init__(self, rows: Tensor, layout: Layout, inverted: bool = False) -> None:
        super().__init__(layout)
        self._linear, self._shift, self._inverted = rows[:, :, :-1], rows[:, :, -1:], inverted

    @property
    def inv(self) -> Affine:
        if not self._inverted:
            self._check_invertible()
        rows = torch.cat([self._linear, self._shift], 2)
        return MatrixMap(rows, self._layout, not self._inverted)

    def _check_invertible(self) -> None:
        linear = self._linear.detach()
        with no_autocast(linear.device):
            inverse, info = torch.linalg.inv_ex(linear)
            # Rounding often hides a zero pivot, but then it leaves a huge condition number.
            condition = (inverse.abs() @ linear.abs()).sum(2).amax(1)
        if rows := failing_rows((info == 0) & (condition * torch.finfo(linear.dtype).eps < 0.25)):
            raise ValueError(
                f"expected an invertible A, got a singular one in rows {rows}; "
                "AffineExpm is invertible for every theta"
            )

    def _rows(self, dtype: torch.dtype) -> Tensor:
        linear, shift = self._linear.to(dtype), self._shift.to(dtype)
        if self._inverted:
            return _undoing(torch.linalg.inv_ex(linear).inverse, shift)
        return torch.cat([linear, shift], 2)

    def _logdet(self, dtype: torch.dtype) -> Tensor:
        logdet = torch.linalg.slogdet(self._linear.to(dtype)).logabsdet
        return -logdet if self._inverted else logdet


class _AffineFamily(Family):
    def __init__(self, ndim: int = 2, *, shape: Sequence[int] | None = None) -> None:
        if ndim not in (1, 2, 3):
            raise ValueError(f"expected an ndim of 1, 2 or 3, got {ndim!r}")
        super().__init__(int(ndim), int(ndim * (ndim + 1)))
        self.shape = None if shape is None else check_sizes("shape", shape, self.ndim, least=2)

    def extra_repr(self) -> str:
        return f"ndim={self.ndim}, shape={self.shape}"

    def _as_rows(self, theta: Tensor) -> Tensor:
        return _aspect(self.shape, theta.unflatten(1, (self.ndim, self.ndim + 1)))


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

    def _build(self, theta: Tensor, layout: Layout) -> Affine:
        return ExponentialMap(self._as_rows(theta), layout)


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

    def _build(self, theta: Tensor, layout: Layout) -> Affine:
        return DecomposedMap(theta, self.shape, layout)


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

    def _build(self, theta: Tensor, layout: Layout) -> Affine:
        identity = torch.eye(self.ndim, self.ndim + 1, dtype=theta.dtype, device=theta.device)
        return MatrixMap(self._as_rows(theta) + identity, layout)
