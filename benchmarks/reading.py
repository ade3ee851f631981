"""Time and private memory of the readers, at one size of data and at ten times that size.

Each read runs in a process of its own, with an empty cache, and then fetches every item. Time is
the processor's. Private memory is the peak of Linux's RssAnon, which leaves out mapped files: the
system can drop those.
"""

import os
import tempfile
import threading
import time
import wave
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np
import tifffile
from PIL import Image

from benchmarks import pages
from flowkit_examples.data import read_clips, read_images
from flowkit_examples.data.read.audio import read_spectrograms

SCENE = np.array(Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 60).convert("RGB"))


def video(folder: Path, frames: int) -> Path:
    with av.open(str(path := folder / "video.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=320, height=240)
        for t in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(SCENE, 2 * t, 1))))
        container.mux(stream.encode())
    return path


def linked(path: Path, count: int) -> None:
    for i in range(1, count):
        path.with_stem(f"{path.stem}{i}").hardlink_to(path)


def videos(folder: Path, count: int) -> None:
    linked(video(folder, 25), count)


def images(folder: Path, count: int) -> None:
    Image.fromarray(SCENE[:218, :178] // np.uint8([1, 2, 3])).save(path := folder / "image.jpg")
    linked(path, count)


def array(folder: Path, count: int) -> None:
    clip = np.stack([SCENE[100:164, t : t + 64, 0] for t in range(20)])
    np.savez_compressed(folder / "clips.npz", np.broadcast_to(clip, (count, *clip.shape)))


def ragged(folder: Path, count: int) -> None:
    clip = np.stack([SCENE[100:164, t : t + 64, 0] for t in range(40)])
    np.savez(folder / "clips.npz", *(clip[: 2 + i % 20 * 2] for i in range(count)))


def stack(folder: Path, count: int) -> None:
    frames = np.broadcast_to(SCENE[:128, :128, 0] * np.uint16(257), (count, 128, 128))
    tifffile.imwrite(folder / "stack.tif", frames, imagej=True, metadata={"axes": "TYX"})


def sound(folder: Path, seconds: int) -> None:
    with wave.open(str(folder / "sound.wav"), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).bytes(4 * 44100) * seconds)


CASES: dict[str, tuple[Callable[[Path, int], object], Callable[[Path], Sequence], int]] = {
    "H.264 files of 25 frames, 320×240": (videos, read_clips, 4),
    "frames in one H.264 file, 320×240": (video, partial(read_clips, frames=25), 100),
    "JPEG images, 178×218": (images, partial(read_images, size=64), 200),
    "pages in a 16-bit TIFF, 128×128": (stack, read_clips, 200),
    "clips of 20 frames in a compressed npz": (array, read_clips, 200),
    "arrays of 2 to 40 frames in an npz": (ragged, read_clips, 100),
    "seconds in a stereo WAV file, 44.1 kHz": (sound, partial(read_spectrograms, frames=25), 40),
}


def private_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def measure(case: str, folder: Path) -> dict[str, float]:
    read = CASES[case][1]
    os.environ["FLOWKIT_CACHE"] = str(folder.with_name("cache"))
    samples, done = [private_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(private_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    seconds = []
    for _ in ("decoded", "cached"):
        start = time.thread_time()
        items = read(folder)
        seconds.append(time.thread_time() - start)
    for _ in items:
        pass
    samples.append(private_megabytes())
    done.set()
    return {
        "seconds": round(seconds[0], 3),
        "cached_seconds": round(seconds[1], 4),
        "megabytes": round(max(samples), 1),
    }


def apart(job: Callable, *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(job, *arguments).result()


def tables() -> pages.Tables:
    header = ["data", "amount", "first read, s", "growth", "cached read, s", "private memory, MiB"]
    rows = [
        [
            case,
            f"{small['count']:,} → {large['count']:,}",
            f"{small['seconds']:.2f} → {large['seconds']:.2f}",
            f"{large['seconds'] / small['seconds']:.1f}×",
            f"{small['cached_seconds']:.3f} → {large['cached_seconds']:.3f}",
            f"{small['megabytes']:.0f} → {large['megabytes']:.0f}",
        ]
        for case, (small, large) in pages.stored("reading").items()
    ]
    return {("data.md", "reading"): pages.markdown(header, rows)}


def main() -> None:
    figures: dict[str, list[dict[str, float]]] = {case: [] for case in CASES}
    for case, (write, _, small) in CASES.items():
        for count in (small, 10 * small):
            with tempfile.TemporaryDirectory() as temporary:
                (folder := Path(temporary, "data")).mkdir()
                apart(write, folder, count)
                figures[case].append({"count": count, **apart(measure, case, folder)})
    pages.store("reading", {"size": 64}, figures)
    pages.publish_all(tables())


if __name__ == "__main__":
    main()
