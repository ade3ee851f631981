"""Which columns tell the time, and which step of its series each row is."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from flowkit_examples.data.read.tables import Table, rises_evenly

# These two match a header as `words_of` spells it. The second also fits measurements, such as a
# temperature t or a reaction time, so its column must behave like a clock.
_UNIT = r"( (in )?([mnuµ]?s|m?sec(ond)?s?|min(ute)?s?|h|hours?|days?|utc|local|stamp))?"
_CLOCK = re.compile(rf"(date|time|date ?time|timestamp|(time )?elapsed( time)?){_UNIT}")
_PERHAPS = re.compile(
    rf"(t|ts|ms|millis|secs?|seconds|minutes|hours|days|week|quarter|epoch|tick|clock){_UNIT}"
    r"|(time ?)?(step|frame|point)( ?(id|idx|index|no|nr|num|number))?"
    r"|(\D* )?(time|timestamp|date)( \D*)?"
)
_SECONDS = {"year": 31_557_600, "month": 2_629_800, "day": 86_400, "hour": 3600, "minute": 60}
_SECONDS |= {"second": 1, "time of day": 1}
_PERIODS = {"month": 12, "day": 31, "hour": 24, "minute": 60, "second": 60, "time of day": 86_400}

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-./])\d\d?\2\d{{1,4}}|(\w+, )?(\d\d?[- ])?{_MONTH}[- ](\d\d?,? )?\d{{4}}"
    rf"|\d\d?-{_MONTH}-\d\d)([ T:.,].*)?|\d{{4}}([-/]\d\d|-?Q[1-4])",
    re.IGNORECASE,
)
_YEAR_LAST = re.compile(r"(\d\d?)([-./])(\d\d?)\2(\d{4}|\d\d)\b(.*)")
_TIME = re.compile(
    r"(?i)^(?:(\d+) days?,? )?(\d+):(\d\d(?:\.\d+)?)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)?$"
)
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}

_EVEN, _GAPS, _UNEVEN, _REPEATS, _RESTARTS = range(5)
_Ways = dict[tuple[int, ...], list[np.ndarray]]
_AS_THEY_STAND = "pass --time none to take the rows as they stand"


class Steps(NamedTuple):
    flaw: int
    of_row: np.ndarray
    """Each row's step in its series, from 0. A step that the table skips has no row."""
    row: int = 0
    """Where the flaw shows."""
    columns: Sequence[int] = ()


def is_instant(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell) or _TIME.match(cell))


def is_calendar(table: Table, column: int) -> bool:
    return _unit(table, column) in ("date", "year", "month", "day") or "date" in table.words[column]


def is_clock(table: Table, column: int, series: np.ndarray) -> bool:
    """Tell whether a column holds dates, times or the steps' numbers, given each row's series."""
    name = table.words[column]
    if _CLOCK.fullmatch(name) or _unit(table, column) in ("date", "time of day"):
        return True
    if not (name in _SECONDS or _PERHAPS.fullmatch(name)):
        return False
    times = table.vector(column)
    if name in _SECONDS:
        return not (times % 1 > 0).any() or rises_evenly(times[:4])
    steps = _moves(times, series).dropna()
    ordered = len(steps) > 1 and (steps.min() >= 0 or steps.max() < 0) and steps.median() != 0
    shuffled = len(steps) > 2 and not np.isnan(times).any() and _steps(times, series).flaw == _EVEN
    return bool(ordered or shuffled or (len(times) > 3 and rises_evenly(times[:4])))


