"""Reading sequences of vectors, such as skeletons and sensor logs."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from flowkit_examples.data import cache, listing
from flowkit_examples.data.cache import Header, Plan, Writer, blocks
from flowkit_examples.data.damage import Damaged
from flowkit_examples.data.flags import NO_FLAGS, NONE, TableFlags
from flowkit_examples.data.limits import FEATURES, FRAMES
from flowkit_examples.data.listing import ARRAYS, TABLES, PathLike, existing, suffix
from flowkit_examples.data.read.archives import ARCHIVES, read_archive, train_and_test
from flowkit_examples.data.read.array import (
    StoredArray,
    arranged,
    check_axes,
    given_layout,
    stored_arrays,
)
from flowkit_examples.data.read.columns import Form, Request
from flowkit_examples.data.read.delimited import read_table
from flowkit_examples.data.read.forms import SeriesSet, series_in
from flowkit_examples.data.read.table_files import describes, table_files, unpacked
from flowkit_examples.data.sequences import Clips, check_clip_length
from flowkit_examples.errors import InputError

_FORMS: dict[str | None, Form] = {"NT": "rows", "TN": "columns", "TD": "long", "NTD": "long"}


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
    """Read sequences of vectors, into float32 clips ``(T, D)``, with their gaps filled.

    Args:
        path: An ``(N, T, D)`` or ``(T, D)`` array, an .npz whose ``offsets`` say where each
            sequence starts, a table, a .ts or .arff file, or a folder of these.
        frames: Cut each sequence into clips of this length, as `read_clips` does.
        layout: The axes of arrays, such as ``"NDT"``. Several D axes are flattened into one. A
            table is ``"TD"`` with a row for each step, and ``"NT"`` with one for each sequence.
        flags: What the user said of the tables.
        step_shape: The axes of one time step, if they are known from other data. An array that
            has just these after its first is one sequence.
        columns: The names that other data had. A table with a header must have these.
        skip_damaged: Leave out damaged files, with a warning that names each.
    """
    check_clip_length(frames)
    layout = given_layout(layout, "NTD", "T")
    root, names = data_files(found := listing.listed(path), flags.encoding)
    # A command's flags hold more than these, and the rest must not part the cache's entries.
    flags = TableFlags(**{name: getattr(flags, name) for name in vars(NO_FLAGS)})
    reader: cache.Reader = _Arrays(root, names, layout, step_shape)
    if suffix(names[0]) not in ARRAYS:
        if layout and layout not in _FORMS:
            raise InputError(f"expected --layout TD, NT or TN for a table, got {layout}")
        reader = Tables(root, names, Request(flags, _FORMS.get(layout), True, wanted=columns))
    options = "vectors", layout, flags, step_shape, tuple(columns)
    return Clips(cache.load(found.path, options, reader, skip_damaged), frames)


def data_files(found: listing.Listing, encoding: str) -> tuple[Path, list[str]]:
    """A folder, and the names under it of the arrays or else of the tables."""
    if found.root != found.path:
        return found.root, found.names
    if names := train_and_test(found.path):
        return found.root, names
    arrays = [name for name in found.having(ARRAYS) if not describes(name)]
    tables = table_files(found, encoding)
    # Tables beside arrays describe them.
    if not (names := arrays if 3 * len(arrays) >= len(tables) else tables):
        raise listing.nothing_found(found, "arrays or tables", ARRAYS + TABLES)
    others = sorted({*found.names} - {*names}, key=listing.natural_key)
    others = [name for name in others if suffix(name) not in listing.NOTES and not describes(name)]
    listing.left_out(found.root, others, "a folder is read as arrays, or as tables that are alike")
    return found.root, names


def read_file(path: Path, request: Request, usual: Sequence[str] = ()) -> SeriesSet:
    """Read a table or an archive's file. Without a run, match the ``usual`` columns of its set."""
    if suffix(unpacked(path)) in ARCHIVES:
        return read_archive(path, replace(request, wanted=request.wanted or usual))
    table, label = read_table(path, request.flags.encoding), request.flags.label_column
    if usual and table.header and not request.wanted:
        if any(map(table.named, usual)):
            request = replace(request, wanted=usual)
        else:
            table.notes.append("the columns are named unlike the others', and are taken in order")
    if request.vectors and label and not (label == NONE or label.isdigit() or table.named(label)):
        table.notes.append(f"it has no --label-column {label!r}")  # It may be one of --labels.
        request = replace(request, flags=replace(request.flags, label_column=None))
    return series_in(table, request)


def columns_beside(
    path: PathLike, source: str, flags: TableFlags, columns: Sequence[str]
) -> list[list[str]]:
    """The columns of names and times of a source of `read_vectors`, each with its header first."""
    file, name = existing(path), source
    if file.is_dir():
        while not (file / name).is_file() and "[" in name:
            name = name.rpartition("[")[0]
        file /= name
    if suffix(file) in ARRAYS or not columns:
        return []
    series = read_file(file, Request(flags, "long", vectors=True), columns)
    found = [i for i, end in enumerate(_suffixes(series)) if source.endswith(file.name + end)]
    return series.beside(found[0]) if found and series.beside else []


