"""The networks that give an affine layer its shift and log-scale.

They have no dropout and no batch statistics, so the two directions of a layer always agree.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows._base import Call, State
from flowkit.flows._checks import check_state_shapes
from flowkit.flows._lstm import LSTM

MAX_LOG_SCALE = 3.0


def bounded(x: Tensor, limit: float = MAX_LOG_SCALE) -> Tensor:
    return limit * torch.tanh(x / limit)


class Head(nn.Module):
    """An MLP that starts at zero, so that a new layer is the identity."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(inputs, hidden) if inputs else None
        self.weight = nn.Parameter(torch.zeros(2 * outputs, hidden)) if inputs else None
        self.bias = nn.Parameter(torch.zeros(2 * outputs))

    def forward(self, inputs: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Read ``inputs``, after an LSTM's outputs ``(B, T, H)`` if there are any."""
        if self.hidden is None or self.weight is None:
            raw = self.bias.expand(*inputs.shape[:-1], -1)
        else:
            hidden = self.hidden(inputs) if past is None else _joined(self.hidden, past, inputs)
            hidden = F.silu(hidden, inplace=not hidden.requires_grad)
            raw = F.linear(hidden, self.weight, self.bias).to(self.bias.dtype)
            raw = raw if past is None else raw.transpose(0, 1)
        shift, log_scale = raw.chunk(2, -1)
        return shift, bounded(log_scale)


def _joined(linear: nn.Linear, past: Tensor, inputs: Tensor) -> Tensor:
    """``linear(cat([past, inputs], -1))`` with time first, as the LSTM left its large output."""
    of_past, of_inputs = linear.weight.split([past.shape[2], inputs.shape[2]], 1)
    hidden = F.linear(inputs.transpose(0, 1).flatten(0, 1), of_inputs, linear.bias)
    hidden.addmm_(past.transpose(0, 1).flatten(0, 1).to(hidden.dtype), of_past.T.to(hidden.dtype))
    return hidden.unflatten(0, (past.shape[1], past.shape[0]))


class Memory(nn.Module):
    """A causal LSTM whose state is a pair of batch-first tensors."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.lstm = LSTM(inputs, hidden)

    def start(self, inputs: Tensor, state: State | None) -> tuple[Tensor, Tensor]:
        shape = (inputs.shape[0], self.lstm.hidden_size)
        if state is None:
            return inputs.new_zeros(shape), inputs.new_zeros(shape)
        check_state_shapes(state, shape, shape)
        return state[0], state[1]

    def forward(self, inputs: Tensor, call: Call, state: State | None) -> tuple[Tensor, State]:
        before = self.start(inputs, state)
        if inputs.numel() == 0:
            return inputs.new_zeros(*inputs.shape[:2], self.lstm.hidden_size), before
        mask = call.mask if call.keep_state else None
        # Not every CPU has a half-precision LSTM, and a long recurrence needs the precision.
        with torch.autocast(inputs.device.type, enabled=False):
            outputs, after = self.lstm(inputs, before, mask)
        return outputs, after if mask is None else keep_rows(mask[:, 0], after, before)

    def one_frame(self, inputs: Tensor, state: State) -> State:
        """Advance by ``(B, inputs)``, without the set-up that the whole-sequence call pays."""
        with torch.autocast(inputs.device.type, enabled=False):
            return torch.lstm_cell(inputs, state, *self.lstm.weights())


def keep_rows(real: Tensor, after: State, before: State) -> State:
    """Advance the state of the rows that had a real frame, and no others."""
    pairs = zip(after, before, strict=True)
    return tuple(torch.where(real[:, None], new, old) for new, old in pairs)
