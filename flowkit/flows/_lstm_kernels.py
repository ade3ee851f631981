"""An LSTM's pass over a sequence: PyTorch's in full precision, and an operator for compilers."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn

from flowkit.flows import _lstm_steps

_SETTINGS = threading.Lock()


def native_lstm(
    x: Tensor, h: Tensor, c: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Run PyTorch's own kernel over ``(T, B, I)``, and give the outputs and the last cell."""
    on_cuda = x.is_cuda and not torch.compiler.is_compiling()
    if on_cuda:  # cuDNN wants its weights side by side in one buffer.
        parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
        weights = [part.view(w.shape) for part, w in zip(parts, weights, strict=True)]
    state = (h[None].contiguous(), c[None].contiguous())
    # cuDNN has a backward pass only in training mode, which without dropout changes nothing else.
    training = torch.is_grad_enabled()
    with without_tf32() if on_cuda else nullcontext():
        y, _, cell = torch.lstm(x, state, tuple(weights), True, 1, 0.0, training, False, False)
    return y, cell[0]


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep cuDNN's LSTM from rounding to TF32, which the stepwise inverse does not do."""
    # The lock keeps one thread from taking another's value for the user's, and restoring that.
    with _SETTINGS, ExitStack() as undo:
        rnn: Any = cudnn.rnn
        # By default the RNNs' setting follows its parent's, and once set, it never does so again.
        owners: tuple[Any, ...] = cudnn, rnn
        for owner in owners:
            if rnn.fp32_precision == "tf32":
                undo.callback(_restore, owner, owner.fp32_precision)
                owner.fp32_precision = "ieee"
        yield


def _restore(owner: Any, precision: str) -> None:
    owner.fp32_precision = "none"  # A value that was inherited stays so.
    if owner.fp32_precision != precision:
        owner.fp32_precision = precision


def _by_steps(x: Tensor) -> bool:
    """A CPU runs our loops, which move less memory than oneDNN. A GPU keeps cuDNN's kernel."""
    return x.is_cpu and x.dtype in (torch.float32, torch.float64)


@torch.library.custom_op("flowkit::lstm", mutates_args=())
def lstm(
    x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give the outputs and the last cell, and for the backward pass, every gate and cell."""
    y, last, gates, cells = _outputs(x, h, c, weights)
    if _by_steps(x):
        return y, last.copy_(_lstm_steps.forward(x, h, c, weights, y, gates, cells)), gates, cells
    with torch.no_grad():
        outputs, cell = native_lstm(x, h, c, weights)
    return outputs.contiguous(), last.copy_(cell), gates, cells


def _outputs(
    x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (frames, batch, _), hidden = x.shape, h.shape[1]
    kept = frames if _by_steps(x) else 0
    gates, cells = x.new_empty(kept, batch, 4 * hidden), x.new_empty(kept, batch, hidden)
    return x.new_empty(frames, batch, hidden), x.new_empty(batch, hidden), gates, cells


@torch.library.custom_op("flowkit::lstm_backward", mutates_args=())
def _gradients(dy: Tensor, dc: Tensor, saved: list[Tensor]) -> list[Tensor]:
    """Give the gradients of x, h, c and the weights, from those of the outputs and last cell."""
    y, gates, cells, x, h, c, *weights = saved
    if _by_steps(x):
        found = _lstm_steps.backward(dy, dc, x, h, c, weights, y, gates, cells)
    else:
        found = _by_autograd(dy, dc, saved[3:])
    # The gradients of the weights share one buffer, and an operator's outputs may not.
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in found]


@_gradients.register_fake
def _gradients_like(dy: Tensor, dc: Tensor, saved: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[3:]]


def _by_autograd(dy: Tensor, dc: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Run the library's kernel again: what it saves for its backward pass has no known size."""
    key = torch._C.DispatchKey.AutogradFunctionality  # An operator's body runs without it.
    with torch._C._SetExcludeDispatchKeyGuard(key, False), torch.enable_grad():
        x, h, c, *weights = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return list(torch.autograd.grad(native_lstm(x, h, c, weights), leaves, (dy, dc)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, h, c, weights), (y, _, gates, cells) = inputs, output
    ctx.mark_non_differentiable(gates, cells)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(y, gates, cells, x, h, c, *weights)


def _backward(ctx: Any, dy: Tensor | None, dc: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    dy = torch.zeros_like(saved[0]) if dy is None else dy
    dc = torch.zeros_like(saved[5]) if dc is None else dc
    dx, dh, dc, *of_weights = _gradients(dy, dc, saved)
    return dx, dh, dc, of_weights


lstm.register_fake(_outputs)
lstm.register_autograd(_backward, setup_context=_save)
