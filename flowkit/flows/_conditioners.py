"""The networks that give an affine layer its shift and log-scale.

They have no dropout and no batch statistics, so the two directions of a layer always agree.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from flowkit.flows._base import Call, State
from flowkit.flows._checks import check_state_shapes

MAX_LOG_SCALE = 3.0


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
        return shift, MAX_LOG_SCALE * torch.tanh(log_scale / MAX_LOG_SCALE)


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
        self.lstm = nn.LSTM(inputs, hidden, batch_first=True)

    def start(self, inputs: Tensor, state: State | None) -> tuple[Tensor, Tensor]:
        shape = (len(inputs), self.lstm.hidden_size)
        if state is None:
            return inputs.new_zeros(shape), inputs.new_zeros(shape)
        check_state_shapes(state, shape, shape)
        return state[0], state[1]

    def forward(self, inputs: Tensor, call: Call, state: State | None) -> tuple[Tensor, State]:
        before = self.start(inputs, state)
        if inputs.numel() == 0:
            return inputs.new_zeros(*inputs.shape[:2], self.lstm.hidden_size), before
        initial = (before[0][None].contiguous(), before[1][None].contiguous())
        # Not every CPU has a half-precision LSTM, and a long recurrence needs the precision.
        with torch.autocast(inputs.device.type, enabled=False):
            if call.mask is None or not call.keep_state:
                outputs, (hidden, cell) = self.lstm(inputs, initial)
                return outputs, (hidden[0], cell[0])
            lengths = call.mask.sum(1).clamp(min=1).cpu()
            packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
            packed, (hidden, cell) = self.lstm(packed, initial)
        outputs, _ = pad_packed_sequence(packed, batch_first=True, total_length=inputs.shape[1])
        return outputs, keep_rows(call.mask[:, 0], (hidden[0], cell[0]), before)

    def one_frame(self, inputs: Tensor, state: State) -> State:
        """Advance by ``(B, inputs)``, without the set-up that the whole-sequence call pays."""
        lstm = self.lstm
        weights = lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0, lstm.bias_hh_l0
        with torch.autocast(inputs.device.type, enabled=False):
            return torch.lstm_cell(inputs, state, *weights)  # type: ignore[arg-type]


def keep_rows(real: Tensor, after: State, before: State) -> State:
    """Advance the state of the rows that had a real frame, and no others."""
    pairs = zip(after, before, strict=True)
    return tuple(torch.where(real[:, None], new, old) for new, old in pairs)
