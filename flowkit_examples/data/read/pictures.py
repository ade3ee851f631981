"""Reading a user's videos and images: which files are recordings, and what their frames become.

Each kind of file has a module with ``probe`` and ``pages``. Arrays also have ``decode``, which is
faster than going by pages.
"""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import numpy as np
from PIL import ImageOps

from flowkit_examples.data import cache, listing
from flowkit_examples.data.cache import Entry, Header, Plan, Writer
from flowkit_examples.data.damage import DECODING_ERRORS, Damaged, reading, reason
from flowkit_examples.data.limits import FRAMES, SIDE
from flowkit_examples.data.listing import ARRAYS, IMAGES, VIDEOS, PathLike, suffix
from flowkit_examples.data.read import image, picture_arrays, tiff, video
from flowkit_examples.data.read.array import given_layout
from flowkit_examples.data.read.folders import check_no_gap, recordings_among
from flowkit_examples.data.read.framing import Box, Framing, Page
from flowkit_examples.data.read.levels import Whites, whites_of
from flowkit_examples.data.sequences import Clips, Images, check_clip_length
from flowkit_examples.errors import InputError

T = TypeVar("T")

logger = logging.getLogger(__name__)


def read_clips(
    path: PathLike,
    *,
    size: int | tuple[int, int] = 64,
    frames: int | None = None,
    fps: float | None = None,
    crop: str = "center",
    channels: int | None = None,
    layout: str | None = None,
    enlarge: bool = True,
    skip_damaged: bool = False,
    whites: Whites | None = None,
) -> Clips:
    """Read video as a player shows it, into uint8 clips ``(T, C, H, W)``.

    Frames are decoded once, into a cache on disk that notices changed files.

    Args:
        path: A video, a GIF, an .npy or .npz file, a folder of frames, or a folder that holds any
            of these at any depth.
        size: The side of a square frame, or its height and width.
        frames: Cut each recording into consecutive clips of this length. A remainder is left out,
            but a recording shorter than this gives one shorter clip. By default nothing is cut.
        fps: Take the frame that is on screen this many times a second. By default each stored
            frame is taken once, as it always is from arrays and folders of frames.
        crop: For a picture of another shape, ``"center"`` keeps its middle, ``"pad"`` adds black
            bars and ``"stretch"`` distorts it. ``"none"`` keeps the commonest shape, scaled down
            until its longer side is ``size``, and gives bars to any other.
        channels: 1 or 3. By default files are RGB, and arrays keep what they have.
        layout: The axes of arrays, such as ``"NTHWC"`` or ``"TNHW"``. By default they are inferred.
        enlarge: If false, ``size`` is lowered so that pictures need not be enlarged.
        skip_damaged: Leave out damaged files, with a warning that names each.
        whites: The ``whites`` of other data, so that a dark file is as dark as it was among them.

    Raises:
        InputError: If a file is damaged or past a limit, or an array's layout is ambiguous.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/walk.npy", np.zeros((20, 48, 64, 3), np.uint8))
        ...     clips = read_clips(folder, size=32, frames=8)
        >>> clips.names, clips[0].shape
        (['walk.npy[0:8]', 'walk.npy[8:16]'], torch.Size([8, 3, 32, 32]))
    """
    check_clip_length(frames)
    layout = given_layout(layout, "NTCHW", "HW")
    framing = Framing(
        False, dict(whites or {}), crop, channels, layout, enlarge, fps and float(fps)
    )
    reader = _recordings(found := listing.listed(path), framing.checked(size))
    return Clips(reader.load(found.path, skip_damaged), frames)


def read_images(
    path: PathLike,
    *,
    size: int | tuple[int, int] | None = None,
    longest: int | None = None,
    channels: int | None = None,
    crop: str = "center",
    layout: str | None = None,
    enlarge: bool = True,
    skip_damaged: bool = False,
    whites: Whites | None = None,
) -> Images:
    """Read images as a viewer shows them, into uint8 tensors ``(C, H, W)``.

    Args:
        path: An image, an .npy or .npz file, or a folder that holds either at any depth.
        size: The side of a square image, or its height and width. By default, the commonest size.
        longest: Without a ``size``, scale the commonest size down until no side is longer.
        channels: 1 or 3. By default 1 if no image has any colour.

    The other arguments and the errors are those of `read_clips`.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/digits.npy", np.zeros((5, 28, 28), np.uint8))
        ...     images = read_images(folder)
        >>> images.names[4], images.frames([0, 4]).shape
        ('digits.npy[4]', torch.Size([2, 1, 28, 28]))
    """
    layout = given_layout(layout, "NCHW", "HW")
    framing = Framing(True, dict(whites or {}), crop, channels, layout, enlarge)
    found, framing = listing.listed(path), framing.checked(size, longest)
    root, names = _picture_files(found, "images or arrays", (*IMAGES, ".gif", *ARRAYS))
    entry = _Reader(root, names, framing).load(found.path, skip_damaged)
    return Images(entry, partial(_original, root.absolute(), _settled(framing, entry.plan)))