def steps_of(table: Table, clocks: Sequence[int], series: np.ndarray, gaps: bool) -> Steps:
    """Order each series by the steadiest clock. Without ``gaps``, a skipped step is an error."""
    ways = {column: _instants(table, column) for column in clocks}
    whole: _Ways = {
        (c,): full for c in clocks if (full := [t for t in ways[c] if not np.isnan(t).any()])
    }
    if not whole:
        for column in clocks:
            unread = min(map(np.isnan, ways[column]), key=np.sum)
            if not unread.all():
                remedy = f"write it like the others, or {_AS_THEY_STAND}"
                raise table.error(int(unread.argmax()), column, "expected a time", remedy)
            table.notes.append(f"column {table.title(column)!r} is no known time, and is not used")
        return Steps(_EVEN, _count(series))
    choices = [_best(table, c, times, series) for c, times in _combined(table, whole).items()]
    flaw, steps, row, columns = best = min(choices, key=lambda choice: choice.flaw)
    if flaw == _RESTARTS:
        remedy = f"name the column that tells series apart with --id, or {_AS_THEY_STAND}"
        raise table.error(row, columns[-1], "expected each time once in a series", remedy)
    # Filling in is bounded, so that memory stays in proportion to the file.
    filled = pd.Series(steps).groupby(series).max().sum() if flaw == _GAPS else 0
    if filled > (10 * len(steps) if gaps else 0):
        remedy = f"add the missing rows, or {_AS_THEY_STAND}"
        raise table.error(row, columns[-1], "expected no gap in time before this", remedy)
    if flaw > _GAPS:
        how = "steps unevenly" if flaw == _UNEVEN else "repeats a time"
        table.notes.append(
            f"column {table.title(columns[-1])!r} {how} on line {table.lines[row]}, and the rows "
            "are taken as even steps"
        )
    return best


def _unit(table: Table, column: int) -> str:
    cell = "".join(table.rows[0][column : column + 1])
    if _TIME.match(cell):
        return "time of day"
    return "date" if _DATE.fullmatch(cell) else table.words[column]


def _instants(table: Table, column: int) -> list[np.ndarray]:
    """Return each way to read a column as times, with NaN for the cells that do not fit it."""
    codes, cells = pd.factorize(np.array(table.column(column), object))
    if _TIME.match(cells[0]):
        parts = pd.Series(cells).str.replace(r"(?<=\d),(?=\d)", ".", regex=True).str.extract(_TIME)
        days, hours, minutes, seconds = (parts[i].astype(float) for i in range(4))
        hours = hours.where(parts[4].isna(), hours % 12 + 12 * (parts[4].str.lower() == "pm"))
        total = 86_400 * days.fillna(0) + 3600 * hours + 60 * minutes + seconds.fillna(0)
        return [total.to_numpy()[codes]]
    if not any(map(_DATE.fullmatch, cells[:2])):
        if re.fullmatch(r"(19|20)\d+", cells[0]) and len(cells[0]) in _COMPACT:
            dates = _seconds(cells, _COMPACT[len(cells[0])])
            if not np.isnan(dates).any() and len(set(map(len, cells))) == 1:
                return [dates[codes]]
        return [np.where(abs(times := table.vector(column)) < 1e30, times, np.nan)]
    orders = ["ymd"]
    if first := _YEAR_LAST.match(cells[0]):
        orders = ["dmy"] if first[2] == "." else ["dmy", "mdy", *["ymd"] * (len(first[4]) == 2)]
    return [_seconds([_iso(cell, order) for cell in cells], "mixed")[codes] for order in orders]


def _iso(cell: str, order: str) -> str:
    """Put the year first, since pandas would swap day and month in just the cells that need it."""
    if not (match := _YEAR_LAST.match(cell)):
        return cell if _DATE.fullmatch(cell) else ""
    year, month, day = (int(match[(1, 3, 4)[order.index(part)]]) for part in "ymd")
    year += 0 if year > 99 else 1900 if year > 68 else 2000
    return f"{year}-{month:02}-{day:02}{match[5]}" if month <= 12 else ""


