"""Decoding arrays of pictures, whatever their layout and type."""

import math
from pathlib import Path

import numpy as np

from flowkit_examples.data.cache import Header, Writer, blocks
from flowkit_examples.data.limits import check_frames, check_pixels
from flowkit_examples.data.read.array import StoredArray, stored_arrays
from flowkit_examples.data.read.damage import Damaged
from flowkit_examples.data.read.framing import Framing, to_bytes
from flowkit_examples.data.read.layout import arranged, order_in_time, picture_layout
from flowkit_examples.errors import InputError

# Resampling leaves floats a little outside their range.
_OVERSHOOT = 0.25


def probe_array(path: Path, layout: str | None, still: bool) -> Header:
    arrays, frames, shapes = stored_arrays(path), 0, []
    for stored in arrays:
        axes = dict(zip(picture_layout(stored, layout, still), stored.shape, strict=True))
        check_pixels(path, axes["H"], axes["W"])
        check_frames(path, stored.longest(axes.get("N" if still else "T", 1)))
        frames += axes.get("N", 1) * axes.get("T", 1)
        shapes.append((3 if axes.get("C", 1) > 2 else 1, axes["H"], axes["W"]))
    channels, heights, widths = zip(*shapes, strict=True)
    levels = (arrays[0].dtype.name, max(_peak(stored) for stored in arrays))
    return Header((max(channels), min(heights), min(widths)), frames, levels)


def white_level(path: Path, dtype: str, peak: float) -> int:
    """The value that stands for white among arrays of one type, whose greatest is in ``path``."""
    if "float" not in dtype:
        return next(white for white in (1, 255, 65535) if peak <= white)
    if 1 + _OVERSHOOT < peak < 8:  # Too high for one range, and all but black in the other.
        raise _out_of_range(path, f"values up to {peak:.3g}")
    return 1 if peak < 8 else 255


def decode_array(
    path: Path,
    layout: str | None,
    still: bool,
    whites: dict[str, int],
    framing: Framing,
    out: Writer,
) -> None:
    for stored in stored_arrays(path):
        array, axes = stored.mapped(), picture_layout(stored, layout, still)
        if still:
            images = arranged(array, axes, "NHWC")
            recordings = iter([(stored.label, images)])
        else:
            if layout is None and (axes := order_in_time(stored, array, axes)).startswith("TN"):
                out.note = f"time seems to come first, so it is read as --layout {axes}"
            recordings = stored.recordings(arranged(array, axes, "NTHWC"), "N" in axes)
        for suffix, frames in recordings:
            for block in blocks(frames):
                for fitted in framing.fit_all(to_bytes(block, whites[stored.dtype.name])):
                    out.write(fitted)
            out.end(suffix)


def _peak(stored: StoredArray) -> float:
    """The greatest value, or for bytes any that shows them to be more than a mask."""
    low, high = math.inf, -math.inf
    for values in stored.values():
        if stored.dtype.kind == "f" and not np.isfinite(values).all():
            raise Damaged("it holds NaN or infinite values")
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        if stored.dtype == np.uint8 and high > 1:
            return 255
    if stored.dtype.kind == "f":
        white = 1 if high < 8 else 255
        inside = -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * 255
    else:
        inside = low >= 0 and high <= 65535
    if not inside:
        raise _out_of_range(stored.path, f"values from {low:.3g} to {high:.3g}")
    return high


def _out_of_range(path: Path, got: str) -> InputError:
    return InputError(
        f"{path}: expected pixels from 0 to 1, from 0 to 255, or whole numbers up to 65535, "
        f"got {got}; rescale them"
    )
