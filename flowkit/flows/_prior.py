"""A learned density over vectors."""

import torch
from torch import Tensor, nn

from flowkit.flows._affine import RecurrentCoupling
from flowkit.flows._base import SequenceTransform
from flowkit.flows._checks import check_sizes
from flowkit.flows._compose import Chain
from flowkit.flows._flow import SequenceFlow
from flowkit.flows._linear import ActNorm, InvertibleLinear


class FlowPrior(nn.Module):
    r"""A RealNVP density over vectors (Dinh et al. 2017), to serve as a VAE's prior.

    .. math:: \log p(f) = \log \mathcal N(h(f); 0, I) + \log\lvert\det \partial h / \partial f\rvert

    It starts as the standard normal. At width 1 there is nothing to couple, so it stays a Gaussian
    whose mean and scale are learned.

    Args:
        features: F.
        layers: The number of affine couplings, with a linear mix between each two.
        hidden_features: The width of each coupling's MLP.

    Example:
        >>> prior = FlowPrior(8)
        >>> prior.log_prob(prior.sample(5)).shape
        torch.Size([5])
    """

    def __init__(self, features: int, layers: int = 4, hidden_features: int = 64) -> None:
        super().__init__()
        check_sizes(0, layers=layers)
        stack: list[SequenceTransform] = [ActNorm(features)]
        for index in range(layers):
            if index:
                stack.append(InvertibleLinear(features))
            flip = index % 2 == 1
            stack.append(
                RecurrentCoupling(features, 0, hidden_features, flip=flip, memory_features=0)
            )
        self.features = features
        self.flow = SequenceFlow(Chain(stack), features)

    def log_prob(self, f: Tensor) -> Tensor:
        """Give the log-density of ``(..., F)`` as ``(...)``, in nats."""
        if f.shape[-1:] != (self.features,):
            raise ValueError(
                f"expected vectors of shape (..., {self.features}), got {tuple(f.shape)}"
            )
        return self.flow.log_prob(f.reshape(-1, 1, self.features)).reshape(f.shape[:-1])

    def forward(self, f: Tensor) -> Tensor:
        """Call :meth:`log_prob`, for wrappers such as DDP and ``torch.compile``."""
        return self.log_prob(f)

    def sample(
        self, n: int, *, generator: torch.Generator | None = None, temperature: float = 1.0
    ) -> Tensor:
        """Draw ``(n, F)``, from noise whose standard deviation is ``temperature``."""
        return self.flow.sample(1, batch_size=n, generator=generator, temperature=temperature)[:, 0]
