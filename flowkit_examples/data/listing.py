"""Finding the files under a path, in the order in which a person would count them."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from natsort import natsort_key

from flowkit_examples.errors import InputError

VIDEOS = (
    *(".mp4", ".mov", ".avi", ".webm", ".mkv", ".gif", ".m4v", ".mpg", ".mpeg", ".wmv"),
    *(".flv", ".ogv", ".3gp", ".mts", ".m2ts", ".y4m"),
)
IMAGES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm"),
    *(".bmp", ".webp", ".avif"),
)
ARRAYS = (".npy", ".npz")
SOUNDS = (".wav", ".flac", ".w64", ".rf64", ".aif", ".aiff", ".mp3", ".ogg", ".opus", ".m4a")
TABLES = (".csv", ".tsv", ".ts", ".arff")

NOTES = (".md", ".json", ".xml", ".yaml", ".yml", ".ini", ".db")

PathLike = str | os.PathLike[str]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    """A path with all its files, by their names under ``root``. It stands for the path."""

    path: Path
    root: Path
    names: list[str]

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def having(self, suffixes: Collection[str]) -> list[str]:
        """The files with these suffixes. A path that is itself a file counts whatever its name."""
        return [name for name in self.names if suffix(name) in suffixes or self.root != self.path]


def listed(path: PathLike) -> Listing:
    """Walk a path, unless it is a listing already."""
    if isinstance(path, Listing):
        return path
    if (path := existing(path)).is_dir():
        return Listing(path, path, sorted(_walk(path, "", ()), key=natural_key))
    return Listing(path, path.parent, [path.name])


def list_files(path: PathLike, what: str, suffixes: Collection[str]) -> tuple[Path, list[str]]:
    """A folder, and the files under it with these suffixes. A warning counts the others."""
    listing = listed(path)
    if not (names := listing.having(suffixes)):
        raise nothing_found(listing, what, suffixes)
    passed = {*suffixes, *NOTES, ".csv", ".tsv", ".txt"}  # Tables beside these are their labels.
    others = [name for name in listing.names if suffix(name) not in passed]
    if listing.root == listing.path:
        left_out(listing.root, others, f"only {' '.join(suffixes)} are supported here")
    return listing.root, names


def left_out(root: Path, names: Sequence[str], why: str) -> None:
    if names:
        logger.warning("%s: left out %s; %s", root, _counted(names), why)


def nothing_found(listing: Listing, what: str, suffixes: Collection[str]) -> InputError:
    found = f"only {_counted(listing.names)}; convert them" if listing.names else "none"
    return InputError(f"expected {what} in {listing.path} ({' '.join(suffixes)}), found {found}")


def suffix(name: PathLike) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (pathlib is many times slower)


def natural_key(name: str) -> tuple[object, str]:
    """A key that compares numbers by value and ignores case. Stored splits rest on this order.

    >>> sorted(["img_10", "IMG_2", "img_001", "img.png"], key=natural_key)
    ['img.png', 'img_001', 'IMG_2', 'img_10']
    """
    # The separators sort first, so that a.mp4 and a/1.png come before a 2.mp4. Then a slash, which
    # is the character before 0, marks each number's place among the letters and signs.
    text = unicodedata.normalize("NFD", name).casefold().replace("/", "\1").replace(".", "\2")
    return natsort_key(re.sub(r"(?<!\d)(?=\d)", "/", text)), name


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


def _counted(names: Sequence[str]) -> str:
    """Such as ``2 .heic (a.heic, ...), 1 .psd (b.psd)``."""
    first = {suffix(name): name for name in reversed(names)}
    return ", ".join(
        f"{count} {kind or 'without a suffix'} ({first[kind]}{', ...' if count > 1 else ''})"
        for kind, count in Counter(map(suffix, names)).most_common()
    )
