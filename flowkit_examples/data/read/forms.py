"""Finding the series in one table: a row each, a column each, or a row for each step."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.clocks import is_calendar, steps_of
from flowkit_examples.data.read.columns import Roles, counts, repeats, roles_of
from flowkit_examples.data.read.delimited import MAX_CELLS, check_limit
from flowkit_examples.data.read.labels import classes_of
from flowkit_examples.data.read.tables import LABEL, NAME, NONE, Table, listed, rises_evenly
from flowkit_examples.errors import InputError

Form = Literal["rows", "columns", "long"]

ARCHIVE_NAME = re.compile(r"(.*)_(TRAIN|TEST)", re.IGNORECASE)
_TITLES = ("name", "label", "step")


@dataclass(frozen=True)
class SeriesSet:
    """Time series, with what it takes to write others like them."""

    names: list[str]
    values: list[np.ndarray]
    """Each is ``(channels, length)``, with NaN in its gaps."""
    classes: list[str] | None = None
    channels: tuple[str, ...] = ()
    times: Sequence[Sequence[str]] | None = None
    """Each series' times as the file spells them. A step that the file skips has none."""
    form: Form = "rows"
    titles: tuple[str, str, str] = _TITLES
    """The headers of the names, the classes and the times."""
    beside: Sequence[list[list[str]]] = ()
    """For each sequence of vectors, its columns of names and times, each with its header first."""

    def rows(self) -> Iterator[list[object]]:
        """The set as a table in its own form. Short series and skipped steps are not filled."""
        keys = list(zip(self.names, *([self.classes] if self.classes else []), strict=True))
        titles, width = self.titles[: len(keys[0])], len(self.values[0])
        lengths = np.array([values.shape[1] for values in self.values])
        times: Sequence[Sequence[object]] = self.times or [range(length) for length in lengths]
        longest = times[int(lengths.argmax())]
        if self.form == "rows" and width == 1:
            shown = [time != "" for time in longest]
            yield [*titles, *compress(longest if self.times else (f"t{t}" for t in longest), shown)]
            for key, values in zip(keys, self.values, strict=True):
                yield [*key, *compress(values[0].tolist(), shown)]
        elif self.form == "columns" and width == 1:
            yield [self.titles[2], *self.names]
            reach = np.maximum.accumulate(lengths[::-1])
            for step, time in ((step, time) for step, time in enumerate(longest) if time != ""):
                left = self.values[: len(reach) - np.searchsorted(reach, step, "right")]
                yield [time, *(float(v[0, step]) if step < v.shape[1] else "" for v in left)]
        else:
            channels = self.channels or [f"channel {i + 1}" for i in range(width)]
            yield [*titles, self.titles[2], *channels]
            for key, own, values in zip(keys, times, self.values, strict=True):
                steps = zip(own, values.T.tolist(), strict=True)
                yield from ([*key, time, *row] for time, row in steps if time != "")


def series_in(
    table: Table,
    flags: TableFlags,
    form: Form | None = None,
    *,
    vectors: bool = False,
    length: int | None = None,
    wanted: Sequence[str] = (),
) -> SeriesSet:
    """Read a table's series.

    Args:
        table: The table.
        flags: What the user said of its columns.
        form: What the user said of its layout.
        vectors: Take columns for channels unless something shows otherwise, and allow no gaps.
        length: The length of a run's series, which settles what is ambiguous.
        wanted: The names of a run's channels.
    """
    roles = roles_of(table, flags, wanted)
    archived = bool(ARCHIVE_NAME.fullmatch(table.path.stem)) and not table.header
    if vectors:
        form = form or ("rows" if archived and table.path.suffix == ".tsv" else None)
        form = form or ("long" if wanted or flags.time else _form_of_vectors(roles, flags))
    elif len(wanted) > 1 or any(map(table.has, wanted)):
        form = form or "long"
    bare = not (vectors or table.header or archived or flags.columns)
    if (
        bare
        and roles.values[1:]
        and roles.values[0] == 0
        and counts(table, 0)
        and not repeats(table, 0)
    ):
        del roles.values[0]  # It numbers the rows.
    if form in (None, "rows"):
        _describe_rows(roles, flags, length)
    form = form or _form(roles, flags, length)
    if form == "rows":
        return _rows(roles, flags)
    keys = roles.keys(guess=flags.id is None)
    if form == "columns" and not keys and len(wanted) < 2:
        return _steps(roles, flags, [], "columns", vectors)
    if wanted and table.header:
        _match(roles, flags, wanted)
    return _steps(roles, flags, keys, "long", vectors)


