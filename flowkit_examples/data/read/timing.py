"""Which frames a player shows at the ticks of a steady clock."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from flowkit_examples.data.cache import Writer

Frame = TypeVar("Frame")

# Matroska rounds time stamps to the millisecond.
_SLACK = 6e-4


def play(
    shown: Iterable[tuple[Frame, float]],
    convert: Callable[[Frame], np.ndarray],
    fps: float | None,
    out: Writer,
) -> None:
    """Write one recording: the frame on screen at each tick, or with no ``fps`` each frame once.

    Args:
        shown: Each frame, with the seconds for which it stays on screen.
        convert: Makes a frame an array. It is called only for those that are kept.
        fps: Ticks in a second.
        out: Where the frames go.
    """
    durations: Counter[float] = Counter()
    clock, ticks = 0.0, 0
    for frame, duration in shown:
        durations[round(duration, 6)] += 1
        clock += duration
        due = max(1, math.ceil((clock - _SLACK) * fps)) if fps else ticks + 1
        if due > ticks:
            pixels = convert(frame)
            out.write(np.broadcast_to(pixels, (due - ticks, *pixels.shape)))
            ticks = due
    if fps is None and durations:
        seconds, counts = np.array(sorted(durations.items())).T
        median = seconds[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
        usual = abs(seconds - median) <= 0.5 * median
        # The mean undoes the rounding of time stamps: 33, 33 and 34 ms are 30 frames a second.
        step = np.average(seconds[usual], weights=counts[usual])
        fps = round(1 / float(step), 3) if step > 0 else None
        if counts[~usual] @ np.maximum(seconds[~usual], median) > 0.05 * clock:
            out.note = "the frame rate varies; each frame is read once, unless --fps sets a rate"
    out.end(rate=fps)
