"""Bringing pictures of any size and shape to the one frame that a model sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from PIL import Image

from flowkit_examples.data.limits import MAX_SIDE
from flowkit_examples.errors import InputError

CROPS = ("center", "pad", "stretch")

# Decoders may shrink a picture by their own cheap means, down to this many times the frame.
_HEADROOM = 3


def frame_size(size: int | tuple[int, int]) -> tuple[int, int]:
    """``size`` as a checked height and width."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(s, Integral) and 1 <= s <= MAX_SIDE for s in sides):
        raise InputError(f"expected --size to be from 1 to {MAX_SIDE} pixels a side, got {size}")
    return int(sides[0]), int(sides[1])


@dataclass(frozen=True)
class Framing:
    """The shape of a frame, and how a picture of another shape gets into it."""

    channels: int
    height: int
    width: int
    crop: str

    def spare(self, height: float, width: float) -> float:
        """How many times larger than needed a picture is; under 1, it has to be enlarged."""
        return (max if self.crop == "pad" else min)(height / self.height, width / self.width)

    def reduction(self, height: int, width: int) -> int:
        """The factor by which a decoder may shrink a picture, however it is turned afterwards."""
        return max(1, min(height, width) // (_HEADROOM * max(self.height, self.width)))

    def fit(self, image: Image.Image, aspect: float | None = None) -> np.ndarray:
        """The picture as uint8 ``(C, H, W)``.

        Args:
            image: Grey or RGB, or either with alpha, which is laid over black.
            aspect: Width over height as a viewer shows it, if the pixels are not square.
        """
        if image.mode in ("LA", "RGBA"):
            background = Image.new(image.mode[:-1], image.size)
            background.paste(image, mask=image)
            image = background
        # Above 1 when the picture is wider than the frame.
        excess = (aspect or image.width / image.height) * self.height / self.width
        size, box = (self.width, self.height), (0, 0, *image.size)
        if self.crop == "center":
            box = _centred(image.size, 1 / excess)
        elif self.crop == "pad":
            left, top, right, bottom = _centred(size, excess)
            size = (right - left, bottom - top)
        image = image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=_HEADROOM)
        if self.crop == "pad":
            image = image.crop((-left, -top, self.width - left, self.height - top))
        pixels = np.asarray(image.convert("L" if self.channels == 1 else "RGB"))
        return np.atleast_3d(pixels).transpose(2, 0, 1)

    def fit_all(self, frames: np.ndarray) -> Iterator[np.ndarray]:
        """The same for uint8 ``(T, H, W, C)`` with 1 to 4 channels, in blocks of frames."""
        if frames.shape[1:] == (self.height, self.width, self.channels):
            yield frames.transpose(0, 3, 1, 2)
        else:
            for picture in frames[..., 0] if frames.shape[-1] == 1 else frames:
                yield self.fit(Image.fromarray(picture))[None]


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    """Levels from 0 to ``white`` as the nearest of 0 to 255."""
    if values.dtype == np.uint8 and white == 255:
        return values
    return np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


def _centred(size: tuple[int, int], widening: float) -> tuple[int, int, int, int]:
    """The largest centred box whose aspect is ``widening`` times that of ``size``."""
    width = max(1, round(size[0] * min(1, widening)))
    height = max(1, round(size[1] / max(1, widening)))
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height