def scattered(
    table: Table, counts: tuple[int, int], places: Sequence[np.ndarray | int], values: np.ndarray
) -> list[np.ndarray]:
    """Put values at their series, channel and step. Each series ends with its last value."""
    (total, width), (series, channel, step) = counts, places
    lengths = np.zeros(total, np.int64)
    np.maximum.at(lengths, series, step + 1)
    ends = np.cumsum(lengths * width)
    check_limit(table.path, ends[-1], MAX_CELLS, "cells")
    flat = np.full(ends[-1], np.nan)
    flat[ends[series] - (width - channel) * lengths[series] + step] = values
    return [part.reshape(width, -1) for part in np.split(flat, ends[:-1])]


def _two_clocks(roles: Roles) -> bool:
    """Tell whether time may run both ways, as in date,h0,h1. In time,T1,T2 it does not."""
    dated = any(is_calendar(roles.table, column) for column in roles.clocks)
    return bool(roles.clocks) and roles.axis.timely and (dated or len(roles.axis.stem) > 1)


def _form_of_vectors(roles: Roles, flags: TableFlags) -> Form:
    names = [] if roles.clocks else roles.ids or roles.words
    unique = bool(names) and not repeats(roles.table, names[0])
    if unique and (roles.axis.timely or flags.id):
        return "rows"
    described = names or (roles.label is not None and not roles.clocks)
    owned = unique and roles.ids and roles.table.words[names[0]] != "id"  # An id may count steps.
    if _two_clocks(roles) or (roles.axis.timely and described) or (roles.axis.times and owned):
        raise InputError(
            f"{roles.table.path}: each row may be a sequence or one step; pass --layout NT if it "
            "is a sequence, or --layout TD if it is a step"
        )
    return "long"


def _form(roles: Roles, flags: TableFlags, length: int | None) -> Form:
    table = roles.table
    height, width = len(table.rows), len(roles.values)
    recurs = bool(roles.ids) and repeats(table, roles.ids[0])
    described = bool(roles.ids) or roles.label is not None
    if flags.time not in (None, NONE):
        return "columns"
    if _two_clocks(roles):
        if length == width or (described and not recurs):
            return "rows"
    elif roles.clocks:
        if recurs or not described or length == height != width:
            return "columns"
        named = roles.ids and roles.ids[0] not in table.numeric and roles.axis.times
        if length == width or width >= height or named:
            return "rows"
    elif recurs and height > width and not roles.axis.timely and length != width:
        if flags.id:
            return "columns"
    elif described:
        return "rows"
    elif length == height != width:
        return "columns"
    elif length == width or width >= height:
        return "rows"
    raise InputError(
        f"{table.path}: {height} rows of {width} numbers may be {height} series or {width}; "
        "pass --layout rows if each row is a series, or --layout columns if each row is a step"
    )


def _describe_rows(roles: Roles, flags: TableFlags, length: int | None) -> None:
    """Find names and classes that no header gives away."""
    table, start = roles.table, min(roles.values, default=0)
    # Words before the values describe the series. Those that repeat are classes, unless a clock
    # shows that a series takes many rows.
    for column in [column for column in roles.words if column < start][:8]:
        if not roles.ids and (roles.clocks or not repeats(table, column)):
            roles.ids.append(column)
        elif roles.label is None and repeats(table, column) and not roles.clocks:
            roles.label = column
    if table.header or roles.label is not None or flags.columns or roles.clocks:
        return
    if start == 0 and len(roles.values) > 1:
        _settle_first_column(roles, length, guess=flags.label_column == NONE)
    if roles.label is None and flags.label_column != NONE and length != len(roles.values):
        last, values = table.vector(roles.values[-1]), table.cells.value
        fractions = np.count_nonzero(values % 1 > 0) > 0.8 * (np.count_nonzero(values) - len(last))
        if fractions and (last % 1 == 0).all() and 1 < len(set(last)) < len(last):
            if length != len(roles.values) - 1:
                raise _class_or_value(table, roles.values[-1], "last")
            roles.label = roles.values.pop()


