"""What every transform shares: checks of arguments, and rules for autocast and torch.compile."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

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
    if size != other and size != 1 and other != 1:
        raise ValueError(
            f"expected {name} with a batch of 1 or {size}, like the transform, got {other}"
        )
    return other if size == 1 else size


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler or a tracer is following this tensor."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or isinstance(tensor, FakeTensor | FunctionalTensor)
    )


def is_recorded(tensor: Tensor) -> bool:
    """Whether it is traced, or has no values at all."""
    return is_traced(tensor) or tensor.is_meta


def under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_readable(tensor: Tensor) -> bool:
    """Whether code may branch on its values: that waits for no device, and misleads no tracer."""
    return not is_recorded(tensor) and tensor.is_cpu and not under_torch_func()


def checked_rows(values: Tensor, ok: Tensor, message: str) -> Tensor:
    """The one policy for bad values: an error if they can be read, and rows of NaN if not.

    Args:
        values: ``(B, ...)``.
        ok: ``(B,)``, false for the bad rows.
        message: The error, with ``{rows}`` for the first few of them.
    """
    if not is_readable(values):
        # A product, unlike a selection, makes the gradient NaN too.
        factor = torch.where(ok, 1.0, math.nan).to(values.dtype)
        return values * factor.view(-1, *[1] * (values.ndim - 1))
    if not ok.all():
        raise ValueError(message.format(rows=(~ok).nonzero()[:5, 0].tolist()))
    return values


def finite_rows(values: Tensor, message: str) -> Tensor:
    """`checked_rows`, for rows that hold NaN or infinity."""
    if is_readable(values) and math.isfinite(values.detach().sum().item()):
        return values
    return checked_rows(values, values.isfinite().all(tuple(range(1, values.ndim))), message)


def largest(values: Tensor) -> float:
    """The largest of some non-negative values, and 0 if there are none to read."""
    return 0.0 if values.is_meta or not values.numel() else values.detach().max().item()


def constant(like: Tensor, make: Callable[..., Any], *arguments: Hashable) -> Tensor:
    """``make(*arguments)`` as a tensor on the device of ``like``, which is sent there only once.

    Floating-point numbers take the dtype of ``like``.
    """
    if torch.compiler.is_dynamo_compiling():
        # Reading a size as an index fixes it, if the compiler has made it a symbol.
        fixed = [tuple(map(operator.index, x)) if isinstance(x, tuple) else x for x in arguments]
        return _compiled_constant(like.dtype, like.device, make, *fixed)[0]
    # A tensor that was made under a tracer must not outlive it, nor belong to a function transform.
    if is_traced(like) or (under_torch_func() and torch._C._len_torch_dispatch_stack()):
        return _upload(like.dtype, like.device, make, *arguments)
    with torch._C._DisableFuncTorch():
        return _kept_constant(like.dtype, like.device, make, *arguments)


def _upload(dtype: torch.dtype, device: torch.device, make: Callable, *arguments: Any) -> Tensor:
    array = np.ascontiguousarray(make(*arguments))
    return torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None, device=device)


_kept_constant = functools.lru_cache(256)(torch.inference_mode(False)(_upload))


def _compiled_constant(*arguments: Any) -> tuple[Tensor]:
    """The compiler names a bare tensor after this function, and fails when two have one name."""
    return (_upload(*arguments),)


# This is all that torch.compiler.assume_constant_result does, after seconds of imports.
_compiled_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision cannot tell the pixels of a large image apart, so nothing computes in it."""
    return torch.promote_types(dtype, torch.float32)


def _under_autocast(device: torch.device) -> bool:
    # PyTorch 2.11 cannot compile is_autocast_available.
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def result_dtype(tensor: Tensor) -> torch.dtype:
    return working_dtype(tensor.dtype) if _under_autocast(tensor.device) else tensor.dtype


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if _under_autocast(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
