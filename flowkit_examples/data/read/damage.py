"""Telling a damaged file from a sound one.

FFmpeg and Pillow play what there is of a file that was cut short, without a word. The containers
state their own sizes, so a few bytes show it before anything is decoded.
"""

import os
import struct
import tokenize
import zipfile
import zlib
from typing import IO

import av

_SEGMENT = b"\x18\x53\x80\x67"  # The Matroska element that holds everything that plays.


class Damaged(Exception):
    """A file cannot be read to its end. The message says why, and leaves out the file's name."""


# What FFmpeg, Pillow, NumPy and zipfile raise on bytes that make no sense.
DECODING_ERRORS = (
    Damaged,
    av.FFmpegError,
    EOFError,
    IndexError,
    OSError,
    RuntimeError,  # From zipfile, for encryption or an unknown compression.
    SyntaxError,
    ValueError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def reason(error: BaseException) -> str:
    """One line on what went wrong, without a library's error number or its copy of the path."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())


def check_complete(file: IO[bytes]) -> None:
    """Raise `Damaged` if an MP4, QuickTime, AVI, WAV, Matroska or GIF file ends too soon."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise Damaged("the file is empty")
    start = _read(file, 0, 12)
    if start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        end = _end_of_boxes(file, size)
    elif start.startswith(b"RIFF"):
        end = _end_of_chunks(file, size)
    elif start.startswith(b"\x1a\x45\xdf\xa3"):
        end = _end_of_elements(file, size)
    elif start.startswith(b"GIF8"):
        end = _end_of_blocks(file, size)
    else:
        end = size
    file.seek(0)
    if end > size:
        raise Damaged(f"the file is cut short, at {size:,} bytes")


def _read(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    position = 0
    while position + 8 <= size:
        length, kind = struct.unpack(">I4s", _read(file, position, 8))
        if length == 1:
            length = int.from_bytes(file.read(8))
        # Phones append data of their own, which is no box at all.
        if length < 8 or (position + length > size and kind not in (b"mdat", b"moov", b"moof")):
            break
        position += length
    return position


def _end_of_chunks(file: IO[bytes], size: int) -> int:
    position = 0
    while position < size and _read(file, position, 4) == b"RIFF":
        length = int.from_bytes(file.read(4), "little")
        # A program that writes to a pipe cannot know the length, and puts about 2 or 4 GiB.
        if length == 0xFFFFFFFF or abs(length - 2**31) < 2**13:
            return size
        position += 8 + length
    return position - 8  # Some writers count the chunk's own header.


def _end_of_elements(file: IO[bytes], size: int) -> int:
    position, end = 0, None
    while position < (end or size) <= size:
        head = _read(file, position, 12).ljust(12, b"\0")
        name = 9 - head[0].bit_length()
        width = 9 - head[name].bit_length()
        if name > 4 or width > 8:
            if end is None:
                break
            raise Damaged(f"it holds no video from byte {position:,} on")  # A broken-off download.
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(head[name : name + width]) & unknown
        position += name + width
        # A live recording leaves sizes unknown; the element's children then tell.
        if length != unknown and head.startswith(_SEGMENT):
            end = position + length
        elif length != unknown:
            position += length
    return end or position


def _end_of_blocks(file: IO[bytes], size: int) -> int:
    def after_palette(flags_at: int) -> int:
        flags = int.from_bytes(_read(file, flags_at, 1))
        return flags_at + 1 + (6 << (flags & 7) if flags & 0x80 else 0)

    position = after_palette(10) + 2
    while (kind := _read(file, position, 1)) in (b"!", b","):
        position = position + 2 if kind == b"!" else after_palette(position + 9) + 1
        while position < size and (length := _read(file, position, 1)[0]):
            position += 1 + length
        position += 1
    return position
