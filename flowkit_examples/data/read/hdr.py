"""Bringing HDR video, which many phones record by default, to an ordinary screen.

The transfer functions are those of ITU-R BT.2100. FFmpeg can do the same, but spends seconds on a
table for each file.
"""

import numpy as np

PQ, HLG = 16, 18
"""FFmpeg's numbers for the two HDR transfer functions."""

_PAPER_WHITE = 203  # In candelas a square metre.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """Turn uint16 BT.2020 ``(H, W, 3)`` into uint8 BT.709.

    Light up to half that of white paper is kept, and the rest is rolled off.
    """
    signal = pixels.astype(np.float32) / 65535
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = 10_000 * ratio ** (16384 / 2610)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        light = 1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2
    light = np.maximum(light @ _BT2020_TO_BT709.T, 0) / _PAPER_WHITE
    # One factor for all three channels keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2].clip(0.5))[..., None]
    light *= (1 - 0.25 / peak) / peak
    return np.rint(255 * light ** (1 / 2.2)).astype(np.uint8)
