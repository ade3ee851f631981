"""Reading sounds, as samples or as log-mel spectrograms."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
import soundfile
import torch
from torch import Tensor

from flowkit_examples.data import cache, listing
from flowkit_examples.data.cache import Header, Plan, Writer
from flowkit_examples.data.damage import Damaged, check_start, reading
from flowkit_examples.data.limits import check_frames
from flowkit_examples.data.listing import SOUNDS, Listing, PathLike
from flowkit_examples.data.read.media import open_media
from flowkit_examples.data.read.mel import HOP_SECONDS, LogMel
from flowkit_examples.data.sequences import Clips, check_clip_length
from flowkit_examples.errors import InputError

RATE, BANDS = 8000, 40


def read_audio(path: PathLike, *, rate: int | None = None) -> tuple[Tensor, int]:
    """Read a sound file as the mean of its channels, with full scale at ±1.

    Args:
        path: The file.
        rate: Samples in a second. By default, the file's own.

    Returns:
        The float32 samples, and their rate.
    """
    if rate is not None:
        _check_rate(rate)
    path = listing.existing(path)
    with reading(path), path.open("rb") as file, _open(file) as sound:
        rate = rate or sound.rate
        return torch.from_numpy(np.concatenate(list(_samples(sound, rate)))), rate


def read_spectrograms(
    path: PathLike,
    *,
    frames: int | None = None,
    rate: int = RATE,
    bands: int = BANDS,
    skip_damaged: bool = False,
) -> Clips:
    """Read sounds as log-mel spectrograms: float32 clips ``(T, bands)``, a frame every 16 ms.

    Args:
        path: A sound file, or a folder or .zip that holds them at any depth.
        frames: Cut each sound into clips of this length, as `read_clips` does.
        rate: Every sound is resampled to this rate first, so its own makes no difference.
        bands: The number of mel bands, which reach up to 0.45 times ``rate``.
        skip_damaged: Leave out damaged files, with a warning that names each.
    """
    check_clip_length(frames)
    _check_rate(rate)
    analysis, found = LogMel(rate, bands), listing.listed(path)
    with ExitStack() as stack:
        path, archive = found.path, None
        if path.is_file() and listing.suffix(path) == ".zip":
            with reading(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
            members = {n for n in archive.namelist() if not n.endswith("/")}
            members = {n for n in members if not listing.is_stray(n.removeprefix("./"))}
            found = Listing(path, path, sorted(members, key=listing.natural_key))
        root, names = listing.list_files(found, SOUNDS)
        if not names:
            raise listing.nothing_found(found, "sounds", SOUNDS)
        reader = _Reader(root, names, archive, analysis)
        return Clips(cache.load(path, ["mel", rate, bands], reader, skip_damaged), names, frames)


@dataclass
class _Reader:
    root: Path
    names: list[str]
    archive: zipfile.ZipFile | None
    analysis: LogMel

    def stamp(self, name: str) -> str:
        if self.archive is None:
            return listing.stamp(self.root / name)
        info = self.archive.getinfo(name)
        return f"{info.file_size} {info.CRC}"

    def probe(self, name: str) -> Header:
        with self._file(name) as file, _open(file) as sound:
            frames = int(sound.seconds / HOP_SECONDS)
        check_frames(self.root / name, frames)
        return Header((self.analysis.bands,), frames)

    def plan(self, headers: dict[str, Header]) -> Plan:
        return {"shape": [self.analysis.bands], "dtype": "float32"}

    def decode(self, name: str, plan: Plan, out: Writer) -> None:
        with self._file(name) as file, _open(file) as sound:
            for block in self.analysis(_samples(sound, self.analysis.rate)):
                out.write(block)
        out.end(rate=self.analysis.rate / self.analysis.hop)

    def _file(self, name: str) -> IO[bytes]:
        return self.archive.open(name) if self.archive else (self.root / name).open("rb")


def _check_rate(rate: int) -> None:
    if not isinstance(rate, Integral) or not 1000 <= rate <= 768_000:
        raise InputError(f"expected a whole sample rate from 1000 to 768000, got {rate}")


class _Sound(NamedTuple):
    rate: int
    seconds: float
    pieces: Iterator[np.ndarray]
    """Each ``(channels, n)``, of any type."""
    least: int = 0
    """How many samples the header promises, in a format whose header is exact."""


@contextmanager
def _open(file: IO[bytes]) -> Iterator[_Sound]:
    # FFmpeg takes a big-endian WAV for a little-endian one, and W64's padding for samples.
    if check_start(file) in (b"RIFX", b"riff"):
        with soundfile.SoundFile(file) as sound:
            blocks = (block.T for block in sound.blocks(2**16, always_2d=True))
            yield _Sound(sound.samplerate, sound.frames / sound.samplerate, blocks)
        return
    # Without this limit it spends most of its time searching plain samples for another codec.
    with open_media(file, "a sound", SOUNDS, max_probe_packets="1") as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise Damaged("it has no sound that FFmpeg can decode")
        stream = container.streams.audio[0]
        pieces = (
            f.to_ndarray() if f.format.is_planar else f.to_ndarray().reshape(f.samples, -1).T
            for f in container.decode(stream)
        )
        least = (stream.duration or 0) if container.format.name == "flac" else 0
        yield _Sound(stream.rate, (container.duration or 0) / av.time_base, pieces, least)


def _samples(sound: _Sound, rate: int) -> Iterator[np.ndarray]:
    return _mono(sound) if rate == sound.rate else _resampled(_mono(sound), sound.rate, rate)


def _mono(sound: _Sound) -> Iterator[np.ndarray]:
    count = 0
    for values in sound.pieces:
        mono = values.mean(0, dtype=np.float64)
        if values.dtype.kind != "f":
            mono = mono / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")
        if not np.isfinite(mono).all():
            raise Damaged("it holds NaN or infinite samples")
        count += len(mono)
        yield mono.astype(np.float32)
    if count == 0:
        raise Damaged("it holds no samples")
    if count < sound.least:
        raise Damaged(f"it has only {count:,} of its {sound.least:,} samples")


def _resampled(pieces: Iterable[np.ndarray], source: int, target: int) -> Iterator[np.ndarray]:
    resampler = av.AudioResampler("flt", "mono", target)
    read = written = 0

    def convert(piece: np.ndarray) -> np.ndarray:
        frame = av.AudioFrame.from_ndarray(piece[None], "flt", "mono")
        frame.sample_rate = source
        return np.concatenate([piece[:0], *(f.to_ndarray()[0] for f in resampler.resample(frame))])

    for piece in pieces:
        read += len(piece)
        written += len(converted := convert(piece))
        yield converted
    # Silence pushes out what the filter holds, which a flush fails to do for a very short sound.
    silence = np.zeros(256 * max(1, source // target), np.float32)
    yield convert(silence)[: max(1, round(read * target / source)) - written]
