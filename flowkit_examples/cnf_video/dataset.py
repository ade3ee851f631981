"""What ``--data`` names, as batches of padded clips."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from flowkit_examples.data import read_clips
from flowkit_examples.data.read.audio import read_spectrograms
from flowkit_examples.data.read.kinds import Kind, kind_of
from flowkit_examples.data.read.labels import read_classes, read_labels
from flowkit_examples.data.read.vectors import read_vectors
from flowkit_examples.data.sequences import Clips
from flowkit_examples.data.sets.lpc import LpcSprites, holds_sheets
from flowkit_examples.data.sets.moving_sprites import MovingSprites
from flowkit_examples.data.sets.mpi3d import ArmClips, find_mpi3d
from flowkit_examples.data.split import split
from flowkit_examples.errors import InputError

BUILT_IN = ("s-dsprites", "c-dsprites")

Crop = Literal["center", "pad", "stretch", "none"]
Batch = tuple[Tensor, Tensor | None]
"""Right-padded sequences, and their lengths unless all are whole."""

_PROCEDURAL_CLIPS = 10_000
_LEAST_TO_VALIDATE = 10
_VALUES_AT_ONCE = 2**19


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files become clips."""

    size: int | None = None
    """The side of a frame: by default 64, or 32 for a built-in set. Frames are never enlarged."""
    frames: int | None = None
    """The length of a clip. By default videos of over 32 frames are cut into clips of 8, and
    other sequences of over 256 frames into clips of 64."""
    fps: float | None = None
    """The frame rate to read video at; by default each file's own."""
    crop: Crop = "center"
    """How a picture is made square: keep its middle, add black bars, or distort it. With none it
    keeps its shape, and --size is its longer side."""
    layout: str | None = None
    """The axes of an array, such as NTHWC or TNHW; by default they are inferred."""
    skip_damaged: bool = False
    """Leave out damaged files, naming each, instead of stopping."""


