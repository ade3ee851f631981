"""Sorting and averaging the real frames of right-padded clips."""

import torch
from torch import Tensor

from flowkit_examples.training.loop import Loss


def reordered(x: Tensor, keys: Tensor, real: Tensor) -> Tensor:
    """Sort the real frames of ``(B, T, D)`` by keys below 2. The padding stays at the end."""
    order = keys.masked_fill(~real, 2).argsort(dim=1, stable=True)
    return x.gather(1, order[..., None].expand_as(x))


def time_mean(x: Tensor, real: Tensor) -> Tensor:
    """Average the real frames of ``(B, T, ...)``, whose padding must be finite."""
    weights = real.view(*real.shape, *[1] * (x.ndim - 2)).to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1)


def time_median(x: Tensor, real: Tensor) -> Tensor:
    """The lower median of the real frames of ``(B, T, ...)``."""
    padding = ~real.view(*real.shape, *[1] * (x.ndim - 2))
    return x.masked_fill(padding, torch.nan).nanmedian(1).values


def per_frame(total: Tensor, real: Tensor, **terms: Tensor) -> Loss:
    """Turn a loss that is a mean over clips into the mean over their real frames."""
    return Loss(total * len(real) / real.sum(), real.sum(), **terms)
