"""Transforms as values, and the families that make them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flowkit.spatial._checks import (
    broadcast_batch,
    check_floating,
    no_autocast,
    nonfinite_rows,
    result_dtype,
    working_dtype,
)


@dataclass(frozen=True)
class Layout:
    """What a batch of transforms says about itself. Its results have at least this ``dtype``."""

    batch_size: int
    ndim: int
    dtype: torch.dtype
    device: torch.device

    def joined(self, other: Layout, name: str) -> Layout:
        """The layout of a result that depends on both, or an error about ``other``."""
        if other.ndim != self.ndim:
            raise ValueError(f"expected {name} in {self.ndim}-D, got {other.ndim}-D")
        if other.device != self.device:
            raise ValueError(f"expected {name} on {self.device}, got {other.device}; use .to()")
        batch_size = broadcast_batch(self.batch_size, other.batch_size, name)
        dtype = torch.promote_types(self.dtype, other.dtype)
        return Layout(batch_size, self.ndim, dtype, self.device)


class Diffeomorphism(ABC):
    """A batch of invertible maps of points. Call a :class:`Family` to get one.

    ``t2 @ t1`` applies ``t1`` first, and the two may come from different families. A batch of 1
    broadcasts against points and against other transforms.

    Example:
        >>> from flowkit.spatial import AffineExpm
        >>> shift = AffineExpm(ndim=1)(torch.tensor([[0.0, 0.25]]))
        >>> (shift @ shift)(torch.tensor([[0.0], [0.5]])).flatten()
        tensor([0.5000, 1.0000])
        >>> shift.inv(torch.tensor([[0.0]])).flatten()
        tensor([-0.2500])
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def batch_size(self) -> int:
        """The number of maps, B."""
        return self._layout.batch_size

    @property
    def ndim(self) -> int:
        """The number of coordinates of a point."""
        return self._layout.ndim

    @property
    @abstractmethod
    def inv(self) -> Diffeomorphism:
        """The exact inverse."""

    def __call__(self, points: Tensor) -> Tensor:
        """Move points of shape ``(N, ndim)`` or ``(B, N, ndim)``, giving ``(B, N, ndim)``."""
        points, dtype = self._prepare(points)
        with no_autocast(points.device):
            return self._move(points).to(dtype).contiguous()

    def with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        r"""The moved points, and :math:`\log|\det J|` at each point, of shape ``(B, N)``."""
        points, dtype = self._prepare(points)
        with no_autocast(points.device):
            moved, logdet = self._move_with_logdet(points)
        return moved.to(dtype).contiguous(), logdet.to(dtype).contiguous()

    def __matmul__(self, first: Diffeomorphism) -> Diffeomorphism:
        if not isinstance(first, Diffeomorphism):
            raise TypeError(
                f"expected a transform after @, got {type(first).__name__}; "
                "to move points, call t(points)"
            )
        return Composition(self, first)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={self.batch_size}, ndim={self.ndim})"

    @abstractmethod
    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Map checked points ``(1 or B, N, ndim)`` in their own dtype, float32 or float64."""

    def _move(self, points: Tensor) -> Tensor:
        return self._move_with_logdet(points)[0]

    def _prepare(self, points: Tensor) -> tuple[Tensor, torch.dtype]:
        """Points with a batch axis in the working precision, and the dtype of the result."""
        check_floating("points", points)
        if points.ndim not in (2, 3) or points.shape[-1] != self.ndim:
            raise ValueError(
                f"expected points of shape (N, {self.ndim}) or ({self.batch_size}, N, {self.ndim}),"
                f" got {tuple(points.shape)}; the coordinates come last"
            )
        points = points[None] if points.ndim == 2 else points
        layout = Layout(len(points), self.ndim, result_dtype(points), points.device)
        dtype = self._layout.joined(layout, "points").dtype
        return points.to(working_dtype(dtype)), dtype


class Composition(Diffeomorphism):
    """``second @ first``."""

    def __init__(self, second: Diffeomorphism, first: Diffeomorphism) -> None:
        super().__init__(second._layout.joined(first._layout, "the right side of @"))
        self._second, self._first = second, first

    @property
    def inv(self) -> Diffeomorphism:
        return self._first.inv @ self._second.inv

    def _move(self, points: Tensor) -> Tensor:
        return self._second._move(self._first._move(points))

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        halfway, first_logdet = self._first._move_with_logdet(points)
        moved, second_logdet = self._second._move_with_logdet(halfway)
        return moved, first_logdet + second_logdet


class Family(nn.Module, ABC):
    """Turns ``theta`` of shape ``(B, num_params)`` into a :class:`Diffeomorphism`.

    A family has no parameters of its own, and a theta of zeros gives the identity.

    Attributes:
        ndim: The number of coordinates of a point.
        num_params: The width of theta.

    Example:
        >>> from flowkit.spatial import CPAB
        >>> family = CPAB(cells=(2, 4))
        >>> family(torch.zeros(8, family.num_params))
        CPABMap(batch_size=8, ndim=2)
    """

    def __init__(self, ndim: int, num_params: int) -> None:
        super().__init__()
        self.ndim, self.num_params = ndim, num_params

    def forward(self, theta: Tensor) -> Diffeomorphism:
        """The transforms with these parameters. A theta that is not finite is a ValueError."""
        check_floating("theta", theta)
        if theta.ndim != 2 or theta.shape[1] != self.num_params:
            raise ValueError(
                f"expected theta of shape (B, {self.num_params}), got {tuple(theta.shape)}; "
                "give one row for each transform"
            )
        if rows := nonfinite_rows(theta):
            raise ValueError(
                f"expected a finite theta, got NaN or infinity in rows {rows}; "
                "check the network or the data that gave it"
            )
        layout = Layout(len(theta), self.ndim, result_dtype(theta), theta.device)
        # The copy keeps the transform a value when an optimiser later updates theta in place.
        return self._build(theta.to(working_dtype(theta.dtype), copy=True), layout)

    @abstractmethod
    def _build(self, theta: Tensor, layout: Layout) -> Diffeomorphism: ...