@dataclass
class Dataset:
    clips: Clips | MovingSprites | LpcSprites | ArmClips
    kind: Kind
    factors: dict[str, Tensor] = field(default_factory=dict)
    """Each clip's class for each factor. Only the judge and the scores read them."""
    dynamic: tuple[str, ...] = ()
    """The factors that describe the motion."""
    test_fraction: float = 0.2
    groups: Tensor | None = None
    """Each clip's group, if the user knows which clips share their static factors."""

    def __post_init__(self) -> None:
        self.lengths = torch.tensor(self.clips.lengths)
        self.starts = self.lengths.cumsum(0) - self.lengths

    @property
    def axes(self) -> int:
        """2 or 3 if each vector lists points of that many coordinates, as a skeleton's does."""
        step = self.clips.step_shape if isinstance(self.clips, Clips) else ()
        return step[1] if len(step) == 2 and step[1] in (2, 3) else 0

    def split(self) -> tuple[Tensor, Tensor]:
        """The clips for training and for testing. The split is the same for every seed."""
        train, test = split(self.clips.sources, test_fraction=self.test_fraction)
        return torch.tensor(train), torch.tensor(test)

    def set_aside(self, clips: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """Split training clips into those to fit and those to validate on, which may be none."""
        if not share or len(clips) < _LEAST_TO_VALIDATE:
            return clips, clips[:0]
        sources = [self.clips.sources[clip] for clip in clips.tolist()]
        fitted, held_out = split(sources, test_fraction=share, seed=1)
        return clips[fitted], clips[held_out]

    def frames(self, indices: Tensor) -> Tensor:
        """Single frames as floats, counted through all the clips in order."""
        frames = self.clips.frames(indices)
        return frames / 255 if frames.dtype == torch.uint8 else frames

    def some_frames(self, clips: Tensor) -> Tensor:
        """A few frames from all through these clips, to take the data's scale from."""
        indices = self.frame_indices(clips)
        return self.frames(indices[spread(len(indices), self._frames_at_once())])

    def random_frames(self, clips: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Draw frames from each of these clips, as ``(B, count, ...)``."""
        times = torch.rand(len(clips), count, generator=generator) * self.lengths[clips, None]
        indices = self.starts[clips, None] + times.long()
        return self.frames(indices.flatten()).unflatten(0, indices.shape)

    def frame_indices(self, clips: Tensor) -> Tensor:
        return ranges(self.starts[clips], self.lengths[clips])

    def batch(self, clips: Tensor, longest: int | None = None) -> Batch:
        lengths = self.lengths[clips].clamp(max=longest or int(self.lengths.max()))
        return padded(self.frames(ranges(self.starts[clips], lengths)), lengths)

    def map_frames(self, apply: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
        """Pass these clips' frames through a function, holding only a few of them at once."""
        parts = self.frame_indices(clips).split(self._frames_at_once())
        return torch.cat([apply(self.frames(part)) for part in parts])

    def in_groups(self, clips: Tensor) -> Iterator[Tensor]:
        """Split clips into groups that are small enough to decode together."""
        yield from clips.split(max(self._frames_at_once() // int(self.lengths[clips].max()), 1))

    def varied(self, clips: Tensor, count: int) -> Tensor:
        """Choose clips to show: one from each recording, before a second from any."""
        seen: dict[str, int] = {}
        ranks = []
        for clip in clips.tolist():
            source = self.clips.sources[clip]
            seen[source] = seen.get(source, -1) + 1
            ranks.append(seen[source])
        ranked = torch.tensor(ranks)
        firsts = clips[ranked == 0]
        if len(firsts) >= count:  # Neighbours in name order tend to look alike.
            return firsts[spread(len(firsts), count)]
        return clips[ranked.argsort(stable=True)[:count]]

    def facts(self) -> dict[str, Any]:
        """Enough to tell that a resumed run has other data."""
        total = int(self.lengths.sum())
        some = self.frames(spread(total, 64))
        checksum = zlib.crc32(some.numpy().tobytes(), zlib.crc32(self.lengths.numpy().tobytes()))
        return {"clips": len(self.lengths), "frames": total, "checksum": checksum}

    def group_facts(self) -> dict[str, int]:
        return {} if self.groups is None else {"groups": zlib.crc32(self.groups.numpy().tobytes())}

    def check_fits(self, kind: Kind, shape: tuple[int, ...], name: str) -> None:
        if (self.kind, self.clips.shape) != (kind, shape):
            raise InputError(
                f"expected {kind} with frames of shape {shape}, as in training, but "
                f"{name} is {self.kind} with {self.clips.shape}"
            )

    def label(self, path: Path) -> None:
        """Take the factors from a table of classes by file name."""
        for name, values in read_labels(path, self.clips.sources).items():
            if values.dtype.kind == "f" or values.max() == 0:
                got = "fractions" if values.dtype.kind == "f" else "one class"
                raise InputError(
                    f"expected two classes or more in column {name!r} of {path}, got {got}; "
                    "remove the column, or group its values into classes"
                )
            self.factors[name] = torch.from_numpy(values)

    def group(self, groups: str) -> None:
        """Take the groups from each clip's top folder, or from a table laid out like labels."""
        sources = self.clips.sources
        if groups != "folders":
            names = read_classes(groups, sources, remedy="keep only the column of groups")
        elif loose := [source for source in sources if "/" not in source]:
            raise InputError(
                f"expected each recording inside a folder for its group, but {loose[0]!r} is not; "
                "move it into one, or give --groups a table"
            )
        else:
            names = [source.split("/")[0] for source in sources]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        if len(numbers) == 1:
            raise InputError(
                f"expected --groups to give two groups or more, got only {names[0]!r}; a group "
                "holds the recordings of one person or thing"
            )
        self.groups = torch.tensor([numbers[name] for name in names])

    def _frames_at_once(self) -> int:
        return max(min(_VALUES_AT_ONCE // torch.Size(self.clips.shape).numel(), 4096), 1)


def open_dataset(
    data: str, reading: Reading, like: Sequence[int] | None = None, **of_vectors: Any
) -> Dataset:
    """Open a built-in set or a path, for training or for a model whose frames are ``like``.

    ``of_vectors`` are the ``step_shape`` and ``columns`` that such a model was trained on.
    """
    size = like[-1] if like else reading.size
    if data in BUILT_IN:
        causal = data == "c-dsprites"
        clips = MovingSprites(_PROCEDURAL_CLIPS, reading.frames or 8, size or 32, causal)
        return Dataset(clips, "video", dict(clips.factors))
    if not data or not Path(data).exists():
        raise InputError(
            f"expected --data to be a file, a folder or one of {', '.join(BUILT_IN)}, "
            f"but {data or repr(data)} does not exist"
        )
    if holds_sheets(Path(data)):
        cast = LpcSprites(Path(data), size or 64)
        return Dataset(cast, "video", dict(cast.factors), cast.dynamic, cast.test_fraction)
    if stored := find_mpi3d(Path(data)):
        arm = ArmClips(stored, _PROCEDURAL_CLIPS, reading.frames or 8, size or 64)
        return Dataset(arm, "video", dict(arm.factors))
    kind = "video" if like and len(like) == 3 else kind_of(data, layout=reading.layout)
    common: dict[str, Any] = {"frames": reading.frames, "skip_damaged": reading.skip_damaged}
    if kind == "audio":
        return Dataset(read_spectrograms(data, **common), kind)
    if kind == "vectors":
        return Dataset(read_vectors(data, layout=reading.layout, **of_vectors, **common), kind)
    framing: dict[str, Any] = {"fps": reading.fps, "crop": reading.crop}
    if like and len(like) == 3:
        framing |= {"channels": like[0], "size": tuple(like[1:])}
    else:
        framing |= {"enlarge": False, "size": size or 64}
    return Dataset(read_clips(data, layout=reading.layout, **framing, **common), kind)


def open_for_training(data: str, reading: Reading, like: Sequence[int] | None = None) -> Dataset:
    """Open the data, cutting long recordings into clips unless the user chose a length."""
    dataset = open_dataset(data, reading, like)
    longest, cut = (32, 8) if dataset.kind == "video" else (256, 64)
    if reading.frames is None and dataset.lengths.max() > longest:
        return open_dataset(data, replace(reading, frames=cut), like)
    return dataset


def padded(frames: Tensor, lengths: Tensor) -> Batch:
    if (lengths == lengths[0]).all():
        return frames.unflatten(0, (len(lengths), -1)), None
    return torch.nn.utils.rnn.pad_sequence(list(frames.split(lengths.tolist())), True), lengths


def spread(total: int, count: int) -> Tensor:
    """At most ``count`` indices below ``total``, evenly spaced."""
    count = min(count, total)
    return torch.arange(count) * total // count


def ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    steps = torch.arange(int(lengths.max()))
    return (starts[:, None] + steps)[steps < lengths[:, None]]
