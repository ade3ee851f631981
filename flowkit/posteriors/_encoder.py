"""An encoder of what a sequence's frames have in common."""

import torch
from torch import Tensor, nn

from flowkit._padding import (
    at_least_float32,
    batch_statistics,
    fill_padding,
    map_real_frames,
    optional_mask,
)
from flowkit._random import standard_normal, uniform
from flowkit.posteriors._product import diagonal_gaussian, product_of_gaussians


class AggregatedPosterior:
    r"""Each frame's Gaussian :math:`q(f \mid x_t)`, and their product :math:`q(f \mid x_{1:T})`.

    Args:
        loc: The frames' means, ``(B, T, F)``.
        scale: Their standard deviations, ``(B, T, F)``.
        lengths: ``(B,)``, the real frames.

    Attributes:
        frames: A diagonal Gaussian with batch shape ``(B, T)``; the standard normal on padding.
        aggregate: A diagonal Gaussian with batch shape ``(B,)``.

    Example:
        >>> AggregatedPosterior(torch.zeros(1, 4, 1), torch.ones(1, 4, 1)).aggregate.stddev
        tensor([[0.5000]])
    """

    def __init__(self, loc: Tensor, scale: Tensor, *, lengths: Tensor | None = None) -> None:
        self.aggregate = product_of_gaussians(loc, scale, lengths=lengths)
        self._mask = optional_mask(loc, lengths)
        self.frames = diagonal_gaussian(
            fill_padding(loc, self._mask), fill_padding(scale, self._mask, 1.0)
        )

    def rsample_shuffled(self, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw once from each real frame's posterior, and permute the draws within each row.

        A flow that is given this ``(B, T, F)`` as its context must explain each frame by what
        another frame says of the sequence, so only what they share is of use (Simon et al. 2024).
        """
        loc, scale = self.frames.base_dist.loc, self.frames.base_dist.scale
        noise = standard_normal(loc.shape, loc, generator)
        keys = uniform(loc.shape[:2], loc, generator)
        order = fill_padding(keys, self._mask, 2.0).argsort(1)
        draws = (loc + scale * noise).gather(1, order[..., None].expand_as(loc))
        return fill_padding(draws, self._mask)


class AggregatedEncoder(nn.Module):
    r"""Encode each frame alone, and multiply the Gaussians (Simon et al. 2024).

    .. math:: q(f \mid x_{1:T}) \propto \prod_t \mathcal N\big(f; \mu(x_t), \sigma^2(x_t)\big)

    Args:
        net: Maps ``(..., D)`` to ``(..., 2F)``: the mean, and then the log-variance. It is called
            on real frames alone, so it never sees padding. One with a batch normalisation makes a
            GPU wait for the count of those frames.

    Example:
        >>> posterior = AggregatedEncoder(nn.Linear(16, 2 * 3))(torch.randn(8, 20, 16))
        >>> posterior.aggregate.mean.shape, posterior.rsample_shuffled().shape
        (torch.Size([8, 3]), torch.Size([8, 20, 3]))
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> AggregatedPosterior:
        """Encode sequences ``(B, T, D)``, of which ``lengths`` ``(B,)`` frames are real."""
        if x.ndim < 3:
            raise ValueError(
                f"expected sequences of shape (B, T, D), got {tuple(x.shape)}; add the missing axis"
            )
        mask = optional_mask(x, lengths)
        alone = batch_statistics(self.net) is not None
        (outputs,) = map_real_frames(self._of_frames, mask, x, alone=alone)
        loc, log_variance = outputs.chunk(2, -1)
        return AggregatedPosterior(loc, (0.5 * log_variance).exp(), lengths=lengths)

    def _of_frames(self, frames: Tensor) -> tuple[Tensor]:
        outputs = at_least_float32(self.net(frames))
        if outputs.ndim != 2 or outputs.shape[1] % 2:
            raise ValueError(
                f"expected the net to give (N, 2F), a mean and a log-variance for each frame, "
                f"got {tuple(outputs.shape)}"
            )
        return (outputs,)
