"""A static code f, and a flow given f to the dynamic codes λ, with two ways to train them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from flowkit.flows import FlowPrior, frame_mask
from flowkit.losses import agreement_penalty, elbo, gaussian_log_likelihood, kl, warmup
from flowkit.posteriors import AggregatedEncoder, sample_gaussian
from flowkit_examples.cnf_video.parts.layers import conditional_flow
from flowkit_examples.cnf_video.parts.look import LookEncoder, look_net
from flowkit_examples.cnf_video.parts.padding import per_frame, time_mean, time_median
from flowkit_examples.cnf_video.parts.priors import white_log_prob
from flowkit_examples.cnf_video.parts.rhythm import RhythmPrior
from flowkit_examples.cnf_video.parts.whitening import Whitening
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.training.loop import Loss

_CYCLE_NOISE = 0.2  # So that a swap cannot pass by a detail that only the look encoder sees.


class StaticDynamicFlow(nn.Module):
    """The paper's figure 3. A subclass says what f is, and gives the loss."""

    def __init__(
        self, features: int, recipe: Recipe, placed: int, static_encoder: nn.Module
    ) -> None:
        super().__init__()
        self.features, self.recipe, self.static_encoder = features, recipe, static_encoder
        self.flow = conditional_flow(features, recipe, placed)
        self.prior = FlowPrior(recipe.static, layers=2)
        self.whitening: Whitening | None = None
        if recipe.whiten:  # It has a stage of its own, after this model's.
            self.whitening = Whitening(features, recipe.static, placed).requires_grad_(False)

    def posterior(self, x: Tensor, lengths: Tensor | None) -> Distribution:
        """q(f | x), a diagonal Gaussian."""
        raise NotImplementedError

    def steady_static(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """An f that one odd frame cannot move: the median of the frames' own estimates."""
        raise NotImplementedError

    def initialize(self, x: Tensor, lengths: Tensor | None, generator: torch.Generator) -> None:
        noisy = sample_gaussian(x, self.recipe.noise, generator=generator)
        self.flow.initialize(noisy, self.posterior(x, lengths).mean, lengths=lengths)

    def encode(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        static = self.posterior(x, lengths).mean
        dynamic = self.flow.encode(x, static, lengths=lengths)
        return static, self.whitening.encode(
            dynamic, static, lengths
        ) if self.whitening else dynamic

    def decode(self, static: Tensor, dynamic: Tensor, lengths: Tensor | None) -> Tensor:
        dynamic = self.whitening.decode(dynamic, static, lengths) if self.whitening else dynamic
        return self.flow.decode(dynamic, static, lengths=lengths)

    def with_logdet(
        self, x: Tensor, static: Tensor, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """λ given f, and each frame's log-determinant."""
        dynamic, logdet, _ = self.flow.transform.forward_frames(x, static, lengths=lengths)
        if not self.whitening:
            return dynamic, logdet
        white, further = self.whitening(dynamic, static)
        return white, logdet + further

    def bound(self, x: Tensor, lengths: Tensor | None, generator: torch.Generator) -> Tensor:
        """A true ELBO of the noisy latents, ``(B,)``, from one sample of the posterior."""
        q = self.posterior(x, lengths)
        static = sample_gaussian(q.mean, q.stddev, generator=generator)
        noisy = sample_gaussian(x, self.recipe.noise, generator=generator)
        log_likelihood = self._evidence(noisy, static, lengths, generator)
        return elbo(log_likelihood, kl(q, self.prior, generator=generator)).bound

    def _evidence(
        self, x: Tensor, static: Tensor, lengths: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        """log p(x | f), or a bound on it."""
        return self.flow.log_prob(x, static, lengths=lengths)


class ContrastedFlow(StaticDynamicFlow):
    """f is a look that was learned before the flow, and is frozen here.

    It still says a little about the action, and a flow takes out of λ whatever f says. So training
    blurs f, and charges a swap for changing the motion or for missing the look.
    """

    static_encoder: LookEncoder

    def __init__(self, features: int, recipe: Recipe, placed: int = 0) -> None:
        super().__init__(features, recipe, placed, LookEncoder(features, recipe.static, placed))
        self.radius = math.sqrt(recipe.static)  # Each number of f is then about 1 in size.

    def posterior(self, x: Tensor, lengths: Tensor | None) -> Distribution:
        static = self.radius * self.static_encoder(x, lengths)
        blur = self.radius * max(self.recipe.blur, 1e-3) * self.static_encoder.scatter
        return Normal(static, blur.expand_as(static), validate_args=False)

    def steady_static(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        looks = self.static_encoder.frames(x)
        return self.radius * F.normalize(time_median(looks, frame_mask(x, lengths)))

    def loss(
        self,
        x: Tensor,
        lengths: Tensor | None,
        same_look: Tensor,
        *,
        progress: float,
        generator: torch.Generator,
    ) -> Loss:
        """Explain windows ``x`` by the f of other frames, ``(B, N, D)``, that share their look."""
        q, real = self.posterior(same_look, None), frame_mask(x, lengths)
        static = sample_gaussian(q.mean, q.stddev, generator=generator)
        noisy = sample_gaussian(x, self.recipe.noise, generator=generator)
        dynamic, logdet, _ = self.flow.transform.forward_frames(noisy, static)
        log_likelihood = time_mean(logdet + white_log_prob(dynamic), real)
        static_kl = kl(q, self.prior, generator=generator)  # Only the prior learns from it.

        donors = q.mean.roll(1, 0)
        swapped = self.flow.decode(dynamic, donors)
        change = swapped - noisy
        unevenness = time_mean((change - time_mean(change, real)[:, None]).square().sum(-1), real)
        looks = self.static_encoder.frames(
            sample_gaussian(swapped, _CYCLE_NOISE, generator=generator)
        )
        look_error = 1 - (time_mean(looks, real) * donors).sum(1) / self.radius

        penalties = self.recipe.evenness * unevenness + self.recipe.cycle * look_error
        return Loss(
            (penalties - log_likelihood + self.recipe.beta * static_kl / real.sum(1)).mean(),
            log_likelihood=log_likelihood,
            static_kl=static_kl,
            unevenness=unevenness,
            look_error=look_error,
        )


class ShuffledFlow(StaticDynamicFlow):
    """The paper's training: f is a product of each frame's Gaussian, and learns with the flow."""

    static_encoder: AggregatedEncoder

    def __init__(
        self, features: int, recipe: Recipe, placed: int = 0, of_sound: bool = False
    ) -> None:
        net = look_net(features, 2 * recipe.static, placed)
        net[-1].get_parameter("bias").data[recipe.static :] = -4.0  # Scales start at e^-2.
        super().__init__(features, recipe, placed, AggregatedEncoder(net))
        with_rhythm = recipe.rhythm and not recipe.paper_loss
        self.rhythm = RhythmPrior(features, 128, of_sound) if with_rhythm else None

    def posterior(self, x: Tensor, lengths: Tensor | None) -> Distribution:
        return self.static_encoder(x, lengths=lengths).aggregate

    def steady_static(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        estimates = self.static_encoder(x, lengths=lengths).frames.mean
        return time_median(estimates, frame_mask(x, lengths))

    def loss(
        self, x: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        """The paper's equation 12, with the rhythm and the agreement penalty, for each frame."""
        posterior = self.static_encoder(x, lengths=lengths)
        shuffled = posterior.rsample_shuffled(generator=generator)
        noisy = sample_gaussian(x, self.recipe.noise, generator=generator)
        log_likelihood = self._log_likelihood(noisy, shuffled, lengths, generator)
        static_kl = kl(posterior.aggregate, self.prior, generator=generator)
        frames, mean = posterior.frames.base_dist, posterior.aggregate.mean
        disagreement = agreement_penalty(frames.loc, frames.scale, mean, lengths=lengths)
        # Brought in from the start, the penalty empties f before it has learned shape and size.
        gamma = self.recipe.agreement * warmup(progress, start=0.3, duration=0.4, power=2)
        gamma *= not self.recipe.paper_loss
        objective = elbo(log_likelihood, static_kl, disagreement, beta=(self.recipe.beta, gamma))
        return per_frame(
            objective.loss,
            frame_mask(x, lengths),
            log_likelihood=log_likelihood,
            static_kl=static_kl,
            disagreement=disagreement,
        )

    def _evidence(
        self, x: Tensor, static: Tensor, lengths: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        price = 0 if self.rhythm is None else self.rhythm.price(x, frame_mask(x, lengths))
        return self._log_likelihood(x, static, lengths, generator) - price

    def _log_likelihood(
        self, x: Tensor, static: Tensor, lengths: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        if self.rhythm is None:
            return self.flow.log_prob(x, static, lengths=lengths)
        real = frame_mask(x, lengths)
        mean = self.rhythm(x, real, generator)
        # The layers are causal, so the padding changes no real frame, and needs no packed LSTM.
        dynamic, logdet, _ = self.flow.transform.forward_frames(x, static)
        return gaussian_log_likelihood(mean, dynamic, 1.0, lengths=lengths) + (logdet * real).sum(1)
