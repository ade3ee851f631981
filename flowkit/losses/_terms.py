"""Likelihoods, divergences and penalties, one value for each batch item."""

import inspect
import math
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
)

from flowkit._padding import at_least_float32, fill_padding, frame_mask, optional_mask
from flowkit._random import standard_normal

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Density(Protocol):
    def log_prob(self, value: Tensor, /) -> Tensor: ...


def bernoulli_log_likelihood(logits: Tensor, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    r"""Score targets in [0, 1] under independent Bernoulli variables.

    .. math:: \sum_i x_i \log \sigma(l_i) + (1 - x_i) \log \sigma(-l_i)

    Args:
        logits: ``(B, ...)``, before the sigmoid, so that saturation keeps its gradient.
        x: The targets, of the same shape.
        lengths: ``(B,)``, the real frames along the second axis.

    Example:
        >>> bernoulli_log_likelihood(torch.tensor([[100.0]]), torch.tensor([[0.0]]))
        tensor([-100.])
    """
    _check_same_shape(logits=logits, x=x)
    mask = optional_mask(x, lengths)
    logits = at_least_float32(fill_padding(logits, mask))
    x = fill_padding(x, mask).to(logits.dtype)
    return -_total(F.binary_cross_entropy_with_logits(logits, x, reduction="none"), mask)


def gaussian_log_likelihood(
    mean: Tensor, x: Tensor, scale: float | Tensor = 1.0, *, lengths: Tensor | None = None
) -> Tensor:
    r"""Score targets under independent Gaussians, with the normalising constant.

    .. math:: -\sum_i \frac{(x_i - \mu_i)^2}{2 \sigma_i^2} + \log \sigma_i + \frac12 \log 2\pi

    Args:
        mean: ``(B, ...)``.
        x: The targets, of the same shape.
        scale: The standard deviation: a number, or a tensor that broadcasts to ``x``.
        lengths: ``(B,)``, the real frames along the second axis.

    Example:
        >>> gaussian_log_likelihood(torch.zeros(1, 3, 4, 4), torch.full((1, 3, 4, 4), 0.5))
        tensor([-50.1090])
    """
    _check_same_shape(mean=mean, x=x)
    mask = optional_mask(x, lengths)
    residual = at_least_float32(fill_padding(x, mask)) - fill_padding(mean, mask)
    if isinstance(scale, Tensor):
        scale = fill_padding(at_least_float32(scale).expand_as(x), mask, 1.0)
        log_scale: float | Tensor = scale.log()
    elif scale > 0:
        log_scale = math.log(scale)
    else:
        raise ValueError(f"expected a positive scale (a standard deviation), got {scale}")
    return -_total(0.5 * (residual / scale).square() + (log_scale + _HALF_LOG_2PI), mask)


def kl(
    q: Distribution,
    p: Density,
    *,
    lengths: Tensor | None = None,
    context: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    r"""Compute :math:`\mathrm{KL}(q \parallel p) = \mathbb{E}_q[\log q(z) - \log p(z)]`.

    It is exact when ``p`` is Gaussian. Otherwise it is an unbiased estimate from one draw
    :math:`z = \mu + \sigma \epsilon`. Both work from :math:`\log \sigma`, so gradients stay finite
    however sure ``q`` is.

    Args:
        q: A diagonal Gaussian: ``Normal`` or ``Independent(Normal)``, with the batch first.
        p: Anything with ``log_prob``, such as a :class:`~flowkit.flows.FlowPrior`.
        lengths: ``(B,)``, the real frames of a ``q`` over ``(B, T, ...)``. Then ``p`` must score
            each frame, or take ``lengths`` itself, as a :class:`~flowkit.flows.SequenceFlow` does.
        context: The second argument of a conditional ``p``'s ``log_prob``.
        generator: The source of the draw.

    Example:
        >>> kl(Normal(torch.ones(1, 2), torch.full((1, 2), 0.5)), Normal(0.0, 1.0))
        tensor([1.6363])
    """
    normal, prior = _unwrap(q), _unwrap(p)
    if not isinstance(normal, Normal):
        raise TypeError(f"expected q to be Normal or Independent(Normal), got {q}")
    if context is not None and isinstance(p, Distribution):
        raise TypeError(
            f"expected no context for a {type(p).__name__}, which is already conditioned; "
            "pass a context only with a module such as FlowPrior"
        )
    mask = optional_mask(normal.loc, lengths)
    loc = fill_padding(at_least_float32(normal.loc), mask)
    scale = fill_padding(at_least_float32(normal.scale), mask, 1.0)
    log_scale = scale.log()
    if isinstance(prior, Normal):
        if torch.broadcast_shapes(loc.shape, prior.loc.shape) != loc.shape:
            raise ValueError(
                f"expected a prior that broadcasts to {tuple(loc.shape)}, "
                f"got {tuple(prior.loc.shape)}; q carries the batch"
            )
        prior_loc, prior_scale = prior.loc, prior.scale
        if mask is not None and prior_loc.ndim:  # A prior for each frame has padding too.
            prior_loc = fill_padding(prior_loc.expand_as(loc), mask)
            prior_scale = fill_padding(prior_scale.expand_as(loc), mask, 1.0)
        log_ratio = log_scale - prior_scale.log()
        distance = (loc - prior_loc) / prior_scale
        return _total(0.5 * (torch.expm1(2 * log_ratio) + distance.square()) - log_ratio, mask)
    if isinstance(prior, MultivariateNormal | LowRankMultivariateNormal):
        precision = prior.precision_matrix.diagonal(dim1=-2, dim2=-1)
        spread = 0.5 * (precision * scale.square() - 1) - log_scale - _HALF_LOG_2PI
        return _total(spread, mask) - _log_prob(prior, loc, None, lengths)
    noise = standard_normal(loc.shape, loc, generator)
    log_q = -0.5 * noise.square() - log_scale - _HALF_LOG_2PI
    return _total(log_q, mask) - _log_prob(p, loc + scale * noise, context, lengths)


def _log_prob(p: Any, z: Tensor, context: Tensor | None, lengths: Tensor | None) -> Tensor:
    """Sum the log-density of each row's real frames."""
    given = [] if context is None else [context]
    if lengths is None:
        return _total(p.log_prob(z, *given))
    if "lengths" in inspect.signature(p.log_prob).parameters and not _is_of_frames(p, z):
        return p.log_prob(z, *given, lengths=lengths)
    mask = frame_mask(z, lengths)
    given = [fill_padding(c, mask if c.ndim > 2 else mask.any(1, True)) for c in given]
    log_p = p.log_prob(z, *given)
    if log_p.ndim < 2:
        raise ValueError(
            f"expected p to score each frame, as {tuple(mask.shape)}, or to take lengths, "
            f"got scores of shape {tuple(log_p.shape)}, which count the padding"
        )
    return _total(log_p, mask)


def _is_of_frames(p: Any, z: Tensor) -> bool:
    return isinstance(p, Distribution) and len(p.event_shape) < z.ndim - 1


def agreement_penalty(
    loc: Tensor, scale: Tensor, target: Tensor, *, lengths: Tensor | None = None
) -> Tensor:
    r"""Charge each frame's posterior for straying from its sequence's.

    .. math:: \sum_t \frac{\lVert \mu_t - \mu \rVert^2}{2 \sigma_t^2}

    A KL that is paid on the aggregate alone lets frames disagree for free, so what moves leaks
    into the static code. This term is flowkit's addition to Simon et al. (2024).

    Args:
        loc: The frames' means, ``(B, T, F)``.
        scale: Their standard deviations, ``(B, T, F)``.
        target: The aggregate's mean, ``(B, F)``.
        lengths: ``(B,)``, the real frames.

    Example:
        >>> loc = torch.tensor([[[0.0], [2.0]]])
        >>> agreement_penalty(loc, torch.ones(1, 2, 1), loc.mean(1))
        tensor([1.])
    """
    _check_same_shape(loc=loc, scale=scale)
    if loc.ndim < 2 or target.shape != loc.shape[:1] + loc.shape[2:]:
        raise ValueError(
            f"expected loc (B, T, F) and target (B, F), got {tuple(loc.shape)} and "
            f"{tuple(target.shape)}; the target has no time axis"
        )
    mask = optional_mask(loc, lengths)
    offset = at_least_float32(fill_padding(loc, mask)) - target[:, None]
    return 0.5 * _total((offset / fill_padding(scale, mask, 1.0)).square(), mask)


def _total(terms: Tensor, mask: Tensor | None = None) -> Tensor:
    terms = fill_padding(terms, mask)
    return terms.flatten(1).sum(1) if terms.ndim > 1 else terms


def _unwrap(distribution: Any) -> Any:
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def _check_same_shape(**tensors: Tensor) -> None:
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"expected {' and '.join(tensors)} of one shape, got {shapes[0]} and {shapes[1]}; "
            "expand one if you mean to broadcast"
        )
