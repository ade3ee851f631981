"""dSprites (Matthey et al., 2017): drawn on demand, or read from the published ``.npz``."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from flowkit_examples.data.sets.sprites import render
from flowkit_examples.errors import InputError

__all__ = ["DSprites", "holds_dsprites"]

FACTORS = {"shape": 3, "scale": 6, "orientation": 40, "x": 32, "y": 32}
COUNT = math.prod(FACTORS.values())
SIDE = 64
CHUNK = 4096


class DSprites:
    """Black-and-white 64×64 sprites in every shape, scale, orientation and position.

    Without a path the sprites are drawn here: the published factors, but not its very pixels.
    A file is streamed and kept at one bit a pixel, 380 MB for the 3 GB that it unpacks to. Its
    pickled ``metadata`` is never read.

    Attributes:
        classes: Each image's index along every factor, ``(N, 5)``, in the order of ``FACTORS``.

    Example:
        >>> sprites = DSprites()
        >>> len(sprites), sprites.images(torch.tensor([0, 737_279])).shape
        (737280, torch.Size([2, 1, 64, 64]))
    """

    def __init__(self, path: Path | None = None) -> None:
        self._bits: np.ndarray | None
        self._bits, classes = (None, None) if path is None else _read(path)
        if classes is None:
            classes = np.stack(np.unravel_index(np.arange(COUNT), tuple(FACTORS.values())), 1)
        self.classes = torch.from_numpy(classes.astype(np.int64))

    def __len__(self) -> int:
        return len(self.classes)

    def images(self, indices: Tensor) -> Tensor:
        """Return the chosen images as floats ``(B, 1, 64, 64)`` of 0 and 1."""
        if self._bits is not None:
            lit = torch.from_numpy(np.unpackbits(self._bits[indices.numpy()], axis=1))
        else:
            shape, scale, turn, x, y = self.classes[indices].unbind(1)
            angle = turn * (2 * math.pi / FACTORS["orientation"])
            lit = render(shape, scale, angle, x, y, SIDE) > 0.5
        return lit.view(-1, 1, SIDE, SIDE).float()

    def factors(self) -> dict[str, Tensor]:
        """Return the shape as a class and the other four factors as numbers, each ``(N,)``."""
        columns = zip(FACTORS, self.classes.unbind(1), strict=True)
        return {name: column if name == "shape" else column.float() for name, column in columns}


def holds_dsprites(path: Path) -> bool:
    """Tell whether a file is the published archive, or a part of it with its classes."""
    if not path.is_file() or path.suffix.lower() != ".npz":
        return False
    try:
        with zipfile.ZipFile(path) as archive, archive.open("imgs.npy") as file:
            shape = _header(file)[0]
            return shape[1:] == (SIDE, SIDE) and (
                shape[0] == COUNT or "latents_classes.npy" in archive.namelist()
            )
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return False


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _read(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        with zipfile.ZipFile(path) as archive:
            with archive.open("imgs.npy") as file:
                bits = _pack(file)
            if "latents_classes.npy" not in archive.namelist() and len(bits) == COUNT:
                return bits, None
            with archive.open("latents_classes.npy") as file:
                classes = np.lib.format.read_array(file, allow_pickle=False)
        if classes.shape != (len(bits), 6):
            raise ValueError(f"latents_classes has shape {classes.shape}, not ({len(bits)}, 6)")
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as dSprites: {error}; fetch it again") from error
    return bits, classes[:, 1:]  # The first factor is the colour, which is always white.


def _pack(file: IO[bytes]) -> np.ndarray:
    shape, fortran_order, dtype = _header(file)
    if shape[1:] != (SIDE, SIDE) or shape[0] > COUNT or fortran_order or dtype.kind not in "buif":
        raise ValueError(f"imgs is {dtype} {shape}, not up to {COUNT} 64×64 images in C order")
    bits = np.empty((shape[0], SIDE * SIDE // 8), np.uint8)
    for start in range(0, len(bits), CHUNK):
        rows = bits[start : start + CHUNK]
        pixels = np.frombuffer(file.read(len(rows) * SIDE * SIDE * dtype.itemsize), dtype)
        rows[:] = np.packbits(pixels.reshape(len(rows), SIDE * SIDE) > 0, axis=1)
    return bits
