"""One stack of LSTM couplings and linear mixes, from the parts of nflows and of zuko.

Both take the weights of a flowkit stack, so all three compute the same function.
"""

import torch
import torch.nn.functional as F
import zuko
from nflows import distributions, flows, transforms
from torch import Tensor, nn
from torch.distributions import AffineTransform

from flowkit.flows import InvertibleLinear, RecurrentCoupling, SequenceFlow


class Conditioner(nn.Module):
    """Runs whole sequences through ``nn.LSTM``, in either direction of the flow."""

    def __init__(self, coupling: RecurrentCoupling) -> None:
        super().__init__()
        ours, self.head = coupling.memory.lstm, coupling.head
        self.lstm = nn.LSTM(ours.input_size, ours.hidden_size, batch_first=True)
        self.lstm.load_state_dict(ours.state_dict())
        self.kept = torch.arange(coupling.features) < coupling.features // 2
        self.kept = ~self.kept if coupling.flip else self.kept
        self.batch = 0

    def forward(self, kept: Tensor, context: None = None) -> Tensor:
        past = self.lstm(kept.view(self.batch, -1, kept.shape[-1]))[0]
        past = past.reshape(*kept.shape[:-1], -1)
        hidden = F.silu(self.head.hidden(torch.cat([past, kept], -1)))
        return F.linear(hidden, self.head.weight, self.head.bias)

    def affine(self, kept: Tensor) -> zuko.transforms.DependentTransform:
        scale, shift = _scale_and_shift(self(kept))
        return zuko.transforms.DependentTransform(AffineTransform(shift, scale), 1)


def _scale_and_shift(raw: Tensor) -> tuple[Tensor, Tensor]:
    shift, log_scale = raw.chunk(2, -1)
    scale = (3 * (log_scale / 3).tanh()).exp()
    return scale, shift * scale


class Peer(nn.Module):
    def __init__(self, flow: SequenceFlow) -> None:
        super().__init__()
        layers = flow.transform.transforms
        self.conditioners = nn.ModuleList(map(Conditioner, layers[::2]))
        self.features, self.factors = flow.features, list(map(_lower_and_upper, layers[1::2]))

    def start(self, batch: int) -> None:
        for conditioner in self.conditioners:
            conditioner.batch = batch


class Nflows(Peer):
    def __init__(self, flow: SequenceFlow) -> None:
        super().__init__(flow)
        layers = []
        for net, (lower, upper) in zip(self.conditioners, self.factors, strict=True):
            coupling = transforms.AffineCouplingTransform(~net.kept, lambda *_, net=net: net)
            coupling._scale_and_shift = _scale_and_shift
            mix = transforms.LULinear(self.features, using_cache=True, eps=0.0001)
            mix.lower_entries.data = lower[mix.lower_indices]
            mix.upper_entries.data = upper[mix.upper_indices]
            mix.unconstrained_upper_diag.data = (upper.diag() - mix.eps).expm1().log()
            layers += [coupling, mix]
        self.transform = transforms.CompositeTransform(layers)
        self.flow = flows.Flow(self.transform, distributions.StandardNormal([self.features]))

    def log_prob(self, x: Tensor) -> Tensor:
        self.start(len(x))
        return self.flow.log_prob(x.flatten(0, 1)).view(x.shape[:2]).sum(1)

    def decode(self, noise: Tensor) -> Tensor:
        self.start(len(noise))
        return self.transform.inverse(noise.flatten(0, 1))[0].view_as(noise)


class Zuko(Peer):
    def __init__(self, flow: SequenceFlow) -> None:
        super().__init__(flow)
        # zuko keeps the diagonal in the lower factor.
        self.mixes = nn.ParameterList(
            lower * upper.diag() + (upper / upper.diag()[:, None]).triu(1)
            for lower, upper in self.factors
        )

    def transform(self) -> zuko.transforms.ComposedTransform:
        layers = []
        for net, mix in zip(self.conditioners, self.mixes, strict=True):
            coupling = zuko.transforms.CouplingTransform(net.affine, net.kept)
            layers += [coupling, zuko.transforms.LULinearTransform(mix)]
        return zuko.transforms.ComposedTransform(*layers)

    def log_prob(self, x: Tensor) -> Tensor:
        self.start(len(x))
        base = zuko.distributions.DiagNormal(torch.zeros(self.features), torch.ones(self.features))
        return zuko.distributions.NormalizingFlow(self.transform(), base).log_prob(x).sum(1)

    def decode(self, noise: Tensor) -> Tensor:
        self.start(len(noise))
        return self.transform().inv(noise)


@torch.no_grad()
def _lower_and_upper(mix: InvertibleLinear) -> tuple[Tensor, Tensor]:
    factors = mix._gain * mix.factors
    lower = factors.tril(-1) + torch.eye(len(factors))
    return lower, factors.triu(1) + mix.factors.diag().exp().diag()
