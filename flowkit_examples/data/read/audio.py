"""Reading sounds, as samples or as log-mel spectrograms."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache as once
from itertools import chain, groupby
from numbers import Integral
from operator import itemgetter
from typing import IO

import av
import numpy as np
import soundfile
import torch
from av.container import InputContainer
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from flowkit_examples.data import cache, listing
from flowkit_examples.data.cache import Header, Plan, Writer
from flowkit_examples.data.damage import CUT_SHORT, Damaged, check_start, reading
from flowkit_examples.data.limits import FRAMES
from flowkit_examples.data.listing import SOUNDS, Listing, PathLike
from flowkit_examples.data.read.media import open_media, packets
from flowkit_examples.data.sequences import Clips, check_clip_length
from flowkit_examples.errors import InputError

RATE, BANDS = 8000, 40

_HOP_SECONDS = 0.016
# Above the rounding noise of 16 bits, so that silence is the same however it was saved.
_FLOOR = 1e-9
# Encoders differ in whether an MP3's length counts its header's frame and their own delay.
_MP3_SLACK = 2 * 1152

Pieces = Iterator[tuple[int, np.ndarray]]
"""A sound's parts in order, each a sample rate and ``(channels, n)`` samples of any type."""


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
    with reading(path), path.open("rb") as file, _open(file) as (own, _, pieces):
        return torch.from_numpy(np.concatenate(list(_mono(pieces, rate or own)))), rate or own


