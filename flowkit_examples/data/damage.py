"""Telling a file that cannot be read from a sound one, and saying why in one line."""

import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import av

from flowkit_examples.errors import InputError

# FFmpeg and libsndfile both play what there is of these, and neither tells the size that the
# header states. By their first bytes (WAV and AVI, big-endian WAV, AIFF, RF64, W64): where it is.
_STATED_SIZE = {
    b"RIFF": "<4xI",
    b"RIFX": ">4xI",
    b"FORM": ">4xI",
    b"RF64": "<20xQ",
    b"riff": "<16xQ",
}


class Damaged(Exception):
    """A file cannot be read to its end. The message says why, and leaves out the file's name."""


# What FFmpeg, libsndfile, Pillow, tifffile, NumPy and zipfile raise on bytes that make no sense.
DECODING_ERRORS = (
    *(Damaged, av.FFmpegError, EOFError, IndexError, OSError, RuntimeError, SyntaxError),
    *(ValueError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def reason(error: BaseException) -> str:
    """One line on what went wrong, without a library's error number or its copy of the path."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report damage to a file that is read outside the cache."""
    try:
        yield
    except InputError:
        raise
    except DECODING_ERRORS as error:
        raise InputError(f"cannot read {path} ({reason(error)}); replace it") from error


def check_start(file: IO[bytes]) -> bytes:
    """A file's first four bytes, unless its start shows that it cannot be read."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(28).ljust(28, b"\0")
    end = _end_of_boxes(file, size) if head[4:8] == b"ftyp" else size
    file.seek(0)
    if size == 0:
        raise Damaged("the file is empty")
    if head[4:11] == b"ftyphei":  # Phones hand these out as .jpg too, and FFmpeg takes one tile.
        raise Damaged("HEIC is not supported, so export it as JPEG")
    if field := _STATED_SIZE.get(head[:4]):
        (stated,) = struct.unpack_from(field, head)
        # A program that writes to a pipe cannot know the size, and puts about the most that fits.
        if size < stated < 2**63 - 1 and stated != 2**32 - 1 and abs(stated - 2**31) >= 2**13:
            end = stated
    if end > size:
        raise Damaged(f"the file is cut short, at {size:,} bytes")
    return head[:4]


def unrecognised(file: IO[bytes], what: str, suffixes: Collection[str]) -> Damaged:
    """Only a file whose name promises ``what`` is called damaged for being something else."""
    if Path(file.name).suffix.lower() in suffixes:
        return Damaged(f"not {what}, or its header is damaged")
    return Damaged(f"not supported as {what}; these are: {' '.join(suffixes)}")


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    """Where an MP4 says that it ends. FFmpeg stops in silence in a cut-off fragment's header."""
    position = 0
    while position + 8 <= size:
        file.seek(position)
        length, kind, long = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long if length == 1 else length
        # Phones append data of their own, which is no box at all.
        if length < 8 or (position + length > size and kind not in (b"mdat", b"moov", b"moof")):
            break
        position += length
    return position
