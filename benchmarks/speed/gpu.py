"""On a GPU: CPAB's fused kernel beside its rivals, and the applications' training steps."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cpab_fields import TOP_SPEEDS, field, grid, in_peer_basis, libcpab_on
from benchmarks.speed.cpab import errors, mesh_name, moving
from benchmarks.speed.timing import Row, agreement, race, with_backward
from flowkit.spatial import CPAB, warp
from flowkit_examples import launch
from flowkit_examples.training import loop

DEVICE, IMAGES, SIDE = "cuda", 64, 256
MESHES = (4, 4), (16, 16)
_TIMED_STEPS = 10, 60


def planes() -> Iterator[Row]:
    points = grid(SIDE, 2).to(DEVICE)
    for cells in MESHES:
        fused, plain = (CPAB(cells, backend=name) for name in ("triton", "torch"))
        peer, theta = libcpab_on(cells, DEVICE), field(plain, IMAGES, TOP_SPEEDS["mild"])
        peer_theta, theta = in_peer_basis(peer, plain, theta).to(DEVICE), theta.to(DEVICE)
        theirs = partial(peer.transform_grid, (points.T + 1) / 2)
        sides = [moving(family, theta, points) for family in (fused, plain)]
        ours, unfused, libcpab = race(*sides, with_backward(theirs, peer_theta))
        work = f"mild, {mesh_name(cells)} cells, {IMAGES} of {SIDE}²"
        check = errors(fused, theta, points, 2 * theirs(peer_theta).mT - 1)
        yield Row(work, "libcpab", ours, libcpab, check=check)
        check = agreement(fused(theta)(points), plain(theta)(points))
        yield Row(work, '`backend="torch"`', ours, unfused, check=check)


def _bent(family: CPAB, images: Tensor, theta: Tensor) -> Tensor:
    return warp(images, family(theta))


def _affine(images: Tensor, matrices: Tensor) -> Tensor:
    sources = F.affine_grid(matrices, images.shape, align_corners=True)
    return F.grid_sample(images, sources, padding_mode="border", align_corners=True)


def warps() -> Iterator[Row]:
    images = torch.rand(IMAGES, 3, SIDE, SIDE, device=DEVICE)
    matrices = (torch.eye(2, 3) + 0.1 * torch.randn(IMAGES, 2, 3)).to(DEVICE)
    for cells in MESHES:
        family = CPAB(cells, backend="triton")
        theta = field(family, IMAGES, TOP_SPEEDS["mild"]).to(DEVICE)
        ours = with_backward(partial(_bent, family), images, theta)
        times = race(ours, with_backward(_affine, images, matrices))
        work = f"CPAB `warp`, {mesh_name(cells)} cells, {IMAGES}×3×{SIDE}×{SIDE}"
        yield Row(work, "`affine_grid`, `grid_sample`", *times, within=True)


class _Timed(Exception):
    """The stage of interest has run."""


def _step(command: Callable, flags: list[str], stage: str, device: str) -> tuple[list[float], int]:
    """The mean seconds of a command's training step, and how often those steps waited."""
    take, marks, waits = loop._Step.__call__, [], []

    def watched(self: Any, step: int, *arguments: Any) -> Any:
        if self.stage.name != stage:
            return take(self, step, *arguments)
        if step in _TIMED_STEPS:
            torch.get_device_module(device).synchronize()
            marks.append(time.perf_counter())
        if len(marks) == 2:
            raise _Timed
        with warnings.catch_warnings(record=True) as caught, _warning_of_waits(device):
            warnings.simplefilter("always")
            terms = take(self, step, *arguments)
        waits.extend(x for x in caught if marks and "synchronizing CUDA" in str(x.message))
        return terms

    with (
        TemporaryDirectory() as folder,
        mock.patch.object(loop._Step, "__call__", watched),
        suppress(_Timed),
    ):
        command(["train", "--out", f"{folder}/run", "--device", device, *flags])
    return [(marks[1] - marks[0]) / (_TIMED_STEPS[1] - _TIMED_STEPS[0])], len(waits)


@contextmanager
def _warning_of_waits(device: str) -> Iterator[None]:
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda _: None
    set_mode("warn")
    try:
        yield
    finally:
        set_mode("default")


def applications() -> Iterator[Row]:
    for name, flags, stage in (
        ("video", ["--preset", "sprites", "--autoencoder-steps", "1"], "flow"),
        ("vitae", [], "model"),
        ("align", [], "model"),
    ):
        (ours, waits), (theirs, _) = (
            _step(getattr(launch, name), flags, stage, device) for device in (DEVICE, "cpu")
        )
        check = f"{waits} waits in {_TIMED_STEPS[1] - _TIMED_STEPS[0]} steps"
        yield Row(f"a step of `flowkit-{name}`", "one thread of the CPU", ours, theirs, check=check)


JOBS = planes, warps, applications
