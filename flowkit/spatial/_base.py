"""Transforms as values, and the families that make them."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import torch
from torch import Tensor, nn

from flowkit.spatial._checks import (
    broadcast_batch,
    check_floating,
    finite_rows,
    no_autocast,
    result_dtype,
    working_dtype,
)
from flowkit.spatial._trees import register_tree

Change = Callable[[Tensor], Tensor]

_MAX_REPEATS = 1024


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
        >>> (shift ** torch.tensor([0.5, 2.0]))[1](torch.tensor([[0.0]])).flatten()
        tensor([0.5000])
    """

    def __init_subclass__(cls) -> None:
        register_tree(cls, Diffeomorphism)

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
    def inv(self) -> Self:
        """The exact inverse."""

    def __call__(self, points: Tensor) -> Tensor:
        """Move points of shape ``(N, ndim)`` or ``(B, N, ndim)``, giving ``(B, N, ndim)``."""
        return self._at(points, self._move)

    def with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        r"""The moved points, and :math:`\log|\det J|` at each point, of shape ``(B, N)``."""
        points, dtype = self._prepare(points)
        with no_autocast(points.device):
            moved, logdet = self._move_with_logdet(points)
        return moved.to(dtype).contiguous(), logdet.to(dtype).contiguous()

    def after(self, first: Diffeomorphism) -> Diffeomorphism:
        """``self @ first``, for ``torch.compile``, which follows ``@`` on tensors alone."""
        if not isinstance(first, Diffeomorphism):
            raise TypeError(
                f"expected a transform to compose with, got {type(first).__name__}; "
                "to move points, call t(points)"
            )
        return self._after(first)

    __matmul__ = after

    def _after(self, first: Diffeomorphism) -> Diffeomorphism:
        return Composition(self, first)

    def __pow__(self, s: float | Tensor) -> Diffeomorphism:
        """The transform applied ``s`` times; ``t ** -1`` is ``t.inv``.

        Any transform takes a whole number, up to 1,024 either way. One that follows a velocity
        field takes any time, or a tensor ``(B,)`` of times, and goes that part of the way.
        """
        if not (isinstance(s, numbers.Real) and float(s).is_integer() and abs(s) <= _MAX_REPEATS):
            raise ValueError(
                f"expected a whole power of at most {_MAX_REPEATS}, since {self} has no velocity, "
                f"got {s!r}; AffineExpm, Homography and CPAB can go part of the way"
            )
        if s < 0:
            return self.inv**-s
        if s < 2:
            return self if s else self._changed(torch.zeros_like)
        half = self ** (s // 2)
        return half.after(half).after(self) if s % 2 else half.after(half)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Some of the maps, by a slice, indices or a mask. One index gives a batch of 1."""
        if index is None or isinstance(index, tuple | bool) or getattr(index, "ndim", 0) > 1:
            raise IndexError(f"expected an index along the batch alone, got {index!r}")

        def pick(theta: Tensor) -> Tensor:
            picked = theta.expand(self.batch_size, *theta.shape[1:])[index]
            return picked[None] if picked.ndim < theta.ndim else picked

        return self._changed(pick)

    def detach(self) -> Self:
        """The same maps, through which no gradient reaches theta."""
        return self._changed(Tensor.detach)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The same maps on another device or in another dtype, as by ``Tensor.to``."""
        layout = self._layout
        like = torch.empty(0, dtype=layout.dtype, device=layout.device).to(*args, **kwargs)
        if not like.is_floating_point():
            raise TypeError(f"expected a floating-point dtype, got {like.dtype}")
        return self._changed(lambda x: x.to(like.device, working_dtype(like.dtype)), like.dtype)

    def state_dict(self) -> dict[str, Tensor]:
        """The maps as tensors alone, which safetensors can hold. Custom families have none.

        Example:
            >>> from flowkit.spatial import CPAB
            >>> t = CPAB(cells=(2,))(torch.ones(1, 1))
            >>> Diffeomorphism.from_state_dict(t.state_dict())(torch.tensor([[0.5]]))
            tensor([[[0.8161]]])
        """
        from flowkit.spatial._saving import to_state

        return to_state(self)

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor]) -> Diffeomorphism:
        """The maps that gave this :meth:`state_dict`, on the device of its tensors."""
        from flowkit.spatial._saving import from_state

        return from_state(state)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        from flowkit.spatial._saving import NAMES, parts, rebuilt

        return (rebuilt, parts(self)) if type(self) in NAMES else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={self.batch_size}, ndim={self.ndim})"

    @property
    @abstractmethod
    def _layout(self) -> Layout: ...

    @abstractmethod
    def _changed(self, change: Change, dtype: torch.dtype | None = None) -> Self:
        """The same kind of map, with ``change`` applied to each of its tensors ``(B, ...)``."""

    @abstractmethod
    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Map checked points ``(1 or B, N, ndim)`` in their own dtype, float32 or float64."""

    def _move(self, points: Tensor) -> Tensor:
        return self._move_with_logdet(points)[0]

    def _at(self, points: Tensor, function: Change) -> Tensor:
        """A function of checked points, computed in the working precision."""
        points, dtype = self._prepare(points)
        with no_autocast(points.device):
            return function(points).to(dtype).contiguous()

    def _prepare(self, points: Tensor) -> tuple[Tensor, torch.dtype]:
        """Points with a batch axis in the working precision, and the dtype of the result."""
        check_floating("points", points)
        if points.ndim not in (2, 3) or points.shape[-1] != self.ndim:
            raise ValueError(
                f"expected points of shape (N, {self.ndim}) or ({self.batch_size}, N, {self.ndim}),"
                f" got {tuple(points.shape)}; the coordinates come last"
            )
        points = points[None] if points.ndim == 2 else points
        layout = Layout(points.shape[0], self.ndim, result_dtype(points), points.device)
        dtype = self._layout.joined(layout, "points").dtype
        return points.to(working_dtype(dtype)), dtype


@dataclass(eq=False, repr=False)
class Parametrised(Diffeomorphism):
    """What one family gives: a tensor with a row for each map, in which zeros are the identity."""

    _theta: Tensor
    _ndim: int
    _dtype: torch.dtype

    @property
    def _layout(self) -> Layout:
        return Layout(self._theta.shape[0], self._ndim, self._dtype, self._theta.device)

    def _changed(self, change: Change, dtype: torch.dtype | None = None) -> Self:
        return replace(self, _theta=change(self._theta), _dtype=dtype or self._dtype)


class FieldMap(Parametrised):
    """Where a velocity field, which is linear in theta, carries a point in unit time."""

    @property
    def inv(self) -> Self:
        return self._changed(torch.neg)

    def __pow__(self, s: float | Tensor) -> Self:
        if not isinstance(s, Tensor):
            if not -math.inf < s < math.inf:
                raise ValueError(f"expected a finite power, got {s}")
            return self._changed(lambda theta: theta * s)
        if s.ndim > 1:
            raise ValueError(f"expected powers of shape (B,), got {tuple(s.shape)}")
        broadcast_batch(self.batch_size, s.numel(), "powers")
        times = finite_rows(s.to(self._theta).view(-1, 1), "expected finite powers in rows {rows}")
        return self._changed(lambda theta: theta * times.view(-1, *[1] * (theta.ndim - 1)))


@dataclass(eq=False, repr=False)
class Composition(Diffeomorphism):
    """``second @ first``."""

    _second: Diffeomorphism
    _first: Diffeomorphism

    def __post_init__(self) -> None:
        self._joined = self._second._layout.joined(self._first._layout, "the right side of @")

    @property
    def _layout(self) -> Layout:
        return self._joined

    def _changed(self, change: Change, dtype: torch.dtype | None = None) -> Self:
        return type(self)(self._second._changed(change, dtype), self._first._changed(change, dtype))

    @property
    def inv(self) -> Self:
        return type(self)(self._first.inv, self._second.inv)

    def _move(self, points: Tensor) -> Tensor:
        return self._second._move(self._first._move(points))

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        halfway, first_logdet = self._first._move_with_logdet(points)
        moved, second_logdet = self._second._move_with_logdet(halfway)
        return moved, first_logdet + second_logdet


class Family(nn.Module, ABC):
    """Turns ``theta`` of shape ``(B, num_params)`` into a :class:`Diffeomorphism`.

    A family has no parameters of its own, and a theta of zeros gives the identity. To add one,
    subclass :class:`CustomFamily`.

    Attributes:
        ndim: The number of coordinates of a point.
        num_params: The width of theta.

    Example:
        >>> from flowkit.spatial import CPAB
        >>> family = CPAB(cells=(2, 4))
        >>> family(torch.zeros(8, family.num_params))
        CPABMap(batch_size=8, ndim=2)
    """

    # nn.Module says Any. Each family narrows this to the kind of transform that it gives.
    if TYPE_CHECKING:

        def __call__(self, theta: Tensor) -> Diffeomorphism: ...

    def __init__(self, ndim: int, num_params: int) -> None:
        super().__init__()
        self.ndim, self.num_params = ndim, num_params

    def forward(self, theta: Tensor) -> Diffeomorphism:
        """The transforms with these parameters.

        A row of theta that is not finite is a ValueError in eager code on the CPU. Anywhere else a
        check would wait for the device or stop a tracer, so that row's results are NaN.
        """
        check_floating("theta", theta)
        if theta.ndim != 2 or theta.shape[1] != self.num_params:
            raise ValueError(
                f"expected theta of shape (B, {self.num_params}), got {tuple(theta.shape)}; "
                "give one row for each transform"
            )
        # The copy keeps the transform a value when an optimiser later updates theta in place.
        own = finite_rows(
            theta.to(working_dtype(theta.dtype), copy=True),
            "expected a finite theta, got NaN or infinity in rows {rows}; "
            "check the network or the data that gave it",
        )
        return self._build(own, result_dtype(theta))

    @abstractmethod
    def _build(self, theta: Tensor, dtype: torch.dtype) -> Diffeomorphism:
        """The transforms for a checked theta. Their results have at least this ``dtype``."""
