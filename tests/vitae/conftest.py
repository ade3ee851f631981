import gzip
import struct

import numpy as np
import pytest


@pytest.fixture(scope="session")
def write_idx():
    def write(path, array, gzipped=True):
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        content += array.astype(np.uint8).tobytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if gzipped else content)

    return write


@pytest.fixture
def idx_folder(tmp_path, write_idx):
    """A tiny set in MNIST's layout: a bar that lies for class 0 and stands for class 1."""
    for part, count in (("train", 48), ("t10k", 12)):
        labels = np.arange(count) % 2
        images = np.zeros((count, 14, 14))
        images[labels == 0, 6:8, 4:10] = images[labels == 1, 4:10, 6:8] = 255
        write_idx(tmp_path / "idx" / f"{part}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / "idx" / f"{part}-labels-idx1-ubyte.gz", labels)
    return tmp_path / "idx"
