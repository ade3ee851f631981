"""The most that the readers accept. Each limit is checked before the values are read."""

from dataclasses import dataclass

from flowkit_examples.errors import InputError


@dataclass
class Limit:
    most: int
    unit: str
    remedy: str = "split or thin the table"

    def check(self, path: object, count: int) -> None:
        if count > self.most:
            raise InputError(
                f"{path}: expected at most {self.most:,} {self.unit}, got {count:,}; {self.remedy}"
            )


PIXELS = Limit(2**28, "pixels in a picture", "scale it down")
SIDE = Limit(4096, "pixels a side", "pass --size to scale them down")
FRAMES = Limit(10_000_000, "frames in a recording", "cut it into parts or lower --fps")
FEATURES = Limit(65_536, "numbers in a time step", "name its axes with --layout")
BYTES = Limit(256 * 2**20, "bytes once unpacked")
ROWS = Limit(5_000_000, "rows")
COLUMNS = Limit(100_000, "columns")
CELLS = Limit(30_000_000, "cells")

MIN_FPS, MAX_FPS = 0.002, 1000  # A GIF cannot show a frame for longer than 655 seconds.
