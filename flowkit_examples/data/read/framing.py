"""Bringing pictures of any size and rate to the frames that a model sees."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, get_args

import numpy as np
from PIL import Image

from flowkit_examples.data.cache import Writer
from flowkit_examples.data.flags import Crop
from flowkit_examples.data.limits import MAX_FPS, MIN_FPS, SIDE
from flowkit_examples.data.read.levels import Whites
from flowkit_examples.errors import InputError

Box = tuple[float, float, float, float]

# Decoders may shrink a picture by their own cheap means, down to this many times the frame.
_HEADROOM = 3
# Matroska rounds time stamps to the millisecond.
_SLACK = 6e-4


class Page(NamedTuple):
    """One picture of a file of any kind. It is good until the next is asked for."""

    stored: Any
    show: Callable[[Any], Image.Image]
    """Gives what is stored upright, as grey or sRGB, with alpha if it has any."""
    seconds: float | None = None
    """How long it stays on screen, if the file has a clock."""
    recording: str = ""
    """What to add to the file's name, where that holds several recordings."""
    size: tuple[int, int] | None = None
    """Its width and height on screen, where pixels may not be square."""

    def image(self) -> Image.Image:
        """The picture, laid over black."""
        if (image := self.show(self.stored)).mode not in ("LA", "RGBA"):
            return image
        background = Image.new(image.mode[:-1], image.size)
        background.paste(image, mask=image)
        return background


@dataclass(frozen=True)
class Framing:
    """What the user asked for. The size, channels and whites are settled once files are seen."""

    still: bool
    whites: Whites
    crop: str = "pad"
    channels: int | None = None
    layout: str | None = None
    enlarge: bool = True
    fps: float | None = None
    size: tuple[int, ...] = ()
    longest: int = 0

    def checked(self, size: int | tuple[int, int] | None, longest: int | None = None) -> "Framing":
        """With these sizes. No crop is the commonest shape, with bars for any other."""
        if self.channels not in (None, 1, 3):
            raise InputError(f"expected 1 or 3 channels, got {self.channels}")
        if self.fps is not None and not MIN_FPS <= self.fps <= MAX_FPS:
            raise InputError(f"expected --fps to be from {MIN_FPS} to {MAX_FPS}, got {self.fps}")
        if self.crop not in get_args(Crop):
            raise InputError(f"expected --crop to be one of {get_args(Crop)}, got {self.crop!r}")
        if self.crop == "none" and isinstance(size, Integral):
            size, longest = None, size
        crop = "pad" if self.crop == "none" else self.crop
        return replace(self, crop=crop, size=_sides(size), longest=max(_sides(longest), default=0))

    def spare(self, height: float, width: float) -> float:
        """How many times larger than needed a picture is; under 1, it has to be enlarged."""
        return (max if self.crop == "pad" else min)(height / self.size[0], width / self.size[1])

    def reduction(self, *sides: int) -> int:
        """The factor by which a decoder may shrink a picture, however it is turned afterwards."""
        return max(1, min(sides) // (_HEADROOM * max(self.size))) if self.size else 1

    def fit(self, page: Page) -> np.ndarray:
        """The picture as uint8 ``(C, H, W)``."""
        image, (height, width) = page.image(), self.size
        part, (left, top, right, bottom) = self._boxes(image.size, page.size or image.size)
        image = image.resize(
            (right - left, bottom - top), Image.Resampling.BICUBIC, part, _HEADROOM
        )
        image = image.crop((-left, -top, width - left, height - top))
        pixels = np.asarray(image.convert("L" if self.channels == 1 else "RGB"))
        return np.atleast_3d(pixels).transpose(2, 0, 1)

    def box(self, size: tuple[int, int]) -> Box:
        """The left, top, right and bottom of what `fit` shows of a picture, bars included."""
        part, (left, top, right, bottom) = self._boxes(size, size)
        if self.crop != "pad":
            return part
        x, y = size[0] / (right - left), size[1] / (bottom - top)
        return -left * x, -top * y, (self.size[1] - left) * x, (self.size[0] - top) * y

    def _boxes(self, stored: tuple[int, int], shown: tuple[int, int]) -> tuple[Any, Any]:
        """The part of a picture that is kept, and the part of the frame that it fills."""
        excess = shown[0] / shown[1] * self.size[0] / self.size[1]  # Above 1 if it is the wider.
        part = _centred(stored, 1 / excess if self.crop == "center" else 1)
        return part, _centred(self.size[::-1], excess if self.crop == "pad" else 1)

    def play(self, pages: Iterable[Page], suffix: str, out: Writer) -> None:
        """Write one recording: the page on screen at each tick, or with no rate each page once."""
        durations: Counter[float] = Counter()
        clock, ticks, fps = 0.0, 0, self.fps
        for page in pages:
            due = ticks + 1
            if page.seconds:
                durations[round(page.seconds, 6)] += 1
                clock += page.seconds
                due = max(1, math.ceil((clock - _SLACK) * fps)) if fps else due
            if due > ticks:
                pixels = self.fit(page)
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
                out.notes.append("the frame rate varies; without --fps, each frame is read once")
        elif ticks == 1 < durations.total():
            out.notes.append(f"--fps {fps:g} leaves only its first frame")
        out.end(suffix, fps if durations else None)


def _sides(size: int | tuple[int, int] | None) -> tuple[int, ...]:
    if size is None:
        return ()
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(s, Integral) and 1 <= s <= SIDE.most for s in sides):
        raise InputError(f"expected --size to be from 1 to {SIDE.most} pixels a side, got {size}")
    return tuple(map(int, sides))


def _centred(size: tuple[int, ...], widening: float) -> tuple[int, int, int, int]:
    """The largest centred box whose aspect is ``widening`` times that of ``size``."""
    width = max(1, round(size[0] * min(1, widening)))
    height = max(1, round(size[1] / max(1, widening)))
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height
