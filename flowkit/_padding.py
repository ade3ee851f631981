"""Right-padded batches of sequences."""

import torch
from torch import Tensor


def frame_mask(x: Tensor, lengths: Tensor | None) -> Tensor | None:
    """Mark the real frames of ``x``, ``(B, T, ...)``, in a ``(B, T)`` mask; None if all are."""
    if lengths is None:
        return None
    if x.ndim < 2:
        raise ValueError(f"expected sequences (B, T, ...) with lengths, got {tuple(x.shape)}")
    batch, frames = x.shape[:2]
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch,):
        raise ValueError(
            f"expected lengths of shape ({batch},), got {tuple(lengths.shape)}; give one a row"
        )
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise ValueError(f"expected integer lengths, got {lengths.dtype}; count the real frames")
    lengths = lengths.long()
    if ((lengths < 0) | (lengths > frames)).any():
        raise ValueError(
            f"expected lengths from 0 to {frames}, got {lengths.tolist()}; "
            "count only the real frames of this chunk"
        )
    return torch.arange(frames, device=x.device) < lengths.to(x.device)[:, None]


def fill_padding(x: Tensor, mask: Tensor | None, value: float = 0.0) -> Tensor:
    """Replace the padding. Multiplying it by zero would let a NaN through."""
    if mask is None:
        return x
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)), x, value)


def at_least_float32(x: Tensor) -> Tensor:
    """Widen half precision, whose sums of many terms are too coarse for log-densities."""
    return x if x.dtype == torch.float64 else x.float()
