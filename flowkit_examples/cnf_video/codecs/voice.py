"""One recording's words in another's voice: a pitch ratio, a warp of frequency and a transport."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft, ndimage, special

from flowkit.flows import OwnStatistics
from flowkit.spatial import CPAB
from flowkit_examples.cnf_video.codecs import vocoder
from flowkit_examples.cnf_video.codecs.vocoder import Speech

CEPSTRA, BROAD = 40, 12
"""The coefficients of an envelope, and how many of them tell one sound from another."""
WIDEST_RATE = 16000
"""A voice is compared in the band that this rate has. Above it, an envelope changes as a whole."""

_HERTZ = vocoder.frequencies(WIDEST_RATE)
_STRETCHES = np.linspace(-0.36, 0.36, 25)
_MOST_FRAMES = 1500
_SPEECH_RANGE, _DEPTH = 10**-3.5, 1e-6
# Variances of a cepstral coefficient: what is too little to transport, and what tells sounds apart.
_FLOOR, _CONTENT = 2.0, 8.0
_OVERSHOOT, _PULL, _SHARPENING = 0.35, 1.2, 0.2
# The noise in the regression of the look's habits and of the motion's. If a run has heard the
# words, all that is the motion's own can go, while the look's must hold for other words.
_UNTRAINED, _FAMILIAR, _MOST_NOISE = (5.0, 5.0), (1.0, 0.2), 10.0
_SHORT_SECONDS, _FORMANTS, _WORD = 0.6, slice(2, BROAD), (-10, -5, 0, 5, 10)


class Voice(NamedTuple):
    """The frames of some speech, with its level and its background taken away."""

    envelope: np.ndarray
    """``(T, P)``: log power."""
    pitch: np.ndarray
    """``(T,)``: log hertz, and 0 outside voiced speech."""
    level: np.ndarray
    """``(T,)``: power over that of the loud vowels, at most 1, and 0 in a pause."""

    @property
    def voiced(self) -> np.ndarray:
        return self.pitch > 0

    @property
    def weights(self) -> np.ndarray:
        """Loud vowels say most of a voice, and least of the room."""
        return self.voiced * self.level**0.5

    def cepstra(self) -> np.ndarray:
        return self.envelope @ cosines(self.envelope.shape[1])

    def mean(self) -> np.ndarray:
        return np.average(self.envelope, 0, self.weights)

    def usual_pitch(self) -> float:
        return float(np.median(self.pitch[self.voiced]))

    def hiss(self) -> np.ndarray:
        """``(T,)``: near 1 where the upper band stands out, as in an s, and near 0 in a vowel."""
        hertz, above = _HERTZ[: self.envelope.shape[1]], self.envelope - self.mean()
        high, low = hertz > hertz[-1] / 2, (hertz > 200) & (hertz < 1500)
        return special.expit(above[:, high].mean(1) - above[:, low].mean(1) - 3.5)

    def trust(self) -> float:
        """Near 0 for a word or two, whose statistics are those of its vowels, and otherwise 1."""
        return 1 / (1 + (_SHORT_SECONDS / vocoder.HOP_SECONDS / self.voiced.sum()) ** 4)

    def below(self, points: int) -> "Voice":
        return self._replace(envelope=self.envelope[:, :points])


Said = Callable[[Voice, float], tuple[np.ndarray, float]]
"""A voice's envelopes as an average speaker of some log pitch would say them, and how strange they
are: about 1 for words that training had, and more for others."""


def swap_voice(look: Voice, speech: Speech, said: Said | None = None) -> np.ndarray:
    """The samples of ``speech`` in the look's voice, at their own level and with their pauses."""
    whole, clean = voice_of(speech), _without_background(speech)[0]
    points = min(whole.envelope.shape[1], look.envelope.shape[1])
    motion, look = whole.below(points), look.below(points)
    moved, overshoot = transported(look, motion)
    if said:
        (theirs, of_look), (own, of_motion) = (said(v, look.usual_pitch()) for v in (look, motion))
        doubt = np.clip(max(of_look, of_motion), 1, 2) ** 10
        noises = np.minimum(np.multiply(_FAMILIAR, [doubt, doubt**2]), _MOST_NOISE)
    else:
        theirs, own, noises = _outline(look, look), _outline(moved, look), np.array(_UNTRAINED)
    envelope, trust = moved.envelope + overshoot, motion.trust()
    envelope += (1 - trust) * _pull(look, moved._replace(envelope=envelope))
    envelope += trust * _habits(look, moved, theirs, own, noises)
    # Analysis and synthesis both blur the formants.
    peaks = envelope - ndimage.gaussian_filter1d(envelope, 2.5, 1, mode="nearest")
    envelope += _SHARPENING * peaks * motion.voiced[:, None] * (_HERTZ[:points] > 300)
    change = envelope - motion.envelope
    change = np.pad(
        change.clip(-9, 9), [(0, 0), (0, clean.shape[1] - points)], "mean", stat_length=6
    )
    speaking = ndimage.gaussian_filter1d(1.0 * (motion.level > 0), 1.5)[:, None]
    changed, widths = clean * np.exp(speaking * change), _widths(speech)
    changed *= ((clean @ widths).sum() / (changed @ widths).sum()) ** speaking
    pitch = np.exp(moved.pitch).clip(50, min(800, speech.rate / 4)) * motion.voiced
    # A pitch that moves within a frame is measured as noise too, so little of it is put back.
    return vocoder.synthesise(speech, pitch, changed + (speech.envelope - clean), speech.noise / 4)


