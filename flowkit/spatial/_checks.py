"""What every transform shares: checks of arguments, and rules for autocast and torch.compile."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """``torch.compiler.disable``, without the seconds that it spends on importing the compiler."""
    disabled: list[Callable[P, T]] = []

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return wrapper


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"expected {name} as a tensor, got {type(value).__name__}; use torch.as_tensor"
        )


def check_floating(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"expected floating-point {name}, got {value.dtype}; call .float()")


def check_sizes(name: str, value: Sequence[int], ndim: int | None, least: int) -> tuple[int, ...]:
    """Return one integer for each axis. With ``ndim=None``, one to three axes will do."""
    allowed = (1, 2, 3) if ndim is None else (ndim,)
    message = (
        f"expected {name} as a tuple of {ndim or '1 to 3'} integers of at least {least}, "
        f"got {value!r}"
    )
    try:
        sizes = tuple(operator.index(size) for size in value)
    except TypeError:
        raise TypeError(message) from None
    if len(sizes) not in allowed or min(sizes) < least:
        raise ValueError(message)
    return sizes


def broadcast_batch(size: int, other: int, name: str) -> int:
    if size != other and 1 not in (size, other):
        raise ValueError(
            f"expected {name} with a batch of 1 or {size}, like the transform, got {other}"
        )
    return other if size == 1 else size


@uncompiled
def failing_rows(ok: Tensor) -> list[int]:
    """The first few rows in which a ``(B, ...)`` mask is not true throughout."""
    if ok.is_meta or ok.all():
        return []
    return (~ok).reshape(len(ok), -1).any(1).nonzero()[:5, 0].tolist()


@uncompiled
def nonfinite_rows(values: Tensor) -> list[int]:
    return [] if largest(values.detach().abs()) < math.inf else failing_rows(values.isfinite())


def largest(values: Tensor) -> float:
    """The largest of some non-negative values, and 0 if there are none to read."""
    return 0.0 if values.is_meta or not values.numel() else values.detach().max().item()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision cannot tell the pixels of a large image apart, so nothing computes in it."""
    return torch.promote_types(dtype, torch.float32)


def _under_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def result_dtype(tensor: Tensor) -> torch.dtype:
    return working_dtype(tensor.dtype) if _under_autocast(tensor.device) else tensor.dtype


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if _under_autocast(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
