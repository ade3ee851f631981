"""Reading a user's videos and images."""

import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from flowkit_examples.data import cache
from flowkit_examples.data.cache import Header, Plan, Writer
from flowkit_examples.data.limits import MAX_FPS, MAX_SIDE, check_frames
from flowkit_examples.data.listing import (
    ARRAYS,
    IMAGES,
    VIDEOS,
    PathLike,
    existing,
    list_files,
    natural_key,
    nothing_found,
    stamp,
    suffix,
)
from flowkit_examples.data.read.damage import DECODING_ERRORS, Damaged, reason
from flowkit_examples.data.read.framing import CROPS, Framing, frame_size
from flowkit_examples.data.read.image import decode_animation, decode_image, has_colour, probe_image
from flowkit_examples.data.read.kinds import holds_pictures
from flowkit_examples.data.read.layout import given_layout
from flowkit_examples.data.read.picture_arrays import decode_array, probe_array, white_level
from flowkit_examples.data.read.video import decode_video, probe_video
from flowkit_examples.data.sequences import Clips, Images, check_clip_length
from flowkit_examples.errors import InputError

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
        enlarge: If false, ``size`` is lowered until no picture has to be enlarged.
        skip_damaged: Leave out damaged files, with a warning that names each.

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
    if fps is not None and not 0 < fps <= MAX_FPS:
        raise InputError(f"expected --fps to be above 0 and at most {MAX_FPS}, got {fps}")
    layout = given_layout(layout, "NTCHW", "HW")
    fitting = "pad" if crop == "none" else crop
    options = _Options(frame_size(size), fitting, channels, layout, enlarge, fps and float(fps))
    if crop == "none" and not isinstance(size, tuple | list):
        options = replace(options, size=None, longest=size)
    path = existing(path)
    root, names = list_files(path, known := VIDEOS + IMAGES + ARRAYS)
    folders: dict[str, list[str]] = {}
    if path.is_dir():
        root, names, folders = _recordings(root, _without_side_arrays(root, names))
    if not names:
        raise nothing_found(path, "videos, frames or arrays", known)
    reader = _Reader(root, names, options, folders)
    return Clips(cache.load(path, [options], reader, skip_damaged), names, frames)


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
) -> Images:
    """Read images as a viewer shows them, into uint8 tensors ``(C, H, W)``.

    Args:
        path: An image, an .npy or .npz file, or a folder that holds either at any depth.
        size: The side of a square image, or its height and width. By default, the commonest size.
        longest: Without a ``size``, scale the commonest size down until no side is longer.
        channels: 1 or 3. By default 1 if no image has any colour.
        crop: ``"center"``, ``"pad"`` or ``"stretch"``, as in `read_clips`.
        layout: The axes of arrays, such as ``"NHWC"``. By default they are inferred.
        enlarge: If false, a given ``size`` is lowered until no image has to be enlarged.
        skip_damaged: Leave out damaged files, with a warning that names each.

    Raises:
        InputError: If a file is damaged or past a limit, or an array's layout is ambiguous.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/digits.npy", np.zeros((5, 28, 28), np.uint8))
        ...     images = read_images(folder)
        >>> images.names[4], images.frames([0, 4]).shape
        ('digits.npy[4]', torch.Size([2, 1, 28, 28]))
    """
    sides, layout = None if size is None else frame_size(size), given_layout(layout, "NCHW", "HW")
    if crop == "none" and size is not None and not isinstance(size, tuple | list):
        sides, longest = None, size
    crop = "pad" if crop == "none" else crop
    options = _Options(sides, crop, channels, layout, enlarge, still=True, longest=longest)
    path = existing(path)
    root, names = list_files(path, known := (*IMAGES, ".gif", *ARRAYS))
    if not names:
        raise nothing_found(path, "images or arrays", known)
    names = _without_side_arrays(root, names)
    return Images(cache.load(path, [options], _Reader(root, names, options), skip_damaged), names)


@dataclass(frozen=True)
class _Options:
    size: tuple[int, int] | None
    crop: str
    channels: int | None
    layout: str | None
    enlarge: bool
    fps: float | None = None
    still: bool = False
    longest: int | None = None

    def __post_init__(self) -> None:
        if self.crop not in CROPS:
            raise InputError(f"expected --crop to be center, pad or stretch, got {self.crop!r}")
        if self.longest is not None:
            frame_size(self.longest)
        if self.channels not in (None, 1, 3):
            raise InputError(f"expected 1 or 3 channels, got {self.channels}")


def _without_side_arrays(root: Path, names: list[str]) -> list[str]:
    """Leave out arrays of labels or landmarks, unless there is nothing else."""
    aside = [n for n in names if suffix(n) in ARRAYS and holds_pictures(root / n) is False]
    if len(aside) in (0, len(names)):
        return names
    more = f" and {len(aside) - 1} more" if len(aside) > 1 else ""
    logger.warning("left out %s%s: not an array of pictures", root / aside[0], more)
    return sorted(set(names) - set(aside), key=natural_key)


