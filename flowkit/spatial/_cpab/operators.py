"""The integrators as PyTorch operators, for autograd, the compilers and ``torch.func``.

Everything here takes velocities ``(B, V, ndim)`` and points ``(B, N, ndim)``, and no row affects
another. The operators are ``flowkit::cpab_flow`` and ``flowkit::cpab_pull_back``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowkit.spatial._checks import is_recorded, largest, no_autocast, uncompiled, under_torch_func
from flowkit.spatial._cpab import threads, vectorised  # noqa: F401  (threads notes the process)
from flowkit.spatial._cpab.choice import resolved
from flowkit.spatial._cpab.limits import MAX_COORDINATE
from flowkit.spatial._cpab.mesh import build_mesh

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]


class Setting(NamedTuple):
    """The mesh, and the backend: "auto", "numba", "triton" or "torch"."""

    cells: tuple[int, ...]
    border: str
    backend: str


def integrate(velocities: Tensor, points: Tensor, setting: Setting) -> Tensors:
    """Where the points are after unit time, and log|det J|."""
    if is_recorded(points) or is_recorded(velocities):
        return torch.ops.flowkit.cpab_flow(velocities, points, *setting)
    if not under_torch_func() and resolved(setting.backend, points) == "torch":
        return _guarded(partial(_plain, setting), velocities, points)
    needs_grad = torch.is_grad_enabled() and (velocities.requires_grad or points.requires_grad)
    return _Rows.apply(_Step(setting, kept={} if needs_grad else None), velocities, points)


def _plain(setting: Setting, velocities: Tensor, points: Tensor) -> Tensors:
    return vectorised.integrate(setting.cells, setting.border, velocities, points)


def _guarded(function: Function, velocities: Tensor, points: Tensor, *grads: Tensor) -> Tensors:
    """Give NaN for the rows and points that are not finite, and keep them from ``function``."""
    own = points.detach()[:1] if points.stride(0) == 0 else points.detach()
    if points.is_cpu and largest(own.abs()) <= MAX_COORDINATE and velocities.isfinite().all():
        return function(velocities, points, *grads)
    good_rows = velocities.isfinite().flatten(1).all(1)[:, None, None]
    good = (points.abs() <= MAX_COORDINATE).all(2, keepdim=True) & good_rows
    first, second = function(velocities.where(good_rows, 0), points.where(good, 0), *grads)
    factor = torch.ones_like(points[..., :1]).where(good, math.nan)
    if grads:
        return first * factor.prod(1, keepdim=True), second * factor
    return first * factor, second * factor[..., 0]


def _run(setting: Setting, *tensors: Tensor, kept: dict | None = None) -> Tensors:
    """The flow, or with the gradients in its results as two more tensors, its pull-back."""
    backward, (cells, border, _) = len(tensors) == 4, setting
    backend = resolved(setting.backend, tensors[1])
    if backend == "triton":
        from flowkit.spatial._cpab import fused

        return (fused.pull_back if backward else fused.flow)(cells, border, *tensors)
    if backend == "numba" and not _numba_is_off():
        from flowkit.spatial._cpab import compiled

        function = compiled.pull_back if backward else compiled.flow
        return _guarded(partial(function, build_mesh(cells, border), kept=kept), *tensors)
    plain = partial(_plain, setting)
    with no_autocast(tensors[0].device):
        results = _guarded(partial(_pull_back, plain, 2) if backward else plain, *tensors)
    return tuple(x.contiguous() for x in results)


def _numba_is_off() -> bool:
    """The kernel's vectors exist only in compiled code."""
    import numba

    return bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]


def _pull_back(function: Function, inputs: int, *tensors: Tensor) -> Tensors:
    """The gradients in the first tensors, which are a function's inputs, given those after."""
    return torch.func.vjp(function, *tensors[:inputs])[1](tensors[inputs:])


