"""A clip's look, learned as what its most unlike frames still have in common."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows import frame_mask
from flowkit.posteriors import sample_gaussian
from flowkit_examples.cnf_video.parts.padding import time_mean
from flowkit_examples.training.loop import Loss
from flowkit_examples.training.networks import mlp

CANDIDATES = 16
"""A frame is paired with the least like it of this many."""

_TEMPERATURE = 0.4
# On the latents, so that a clip cannot be known by a detail. More hides a person's build.
_NOISE = 0.05


def look_net(features: int, outputs: int, placed: int) -> nn.Sequential:
    """An MLP that does not see the first ``placed`` latents: a place is no part of a look."""
    net = mlp(features - placed, 128, 128, outputs)
    return net.insert(0, nn.ZeroPad1d((-placed, 0))) if placed else net


class LookEncoder(nn.Module):
    """Maps each frame's latent to a unit vector, and a clip to the direction of their mean."""

    scatter: Tensor
    """How far the frames of one clip lie from their mean, along one axis."""

    def __init__(self, features: int, width: int, placed: int = 0) -> None:
        super().__init__()
        self.net = look_net(features, width, placed)
        self.register_buffer("scatter", torch.ones(()))

    def frames(self, x: Tensor) -> Tensor:
        return F.normalize(self.net(x).to(x.dtype), dim=-1)

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        return F.normalize(time_mean(self.frames(x), frame_mask(x, lengths)))

    def loss(
        self, frames: Tensor, candidates: Tensor, *, progress: float, generator: torch.Generator
    ) -> Loss:
        """Find each of ``(B, D)`` among the others, from one of ``(B, N, D)`` that share its look.

        Frames that are alike also share what is being done, so the farthest one is taken.
        """
        farthest = (candidates - frames[:, None]).norm(dim=-1).argmax(1)
        pairs = torch.stack([frames, candidates.take_along_dim(farthest[:, None, None], 1)[:, 0]])
        first, second = self.frames(sample_gaussian(pairs, _NOISE, generator=generator))
        error = -(first @ second.T / _TEMPERATURE).log_softmax(1).diagonal()
        return Loss(error.mean(), contrast=error)

    @torch.no_grad()
    def calibrate(self, x: Tensor, lengths: Tensor | None) -> None:
        looks, real = self.frames(x), frame_mask(x, lengths)
        offsets = (looks - time_mean(looks, real)[:, None])[real]
        self.scatter.copy_(offsets.square().mean().sqrt().clamp(min=1e-3))
