"""Reading a set of time series, which may differ in length."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.listing import ARRAYS, PathLike, existing, suffix
from flowkit_examples.data.read.array import stored_arrays
from flowkit_examples.data.read.damage import DECODING_ERRORS, reason
from flowkit_examples.data.read.labels import classes_of, read_classes
from flowkit_examples.data.read.numerals import is_number
from flowkit_examples.data.read.tables import NO_FLAGS, Table, read_table
from flowkit_examples.data.read.vectors import read_vectors
from flowkit_examples.errors import InputError

Layout = Literal["rows", "columns"]

NO_LABELS = "none"
UCR_NAME = re.compile(r".*_(TRAIN|TEST)", re.IGNORECASE)

_LABEL = re.compile(r"labels?|class|target|category|group", re.IGNORECASE)
_NAME = re.compile(r"name|id|file|(series|trial|case)([ _]?id)?", re.IGNORECASE)
_COUNTER = re.compile(r"index|sample|row|n|#|", re.IGNORECASE)


@dataclass(frozen=True)
class SeriesSet:
    """Each of ``values`` is ``(channels, length)``, with NaN in its gaps."""

    names: list[str]
    values: list[np.ndarray]
    classes: list[str] | None = None
    channels: tuple[str, ...] = ()
    times: list[Sequence[str]] | None = None
    form: Literal["rows", "columns", "long"] = "rows"
    titles: tuple[str, str, str] = ("name", "label", "step")

    def rows(self) -> Iterator[list[object]]:
        """The set as a table."""
        keys = list(zip(self.names, *([self.classes] if self.classes else []), strict=True))
        titles = self.titles[: len(keys[0])]
        if len(self.values[0]) == 1:
            yield [*titles, *(f"t{step}" for step in range(max(v.shape[1] for v in self.values)))]
            yield from ([*key, *v[0].tolist()] for key, v in zip(keys, self.values, strict=True))
            return
        numbered = [f"channel {i + 1}" for i in range(len(self.values[0]))]
        yield [*titles, self.titles[2], *(self.channels or numbered)]
        for key, values in zip(keys, self.values, strict=True):
            yield from ([*key, step, *row] for step, row in enumerate(values.T.tolist()))


def read_series(
    path: PathLike,
    flags: TableFlags = NO_FLAGS,
    *,
    layout: Layout | None = None,
    labels: PathLike | None = None,
    test: bool = False,
    length: int | None = None,
    channels: Sequence[str] = (),
    skip_damaged: bool = False,
) -> SeriesSet:
    """Read a table, an array or a folder of them."""
    if (path := _split(existing(path), test)).is_dir() or suffix(path) in ARRAYS:
        axes = None if path.is_dir() else _axes(path, layout)
        clips = read_vectors(path, layout=axes, columns=tuple(channels), skip_damaged=skip_damaged)
        names = list(clips.names) if path.is_dir() else [str(row) for row in range(len(clips))]
        series = SeriesSet(names, [c.numpy().T for c in clips], None, tuple(clips.columns))
    else:
        own = NO_LABELS if labels else flags.label_column
        series = series_in(read_table(path), layout, own, length)
    if flags.label_column == NO_LABELS:
        return replace(series, classes=None)
    if labels:
        return replace(series, classes=read_classes(str(labels), series.names, flags=flags))
    return series


def has_test_split(path: PathLike) -> bool:
    return _split(existing(path), True) != _split(existing(path), False)


def _split(path: Path, test: bool) -> Path:
    """Find one file of a UCR set's folder. Any other path stands for itself."""
    files = sorted(path.glob("[!.]*.[tT][sS][vV]")) if path.is_dir() else []
    splits = {match[1].upper(): file for file in files if (match := UCR_NAME.fullmatch(file.stem))}
    return splits["TEST" if test else "TRAIN"] if len(splits) == len(files) == 2 else path


def _axes(path: Path, layout: Layout | None) -> str | None:
    try:
        stored = stored_arrays(path)[0]
    except DECODING_ERRORS as error:
        raise InputError(f"{path} is damaged: {reason(error)}") from error
    if stored.offsets or stored.label or len(stored.shape) not in (2, 3):
        return None
    if len(stored.shape) == 2:
        return "TN" if layout == "columns" else "NT"
    # Series have more steps than channels.
    layout = layout or ("rows" if stored.shape[2] >= stored.shape[1] else "columns")
    return "NDT" if layout == "rows" else "NTD"


@dataclass
class _Roles:
    """The columns of a table, by what they hold."""

    values: list[int]
    name: int | None
    label: int | None
    clock: int | None


def series_in(
    table: Table, layout: Layout | None, label_column: str | None, length: int | None
) -> SeriesSet:
    """Read a table's series. ``length``, if known from a run, settles what is ambiguous."""
    roles = _roles(table, label_column)
    if not table.header and layout != "columns" and roles.label is None and roles.values[0] == 0:
        _settle_first_column(table, roles, length, guess=label_column == NO_LABELS)
    layout = layout or _layout(table, roles, length)
    if label_column == NO_LABELS:
        roles.label = None
    if roles.name is not None and roles.clock is not None and _repeats(table, roles.name):
        return _blocks(table, roles, roles.name, roles.clock)
    matrix = table.matrix(roles.values, gaps=True)
    if layout == "columns":
        names = [table.header[index] if table.header else str(index) for index in roles.values]
        return SeriesSet(names, [_trimmed(row[None]) for row in matrix.T], form="columns")
    rows = range(len(table.rows))
    return SeriesSet(
        [str(row) for row in rows] if roles.name is None else table.column(roles.name),
        [_trimmed(row[None]) for row in matrix],
        None if roles.label is None else classes_of(table, roles.label, rows),
    )


