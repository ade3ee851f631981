"""Finding the frames among a TIFF's pages, which may also be channels, previews and masks."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PREDICTOR

from flowkit_examples.data.cache import Header, Writer
from flowkit_examples.data.damage import Damaged, check_start
from flowkit_examples.data.limits import check_frames, check_pixels
from flowkit_examples.data.read.framing import Framing, Options, levels_of
from flowkit_examples.data.read.image import as_shown, from_deep, open_image, over_black

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Other compressions would need the imagecodecs package, so Pillow decodes those.
_SIMPLE = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)
_PLAIN = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


class _Frame(NamedTuple):
    recording: tuple[int, int]
    """Its position under a microscope, and its slice in a stack of both depth and time."""
    series: Any
    planes: list[int]
    """The place in the series of each of its channels."""


def probe(path: Path, options: Options) -> Header:
    with _open(path) as stack:
        page = stack.frames[0].series.keyframe
        sides = (page.imagelength, page.imagewidth)[:: -1 if _orientation(page) > 4 else 1]
        channels = 1 if all(map(_is_grey, stack.frames)) else 3
        deep = (stack.values(f) for f in stack.frames if f.series.keyframe.bitspersample > 8)
        levels = levels_of(path, (values for values in deep if values.itemsize > 1))
        spare = len(stack.tiff.pages) - sum(len(frame.planes) for frame in stack.frames)
        note = "previews and masks among its pages are left out" if spare > 0 else ""
        return Header((channels, *sides), len(stack.frames), levels, note=note)


def is_stack(path: Path) -> bool:
    with _open(path) as stack:
        return len(stack.frames) > 1


def pages(path: Path, options: Options, framing: Framing, start: int = 0) -> Iterator[Image.Image]:
    with _open(path) as stack:
        for frame in stack.frames[start:]:
            yield stack.picture(frame, framing)


def decode(path: Path, options: Options, framing: Framing, out: Writer) -> None:
    with _open(path) as stack:
        recordings = [list(group) for _, group in groupby(stack.frames, lambda f: f.recording)]
        for i, frames in enumerate(recordings):
            for frame in frames:
                out.write(framing.fit(as_shown(stack.picture(frame, framing)))[None])
            out.end(f"[{i}]" if len(recordings) > 1 else "")


class _Stack:
    def __init__(self, path: Path, tiff: tifffile.TiffFile, closing: ExitStack) -> None:
        self.path, self.tiff, self._closing = path, tiff, closing
        self._pillow: Image.Image | None = None
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
            raise Damaged("the file is cut short: its last page leads to another")
        real = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
        real = real or tiff.series
        sides = np.array([(s.keyframe.imagelength, s.keyframe.imagewidth) for s in real])
        check_pixels(path, *max(sides.tolist(), key=math.prod))
        # Not every writer marks a preview as one.
        real = [s for s, own in zip(real, sides, strict=True) if (2 * own > sides.max(0) + 1).any()]
        self.frames = [f for i, s in enumerate(real or tiff.series) for f in self._frames(i, s)]
        if tiff.series[0].kind == "generic":  # These are grouped by their pages' tags.
            self.frames.sort(key=lambda frame: frame.series[frame.planes[0]].treeindex)
        if (tiff.imagej_metadata or {}).get("images", 0) > sum(len(f.planes) for f in self.frames):
            raise Damaged("the file is cut short: it has fewer pictures than it states")

    def _frames(self, position: int, series: Any) -> Iterator[_Frame]:
        check_frames(self.path, count := series.size // series.keyframe.size)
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

    def picture(self, frame: _Frame, framing: Framing) -> Image.Image:
        """The frame upright, with at most 8 bits to a channel."""
        page, by_pillow = frame.series.keyframe, _is_for_pillow(frame.series)
        if by_pillow and len(frame.planes) == 1 and page.bitspersample <= 8:
            return self._page(frame.series, frame.planes[0])
        image = from_deep(self.values(frame), framing)
        # Pillow inverts only what has 8 bits or fewer.
        inverted = by_pillow and page.bitspersample <= 8
        if page.photometric == PHOTOMETRIC.MINISWHITE and not inverted:
            image = ImageOps.invert(image)
        image.getexif()[ExifTags.Base.Orientation] = 1 if by_pillow else _orientation(page)
        ImageOps.exif_transpose(image, in_place=True)
        image.info["icc_profile"] = page.iccprofile
        return image

    def values(self, frame: _Frame) -> np.ndarray:
        """The frame as ``(H, W, 1 or 3)`` in the file's own type, laid over black."""
        values = np.dstack([self._plane(frame.series, plane) for plane in frame.planes])
        if (channels := values.shape[2]) > 3:
            raise Damaged(f"{channels} channels are not supported, so export 1 to 3 of them")
        return np.pad(values, [(0, 0), (0, 0), (0, 1)]) if channels == 2 else values

    def _plane(self, series: Any, plane: int) -> np.ndarray:
        page = series.keyframe
        if _is_for_pillow(series):
            image = self._page(series, plane)
            values = np.atleast_3d(
                np.array(image.convert("RGB") if image.mode == "CMYK" else image)
            )
        else:
            if series.dataoffset is None:
                stored = series[plane].asarray()
            else:  # They lie end to end. ImageJ lists only the first page of a file past 4 GB.
                offset = series.dataoffset + plane * page.nbytes
                dtype = self.tiff.byteorder + page.dtype.char
                stored = self.tiff.filehandle.read_array(dtype, page.size, offset)
            values = np.dstack(stored.reshape(page.shaped)[:, 0])
        if page.extrasamples[-1:] == (EXTRASAMPLE.UNASSALPHA,):
            return over_black(values)
        premultiplied = page.extrasamples[-1:] == (EXTRASAMPLE.ASSOCALPHA,)
        if premultiplied or page.photometric == PHOTOMETRIC.RGB:
            return values[..., : 3 if values.shape[2] > 2 else 1]
        return values

    def _page(self, series: Any, plane: int) -> Image.Image:
        if self._pillow is None:
            self._pillow = self._closing.enter_context(open_image(self.path))
        self._pillow.seek(series[plane].index)
        self._pillow.load()
        return self._pillow


@contextmanager
def _open(path: Path) -> Iterator[_Stack]:
    logger = logging.getLogger("tifffile")
    with ExitStack() as closing:
        closing.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)  # It remarks on odd tags, which do no harm.
        check_start(file := closing.enter_context(path.open("rb")))
        try:
            tiff = closing.enter_context(tifffile.TiffFile(file, _multifile=False))
            yield _Stack(path, tiff, closing)
        except tifffile.TiffFileError as error:
            raise Damaged(str(error)) from error
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise Damaged(f"its header is damaged: {error}") from error


def _is_grey(frame: _Frame) -> bool:
    page = frame.series.keyframe
    return page.photometric < PHOTOMETRIC.RGB and page.samplesperpixel == len(frame.planes) == 1


def _is_for_pillow(series: Any) -> bool:
    page = series.keyframe
    simple = page.compression in _SIMPLE and page.predictor != PREDICTOR.FLOATINGPOINT
    bands = page.photometric != PHOTOMETRIC.RGB and page.samplesperpixel > 1
    unusual = page.bitspersample in (16, 32, 64) or (page.bitspersample == 8 and bands)
    plain = simple and unusual and page.photometric in _PLAIN
    return not (plain or series.is_truncated or page.is_subifd)


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))
