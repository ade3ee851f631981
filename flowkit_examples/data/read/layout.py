"""Which axis of an array is which: N clips or images, T time, C channels, H, W, and D features."""

from collections.abc import Iterable

import numpy as np

from flowkit_examples.data.read.array import StoredArray
from flowkit_examples.errors import InputError

_CLIPS = ("THW", "THWC", "TCHW", "NTHW", "NTHWC", "NTCHW", "NCTHW")
_IMAGES = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")


def given_layout(layout: str | None, allowed: str, needed: str) -> str | None:
    """The user's ``--layout`` in capitals, once its letters are known to make sense."""
    if layout is None:
        return None
    letters = layout.upper()
    repeated = any(letters.count(letter) > 1 for letter in letters if letter != "D")
    if repeated or not set(needed) <= set(letters) <= set(allowed):
        raise InputError(
            f"expected --layout to name each axis by one of the letters {allowed}, "
            f"with {' and '.join(needed)} among them, got {layout!r}"
        )
    return letters


def check_axes(stored: StoredArray, layout: str) -> str:
    """``layout``, once it is known to suit the array."""
    if len(layout) != len(stored.shape):
        problem = f"{len(layout)} axes"
    elif dict(zip(layout, stored.shape, strict=True)).get("C", 1) > 4:
        problem = "1 to 4 channels"
    elif stored.offsets and (layout[0] != "T" or "N" in layout):
        problem = "no offsets"
    else:
        return layout
    raise InputError(
        f"{stored.path}: expected {problem} for --layout {layout}, got shape {stored.shape}"
    )


def picture_layout(stored: StoredArray, layout: str | None, still: bool) -> str:
    """The layout that was given, or else the only usual one that fits the shape.

    Whether N or T comes first does not show in a shape: `order_in_time` settles that.
    """
    if layout is not None:
        return check_axes(stored, layout)
    known = _IMAGES if still else tuple(k for k in _CLIPS if not (stored.offsets and "N" in k))
    sizes = {
        k: dict(zip(k, stored.shape, strict=True)) for k in known if len(k) == len(stored.shape)
    }
    # Alpha is expected only on the last axis; four of anything elsewhere are frames or clips.
    fits = [k for k in sizes if sizes[k].get("C", 1) in ((1, 3, 4) if k[-1] == "C" else (1, 3))]
    # Pictures 4 pixels wide or less are likelier to be channels, or a skeleton's coordinates.
    if max(stored.shape[-2:], default=0) > 4:
        fits = [k for k in fits if min(sizes[k]["H"], sizes[k]["W"]) > 4 or "C" in k]
        fits = [k for k in fits if min(sizes[k]["H"], sizes[k]["W"]) > 4] or fits
    if not still or stored.shape[:1] == (1,):
        fits = [k for k in fits if "C" in k] or fits
    if len(fits) > 1:
        raise _ambiguous(stored, fits)
    if not fits:
        raise InputError(
            f"{stored.path}: expected an array laid out as one of {', '.join(known)} with 1, 3 or "
            f"4 channels, got shape {stored.shape}; name its axes with --layout"
        )
    return fits[0]


def order_in_time(stored: StoredArray, array: np.ndarray, layout: str) -> str:
    """``layout``, with N and T exchanged if the pictures show that time comes first.

    Along time, neighbours are more alike than frames far apart. Sorted clips can be so too, so time
    is put first only where it is also the shorter axis, as in Moving MNIST.
    """
    if not layout.startswith("NT") or 1 in array.shape[:2]:
        return layout
    exchanged = "TN" + layout[2:]
    sample = _thumbnails(arranged(array, layout, "NTHWC"))
    first, second = _is_smooth(sample), _is_smooth(sample.swapaxes(0, 1))
    first_shorter = array.shape[0] < array.shape[1]
    if first and not second and first_shorter:
        return exchanged
    # With a channel axis, clips come first by every convention.
    if "C" in layout or (second and not first) or (first == second and not first_shorter):
        return layout
    raise _ambiguous(stored, (layout, exchanged))


def arranged(array: np.ndarray, layout: str, target: str) -> np.ndarray:
    """A view with the axes in the order of ``target``; those that the array lacks have size 1."""
    layout += (missing := "".join(letter for letter in target if letter not in layout))
    order = sorted(range(len(layout)), key=lambda axis: target.index(layout[axis]))
    return array[(..., *[None] * len(missing))].transpose(order)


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
