"""The exponential of small affine generators."""

import torch
from torch import Tensor

from flowkit.spatial._checks import largest

# The first term left out, at a norm of 1, is below the rounding error.
_TERMS = {torch.float32: 11, torch.float64: 19}


def affine_exp(generator: Tensor) -> Tensor:
    """exp of ``(B, n + 1, n + 1)`` matrices whose last row is zero, by scaling and squaring."""
    norm = generator.detach()[:, :, :-1].abs().sum(2).amax(1)
    halvings = norm.log2().ceil().clamp(0, 100)[:, None, None]
    scaled = generator * torch.exp2(-halvings)
    identity = torch.eye(generator.shape[1], dtype=generator.dtype, device=generator.device)
    result = identity.expand_as(generator)
    for k in range(_TERMS[generator.dtype], 0, -1):
        result = torch.baddbmm(identity, scaled, result, alpha=1 / k)
    for k in range(int(largest(halvings))):
        result = torch.where(halvings > k, result @ result, result)
    return result
