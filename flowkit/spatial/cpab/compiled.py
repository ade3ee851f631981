"""Runs the kernel on tensors, a block of points at a time, and joins it to autograd."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numba
import numpy as np
import torch
from torch import Tensor

from flowkit.spatial._checks import largest, no_autocast, uncompiled
from flowkit.spatial.cpab import kernel, vectorised
from flowkit.spatial.cpab.limits import KERNEL_STEPS, SLACK, too_strong
from flowkit.spatial.cpab.mesh import Mesh
from flowkit.spatial.cpab.threads import parallel_map

# Blocks do not depend on the number of threads, so neither does the order of any sum.
BLOCKS, LEAST_BLOCK, MOST_BLOCK = 8, 2**12, 2**15
# The most pieces kept for one backward pass: 200 MB. Blocks past their share are traced again.
KEPT_PIECES = 2**22
# In half cells for each unit of time. Faster fields would overflow the kernel's series.
MAX_SPEED = 1e12


class Tape(NamedTuple):
    """The pieces of the paths from ``start`` to ``stop``, counted through all the rows."""

    start: int
    stop: int
    pieces: np.ndarray


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class _Room(threading.local):
    """The kernel's working memory, of which each thread gets its own."""

    def __init__(self, simplices: int) -> None:
        self.fields, self.stamps = np.empty(simplices, kernel.FIELD), np.full(simplices, -1, "i8")
        self.paths = np.empty(kernel.WAVE, kernel.PATH)
        self.notes = np.empty(kernel.WAVE, kernel.NOTE)
        self.series = np.zeros(1, kernel.SERIES)
        self.tape = np.empty(KERNEL_STEPS + 1, kernel.PIECE)


class Paths:
    """The paths of points ``(1 or B, N, ndim)`` under velocities ``(B, V, ndim)``."""

    def __init__(self, mesh: Mesh, velocities: Tensor, points: Tensor) -> None:
        batch, vertices, ndim = velocities.shape
        self.mesh, self.points, self.slack = mesh, _array(points), SLACK[points.dtype]
        self.velocities = np.zeros((batch, vertices + 1, 4))
        self.velocities[:, :-1, :ndim] = _array(velocities)
        self.shape = (batch, points.shape[1], ndim)
        self.constants = (0,) * ndim, (0,) * kernel.TERMS[self.points.dtype]
        total = batch * points.shape[1]
        self.blocks = range(0, total, min(max(-(-total // BLOCKS), LEAST_BLOCK), MOST_BLOCK))
        self.room = _Room(len(mesh.neighbours))

    def forward(self, kept: dict[int, list[Tape]] | None) -> tuple[Tensor, Tensor]:
        """The ends and log-determinants. The tapes of the blocks that fit go into ``kept``."""
        moved, logdet = self._empty_results()

        def run(block: int) -> None:
            allowance, tapes = 0 if kept is None else KEPT_PIECES // len(self.blocks), []
            for start, stop, pieces in self._trace(block, moved, logdet):
                allowance -= len(pieces)
                if allowance >= 0:
                    # NumPy copies bytes far faster than records.
                    tapes.append(Tape(start, stop, pieces.view("u1").copy().view(kernel.PIECE)))
            if kept is not None and allowance >= 0:
                kept[block] = tapes

        parallel_map(run, self.blocks)
        return torch.from_numpy(moved), torch.from_numpy(logdet)

    def backward(
        self, kept: dict[int, list[Tape]], grad_moved: Tensor, grad_logdet: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients in the velocities, and in the points of every row."""
        _, count, ndim = self.shape
        by_moved, by_logdet = _array(grad_moved).reshape(-1, ndim), _array(grad_logdet).reshape(-1)
        by_points, scratch = np.empty_like(by_moved), self._empty_results()

        def run(block: int) -> tuple[int, np.ndarray]:
            first_row, last_row = block // count, (block + self.blocks.step - 1) // count
            total, room = np.zeros(self.velocities[first_row : last_row + 1].shape), self.room
            for start, stop, pieces in kept.get(block) or self._trace(block, *scratch):
                kernel.backpropagate(
                    self.mesh,
                    self.velocities,
                    pieces,
                    start,
                    count,
                    self.slack,
                    room.fields,
                    room.stamps,
                    room.notes,
                    room.series,
                    np.empty((stop - start, 4)),
                    by_moved[start:stop],
                    by_logdet[start:stop],
                    by_points[start:stop],
                    total[start // count - first_row :],
                    *self.constants,
                )
            return first_row, total

        by_velocities = np.zeros_like(self.velocities)
        for row, total in parallel_map(run, self.blocks):
            by_velocities[row : row + len(total)] += total
        return (
            torch.from_numpy(by_velocities[:, :-1, :ndim]).to(grad_moved.dtype),
            torch.from_numpy(by_points).view(self.shape),
        )

    def _trace(self, start: int, moved: np.ndarray, logdet: np.ndarray) -> Iterator[Tape]:
        """Trace one block. Each tape is overwritten by the next."""
        stop = min(start + self.blocks.step, self.blocks.stop)
        room, wave = self.room, self.room.paths
        arguments = (self.mesh, self.velocities, self.points, moved, logdet)
        while start < stop:
            memory = room.fields, room.stamps, wave, room.series, room.tape
            end, length = kernel.trace(
                *arguments, start, stop, self.slack, *memory, *self.constants
            )
            if length == kernel.TOO_STRONG:
                raise too_strong(KERNEL_STEPS)
            if end == start:  # The paths are so long that one wave overflows the tape.
                wave = wave[: len(wave) // 2]
                continue
            yield Tape(start, end, room.tape[:length])
            start = end

    def _empty_results(self) -> tuple[np.ndarray, np.ndarray]:
        return np.empty(self.shape, self.points.dtype), np.empty(self.shape[:2], self.points.dtype)


class _Integrate(torch.autograd.Function):
    @staticmethod
    def forward(
        mesh: Mesh, velocities: Tensor, points: Tensor, kept: dict[int, list[Tape]] | None
    ) -> tuple[Tensor, Tensor]:
        return Paths(mesh, velocities, points).forward(kept)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.mesh, velocities, points, ctx.kept = inputs
        ctx.save_for_backward(velocities, points)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, Tensor, None]:
        velocities, points = ctx.saved_tensors
        # A graph can outlive its backward pass, as the loss in a log does; the tapes must not.
        kept, ctx.kept = ctx.kept or {}, None
        if torch.is_grad_enabled():  # A second derivative may follow, which needs autograd's graph.
            with no_autocast(points.device):
                integrate = partial(vectorised.integrate, ctx.mesh)
                by_velocities, by_points = torch.func.vjp(integrate, velocities, points)[1](grads)
        else:
            by_velocities, by_points = Paths(ctx.mesh, velocities, points).backward(kept, *grads)
        return None, by_velocities, by_points, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError('the kernel has no forward mode; use CPAB(..., backend="torch")')

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> NoReturn:
        raise NotImplementedError("the kernel has no vmap; give theta a row for each transform")


def integrate(mesh: Mesh, velocities: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Where the points are after unit time, and log|det J|."""
    # The kernel's vectors exist only in compiled code.
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return vectorised.integrate(mesh, velocities, points)
    if largest(velocities.detach().abs()) * int(mesh.cells.max()) > MAX_SPEED:
        raise too_strong(KERNEL_STEPS)
    needs_grad = torch.is_grad_enabled() and (velocities.requires_grad or points.requires_grad)
    return _Integrate.apply(mesh, velocities, points, {} if needs_grad else None)
