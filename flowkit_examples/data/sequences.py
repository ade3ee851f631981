"""What the readers return: views of a cache entry, which hand out tensors on demand."""

import hashlib
import statistics
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral
from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flowkit_examples.data.cache import Entry
from flowkit_examples.data.read.framing import Box
from flowkit_examples.errors import InputError


class _Items(Sequence[Tensor]):
    def __init__(self, entry: Entry) -> None:
        self._frames = entry.frames
        self.names: list[str] = []
        self.shape: tuple[int, ...] = entry.frames.shape[1:]
        self.skipped = list(entry.findings.damage)
        self.whites: dict[str, float] = entry.plan.get("whites", {})
        self.checksum = _with_sizes(entry.checksum, self.shape)

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        # A copy, because the map is read-only and a tensor is not.
        return torch.from_numpy(self._frames[self._rows(range(len(self))[index])].copy())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} items, frames of shape {self.shape})"

    def _rows(self, index: int) -> int | slice:
        return index


class Images(_Items):
    """A sequence of uint8 images ``(C, H, W)``, read from disk on demand.

    Attributes:
        names: Each image's file, relative to the path that was read, in natural order. Row 3 of
            an array, or page 3 of a TIFF stack, is ``faces.npy[3]``.
        shape: ``(C, H, W)``.
        skipped: The damaged files that were left out.
        whites: The value that became 255, for each type of array or of picture deeper than 8 bits.
        checksum: A number that changes with any pixel, and not with the files' names or place.

    Example:
        >>> import tempfile
        >>> from flowkit_examples.data import read_images
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/a.npy", np.zeros((2, 32, 32, 3), np.uint8))
        ...     images = read_images(f"{folder}/a.npy", size=16)
        ...     picture, box = images.original(1)
        >>> images.names, images.shape, box
        (['a.npy[0]', 'a.npy[1]'], (3, 16, 16), (0, 0, 32, 32))
    """

    def __init__(self, entry: Entry, decode: Callable[[str, int], tuple[np.ndarray, Box]]) -> None:
        super().__init__(entry)
        self._decode, self._files, self._firsts = decode, list[str](), dict[str, int]()
        for file, suffix, _, rows in entry.recordings:
            name, count = file + suffix, rows.stop - rows.start
            self.names += [name] if count == 1 else (f"{name}[{i}]" for i in range(count))
            self._files += [file] * count
            self._firsts.setdefault(file, rows.start)

    @cached_property
    def contents(self) -> list[int]:
        """A number for each image that only its copies share, whatever their names and formats."""
        return [_digest(pixels) for pixels in self._frames]

    def original(self, index: int) -> tuple[Tensor, Box]:
        """Decode one image again, upright and at the file's own size.

        Returns:
            The uint8 ``(C, H, W)`` picture, and the left, top, right and bottom edge of the part of
            it that ``self[index]`` shows, in pixels. Where bars were added, they lie outside it.
        """
        file = self._files[row := range(len(self))[index]]
        picture, box = self._decode(file, row - self._firsts[file])
        return torch.from_numpy(picture), box

    def frames(self, indices: ArrayLike) -> Tensor:
        """The images at these indices as one batch, ``(len(indices), C, H, W)``."""
        return torch.from_numpy(self._frames.take(np.asarray(indices, np.int64), axis=0))


class Clips(_Items):
    """A sequence of clips ``(T, *shape)``, read from disk on demand.

    Attributes:
        sources: The recording that each clip is from: a file or a folder of frames, relative to
            the path that was read, or a row of an array, such as ``moves.npy[3]``.
        names: The source, with the frames added where a clip is a part of it: ``a.mp4[16:32]``.
        starts: Each clip's first frame in its source.
        lengths: Each clip's number of frames.
        shape: The shape of one frame: ``(C, H, W)`` for video, and otherwise ``(D,)``.
        step_shape: The axes that a vector had in its array, such as ``(joints, 3)``.
        columns: The names of a vector's numbers, if they came from tables with a header.
        fps: The median frame rate of the sources, or None if none of them has one.
        skipped: The damaged files that were left out.
        whites: The value that became 255, for each type of array or of picture deeper than 8 bits.
        checksum: A number that changes with any value or length, and not with the files' names or
            place.

    Example:
        >>> import tempfile
        >>> from flowkit_examples.data import read_clips
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/a.npy", np.zeros((2, 8, 32, 32, 3), np.uint8))
        ...     clips = read_clips(f"{folder}/a.npy", size=16)
        >>> clips.names, clips.shape
        (['a.npy[0]', 'a.npy[1]'], (3, 16, 16))
        >>> clips.cut(4).names[:2]
        ['a.npy[0][0:4]', 'a.npy[0][4:8]']
    """

    def __init__(self, entry: Entry, frames: int | None) -> None:
        super().__init__(entry)
        self._entry = entry
        rates = [recording.rate for recording in entry.recordings if recording.rate]
        self.fps = statistics.median_low(rates) if rates else None
        self.step_shape = tuple(entry.plan.get("step_shape", self.shape))
        self.columns: list[str] = entry.plan.get("columns", [])
        self.sources: list[str] = []
        self.starts: list[int] = []
        self.lengths: list[int] = []
        rows = []
        for file, suffix, _, own in entry.recordings:
            source, total = file + suffix, own.stop - own.start
            length = min(frames or total, total)
            for start in range(0, total - length + 1, length):
                whole = length == total
                self.names.append(source if whole else f"{source}[{start}:{start + length}]")
                self.sources.append(source)
                self.starts.append(start)
                self.lengths.append(length)
                rows.append(own.start + start)
        self.checksum = _with_sizes(self.checksum, [*rows, *self.lengths])
        self._first_rows = np.array(rows)
        self._first_indices = np.cumsum([0, *self.lengths])

    @cached_property
    def contents(self) -> list[int]:
        """A number for each clip that only the same part of a copy of its recording shares."""
        whole = {r.file + r.suffix: _digest(self._frames[r.rows]) for r in self._entry.recordings}
        return [whole[s] + start for s, start in zip(self.sources, self.starts, strict=True)]

    def frames(self, indices: ArrayLike) -> Tensor:
        """Single frames, ``(len(indices), *shape)``, counted through all the clips in order."""
        flat, total = np.asarray(indices, np.int64), self._first_indices[-1]
        if flat.size and not 0 <= flat.min() <= flat.max() < total:
            raise IndexError(
                f"expected indices from 0 to {total - 1}, got {flat.min()} to {flat.max()}"
            )
        clips = np.searchsorted(self._first_indices, flat, side="right") - 1
        rows = self._first_rows[clips] + flat - self._first_indices[clips]
        return torch.from_numpy(self._frames.take(rows, axis=0))

    def cut(self, frames: int | None) -> "Clips":
        """The same recordings in clips of another length, or whole, without reading them again."""
        check_clip_length(frames)
        return Clips(self._entry, frames)

    def _rows(self, index: int) -> slice:
        return slice(self._first_rows[index], self._first_rows[index] + self.lengths[index])


def check_clip_length(frames: int | None) -> None:
    if frames is not None and (not isinstance(frames, Integral) or frames < 1):
        raise InputError(f"expected --frames to be a whole number, 1 or more, got {frames}")


def _digest(values: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(values.data).digest()[:7])


def _with_sizes(checksum: int, sizes: Sequence[int]) -> int:
    return zlib.crc32(np.array(sizes, "<i8").data, checksum)
