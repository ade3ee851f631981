"""The paper's model of latent sequences (its figure 3), and the prior over finished motions."""

import math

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
from flowkit.losses import agreement_penalty, elbo, gaussian_log_likelihood, kl, warmup
from flowkit.posteriors import AggregatedEncoder
from flowkit_examples.cnf_video.codecs import dense, with_noise
from flowkit_examples.cnf_video.padding import real_frames
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.cnf_video.rhythm import RhythmPrior
from flowkit_examples.training.loop import Loss


class StaticDynamicFlow(nn.Module):
    """A static code f from all the frames, and a flow, given f, to the dynamic codes λ."""

    def __init__(self, features: int, recipe: Recipe, of_sound: bool = False) -> None:
        super().__init__()
        self.features, self.recipe = features, recipe
        net = dense(features, 128, 128, 2 * recipe.static)
        net.get_parameter("4.bias").data[recipe.static :] = -4.0  # Scales start at e^-2.
        self.static_encoder = AggregatedEncoder(net)
        # There is no autoregressive layer, and the LSTMs are narrow: they can read who is
        # moving from the frames before, and f is then not needed.
        sizes = features, recipe.static, recipe.hidden
        layers = [ActNorm(features), ConditionalAffine(*sizes)]
        for index in range(recipe.layers):
            memory = recipe.memory if index >= recipe.layers - (recipe.lstms or 0) else 0
            coupling = RecurrentCoupling(
                *sizes,
                flip=index % 2 == 1,
                memory_features=memory,
                remember_context=not recipe.blind_lstms,
            )
            layers += [InvertibleLinear(features), coupling]
        self.flow = SequenceFlow(Chain(layers), features)
        self.prior = FlowPrior(recipe.static, layers=2)
        with_rhythm = recipe.rhythm and not recipe.paper_loss
        self.rhythm = RhythmPrior(features, 128, of_sound) if with_rhythm else None

    def loss(
        self, x: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        """The paper's equation 12, with the rhythm and the agreement penalty, for each frame."""
        posterior = self.static_encoder(x, lengths=lengths)
        shuffled = posterior.rsample_shuffled(generator=generator)
        noisy = with_noise(x, self.recipe.noise, generator)
        log_likelihood = self._log_likelihood(noisy, shuffled, lengths, generator)
        static_kl = kl(posterior.aggregate, self.prior, generator=generator)
        frames, mean = posterior.frames.base_dist, posterior.aggregate.mean
        disagreement = agreement_penalty(frames.loc, frames.scale, mean, lengths=lengths)
        # Brought in from the start, the penalty empties f before it has learned shape and size.
        gamma = self.recipe.agreement * warmup(progress, start=0.3, duration=0.4, power=2)
        gamma *= not self.recipe.paper_loss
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
        static = with_noise(q.mean, q.stddev, generator)
        noisy = with_noise(x, self.recipe.noise, generator)
        log_likelihood = self._log_likelihood(noisy, static, lengths, generator)
        if self.rhythm is not None:
            log_likelihood = log_likelihood - self.rhythm.price(noisy, real_frames(x, lengths))
        return elbo(log_likelihood, kl(q, self.prior, generator=generator)).bound

    def _log_likelihood(
        self, x: Tensor, static: Tensor, lengths: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        if self.rhythm is None:
            return self.flow.log_prob(x, static, lengths=lengths)
        real = real_frames(x, lengths)
        mean = self.rhythm(x, real, generator)
        # The layers are causal, so the padding changes no real frame, and needs no packed LSTM.
        dynamic, logdet, _ = self.flow.transform.forward_frames(x, static)
        return gaussian_log_likelihood(mean, dynamic, 1.0, lengths=lengths) + (logdet * real).sum(1)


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
