"""Finding the series in one table: a row each, a column each, or a block of rows each."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowkit_examples.align.series import Series
from flowkit_examples.data.read.labels import classes_of
from flowkit_examples.data.read.numerals import is_number
from flowkit_examples.data.read.tables import Table
from flowkit_examples.errors import InputError

Layout = Literal["rows", "columns"]

NO_LABELS = "none"
UCR_NAME = re.compile(r".*_(TRAIN|TEST)", re.IGNORECASE)

_LABEL = re.compile(r"labels?|class|target|category|group", re.IGNORECASE)
_NAME = re.compile(r"name|id|file|(series|trial|case)([ _]?id)?", re.IGNORECASE)
_COUNTER = re.compile(r"index|sample|row|n|#|", re.IGNORECASE)


@dataclass
class _Roles:
    """The columns of a table, by what they hold."""

    values: list[int]
    name: int | None
    label: int | None
    clock: int | None


def series_in(
    table: Table, layout: Layout | None, label_column: str | None, length: int | None
) -> Series:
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
        return Series(names, [_trimmed(row[None]) for row in matrix.T])
    rows = range(len(table.rows))
    return Series(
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


def _blocks(table: Table, roles: _Roles, name: int, clock: int) -> Series:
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
        return Series(list(members), values)
    classes = classes_of(table, roles.label, range(len(table.rows)))
    for first, *rest in members.values():
        for row in rest:
            if classes[row] != classes[first]:
                expected = f"expected {classes[first]!r} as on line {table.lines[first]}"
                raise table.error(row, roles.label, expected, "give each series one class")
    return Series(list(members), values, [classes[rows[0]] for rows in members.values()])
