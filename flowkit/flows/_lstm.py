"""One LSTM layer that compiles, exports, and never waits for the host."""

import torch
from torch import Tensor, nn

from flowkit.flows._checks import is_exporting
from flowkit.flows._lstm_kernels import lstm, native_lstm

_SATURATED = 1e4  # Added to a gate's input, it makes the gate exactly 0 or 1.


class LSTM(nn.Module):
    """It has the weights of a batch-first ``nn.LSTM``, which ``torch.compile`` will not trace."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size

        def weight(*columns: int) -> nn.Parameter:
            bound = hidden_size**-0.5
            return nn.Parameter(torch.empty(4 * hidden_size, *columns).uniform_(-bound, bound))

        self.weight_ih_l0, self.weight_hh_l0 = weight(input_size), weight(hidden_size)
        self.bias_ih_l0, self.bias_hh_l0 = weight(), weight()

    def weights(self) -> list[Tensor]:
        return [self.weight_ih_l0, self.weight_hh_l0, self.bias_ih_l0, self.bias_hh_l0]

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Give the outputs ``(B, T, H)``, and the pair ``(B, H)`` after the last real frame."""
        h, c = state or x.new_zeros(2, x.shape[0], self.hidden_size)
        weights = self.weights()
        if mask is not None:
            # One more input, 1 on padding, shuts the input gate and opens the forget gate, which
            # holds the cell. Packed sequences would too, but they read the lengths on the host.
            shut = x.new_full((self.hidden_size, 1), -_SATURATED)
            weights[0] = torch.cat([weights[0], torch.cat([shut, -shut, 0 * shut, 0 * shut])], 1)
            x = torch.cat([x, (~mask[..., None]).to(x.dtype)], -1)
        # An export keeps PyTorch's own operator, which ONNX knows. torch.compile would unroll it.
        run = lstm if torch.compiler.is_compiling() and not is_exporting() else native_lstm
        y, c = run(x.transpose(0, 1), h, c, weights)[:2]
        if mask is None:
            return y.transpose(0, 1), (y[-1].clone(), c)
        return y.transpose(0, 1), (y[mask.sum(1) - 1, torch.arange(x.shape[0], device=x.device)], c)
