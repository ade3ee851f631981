"""MNIST from IDX files, with the rotation and shift of Detlefsen and Hauberg (2019)."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowkit.spatial import AffineDecomposed, warp
from flowkit_examples.data.damage import CUT_SHORT, Damaged, reading
from flowkit_examples.errors import InputError

__all__ = ["holds_mnist", "perturb", "read_idx", "read_mnist"]

MAX_DEGREES = 20.0
MAX_SHIFT = 3.0
MAX_BYTES = 2**31


def read_idx(path: Path) -> Tensor:
    """Read an IDX file of bytes, gzipped or not, whatever its name."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    with reading(path), gzip.open(path) if gzipped else path.open("rb") as file:
        zeros, kind, ndim = struct.unpack(">HBB", file.read(4))
        if (zeros, kind) != (0, 8):
            raise Damaged("expected it to be an IDX file of bytes")
        shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
        if (count := math.prod(shape)) > MAX_BYTES:
            raise Damaged(f"expected at most 2 GiB, got the shape {shape}")
        # Asking for one byte more reaches the end, where gzip checks its sum.
        if len(values := np.frombuffer(file.read(count + 1), np.uint8)) != count:
            raise Damaged(CUT_SHORT)
    return torch.from_numpy(values.reshape(shape).copy())


def holds_mnist(folder: Path) -> bool:
    """Tell whether a folder has IDX training images under MNIST's name."""
    return folder.is_dir() and _find(folder, "train-images") is not None


def read_mnist(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """Read the part ``"train"`` or ``"t10k"``: uint8 images ``(N, 1, H, W)`` and labels ``(N,)``.

    Sets in the same layout, such as Fashion-MNIST, read the same way.
    """
    arrays = []
    for stem, ndim in ((f"{part}-images", 3), (f"{part}-labels", 1)):
        path = _find(folder, stem)
        if path is None:
            raise InputError(f"expected {stem}-idx{ndim}-ubyte(.gz) in {folder}; put it there")
        arrays.append(read_idx(path))
        if arrays[-1].ndim != ndim:
            raise InputError(f"expected {ndim} axes in {path}, got {tuple(arrays[-1].shape)}")
    images, labels = arrays
    if len(images) != len(labels):
        raise InputError(
            f"expected a label for each of {len(images)} {part} images in {folder}, "
            f"got {len(labels)}; take the files from one release"
        )
    return images.unsqueeze(1), labels.long()


def _find(folder: Path, stem: str) -> Path | None:
    # Unpacking renames these files in several ways, and some tools put each in its own folder.
    found = (*folder.glob(f"{stem}?idx?-ubyte*"), *folder.glob(f"{stem}*/{stem}?idx?-ubyte*"))
    return min((path for path in found if path.is_file()), default=None)


def perturb(images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Turn each image by up to 20° and then shift it by up to 3 pixels each way, bilinearly.

    Args:
        images: Floats ``(N, C, H, W)`` on the CPU, black at the border.
        generator: The source of the uniform draws.

    Returns:
        The images, and ``(N, 3)`` poses: degrees clockwise, pixels right and pixels down.

    Example:
        >>> images, poses = perturb(torch.rand(5, 1, 28, 28), torch.Generator().manual_seed(0))
        >>> images.shape, poses.shape
        (torch.Size([5, 1, 28, 28]), torch.Size([5, 3]))
    """
    count, _, height, width = images.shape
    limits = torch.tensor([MAX_DEGREES, MAX_SHIFT, MAX_SHIFT])
    poses = (2 * torch.rand(count, 3, generator=generator) - 1) * limits
    theta = torch.zeros(count, 6)
    theta[:, [2, 4, 5]] = poses * torch.tensor([math.pi / 180, 2 / (width - 1), 2 / (height - 1)])
    transform = AffineDecomposed(shape=(height, width))(theta)
    return warp(images, transform, padding="constant").clamp(0, 1), poses