def read_spectrograms(
    path: PathLike,
    *,
    frames: int | None = None,
    rate: int = RATE,
    bands: int = BANDS,
    skip_damaged: bool = False,
) -> Clips:
    """Read sounds as log-mel spectrograms: float32 clips ``(T, bands)``, a frame every 16 ms.

    Frame ``t`` is the natural logarithm of the power in triangular bands, evenly spaced in mels,
    under a Hann window of two hops that is centred on hop ``t``.

    Args:
        path: A sound file, or a folder or .zip that holds them at any depth.
        frames: Cut each sound into clips of this length, as `read_clips` does.
        rate: Every sound is resampled to this rate first, so its own makes no difference.
        bands: The number of mel bands, which reach up to 0.45 times ``rate``.
        skip_damaged: Leave out damaged files, with a warning that names each.
    """
    check_clip_length(frames)
    _check_rate(rate)
    # Mels are proportional to log(1 + f / 700). The narrowest band must hold a bin of the spectrum.
    most = int(2 * np.log1p(0.45 * rate / 700) / np.log1p(rate / (2 * _hop(rate)) / 700)) - 2
    if not 1 <= bands <= most:
        raise InputError(f"expected 1 to {most} mel bands at {rate} Hz, got {bands}")
    found = listing.listed(path)
    with ExitStack() as stack:
        path, archive = found.path, None
        if path.is_file() and listing.suffix(path) == ".zip":
            with reading(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
            members = {n for n in archive.namelist() if not n.endswith("/")}
            members = {n for n in members if not listing.is_stray(n.removeprefix("./"))}
            found = Listing(path, path, sorted(members, key=listing.natural_key))
        root, names = listing.list_files(found, "sounds", SOUNDS)
        reader = _Reader(root, names, archive, rate, bands)
        return Clips(cache.load(path, ["mel", rate, bands], reader, skip_damaged), frames)


def sound_of(frames: np.ndarray, rate: int = RATE) -> np.ndarray:
    """Samples whose spectrogram is about ``(T, bands)``, with phases by Griffin and Lim."""
    import librosa  # It takes seconds to load.

    filters, hop = _filters(rate, frames.shape[1]), _hop(rate)
    power = np.exp(frames.astype(np.float64))
    spectra = (power / filters.sum(0)) @ filters.T
    for _ in range(20):  # Richardson and Lucy's steps, which stay positive.
        spectra *= (power / (spectra @ filters + _FLOOR**2)) @ filters.T
    magnitudes = np.pad(hop * np.sqrt(spectra), [(0, 2), (0, 0)]).T
    samples = librosa.griffinlim(magnitudes, n_iter=64, hop_length=hop, init=None)
    return samples[: len(frames) * hop - 1]


@dataclass
class _Reader(cache.Reader):
    archive: zipfile.ZipFile | None
    rate: int
    bands: int

    def stamp(self, name: str) -> object:
        return super().stamp("" if self.archive else name)

    def probe(self, name: str) -> Header:
        with self._file(name) as file, _open(file) as (_, seconds, _):
            FRAMES.check(self.root / name, frames := int(seconds / _HOP_SECONDS))
        return Header((self.bands,), frames)

    def plan(self, headers: dict[str, Header]) -> Plan:
        return {"shape": [self.bands], "dtype": "float32"}

    def decode(self, name: str, out: Writer) -> None:
        filters, hop = _filters(self.rate, self.bands), _hop(self.rate)
        window = np.hanning(2 * hop + 1)[:-1] / hop
        held = silence = np.zeros(hop)
        with self._file(name) as file, _open(file) as (_, _, pieces):
            for piece in chain(_mono(pieces, self.rate), [silence]):
                if len(held := np.concatenate([held, piece])) >= len(window):
                    windows = sliding_window_view(held, len(window))[::hop]
                    out.write(np.log(np.abs(np.fft.rfft(windows * window)) ** 2 @ filters + _FLOOR))
                    held = held[len(windows) * hop :]
        out.end(rate=self.rate / hop)

    def _file(self, name: str) -> IO[bytes]:
        return self.archive.open(name) if self.archive else (self.root / name).open("rb")


def _check_rate(rate: int) -> None:
    if not isinstance(rate, Integral) or not 1000 <= rate <= 768_000:
        raise InputError(f"expected a whole sample rate from 1000 to 768000, got {rate}")


def _hop(rate: int) -> int:
    return round(rate * _HOP_SECONDS)


@once
def _filters(rate: int, bands: int) -> np.ndarray:
    """``(bins, bands)``. They end at 0.45 times the rate, since resamplers differ above that."""
    from librosa.filters import mel  # It takes seconds to load, and a cached read does without.

    size, top = 2 * _hop(rate), 0.45 * rate
    return mel(sr=rate, n_fft=size, n_mels=bands, fmax=top, htk=True, norm=None, dtype=float).T


@contextmanager
def _open(file: IO[bytes]) -> Iterator[tuple[int, float, Pieces]]:
    """A sound's rate, its seconds and its samples: by libsndfile if they are stored plainly."""
    with ExitStack() as stack:
        if sound := _uncompressed(file):
            blocks = stack.enter_context(sound).blocks(2**16, always_2d=True)
            rate = sound.samplerate
            yield rate, sound.frames / rate, ((rate, block.T) for block in blocks)
            return
        container = stack.enter_context(open_media(file, "a sound", SOUNDS, max_probe_packets="1"))
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise Damaged("it has no sound that FFmpeg can decode")
        seconds = (container.duration or 0) / av.time_base
        yield container.streams.audio[0].rate, seconds, _decoded(container, file)


def _uncompressed(file: IO[bytes]) -> soundfile.SoundFile | None:
    if check_start(file) not in (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM"):
        return None
    with suppress(soundfile.LibsndfileError):
        sound = soundfile.SoundFile(file)
        # libsndfile plays what there is, and only its log tells of the size that the header states.
        sizes = re.search(
            r"(?i)(?:RIF[FX]|FORM)(?: size)? : (\d+) \(should be (\d+)", sound.extra_info
        )
        stated, size = map(int, sizes.groups()) if sizes else (0, 0)
        # A program that writes to a pipe cannot know the size, and puts about the most that fits.
        if size + 8 < stated < 2**63 - 1 and stated != 2**32 - 1 and abs(stated - 2**31) >= 2**13:
            raise Damaged(CUT_SHORT)
        if sound.frames and sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE")):
            return sound
    return None


def _decoded(container: InputContainer, file: IO[bytes]) -> Pieces:
    stream, seconds = container.streams.audio[0], 0.0
    for packet in packets(container, stream, file):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            if bytes(packet)[:3] in (b"ID3", b"TAG"):  # Where two MP3s were joined.
                continue
            raise
        for frame in frames:
            values = frame.to_ndarray()
            seconds += frame.samples / stream.rate  # An MP3 frame's own rate is that of the last.
            yield (
                stream.rate,
                values if frame.format.is_planar else values.reshape(frame.samples, -1).T,
            )
    slack = {"flac": 0.5, "mp3": _MP3_SLACK}.get(container.format.name)
    stated = (stream.duration or 0) * (stream.time_base or 0)
    if slack and "estimated" not in container.metadata and (stated - seconds) * stream.rate > slack:
        raise Damaged(CUT_SHORT)


def _mono(pieces: Pieces, rate: int) -> Iterator[np.ndarray]:
    own = None
    for own, stretch in groupby(pieces, itemgetter(0)):
        means = (_mean(values) for _, values in stretch)
        yield from means if own == rate else _resampled(means, own, rate)
    if own is None:
        raise Damaged("it holds no samples")


def _mean(values: np.ndarray) -> np.ndarray:
    mono = values.mean(0, dtype=np.float64)
    if values.dtype.kind != "f":
        mono = mono / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")
    if not np.isfinite(mono).all():
        raise Damaged("it holds NaN or infinite samples")
    return mono.astype(np.float32)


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