def voice_of(speech: Speech) -> Voice:
    clean, background = _without_background(speech)
    power, pitched = speech.envelope @ _widths(speech), speech.pitch > 0
    audible = power > 3 * background @ _widths(speech)
    loud = np.quantile(power[pitched & audible], 0.9) if (pitched & audible).any() else np.inf
    level = np.minimum(power / loud, 1) * (audible & (power > _SPEECH_RANGE * loud))
    envelope = np.log(clean[:, : points_at(speech.rate)] * 8000 / loud + _DEPTH, dtype=np.float32)
    return Voice(envelope, np.log(np.where(pitched & (level > 0), speech.pitch, 1)), level)


def points_at(rate: int) -> int:
    """How much of an envelope counts. Resamplers differ in what they leave of the top tenth."""
    return len(vocoder.frequencies(0.9 * min(rate, WIDEST_RATE)))


def pooled(voices: Sequence[Voice]) -> Voice:
    """Several recordings as one, in the band that all of them have."""
    points = min(voice.envelope.shape[1] for voice in voices)
    return Voice(*map(np.concatenate, zip(*(v.below(points) for v in voices), strict=True)))


def transported(look: Voice, motion: Voice) -> tuple[Voice, np.ndarray]:
    """The motion with the look's pitch, vocal tract, mean and covariance; and a further step."""
    theirs, own = (np.quantile(v.pitch[v.voiced], [0.15, 0.5, 0.85]) for v in (look, motion))
    liveliness = np.clip((np.ptp(theirs) + 0.01) / (np.ptp(own) + 0.01), 0.5, 2) ** 0.5
    pitch = (theirs[1] + liveliness * (motion.pitch - own[1])) * motion.voiced
    motion = stretched(motion, _fitted_stretch(look, motion, 0.3 * (theirs[1] - own[1])))
    basis = cosines(motion.envelope.shape[1])
    layer, x = OwnStatistics(basis.shape[1]), torch.from_numpy(motion.cepstra())[None]
    carried = layer.transport(x, statistics(motion), statistics(look))[0].numpy() - x[0].numpy()

    # A short motion is compared with the look's most similar sounds, and not with all of them.
    trust, shift = motion.trust(), look.mean() - motion.mean()
    reshaping = trust * (carried - shift @ basis) @ basis.T
    guess = shift - (1 - trust) * (shift @ basis[:, _FORMANTS]) @ basis[:, _FORMANTS].T
    alike = _similar_frames(look, motion._replace(envelope=motion.envelope + guess), _WORD)
    shift += (1 - trust) * (np.average(alike, 0, motion.weights) - look.mean())
    vowel = (ndimage.uniform_filter1d(1.0 * motion.voiced, 3) * motion.level**0.1)[:, None]

    # Two speakers' vowels differ chiefly at the glottis, which a hiss does not come from.
    sides = [(v.envelope, 0, v.hiss() * (v.level > 0) + 1e-9) for v in (look, motion)]
    evidence = min(weights.sum() for *_, weights in sides)
    hiss = motion.hiss()[:, None] * evidence / (evidence + 3)
    change = (1 - hiss) * (shift + vowel * reshaping)
    change += hiss * (np.average(*sides[0]) - np.average(*sides[1]))
    moved = Voice((motion.envelope + change).astype(np.float32), pitch, motion.level)
    # The rhythm and the accent stay the motion's, so the mean must go further than the look's.
    return moved, _OVERSHOOT * (1 - hiss) * 2 * np.tanh(shift / 2)


