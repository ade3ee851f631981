"""Swaps of test recordings to listen to, for ``report.html``."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch

from flowkit_examples.cnf_video.data import Dataset
from flowkit_examples.cnf_video.export import write_sound
from flowkit_examples.cnf_video.signals import swap_sounds
from flowkit_examples.data import Clips
from flowkit_examples.data.listing import suffix
from flowkit_examples.data.read.audio import read_audio
from flowkit_examples.errors import InputError
from flowkit_examples.training.report import Report

_SECONDS = 9
_REAL = "An excerpt of a real recording"


def add_players(report: Report, data: Dataset) -> None:
    """Swap the first and the last of the test's speakers, both ways."""
    test, sources = data.split.test.tolist(), data.clips.sources
    people = sources if data.groups is None else data.groups.tolist()

    def recordings(first: int, same: list) -> list[tuple[np.ndarray, int]]:
        """The first few seconds of the test clips that have this clip's entry in ``same``."""
        clips = torch.tensor([clip for clip in test if same[clip] == same[first]])
        before = data.lengths[clips].cumsum(0) - data.lengths[clips]
        kept = clips[before < _SECONDS * (data.clips.fps or 1)].tolist()
        names = dict.fromkeys(sources[clip] for clip in kept)
        return [_sound_of(data, [c for c in kept if sources[c] == name]) for name in names]

    for number, (look, motion) in enumerate([(test[0], test[-1]), (test[-1], test[0])], 1):
        heading, folder = f"Voice swap {number}", report.folder
        looks, (words,) = recordings(look, people), recordings(motion, sources)
        try:
            swap_sounds(looks, [words], [swap := folder / f"swap-{number}.wav"])
        except InputError as error:
            report.table(heading, "It could not be made.", [["why"], [str(error)]])
            continue
        players = {
            f"the voice: {sources[look]}": write_sound(
                folder / f"look-{number}.wav", *looks[0], _REAL
            ),
            f"the words: {sources[motion]}": write_sound(
                folder / f"motion-{number}.wav", *words, _REAL
            ),
            "the swap": swap,
        }
        caption = "What swap writes as a .wav. The spectrograms and their scores are the flow's."
        report.sounds(heading, caption, players)


def _sound_of(data: Dataset, clips: list[int]) -> tuple[np.ndarray, int]:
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
