"""One decoded clip as a file of the kind that came in: a sound, an array or a table."""

from pathlib import Path

import numpy as np
import soundfile
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.data.listing import suffix
from flowkit_examples.data.read.audio import RATE, sound_of
from flowkit_examples.data.read.kinds import Kind
from flowkit_examples.training.animation import NOTICE, write_animation
from flowkit_examples.training.pictures import to_bytes

SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "video": (".npy",),
    "audio": (".wav", ".npy", ".csv"),
    "vectors": (".npy", ".csv"),
}


def write_clip(
    path: Path,
    clip: Tensor,
    step_shape: tuple[int, ...],
    columns: list[str],
    beside: list[list[str]],
) -> None:
    """Write ``(T, ...)`` in the format of the path's suffix.

    Args:
        path: The file.
        clip: In the data's units.
        step_shape: The axes of a vector in an array.
        columns: The names of a vector's numbers in a table; with none, it has no header.
        beside: Columns to put before those, each with its name first.
    """
    values = clip.numpy()
    if suffix(path) == ".csv":
        header = [[*(column[0] for column in beside), *columns]] if columns else []
        # Text keeps a float32 as short as it can be and still be read back exactly.
        numbers = values.astype(str).tolist()
        rows = zip(*(column[1:] for column in beside), numbers, strict=True)
        files.write_csv(path, [*header, *([*cells, *row] for *cells, row in rows)])
    elif suffix(path) == ".wav":
        write_sound(path, sound_of(values), RATE)
    elif values.ndim == 4:
        write_animation(path, enumerate(map(to_bytes, clip), 1))
    else:
        with files.atomic(path) as partial, partial.open("wb") as file:
            np.save(file, values.reshape(len(values), *(step_shape or values.shape[1:])))


def write_sound(path: Path, samples: np.ndarray, rate: int, comment: str = NOTICE) -> Path:
    """Write mono samples in 16 bits, made quieter if they would clip."""
    with files.atomic(path) as partial, soundfile.SoundFile(partial, "w", rate, 1) as file:
        file.comment = comment
        file.write(samples / max(np.abs(samples).max(), 1.0))
    return path
