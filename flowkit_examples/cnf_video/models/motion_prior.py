"""Densities over finished dynamic codes, for sampling and for scoring frames."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows import LSTMFlow, frame_mask
from flowkit.losses import gaussian_log_likelihood
from flowkit.posteriors import sample_gaussian
from flowkit_examples.training.loop import Loss


def white_log_prob(codes: Tensor) -> Tensor:
    """The standard normal's log-density of each frame of ``(B, T, D)``."""
    each = gaussian_log_likelihood(torch.zeros_like(codes).flatten(0, 1), codes.flatten(0, 1), 1.0)
    return each.view(codes.shape[:2])


class WhitePrior(nn.Module):
    """The paper's: every λ is standard normal."""

    def frame_log_prob(self, codes: Tensor) -> Tensor:
        return white_log_prob(codes)

    def extend(self, past: Tensor, frames: int, generator: torch.Generator | None) -> Tensor:
        """Add sampled frames to codes ``(B, T, D)``, where T may be 0."""
        noise = sample_gaussian(
            past.new_zeros(len(past), frames, past.shape[2]), 1.0, generator=generator
        )
        return torch.cat([past, noise], 1)


class MotionPrior(WhitePrior):
    """A flow over λ, which stay correlated in time: white noise would decode to jitter."""

    # Clean codes lie on a thin surface, where a density would be unbounded.
    NOISE = 0.03
    # What the flow cannot predict it spreads over every direction, which would show as shaking. So
    # once two frames have set a place and a velocity, later noise is drawn narrower.
    TEMPERATURE = 0.6
    # The chance that a frame has nothing to do with its past. Without it, the frames after an odd
    # one, and every frame of an unfamiliar motion, would score as badly as the odd one itself.
    FRESH_START = 1e-4
    # Four standard deviations of the norm of a standard normal.
    MARGIN = 2.8

    def __init__(self, features: int) -> None:
        super().__init__()
        self.flow = LSTMFlow(features, layers=2, hidden_features=64)

    def loss(
        self, codes: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        noisy = sample_gaussian(codes, self.NOISE, generator=generator)
        log_likelihood = self.flow.log_prob(noisy, lengths=lengths)
        real = frame_mask(codes, lengths)
        return Loss.per_frame(-log_likelihood.mean(), real, log_likelihood=log_likelihood)

    def frame_log_prob(self, codes: Tensor) -> Tensor:
        """Score each frame under a mixture of this flow and the standard normal."""
        predicted = self.flow.frame_log_prob(codes)[0] + math.log1p(-self.FRESH_START)
        fresh = super().frame_log_prob(codes)
        return predicted.logaddexp(fresh + math.log(self.FRESH_START))

    def extend(self, past: Tensor, frames: int, generator: torch.Generator | None) -> Tensor:
        times = past.shape[1] + torch.arange(frames, device=past.device)
        heat = torch.where(times < 2, 1.0, self.TEMPERATURE)[:, None].to(past.dtype)
        _, state = self.flow.frame_log_prob(past)
        future = self.flow.sample(frames, state=state, temperature=heat, generator=generator)
        # Beyond the length of its clips the flow may drift to where no λ lies, and frames melt.
        norms = F.pad(past[:, -1:].norm(dim=2, keepdim=True), (0, 0, 0, 1)).amax(1, keepdim=True)
        most = norms.clamp(min=past.shape[2] ** 0.5 + self.MARGIN)
        future = future * (most / future.norm(dim=2, keepdim=True)).clamp(max=1)
        return torch.cat([past, future], 1)
