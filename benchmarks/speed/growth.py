"""Time and peak memory, forward and backward, at ten times the batch, the frames and the points."""

from collections.abc import Iterator

import torch

from benchmarks.cpab_fields import field
from benchmarks.speed.cpab import moving
from benchmarks.speed.flows import stack, training
from benchmarks.speed.timing import Row, Work, peak_megabytes, race, with_backward
from flowkit.spatial import CPAB, AffineExpm, warp


def tenfold() -> Iterator[Row]:
    flow, cpab, affine = stack(16), CPAB((4, 4)), AffineExpm()

    def likelihood(batch: int, frames: int) -> Work:
        return training(flow, torch.randn(batch, frames, 16))

    def paths(batch: int, points: int) -> Work:
        return moving(cpab, field(cpab, batch, 0.1), 2 * torch.rand(points, 2) - 1)

    def warping(batch: int, height: int) -> Work:
        inputs = torch.rand(batch, 3, height, 128), 0.1 * torch.randn(batch, 6)
        return with_backward(lambda images, theta: warp(images, affine(theta)), *inputs)

    for name, make, batch, size, unit in (
        ("`log_prob`", likelihood, 16, 32, "frames"),
        ("CPAB", paths, 16, 8192, "points"),
        ("affine `warp`", warping, 16, 128, "pixels"),
    ):
        for axis, larger in (("batch", (10 * batch, size)), (unit, (batch, 10 * size))):
            sides = make(*larger), make(batch, size)
            times = race(*sides)
            memory = "peaks of {:.0f} and {:.1f} MB".format(*map(peak_megabytes, sides))
            yield Row(f"{name}, ten times the {axis}", "itself", *times, within=True, check=memory)


JOBS = (tenfold,)
