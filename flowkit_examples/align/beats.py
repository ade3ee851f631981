"""The built-in set: noisy heartbeat-like curves of three kinds, each played at its own pace."""

import numpy as np

from flowkit_examples.align.series import Series

LENGTH = 128
# Each wave is a Gaussian bump: its centre and width as shares of the beat, and its height.
_WAVES = {
    "plain": [(0.22, 0.03, 0.25), (0.42, 0.018, 1.0), (0.48, 0.018, -0.3), (0.72, 0.045, 0.4)],
    "notched": [(0.22, 0.03, 0.25), (0.40, 0.016, 0.75), (0.47, 0.016, 0.7), (0.72, 0.045, 0.4)],
    "deep": [(0.22, 0.03, 0.25), (0.42, 0.018, 0.75), (0.48, 0.018, -0.6), (0.72, 0.045, 0.3)],
}


def make_beats(count: int, seed: int) -> Series:
    rng = np.random.default_rng(seed)
    labels = [list(_WAVES)[index % len(_WAVES)] for index in range(count)]
    # The clock integrates a random, positive pace, so these warps are not CPAB's own.
    modes = np.arange(1, 4)[:, None]
    cosines = np.cos(np.pi * modes * np.linspace(0, 1, LENGTH)) / modes
    clocks = np.exp(rng.normal(0, 0.3, (count, len(modes))) @ cosines).cumsum(1)
    clocks = (clocks - clocks[:, :1]) / (clocks[:, -1:] - clocks[:, :1])
    values = []
    for clock, label in zip(clocks, labels, strict=True):
        centres, widths, heights = np.transpose(_WAVES[label])
        beat = np.exp(-0.5 * ((clock[:, None] - centres) / widths) ** 2) @ heights
        values.append(beat[None] + rng.normal(0, 0.03, LENGTH))
    return Series([f"beat {index}" for index in range(count)], values, labels)
