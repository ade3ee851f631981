"""Reading sequences of vectors, such as skeletons and sensor logs."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flowkit_examples.data import cache
from flowkit_examples.data.cache import Header, Plan, Writer, blocks
from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.limits import MAX_FEATURES, check_frames
from flowkit_examples.data.listing import (
    ARRAYS,
    TABLES,
    PathLike,
    existing,
    list_files,
    nothing_found,
    stamp,
    suffix,
)
from flowkit_examples.data.read.array import StoredArray, stored_arrays
from flowkit_examples.data.read.damage import Damaged
from flowkit_examples.data.read.layout import arranged, check_axes, given_layout
from flowkit_examples.data.read.tables import NO_FLAGS, read_table
from flowkit_examples.data.sequences import Clips, check_clip_length
from flowkit_examples.errors import InputError


def read_vectors(
    path: PathLike,
    *,
    frames: int | None = None,
    layout: str | None = None,
    flags: TableFlags = NO_FLAGS,
    step_shape: tuple[int, ...] = (),
    columns: tuple[str, ...] = (),
    skip_damaged: bool = False,
) -> Clips:
    """Read sequences of vectors, into float32 clips ``(T, D)``.

    Args:
        path: An ``(N, T, D)`` or ``(T, D)`` array, an .npz whose ``offsets`` say where each
            sequence starts, a CSV or TSV table with a row for each time step, or a folder of these.
        frames: Cut each sequence into clips of this length, as `read_clips` does.
        layout: The axes of arrays, such as ``"NDT"``. Several D axes are flattened into one.
        step_shape: The axes of one time step, if they are known from other data. An array that
            has just these after its first is one sequence.
        columns: The names that other data had. Tables with just these are put in that order.
        skip_damaged: Leave out damaged files, with a warning that names each.
    """
    check_clip_length(frames)
    layout, path = given_layout(layout, "NTD", "T"), existing(path)
    root, names = list_files(path, ARRAYS + TABLES)
    if path.is_dir():
        # Tables beside arrays describe them, and so does a file that is named for labels.
        names = [name for name in names if Path(name).stem.lower() != "labels"]
        arrays = [name for name in names if suffix(name) in ARRAYS]
        names = (
            arrays
            if 3 * len(arrays) >= len(names) - len(arrays)
            else [n for n in names if suffix(n) in TABLES]
        )
    if not names:
        raise nothing_found(path, "arrays or tables", ARRAYS + TABLES)
    reader = _Reader(root, names, layout, step_shape, columns)
    return Clips(
        cache.load(path, ["vectors", layout, step_shape, columns], reader, skip_damaged),
        names,
        frames,
    )


def columns_beside(
    path: PathLike, source: str, flags: TableFlags, columns: tuple[str, ...]
) -> list[list[str]]:
    """The clocks of one source of `read_vectors`, each as its name and then its cells."""
    file = existing(path) / source if existing(path).is_dir() else existing(path)
    if suffix(file) not in TABLES or not (header := (table := read_table(file)).header):
        return []
    return [[name, *table.column(i)] for i, name in enumerate(header) if table.is_clock(i)]


@dataclass
class _Reader:
    root: Path
    names: list[str]
    layout: str | None
    step_shape: tuple[int, ...]
    columns: tuple[str, ...]

    def stamp(self, name: str) -> str:
        return stamp(self.root / name)

    def probe(self, name: str) -> Header:
        path, frames, widths = self.root / name, 0, set()
        step: tuple[int, ...] = ()
        if suffix(name) not in ARRAYS:
            steps, columns = _table(path)
            return Header(steps.shape[1:], len(steps), columns=columns)
        for stored in stored_arrays(path):
            axes = list(zip(self._layout(stored), stored.shape, strict=True))
            step = tuple(size for letter, size in axes if letter == "D")
            width = math.prod(step)
            if width > MAX_FEATURES:
                raise InputError(
                    f"{path}: expected at most {MAX_FEATURES:,} numbers in a time step, got "
                    f"{width:,}; if its axes are in another order, name them with --layout"
                )
            check_frames(path, stored.longest(dict(axes)["T"]))
            frames += math.prod(stored.shape) // width
            widths.add(width)
        if len(widths) > 1:
            raise Damaged(f"its arrays differ in width: {sorted(widths)}")
        return Header((widths.pop(),), frames, step_shape=step)

    def plan(self, headers: dict[str, Header]) -> Plan:
        shape = Counter(header.shape for header in headers.values()).most_common(1)[0][0]
        columns = next((h.columns for h in headers.values() if h.shape == shape and h.columns), ())
        if sorted(map(str.casefold, columns)) == sorted(map(str.casefold, self.columns)):
            columns = self.columns
        step = next(h.step_shape for h in headers.values() if h.shape == shape) or shape
        return {"shape": [*shape], "dtype": "float32", "columns": [*columns], "step_shape": [*step]}

    def decode(self, name: str, plan: Plan, out: Writer) -> None:
        path, (width,) = self.root / name, plan["shape"]
        if suffix(name) not in ARRAYS:
            steps, titles = _table(path)
            columns, wanted = ([n.casefold() for n in names] for names in (titles, plan["columns"]))
            if len(set(columns)) == len(columns) == width and set(columns) == set(wanted):
                steps = steps[:, [columns.index(column) for column in wanted]]
            elif columns and columns != wanted:
                out.note = "the columns are named unlike the first table's, and are taken in order"
            _write(steps, "", width, out)
            return
        for stored in stored_arrays(path):
            layout = self._layout(stored)
            array = arranged(stored.mapped(), layout, "NTD")
            for label, steps in stored.recordings(array, "N" in layout):
                _write(steps, label, width, out)

    def _layout(self, stored: StoredArray) -> str:
        if self.layout is not None:
            return check_axes(stored, self.layout)
        if not stored.shape:
            raise Damaged("it holds a single number")
        # Among many, an array of (T, joints, 2 or 3) is one skeleton's recording.
        among_many = len(self.names) > 1 or stored.label != ""
        skeleton = among_many and len(stored.shape) == 3 and stored.shape[2] in (2, 3)
        skeleton = skeleton or stored.shape[1:] == self.step_shape
        single = stored.offsets or len(stored.shape) < 3 or skeleton
        return ("T" if single else "NT").ljust(len(stored.shape), "D")


def _table(path: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """A table's numbers, and the names of their columns if it has a header."""
    try:
        table = read_table(path)
        columns = table.numeric_columns()
        names = tuple(table.header[i] for i in columns) if table.header else ()
        return table.matrix(columns), names
    except InputError as error:
        raise Damaged(str(error).replace(str(path), "").lstrip(":, ")) from error


def _write(steps: np.ndarray, label: str, width: int, out: Writer) -> None:
    if (found := math.prod(steps.shape[1:])) != width:
        raise Damaged(f"it has {found} numbers in a time step, and most files have {width}")
    done = kept = 0
    for block in blocks(steps):
        with np.errstate(over="ignore"):
            values = block.reshape(len(block), width).astype(np.float32)
        # Steps that are all NaN may pad the end, to give unequal sequences one shape.
        real = int(np.isfinite(values).all(1).cumprod().sum()) if kept == done else 0
        done, kept = done + len(values), kept + real
        if not np.isnan(values[real:]).all():
            where = f"time step {kept}" + (f" of {label}" if label else "")
            raise Damaged(f"a value is missing or infinite at {where}")
        out.write(values[:real])
    out.end(label)
