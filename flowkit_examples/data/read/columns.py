"""What each column of a table is for, and whether its rows are series or steps."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from flowkit_examples.data.flags import NO_FLAGS, NONE, TableFlags
from flowkit_examples.data.read.clocks import is_calendar, is_clock, is_instant
from flowkit_examples.data.read.table_files import unpacked
from flowkit_examples.data.read.tables import (
    LABEL,
    NAME,
    OWNER,
    Table,
    folded,
    has_fractions,
    listed,
    rises_evenly,
)
from flowkit_examples.errors import InputError

Form = Literal["rows", "columns", "long"]
"""A series in each row, a series in each column, or a channel in each column."""

ARCHIVE_NAME = re.compile(r"(.*)_(TRAIN|TEST)", re.IGNORECASE)

_COUNTER = re.compile(r"index|idx|sample|row|n|no|#|")
_NUMBERED = re.compile(r"(\D*?)((?:(?<![^(\[])-)?\d+(?:[.,]\d+)?)(\D*)")
_TIMELY = re.compile(r"|[thdwmq]|hr|(time|step|hour|day|week|month|year|min|sec|frame)[a-z]*|m?s")
_CALENDAR = re.compile(
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(\w*(ry|er)|ch|il|e|y|ust)?"
    r"|(mon|tue|wed|thu|fri|sat|sun)(\w*day)?"
)


@dataclass(frozen=True)
class Request:
    """What the user and the run say of a table."""

    flags: TableFlags = NO_FLAGS
    form: Form | None = None
    vectors: bool = False
    """Take columns for channels unless something shows otherwise."""
    length: int | None = None
    """The length of a run's series, which settles what is ambiguous."""
    wanted: Sequence[str] = ()
    """The names of a run's channels."""