def read_frames(path: PathLike, fps: float = 25) -> Iterator[tuple[float, float, np.ndarray]]:
    """Stream one recording as a player shows it, at its own size and with no cache.

    Args:
        path: A video, an animated image, a stack, an array, a folder of frames, or a photograph.
        fps: The rate of what has no clock of its own.

    Yields:
        The seconds at which each frame starts and ends, and the frame as uint8 RGB ``(H, W, 3)``.
        All have the size of the first.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/walk.npy", np.zeros((2, 48, 64, 3), np.uint8))
        ...     [(start, frame.shape) for start, _, frame in read_frames(folder)]
        [(0.0, (48, 64, 3)), (0.04, (48, 64, 3))]
    """
    reader = _recordings(found := listing.listed(path), Framing(False, {}))
    name, *others = reader.names
    if others:
        raise InputError(f"expected one recording in {found.path}, got {name} and more; name one")
    clock, size, reader.framing = 0.0, None, Framing(reader.suffix(name) in ARRAYS, {})
    with reading(found.path):
        whites = whites_of(reader.header(name).details, {})[0]
        for page in reader.pages(name, replace(reader.framing, whites=whites)):
            picture = page.image()
            picture = picture.resize(page.size or picture.size)
            frame = ImageOps.pad(picture, size := size or picture.size).convert("RGB")
            yield clock, (clock := clock + (page.seconds or 1 / fps)), np.array(frame)


def _picture_files(path: PathLike, what: str, suffixes: tuple[str, ...]) -> tuple[Path, list[str]]:
    """The files to read. Arrays of labels or landmarks are left out, unless there is no other."""
    root, names = listing.list_files(path, what, suffixes)
    arrays = (name for name in names if suffix(name) in ARRAYS)
    aside = dict.fromkeys(n for n in arrays if picture_arrays.holds_pictures(root / n) is False)
    if len(aside) == len(names):
        return root, names
    listing.left_out(root, list(aside), "not an array of pictures")
    return root, [name for name in names if name not in aside]


def _recordings(found: listing.Listing, framing: Framing) -> "_Reader":
    """A reader for which the images in one folder are one recording."""
    root, names = _picture_files(found, "videos, frames or arrays", VIDEOS + IMAGES + ARRAYS)
    if not found.path.is_dir():
        return _Reader(root, names, framing)

    def is_stack(name: str) -> bool:
        try:
            return _kind(root / name, framing).is_stack(root / name)
        except DECODING_ERRORS:
            return False

    files, folders = recordings_among(root, names, is_stack)
    if list(folders) == ["."] and not files:
        # The path is itself the one folder of frames, and the clip takes its name.
        root = root if root.name not in ("", "..") else root.resolve()
        root, folders = root.parent, {root.name: [f"{root.name}/{n}" for n in folders["."]]}
    return _Reader(root, sorted([*files, *folders], key=listing.natural_key), framing, folders)


