"""Scores of forecasts that are given as samples."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowkit._padding import at_least_float32
from flowkit.metrics._arrays import Values, as_array


def crps(samples: Values, truth: Values) -> Any:
    r"""Return the continuous ranked probability score of each value. Lower is better.

    .. math:: \frac1S \sum_i \lvert x_i - y \rvert - \frac1{2S^2} \sum_{ij} \lvert x_i - x_j \rvert

    This is the score of the samples' own distribution, in the data's units. For one sample it is
    the absolute error. See Gneiting and Raftery, "Strictly Proper Scoring Rules, Prediction, and
    Estimation", 2007.

    Args:
        samples: Shape ``(S, ...)``.
        truth: Shape ``(...)``. Where it is NaN, so is the score.

    Returns:
        Shape ``(...)``: a tensor, with gradients, if ``samples`` is one, and otherwise an array.

    Example:
        >>> crps(torch.tensor([[0.0, 5.0], [2.0, 5.0]]), torch.tensor([1.0, 2.0]))
        tensor([0.5000, 3.0000])
    """
    draws = _as_tensor(samples)
    target = _as_tensor(truth, like=draws)
    _check_shapes(draws.shape, target.shape)
    errors = (draws - target).movedim(0, -1).sort(-1).values
    count = errors.shape[-1]
    levels = (torch.arange(count, dtype=errors.dtype, device=errors.device) + 0.5) / count
    # The same sum as twice the mean pinball loss, whose terms are all positive.
    scores = 2 * (errors * torch.where(errors > 0, 1 - levels, -levels)).mean(-1)
    return scores if isinstance(samples, Tensor) else scores.numpy(force=True)


def coverage(samples: Values, truth: Values, level: float = 0.9) -> float:
    r"""Return the share of the truth that lies in the samples' central interval, ends included.

    The ends are NumPy's default quantiles, which lie a little inside the true ones: a perfect
    forecast scores about ``level * (S - 1) / (S + 1)``.

    Args:
        samples: Shape ``(S, ...)``.
        truth: Shape ``(...)``. To leave values out, pass ``samples[:, kept]`` and ``truth[kept]``.
        level: The interval's probability, above 0 and at most 1.

    Example:
        >>> coverage([[0, 0], [1, 1], [2, 2]], [1.5, 3.0])
        0.5
    """
    if not 0 < level <= 1:
        raise ValueError(f"expected a level above 0 and at most 1, such as 0.9, got {level}")
    draws, target = as_array(samples, "samples"), as_array(truth, "truth")
    _check_shapes(draws.shape, target.shape)
    if not target.size:
        raise ValueError(f"expected at least one true value, got shape {target.shape}")
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return float(np.mean((low <= target) & (target <= high)))


def _as_tensor(values: Values, like: Tensor | None = None) -> Tensor:
    if isinstance(values, Tensor):
        return at_least_float32(values).to(None if like is None else like.device)
    tensor = torch.from_numpy(np.array(values, dtype=np.float64))
    return tensor if like is None else tensor.to(like.dtype).to(like.device)


def _check_shapes(samples: tuple[int, ...], truth: tuple[int, ...]) -> None:
    if not samples or not samples[0] or samples[1:] != truth:
        raise ValueError(
            f"expected samples of shape (S, ...) with S > 0 and truth of shape (...), "
            f"got {tuple(samples)} and {tuple(truth)}; the samples come first"
        )