def _suffixes(series: SeriesSet) -> list[str]:
    return [f"[{name}]" for name in series.names] if len(series.names) > 1 else [""]


class _Vectors(cache.Reader):
    def plan(self, headers: dict[str, Header]) -> Plan:
        """The width that most files have, and their commonest names, as the first with them has."""
        ((width, _),) = Counter(math.prod(h.shape) for h in headers.values()).most_common(1)
        usual = [header for header in headers.values() if math.prod(header.shape) == width]
        alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for names in (header.details for header in usual if header.details):
            alike.setdefault(tuple(sorted(map(str.casefold, names))), []).append(names)
        columns, step = max(alike.values(), key=len, default=[()])[0], usual[0].shape or (1,)
        return {"shape": [width], "dtype": "float32", "columns": [*columns], "step_shape": [*step]}

    def decode(self, name: str, out: Writer) -> None:
        if filled := self.write(name, out):
            out.notes.append(f"{filled:,} missing value{'s' * (filled > 1)} interpolated")

    @abstractmethod
    def write(self, name: str, out: Writer) -> int:
        """Write a file's sequences, and return how many values were filled in."""


@dataclass
class _Arrays(_Vectors):
    layout: str | None
    step_shape: tuple[int, ...]

    def probe(self, name: str) -> Header:
        frames = 0
        for stored in (arrays := stored_arrays(self.root / name)):
            axes = list(zip(self._layout(stored), stored.shape, strict=True))
            step = tuple(size for letter, size in axes if letter == "D")
            FEATURES.check(stored.path, math.prod(step))
            FRAMES.check(stored.path, stored.longest(dict(axes)["T"]))
            frames += math.prod(stored.shape) // math.prod(step)
        return Header(step, frames, note=arrays[0].note)

    def write(self, name: str, out: Writer) -> int:
        filled = 0
        for stored in stored_arrays(self.root / name):
            array = arranged(stored.mapped(), layout := self._layout(stored), "NTD")
            for label, steps in stored.recordings(array, "N" in layout):
                filled += _write(steps, label, (), out)
        return filled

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


@dataclass
class Tables(_Vectors):
    """Tables whose columns are matched by name. ``held`` of them are not read a second time."""

    request: Request
    held: int = 1

    def __post_init__(self) -> None:
        self._alone = lru_cache(self.held)(self._read)

    def probe(self, name: str) -> Header:
        series = self._alone(name)
        frames = sum(values.shape[1] for values in series.values)
        return Header(series.values[0].shape[:1], frames, series.channels)

    def matched(self, name: str, plan: Plan) -> SeriesSet:
        series, usual = self._alone(name), tuple(plan["columns"])
        series = series if series.channels in (usual, ()) else self._read(name, usual)
        _check_width(len(series.values[0]), plan)
        return series

    def write(self, name: str, out: Writer) -> int:
        series = self.matched(name, out.plan)
        out.notes += series.notes
        labelled = zip(_suffixes(series), series.values, strict=True)
        return sum(_write(values.T, label, series.channels, out) for label, values in labelled)

    def _read(self, name: str, usual: Sequence[str] = ()) -> SeriesSet:
        path, request = self.root / name, self.request
        if suffix(unpacked(name)) in ARCHIVES and not request.vectors:
            request = replace(request, form=None)
        try:
            return read_file(path, request, usual)
        except InputError as error:
            if len(self.names) == 1:
                raise
            raise Damaged(str(error).replace(str(path), "").lstrip(":, ")) from error


def _check_width(found: int, plan: Plan) -> None:
    if [found] != plan["shape"]:
        raise Damaged(f"it has {found} numbers in a time step, and most have {plan['shape'][0]}")


def _write(steps: np.ndarray, label: str, columns: Sequence[str], out: Writer) -> int:
    """Write a sequence with its gaps filled, and return how many values that took."""
    _check_width(width := math.prod(steps.shape[1:]), out.plan)
    of, filled = f" of {label}" * bool(label), 0
    if any(np.isnan(block).any() for block in blocks(steps)):
        # Steps that are all NaN may pad the end, to give unequal sequences one shape.
        known = ~np.isnan(steps).reshape(-1, width)
        known = known[: len(np.trim_zeros(known.any(1), "b"))]
        steps = np.array(steps[: len(known)], float).reshape(-1, width)
        for column in np.flatnonzero(~known.all(0)).tolist():
            if not (own := known[:, column]).any():
                name = repr(columns[column]) if columns else column + 1
                raise Damaged(f"column {name}{of} has no value at any time step")
            values, times = steps[:, column], np.arange(len(own))
            values[~own] = np.interp(times[~own], times[own], values[own])
        filled = int((~known).sum())
    for block in blocks(steps):
        with np.errstate(over="ignore"):
            values = block.reshape(len(block), width).astype(np.float32)
        for step in np.flatnonzero(~np.isfinite(values).all(1)):
            raise Damaged(f"a value is infinite at time step {out.length + step}{of}")
        out.write(values)
    out.end(label)
    return filled