def _roles(table: Table, label_column: str | None) -> _Roles:
    clocks = [index for index in range(table.width) if table.is_clock(index)]
    name, label = _find(table, _NAME), _find(table, _LABEL)
    taken = {name, label, *clocks}
    if label_column is not None and label_column != NO_LABELS:
        label = _chosen(table, label_column)
    counter = _COUNTER.fullmatch(table.header[0] if table.header else "") and table.counts(0)
    classes = UCR_NAME.fullmatch(table.path.stem) or _repeats(table, 0)
    taken |= {label, 0 if counter and not classes else None}
    values = [index for index in table.numeric_columns() if index not in taken]
    if not values:
        raise table.error(-1, table.width - 1, "expected series of numbers", "add their values")
    # Words before the values describe the series. Those that repeat are classes, unless a clock
    # shows that a series takes many rows.
    for index in (index for index in range(values[0]) if index not in taken):
        if name is None and (clocks or not _repeats(table, index)):
            name = index
        elif label is None and _repeats(table, index):
            label = index
    return _Roles(values, name, label, clocks[0] if clocks else None)


def _repeats(table: Table, column: int) -> bool:
    return len(set(table.column(column))) < len(table.rows)


def _trimmed(values: np.ndarray) -> np.ndarray:
    """Cut the NaN with which a short series is padded."""
    known = np.flatnonzero(~np.isnan(values).all(0))
    return values[:, : known.max(initial=-1) + 1]


def _find(table: Table, pattern: re.Pattern[str]) -> int | None:
    return next((i for i, name in enumerate(table.header or ()) if pattern.fullmatch(name)), None)


def _chosen(table: Table, label_column: str) -> int:
    header = [name.casefold() for name in table.header or ()]
    if label_column.casefold() in header:
        return header.index(label_column.casefold())
    if label_column.isdecimal() and 1 <= int(label_column) <= table.width:
        return int(label_column) - 1
    raise InputError(
        f"{table.path}: expected --label-column to be a name in the header, a number from 1 to "
        f"{table.width} or {NO_LABELS}, got {label_column!r}"
    )


def _settle_first_column(table: Table, roles: _Roles, length: int | None, guess: bool) -> None:
    """Tell classes or names from values, in the first column of a table without a header."""
    first, *others = table.matrix(roles.values[:10], gaps=True).T
    distinct, width = len(set(first)), len(roles.values)
    if not UCR_NAME.fullmatch(table.path.stem):
        if (first % 1 != 0).any() or not others or length == width:
            return
        fractions = (np.nan_to_num(others) % 1).any()
        if length != width - 1 and not (fractions and distinct > 1):
            few = 2 * distinct <= min(len(first), len(set(others[0])))
            if guess or not first.any() or not (fractions or few):
                return
            remedy = f"pass --label-column 1 if it is a class, or else --label-column {NO_LABELS}"
            raise table.error(0, 0, "cannot tell a class from a first value", remedy)
        if distinct == len(first) > 3:
            roles.name = roles.values.pop(0)
            return
    roles.label = roles.values.pop(0)


def _layout(table: Table, roles: _Roles, length: int | None) -> Layout:
    height, width = len(table.rows), len(roles.values)
    if roles.name is not None or roles.label is not None:
        return "rows"
    if roles.clock is not None or length == height != width:
        return "columns"
    if length == width or width >= height:
        return "rows"
    raise InputError(
        f"{table.path}: {height} rows of {width} numbers may be {height} series or {width}; "
        "pass --layout rows if each row is a series, or --layout columns if each column is"
    )


def _blocks(table: Table, roles: _Roles, name: int, clock: int) -> SeriesSet:
    """Read the long form: one row for each step of each series, and a column for each channel."""
    order = np.arange(len(table.rows))
    if is_number(table.rows[0][clock]):
        order = table.matrix([clock])[:, 0].argsort(kind="stable")
    members: dict[str, list[int]] = {cell: [] for cell in table.column(name)}
    for row in order.tolist():
        members[table.rows[row][name]].append(row)
    matrix = table.matrix(roles.values, gaps=True)
    values = [_trimmed(matrix[rows].T) for rows in members.values()]
    if roles.label is None:
        return SeriesSet(list(members), values, form="long")
    classes = classes_of(table, roles.label, range(len(table.rows)))
    for first, *rest in members.values():
        for row in rest:
            if classes[row] != classes[first]:
                expected = f"expected {classes[first]!r} as on line {table.lines[first]}"
                raise table.error(row, roles.label, expected, "give each series one class")
    return SeriesSet(
        list(members), values, [classes[rows[0]] for rows in members.values()], form="long"
    )