def _settle_first_column(roles: Roles, length: int | None, guess: bool) -> None:
    """Tell classes or names from values, in the first column of a table without a header."""
    table, width = roles.table, len(roles.values)
    first, *others = map(table.vector, roles.values[:10])
    distinct = len(np.unique(first))
    if not ARCHIVE_NAME.fullmatch(table.path.stem):
        if (first % 1 != 0).any() or length == width:
            return
        fractions = (np.nan_to_num(others) % 1).any()
        if length != width - 1 and not (fractions and distinct > 1):
            few = 2 * distinct <= min(len(first), len(set(others[0])))
            if guess or not first.any() or not (fractions or few):
                return
            raise _class_or_value(table, 0, "first")
        if distinct == len(first) > 3:
            roles.ids = [roles.values.pop(0)]
            return
    roles.label = roles.values.pop(0)


def _class_or_value(table: Table, column: int, end: str) -> InputError:
    remedy = f"pass --label-column {column + 1} if it is a class, or else --label-column {NONE}"
    return table.error(0, column, f"cannot tell a class from a {end} value", remedy)


def _rows(roles: Roles, flags: TableFlags) -> SeriesSet:
    table, axis, label = roles.table, roles.axis, roles.label
    height = len(table.rows)
    values = [c for c in roles.values if flags.columns or not LABEL.fullmatch(table.words[c])]
    key = next((c for c in (*roles.ids, *roles.clocks) if not repeats(table, c)), None)
    if key is None and roles.ids and (flags.id or NAME.fullmatch(table.words[roles.ids[0]])):
        key = roles.ids[0]
    if label is None:  # Whatever else recurs groups the series, as a subject does its trials.
        last = [
            c for c in roles.words[-1:] if len(set(table.column(c))) > 1 and all(table.column(c))
        ]
        label = next((c for c in (*roles.ids, *last) if c != key and repeats(table, c)), None)
    steps, times = np.arange(len(values)), [table.title(c) for c in values if table.header]
    if axis.times and not flags.columns:
        for column in (column for column in values if column not in axis.times):
            span = f"{table.title(min(axis.times))}..{table.title(max(axis.times))}"
            remedy = (
                f"give it to --id or --label-column, or list the samples, as in --columns {span}"
            )
            raise table.error(0, column, "cannot tell whether this column is a sample", remedy)
        values = list(axis.times)
        steps, times = np.arange(len(values)), [*map(table.title, values)]
        if axis.timely and all(axis.times.values()) and flags.time != NONE:
            title = "hour" if axis.stem in ("h", "hr", "hour") else "of the header"
            cells = [[time] for time in axis.times.values()]
            line = [max(table.lines[0] - 1, 1)] * len(cells)
            header = Table(table.path, [title], cells, line, notes=table.notes)
            steps = steps_of(header, [0], np.zeros(len(cells), int), gaps=True).of_row
    found = table.numbers(values)
    series = scattered(table, (height, 1), (found.row, 0, steps[found.column]), found.value)
    spelled = _spread(times, steps) if times else None
    classed = label is not None and flags.label_column != NONE
    return SeriesSet(
        _distinct([str(row) for row in range(height)] if key is None else table.column(key)),
        series,
        classes_of(table, label) if classed and label is not None else None,
        times=None if spelled is None else [spelled[: v.shape[1]] for v in series],
        titles=_titles(table, [key], [label], []),
    )