@dataclass
class _Step:
    """The flow or one of its derivatives. A backend has kernels for it and its first pull-back."""

    setting: Setting
    pulled: tuple[int, ...] = ()
    """For each time that it has been pulled back, the number of inputs that it had."""
    kept: dict | None = None
    """The tapes. They go with the backward pass, which a graph can outlive, as in a log."""

    def run(self, *tensors: Tensor) -> Tensors:
        if len(self.pulled) < 2:
            kept, self.kept = self.kept, None if self.pulled else self.kept
            return _run(self.setting, *tensors, kept=kept)
        function = partial(_guarded, partial(_plain, self.setting))
        for inputs in self.pulled:
            function = partial(_pull_back, function, inputs)
        with no_autocast(tensors[0].device):
            return tuple(x.clone() for x in function(*tensors))

    def pulled_back(self, inputs: int) -> "_Step":
        kept, self.kept = self.kept, None
        return _Step(self.setting, (*self.pulled, inputs), kept)


class _Rows(torch.autograd.Function):
    """Runs a step on plain tensors. Each derivative is another step, and ``vmap`` adds rows."""

    @staticmethod
    def forward(step: _Step, *tensors: Tensor) -> Tensors:
        return step.run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensors) -> None:
        ctx.step, *tensors = inputs
        ctx.shapes = [x.shape for x in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        inputs = ctx.saved_tensors
        return None, *_Rows.apply(ctx.step.pulled_back(len(inputs)), *inputs, *grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensors:
        # A pull-back is linear in the gradients that it takes, and its transpose pushes forward.
        inputs = ctx.saved_tensors
        zeros = [inputs[0].new_zeros(shape) for shape in ctx.shapes]
        step = replace(ctx.step, kept=None).pulled_back(len(inputs))
        step = step.pulled_back(len(inputs) + len(zeros))
        return _Rows.apply(step, *inputs, *zeros, *tangents)[len(inputs) :]

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], step: _Step, *tensors: Tensor) -> tuple:
        return _folded(partial(_Rows.apply, replace(step, kept=None)), info, axes[1:], tensors)


def _folded(function: Function, info: Any, axes: Sequence[int | None], tensors: Tensors) -> tuple:
    """Map a function by making the mapped axis part of the rows."""
    stacks = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=False)
    ]
    results = function(*(x.flatten(0, 1) for x in stacks))
    return tuple(x.unflatten(0, stacks[0].shape[:2]) for x in results), (0,) * len(results)


def _define(name: str, inputs: str, shapes: Function) -> None:
    """``torch.library.custom_op`` would spend seconds of the first call on imports."""
    name = f"flowkit::{name}"
    schema = f"({inputs}, int[] cells, str border, str backend) -> (Tensor, Tensor)"
    # A CUDA graph can hold neither a loop that waits nor the first upload of a table.
    torch.library.define(name, schema, tags=[torch.Tag.cudagraph_unsafe])
    operator = getattr(torch.ops.flowkit, name.removeprefix("flowkit::"))

    def run(*arguments: Any) -> Tensors:
        *tensors, cells, border, backend = arguments
        return _run(Setting(tuple(cells), border, backend), *tensors)

    def vmap(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple:
        return _folded(lambda *x: operator(*x, *arguments[-3:]), info, axes, arguments[:-3])

    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, shapes)
    torch.library.register_vmap(name, vmap)


def _remember(ctx: Any, inputs: tuple, output: Tensors) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.setting = inputs[2:]


def _backward(ctx: Any, *grads: Tensor) -> tuple:
    cells, border, backend = ctx.setting
    if is_recorded(grads[0]):
        pull_back = torch.ops.flowkit.cpab_pull_back
        return *pull_back(*ctx.saved_tensors, *grads, *ctx.setting), None, None, None
    step = _Step(Setting(tuple(cells), border, backend), (2,))
    return *_Rows.apply(step, *ctx.saved_tensors, *grads), None, None, None


_define(
    "cpab_flow",
    "Tensor velocities, Tensor points",
    lambda _, points, *rest: (points.new_empty(points.shape), points.new_empty(points.shape[:2])),
)
_define(
    "cpab_pull_back",
    "Tensor velocities, Tensor points, Tensor grad_moved, Tensor grad_logdet",
    lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:2]),
)
torch.library.register_autograd("flowkit::cpab_flow", _backward, setup_context=_remember)
