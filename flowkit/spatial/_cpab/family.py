"""The CPAB family and its transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from flowkit.spatial._base import Family, FieldMap
from flowkit.spatial._checks import (
    check_floating,
    check_sizes,
    constant,
    is_readable,
    largest,
    no_autocast,
    result_dtype,
    uncompiled,
    working_dtype,
)
from flowkit.spatial._cpab import vectorised
from flowkit.spatial._cpab.constraints import incompressible_basis, tangential
from flowkit.spatial._cpab.limits import MAX_COORDINATE
from flowkit.spatial._cpab.mesh import build_mesh
from flowkit.spatial._cpab.operators import Setting, integrate
from flowkit.spatial._cpab.prior import FieldPrior
from flowkit.spatial._sampling import sample

_BACKENDS = ("auto", "numba", "torch", "triton")
_SWITCHES = ("zero_boundary", "sliding", "volume_preserving")
_MAX_CELLS = 2**17


@dataclass(eq=False, repr=False)
class CPABMap(FieldMap):
    """Where a piecewise-affine field carries a point. It holds the velocities, ``(B, V, ndim)``."""

    _cells: tuple[int, ...]
    _border: str
    _backend: str

    @property
    def lipschitz(self) -> Tensor:
        """L, the largest spectral norm of the field's matrix on any simplex, of shape ``(B,)``.

        The map stretches or squeezes no distance by more than exp(L).
        """
        with no_autocast(self._layout.device):
            matrices = vectorised.matrices(self._cells, self._border, self._theta)
            return vectorised.spectral_norms(matrices).amax(1).to(self._layout.dtype)

    def velocity(self, points: Tensor) -> Tensor:
        """The field at points ``(N, ndim)`` or ``(B, N, ndim)``, of shape ``(B, N, ndim)``."""
        return self._at(points, self._velocity)

    def _velocity(self, points: Tensor) -> Tensor:
        _check_finite(points)
        return vectorised.velocity(self._cells, self._border, self._theta.to(points.dtype), points)

    def _move_with_logdet(self, points: Tensor) -> tuple[Tensor, Tensor]:
        _check_finite(points)
        _check_device(self._backend, points)
        velocities = self._theta.to(points.dtype)
        setting = Setting(self._cells, self._border, self._backend)
        if self.batch_size == 1:
            moved, logdet = integrate(velocities, points.flatten(0, 1)[None], setting)
            return moved.reshape(points.shape), logdet.reshape(points.shape[:2])
        moved, logdet = integrate(velocities, points.expand(self.batch_size, -1, -1), setting)
        return moved, logdet


def _check_finite(points: Tensor) -> None:
    if is_readable(points) and not (size := largest(points.detach().abs())) <= MAX_COORDINATE:
        raise ValueError(
            f"expected finite points, at most {MAX_COORDINATE:g} from the origin, got {size:g}; "
            "the domain is [-1, 1] on each axis"
        )


def _check_device(backend: str, theta: Tensor) -> None:
    if backend == "numba" and not theta.is_cpu:
        raise ValueError(
            f'backend="numba" needs theta on the CPU, got {theta.device}; use backend="auto"'
        )


class CPAB(Family):
    r"""Diffeomorphisms that follow a continuous piecewise-affine velocity field for unit time.

    .. math:: t(x) = \phi(1), \qquad \phi'(s) = v(\phi(s)), \qquad \phi(0) = x

    A 1-D cell is an interval, a 2-D cell is four triangles about its centre, and a 3-D cell is six
    Kuhn tetrahedra. The field is affine on each, and ``theta.view(B, V, ndim)[:, i]`` is its value
    at ``vertices[i]``. Negating theta inverts the map. Paths are integrated exactly, from wall to
    wall, and the transforms have ``velocity`` and ``lipschitz``. From Freifeld et al.,
    "Highly-Expressive Spaces of Well-Behaved Transformations: Keeping It Simple", ICCV 2015.

    Args:
        cells: The number of cells along x, y and z: the reverse of an image's shape.
        zero_boundary: Whether the border, and everything outside it, stays in place. If not, the
            field outside is v(clamp(x)).
        backend: ``"numba"`` is the compiled kernel, for the CPU. ``"torch"`` is plain PyTorch, for
            any device. ``"triton"`` is the fused kernel for CUDA. ``"auto"`` takes the first on the
            CPU, and on CUDA the last if it passes a check; see :doc:`/deployment`.
        sliding: Let the border's points slide along it, but not leave it. Its vertices are then
            free, whatever ``zero_boundary`` says, and their components across it are ignored.
        volume_preserving: Follow the nearest field to theta that has no divergence, so that the
            log-determinant is zero. Outside a sliding border that does not hold.

    Example:
        >>> family = CPAB(cells=(2,))
        >>> family.vertices
        tensor([[0.]])
        >>> t = family(torch.tensor([[1.0]]))  # v(x) = 1 − |x|
        >>> t(torch.tensor([[-0.5], [0.5], [1.0]])).flatten()
        tensor([0.2642, 0.8161, 1.0000])
    """

    if TYPE_CHECKING:

        def __call__(self, theta: Tensor) -> CPABMap: ...

    _like: Tensor

    def __init__(
        self,
        cells: Sequence[int] = (4, 4),
        zero_boundary: bool = True,
        *,
        backend: Literal["auto", "numba", "torch", "triton"] = "auto",
        sliding: bool = False,
        volume_preserving: bool = False,
    ) -> None:
        cells = check_sizes("cells", cells, None, least=1)
        if math.prod(size + 2 for size in cells) > _MAX_CELLS:
            raise ValueError(
                f"expected at most {_MAX_CELLS} cells, counting a layer outside, got {cells}; "
                "use a coarser mesh"
            )
        switches = zero_boundary, sliding, volume_preserving
        for name, value in zip(_SWITCHES, switches, strict=True):
            if value not in (True, False):
                raise TypeError(f"expected {name} as True or False, got {value!r}")
        if backend not in _BACKENDS:
            raise ValueError(f"expected a backend among {list(_BACKENDS)}, got {backend!r}")
        self._border = "sliding" if sliding else "fixed" if zero_boundary else "free"
        mesh = build_mesh(cells, self._border)
        if not len(mesh.vertices):
            raise ValueError(
                f"cells={cells} has every vertex on the fixed border; "
                "use 2 or more cells on each axis, or zero_boundary=False"
            )
        super().__init__(len(cells), mesh.vertices.size)
        self.cells, self.zero_boundary, self.backend = cells, zero_boundary, backend
        self.sliding, self.volume_preserving = sliding, volume_preserving
        if volume_preserving and not incompressible_basis(cells, self._border).size:
            raise ValueError(
                f"no field on cells={cells} with a {self._border} border preserves volume; "
                "in 2-D use 3 or more cells on each axis, and otherwise zero_boundary=False"
            )
        # The mesh stays in float64, so that .float().double() loses nothing. This buffer
        # only follows the module's dtype and device.
        self.register_buffer("_like", torch.zeros(()), persistent=False)

    @property
    def vertices(self) -> Tensor:
        """The free vertices, ``(V, ndim)``, with corners before centres and x varying fastest."""
        return constant(self._like, _vertices, self.cells, self._border).clone()

    def theta_from(self, field: Tensor, *, mode: Literal["linear", "cubic"] = "linear") -> Tensor:
        """The theta that follows velocities on a grid, such as a convolutional network's output.

        Args:
            field: ``(B, ndim, *shape)``, of any shape, with the channels in the order (x, y, z) and
                in the units of [-1, 1]. Its corners lie on those of the domain.
            mode: How it is read at the vertices. A fixed border stays fixed whatever it holds.

        Example:
            >>> family = CPAB(cells=(80, 80))
            >>> family(family.theta_from(torch.zeros(8, 2, 32, 32)))
            CPABMap(batch_size=8, ndim=2)
        """
        check_floating("field", field)
        ndim = self.ndim
        if field.ndim != ndim + 2 or field.shape[1] != ndim or 0 in field.shape[2:]:
            raise ValueError(
                f"expected a field of shape (B, {ndim}, ...) on {ndim} axes, "
                f"got {tuple(field.shape)}; its channels are the velocity's components"
            )
        if mode not in ("linear", "cubic"):
            raise ValueError(f'expected mode="linear" or "cubic", got {mode!r}')
        wide = field.to(working_dtype(field.dtype))
        vertices = constant(wide, _vertices, self.cells, self._border)
        vertices = vertices.expand(field.shape[0], *[1] * (ndim - 1), -1, -1)
        with no_autocast(field.device):
            velocities = sample(wide, vertices, mode, "border")
        return velocities.flatten(2).mT.flatten(1).to(result_dtype(field))

    @uncompiled
    def prior(self, length_scale: float, scale: float) -> FieldPrior:
        r"""A Gaussian over theta that favours smooth fields, to sample from or as a penalty.

        Each component of the velocity is a Gaussian process with the covariance

        .. math:: \mathrm{scale}^2 \exp\left(-\|x - x'\|^2 / (2\,\mathrm{length\_scale}^2)\right)

        This is the squared-exponential prior of Freifeld et al., on the vertices' velocities where
        they put it on the cells' matrices, so it means the same on every mesh. With a fixed
        boundary it is conditioned on zeros there, and rescaled; with a sliding one, the component
        across it is. Each vertex also has independent noise of ``scale / 100``. Draws on a fine
        mesh need no large matrix. The first ``log_prob`` factorises one of V×V, so keep the prior.

        Args:
            length_scale: The distance over which velocities agree; the domain is 2 wide.
            scale: The standard deviation of a component at the centre of the domain.

        Returns:
            A ``MultivariateNormal`` in the family's dtype and on its device, whose ``sample`` and
            ``rsample`` take a ``generator``.

        Example:
            >>> prior = CPAB(cells=(4, 4)).prior(length_scale=0.5, scale=0.1)
            >>> theta = prior.sample((8,), generator=torch.Generator().manual_seed(0))
            >>> theta.shape, prior.log_prob(theta).shape
            (torch.Size([8, 50]), torch.Size([8]))
        """
        like = self._like.to(working_dtype(self._like.dtype))
        vertices = torch.from_numpy(_vertices(self.cells, self._border))
        return FieldPrior(vertices, self._border, length_scale, scale, like)

    def extra_repr(self) -> str:
        chosen = "".join(f", {name}=True" for name in _SWITCHES[1:] if getattr(self, name))
        border = f"zero_boundary={self.zero_boundary}"
        return f"cells={self.cells}, {border}, backend={self.backend!r}{chosen}"

    def _build(self, theta: Tensor, dtype: torch.dtype) -> CPABMap:
        _check_device(self.backend, theta)
        if self.volume_preserving:
            basis = constant(theta, incompressible_basis, self.cells, self._border)
            with no_autocast(theta.device):
                theta = theta @ basis @ basis.T
        elif self.sliding:
            theta = theta * constant(theta, tangential, self.cells, self._border)
        velocities = theta.unflatten(1, (self.num_params // self.ndim, self.ndim))
        return CPABMap(velocities, self.ndim, dtype, self.cells, self._border, self.backend)


def _vertices(cells: tuple[int, ...], border: str) -> np.ndarray:
    return build_mesh(cells, border).vertices
