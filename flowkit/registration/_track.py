"""Following a reference picture through many frames.

Frames of one scene differ little, so Gauss-Newton steps on a lattice of displacements find them
with no autograd. Each frame's displacements then become an affine map and one CPAB map.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from flowkit.spatial import CPAB, AffineMatrix, Diffeomorphism
from flowkit.spatial._checks import check_floating, no_autocast, working_dtype
from flowkit.spatial._pixels import check_transform, grid
from flowkit.spatial._sampling import resized, sample

# The coarsest level's longer side, the pixels that are refined at once, and the finest mesh.
_TOP, _TOGETHER, _MOST_CELLS = 16, 2**19, 2**14
_FIRST_STEPS, _STEPS, _SOLVER_STEPS, _FITTING_STEPS = 2, 2, 8, 2
# Variances in a level's pixels²: of the blur against noise, and of what is put down to lighting.
_BLUR, _LIGHTING = 0.3, 6.0
# A difference, in the reference's standard deviations, above which a pixel soon stops counting.
# Otherwise an arm that has gone would drag the body after it.
_OUTLIER = 0.25
# The weight of the penalty on strain, the strain above which it grows only in proportion, and how
# much stiffer each coarser level is.
_STRAIN, _KNEE, _COARSER = 0.003, 0.3, 5.5
_STILLNESS = 1e-4


def track(
    frames: Tensor,
    reference: int | Tensor = 0,
    *,
    mask: Tensor | None = None,
    smoothness: float = 1.0,
    cell_size: float = 4.0,
    stillness: float = 0.0,
    initial: Diffeomorphism | None = None,
) -> Diffeomorphism:
    """One transform for each frame, such that ``warp(reference, t[i])`` matches frame i.

    Each frame is begun from its neighbour on the reference's side, so a subject may go far if it
    goes gradually. All are compared with the reference itself, so errors do not add up. What no
    warp can show, such as a hand that appears, is left out. The frames must show one scene in like
    intensities; for any other pair use :func:`register`. No gradient reaches them.

    Args:
        frames: ``(T, C, L)``, ``(T, C, H, W)`` or ``(T, C, D, H, W)``, in any units.
        reference: The index of a frame, or a picture of a frame's shape, which comes before them.
        mask: ``(1, ...)``, true at the reference's pixels to follow, or weights from 0 to 1.
        smoothness: Multiplies the penalty on strain. At 100 the maps are nearly affine.
        cell_size: The side of a CPAB cell in pixels.
        stillness: The weight of a penalty on moving at all. With 1, a blank background stays in
            place, as before a fixed camera. With 0 it follows what is next to it.
        initial: The transforms of the frames before these, of which the last is begun from. With
            the reference as a picture, it lets a long video be tracked in parts.

    Example:
        >>> x = torch.linspace(-1, 1, 64)
        >>> frames = (-30 * (x - torch.linspace(0, 0.4, 9).view(9, 1, 1)) ** 2).exp()
        >>> t = track(frames)
        >>> t.batch_size, round(t[-1](torch.zeros(1, 1)).item(), 2)
        (9, 0.4)
    """
    picture = _checked_reference(frames, reference)
    _check_options(smoothness, cell_size, stillness)
    mask = _checked_mask(mask, picture)
    with torch.no_grad(), no_autocast(frames.device):
        frames = frames.to(working_dtype(frames.dtype))
        picture, shape = picture[None].to(frames), frames.shape[2:]
        cell_size = max(cell_size, (shape.numel() / _MOST_CELLS) ** (1 / len(shape)))
        # At the coarsest level a small subject must still have pixels of its own.
        extent = max(shape) * min(1.6 * float(mask.double().mean()) ** (1 / len(shape)), 1)
        halvings = range(int(math.log2(max(extent / _TOP, 2))), -1, -1)
        top, *finer = (_Level(picture, mask, n, cell_size, smoothness, stillness) for n in halvings)
        start = top.points
        if initial is not None:
            check_transform(initial)
            start = initial[-1].inv(start).to(frames)
        first = 0 if isinstance(reference, Tensor) else reference % len(frames)
        rough, small = {}, top.prepared(frames)
        for order in range(first, len(frames)), range(first - 1, -1, -1):
            shifts = (start - top.points).mT.unflatten(2, top.lattice)
            for i in order:
                rough[i] = shifts = top.refined(small[i : i + 1], shifts, _FIRST_STEPS)
        found = []
        for part in torch.arange(len(frames)).split(max(_TOGETHER // shape.numel(), 1)):
            shifts = torch.cat([rough[i] for i in part.tolist()])
            for level in finer:
                shifts = level.refined(level.prepared(frames[part]), shifts, _STEPS)
            found.append(shifts)
        return _diffeomorphism(torch.cat(found)).inv


def _checked_reference(frames: Tensor, reference: int | Tensor) -> Tensor:
    check_floating("frames", frames)
    if not 3 <= frames.ndim <= 5 or 0 in frames.shape or min(frames.shape[2:]) < 2:
        raise ValueError(
            "expected frames of shape (T, C, L), (T, C, H, W) or (T, C, D, H, W), with 2 or more "
            f"pixels on each axis, got {tuple(frames.shape)}"
        )
    if not isinstance(reference, Tensor):
        if not -len(frames) <= reference < len(frames):
            raise ValueError(f"expected a reference among {len(frames)} frames, got {reference}")
        reference = frames[reference]
    if reference.shape != frames.shape[1:]:
        raise ValueError(
            f"expected a reference of shape {tuple(frames.shape[1:])}, like one frame, got "
            f"{tuple(reference.shape)}; or give a frame's index as an int"
        )
    if not (frames.isfinite().all() and reference.isfinite().all()):
        raise ValueError("expected finite frames, got NaN or infinity; register takes holes")
    return reference


def _checked_mask(mask: Tensor | None, picture: Tensor) -> Tensor:
    whole = torch.ones_like(picture[:1])
    if mask is not None and (mask.shape != whole.shape or not 0 <= mask.min() <= mask.max() <= 1):
        raise ValueError(
            f"expected a mask of shape {tuple(whole.shape)}, from 0 to 1, got {tuple(mask.shape)} "
            f"from {mask.min():g} to {mask.max():g}"
        )
    return whole if mask is None else mask


def _check_options(smoothness: float, cell_size: float, stillness: float) -> None:
    if not (0 < smoothness < math.inf and 1 <= cell_size < math.inf and 0 <= stillness < math.inf):
        raise ValueError(
            "expected a smoothness above 0, a cell_size of at least 1 and a stillness of at least "
            f"0, all finite, got {smoothness}, {cell_size} and {stillness}"
        )


class _Level:
    """The reference at one size, and a lattice over it. Shifts are ``(B, ndim, *lattice)``."""

    def __init__(
        self,
        picture: Tensor,
        mask: Tensor,
        halvings: int,
        cell_size: float,
        smoothness: float,
        stillness: float,
    ) -> None:
        full, like = picture.shape[2:], (picture.dtype, picture.device)
        self.shape = tuple(max(round(n / 2**halvings), min(n, 4)) for n in full)
        self.lattice = tuple(max(round(n / cell_size), 1) + 1 for n in self.shape)
        self.points = grid(self.lattice, *like).view(1, -1, len(full))
        self.grid = grid(self.shape, *like).view(1, *self.shape, -1)
        halves = picture.new_tensor([(n - 1) / 2 for n in self.shape[::-1]])
        self.pixels = halves.view(-1, *[1] * len(full))
        self.spread = [tents.to(picture) for tents in map(_tents, self.lattice, self.shape)]
        self.pool = [(tents / tents.sum(1, keepdim=True)).T for tents in self.spread]
        self.sharp = [_gaussians(*n, _BLUR).to(picture) for n in zip(full, self.shape, strict=True)]
        self.lighting = [_gaussians(n, n, _LIGHTING).to(picture) for n in self.shape]
        self.zero = picture.mean(tuple(range(2, picture.ndim)), keepdim=True)
        unit = picture.flatten(2).var(2).sum().sqrt()
        self.unit = unit.where(unit > 1e-6 * self.zero.abs().max(), math.inf)  # A blank stays put.
        self.cell_size, self.stillness = cell_size, stillness * _STILLNESS * 4**halvings
        self.weight = smoothness * _STRAIN * _COARSER**halvings / cell_size**2
        mask = _along(mask[None].to(picture), self.sharp)
        self.picture = torch.cat([mask, self.prepared(picture)], 1)

    def prepared(self, frames: Tensor) -> Tensor:
        frames = (frames - self.zero) / self.unit
        return (sharp := _along(frames, self.sharp)) - 0.8 * _along(sharp, self.lighting)

    def refined(self, frames: Tensor, shifts: Tensor, steps: int) -> Tensor:
        """Better shifts from each frame's lattice to the reference."""
        axes = tuple(range(frames.ndim - 1, 1, -1))
        shifts = resized(shifts, self.lattice)
        for _ in range(steps):
            sources = self.grid + _along(shifts, self.spread).movedim(1, -1)
            pictures = self.picture.expand(len(frames), *self.picture.shape[1:])
            mask, moved = sample(pictures, sources, "linear", "border").tensor_split([1], 1)
            errors, slopes = frames - moved, torch.gradient((moved + frames) / 2, dim=axes)
            weights = (1 + _inner(errors, errors) / _OUTLIER**2) ** -2
            weights *= mask[:, 0] * (sources.abs().amax(-1) <= 1.001)
            sums = [_inner(a, b) * weights for a in slopes for b in (errors, *slopes)]
            sums = _along(torch.stack(sums, 1), self.pool).unflatten(1, (len(axes), -1))
            held = self.stillness * _along(mask, self.pool)
            step = self._step(sums[:, :, 1:], sums[:, :, 0], held, shifts * self.pixels)
            shifts = shifts + step.clamp(-2, 2) / self.pixels
        return shifts

    def _step(self, stiffness: Tensor, force: Tensor, held: Tensor, shifts: Tensor) -> Tensor:
        """Solve the linearised problem by conjugate gradients, each frame apart from the others."""
        axes, rest = range(2, shifts.ndim), tuple(range(1, shifts.ndim))
        anchors = held * (1 + _inner(shifts, shifts)).rsqrt()[:, None] + 1e-7
        force = force - anchors * shifts
        springs, held = [], anchors
        shifts = shifts - _affine_part(shifts)[1]  # A turn or a zoom of the whole is no strain.
        for axis in axes:
            strain = shifts.diff(dim=axis) / (self.cell_size * _KNEE)
            springs.append(self.weight * (1 + _inner(strain, strain)).rsqrt()[:, None])
            held = held + _ends(springs[-1], axis)
        diagonal, columns = stiffness.diagonal(0, 1, 2).movedim(-1, 1) + held, stiffness.unbind(2)

        def pulled(x: Tensor, own: Tensor) -> Tensor:
            total = own * x
            for k, axis in zip(springs, axes, strict=True):
                for here, there in (0, 1), (1, 0):
                    others = x.narrow(axis, there, k.shape[axis])
                    total.narrow(axis, here, k.shape[axis]).addcmul_(k, others, value=-1)
            return total

        step, residual = torch.zeros_like(force), force - pulled(shifts, held - anchors)
        direction, last = step, step.new_ones(())
        for _ in range(_SOLVER_STEPS):
            scaled = residual / diagonal
            size = (residual * scaled).sum(rest, keepdim=True)
            direction, last = scaled.addcmul_(size / last, direction), size + 1e-30
            response = pulled(direction, held)
            for column, part in zip(columns, direction.split(1, 1), strict=True):
                response.addcmul_(column, part)
            length = size / (direction * response).sum(rest, keepdim=True).clamp_(min=1e-30)
            step.addcmul_(length, direction)
            residual.addcmul_(length, response, value=-1)
        return step


