"""Telling a file that cannot be read from a sound one, and saying why in one line."""

import logging
import struct
import tokenize
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

import av

from flowkit_examples.errors import InputError

T = TypeVar("T")

CUT_SHORT = "the file is cut short, or a part of it is missing"

logger = logging.getLogger(__name__)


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
    """Report damage to a file that is read by itself."""
    try:
        yield
    except InputError:
        raise
    except DECODING_ERRORS as error:
        raise InputError(f"cannot read {path} ({reason(error)}); replace it") from error


@dataclass
class Findings:
    """What the user should be told about the files of a set, by their names."""

    damage: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)

    def gather(self, names: Iterable[str], read: Callable[[str], T]) -> dict[str, T]:
        """Read each file, but for those that prove to be damaged."""
        results = {}
        for name in names:
            try:
                results[name] = read(name)
            except InputError:
                raise
            except DECODING_ERRORS as error:
                self.damage[name] = reason(error)
        return results

    def check(self, root: Path, names: Collection[str], skip_damaged: bool) -> None:
        others = len(self.damage) < len(names)
        if self.damage and not (skip_damaged and others):
            named = [f"{root / name} ({why})" for name, why in self.damage.items()]
            them = "it" if len(named) == 1 else "them"
            remedy = f"replace {them}" + f", or pass --skip-damaged to leave {them} out" * others
            raise InputError(f"cannot read {_first(named, 10)}; {remedy}".replace("\n", r"\n"))

    def report(self, root: Path, names: Collection[str], skip_damaged: bool) -> None:
        self.check(root, names, skip_damaged)
        for name, why in self.damage.items():
            logger.warning("skipped %s (%s)", root / name, why)
        alike = defaultdict(list)
        for name, notes in self.notes.items():
            for note in dict.fromkeys(filter(None, notes)):
                alike[note].append(str(root / name))
        for note, paths in alike.items():
            logger.warning("%s: %s", _first(paths, 1), note)


def check_start(file: IO[bytes]) -> bytes:
    """A file's first four bytes, unless its start shows that it cannot be read."""
    file.seek(0)
    head = file.read(11)
    file.seek(0)
    if not head:
        raise Damaged("the file is empty")
    if head[4:] == b"ftyphei":  # Phones hand these out as .jpg too, and FFmpeg takes one tile.
        raise Damaged("HEIC is not supported, so export it as JPEG")
    return head[:4]


def unrecognised(file: IO[bytes], what: str, suffixes: Collection[str]) -> Damaged:
    """Only a file whose name promises ``what`` is called damaged for being something else."""
    if Path(file.name).suffix.lower() in suffixes:
        return Damaged(f"not {what}, or its header is damaged")
    return Damaged(f"not supported as {what}; these are: {' '.join(suffixes)}")


def _first(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