class Roles:
    """Takes the flags' word, and goes by names and contents for the rest.

    Attributes:
        values: The columns of numbers to read.
        ids, clocks, label: The columns that name series, tell the time and give the class.
        words: The other columns of text.
        axis: The columns whose names count on, as t0, t1, t2 or the years do, with their times.
        timely: Whether those names suggest times, as x1, x2, x3 do not.
    """

    def __init__(self, table: Table, request: Request) -> None:
        self.table, self.request, flags = table, request, request.flags
        archived = not table.header and ARCHIVE_NAME.fullmatch(unpacked(table.path).stem)
        self.archived = bool(archived) and self._is_whole(0)
        ids, clocks = table.find(flags.id, "--id"), table.find(flags.time, "--time")
        labels = table.find(flags.label_column, "--label-column")
        chosen = [column for name in flags.columns for column in table.find(name, "--columns")]
        wanted = [column for name in request.wanted for column in table.named(name)]
        filled = set(np.unique(table.cells.column).tolist())
        free = sorted(filled - {*ids, *clocks, *labels, *chosen, *wanted})
        numeric = set(np.unique(table.cells.column[~np.isnan(table.cells.value)]).tolist())

        def headed(pattern: re.Pattern[str]) -> list[int]:
            return [column for column in free if pattern.fullmatch(table.words[column])]

        # What looks like a class, a name or a time is no value, whatever the flags choose.
        classes = [c for c in headed(LABEL) if self._is_whole(c)]
        names = headed(NAME) + [c for c in headed(OWNER) if self._is_whole(c) and c not in classes]
        words = [c for c in free if c not in numeric and c not in classes]
        owners = [c for c in (*names, *words[:1]) if not is_instant(table.first[c])]
        series = self._groups(ids or [c for c in owners if table.repeats(c)])
        times = [c for c in free if is_clock(table, c, series)]
        names = [c for c in dict.fromkeys(names) if c not in times]
        others = {*classes, *names, *times}
        if 0 in headed(_COUNTER) and self._numbers_rows():
            others.add(0)
        self.values = chosen or sorted({*wanted, *(c for c in free if c in numeric)} - others)
        if not self.values:
            remedy = "add them, or name their columns with --columns"
            raise table.error(-1, table.width - 1, "expected numbers", remedy)

        self.ids = ids if flags.id else names
        self.clocks = clocks if flags.time else times
        self.label = next(iter(labels or classes), None)
        self.words = [c for c in words if c not in others and flags.id != NONE]
        self.stem, self.axis = _axis(table, self.values, filled)
        self.timely = bool(self.axis and _TIMELY.fullmatch(self.stem))

    def form(self) -> Form:
        """Settle which way the table runs, and with that the names and classes of its series."""
        request, form = self.request, self.request.form
        if request.vectors:
            form = form or self._form_of_vectors()
        if form != "long":
            self._take_leading_words()
        if len(request.wanted) > 1 or any(map(self.table.named, request.wanted)):
            form = form or "long"
        said = self.table.header or self.clocks or request.flags.columns or self.label is not None
        if form in (None, "rows") and not said and len(self.values) > 1:
            self._settle_first_column()
            if self.label is None:
                self._settle_last_column()
        return form or self._form_of_series()

    def keys(self) -> list[int]:
        """Return the columns that tell series apart, where each row is a step."""
        table, height = self.table, len(self.table)
        if self.request.flags.id:
            return self.ids
        ids = [column for column in self.ids if table.repeats(column)]
        if not self.clocks:
            return ids

        def suffice(keys: list[int]) -> bool:
            return bool(self._groups(self.clocks + keys).max() + 1 == height)

        # One name will do, unless times recur under it, as for a subject's several trials.
        others = [*ids[1:], *self.words[:8], *([] if self.label is None else [self.label])]
        others = [column for column in others if table.repeats(column)]
        for more in ([], *([other] for other in others), others[:2], others[:3]):
            if suffice(ids[:1] + more):
                return ids[:1] + more
        most = 2 * np.bincount(self._groups(self.clocks)).max()
        for column in self.values[:8] if len(self.values) > 1 else ():
            few = len(set(table.column(column))) <= most and self._is_whole(column)
            if few and suffice(keys := [*ids[:1], column]):
                names = ",".join(map(table.title, keys))
                remedy = f"pass --id {names} if it tells series apart, or else --id {NONE}"
                raise table.error(0, column, "times recur, and this may be a name", remedy)
        return ids[:1]

    def channels(self) -> list[int]:
        """Take a run's channels by name, unless --columns gives others in their place."""
        table, wanted = self.table, self.request.wanted
        own = [table.title(column) for column in self.values]
        replaced = sorted(map(folded, own)) != sorted(map(folded, wanted))
        if not (wanted and table.header) or (self.request.flags.columns and replaced):
            return self.values
        places = {folded(name): iter(table.named(name)) for name in wanted}
        found = [next(places[folded(name)], -1) for name in wanted]
        if -1 in found:
            raise InputError(
                f"{table.path}: expected a column {wanted[found.index(-1)]!r}, got only "
                f"{listed(table.header)}; rename one, or give those for {listed(wanted)} in "
                "--columns"
            )
        if others := [table.title(column) for column in sorted(set(self.values) - set(found))]:
            table.notes.append(f"only {listed(wanted)} are read, and not {listed(others)}")
        return found

    def _form_of_vectors(self) -> Form:
        table, flags = self.table, self.request.flags
        if self.archived and unpacked(table.path).suffix == ".tsv":
            return "rows"
        if self.request.wanted or flags.time:
            return "long"
        names = [] if self.clocks else self.ids or self.words
        unique = bool(names) and not table.repeats(names[0])
        if unique and (self.timely or flags.id):
            return "rows"
        described = names or (self.label is not None and not self.clocks)
        owned = unique and self.ids and table.words[names[0]] != "id"  # An id may count steps.
        ended = 2 * sum(len(row) == table.width for row in table.rows) <= len(table)
        ragged = ended and not (table.header or self.clocks) and table.width - 1 in self.values
        if self._two_clocks() or (self.timely and described) or (self.axis and owned) or ragged:
            raise InputError(
                f"{table.path}: each row may be a sequence or one step; pass --layout NT if it is "
                "a sequence, or --layout TD if it is a step"
            )
        return "long"

    def _form_of_series(self) -> Form:
        table, flags, length = self.table, self.request.flags, self.request.length
        height, width = len(table), len(self.values)
        recurs = bool(self.ids) and table.repeats(self.ids[0])
        described = bool(self.ids) or self.label is not None
        wide = width >= height and length != height
        if self._two_clocks():
            steps, series = bool(flags.time), described and not recurs
        elif self.clocks:
            named = bool(self.ids and self.axis) and np.isnan(table.vector(self.ids[0])).all()
            steps, series = bool(flags.time) or recurs or not described, wide or bool(named)
        elif recurs and height > width and not self.timely:
            steps, series = bool(flags.id) and length != width, False
        else:
            bare = (self.timely or not table.header) and length != height
            steps, series = False, described or wide or (bare and not self._runs_down())
        if not steps and (series or length == width):
            return "rows"
        if steps or length == height:
            return "columns"
        raise InputError(
            f"{table.path}: {height} rows of {width} numbers may be {height} series or {width}; "
            "pass --layout rows if each row is a series, or --layout columns if each row is a step"
        )

    def _runs_down(self) -> bool:
        """Tell whether a narrow table looks like a few sensors, or like a clock and its values."""
        if not 4 <= len(self.values) < 32:
            return len(self.values) < 4
        block = pd.DataFrame({column: self.table.vector(column) for column in self.values})
        smooth = (block.diff().std() < block.std()).mean() > 0.5  # Noise gives √2 times as much.
        return bool(smooth) or rises_evenly(self.table.vector(0)[:4])

    def _two_clocks(self) -> bool:
        """Tell whether time may run both ways, as in date,h0,h1. In time,T1,T2 it does not."""
        dated = any(is_calendar(self.table, column) for column in self.clocks)
        return bool(self.clocks) and self.timely and (dated or len(self.stem) > 1)

    def _take_leading_words(self) -> None:
        """Words before the values are names. If they recur and there is no clock, classes."""
        for column in [column for column in self.words[:8] if column < min(self.values)]:
            if self.clocks or not self.table.repeats(column):
                self.ids = self.ids or [column]
            elif self.label is None:
                self.label = column

    def _settle_first_column(self) -> None:
        """Tell classes or names from values, in a table without a header."""
        length, width = self.request.length, len(self.values)
        if self.values[0] != 0:
            return
        if self.archived:
            self.label = self.values.pop(0)
            return
        first, *others = map(self.table.vector, self.values[:10])
        if (first % 1 != 0).any() or length == width:
            return
        distinct, fractions = len(set(first)), any(map(has_fractions, others))
        if length != width - 1 and not (fractions and distinct > 1):
            few = 2 * distinct <= min(len(first), len(set(others[0])))
            if first.any() and (fractions or few):
                self._ask_class_or_value(0, "first")
        elif distinct == len(first) > 3:
            self.ids = [self.values.pop(0)]
        else:
            self.label = self.values.pop(0)

    def _settle_last_column(self) -> None:
        """Whole numbers that recur after many fractions may be classes too."""
        length, width = self.request.length, len(self.values)
        last, values = self.table.vector(self.values[-1]), self.table.cells.value
        values = values[np.isfinite(values) & (values != 0)]
        fractions = np.count_nonzero(values % 1) > 0.8 * (len(values) - len(last))
        if fractions and (last % 1 == 0).all() and 1 < len(set(last)) < len(last):
            if length == width - 1:
                self.label = self.values.pop()
            elif length != width:
                self._ask_class_or_value(self.values[-1], "last")

    def _ask_class_or_value(self, column: int, end: str) -> None:
        if self.request.flags.label_column != NONE:
            remedy = f"pass --label-column {column + 1} if it is a class, or --label-column {NONE}"
            raise self.table.error(0, column, f"cannot tell a class from a {end} value", remedy)

    def _numbers_rows(self) -> bool:
        """Tell whether the first column counts. Without a header, it may be values or classes."""
        table = self.table
        doubtful = self.request.vectors or self.archived or table.width == 1 or table.repeats(0)
        return rises_evenly(table.vector(0)[:4]) and (bool(table.header) or not doubtful)

    def _is_whole(self, column: int) -> bool:
        return not has_fractions(self.table.vector(column))

    def _groups(self, columns: Sequence[int]) -> np.ndarray:
        return numbered(len(self.table), [self.table.column(column) for column in columns])


