"""A look or a motion as a swap takes it, from a file, a folder or memory."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from flowkit_examples.cnf_video.carry.pairing import Pairing
from flowkit_examples.cnf_video.carry.pixels import SIDE, shrunk
from flowkit_examples.cnf_video.data import spread
from flowkit_examples.data import read_clips, read_frames
from flowkit_examples.data.listing import ARRAYS, IMAGES, VIDEOS, Listing, PathLike, listed, suffix
from flowkit_examples.data.read.array import main_array
from flowkit_examples.data.read.image import as_shown
from flowkit_examples.data.read.picture_arrays import holds_pictures
from flowkit_examples.errors import InputError

FPS = 25
"""The rate of what has no clock."""

_SMALLEST, _FULL_HD = 16, (1920, 1080)
# The two frames that agree best are chosen among so many, from the first so many of each.
_MOTIONS, _LOOKS, _SEARCHED = 12, 4, 250


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@dataclass(frozen=True)
class Footage:
    """One recording, which can be played any number of times."""

    source: Any
    layout: str | None = None

    def __iter__(self) -> Iterator[tuple[float, Tensor]]:
        """Each frame as floats ``(1, C, H, W)``, after the second at which it ends."""
        if is_path(self.source) and suffix(self.source) not in ARRAYS:
            for _, end, frame in read_frames(self.source, FPS):
                yield end, _floats(torch.from_numpy(frame).permute(2, 0, 1)[None])
        else:
            for count, row in enumerate(self._rows(), 1):
                yield count / FPS, _floats(row)

    def at_rate(self, fps: float | None) -> Iterator[Tensor]:
        """The frame that is on screen so many times a second, or with None each frame once."""
        shown = 0
        for count, (end, frame) in enumerate(self, 1):
            due = math.ceil(end * fps - 1e-3) if fps else count
            yield from itertools.repeat(frame, due - shown)
            shown = due

    def _rows(self) -> Iterable[Tensor]:
        if not is_path(self.source):
            return _in_memory(self.source).split(1)
        if not self.layout and (picture := picture_in(self.source)) is not None:
            return [_in_memory(picture)]
        own_size: dict[str, Any] = {"size": max(_FULL_HD), "crop": "none", "enlarge": False}
        clips = read_clips(self.source, layout=self.layout, **own_size)
        if len(clips) > 1:
            raise InputError(
                f"expected one clip in {self.source}, got {len(clips)}; save each apart"
            )
        return (clips.frames([i]) for i in range(clips.lengths[0]))

    def some(self, most: int, reduced: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Evenly spaced early frames, of which never more than twice ``most`` are held."""
        kept, step = [], 1
        for i, (_, frame) in enumerate(itertools.islice(self, _SEARCHED if most > 1 else 1)):
            if i % step == 0:
                kept.append(reduced(frame))
            if len(kept) == 2 * most:
                kept, step = kept[::2], 2 * step
        return [kept[i] for i in spread(len(kept), most)]

    def paired_with(self, looks: list[Tensor]) -> Pairing:
        return Pairing.of(torch.cat(self.some(_MOTIONS, lambda x: shrunk(x, 3 * SIDE))), looks)


def picture_in(path: PathLike) -> np.ndarray | None:
    """What an ``.npy`` holds, if that has the shape of one picture."""
    if suffix(path) != ".npy" or (stored := main_array(Path(path))) is None:
        return None
    shape = stored.shape
    single = len(shape) == 2 or (len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3, 4)))
    return stored.mapped() if single and sorted(shape)[-2] >= _SMALLEST else None


def _in_memory(source: Any) -> Tensor:
    """Pictures with their channels first or last, or with none, as ``(T, C, H, W)``."""
    if isinstance(source, Image.Image):  # Its array may hold a palette's indices, or lie sideways.
        source = as_shown(source).convert("RGBA")
    x = source.detach().cpu() if isinstance(source, Tensor) else torch.from_numpy(np.array(source))
    given = tuple(x.shape)
    if last := x.ndim in (3, 4) and x.shape[-1] in (1, 3, 4):
        x = x.movedim(-1, -3)
    elif x.ndim == 2 or (x.ndim == 3 and len(x) not in (1, 3)):
        x = x.unsqueeze(-3)
    x = x[None] if x.ndim == 3 else x
    if x.ndim != 4 or not (last or x.shape[1] in (1, 3)) or not x.numel():
        raise InputError(
            "expected a picture or one clip with 1 or 3 channels, such as (T, C, H, W) or "
            f"(T, H, W, C), got the shape {given}"
        )
    if x.dtype != torch.uint8 and not (x.is_floating_point() and 0 <= x.min() <= x.max() <= 1.001):
        raise InputError(
            f"expected bytes, or floats in [0, 1], got {x.dtype} from {x.min():g} to {x.max():g}; "
            "divide it by its white"
        )
    return x


def _floats(frame: Tensor) -> Tensor:
    if min(frame.shape[2:]) < _SMALLEST:
        raise InputError(
            f"expected {_SMALLEST} pixels or more on each side, got {tuple(frame.shape[2:])}"
        )
    frame = frame / 255 if frame.dtype == torch.uint8 else frame.float()
    # What is transparent lies over black, as in a file.
    return (frame[:, :3] * frame[:, 3:] if frame.shape[1] == 4 else frame).contiguous()


def looks_in(look: Any, layout: str | None = None, most: int = _LOOKS) -> list[Tensor]:
    """A few pictures from a photograph, a clip, or a folder of either."""
    sources = [look]
    if is_path(look) and (paths := _pictorial(listed(look), VIDEOS + IMAGES + ARRAYS)):
        sources = [paths[i] for i in spread(len(paths), most)]
    each = most // len(sources)
    return [x for source in sources for x in Footage(source, layout).some(each, _within_full_hd)]


def _pictorial(found: Listing, suffixes: tuple[str, ...]) -> list[Path]:
    """The files with these suffixes, but for arrays of labels or landmarks."""
    paths = (found.root / name for name in found.having(suffixes))
    return [
        path
        for path in paths
        if suffix(path) not in ARRAYS
        or holds_pictures(path) is not False
        or picture_in(path) is not None
    ]


def _within_full_hd(picture: Tensor) -> Tensor:
    shape = picture.shape[2:]
    scale = min(_FULL_HD[0] / max(shape), _FULL_HD[1] / min(shape))
    if scale >= 1:
        return picture
    size = [round(n * scale) for n in shape]
    return F.interpolate(picture, size, mode="bicubic", antialias=True).clamp(0, 1)


def recordings_in(source: Any) -> list[Path]:
    """The separate recordings of a folder, or none if the source is itself one recording."""
    if not is_path(source) or not (found := listed(source)).path.is_dir():
        return []
    clips = _pictorial(found, VIDEOS + ARRAYS)
    folders = dict.fromkeys((found.root / name).parent for name in found.having(IMAGES))
    # Pictures beside the recordings are their covers, and alone they are one recording.
    others = [folder for folder in folders if folder != found.root]
    return clips + (others if clips or not others else list(folders))
