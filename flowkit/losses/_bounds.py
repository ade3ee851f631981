"""Lower bounds on the evidence, assembled from their terms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Elbo(NamedTuple):
    """What :func:`elbo` returns. Only ``loss`` is weighted and averaged.

    Example:
        >>> elbo(torch.tensor([-3.0]), torch.tensor([1.0])).kls
        (tensor([1.]),)
    """

    loss: Tensor
    """The scalar to minimise."""
    bound: Tensor
    """The log-likelihood less every KL, ``(B,)``."""
    log_likelihood: Tensor
    """``(B,)``, as it was given."""
    kls: tuple[Tensor, ...]
    """Each ``(B,)``, as they were given."""


def elbo(
    log_likelihood: Tensor,
    *kls: Tensor,
    alpha: float = 1.0,
    beta: float | Sequence[float] = 1.0,
) -> Elbo:
    r"""Join a log-likelihood and KL terms (Kingma and Welling 2014; Higgins et al. 2017).

    .. math:: \mathrm{loss} = \frac1B \sum_b \Big(-\alpha \log p(x_b \mid z_b)
              + \sum_i \beta_i \mathrm{KL}_{i,b}\Big)

    ``bound`` is a true bound only when the likelihood was conditioned on a sample of the
    distribution whose KL is paid. The shuffled objective of Simon et al. (2024) is not one.

    Args:
        log_likelihood: ``(B,)``.
        kls: Each ``(B,)``.
        alpha: The likelihood's weight.
        beta: One weight for all the KLs, or one for each.

    Example:
        >>> result = elbo(torch.tensor([-50.0]), torch.tensor([2.0]), beta=4.0)
        >>> result.loss, result.bound
        (tensor(58.), tensor([-52.]))
    """
    shapes = [tuple(term.shape) for term in (log_likelihood, *kls)]
    if log_likelihood.ndim != 1 or len(set(shapes)) > 1:
        raise ValueError(
            f"expected every term of shape (B,), got {shapes}; sum each over its other axes"
        )
    betas = beta if isinstance(beta, Sequence) else [beta] * len(kls)
    if len(betas) != len(kls):
        raise ValueError(f"expected one beta, or one for each of {len(kls)} KLs, got {len(betas)}")
    loss, bound = -alpha * log_likelihood, log_likelihood
    for weight, term in zip(betas, kls, strict=True):
        loss, bound = loss + weight * term, bound - term
    return Elbo(loss.mean(), bound, log_likelihood, kls)


def importance_weighted_bound(log_weights: Tensor) -> Tensor:
    r"""Estimate :math:`\log p(x)` from :math:`K` samples (Burda et al. 2016).

    .. math:: \log \frac1K \sum_k w_k, \qquad w_k = \frac{p(x, z_k)}{q(z_k \mid x)}

    Args:
        log_weights: ``(K, B)``.

    Example:
        >>> importance_weighted_bound(torch.tensor([[1.0], [3.0]]).log()).exp()
        tensor([2.])
    """
    if log_weights.ndim != 2 or len(log_weights) == 0:
        raise ValueError(
            f"expected log_weights of shape (K, B) with K > 0, got {tuple(log_weights.shape)}; "
            "the samples come first"
        )
    return torch.logsumexp(log_weights, 0) - math.log(len(log_weights))
