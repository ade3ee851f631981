"""Decoding images, stacks of images and GIFs to what a viewer shows."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence, UnidentifiedImageError

from flowkit_examples.data.cache import Header, Writer
from flowkit_examples.data.limits import check_frames, check_pixels
from flowkit_examples.data.read.damage import DECODING_ERRORS, Damaged, check_complete
from flowkit_examples.data.read.framing import Framing, to_bytes
from flowkit_examples.data.read.timing import play

# Pillow goes by content, and would hand a PostScript file named x.png to Ghostscript.
_FORMATS = ("PNG", "JPEG", "TIFF", "PPM", "BMP", "WEBP", "GIF")

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_PILLOW_SETTINGS = threading.RLock()


def probe_image(path: Path) -> Header:
    """The size on screen and the number of pages; one channel if the file can hold only grey."""
    with _open(path) as image:
        width, height = image.size
        if _orientation(image) > 4:
            width, height = height, width
        check_frames(path, pages := _count_pages(image))
        return Header((1 if _is_grey(image) else 3, height, width), pages)


def has_colour(path: Path) -> bool:
    """Whether any pixel is not grey."""
    with _open(path) as image:
        image.draft(None, (256, 256))
        pages = (np.asarray(page.convert("RGB")) for page in _pages(image, path))
        return any((pixels != pixels[..., :1]).any() for pixels in pages)


def decode_image(path: Path, framing: Framing, out: Writer) -> None:
    """Add each page of the file to the current recording."""
    with _open(path) as image:
        factor = framing.reduction(image.height, image.width)
        image.draft(None, (image.width // factor, image.height // factor))
        for page in _pages(image, path):
            out.write(framing.fit(_as_shown(page))[None])


def decode_animation(path: Path, framing: Framing, fps: float | None, out: Writer) -> None:
    """Write a GIF, an animated PNG or WebP, or a TIFF stack as one recording."""
    with _open(path) as image:
        timed = image.format != "TIFF"
        if timed:
            shown = ((page, _delay(page)) for page in _pages(image, path))
            play(shown, lambda page: framing.fit(_as_shown(page)), fps, out)
    if not timed:
        decode_image(path, framing, out)
        out.end()


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    with path.open("rb") as file, _PILLOW_SETTINGS, warnings.catch_warnings():
        check_complete(file)
        # Pillow warns of odd metadata, and its own limit is under a modern phone's photograph.
        warnings.simplefilter("ignore")
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with Image.open(file, formats=_FORMATS) as image:
                check_pixels(path, image.height, image.width)
                yield image
        except UnidentifiedImageError as error:
            raise Damaged("not an image, or its header is damaged") from error
        except (KeyError, TypeError) as error:  # Pillow's answer to a TIFF with tags missing.
            raise Damaged(f"its header is damaged: {error}") from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _count_pages(image: Image.Image) -> int:
    # The further pictures in a camera's JPEG are previews and depth maps.
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def _pages(image: Image.Image, path: Path) -> Iterator[Image.Image]:
    for page in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
        check_pixels(path, page.height, page.width)
        yield page


def _delay(page: Image.Image) -> float:
    page.load()  # WebP tells a frame's delay only once it is decoded.
    milliseconds = page.info.get("duration", 0)
    return milliseconds / 1000 if milliseconds > 10 else 0.1  # As browsers do.


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied; Pillow turns a TIFF by itself."""
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except DECODING_ERRORS:
        return 1  # Broken metadata does not harm the picture.
    return orientation if orientation in _TURNS else 1


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def _as_shown(page: Image.Image) -> Image.Image:
    """The page upright and in sRGB, as L or RGB, with alpha if it has any."""
    page.load()
    turn = _TURNS.get(_orientation(page))
    image = page if turn is None else page.transpose(turn)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not np.isfinite(values).all():
            raise Damaged("it holds NaN or infinite values")
        white = (
            65535
            if image.mode != "F"
            else next((w for w in (1, 255) if values.max() <= 1.5 * w), 65535)
        )
        return Image.fromarray(to_bytes(values, white))
    profile = image.info.get("icc_profile")
    if image.mode != "CMYK":
        mode = "L" if _is_grey(image) else "RGB"
        image = image.convert(mode + "A" if image.has_transparency_data else mode)
    if profile and not _is_grey(image) and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        target = "RGBA" if mode == "RGBA" else "RGB"
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, target)
    except (ImageCms.PyCMSError, OSError):
        return None  # Viewers, too, pass over a profile that they cannot use.