@dataclass
class _Reader(cache.Reader):
    framing: Framing
    folders: dict[str, list[str]] = field(default_factory=dict)
    """The frames of each recording that is a folder."""

    def load(self, path: Path, skip_damaged: bool) -> Entry:
        entry = cache.load(path, self.framing, self, skip_damaged)
        for note in entry.plan["notes"]:
            logger.warning("%s", note)
        return entry

    def stamp(self, name: str) -> object:
        return list(map(super().stamp, self.folders.get(name, [name])))

    def suffix(self, name: str) -> str:
        return "" if name in self.folders else suffix(name)

    def header(self, name: str) -> Header:
        headers = self._each(name, lambda kind, path: [kind.probe(path, self.framing)])
        if not (frames := self.folders.get(name)):
            return next(headers)
        check_no_gap(frames)
        every = list(headers)  # Any frames of more than 8 bits share one white.
        return Header(every[0].shape, len(frames), tuple(own for h in every for own in h.details))

    def probe(self, name: str) -> Header:
        header = self.header(name)
        if self.suffix(name) in ARRAYS:
            return header
        FRAMES.check(self.root / name, header.frames)
        if self.framing.still:
            return header
        if header.frames == 1 and self.suffix(name) in IMAGES:
            raise Damaged("a still image, not a video; give the folder that holds all the frames")
        return header._replace(shape=(3, *header.shape[1:]))

    def plan(self, headers: dict[str, Header]) -> Plan:
        size, notes = self._size(headers)
        levels = [own for header in headers.values() for own in header.details]
        whites, remarks = whites_of(levels, self.framing.whites)
        small = replace(self.framing, size=(85, 85), whites=whites)
        coloured = (self._has_colour(n, small) for n, h in headers.items() if h.shape[0] == 3)
        shape = [self.framing.channels or (3 if any(coloured) else 1), *size]
        return {"shape": shape, "dtype": "uint8", "whites": whites, "notes": notes + remarks}

    def decode(self, name: str, out: Writer) -> None:
        framing = _settled(self.framing, out.plan)
        if self.suffix(name) in ARRAYS:
            picture_arrays.decode(self.root / name, framing, out)
            return
        pages = self.pages(name, framing)
        if framing.still or name in self.folders:  # These have no clock, and are not parted.
            pages = (Page(page.stored, page.show) for page in pages)
        for label, own in groupby(pages, lambda page: page.recording):
            framing.play(own, label, out)

    def pages(self, name: str, framing: Framing) -> Iterator[Page]:
        return self._each(name, lambda kind, path: kind.pages(path, framing))

    def _each(self, name: str, read: Callable[[ModuleType, Path], Iterable[T]]) -> Iterator[T]:
        """Go through a recording's files, and say which frame of a folder is the damaged one."""
        for file in self.folders.get(name, [name]):
            try:
                yield from read(_kind(self.root / file, self.framing), self.root / file)
            except DECODING_ERRORS as error:
                if file == name or isinstance(error, InputError):
                    raise
                raise Damaged(f"{file}: {reason(error)}") from error

    def _has_colour(self, name: str, framing: Framing) -> bool:
        if not framing.still or suffix(name) in ARRAYS:
            return True
        try:
            colours = (np.asarray(page.stored.convert("RGB")) for page in self.pages(name, framing))
            return any((pixels != pixels[..., :1]).any() for pixels in colours)
        except DECODING_ERRORS:
            return False  # It is named when it is decoded.

    def _size(self, headers: dict[str, Header]) -> tuple[tuple[int, ...], list[str]]:
        """The frame's height and width, and what the user should be told about them."""
        if not (size := self.framing.size):
            sizes: Counter[tuple[int, ...]] = Counter()
            for header in headers.values():
                sizes[header.shape[1:]] += header.frames or 1
            common = sizes.most_common(1)[0][0]
            if (longest := self.framing.longest) and max(common) > longest:
                common = tuple(max(1, round(side * longest / max(common))) for side in common)
            SIDE.check(self.root, max(common))
            return common, []
        if self.framing.enlarge:
            return size, []
        spare = {name: self.framing.spare(*header.shape[1:]) for name, header in headers.items()}
        ranked = sorted(spare, key=spare.__getitem__)
        usual = min(1, statistics.median(spare.values()))
        # A few thumbnails must not cost all the others their detail.
        tiny = [name for name in ranked[: len(ranked) // 10] if spare[name] < usual / 2]
        smallest = ranked[len(tiny)]
        lowered = tuple(max(1, round(side * min(1, spare[smallest]))) for side in size)
        notes = [
            f"{n} is much smaller than most, and is enlarged ({len(tiny)} in all)" for n in tiny[:1]
        ]
        if spare[smallest] < usual:
            notes.append(f"{smallest} is smaller than most, and lowers the frame size to {lowered}")
        return lowered, notes


def _kind(path: Path, framing: Framing) -> ModuleType:
    """The module that reads a file. Content counts first: many a downloaded .gif is an MP4."""
    if suffix(path) in ARRAYS:
        return picture_arrays
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in tiff.MAGIC:
        return tiff
    return image if framing.still or magic == b"GIF8" or suffix(path) in IMAGES else video


def _settled(framing: Framing, plan: Plan) -> Framing:
    channels, *size = plan["shape"]
    return replace(framing, channels=channels, size=tuple(size), whites=plan["whites"])


def _original(root: Path, framing: Framing, name: str, number: int) -> tuple[np.ndarray, Box]:
    with reading(path := root / name):
        picture = next(_kind(path, framing).pages(path, replace(framing, size=()), number)).image()
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).copy(), framing.box(picture.size)
