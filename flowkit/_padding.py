"""Right-padded batches of sequences."""

import torch
from torch import Tensor


def frame_mask(x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Mark the real frames of right-padded sequences ``(B, T, ...)``, as booleans ``(B, T)``.

    Args:
        x: The sequences, which give the mask its shape and device.
        lengths: ``(B,)`` integers from 0 to T, on any device, or None if every frame is real.

    Example:
        >>> frame_mask(torch.zeros(2, 3, 8), torch.tensor([1, 3])).tolist()
        [[True, False, False], [True, True, True]]
    """
    if x.ndim < 2:
        raise ValueError(f"expected sequences (B, T, ...) with lengths, got {tuple(x.shape)}")
    batch, frames = x.shape[:2]
    if lengths is None:
        return x.new_ones((batch, frames), dtype=torch.bool)
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch,):
        raise ValueError(
            f"expected lengths of shape ({batch},), got {tuple(lengths.shape)}; give one a row"
        )
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise ValueError(f"expected integer lengths, got {lengths.dtype}; count the real frames")
    lengths = lengths.long()
    valid = ((lengths >= 0) & (lengths <= frames)).all()
    if not can_read(lengths):
        torch._assert_async(valid, "expected lengths from 0 to the number of frames")
    elif not valid:
        raise ValueError(
            f"expected lengths from 0 to {frames}, got {lengths.tolist()}; "
            "count only the real frames of this chunk"
        )
    lengths = lengths.to(x.device, non_blocking=lengths.is_cpu)
    return torch.arange(frames, device=x.device) < lengths[:, None]


def optional_mask(x: Tensor, lengths: Tensor | None) -> Tensor | None:
    """:func:`frame_mask`, or None without lengths, which spares a full batch the masking."""
    return None if lengths is None else frame_mask(x, lengths)


def fill_padding(x: Tensor, mask: Tensor | None, value: float = 0.0) -> Tensor:
    """Replace the padding of ``(B, T, ...)``. Multiplying it by zero would let a NaN through.

    Args:
        x: The sequences.
        mask: ``(B, T)``, as :func:`frame_mask` gives it, or None if every frame is real.
        value: What the padding will hold.

    Example:
        >>> x = torch.tensor([[1.0, 2.0, torch.nan]])
        >>> fill_padding(x, frame_mask(x, torch.tensor([2])))
        tensor([[1., 2., 0.]])
    """
    if mask is None:
        return x
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)), x, value)


def can_read(x: Tensor) -> bool:
    """Whether Python may look at the values: not by stalling CUDA, and not in a traced graph."""
    if torch.compiler.is_compiling():
        return False
    return type(x) in (Tensor, torch.nn.Parameter) and not (x.is_cuda or x.is_meta)


def at_least_float32(x: Tensor) -> Tensor:
    """Widen half precision, whose sums of many terms are too coarse for log-densities."""
    return x if x.dtype == torch.float64 else x.float()
