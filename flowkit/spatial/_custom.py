"""The base of users' own families."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from flowkit.spatial._base import Diffeomorphism, Family, FieldMap, Parametrised
from flowkit.spatial._checks import broadcast_batch


class CustomFamily(Family):
    """A family of your own: write :meth:`move` and :meth:`move_back`.

    Its transforms then check their arguments, broadcast, compose, index and warp as the others do.
    A theta of zeros must give the identity.

    Attributes:
        has_velocity: Set it if a map follows a field that is linear in theta, for unit time.
            ``t ** s`` then multiplies theta by any ``s``, and :meth:`move_back` is not needed.

    Example:
        >>> class Bow(CustomFamily):
        ...     has_velocity = True
        ...
        ...     def move(self, theta, points):
        ...         x, y = points.unbind(2)
        ...         return torch.stack([x, y + theta * x**2], 2), torch.zeros_like(x)
        >>> t = Bow(ndim=2, num_params=1)(torch.tensor([[0.5]]))
        >>> (t**0.5)(torch.tensor([[1.0, 0.0]]))
        tensor([[[1.0000, 0.2500]]])
    """

    has_velocity = False

    @abstractmethod
    def move(self, theta: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        r"""Move each row of points by its row of theta.

        Args:
            theta: ``(B, num_params)``.
            points: ``(B, N, ndim)``, in theta's dtype, which is float32 or float64.

        Returns:
            The moved points, and :math:`\log|\det J|` at each point, of shape ``(B, N)``.
        """

    def move_back(self, theta: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of :meth:`move`, with the log-determinant of that inverse."""
        if self.has_velocity:
            return self.move(-theta, points)
        raise NotImplementedError(
            f"{type(self).__name__} has no inverse; write move_back, or set has_velocity"
        )

    def _build(self, theta: Tensor, dtype: torch.dtype) -> Diffeomorphism:
        return (CustomFieldMap if self.has_velocity else CustomMap)(theta, self.ndim, dtype, self)


@dataclass(eq=False, repr=False)
class CustomMap(Parametrised):
    """What a :class:`CustomFamily` gives."""

    _family: CustomFamily
    _inverted: bool = False

    @property
    def inv(self) -> Self:
        return replace(self, _inverted=not self._inverted)

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        batch = broadcast_batch(self.batch_size, points.shape[0], "points")
        theta, points = self._theta.to(points.dtype).expand(batch, -1), points.expand(batch, -1, -1)
        move = self._family.move_back if self._inverted else self._family.move
        moved, logdet = move(theta, points)
        if moved.shape != points.shape or logdet.shape != points.shape[:2]:
            raise ValueError(
                f"expected {move.__qualname__} to return shapes {tuple(points.shape)} and "
                f"{tuple(points.shape[:2])}, got {tuple(moved.shape)} and {tuple(logdet.shape)}"
            )
        return moved, logdet


class CustomFieldMap(FieldMap, CustomMap):
    """What one with a velocity gives. Its inverse negates theta."""
