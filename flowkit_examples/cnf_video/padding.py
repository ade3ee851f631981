"""The real frames of right-padded clips."""

import torch
from torch import Tensor


def real_frames(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Mark the frames of ``(B, T, ...)`` that are not padding, as ``(B, T)``."""
    if lengths is None:
        return x.new_ones(x.shape[:2], dtype=torch.bool)
    lengths = torch.as_tensor(lengths, device=x.device)
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"expected lengths of shape ({len(x)},), got {tuple(lengths.shape)}")
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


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
