"""The product of Gaussian experts."""

import torch
from torch import Tensor
from torch.distributions import Independent, Normal

from flowkit._padding import at_least_float32, fill_padding, optional_mask


def diagonal_gaussian(loc: Tensor, scale: Tensor) -> Independent:
    # Unvalidated, so that a NaN reaches the training loop, which can name its term.
    return Independent(Normal(loc, scale, validate_args=False), 1, validate_args=False)


def product_of_gaussians(
    loc: Tensor, scale: Tensor, *, lengths: Tensor | None = None
) -> Independent:
    r"""Multiply the frames' Gaussians into one for each sequence (Bouchacourt et al. 2018).

    .. math:: \sigma^{-2} = \sum_t \sigma_t^{-2}, \qquad \mu = \sigma^2 \sum_t \mu_t / \sigma_t^2

    It works from :math:`\log \sigma_t`, so a very sure expert does not overflow. To count a prior
    as an expert, add it as a frame. A row with no real frame gets the standard normal.

    Args:
        loc: The means, ``(B, T, F)``.
        scale: The standard deviations, ``(B, T, F)``.
        lengths: ``(B,)``, the real frames.

    Returns:
        A diagonal Gaussian with batch shape ``(B,)``.

    Example:
        >>> q = product_of_gaussians(torch.tensor([[[0.0], [2]]]), torch.tensor([[[1.0], [2]]]))
        >>> q.mean, q.variance
        (tensor([[0.4000]]), tensor([[0.8000]]))
    """
    if loc.ndim != 3 or loc.shape != scale.shape:
        raise ValueError(
            f"expected loc and scale of one shape (B, T, F), got {tuple(loc.shape)} and "
            f"{tuple(scale.shape)}"
        )
    mask = optional_mask(loc, lengths)
    loc, scale = at_least_float32(loc), at_least_float32(scale)
    if loc.shape[1] == 0:
        return diagonal_gaussian(loc.sum(1), scale.prod(1))
    loc, log_precision = fill_padding(loc, mask), -2 * fill_padding(scale, mask, 1.0).log()
    if mask is not None:
        # The first frame always counts: where it is padding, it now holds the standard normal.
        experts = mask | (torch.arange(mask.shape[1], device=mask.device) == 0)
        log_precision = fill_padding(log_precision, experts, -torch.inf)
    mean = (log_precision.softmax(1) * loc).sum(1)
    return diagonal_gaussian(mean, (-0.5 * log_precision.logsumexp(1)).exp())
