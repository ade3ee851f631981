"""Finding which value stands for white in pictures that are not plain bytes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from flowkit_examples.data.damage import Damaged
from flowkit_examples.errors import InputError

Whites = Mapping[str, float]
"""The value that stands for white, by the name of a type."""

_MOST_BITS = 33


class Levels(NamedTuple):
    """How bright the values of a file are."""

    path: Path
    dtype: str
    peak: float
    """The greatest value, or for bytes any that rules out a mask."""
    counts: np.ndarray
    """How many values above 0 need 0 bits before the point, how many 1 bit, and so on."""


def levels_of(path: Path, pieces: Iterable[np.ndarray]) -> tuple[Levels, ...]:
    """The levels of a file's values, if it has any."""
    dtype, low, high, counts = "", math.inf, -math.inf, np.zeros(_MOST_BITS + 1, int)
    for values in pieces:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise Damaged("it holds NaN or infinite values")
        dtype = values.dtype.name
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        if values.itemsize > 1:
            bits = np.frexp(values[values > 0])[1].clip(0, _MOST_BITS)
            counts += np.bincount(bits, minlength=len(counts))
        elif dtype == "uint8" and high > 1:
            break
    # Resampling leaves values a little outside their range.
    if low < -0.25 * max(high, min(255, _white_level(dtype, high))):
        raise out_of_range(path, f"values from {low:.3g} to {high:.3g}")
    return (Levels(path, dtype, high, counts),) if dtype else ()


def whites_of(files: Sequence[Levels], given: Whites) -> tuple[Whites, list[str]]:
    """One white for all the files of each type, at least the given one, and what to say of it."""
    whites, notes = dict(given), []
    for dtype in dict.fromkeys(file.dtype for file in files):
        alike, least = [file for file in files if file.dtype == dtype], given.get(dtype, 0)
        path, _, peak, _ = max(alike, key=lambda file: file.peak)
        bits, strays = _strays(np.sum([file.counts for file in alike], axis=0))
        white = _white_level(dtype, peak)
        whites[dtype] = max(least, _white_level(dtype, 2**bits - 1) if strays else white)
        if whites[dtype] < white:
            notes.append(
                f"{whites[dtype]:g} is taken as white, and so are {strays} stray {dtype} values of "
                f"up to {peak:g}, as in {path}"
            )
        elif white > least and "float" in dtype and 1.5 < peak < 8:  # All but black.
            raise out_of_range(path, f"values up to {peak:.3g}")
        elif white > least and (least or white not in (1, 255, 65535)):
            notes.append(f"{white:g} is taken as white, since {dtype} values reach {peak:g}")
    return whites, notes


def to_bytes(values: np.ndarray, whites: Whites) -> np.ndarray:
    """Levels from black to white as the nearest of 0 to 255."""
    white = whites.get(values.dtype.name, 65535)
    if values.dtype == np.uint8 and white == 255:
        return values
    return np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


def image_of(values: np.ndarray, whites: Whites) -> Image.Image:
    """A picture's values ``(H, W, C)``, of any depth, as an image."""
    if (
        values.shape[2] == 3
        and values.dtype.name == "uint16"
        and whites.get("uint16", 65535) == 65535
    ):
        values = (values >> 8).astype(np.uint8)  # The same bytes as Pillow gives.
    elif values.dtype != np.uint8:
        values = to_bytes(values, whites)
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def over_black(values: np.ndarray) -> np.ndarray:
    """Values ``(H, W, C)`` without their last channel, which is alpha."""
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    shown = values[..., :-1] * (values[..., -1:] / opaque)
    return (np.rint(shown) if opaque == 255 else shown).astype(values.dtype)


def out_of_range(path: Path, got: str) -> InputError:
    return InputError(
        f"{path}: expected pixels from 0 to 1, from 0 to 255, or whole numbers up to 65535, "
        f"got {got}; rescale them"
    )


def _strays(counts: np.ndarray) -> tuple[int, int]:
    """The bits that all values need but a few far above the rest, and how many those are.

    Hot and saturated pixels stand alone, with an empty octave under them. Highlights do not.
    """
    above = counts.sum() - counts.cumsum()
    few = max(counts.sum() / 1000, min(3, counts.sum() / 50))  # Three make one pixel in colour.
    bits = int(np.argmax((above[:-1] <= few) & (counts[1:] == 0)))
    return bits, int(above[bits]) if above[bits] <= few else 0


def _white_level(dtype: str, peak: float) -> float:
    """The least usual white, of 1 to 16 bits, that covers a value."""
    if "float" in dtype and peak <= 1.5 * 255:
        return 1 if peak <= 1.5 else 255
    return next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if peak < 2**bits), peak)