def numbered(height: int, columns: Sequence[Sequence[str]]) -> np.ndarray:
    """Number the distinct rows of some columns from 0, in order of appearance."""
    codes = np.zeros(height, np.int64)
    for cells in columns:
        codes = pd.factorize(codes * height + pd.factorize(np.array(cells, object))[0])[0]
    return codes


def _axis(table: Table, values: list[int], filled: set[int]) -> tuple[str, dict[int, str]]:
    """Find the stem of most of the values' names, and their times, which may be empty."""
    runs: dict[str, dict[int, str]] = defaultdict(dict)
    for column in sorted({*values, *(set(range(table.width)) - filled)}) if table.header else ():
        if is_instant(name := table.header[column]):
            runs["time"][column] = name
        elif _CALENDAR.fullmatch(name.lower()):
            runs["month"][column] = ""
        elif match := _NUMBERED.fullmatch(name.lower()):
            stem = re.sub(r"[\W_]", "", match[1] + match[3])
            # In t-1 the hyphen may be a sign or not. While 1s is a time, s1 is a sensor.
            time = "" if match[1].endswith("-") else match[2]
            runs["sensor" if match[1] == stem == "s" else stem][column] = time
    stem = max(runs, key=lambda stem: len(runs[stem]), default="")
    times = [time for time in runs[stem].values() if time]
    most = 2 * len(runs[stem].keys() & values) > max(len(values), 4)
    return stem, runs[stem] if most and len(set(times)) == len(times) else {}
