"""Errors that say what was expected, what came and what to do."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def is_exporting() -> bool:
    # Under torch.compile, PyTorch 2.11 takes the function for true, and only its flag is right.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def check_sizes(minimum: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < minimum:
            raise ValueError(f"expected {name} to be an integer of {minimum} or more, got {size!r}")


def check_sequences(x: Tensor, features: int | None) -> None:
    # Sizes are compared one by one: torch.compile misjudges `in` for those that are dynamic.
    if x.ndim != 3 or (features is not None and x.shape[2] != features):
        raise ValueError(
            f"expected sequences of shape (B, T, {features or 'D'}), got {tuple(x.shape)}; "
            "the batch comes first, then time, then the features"
        )


def check_dtype(x: Tensor, module: nn.Module) -> None:
    weight = next(module.parameters(), x)
    if x.dtype != weight.dtype:
        raise ValueError(
            f"expected inputs of the weights' dtype, {weight.dtype}, got {x.dtype}; "
            "convert the inputs or the module with .to(dtype)"
        )


def check_context(context: Tensor | None, x: Tensor, features: int | None) -> None:
    batch, frames = x.shape[:2]
    if (
        context is None
        or context.ndim not in (2, 3)
        or context.shape[0] != batch
        or (context.ndim == 3 and context.shape[1] != frames)
        or (features is not None and context.shape[-1] != features)
    ):
        width = features or "C"
        got = "None" if context is None else f"{tuple(context.shape)}; the batch comes first"
        raise ValueError(
            f"expected context of shape ({batch}, {width}) or ({batch}, {frames}, {width}), "
            f"got {got}"
        )


def check_context_is_used(context: Tensor | None, features: int | None) -> None:
    if context is not None and context.shape[-1:] != (0,) and features == 0:
        raise ValueError(
            f"expected no context, got one of shape {tuple(context.shape)}; "
            "build the flow with context_features to use it"
        )


def check_observed(observed: Tensor, x: Tensor) -> None:
    if observed.dtype != torch.bool or observed.shape != x.shape:
        raise ValueError(
            f"expected observed to be booleans of shape {tuple(x.shape)}, got {observed.dtype} of "
            f"shape {tuple(observed.shape)}; x.isfinite() is one such"
        )


def check_temperature(temperature: float | Tensor, shape: tuple[int, ...]) -> None:
    if isinstance(temperature, Tensor):
        pairs = zip(temperature.shape[::-1], shape[::-1], strict=False)
        if temperature.ndim > len(shape) or any(got not in (1, size) for got, size in pairs):
            raise ValueError(
                f"expected a temperature that broadcasts to {shape}, "
                f"got {tuple(temperature.shape)}; one for each frame is (frames, 1)"
            )
    elif not 0 <= temperature < math.inf:
        raise ValueError(f"expected a finite temperature of 0 or more, got {temperature}")


def check_state(state: Any, batch: int) -> None:
    for tensor in state_tensors(state):
        if tensor.shape[0] != batch:
            raise ValueError(
                f"expected a state of {batch} rows, got {len(tensor)}; "
                "select the same rows from every tensor of the state"
            )


def check_state_shapes(state: Any, *shapes: tuple[int, ...]) -> None:
    got = [tuple(tensor.shape) for tensor in state_tensors(state)]
    if got != list(shapes):
        raise ValueError(
            f"expected a state of shapes {list(shapes)}, got {got}; "
            "pass the state that this same transform returned"
        )


def state_tensors(state: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
