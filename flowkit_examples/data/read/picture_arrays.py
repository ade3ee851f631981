"""Decoding arrays of pictures, and telling from a shape and its motion which axis is which."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from flowkit_examples.data.cache import Header, Writer, blocks
from flowkit_examples.data.limits import FRAMES, PIXELS
from flowkit_examples.data.read.array import (
    StoredArray,
    arranged,
    check_axes,
    main_array,
    stored_arrays,
)
from flowkit_examples.data.read.framing import Framing, Page
from flowkit_examples.data.read.levels import image_of, levels_of, out_of_range, to_bytes
from flowkit_examples.errors import InputError

_CLIPS = ("THW", "THWC", "TCHW", "NTHW", "NTHWC", "NTCHW", "NCTHW")
_IMAGES = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")


def probe(path: Path, framing: Framing) -> Header:
    arrays, frames, shapes = stored_arrays(path), 0, []
    for stored in arrays:
        axes = dict(zip(_layout(stored, framing), stored.shape, strict=True))
        PIXELS.check(path, axes["H"] * axes["W"])
        FRAMES.check(path, stored.longest(axes.get("N" if framing.still else "T", 1)))
        frames += axes.get("N", 1) * axes.get("T", 1)
        shapes.append((3 if axes.get("C", 1) > 2 else 1, axes["H"], axes["W"]))
    channels, heights, widths = zip(*shapes, strict=True)
    levels = levels_of(path, (values for stored in arrays for values in stored.values()))
    for _, dtype, peak, _ in levels:
        if peak > (1.5 * 255 if "float" in dtype else 65535):
            raise out_of_range(path, f"values up to {peak:.3g}")
    return Header((max(channels), min(heights), min(widths)), frames, levels, note=arrays[0].note)


@lru_cache(maxsize=1)
def _opened(path: Path, *_version: int) -> list[tuple[StoredArray, np.ndarray]]:
    """Pictures are asked for one by one, and an .npz must not be unpacked again for each."""
    return [(stored, stored.mapped()) for stored in stored_arrays(path)]


def pages(path: Path, framing: Framing, start: int = 0) -> Iterator[Page]:
    status = path.stat()
    for stored, array in _opened(path.absolute(), status.st_mtime_ns, status.st_size):
        images = arranged(array, _layout(stored, framing), "NHWC")
        yield from (_page(to_bytes(values, framing.whites)) for values in images[start:])
        start = max(0, start - len(images))


def decode(path: Path, framing: Framing, out: Writer) -> None:
    for stored in stored_arrays(path):
        array, axes = stored.mapped(), _layout(stored, framing)
        if framing.still:
            recordings = iter([(stored.label, arranged(array, axes, "NHWC"))])
        else:
            if not framing.layout and (axes := _order_in_time(stored, array, axes))[:2] == "TN":
                out.notes.append(f"time seems to come first, so it is read as --layout {axes}")
            recordings = stored.recordings(arranged(array, axes, "NTHWC"), "N" in axes)
        for suffix, frames in recordings:
            for block in (to_bytes(values, framing.whites) for values in blocks(frames)):
                if block.shape[1:] == (*framing.size, framing.channels):
                    out.write(block.transpose(0, 3, 1, 2))
                else:
                    for values in block:
                        out.write(framing.fit(_page(values))[None])
            out.end(suffix)


def holds_pictures(path: Path, alone: bool = False) -> bool | None:
    """Whether an array file looks like frames rather than vectors; None if it cannot be read."""
    if (stored := main_array(path)) is None:
        return None
    if len(stored.shape) != 3:
        return len(stored.shape) > 3
    _, height, width = stored.shape
    if stored.dtype.kind in "bu":
        return width > 4
    # Three axes of floats are (T, H, W), a skeleton's (T, joints, 3), or a whole set's (N, T, D).
    one_recording = stored.offsets is not None or not alone
    return min(height, width) >= 16 and (one_recording or height == width)


def _page(values: np.ndarray) -> Page:
    return Page(values, partial(image_of, whites={}))


def _layout(stored: StoredArray, framing: Framing) -> str:
    """The layout that was given, or else the only usual one that fits the shape.

    Whether N or T comes first does not show in a shape: `_order_in_time` settles that.
    """
    if framing.layout is not None:
        return check_axes(stored, framing.layout)
    known = _IMAGES if framing.still else [k for k in _CLIPS if not (stored.offsets and "N" in k)]
    sizes = {
        k: dict(zip(k, stored.shape, strict=True)) for k in known if len(k) == len(stored.shape)
    }
    # Alpha is expected only on the last axis; four of anything elsewhere are frames or clips.
    fits = [k for k in sizes if sizes[k].get("C", 1) in ((1, 3, 4) if k[-1] == "C" else (1, 3))]
    # Pictures 4 pixels wide or less are likelier to be channels, or a skeleton's coordinates.
    if max(stored.shape[-2:], default=0) > 4:
        fits = [k for k in fits if min(sizes[k]["H"], sizes[k]["W"]) > 4 or "C" in k]
        fits = [k for k in fits if min(sizes[k]["H"], sizes[k]["W"]) > 4] or fits
    if not framing.still or stored.shape[:1] == (1,):
        fits = [k for k in fits if "C" in k] or fits
    if len(fits) > 1:
        raise _ambiguous(stored, fits)
    if not fits:
        raise InputError(
            f"{stored.path}: expected an array laid out as one of {', '.join(known)} with 1, 3 or "
            f"4 channels, got shape {stored.shape}; name its axes with --layout"
        )
    return fits[0]


def _order_in_time(stored: StoredArray, array: np.ndarray, layout: str) -> str:
    """``layout``, with N and T exchanged if the pictures show that time comes first.

    Along time, neighbours are more alike than frames far apart. Sorted clips can be so too, so time
    is put first only where it is also the shorter axis, as in Moving MNIST.
    """
    if not layout.startswith("NT") or 1 in stored.shape[:2]:
        return layout
    exchanged = "TN" + layout[2:]
    sample = _thumbnails(arranged(array, layout, "NTHWC"))
    first, second = _is_smooth(sample), _is_smooth(sample.swapaxes(0, 1))
    first_shorter = stored.shape[0] < stored.shape[1]
    if first and not second and first_shorter:
        return exchanged
    # With a channel axis, clips come first by every convention.
    if "C" in layout or (second and not first) or (first == second and not first_shorter):
        return layout
    raise _ambiguous(stored, (layout, exchanged))


def _thumbnails(clips: np.ndarray) -> np.ndarray:
    """Up to 16 by 16 frames, each averaged to about 4 by 4 pixels so that fast motion is smooth."""
    step = max(1, min(clips.shape[2:4]) // 32)
    sample = clips[:16, :16, : 256 * step : step, : 256 * step : step]
    for axis in (2, 3):
        parts = np.array_split(sample, min(4, sample.shape[axis]), axis)
        sample = np.stack([part.mean(axis, dtype=np.float32) for part in parts], axis)
    return sample


def _is_smooth(sample: np.ndarray) -> bool:
    # For unrelated pictures, the mean square step is twice the variance.
    return bool(np.square(np.diff(sample, axis=0)).mean() <= 1.2 * sample.var(0, ddof=1).mean())


def _ambiguous(stored: StoredArray, layouts: Iterable[str]) -> InputError:
    return InputError(
        f"{stored.path}: the axes of shape {stored.shape} are ambiguous; pass "
        + " or ".join(f"--layout {layout}" for layout in layouts)
        + " (N clips or images, T time, C channels, H height, W width)"
    )
