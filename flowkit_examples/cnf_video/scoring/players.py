"""Swaps of test recordings to listen to, for ``report.html``."""

import numpy as np
import torch

from flowkit_examples.cnf_video.codecs.sounds import sound_of
from flowkit_examples.cnf_video.data import Dataset
from flowkit_examples.cnf_video.export import write_sound
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.signals import swap_sounds
from flowkit_examples.errors import InputError
from flowkit_examples.training.report import Report

_SECONDS = 9
_REAL = "An excerpt of a real recording"


def add_players(report: Report, model: VideoModel, data: Dataset) -> None:
    """Swap the first and the last of the test's speakers, both ways."""
    test, sources = data.split.test.tolist(), data.clips.sources
    people = sources if data.groups is None else data.groups.tolist()

    def recordings(first: int, same: list) -> list[tuple[np.ndarray, int]]:
        """The first few seconds of the test clips that have this clip's entry in ``same``."""
        clips = torch.tensor([clip for clip in test if same[clip] == same[first]])
        before = data.lengths[clips].cumsum(0) - data.lengths[clips]
        kept = clips[before < _SECONDS * (data.clips.fps or 1)].tolist()
        names = dict.fromkeys(sources[clip] for clip in kept)
        return [sound_of(data, [c for c in kept if sources[c] == name]) for name in names]

    for number, (look, motion) in enumerate([(test[0], test[-1]), (test[-1], test[0])], 1):
        heading, folder = f"Voice swap {number}", report.folder
        looks, (words,) = recordings(look, people), recordings(motion, sources)
        try:
            swap_sounds(looks, [words], model, [swap := folder / f"swap-{number}.wav"])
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
