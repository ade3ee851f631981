"""The series of one table: a row each, a column each, or a row for each step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd

from flowkit_examples.data.flags import NONE
from flowkit_examples.data.limits import CELLS
from flowkit_examples.data.read.clocks import steps_of
from flowkit_examples.data.read.columns import Form, Request, Roles, numbered
from flowkit_examples.data.read.tables import LABEL, NAME, Table, listed, rises_evenly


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
    titles: tuple[str, ...] = ("name", "label", "step")
    """The headers of the names, the classes and the times."""
    beside: Callable[[int], list[list[str]]] | None = None
    """Gives a sequence of vectors' columns of names and times, each with its header first."""
    notes: Sequence[str] = ()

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


def series_in(table: Table, request: Request) -> SeriesSet:
    roles = Roles(table, request)
    form = roles.form()
    series = _by_row(roles) if form == "rows" else _by_step(roles, form)
    times = series.times and [
        own[: values.shape[1]] for own, values in zip(series.times, series.values, strict=True)
    ]
    return replace(series, names=_distinct(series.names), times=times, notes=table.notes)


def scattered(
    table: Table, counts: tuple[int, int], places: Sequence[np.ndarray | int], values: np.ndarray
) -> list[np.ndarray]:
    """Put values at their series, channel and step. Each series ends with its last value."""
    (total, width), (series, channel, step) = counts, places
    lengths = np.zeros(total, np.int64)
    np.maximum.at(lengths, series, step + 1)
    ends = np.cumsum(lengths * width)
    CELLS.check(table.path, ends[-1])
    flat = np.full(ends[-1], np.nan)
    flat[ends[series] - (width - channel) * lengths[series] + step] = values
    return [part.reshape(width, -1) for part in np.split(flat, ends[:-1])]


def _by_row(roles: Roles) -> SeriesSet:
    """Read a table with a series in each row."""
    table, flags, label = roles.table, roles.request.flags, roles.label
    keys = [column for column in (*roles.ids, *roles.clocks) if not table.repeats(column)][:1]
    keys = keys or [c for c in roles.ids[:1] if flags.id or NAME.fullmatch(table.words[c])]
    if label is None:  # Whatever else recurs groups the series, as a subject does its trials.
        last = [c for c in roles.words[-1:] if all(cells := table.column(c)) and len({*cells}) > 1]
        label = next((c for c in (*roles.ids, *last) if c not in keys and table.repeats(c)), None)
    columns, steps = _samples(roles)
    found, height = table.numbers(columns), len(table)
    return SeriesSet(
        table.column(keys[0]) if keys else [str(row) for row in range(height)],
        scattered(table, (height, 1), (found.row, 0, steps[found.column]), found.value),
        None if label is None or flags.label_column == NONE else table.classes(label),
        times=[_spread([*map(table.title, columns)], steps)] * height if table.header else None,
        titles=_titles(table, keys, label, []),
    )


def _samples(roles: Roles) -> tuple[list[int], np.ndarray]:
    """Return the columns that hold a row's samples, and the step that each is."""
    table, flags, axis, columns = roles.table, roles.request.flags, roles.axis, roles.values
    if not flags.columns:
        columns = [column for column in columns if not LABEL.fullmatch(table.words[column])]
    if flags.columns or not axis:
        return columns, np.arange(len(columns))
    for column in (column for column in columns if column not in axis):
        span = f"{table.title(min(axis))}..{table.title(max(axis))}"
        remedy = f"give it to --id or --label-column, or list the samples, as in --columns {span}"
        raise table.error(0, column, "cannot tell whether this column is a sample", remedy)
    # The header's times are a clock like any other.
    title = "hour" if roles.stem in ("h", "hr", "hour") else "of the header"
    times, lines = [(time,) for time in axis.values()], [max(table.lines[0] - 1, 1)] * len(axis)
    header = Table(table.path, (title,), [*times], lines, notes=table.notes)
    clocks = [0] if roles.timely and all(axis.values()) and flags.time != NONE else []
    return list(axis), steps_of(header, clocks, np.zeros(len(axis), int))[0]


