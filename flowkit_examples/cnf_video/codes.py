"""The paper's model of latent sequences (its figure 3), and the prior over finished motions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from flowkit.flows import (
    ActNorm,
    Chain,
    ConditionalAffine,
    FlowPrior,
    InvertibleLinear,
    LSTMFlow,
    RecurrentCoupling,
    SequenceFlow,
)
from flowkit.losses import agreement_penalty, elbo, kl, warmup
from flowkit.posteriors import AggregatedEncoder
from flowkit_examples.cnf_video.codecs import dense, with_noise
from flowkit_examples.training.loop import Loss


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The sizes and weights that a user may choose."""

    latents: int = 16
    """The width of a frame's latent, and so of its dynamic code. Vectors keep their own."""
    static: int = 8
    """The width of the static code."""
    layers: int = 4
    """The number of LSTM couplings."""
    hidden: int = 128
    """The width of each coupling's MLP."""
    memory: int = 16
    """The width of each coupling's LSTM."""
    beta: float = 0.03
    """The weight of the static KL against the likelihood: the paper's beta / alpha."""
    agreement: float = 2.0
    """The weight of the penalty that keeps motion out of the static code. 0 is the paper's loss."""
    noise: float = 0.1
    """The noise on the latents that the flow is fitted to."""


class StaticDynamicFlow(nn.Module):
    """A static code f from all the frames, and a flow, given f, to the dynamic codes λ."""

    def __init__(self, features: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        net = dense(features, 128, 128, 2 * recipe.static)
        net.get_parameter("4.bias").data[recipe.static :] = -4.0  # Scales start at e^-2.
        self.static_encoder = AggregatedEncoder(net)
        # There is no autoregressive layer: it could read who is moving from the frames before,
        # and f would then not be needed.
        sizes = features, recipe.static, recipe.hidden
        layers = [ActNorm(features), ConditionalAffine(*sizes)]
        for index in range(recipe.layers):
            coupling = RecurrentCoupling(*sizes, flip=index % 2 == 1, memory_features=recipe.memory)
            layers += [InvertibleLinear(features), coupling]
        self.flow = SequenceFlow(Chain(layers), features)
        self.prior = FlowPrior(recipe.static, layers=2)

    def loss(
        self, x: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        """The paper's equation 12 plus the agreement penalty, for each frame of the batch."""
        posterior = self.static_encoder(x, lengths=lengths)
        shuffled = posterior.rsample_shuffled(generator=generator)
        noisy = with_noise(x, self.recipe.noise, generator)
        log_likelihood = self.flow.log_prob(noisy, shuffled, lengths=lengths)
        static_kl = kl(posterior.aggregate, self.prior, generator=generator)
        frames, mean = posterior.frames.base_dist, posterior.aggregate.mean
        disagreement = agreement_penalty(frames.loc, frames.scale, mean, lengths=lengths)
        # Brought in from the start, the penalty empties f before it has learned shape and size.
        gamma = self.recipe.agreement * warmup(progress, start=0.3, duration=0.4, power=2)
        objective = elbo(log_likelihood, static_kl, disagreement, beta=(self.recipe.beta, gamma))
        return Loss(
            objective.loss / x.shape[1],
            log_likelihood=log_likelihood,
            static_kl=static_kl,
            disagreement=disagreement,
        )

    def initialize(self, x: Tensor, lengths: Tensor | None, generator: torch.Generator) -> None:
        static = self.static_encoder(x, lengths=lengths).aggregate.mean
        self.flow.initialize(with_noise(x, self.recipe.noise, generator), static, lengths=lengths)

    def encode(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        static = self.static_encoder(x, lengths=lengths).aggregate.mean
        return static, self.flow.encode(x, static, lengths=lengths)

    def decode(self, static: Tensor, dynamic: Tensor, lengths: Tensor | None) -> Tensor:
        return self.flow.decode(dynamic, static, lengths=lengths)

    def bound(self, x: Tensor, lengths: Tensor | None, generator: torch.Generator) -> Tensor:
        """A true ELBO of the noisy latents, ``(B,)``: one unshuffled sample of the aggregate."""
        q = self.static_encoder(x, lengths=lengths).aggregate
        static = q.mean + q.stddev * with_noise(torch.zeros_like(q.mean), 1.0, generator)
        noisy = with_noise(x, self.recipe.noise, generator)
        log_likelihood = self.flow.log_prob(noisy, static, lengths=lengths)
        return elbo(log_likelihood, kl(q, self.prior, generator=generator)).bound


class MotionPrior(nn.Module):
    """A density over finished dynamic codes.

    They stay correlated in time, so white noise in their place would decode to jitter.
    """

    # Clean codes lie on a thin surface, where a density would be unbounded.
    NOISE = 0.03
    # What the flow cannot predict it spreads over every direction, which would show as shaking. So
    # once two frames have set a place and a velocity, later noise is drawn narrower.
    TEMPERATURE = 0.6
    # The chance that a frame has nothing to do with its past. Without it, the frames after an odd
    # one, and every frame of an unfamiliar motion, would score as badly as the odd one itself.
    FRESH_START = 1e-4

    def __init__(self, features: int) -> None:
        super().__init__()
        self.flow = LSTMFlow(features, layers=2, hidden_features=64)

    def loss(
        self, codes: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        noisy = with_noise(codes, self.NOISE, generator)
        log_likelihood = self.flow.log_prob(noisy, lengths=lengths)
        return Loss(-log_likelihood.mean() / codes.shape[1], log_likelihood=log_likelihood)

    def frame_log_prob(self, codes: Tensor) -> Tensor:
        """Score each frame under a mixture of this flow and the standard normal."""
        predicted = self.flow.frame_log_prob(codes)[0] + math.log1p(-self.FRESH_START)
        fresh = Normal(0.0, 1.0, validate_args=False).log_prob(codes).sum(-1)
        return predicted.logaddexp(fresh + math.log(self.FRESH_START))

    def extend(self, past: Tensor, frames: int, generator: torch.Generator | None) -> Tensor:
        """Add sampled frames to codes ``(B, T, D)``, where T may be 0."""
        noise = with_noise(past.new_zeros(len(past), frames, past.shape[2]), 1.0, generator)
        noise[:, max(2 - past.shape[1], 0) :] *= self.TEMPERATURE
        _, state = self.flow.frame_log_prob(past)
        return torch.cat([past, self.flow.transform.inverse_frames(noise, state=state)[0]], 1)
