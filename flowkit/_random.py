"""Random draws that take a generator."""

import torch
from torch import Tensor


def sample_gaussian(
    loc: Tensor, scale: float | Tensor = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    r"""Draw :math:`\mu + \sigma \epsilon`, as ``Normal.rsample`` would if it took a generator.

    Args:
        loc: The means, which give the draw its dtype and device.
        scale: The standard deviations: a number, or a tensor that broadcasts with ``loc``.
        generator: The source of the noise. One on the CPU gives the same noise on every device.

    Example:
        >>> q = torch.distributions.Normal(torch.zeros(8, 2), torch.ones(8, 2))
        >>> sample_gaussian(q.mean, q.stddev, generator=torch.Generator().manual_seed(0)).shape
        torch.Size([8, 2])
    """
    if isinstance(scale, Tensor):
        loc, scale = torch.broadcast_tensors(loc, scale)
    return loc + scale * standard_normal(loc.shape, loc, generator)


def standard_normal(
    shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Draw noise of ``like``'s dtype where the generator lives, and send it to ``like``."""
    if generator is None:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    noise = torch.randn(shape, dtype=like.dtype, device=generator.device, generator=generator)
    return noise.to(like.device, non_blocking=noise.is_cpu)


def uniform(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Likewise draw from [0, 1), in the default dtype."""
    if generator is None:
        return torch.rand(shape, device=like.device)
    draws = torch.rand(shape, device=generator.device, generator=generator)
    return draws.to(like.device, non_blocking=draws.is_cpu)
