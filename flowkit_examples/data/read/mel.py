"""Log-mel spectrograms of a sound that arrives in pieces, and the way back."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flowkit_examples.errors import InputError

HOP_SECONDS = 0.016

# Above the rounding noise of 16 bits, so that silence is the same however it was saved.
_FLOOR = 1e-9
_SHARPENINGS = 20


class LogMel:
    """The natural logarithm of the power in triangular bands, evenly spaced in mels.

    Frame ``t`` is a Hann window of two hops, centred on sample ``t * hop``. The bands end at 0.45
    times the rate, since resamplers differ in what they do above that.
    """

    def __init__(self, rate: int, bands: int) -> None:
        self.rate, self.bands, self.hop = rate, bands, round(rate * HOP_SECONDS)
        self.window = np.hanning(2 * self.hop + 1)[:-1] / self.hop
        frequencies = np.fft.rfftfreq(2 * self.hop, 1 / rate)
        # Mels are proportional to log(1 + f / 700), and the lowest band is the narrowest.
        top = np.log1p(0.45 * rate / 700)
        most = int(2 * top / np.log1p(frequencies[1] / 700)) - 2
        if not 1 <= bands <= most:
            raise InputError(f"expected 1 to {most} mel bands at {rate} Hz, got {bands}")
        edges = 700 * np.expm1(np.linspace(0, top, bands + 2))
        triangles = [np.interp(frequencies, edges[i : i + 3], [0, 1, 0]) for i in range(bands)]
        self.filters = np.stack(triangles, axis=1)

    def __call__(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Blocks ``(T, bands)``; ``n`` samples give ``1 + n // hop`` frames in all."""
        held = silence = np.zeros(self.hop)
        for piece in chain(pieces, [silence]):
            held = np.concatenate([held, piece])
            if len(held) >= len(self.window):
                windows = sliding_window_view(held, len(self.window))[:: self.hop]
                power = np.abs(np.fft.rfft(windows * self.window)) ** 2
                yield np.log(power @ self.filters + _FLOOR)
                held = held[len(windows) * self.hop :]

    def inverse(self, frames: np.ndarray) -> np.ndarray:
        """Samples whose spectrogram is about ``(T, bands)``, with phases by Griffin and Lim."""
        import librosa  # It takes seconds to load, and only a written sound needs it.

        power = np.exp(frames.astype(np.float64))
        spectra = (power / self.filters.sum(0)) @ self.filters.T
        for _ in range(_SHARPENINGS):  # Richardson and Lucy's steps, which stay positive.
            spectra *= (power / (spectra @ self.filters + _FLOOR**2)) @ self.filters.T
        return librosa.griffinlim(
            np.pad(self.hop * np.sqrt(spectra), [(0, 2), (0, 0)]).T,
            n_iter=64,
            hop_length=self.hop,
            random_state=0,
        )[: len(frames) * self.hop - 1]
