"""What a run learns of speech: how an average speaker says each sound of the training data."""

import itertools
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from flowkit_examples.cnf_video.codecs import vocoder, voice
from flowkit_examples.cnf_video.codecs.base import Standardizer
from flowkit_examples.cnf_video.codecs.voice import Voice
from flowkit_examples.cnf_video.data import Dataset, spread
from flowkit_examples.data import Clips
from flowkit_examples.data.listing import suffix
from flowkit_examples.data.read.audio import read_audio
from flowkit_examples.training.run import Run

_SOUNDS, _LEAST_FRAMES, _ROUNDS, _MOST_SECONDS = 256, 20, 6, 900
_REACH = range(-9, 10, 3)
_USUAL_PITCH = np.log(160)
# The share of a new speaker's variance that the nearest sounds miss, if training had the words.
_FAMILIAR = 0.43


class SoundCodec(Standardizer):
    """Scales spectrograms for the flow, and tells a swap what is said, apart from who says it."""

    sounds: Tensor
    """``(K, 7, P)``: the k-means of 180 ms of envelopes, with each speaker's own mean removed."""
    used: Tensor
    """How many of those, and of their points, the training data had enough speech for."""

    def __init__(self, features: int) -> None:
        super().__init__(features)
        points = voice.points_at(voice.WIDEST_RATE)
        self.register_buffer("sounds", torch.zeros(_SOUNDS, len(_REACH), points))
        self.register_buffer("used", torch.zeros(2, dtype=torch.long))

    def fit(self, data: Dataset, run: Run) -> None:
        super().fit(data, run)
        clips = data.split.train
        seconds = int(data.lengths[clips].sum()) / (data.clips.fps or 1)
        clips = clips[spread(len(clips), int(len(clips) * _MOST_SECONDS / seconds) + 1)]
        recordings = itertools.groupby(clips.tolist(), data.clips.sources.__getitem__)
        heard = (voice.voice_of(vocoder.analyse(*sound_of(data, [*c]))) for _, c in recordings)
        if voices := [part for part in heard if part.voiced.any()]:
            self.learn(voices, torch.Generator().manual_seed(run.seed_for("sounds")))

    def learn(self, voices: list[Voice], generator: torch.Generator) -> None:
        """Cluster the speech of some recordings, in the band that all of them have."""
        points = min(v.envelope.shape[1] for v in voices)
        windows = torch.cat([_windows(v.below(points))[torch.tensor(v.level) > 0] for v in voices])
        if not (count := min(_SOUNDS, len(windows) // _LEAST_FRAMES)):
            return
        keys, sounds = _keys(windows, windows), windows.new_zeros(count, *windows.shape[1:])
        centres = keys[torch.randperm(len(keys), generator=generator)[:count]]
        for _ in range(_ROUNDS):
            nearest = torch.cdist(keys, centres).argmin(1)
            sizes = nearest.bincount(minlength=count).clamp(min=1)[:, None]
            centres = torch.zeros_like(centres).index_add(0, nearest, keys) / sizes
        self.sounds[:count, :, :points] = sounds.index_add(0, nearest, windows) / sizes[..., None]
        self.used.copy_(torch.tensor([count, points]))

    def said(self, speech: Voice, pitch: float) -> tuple[np.ndarray, float]:
        """The speech as an average speaker of that log ``pitch`` would say it; see `voice.Said`."""
        count, points = self.used.tolist()
        speech = speech.below(points)
        sounds = self.sounds[:count, :, : speech.envelope.shape[1]].cpu().float()
        keys = _keys(_windows(speech), sounds)
        apart = torch.cdist(keys, _keys(sounds, sounds)).square()
        missed, whole = (
            np.average(x, 0, speech.weights) for x in (apart.amin(1), keys.square().sum(1))
        )
        expected = (-apart / 2).softmax(1) @ sounds[:, len(_REACH) // 2]
        average = voice.stretched(speech._replace(envelope=expected.numpy()), _stretch(pitch))
        return average.envelope, float(missed / (whole + 1e-6) / _FAMILIAR)


def _stretch(pitch: float) -> float:
    """From the average vocal tract to the one that goes with a log pitch."""
    return (pitch - _USUAL_PITCH) / 4


def _windows(speech: Voice) -> Tensor:
    """The frames around each, on the average vocal tract and less the mean of 4 seconds."""
    speech = voice.stretched(speech, -_stretch(speech.usual_pitch()))
    x, weights = speech.envelope - speech.mean(), speech.weights[:, None]
    sums, counts = (ndimage.uniform_filter1d(y, 400, 0) for y in (weights * x, weights))
    windows = voice.around(x - sums / (counts + 0.01), _REACH)
    return torch.tensor(windows, dtype=torch.float32).unflatten(1, (len(_REACH), -1))


def _keys(windows: Tensor, like: Tensor) -> Tensor:
    """The broad shapes of ``(N, 7, P)``, half-way whitened by those of ``like``."""
    basis = torch.from_numpy(voice.cosines(windows.shape[2])[:, : voice.BROAD])
    scale = ((like[:, len(_REACH) // 2] @ basis).var(0, correction=0) + 0.1) ** 0.25
    return (windows @ basis / scale / len(_REACH) ** 0.5).flatten(1)


def sound_of(data: Dataset, clips: list[int]) -> tuple[np.ndarray, int]:
    """The samples of some clips of one recording, end to end, and their rate."""
    source, path = data.clips.sources[clips[0]], Path(data.path)
    if path.is_file() and suffix(path) == ".zip":
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            samples, rate = read_audio(archive.extract(source, folder))
    else:
        samples, rate = read_audio(path / source if path.is_dir() else path)
    assert isinstance(data.clips, Clips)
    starts, step = data.clips.starts, rate / (data.clips.fps or 1)
    spans = [(starts[clip], starts[clip] + data.clips.lengths[clip]) for clip in clips]
    return np.concatenate([samples[round(a * step) : round(b * step)] for a, b in spans]), rate


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: Literal["sounds"] = "sounds"

    def build(self, shape: tuple[int, ...]) -> SoundCodec:
        return SoundCodec(shape[0])
