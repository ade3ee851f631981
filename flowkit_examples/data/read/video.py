"""Decoding a video file to what a player shows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.stream import Disposition
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from flowkit_examples.data.cache import Header
from flowkit_examples.data.damage import Damaged
from flowkit_examples.data.limits import PIXELS
from flowkit_examples.data.listing import VIDEOS
from flowkit_examples.data.read.framing import Framing, Page
from flowkit_examples.data.read.media import UNKNOWN_FRAMES, listening, open_media, packets

# Without the last two, FFmpeg's conversion to RGB is darker by a level or two.
_SCALING = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

# By the signs of a, b, c and d in the display matrix, which takes (x, y) to (ax + cy, bx + dy).
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}

# By their numbers in ITU-T H.273, the colour matrices that FFmpeg cannot turn into RGB.
_UNSUPPORTED = {8: "YCgCo", 10: "BT.2020 of constant luminance", 11: "SMPTE 2085", 14: "ICtCp"}
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}

_PQ, _HLG = 16, 18  # FFmpeg's numbers for the two HDR transfer functions.
_PAPER_WHITE = 203  # In candelas a square metre.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def probe(path: Path, framing: Framing) -> Header:
    with _open(path) as video:
        stream = video.stream
        seconds = float((stream.duration or 0) * (stream.time_base or 0))
        seconds = seconds or (video.container.duration or 0) / av.time_base
        if framing.fps:
            frames = int(seconds * framing.fps)
        else:
            # A stream of variable rate may give its clock's rate, such as 90000, for its own.
            usual = int(seconds * min(float(stream.average_rate or 0), 60))
            frames = stream.frames if 0 < stream.frames < UNKNOWN_FRAMES else usual
        for frame in video.frames():
            return Header((3, *video.size(frame)[::-1]), frames)
    raise Damaged("it holds no frames")


def pages(path: Path, framing: Framing) -> Iterator[Page]:
    with _open(path) as video:
        show = partial(video.picture, framing=framing)
        for frame, seconds in video.shown(held=not framing.size):  # Only a stream has no size.
            yield Page(frame, show, seconds, size=video.size(frame))


class _Video:
    """A file's main video track, and how it is cropped, turned and coloured for the screen."""

    def __init__(self, file: IO[bytes], container: InputContainer) -> None:
        streams = [
            s for s in container.streams.video if not s.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise Damaged("it has no video track")
        stream = max(streams, key=lambda s: bool(s.disposition & Disposition.default))
        if stream.codec_context is None:
            raise Damaged("FFmpeg has no decoder for its video track")
        PIXELS.check(file.name, stream.height * stream.width)
        self.file, self.container, self.stream = file, container, stream
        # PyAV gives a QuickTime or Matroska file's crop only in its description of the streams.
        with listening():
            described = container.dumps_format()  # type: ignore[attr-defined]
        about = described.partition(f"Stream #0:{stream.index}")[2].split("Stream #")
        crop = re.search(r"(?i)frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", about[0])
        self.left, self.right, self.top, self.bottom = map(int, crop.groups() if crop else "0000")
        self.reformatter = VideoReformatter()
        self.matrix = (1, 0, 0, 1)

    def frames(self) -> Iterator[av.VideoFrame]:
        decoder, count = self.stream.codec_context, 0
        # FFmpeg's own VP8 and VP9 decoders pass over the alpha plane.
        if decoder.name in _WITH_ALPHA and "alpha_mode" in map(str.lower, self.stream.metadata):
            decoder = av.Codec(_WITH_ALPHA[decoder.name]).create("video")
        # With more threads, H.264 leaves some frames that it had to patch up unmarked.
        decoder.thread_count = 1
        for packet in packets(self.container, self.stream, self.file):
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise Damaged(f"frame {count} is corrupt")
                if frame.colorspace == 8 or frame.colorspace > 9:
                    name = _UNSUPPORTED.get(frame.colorspace, f"number {frame.colorspace}")
                    raise Damaged(f"its colour matrix, {name}, is not supported, so export BT.709")
                # Not frame.side_data, whose reference cycle would keep the frame in memory.
                if not count and (data := SideDataContainer(frame).get("DISPLAYMATRIX")):  # type: ignore[call-arg]
                    abcd = np.frombuffer(bytes(data), np.int32)[[0, 1, 3, 4]].astype(float)
                    self.matrix = tuple(np.sign(abcd) * (abs(abcd) > abs(abcd).max() / 8))
                count += 1
                yield frame

    def shown(self, held: bool) -> Iterator[tuple[av.VideoFrame, float]]:
        """Each frame, with the seconds until the next. Only if ``held`` may the last stay long."""
        tick = float(self.stream.time_base or 0)
        step = 1 / float(self.stream.guessed_rate or 25)
        # AVI stores no presentation times, and FFmpeg's guesses come out of order around B-frames.
        in_decoding_order = self.container.format.name == "avi"
        last, last_time = None, None
        for frame in self.frames():
            stamp = frame.dts if in_decoding_order else frame.pts
            time = None if stamp is None else stamp * tick
            if last is not None:
                if time is not None and last_time is not None and time > last_time:
                    step = time - last_time
                yield last, step
            last, last_time = frame, time
        if last is not None:
            # Writers guess the last duration. It must reach a tick that falls on the frame.
            stated = max(last.duration * tick or step, 1e-3)
            yield last, stated if held else min(step, stated)

    def size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Width and height on screen."""
        height = max(1, frame.height - self.top - self.bottom)
        pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        width = max(1, round((frame.width - self.left - self.right) * pixel_aspect))
        return (height, width) if self.matrix in _TURNS and not self.matrix[0] else (width, height)

    def picture(self, frame: av.VideoFrame, framing: Framing) -> Image.Image:
        """The frame upright, and shrunk as far as the framing allows."""
        right, bottom = frame.width - self.right, frame.height - self.bottom
        factor = framing.reduction(right - self.left, bottom - self.top)
        alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
        hdr = frame.color_trc in (_PQ, _HLG)
        if frame.colorspace == 3:  # A reserved number, which some encoders write for no matrix.
            frame.colorspace = 2
        small = self.reformatter.reformat(
            frame,
            frame.width // factor,
            frame.height // factor,
            # Unless it also scales, FFmpeg gets the colours of packed 16-bit RGB wrong.
            "gbrp16le" if hdr else "rgba" if alpha else "rgb24",
            interpolation=_SCALING,
            threads=1,
        ).to_ndarray()
        small = small[self.top // factor : bottom // factor, self.left // factor : right // factor]
        if hdr:  # A few rows at a time stay in the processor's cache.
            rows = np.array_split(small, 1 + small.size // 2**17)
            small = np.concatenate([_tone_map(some, frame.color_trc) for some in rows])
        image = Image.fromarray(small)
        if frame.interlaced_frame and factor == 1:  # Otherwise the last scaling blends its fields.
            image = image.reduce((1, 2))
        return image.transpose(_TURNS[self.matrix]) if self.matrix in _TURNS else image


@contextmanager
def _open(path: Path) -> Iterator[_Video]:
    with path.open("rb") as file, open_media(file, "a video", VIDEOS) as container:
        yield _Video(file, container)


@cache
def _light(transfer: int) -> np.ndarray:
    """For each 16-bit signal, the screen's light in PQ or the scene's in HLG (ITU-R BT.2100)."""
    signal = np.arange(65536, dtype=np.float32) / 65535
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    root = signal ** (1 / 78.84375)
    ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    return 10_000 * ratio ** (16384 / 2610)


def _tone_map(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """Turn HDR, as uint16 BT.2020 ``(H, W, 3)``, into uint8 BT.709.

    Light up to half that of white paper is kept, and the rest is rolled off. FFmpeg can do the
    same, but spends seconds on a table for each file.
    """
    light = _light(transfer).take(pixels)
    if transfer == _HLG:
        light = 1000 * light * (light @ _LUMINANCE)[..., None] ** 0.2
    light = np.maximum(light @ _BT2020_TO_BT709.T, 0) / _PAPER_WHITE
    # One factor for all three channels keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2].clip(0.5))[..., None]
    light *= (1 - 0.25 / peak) / peak
    return np.rint(255 * light ** (1 / 2.2)).astype(np.uint8)
