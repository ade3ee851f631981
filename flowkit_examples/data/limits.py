"""The most that the readers accept. Each limit is checked on a file's header."""

from flowkit_examples.errors import InputError

MAX_PIXELS = 2**28
"""Pixels of one stored picture: more than a 200-megapixel photograph has."""

MAX_FRAMES = 10_000_000
"""Frames or time steps of one recording: 92 hours at 30 frames a second."""

MAX_FEATURES = 65_536
"""Numbers in one time step of a sequence of vectors."""

MAX_SIDE = 4096
"""Height and width of the frames that a reader returns."""

MIN_FPS, MAX_FPS = 0.002, 1000
"""Frames a second. A GIF cannot show a frame for longer than 655 seconds."""


def check_pixels(name: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{name}: expected at most {MAX_PIXELS:,} pixels in a picture, "
            f"got {width} wide by {height} high; scale it down"
        )


def check_frames(name: object, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise InputError(
            f"{name}: expected at most {MAX_FRAMES:,} frames in a recording, got {frames:,}; "
            "cut it into parts or lower --fps"
        )
