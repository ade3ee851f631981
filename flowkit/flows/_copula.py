"""The last layers of a forecast: from heavy-tailed, correlated surprises to white noise."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows._base import Call, Frames, Layer, State, observed_only
from flowkit.flows._conditioners import bounded

# These weights are few and have far to go, so each step of the optimiser counts for more.
_GAIN = 2.0
_MAX_LOG_POWER = 1.2  # A draw grows at most as the 3.3rd power of its noise.


class Tails(Layer):
    r"""Give each feature's tails a weight of their own (Jones and Pewsey 2009).

    .. math:: y = \sinh(\delta \operatorname{arsinh} x)
    """

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.log_power = nn.Parameter(torch.zeros(features))

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        log_power = bounded(_GAIN * self.log_power, _MAX_LOG_POWER)
        log_power = -log_power if call.inverse else log_power
        before = x.asinh()
        after = before * log_power.exp()
        logdets = log_power + after.logaddexp(-after) - before.logaddexp(-before)
        return after.sinh(), observed_only(logdets, call).sum(2), ()


class Decorrelate(Layer):
    r"""Whiten each frame, as :math:`y_t = W x_t` with a lower triangular :math:`W`.

    A frame with missing entries is whitened by the Cholesky factor of the covariance of the others,
    which marginalises the missing ones exactly.
    """

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.factor = nn.Parameter(torch.zeros(features, features))

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        eye = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
        log_diagonal = bounded(_GAIN * self.factor.diagonal())
        gain = _GAIN * min(1.0, 8 / x.shape[2])  # A wide row's many entries move together.
        whiten = log_diagonal.exp()[:, None] * (eye + gain * self.factor.tril(-1))
        logdet = log_diagonal.sum().expand(x.shape[:2])
        solve = torch.linalg.solve_triangular
        with torch.autocast(x.device.type, enabled=False):
            if call.inverse:
                return solve(whiten, x.flatten(0, 1).T, upper=False).T.reshape(x.shape), -logdet, ()
            if call.observed is None:
                return F.linear(x, whiten), logdet, ()
            colour = solve(whiten, eye, upper=False)
            both = call.observed[..., None] & call.observed[..., None, :]
            root, _ = torch.linalg.cholesky_ex((colour @ colour.T).where(both, eye))
            y = solve(root, x[..., None], upper=False)[..., 0]
        return y, -root.diagonal(dim1=2, dim2=3).log().sum(2), ()
