"""Finding the files under a path, in the order in which a person would count them."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from flowkit_examples.data.read import tables
from flowkit_examples.errors import InputError

VIDEOS = (
    *(".mp4", ".mov", ".avi", ".webm", ".mkv", ".gif", ".m4v", ".mpg", ".mpeg", ".wmv"),
    *(".flv", ".ogv", ".3gp", ".mts", ".m2ts", ".y4m"),
)
IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm", ".bmp", ".webp")
ARRAYS = (".npy", ".npz")
SOUNDS = (".wav", ".flac")
TABLES = tables.SUFFIXES

PathLike = str | os.PathLike[str]


def suffix(name: PathLike) -> str:
    return "".join(os.fspath(name).rpartition(".")[1:]).lower()


def natural_key(name: str) -> str:
    """A key that compares numbers by value and ignores case.

    >>> sorted(["img_10", "IMG_2", "img_001"], key=natural_key)
    ['img_001', 'IMG_2', 'img_10']
    """

    def by_value(match: re.Match[str]) -> str:
        digits = match[0].lstrip("0")
        return f"0{len(digits):03}{digits}"

    # The separators sort first, so that a.mp4 and a/1.png come before a 2.mp4.
    text = unicodedata.normalize("NFD", name).casefold().replace("/", "\1").replace(".", "\2")
    return re.sub("[0-9]+", by_value, text) + "\0" + name


def is_stray(name: str) -> bool:
    """Whether a relative name is hidden, or lies in a folder that a system keeps for itself."""
    return any(
        part.startswith(".") or part in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
        for part in name.split("/")
    )


def existing(path: PathLike) -> Path:
    """The path, with ``~`` expanded, once it is known to be a local file or folder."""
    found = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on a name like ~x.mp4)
    try:
        if os.fspath(path) and (found.is_file() or found.is_dir()):
            return found
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}") from error
    remedy = "download it first" if "://" in os.fspath(path) else "check the path"
    raise InputError(f"expected a file or folder at {os.fspath(path)!r}, found none; {remedy}")


def list_files(path: Path, suffixes: Collection[str]) -> tuple[Path, list[str]]:
    """A folder, and the names relative to it of the files under ``path`` with these suffixes.

    A path that is itself a file is listed whatever its suffix.
    """
    if not path.is_dir():
        return path.parent, [path.name]
    names = [name for name in _walk(path, "", ()) if suffix(name) in suffixes]
    return path, sorted(names, key=natural_key)


def nothing_found(path: Path, what: str, suffixes: Collection[str]) -> InputError:
    return InputError(f"expected {what} in {path} ({' '.join(suffixes)}), found none")


def stamp(path: Path) -> str:
    """Text that changes whenever the file does, even if a copy kept its size and date."""
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:
        return  # A link back to a folder that is being read.
    try:
        if above and (folder / "config.json").exists() and (folder / "history.csv").exists():
            return  # A run folder kept beside the data: its pictures are results.
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_stray(entry.name):
                    continue
                if entry.is_dir():
                    yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
                elif entry.is_file() or not (folder / entry.name).exists():
                    yield prefix + entry.name  # A broken link is listed, so that it gets named.
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