def _pull(look: Voice, moved: Voice) -> np.ndarray:
    """The change that takes vowels towards the look's most similar frames."""
    basis, share = cosines(moved.envelope.shape[1]), moved.voiced * moved.level**0.1
    pull = (_similar_frames(look, moved, (-2, 0, 2)) - moved.envelope) * share[:, None]
    pull = ndimage.gaussian_filter1d(pull, 1, 0) * (1 - moved.hiss())[:, None]
    # It may not pull far in the directions along which speech itself varies most, since those tell
    # one sound from another.
    spread = np.cov(look.cepstra()[look.voiced].T, bias=True) / _CONTENT + np.eye(basis.shape[1])
    return _PULL * pull @ basis @ np.linalg.solve(spread, basis.T)


def _outline(voice: Voice, look: Voice) -> np.ndarray:
    """With no training, what is said is taken to be the broadest and slowest part of the frames."""
    slow = ndimage.gaussian_filter1d(voice.envelope - look.mean(), 2, 0)
    basis = cosines(slow.shape[1])[:, :8]
    return slow @ basis @ basis.T


def _habits(
    look: Voice, moved: Voice, theirs: np.ndarray, own: np.ndarray, noises: np.ndarray
) -> np.ndarray:
    """The change from the motion's way of saying each of its sounds to the look's.

    A speaker's habit is what their frames add to what is said. It is a Gaussian process over what
    is said, so a sound that the look never says gets the habit of those that are like it.
    """
    basis, pitch = cosines(theirs.shape[1]), look.usual_pitch()
    broad = (theirs @ basis[:, :BROAD])[look.level > 0]
    scale, centre = (broad.var(0) + 0.1) ** 0.25, broad.mean(0)
    usual = np.average(look.envelope[:, : len(basis)] - theirs, 0, look.weights)

    def keys(voice: Voice, said: np.ndarray) -> torch.Tensor:
        near = around((said @ basis[:, :BROAD] - centre) / scale, (-3, 0, 3))
        near *= np.repeat([0.7, 1, 0.7], BROAD)
        return torch.tensor(np.c_[near, 8 * (voice.pitch - pitch) * voice.voiced]).float()

    def kernel(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (torch.cdist(a, b).square() / -50).exp() + a @ b.T / 60

    def habit(voice: Voice, said: np.ndarray, noise: float) -> np.ndarray:
        rows = _some(np.flatnonzero(voice.level)[::2], _MOST_FRAMES)
        known = keys(voice, said)[rows]
        added = (voice.envelope[rows, : len(basis)] - said[rows] - usual) @ basis
        system = (
            kernel(known, known) + torch.tensor(noise * voice.level[rows] ** -0.2).float().diag()
        )
        weights = torch.linalg.solve(system, torch.tensor(added).float())
        return np.concatenate([kernel(at, known) @ weights for at in keys(moved, own).split(1000)])

    change = habit(look, theirs, noises[0]) - habit(moved, own, noises[1])
    change = ndimage.gaussian_filter1d(change, 1, 0) @ basis.T * moved.level[:, None] ** 0.05
    return np.pad(change, [(0, 0), (0, moved.envelope.shape[1] - len(basis))])


def statistics(voice: Voice) -> torch.Tensor:
    """The mean and covariance of a voice's cepstra, as a context of `OwnStatistics`."""
    x, weights = (torch.from_numpy(part)[None] for part in (voice.cepstra(), voice.weights))
    return OwnStatistics(x.shape[2]).statistics(x, weights=weights, floor=_FLOOR)


def _similar_frames(look: Voice, motion: Voice, reach: Sequence[int]) -> np.ndarray:
    """For each frame, a mean of the look's envelopes that sound like it over ``reach`` frames."""
    rows = _some(np.flatnonzero(look.level), _MOST_FRAMES)
    scale = (look.cepstra()[look.voiced, :BROAD].var(0) + 0.1) ** 0.25 * len(reach) ** 0.5
    own, theirs = (
        torch.tensor(np.c_[around(v.cepstra()[:, :BROAD] / scale, reach), 3 * v.voiced]).float()
        for v in (motion, look)
    )
    keys, values = theirs[rows], torch.from_numpy(look.envelope[rows])
    bias = -keys.square().sum(1) / 2
    return np.concatenate([(part @ keys.T + bias).softmax(1) @ values for part in own.split(1000)])


def around(x: np.ndarray, reach: Sequence[int]) -> np.ndarray:
    """Each row of ``(T, D)`` as the rows that lie ``reach`` from it, side by side."""
    return x.take(np.arange(len(x))[:, None] + reach, 0, mode="clip").reshape(len(x), -1)


def stretched(voice: Voice, log_factor: float) -> Voice:
    """Move the formants up by a factor, as a shorter vocal tract does."""
    warp = _warps(voice.envelope.shape[1])[np.abs(_STRETCHES - log_factor).argmin()]
    return voice._replace(envelope=voice.envelope @ warp)


@cache
def cosines(points: int) -> np.ndarray:
    """The orthonormal columns that take an envelope to its cepstrum."""
    return fft.dct(np.eye(points, dtype=np.float32), norm="ortho")[:, :CEPSTRA]


@cache
def _warps(points: int) -> np.ndarray:
    """CPAB maps that scale the lower two thirds of the frequencies, and keep both ends."""
    hertz, family = _HERTZ[:points], CPAB(cells=(3,), backend="torch")
    axis = 2 * hertz / hertz[-1] - 1
    maps = family(torch.tensor(-_STRETCHES[:, None]).float() * (family.vertices.T + 1))
    sources = maps(torch.tensor(axis[:, None]).float())[..., 0].numpy()
    return np.stack([vocoder.interpolation(source, axis) for source in sources])


def _fitted_stretch(look: Voice, motion: Voice, expected: float) -> float:
    """The stretch, near what the pitches suggest, that brings two sets of vowels closest."""
    points = motion.envelope.shape[1]
    own, theirs = (_some(v.envelope[v.voiced], 300) - v.mean() for v in (motion, look))
    basis, near = cosines(points)[:, 1:20], np.abs(_STRETCHES - np.clip(expected, -0.3, 0.3)) < 0.16
    tried, keys = (
        torch.tensor(x).float() for x in (own @ (_warps(points)[near] @ basis), theirs @ basis)
    )
    distances = torch.cdist(tried, keys[None]).square()
    apart = (distances.amin(1).mean(1) + distances.amin(2).mean(1) + 1e-6).log().numpy()
    return _STRETCHES[near][np.argmin(apart + 10 * (_STRETCHES[near] - expected) ** 2)]


def _without_background(speech: Speech) -> tuple[np.ndarray, np.ndarray]:
    """The envelopes less the background, and the background: what the quietest pauses hold."""
    power = speech.envelope @ _widths(speech)
    # Digital silence is padding, and says nothing of the room.
    sounding = ndimage.minimum_filter1d(power, 5) >= 1e-9 * power.max()
    pauses = sounding & (ndimage.maximum_filter1d(power, 5) < 0.03 * power.max())
    background = np.zeros_like(speech.envelope[0])
    if pauses.sum() >= 10:
        quietest = pauses & (power <= 2 * np.quantile(power[pauses], 0.1))
        background = speech.envelope[quietest].mean(0)
    return np.maximum(speech.envelope - background, 0.1 * speech.envelope), background


def _widths(speech: Speech) -> np.ndarray:
    """The hertz that each point of an envelope stands for, or 0 if it does not count."""
    widths = np.gradient(vocoder.frequencies(speech.rate))
    return widths * (np.arange(len(widths)) < points_at(speech.rate))


def _some(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: -(-len(rows) // most)]
