"""Layers that apply one learned linear map to every frame."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows._affine import affine
from flowkit.flows._base import Call, Frames, Layer, State
from flowkit.flows._checks import check_sizes


class InvertibleLinear(Layer):
    r"""Mix the features of each frame of ``(B, T, D)`` (Kingma and Dhariwal 2018).

    .. math:: y_t = L U x_t, \qquad \log\lvert\det\rvert = \sum_i \log U_{ii}

    :math:`L` is unit lower triangular and :math:`U` upper triangular with a positive diagonal, so
    no weights make the map singular.

    Example:
        >>> x = torch.randn(8, 20, 4)
        >>> torch.equal(InvertibleLinear(4)(x)[0], x)
        True
    """

    def __init__(self, features: int) -> None:
        check_sizes(1, features=features)
        super().__init__(features)
        # L lies below the diagonal, U above it, and the logarithm of U's diagonal on it.
        self.factors = nn.Parameter(torch.zeros(features, features))
        # The condition number of a triangular matrix grows exponentially with its width, unless
        # its entries shrink as 1 / sqrt(width).
        self._gain = min(1.0, 2 / features**0.5)

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        log_diagonal = self.factors.diagonal()
        logdet = log_diagonal.sum().expand(x.shape[:2])
        factors = self._gain * self.factors
        lower, upper = factors.tril(-1), factors.triu(1) + log_diagonal.exp().diag()
        with torch.autocast(x.device.type, enabled=False):
            if not call.inverse:
                return F.linear(x, torch.addmm(upper, lower, upper)), logdet, ()
            rows = x.flatten(0, 1).T
            rows = torch.linalg.solve_triangular(lower, rows, upper=False, unitriangular=True)
            rows = torch.linalg.solve_triangular(upper, rows, upper=True)
            return rows.T.reshape(x.shape), -logdet, ()


class ActNorm(Layer):
    r"""Shift and scale each feature of ``(B, T, D)`` (Kingma and Dhariwal 2018).

    .. math:: y_t = (x_t + m)\, e^{s}

    It is the identity until :meth:`SequenceFlow.initialize` sets it to standardise the data. A
    constant feature is only centred.

    Example:
        >>> from flowkit.flows import SequenceFlow
        >>> flow, x = SequenceFlow(ActNorm(2), 2), torch.tensor([[[1.0, 5.0], [5.0, 5.0]]])
        >>> flow.initialize(x)
        >>> flow.encode(x).tolist()
        [[[-1.0, 0.0], [1.0, 0.0]]]
    """

    def __init__(self, features: int) -> None:
        check_sizes(1, features=features)
        super().__init__(features)
        self.shift = nn.Parameter(torch.zeros(features))
        self.log_scale = nn.Parameter(torch.zeros(features))
        self._initializing = False

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        if self._initializing:
            self._standardize(x.flatten(0, 1) if call.mask is None else x[call.mask])
        return *affine(x, self.shift, self.log_scale, call.inverse), ()

    def _standardize(self, frames: Tensor) -> None:
        deviation, mean = torch.std_mean(frames, 0, correction=0)
        limits = torch.finfo(frames.dtype)
        constant = deviation <= (4 * limits.eps * mean.abs()).clamp(min=limits.tiny**0.5)
        self.shift.copy_(-mean)
        self.log_scale.copy_(torch.where(constant, 0.0, -deviation.log()))


@contextmanager
def initializing(module: nn.Module) -> Iterator[None]:
    """Have every ``ActNorm`` in the module, however it is nested, set itself from its input."""
    layers = [layer for layer in module.modules() if isinstance(layer, ActNorm)]
    for layer in layers:
        layer._initializing = True
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer._initializing = False