def _match(roles: Roles, flags: TableFlags, wanted: Sequence[str]) -> None:
    """Take a run's channels by name, unless --columns gives others in their place."""
    table = roles.table
    folded = sorted(table.header[column].casefold() for column in roles.values)
    if flags.columns and folded != sorted(map(str.casefold, wanted)):
        return
    found = table.named(wanted)
    if others := [table.title(column) for column in sorted(set(roles.values) - set(found))]:
        table.notes.append(f"only {listed(wanted)} are read, and not {listed(others)}")
    roles.values = found


def _steps(
    roles: Roles, flags: TableFlags, keys: list[int], form: Form, vectors: bool
) -> SeriesSet:
    """Read a table with a row for each step, and a column for each channel or each series."""
    table, values = roles.table, roles.values
    series, found = roles.series(keys), table.numbers(values)
    if vectors and form == "long" and len(found.row) < len(series) * len(values):
        row = int(np.bincount(found.row, minlength=len(series)).argmin())
        absent = np.setdiff1d(range(len(values)), found.column[found.row == row])
        raise table.not_a_number(row, values[absent[0]])
    _, steps, _, clocks = steps_of(table, roles.clocks, series, gaps=not vectors)
    first = table.vector(values[0])[series == 0]
    unasked = not (roles.clocks or flags.time or flags.columns)
    if unasked and len(values) > 1 and len(first) > 3 and rises_evenly(first):
        name = table.title(values[0])
        table.notes.append(f"column {name!r} rises evenly; if it is a clock, pass --time {name}")
    members = np.split(np.lexsort((steps, series)), np.bincount(series).cumsum()[:-1])
    cells = np.array(_joined(table, clocks, " "), object)
    times = [_spread(cells[rows], steps[rows]) for rows in members] if clocks else None
    headers = tuple(table.header[column] for column in values) if table.header else ()
    titles = _titles(table, keys, [roles.label], clocks)
    if form == "columns":
        data = scattered(table, (len(values), 1), (found.column, 0, steps[found.row]), found.value)
        names = _distinct(list(headers) or [str(column) for column in values])
        times = times and [times[0][: v.shape[1]] for v in data]
        return SeriesSet(names, data, times=times, form=form, titles=titles)
    places = series[found.row], found.column, steps[found.row]
    data = scattered(table, (len(members), len(values)), places, found.value)
    names = _joined(table, keys, "-") or [table.path.stem] * len(series)
    result = SeriesSet(
        _distinct([names[rows[0]] for rows in members]),
        data,
        channels=headers,
        times=times and [own[: v.shape[1]] for own, v in zip(times, data, strict=True)],
        form=form,
        titles=titles,
    )
    if vectors:
        kept = {
            c: np.array(table.column(c), object) for c in sorted({*keys, *roles.ids, *roles.clocks})
        }
        beside = [[[table.title(c), *kept[c][rows]] for c in kept] for rows in members]
        return replace(result, beside=beside)
    if roles.label is None or flags.label_column == NONE:
        return result
    classes = np.array(classes_of(table, roles.label), object)
    firsts = np.unique(series, return_index=True)[1]
    for row in np.flatnonzero(classes != classes[firsts][series]).tolist():
        start = firsts[series[row]]
        expected = f"expected {classes[start]!r} as on line {table.lines[start]}"
        remedy = f"give each series one class, or pass --label-column {NONE}"
        raise table.error(row, roles.label, expected, remedy)
    return replace(result, classes=classes[firsts].tolist())


def _joined(table: Table, columns: Sequence[int], between: str) -> list[str]:
    return [between.join(cells) for cells in zip(*map(table.column, columns), strict=True)]


def _spread(cells: Sequence[str] | np.ndarray, steps: np.ndarray) -> list[str]:
    spread = np.full(steps.max() + 1, "", object)
    spread[steps] = cells
    return spread.tolist()


def _titles(table: Table, *groups: Sequence[int | None]) -> tuple[str, str, str]:
    name, label, time = (
        " ".join(table.header[c] for c in columns if c is not None and table.header) or default
        for columns, default in zip(groups, _TITLES, strict=True)
    )
    return name, label, time


def _distinct(names: list[str]) -> list[str]:
    """Number the names that recur: a, a[1], a[2]."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(f"{name}[{seen[name]}]" if seen[name] else name)
        seen[name] += 1
    return distinct