def _recordings(root: Path, files: list[str]) -> tuple[Path, list[str], dict[str, list[str]]]:
    """The root, the recordings' names, and the frames of those recordings that are folders."""
    names = [name for name in files if suffix(name) not in IMAGES]
    beside = Counter(name.rpartition("/")[0] for name in names)
    images: dict[str, list[str]] = {}
    for name in files:
        if suffix(name) in IMAGES:
            images.setdefault(name.rpartition("/")[0], []).append(name)
    folders = {}
    for folder, found in images.items():
        # A cover picture has no number, and thumbnails are about as many as their videos.
        numbered = [name for name in found if re.search(r"\d", name.rpartition("/")[2])]
        frames = numbered if len(numbered) > len(found) / 2 else found
        if _is_stack(root / frames[0]):
            names += frames
        elif len(frames) > 2 * beside[folder]:
            folders[folder] = frames
    if names or any(len(frames) > 1 for frames in folders.values()):
        folders = {folder: frames for folder, frames in folders.items() if len(frames) > 1}
    if "" in folders and not names and len(folders) == 1:
        # The path is itself the one folder of frames, and the clip takes its name.
        root = root if root.name not in ("", "..") else root.resolve()
        return root.parent, [root.name], {root.name: [f"{root.name}/{n}" for n in folders[""]]}
    folders = {folder or ".": frames for folder, frames in folders.items()}
    return root, sorted([*names, *folders], key=natural_key), folders


def _is_stack(path: Path) -> bool:
    try:
        return probe_image(path).frames > 1
    except DECODING_ERRORS:
        return False


@dataclass
class _Reader:
    root: Path
    names: list[str]
    options: _Options
    folders: dict[str, list[str]] = field(default_factory=dict)

    def stamp(self, name: str) -> str:
        return " ".join(f"{n} {stamp(self.root / n)}" for n in self.folders.get(name, [name]))

    def probe(self, name: str) -> Header:
        path, options = self.root / name, self.options
        if frames := self.folders.get(name):
            check_frames(path, len(frames))
            with _naming(frames[0]):
                return Header((3, *probe_image(self.root / frames[0]).shape[1:]), len(frames))
        if suffix(name) in ARRAYS:
            return probe_array(path, options.layout, options.still)
        if options.still:
            return probe_image(path)
        if not _is_for_pillow(path):
            return probe_video(path, options.fps)
        header = probe_image(path)
        if header.frames == 1 and suffix(name) in IMAGES:
            raise Damaged("a still image, not a video; give the folder that holds all the frames")
        return Header((3, *header.shape[1:]), 0 if options.fps else header.frames)

    def plan(self, headers: dict[str, Header]) -> Plan:
        peaks: dict[str, tuple[float, str]] = {}
        for name, header in headers.items():
            if header.levels:
                dtype, peak = header.levels
                peaks[dtype] = max(peaks.get(dtype, (peak, name)), (peak, name))
        whites = {d: white_level(self.root / name, d, peak) for d, (peak, name) in peaks.items()}
        coloured = (self._is_coloured(n) for n, header in headers.items() if header.shape[0] == 3)
        channels = self.options.channels or (3 if any(coloured) else 1)
        size, note = self._size(headers)
        return {"shape": [channels, *size], "dtype": "uint8", "whites": whites, "note": note}

    def decode(self, name: str, plan: Plan, out: Writer) -> None:
        path, options = self.root / name, self.options
        channels, height, width = plan["shape"]
        framing = Framing(channels, height, width, options.crop)
        if name in self.folders:
            for frame in self.folders[name]:
                with _naming(frame):
                    decode_image(self.root / frame, framing, out)
            out.end()
        elif suffix(name) in ARRAYS:
            decode_array(path, options.layout, options.still, plan["whites"], framing, out)
        elif options.still:
            decode_image(path, framing, out)
            out.end()
        else:
            (decode_animation if _is_for_pillow(path) else decode_video)(
                path, framing, options.fps, out
            )

    def _is_coloured(self, name: str) -> bool:
        if not self.options.still or suffix(name) in ARRAYS:
            return True
        try:
            return has_colour(self.root / name)
        except DECODING_ERRORS:
            return False  # It is named when it is decoded.

    def _size(self, headers: dict[str, Header]) -> tuple[tuple[int, ...], str]:
        """The frame's height and width, and what the user should be told about them."""
        size = self.options.size
        if size is None:
            sizes: Counter[tuple[int, ...]] = Counter()
            for header in headers.values():
                sizes[header.shape[1:]] += header.frames
            common = sizes.most_common(1)[0][0]
            if (longest := self.options.longest) and max(common) > longest:
                common = tuple(max(1, round(side * longest / max(common))) for side in common)
            if max(common) > MAX_SIDE:
                raise InputError(
                    f"{self.root}: expected at most {MAX_SIDE} pixels a side, got images "
                    f"{common[1]} wide by {common[0]} high; pass --size to scale them down"
                )
            return common, ""
        if self.options.enlarge:
            return size, ""
        framing = Framing(1, *size, self.options.crop)
        spare = {name: framing.spare(*header.shape[1:]) for name, header in headers.items()}
        smallest = min(spare, key=spare.__getitem__)
        lowered = tuple(max(1, round(side * min(1, spare[smallest]))) for side in size)
        if spare[smallest] >= min(1, statistics.median(spare.values())):
            return lowered, ""
        return lowered, (
            f"{smallest} is smaller than most, and lowers the frame size to "
            f"{lowered[0]} high by {lowered[1]} wide"
        )


def _is_for_pillow(path: Path) -> bool:
    """Whether a file is a GIF or another kind of image; many a downloaded .gif is an MP4."""
    with path.open("rb") as file:
        return file.read(4) == b"GIF8" or suffix(path) in IMAGES


@contextmanager
def _naming(frame: str) -> Iterator[None]:
    """Say which frame of a folder is the damaged one."""
    try:
        yield
    except InputError:
        raise
    except DECODING_ERRORS as error:
        raise Damaged(f"{frame}: {reason(error)}") from error