def _diffeomorphism(shifts: Tensor) -> Diffeomorphism:
    """The affine map after a CPAB map that moves a lattice most nearly by these shifts."""
    lattice, ndim = shifts.shape[2:], shifts.ndim - 2
    affine = AffineMatrix(ndim)(_affine_part(shifts)[0].flatten(1))
    family = CPAB([n - 1 for n in lattice[::-1]], zero_boundary=False).to(shifts)
    points = grid(tuple(lattice), shifts.dtype, shifts.device).view(1, -1, ndim)
    targets = affine.inv(points + shifts.flatten(2).mT)
    vertices = family.vertices.expand(len(shifts), -1, -1)
    theta = torch.zeros_like(vertices)
    for _ in range(_FITTING_STEPS):
        t = family(theta.flatten(1))
        missing = (targets - t(points)).mT.unflatten(2, lattice)
        # A velocity acts most on the paths that are half-way there when they pass it.
        starts = (t**-0.5)(vertices).view(len(shifts), -1, *[1] * (ndim - 1), ndim)
        theta = theta + sample(missing, starts, "linear", "border").flatten(2).mT
    return affine @ family(theta.flatten(1))


def _affine_part(shifts: Tensor) -> tuple[Tensor, Tensor]:
    """The least-squares affine field, as rows ``(B, ndim, ndim + 1)`` and as shifts."""
    points = grid(tuple(shifts.shape[2:]), shifts.dtype, shifts.device).view(-1, shifts.ndim - 2)
    basis = pad(points, (0, 1), value=1.0)  # On a lattice its columns are orthogonal.
    rows = shifts.flatten(2) @ basis / basis.square().sum(0)
    return rows, (rows @ basis.T).view_as(shifts)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)


def _ends(edges: Tensor, axis: int) -> Tensor:
    """At each vertex, the sum of the values on the edges before and after it."""
    padded = pad(edges, (0, 0) * (edges.ndim - 1 - axis) + (1, 1))
    count = edges.shape[axis] + 1
    return padded.narrow(axis, 0, count) + padded.narrow(axis, 1, count)


def _along(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    for matrix in matrices:
        values = values.movedim(2, -1) @ matrix
    return values


def _offsets(count: int, to_count: int) -> Tensor:
    return torch.linspace(0, 1, count)[:, None] - torch.linspace(0, 1, to_count)


@functools.lru_cache(64)
def _tents(count: int, to_count: int) -> Tensor:
    return (1 - _offsets(count, to_count).abs() * (count - 1)).clamp(min=0)


@functools.lru_cache(64)
def _gaussians(count: int, to_count: int, variance: float) -> Tensor:
    weights = (-((_offsets(count, to_count) * (to_count - 1)) ** 2) / (2 * variance)).softmax(0)
    return weights.where(weights > 1e-6, 0)  # Subnormal numbers would slow the products.
