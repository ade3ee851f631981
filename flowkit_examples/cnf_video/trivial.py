"""Swaps that need no model: the simplest rivals of any that has one."""

from collections.abc import Callable

from torch import Tensor

from flowkit.flows import frame_mask
from flowkit_examples.cnf_video.data import Batch
from flowkit_examples.cnf_video.parts.padding import time_mean, time_median

SUMMARIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "first frames": lambda x, real: x[:, 0],
    "means": time_mean,
    "medians": time_median,
}


def trivial_swaps(looks: Batch, motions: Batch) -> dict[str, Tensor]:
    """Take a summary of each clip in ``motions`` from all its frames, and add that of ``looks``."""
    swaps, x = {}, motions[0]
    for name, summary in SUMMARIES.items():
        theirs, own = (summary(batch[0], frame_mask(*batch)) for batch in (looks, motions))
        swapped = x + (theirs - own)[:, None]
        swaps[name] = swapped.clamp(0, 1) if x.ndim == 5 else swapped
    return swaps
