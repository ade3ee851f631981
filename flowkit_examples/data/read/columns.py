"""What each column of a table is for: values, names, times or classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.clocks import is_clock, is_instant
from flowkit_examples.data.read.labels import classes_of
from flowkit_examples.data.read.tables import LABEL, NAME, NONE, OWNER, Table, rises_evenly
from flowkit_examples.errors import InputError

_COUNTER = re.compile(r"index|idx|sample|row|n|no|#|")
_NUMBERED = re.compile(r"(\D*?)((?<![^(\[])-)?(\d+(?:[.,]\d+)?)(\D*)")
_TIMELY = re.compile(r"|[thdwmq]|hr|(time|step|hour|day|week|month|year|min|sec|frame)[a-z]*|m?s")
_CALENDAR = re.compile(
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(\w*(ry|er)|ch|il|e|y|ust)?"
    r"|(mon|tue|wed|thu|fri|sat|sun)(\w*day)?"
)


class Axis(NamedTuple):
    """Columns whose names count on, as t0, t1, t2 or the years do."""

    stem: str
    times: dict[int, str]
    """Each column's time. It is empty where the name shows no order."""

    @property
    def timely(self) -> bool:
        return bool(self.times and _TIMELY.fullmatch(self.stem))


@dataclass
class Roles:
    table: Table
    values: list[int]
    ids: list[int]
    clocks: list[int]
    label: int | None
    words: list[int]
    """The other columns of text."""

    @cached_property
    def axis(self) -> Axis:
        """The run of names that most of the values have, if there is one."""
        runs: dict[str, dict[int, str]] = defaultdict(dict)
        others = set(np.unique(self.table.cells.column).tolist()) - set(self.values)
        for column, name in enumerate(self.table.header):
            if column in others:
                continue
            if is_instant(name):
                runs["time"][column] = name
            elif _CALENDAR.fullmatch(name.lower()):
                runs["month"][column] = ""
            elif match := _NUMBERED.fullmatch(name.lower()):
                # In t-1 and day-1 the hyphen may be a sign or not.
                time = "" if match[1].endswith("-") else (match[2] or "") + match[3]
                stem = re.sub(r"[\W_]", "", match[1] + match[4])
                runs["sensor" if stem == "s" and match[1] else stem][column] = time
        stem = max(runs, key=lambda stem: len(runs[stem]), default="")
        times = [time for time in runs[stem].values() if time]
        most = 2 * len(runs[stem].keys() & self.values) > max(len(self.values), 4)
        return Axis(stem, runs[stem] if most and len(set(times)) == len(times) else {})

    def series(self, keys: Sequence[int]) -> np.ndarray:
        """Number each row's series from 0, in order of appearance."""
        return _numbered(self.table, [classes_of(self.table, key) for key in keys])

    def keys(self, guess: bool) -> list[int]:
        """Return the columns that tell series apart, where each row is a step."""
        table = self.table
        keys = [column for column in self.ids if not guess or repeats(table, column)]
        if not guess or not self.clocks:
            return keys
        # One name will do, unless times recur under it, as for a subject's several trials.
        others = [*keys[1:], *self.words[:8], *([] if self.label is None else [self.label])]
        times, keys = _numbered(table, [table.column(c) for c in self.clocks]), keys[:1]

        last = len(times) - 1

        def suffice(columns: list[int]) -> bool:
            return bool(_numbered(table, [times, *map(table.column, columns)]).max() == last)

        for more in ([], *([other] for other in others), others[:2], others[:3]):
            if suffice(keys + more) and all(repeats(table, column) for column in more):
                return keys + more
        for column in self.values[:8] if len(self.values) > 1 else ():
            few = len(set(table.column(column))) <= 2 * np.bincount(times).max()
            if few and is_whole(table, column) and suffice([*keys, column]):
                name = table.title(column)
                remedy = f"pass --id {name} if it names the series, or else --id {NONE}"
                raise table.error(0, column, "times recur, and this may tell series apart", remedy)
        return keys


def roles_of(table: Table, flags: TableFlags, wanted: Sequence[str]) -> Roles:
    """Take the flags' word, and go by names and contents for the rest. ``wanted`` are values."""
    asked = {"--id": flags.id, "--time": flags.time, "--label-column": flags.label_column}
    given = {
        flag: [table.find(part, flag) for part in _parts(table, name)]
        for flag, name in asked.items()
        if name not in (None, NONE)
    }
    chosen = [column for name in flags.columns for column in _span(table, name)]
    taken = {*chosen, *(table.find(name, "") for name in wanted if table.has(name))}
    taken.update(*given.values())
    free = [column for column in range(table.width) if column not in taken]

    def named(pattern: re.Pattern[str]) -> list[int]:
        return [column for column in free if pattern.fullmatch(table.words[column])]

    labels = [column for column in named(LABEL) if is_whole(table, column)]
    ids = named(NAME) + [c for c in named(OWNER) if is_whole(table, c) and c not in labels]
    numeric, filled = set(table.numeric), set(np.unique(table.cells.column).tolist())
    words = [c for c in free if c in filled and c not in numeric and c not in labels]
    rough = given.get("--id") or [c for c in (*ids, *words[:1]) if _groups_rows(table, c)]
    series = _numbered(table, [table.column(column) for column in rough])
    clocks = [column for column in free if column in filled and is_clock(table, column, series)]
    ids = [column for column in dict.fromkeys(ids) if column not in clocks and column in filled]
    counters = [c for c in named(_COUNTER)[:1] if table.header and c == 0 and counts(table, c)]
    others = {*taken, *labels, *ids, *clocks, *counters}
    values = chosen or [column for column in table.numeric if column not in others]
    if not values and not any(map(table.has, wanted)):
        remedy = "add them, or name their columns with --columns"
        raise table.error(-1, table.width - 1, "expected numbers", remedy)
    return Roles(
        table,
        values,
        given.get("--id", [] if flags.id == NONE else ids),
        given.get("--time", [] if flags.time == NONE else clocks),
        next(iter(given.get("--label-column", [c for c in labels if c in filled])), None),
        [column for column in words if column not in others and flags.id != NONE],
    )


def repeats(table: Table, column: int) -> bool:
    return len(set(table.column(column))) < len(table.rows)


def is_whole(table: Table, column: int) -> bool:
    """Tell whether a column is free of fractions, as names and classes are."""
    return not (table.vector(column) % 1 > 0).any()


def _groups_rows(table: Table, column: int) -> bool:
    return repeats(table, column) and not is_instant(table.column(column)[0])


def counts(table: Table, column: int) -> bool:
    """Tell whether a column starts with numbers that rise in even steps."""
    return len(table.rows) > 3 and rises_evenly(table.vector(column)[:4])


def _numbered(table: Table, columns: Sequence[Sequence[str] | np.ndarray]) -> np.ndarray:
    codes = np.zeros(len(table.rows), np.int64)
    for cells in columns:
        codes = pd.factorize(codes * len(codes) + pd.factorize(np.array(cells, object))[0])[0]
    return codes


def _parts(table: Table, name: str) -> list[str]:
    return [name] if table.has(name) else [part.strip() for part in name.split(",")]


def _span(table: Table, name: str) -> list[int]:
    """Return the columns of one word of --columns, such as x or x,y or t0..t99."""
    columns: list[int] = []
    for part in _parts(table, name):
        ends = [
            table.find(end, "--columns")
            for end in ([part] if table.has(part) else part.split(".."))
        ]
        if ends[0] > ends[-1]:
            raise InputError(f"{table.path}: expected --columns {part} to run from left to right")
        columns += range(ends[0], ends[-1] + 1)
    return columns
