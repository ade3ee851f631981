"""Affine transforms and warps beside PyTorch's and Kornia's."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from kornia.geometry.transform import warp_affine
from torch import Tensor

from benchmarks.speed.timing import Row, agreement, race, with_backward
from flowkit.spatial import AffineExpm, AffineMatrix, warp


def exponentials() -> Iterator[Row]:
    family = AffineExpm()

    def ours(theta: Tensor) -> Tensor:
        return family(theta).matrix

    def theirs(theta: Tensor) -> Tensor:
        return torch.linalg.matrix_exp(F.pad(theta.view(-1, 2, 3), (0, 0, 0, 1)))

    for count in (256, 16_384):
        theta = 0.3 * torch.randn(count, 6)
        times = race(with_backward(ours, theta), with_backward(theirs, theta))
        check = agreement(ours(theta), theirs(theta))
        yield Row(f"`AffineExpm`, {count:,} matrices", "`matrix_exp`", *times, check=check)


def warps() -> Iterator[Row]:
    family, identity = AffineMatrix(), torch.eye(2, 3)
    options = {"padding_mode": "border", "align_corners": True}

    # affine_grid takes the map from the result to the source, so flowkit is given its inverse.
    def ours(images: Tensor, theta: Tensor) -> Tensor:
        return warp(images, family(theta).inv)

    def plain(images: Tensor, theta: Tensor) -> Tensor:
        grid = F.affine_grid(identity + theta.view(-1, 2, 3), images.shape, align_corners=True)
        return F.grid_sample(images, grid, **options)

    def kornia(images: Tensor, in_pixels: Tensor) -> Tensor:
        return warp_affine(images, in_pixels, images.shape[2:], **options)

    for shape in ((64, 1, 28, 28), (16, 3, 256, 256)):
        images, theta = torch.rand(shape), 0.1 * torch.randn(shape[0], 6)
        half = (shape[-1] - 1) / 2
        pixels = torch.tensor([[half, 0, half], [0, half, half], [0, 0, 1]])
        in_pixels = (pixels @ family(theta).inv.matrix @ pixels.inverse())[:, :2]
        calls = (ours, theta), (plain, theta), (kornia, in_pixels)
        times = race(*(with_backward(function, images, x) for function, x in calls))
        result, *others = (function(images, x) for function, x in calls)
        checks = [agreement(result, other, 1e-3) for other in others]
        work = f"affine `warp`, {'×'.join(map(str, shape))}"
        yield Row(work, "`affine_grid`, `grid_sample`", *times[:2], check=checks[0])
        yield Row(work, "Kornia's `warp_affine`", times[0], times[2], check=checks[1])


JOBS = exponentials, warps
