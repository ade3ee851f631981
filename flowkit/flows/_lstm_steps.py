"""An LSTM's training pass on a CPU, with one matrix product a frame forward and two backward.

PyTorch's tanh takes five times as long as its sigmoid, so tanh(x) is taken as 2 σ(2x) - 1. The
forward pass saves ``gates``, the sigmoids of (i, f, 2g, o), and ``cells``, which hold 2c. numba
fuses the arithmetic between PyTorch's products and sigmoids.
"""

from collections.abc import Callable
from functools import cache

import torch
from numpy import ndarray
from torch import Tensor

_ALIGNMENT = 16  # Products of whole vector registers are up to twice as fast.


def forward(
    x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], y: Tensor, gates: Tensor, cells: Tensor
) -> Tensor:
    """Fill ``y``, ``gates`` and ``cells``, which have time first, and give the last cell."""
    joined, inputs = _joined(weights, h)
    joined.chunk(4)[2].mul_(2)
    joined = joined.T.contiguous()
    arrays = _arrays(x, y, gates.unflatten(2, (4, -1)), cells)
    output, before, scratch = _arrays(h, 2 * c, inputs)
    steps = zip(y, gates, cells, zip(*arrays, strict=True), strict=True)
    for squashed, gate, cell, (frame, now, sigmoids, after) in steps:
        _jit(_gather)(output, frame, scratch)
        torch.mm(inputs, joined, out=gate).sigmoid_()
        _jit(_advance)(sigmoids, before, after)
        torch.sigmoid(cell, out=squashed)
        _jit(_emit)(sigmoids, now)
        output, before = now, after
    return cells[-1] / 2


def backward(
    dy: Tensor,
    dc: Tensor,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    y: Tensor,
    gates: Tensor,
    cells: Tensor,
) -> list[Tensor]:
    """Give the gradients of x, h, c and the four weights."""
    joined, inputs = _joined(weights, h)
    dc = dc.clone(memory_format=torch.contiguous_format)
    dx, d_gate, squashed = (x.new_empty(like.shape) for like in (x, gates[0], h))
    d_joined, d_inputs = torch.zeros_like(joined), torch.zeros_like(inputs)
    widths = [h.shape[1], x.shape[2], 1, inputs.shape[1] - h.shape[1] - x.shape[2] - 1]
    dh, d_frame, *_ = d_inputs.split(widths, 1)
    frames, outputs, d_outputs, sigmoids, kept = _arrays(
        x, y, dy, gates.unflatten(2, (4, -1)), cells
    )
    first_h, first_c, scratch = _arrays(h, 2 * c, inputs)
    working = _arrays(squashed, d_inputs, dc, d_gate.unflatten(1, (4, -1)))
    for t in reversed(range(x.shape[0])):
        torch.sigmoid(cells[t], out=squashed)
        _jit(_retreat)(sigmoids[t], kept[t - 1] if t else first_c, d_outputs[t], *working)
        _jit(_gather)(outputs[t - 1] if t else first_h, frames[t], scratch)
        d_joined.addmm_(d_gate.T, inputs)
        torch.mm(d_gate, joined, out=d_inputs)
        dx[t] = d_frame
    of_h, of_x, bias, _ = d_joined.split(widths, 1)
    return [dx, dh, dc, of_x, of_h, bias[:, 0], bias[:, 0]]


def _joined(weights: list[Tensor], h: Tensor) -> tuple[Tensor, Tensor]:
    """Give one matrix for the last output, the frame and a 1, and room for those inputs."""
    parts = [weights[1], weights[0], (weights[2] + weights[3])[:, None]]
    spare = -sum(part.shape[1] for part in parts) % _ALIGNMENT
    joined = torch.cat([*parts, h.new_zeros(weights[0].shape[0], spare)], 1)
    return joined, h.new_ones(h.shape[0], joined.shape[1])


def _arrays(*tensors: Tensor) -> list[ndarray]:
    """View contiguous tensors as arrays, and copy the others."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@cache
def _jit(function: Callable[..., None]) -> Callable[..., None]:
    import numba

    return numba.njit(function, nogil=True)


def _gather(output: ndarray, frame: ndarray, inputs: ndarray) -> None:
    rows, hidden = output.shape
    for row in range(rows):
        for k in range(hidden):
            inputs[row, k] = output[row, k]
        for k in range(frame.shape[1]):
            inputs[row, hidden + k] = frame[row, k]


def _advance(gates: ndarray, before: ndarray, after: ndarray) -> None:
    one = gates.dtype.type(1)
    for row in range(after.shape[0]):
        for k in range(after.shape[1]):
            i, f, g = gates[row, 0, k], gates[row, 1, k], gates[row, 2, k]
            after[row, k] = f * before[row, k] + (i + i) * (g + g - one)


def _emit(gates: ndarray, output: ndarray) -> None:
    """Turn σ(2c) into the output, in place."""
    one = gates.dtype.type(1)
    for row in range(output.shape[0]):
        for k in range(output.shape[1]):
            output[row, k] = gates[row, 3, k] * (output[row, k] + output[row, k] - one)


def _retreat(
    gates: ndarray,
    before: ndarray,
    dy: ndarray,
    squashed: ndarray,
    d_inputs: ndarray,
    dc: ndarray,
    d_gate: ndarray,
) -> None:
    """Give the gradients of the gates' inputs, and take ``dc`` one frame back."""
    rows, hidden = dc.shape
    one, half = gates.dtype.type(1), gates.dtype.type(0.5)
    for row in range(rows):
        # Short loops, because one that writes to many arrays is not vectorised.
        for k in range(hidden):
            o, tanh = gates[row, 3, k], squashed[row, k] + squashed[row, k] - one
            dh = (d_inputs[row, k] + dy[row, k]) * o
            d_gate[row, 3, k] = dh * tanh * (one - o)
            dc[row, k] += dh * (one - tanh * tanh)
        for k in range(hidden):
            i, g, d = gates[row, 0, k], gates[row, 2, k] + gates[row, 2, k] - one, dc[row, k]
            d_gate[row, 0, k] = d * i * g * (one - i)
            d_gate[row, 2, k] = d * i * (one - g * g)
        for k in range(hidden):
            f = gates[row, 1, k]
            d = dc[row, k] * f
            d_gate[row, 1, k] = d * half * before[row, k] * (one - f)
            dc[row, k] = d
