"""Decoding images and animations to what a viewer shows."""

import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from flowkit_examples.data.cache import Header
from flowkit_examples.data.damage import (
    CUT_SHORT,
    DECODING_ERRORS,
    Damaged,
    check_start,
    unrecognised,
)
from flowkit_examples.data.limits import PIXELS
from flowkit_examples.data.listing import IMAGES
from flowkit_examples.data.read.framing import Framing, Page
from flowkit_examples.data.read.levels import image_of, levels_of, over_black

# Pillow goes by content, and would hand a PostScript file named x.png to Ghostscript.
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "WEBP", "GIF", "AVIF")

_PILLOW_SETTINGS = threading.RLock()


@contextmanager
def _lenient() -> Iterator[None]:
    """Pillow warns of odd metadata, and its own limit is under a modern phone's photograph."""
    with _PILLOW_SETTINGS, warnings.catch_warnings(action="ignore"):
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@_lenient()
def probe(path: Path, framing: Framing) -> Header:
    """The size on screen and the number of frames; one channel if the file can hold only grey."""
    with _open(path) as image:
        # A PGM may state its white, and Pillow then stretches that to 65535.
        stretched = image.format == "PPM" and image.mode != "F" and image.tile[0][0] != "raw"
        if (deep := _deep_values(image, path)) is not None and stretched:
            deep |= 65535
        width, height = image.size
        # A PNG may have its EXIF after the pixels, so it is asked for only where a turn matters.
        if width != height and len(set(framing.size)) != 1:
            with suppress(*DECODING_ERRORS):  # Broken metadata does not harm the picture.
                turn = image.getexif().get(ExifTags.Base.Orientation)
                if turn in (5, 6, 7, 8) and "exif" in image.info:
                    width, height = height, width
        levels = () if deep is None or deep.itemsize == 1 else levels_of(path, [deep])
        return Header(
            (1 if _is_grey(image) else 3, height, width), len(_frame_numbers(image)), levels
        )


def is_stack(path: Path) -> bool:
    with _open(path) as image:
        return len(_frame_numbers(image)) > 1


def pages(path: Path, framing: Framing, start: int = 0) -> Iterator[Page]:
    with _open(path) as image:
        factor = framing.reduction(*image.size)
        image.draft(None, (image.width // factor, image.height // factor))
        for number in _frame_numbers(image)[start:]:
            image.seek(number)
            PIXELS.check(path, image.height * image.width)
            deep = _deep_values(image, path)
            image.load()
            page = image if deep is None else image_of(deep, framing.whites)
            if deep is not None:
                page.info = {k: v for k, v in image.info.items() if k != "transparency"}
            ms = image.info.get("duration", 0 if image.format == "GIF" else None)
            # Browsers lengthen a delay of 10 ms or less.
            yield Page(page, as_shown, None if ms is None else ms / 1000 if ms > 10 else 0.1)


@_lenient()
def as_shown(page: Image.Image) -> Image.Image:
    """The page upright and in sRGB, as L or RGB, with alpha if it has any."""
    mode = ("L" if _is_grey(page) else "RGB") + ("A" if page.has_transparency_data else "")
    image = page.convert("CMYK" if page.mode == "CMYK" else mode)
    if "exif" in image.info:
        with suppress(*DECODING_ERRORS, TypeError):
            ImageOps.exif_transpose(image, in_place=True)
    profile = page.info.get("icc_profile")
    if profile and not _is_grey(image) and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


class _Gif(io.BufferedReader):
    """Pillow takes the end of the file for a GIF's trailer, which it reads as one byte."""

    def read(self, size: int | None = -1) -> bytes:
        if not (content := super().read(size)) and size == 1:
            raise Damaged(CUT_SHORT)
        return content


@contextmanager
def _open(path: Path) -> Iterator[ImageFile.ImageFile]:
    with path.open("rb") as plain:
        file = _Gif(plain.raw) if check_start(plain) == b"GIF8" else plain
        try:
            with _lenient():
                image = Image.open(file, formats=_FORMATS)
            PIXELS.check(path, image.height * image.width)
            yield image
        except UnidentifiedImageError as error:
            raise unrecognised(file, "an image", (*IMAGES, ".gif")) from error
        except (LookupError, TypeError, struct.error) as error:
            raise Damaged("the file is cut short, or a header in it is damaged") from error


def _frame_numbers(image: Image.Image) -> range:
    if image.format == "MPO":  # A camera's further pictures are previews and depth maps.
        return range(1)
    # An animated PNG may start with a picture that is shown only where animations are not.
    return range(1 if image.info.get("default_image") else 0, getattr(image, "n_frames", 1))


def _deep_values(image: Any, path: Path) -> np.ndarray | None:
    """``(H, W, 1 or 3)`` over black, if the image has more bits than Pillow's usual modes."""
    stored = image.tile[0].args if image.format == "PNG" and not image.is_animated else ""
    # Pillow keeps only the upper byte of 16-bit colour, and misreads the key of 2 and 4-bit grey.
    if stored in ("RGB;16B", "RGBA;16B", "LA;16B", "L;2", "L;4"):
        values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        return over_black(values) if values.shape[2] in (2, 4) else values
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    values = np.atleast_3d(np.asarray(image, np.float32 if image.mode == "F" else np.uint16))
    return np.where(values == image.info.get("transparency"), 0, values)


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        target = "RGBA" if mode == "RGBA" else "RGB"
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, target)
    except (ImageCms.PyCMSError, OSError):
        return None  # Viewers, too, pass over a profile that they cannot use.
