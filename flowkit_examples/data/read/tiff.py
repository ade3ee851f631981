"""Finding the frames among a TIFF's pages, which may also be channels, previews and masks."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from flowkit_examples.data.cache import Header
from flowkit_examples.data.damage import CUT_SHORT, Damaged
from flowkit_examples.data.limits import FRAMES, PIXELS
from flowkit_examples.data.read.framing import Framing, Page
from flowkit_examples.data.read.image import as_shown
from flowkit_examples.data.read.levels import image_of, levels_of, over_black

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Pillow's names for the colour spaces that are neither grey nor RGB.
_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}


class _Frame(NamedTuple):
    recording: tuple[int, int]
    """Its position under a microscope, and its slice in a stack of both depth and time."""
    series: Any
    planes: list[int]
    """The place in the series of each of its channels."""


def probe(path: Path, framing: Framing) -> Header:
    with _open(path) as frames:
        page = frames[0].series.keyframe
        sides = (page.imagelength, page.imagewidth)[:: -1 if _orientation(page) > 4 else 1]
        channels = 1 if all(map(_is_grey, frames)) else 3
        deep = (_values(frame) for frame in frames if frame.series.keyframe.dtype.char not in "?B")
        levels = levels_of(path, (values for values in deep if values.dtype != np.uint8))
        spare = len(page.parent.pages) - sum(len(frame.planes) for frame in frames)
        note = "previews and masks among its pages are left out" if spare > 0 else ""
        return Header((channels, *sides), len(frames), levels, note=note)


def is_stack(path: Path) -> bool:
    with _open(path) as frames:
        return len(frames) > 1


def pages(path: Path, framing: Framing, start: int = 0) -> Iterator[Page]:
    with _open(path) as frames:
        numbers = {key: i for i, key in enumerate(dict.fromkeys(f.recording for f in frames))}
        for frame in frames[start:]:
            suffix = f"[{numbers[frame.recording]}]" if len(numbers) > 1 else ""
            yield Page(_picture(frame, framing), as_shown, recording=suffix)


@contextmanager
def _open(path: Path) -> Iterator[list[_Frame]]:
    logger = logging.getLogger("tifffile")
    with ExitStack() as closing:
        closing.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)  # It remarks on odd tags, which do no harm.
        try:
            yield _frames(path, closing.enter_context(tifffile.TiffFile(path, _multifile=False)))
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise Damaged(f"its header is damaged: {error}") from error


def _frames(path: Path, tiff: tifffile.TiffFile) -> list[_Frame]:
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise Damaged(CUT_SHORT)  # Its last page leads to another.
    real = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    real = real or tiff.series
    sides = np.array([(s.keyframe.imagelength, s.keyframe.imagewidth) for s in real])
    PIXELS.check(path, max(map(math.prod, sides.tolist())))
    # Not every writer marks a preview as one.
    real = [s for s, own in zip(real, sides, strict=True) if (2 * own > sides.max(0) + 1).any()]
    frames = [
        f for i, series in enumerate(real or tiff.series) for f in _of_series(path, i, series)
    ]
    if tiff.series[0].kind == "generic":  # These are grouped by their pages' tags.
        frames.sort(key=lambda frame: frame.series[frame.planes[0]].treeindex)
    if (tiff.imagej_metadata or {}).get("images", 0) > sum(len(f.planes) for f in frames):
        raise Damaged(CUT_SHORT)
    return frames


def _of_series(path: Path, position: int, series: Any) -> Iterator[_Frame]:
    FRAMES.check(path, count := series.size // series.keyframe.size)
    axes = "".join(takewhile(lambda axis: axis not in "YXS", series.axes))
    shape = series.shape[: len(axes)]
    planes: np.ndarray = np.arange(count)
    if series.kind == "ome" and any(page is None for page in series):  # In other files.
        axes, planes = "I", np.flatnonzero([page is not None for page in series])
    elif math.prod(shape) != count or (axes == "C" and count > 3):
        axes = "I"  # ImageJ's format calls a lone axis channels unless it is told otherwise.
    else:
        planes = planes.reshape(shape)
    for axis in "TC":
        if axis not in axes:
            planes, axes = planes[..., None], axes + axis
    planes = np.moveaxis(planes, [axes.index("T"), axes.index("C")], [-2, -1])
    planes = planes.reshape(-1, *planes.shape[-2:])
    for depth, times in enumerate(planes.tolist()):
        recording = (position if series.kind == "ome" else 0, depth if len(times) > 1 else 0)
        yield from (_Frame(recording, series, channels) for channels in times)


def _picture(frame: _Frame, framing: Framing) -> Image.Image:
    """The frame upright, with 8 bits to a channel."""
    page, image = frame.series.keyframe, image_of(_values(frame), framing.whites)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        image = ImageOps.invert(image)
    image.getexif()[ExifTags.Base.Orientation] = _orientation(page)
    ImageOps.exif_transpose(image, in_place=True)
    image.info["icc_profile"] = page.iccprofile
    return image


def _values(frame: _Frame) -> np.ndarray:
    """The frame as ``(H, W, 1 or 3)`` in the file's own type, laid over black."""
    page = frame.series.keyframe
    values = np.dstack([_plane(frame.series, plane) for plane in frame.planes])
    if page.photometric == PHOTOMETRIC.PALETTE and len(frame.planes) == 1:
        colours = (page.colormap.T >> 8).astype(np.uint8).take(values[..., 0], axis=0)
        values = np.dstack([colours, values[..., 1:].astype(np.uint8)])
    elif page.bitspersample < 8:
        values = values * np.uint8(255 // (2**page.bitspersample - 1))
    elif (mode := _MODES.get(page.photometric)) and not _decodes_to_rgb(page):
        upper = (values >> 8 * (values.itemsize - 1)).astype(np.uint8)
        bands = Image.getmodebands(mode)
        image = Image.frombytes(mode, values.shape[1::-1], upper[..., :bands].tobytes())
        image.info["icc_profile"] = page.iccprofile
        values = np.dstack([np.asarray(as_shown(image)), upper[..., bands:]])
    if page.extrasamples[-1:] == (EXTRASAMPLE.UNASSALPHA,):
        values = over_black(values)
    elif page.extrasamples[-1:] == (EXTRASAMPLE.ASSOCALPHA,):
        values = values[..., :-1]
    if (channels := values.shape[2]) > 3 and (len(frame.planes) > 1 or page.photometric < 2):
        raise Damaged(f"{channels} channels are not supported, so export 1 to 3 of them")
    return np.pad(values, [(0, 0), (0, 0), (0, 1)]) if channels == 2 else values[..., :3]


def _plane(series: Any, plane: int) -> np.ndarray:
    key, file = series.keyframe, series.parent.filehandle
    if series.dataoffset is not None:  # ImageJ lists only the first page of a file past 4 GB.
        dtype = series.parent.byteorder + key.dtype.char
        stored = file.read_array(dtype, key.size, series.dataoffset + plane * key.nbytes)
    elif max(map(add, (page := series[plane]).dataoffsets, page.databytecounts)) > file.size:
        raise Damaged(CUT_SHORT)  # tifffile may fill in what is missing.
    else:
        stored = page.asarray(maxworkers=1)
    return np.dstack(stored.reshape(key.shaped)[:, 0])


def _decodes_to_rgb(page: Any) -> bool:
    jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    return jpeg and page.photometric == PHOTOMETRIC.YCBCR


def _is_grey(frame: _Frame) -> bool:
    page = frame.series.keyframe
    return page.photometric < PHOTOMETRIC.RGB and page.samplesperpixel == len(frame.planes) == 1


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))