def _by_step(roles: Roles, form: Form) -> SeriesSet:
    """Read a table with a row for each step, and a column for each channel or each series."""
    table, request, flags, keys = roles.table, roles.request, roles.request.flags, roles.keys()
    long = form == "long" or bool(keys) or len(request.wanted) > 1
    columns = roles.channels() if long else roles.values
    series = numbered(len(table), [table.classes(key) for key in keys])
    found = table.numbers(columns)
    if request.vectors and long:
        _check_gaps(table, max(columns))
    empty = sorted({*range(len(table.header))} - {*pd.unique(table.cells.column), *columns})
    if empty and not flags.columns:
        table.notes.append(f"left out the empty columns {listed([*map(table.title, empty)])}")
    steps, clocks = steps_of(table, roles.clocks, series)
    unasked = len(columns) > 1 and not (roles.clocks or flags.time or flags.columns)
    if unasked and rises_evenly(table.vector(columns[0])[series == 0]):
        name = table.title(columns[0])
        table.notes.append(f"column {name!r} rises evenly; if it is a clock, pass --time {name}")
    members = np.split(np.lexsort((steps, series)), np.bincount(series).cumsum()[:-1])
    stamps = _joined(table, clocks, " ")
    times = [_spread(stamps[rows], steps[rows]) for rows in members] if clocks else None
    headers = tuple(table.header[column] for column in columns) if table.header else ()
    titles = _titles(table, keys, roles.label, clocks)
    if not long:
        data = scattered(table, (len(columns), 1), (found.column, 0, steps[found.row]), found.value)
        names = list(headers) or [str(column) for column in columns]
        return SeriesSet(names, data, None, (), times and times * len(data), "columns", titles)
    places = series[found.row], found.column, steps[found.row]
    data = scattered(table, (len(members), len(columns)), places, found.value)
    firsts = np.array([rows.min() for rows in members])
    names = _joined(table, keys, "-")[firsts].tolist() if keys else [table.path.stem]
    result = SeriesSet(names, data, None, headers, times, "long", titles)
    if request.vectors:
        kept = sorted({*keys, *roles.ids, *roles.clocks})
        return replace(result, beside=lambda i: [_at(table, c, members[i], steps) for c in kept])
    if roles.label is None or flags.label_column == NONE:
        return result
    classes = np.array(table.classes(roles.label), object)
    for row in np.flatnonzero(classes != classes[firsts][series]).tolist():
        start = firsts[series[row]]
        expected = f"expected {classes[start]!r} as on line {table.lines[start]}"
        remedy = f"give each series one class, or pass --label-column {NONE}"
        raise table.error(row, roles.label, expected, remedy)
    return replace(result, classes=classes[firsts].tolist())


def _check_gaps(table: Table, last: int) -> None:
    if not (cells := table.column(last))[-1] and table.open_end:
        remedy = "the file seems to be cut short, so replace it or delete that line"
        raise table.error(-1, last, "expected a value", remedy)
    if table.separator == " " and "" in cells:
        remedy = "spaces cannot show which value is missing, so write NaN for it"
        raise table.error(cells.index(""), last, "expected a value in each column", remedy)


def _at(table: Table, column: int, rows: np.ndarray, steps: np.ndarray) -> list[str]:
    """Return a column's header, and its cell at every step of a series, skipped ones too."""
    both = pd.DataFrame({"text": table.column(column), "number": table.vector(column)})
    own = both.iloc[rows].set_index(steps[rows]).reindex(range(steps[rows].max() + 1))
    between = own.number.interpolate().map("{:.15g}".format, na_action="ignore")
    return [table.title(column), *own.text.astype(object).where(own.text.notna(), between).ffill()]


def _joined(table: Table, columns: Sequence[int], between: str) -> np.ndarray:
    return np.array([*map(between.join, zip(*map(table.column, columns), strict=True))], object)


def _spread(cells: Sequence[str] | np.ndarray, steps: np.ndarray) -> list[str]:
    spread = np.full(steps.max() + 1, "", object)
    spread[steps] = cells
    return spread.tolist()


def _titles(
    table: Table, keys: list[int], label: int | None, clocks: Sequence[int]
) -> tuple[str, ...]:
    groups = keys, [] if label is None else [label], list(clocks)
    titles = [" ".join(table.header[c] for c in columns if table.header) for columns in groups]
    return tuple(title or usual for title, usual in zip(titles, SeriesSet.titles, strict=True))


def _distinct(names: list[str]) -> list[str]:
    """Number the names that recur: a, a[1], a[2]."""
    earlier = pd.Series(names).groupby(np.array(names, object)).cumcount()
    return [f"{name}[{n}]" if n else name for name, n in zip(names, earlier, strict=True)]