def _seconds(dates: Sequence[str] | np.ndarray, spelling: str) -> np.ndarray:
    stamps = pd.to_datetime(list(dates), format=spelling, utc=True, errors="coerce")
    return (stamps - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy()


def _combined(table: Table, ways: _Ways) -> _Ways:
    """Add up the columns that each hold a part of the time, such as a date and an hour."""
    units = {_unit(table, key[0]): key for key in reversed(ways)}
    parts = {unit: units[unit] for unit in ("date", *_SECONDS) if unit in units}
    values = {unit: ways[key][0] for unit, key in parts.items()}
    starts = ways[parts["date"]] if "date" in parts else [np.zeros(1)]
    if len(parts) < 2 or (starts[0] % 86_400).any():
        return ways
    calendar = ["year", "month", "day"]
    if "date" not in parts and set(calendar) <= set(parts):
        days = zip(*(values[unit] for unit in calendar), strict=True)
        starts = [_seconds(["{:.0f}-{:.0f}-{:.0f}".format(*day) for day in days], "%Y-%m-%d")]
    done = ["date", *calendar] if starts[0].size > 1 or "date" in parts else []
    done += ["hour", "minute", "second"] * ("time of day" in parts)
    rest = sum(_SECONDS[unit] * values[unit] for unit in parts if unit not in done)
    others = {key: times for key, times in ways.items() if key not in parts.values()}
    return {tuple(key[0] for key in parts.values()): [start + rest for start in starts], **others}


def _best(
    table: Table, columns: Sequence[int], ways: list[np.ndarray], series: np.ndarray
) -> Steps:
    best, *rivals = sorted((_steps(times, series) for times in ways), key=lambda way: way.flaw)
    for rival in rivals:
        if (best.flaw or not rival.flaw) and (differ := best.of_row != rival.of_row).any():
            remedy = f"write dates as 2024-01-31, or {_AS_THEY_STAND}"
            raise table.error(
                int(differ.argmax()), columns[0], "cannot tell day from month", remedy
            )
    if len(columns) == 1 and (period := _PERIODS.get(_unit(table, columns[0]))):
        back = (moves := _moves(ways[0], series)) < 0
        around = _steps(ways[0] + period * back.groupby(series).cumsum().to_numpy(), series)
        # Midnight or a new year has passed, if the clock is steadier so or only jumps right round.
        jumps = moves[back] < -0.75 * period
        if back.any() and 2 * back.sum() < len(back) and (around.flaw == _EVEN or jumps.all()):
            best = around if around.flaw <= best.flaw else best
    return best._replace(columns=columns)


def _moves(times: np.ndarray, series: np.ndarray) -> pd.Series:
    """Return the time since the row before in the same series."""
    return pd.Series(times).groupby(series).diff()


def _count(series: np.ndarray) -> np.ndarray:
    sizes, order = np.bincount(series), series.argsort(kind="stable")
    return (np.arange(len(series)) - np.repeat(sizes.cumsum() - sizes, sizes))[order.argsort()]


def _steps(times: np.ndarray, series: np.ndarray) -> Steps:
    # This runs for each file of a folder, and pandas' groupby would take most of the time.
    order, sizes = np.lexsort((times, series)), np.bincount(series)
    groups, starts = series[order], sizes.cumsum() - sizes
    steps = np.diff(times[order], prepend=np.nan)
    steps[starts] = np.nan
    if (steps == 0).any():
        row, moves = int(order[(steps == 0).argmax()]), _moves(times, series)
        counts = _count(series) if moves.min() >= 0 else _count(series[::-1])[::-1]
        return Steps(_RESTARTS if moves.min() < 0 < moves.max() else _REPEATS, counts, row)
    median = steps[np.lexsort((steps, groups))][starts + np.maximum(sizes - 2, 0) // 2]
    # Months differ in length by a tenth, and clocks jitter.
    near = abs(steps / median[groups] - 1) < 0.12
    total, count = (np.bincount(groups, part) for part in (np.where(near, steps, 0), near))
    ratios = np.nan_to_num(steps * count[groups] / total[groups], nan=1).clip(max=2**31)
    odd, jumps = abs(ratios - 1) >= 0.5, np.rint(ratios)
    on_grid = odd.any() and (abs(ratios - jumps) < 0.12 * jumps).all()
    taken = np.cumsum(jumps if on_grid else np.ones(len(jumps)), dtype=np.int64)
    flaw = _GAPS if on_grid else _UNEVEN if odd.any() else _EVEN
    return Steps(flaw, (taken - taken[starts][groups])[order.argsort()], int(order[odd.argmax()]))
