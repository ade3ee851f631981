"""Small real files for the readers' tests."""

from fractions import Fraction
from itertools import product

import av
import numpy as np
import pytest

from flowkit_examples.data import read_frames

CODECS = {".mp4": "libx264", ".mov": "libx264", ".avi": "mpeg4", ".webm": "libvpx", ".mkv": "ffv1"}


def sweep(**axes):
    """Test every combination. All are marked slow, but for a few that have each value once."""
    values = [list(axis) for axis in axes.values()]
    quick = [tuple(v[i % len(v)] for v in values) for i in range(max(map(len, values)))]
    cases = [
        pytest.param(*case, marks=() if case in quick else pytest.mark.slow)
        for case in product(*values)
    ]
    return pytest.mark.parametrize(list(axes), cases)


def quadrants(height=32, width=48):
    """Four flat colours, so that every turn and mirror image differs."""
    colours = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 60]]], np.uint8)
    return colours.repeat(height // 2, 0).repeat(width // 2, 1)


def corners(frame):
    """The colours at the middles of a (C, H, W) frame's quadrants, as (2, 2, C)."""
    _, height, width = frame.shape
    return frame[:, height // 4 :: height // 2, width // 4 :: width // 2].permute(1, 2, 0).numpy()


def counting(count, side=32):
    """Flat frames whose brightness is their number."""
    return [np.full((side, side, 3), 20 + 10 * i, np.uint8) for i in range(count)]


def numbers(clip):
    return ((clip.float().mean((1, 2, 3)) - 20) / 10).round().int().tolist()


def read_picture(path):
    return next(read_frames(path))[-1]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def distance(a, b):
    return np.abs(np.asarray(a).astype(float) - np.asarray(b)).max()


def write_video(path, frames, *, rate=10, times=None, codec=None, prepare=None, **options):
    """Encode RGB arrays or av frames; ``prepare`` may set more on the stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [
        av.VideoFrame.from_ndarray(f, "rgb24") if isinstance(f, np.ndarray) else f for f in frames
    ]
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec or CODECS[path.suffix.lower()], rate)
        stream.height, stream.width = frames[0].height, frames[0].width
        stream.pix_fmt, stream.thread_count = "yuv420p", 1
        stream.options = {"qmin": "2", "qmax": "4", "crf": "4"} if stream.name != "ffv1" else {}
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for i, frame in enumerate(frames):
            frame.pts = round(1000 * times[i]) if times else i
            frame.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sound(path, samples, rate, codec=None):
    """Encode floats of shape (channels, n)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(str(path), "w") as container:
        default = "flac" if path.suffix.lower() == ".flac" else "pcm_s16le"
        stream = container.add_stream(codec or default, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(
            np.ascontiguousarray(samples, np.float32), "fltp", layout
        )
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
