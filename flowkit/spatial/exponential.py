"""The exponential of small affine generators.

``torch.linalg.matrix_exp`` is slow on small matrices, and in float32 its gradient is wrong when the
gradient that comes to it is large.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from flowkit.spatial._checks import largest, uncompiled

# The Taylor series in groups of four terms. At a norm of 1, what is left out is below rounding.
_GROUPS = {
    dtype: [[1 / math.factorial(4 * group + k) for k in range(4)] for group in range(groups)]
    for dtype, groups in ((torch.float32, 3), (torch.float64, 5))
}


@uncompiled
def affine_exp(generator: Tensor) -> Tensor:
    """The top rows of exp [[G, g], [0, 0]], for ``generator`` = [G | g] of shape ``(B, n, n + 1)``.

    This is scaling and squaring around the series, which is summed as by Paterson and Stockmeyer.
    """
    # Each matrix is halved only as often as it needs, and the shift has no part in that.
    norm = generator.detach()[:, :, :-1].abs().sum(2, keepdim=True).amax(1, keepdim=True)
    x, squarings = pad(generator, (0, 0, 0, 1)), 0
    if largest(norm) > 1:
        halvings = norm.log2().ceil().clamp(0, 100)
        x, squarings = x * torch.exp2(-halvings), int(largest(halvings))
    x2 = x.bmm(x)
    x4 = x2.bmm(x2)
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device).expand_as(x)
    powers = torch.stack([identity, x, x2, x2.bmm(x)])
    *groups, result = (x.new_tensor(_GROUPS[x.dtype]) @ powers.flatten(1)).unflatten(1, x.shape)
    for group in reversed(groups):
        result = group.baddbmm(x4, result)
    for k in range(squarings):
        result = torch.where(halvings > k, result.bmm(result), result)
    return result[:, :-1]
