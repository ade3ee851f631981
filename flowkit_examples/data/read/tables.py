"""A table of text, and its cells as numbers or classes."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from flowkit_examples.data.flags import NONE
from flowkit_examples.errors import InputError

Row = tuple[str, ...]

# These match a header as `words_of` spells it.
NAME = re.compile(r"name|id|file|(series|trial|case) ?id")
OWNER = re.compile(
    r"(subj(ect)?|patient|participant|person|user|animal|trial|series|sequence|case|file|recording"
    r"|session|episode|clip|station|country|city)( ?(id|name|no|nr|num|number|code))?|.+ id|[psu]id"
)
LABEL = re.compile(r"(labels?|class|target|category|group)( (id|name|label|val))?")
# A number with a unit, a currency or brackets, or an infinity: not a word, and not usable either.
QUANTITY = re.compile(r"[-+−($€£¥ ]*(\d[\d.,' ]*[^\d]{0,6}|inf|infinity)", re.IGNORECASE)

_CELL = np.dtype([("row", np.int32), ("column", np.int32), ("value", float)])
_FAULT = re.compile(r"#[A-Z/0]+[!?]")  # What a spreadsheet shows for a failed formula.
_MISSING = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "<na>"})
_SIGNS = str.maketrans("−–’\u2009\u202f\xa0－＋．", "--'   -+.")
_NUMBER = r"[+-]?((\d+|[1-9]\d?\d?([{1} ']\d\d\d)+)([{0}]\d+|\.)?|[{0}]\d+)([eE][+-]?\d+)?"
_GRAMMARS = {marks[0]: re.compile(_NUMBER.format(*marks)) for marks in (".,", ",.")}


@dataclass(frozen=True)
class Table:
    """Rows of text. Short ones are not padded, so a ragged table costs what it holds."""

    path: Path
    header: Row
    """Empty if there is none. A table without numbers shows none, and keeps its first row."""
    rows: list[Row]
    lines: list[int]
    separator: str = ","
    notes: list[str] = field(default_factory=list)
    """What was settled without proof, to be told to the user."""
    levels: Sequence[Row] = ()
    """The rows from which the header was joined, whose cells also name the columns."""
    open_end: bool = False
    """Whether the file stops within a cell, as one that was cut short does."""

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def width(self) -> int:
        return len(self.header) or max(map(len, self.rows))

    @cached_property
    def first(self) -> Row:
        return self.rows[0] + ("",) * (self.width - len(self.rows[0]))

    @cached_property
    def words(self) -> list[str]:
        return [words_of(name) for name in self.header] or [""] * self.width

    @cached_property
    def cells(self) -> np.recarray:
        """The row, column and value of all but missing cells: NaN for words, inf for a quantity."""
        texts = np.fromiter(chain.from_iterable(self.rows), object)
        rows = np.repeat(np.arange(len(self), dtype=np.int32), [*map(len, self.rows)])
        columns = np.fromiter(chain.from_iterable(map(range, map(len, self.rows))), np.int32)
        filled = np.isfinite(values := _parse(texts, columns, self.separator))
        codes, others = pd.factorize(texts[unread := ~filled])
        quantities = np.array([is_number(c) or bool(QUANTITY.fullmatch(c)) for c in others], bool)
        values[unread] = np.where(quantities, np.inf, np.nan)[codes]
        filled[unread] = np.array([not is_missing(cell) for cell in others], bool)[codes]
        return np.rec.fromarrays([rows, columns, values], _CELL)[filled]

    def column(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self.rows]

    def repeats(self, index: int) -> bool:
        return len(set(self.column(index))) < len(self)

    def vector(self, index: int) -> np.ndarray:
        """Return a column's numbers, with NaN for anything else."""
        cells, values = self.cells[self.cells.column == index], np.full(len(self), np.nan)
        values[cells.row] = cells.value
        return np.where(np.isfinite(values), values, np.nan)

    def numbers(self, columns: Sequence[int]) -> np.recarray:
        """Return the `cells` of some columns, which are then counted by their place among these."""
        places = np.full(self.width, -1)
        places[list(columns)] = range(len(columns))
        cells = self.cells[places[self.cells.column] >= 0]
        for row, column, _ in cells[~np.isfinite(cells.value)]:
            raise self.not_a_number(row, column)
        cells["column"] = places[cells.column]
        return cells

    def floats(self, column: int, rows: list[int]) -> np.ndarray:
        values = self.vector(column)[rows]
        for index in np.flatnonzero(np.isnan(values)):
            raise self.not_a_number(rows[index], column)
        return values

    def classes(self, column: int, rows: Sequence[int] = ()) -> list[str]:
        """Return the classes of some rows or all. Numbers are spelled alike: 01 and 1.0 are 1."""
        cells, rows = self.column(column), rows or range(len(self))
        firsts = sorted({cells[row]: row for row in reversed(rows)}.values())
        names = [" ".join(cells[row].split()) for row in firsts]
        numeric = not any(map(is_text, names))
        spellings: dict[str, tuple[int, str]] = {}
        for row, name in zip(firsts, names, strict=True):
            # Among words, NA may be a class of its own.
            absent = is_missing(name) and (numeric or not name or "/" in name)
            if absent or _FAULT.fullmatch(name):
                raise self.error(row, column, "expected a label", "fill it in or delete the column")
            # Red, red and red. are likelier slips than classes, but A and a are not.
            loose = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
            key = name if numeric or len(name) == 1 else loose
            first, spelling = spellings.setdefault(key, (row, name))
            if spelling != name:
                expected = f"expected {spelling!r} as on line {self.lines[first]}"
                raise self.error(row, column, expected, "spell them alike, or rename one")
        if all(map(str.isdecimal, names)):  # Long identifiers would collide as floats.
            names = [unicodedata.normalize("NFKC", name).lstrip("0") or "0" for name in names]
        elif numeric:
            names = [str(value + 0.0).removesuffix(".0") for value in self.floats(column, firsts)]
        name_of = {cells[row]: name for row, name in zip(firsts, names, strict=True)}
        return [name_of[cells[row]] for row in rows]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for row in (self.header, *self.levels):
            for column, name in enumerate(row):
                if row is self.header or name not in self.header:
                    places.setdefault(folded(name), []).append(column)
        return places

    def named(self, name: str | None) -> list[int]:
        return self._places.get(folded(name), []) if name else []

    def find(self, name: str | None, flag: str) -> list[int]:
        """Return the columns that a flag gives: by name, by number from 1, as a,b or as t0..t99."""
        if name is None or name == NONE:
            return []
        if self.named(name):
            return self.named(name)[:1]
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return [int(name) - 1]
        if "," in name:
            return [column for part in name.split(",") for column in self.find(part.strip(), flag)]
        ends = self.find(name.replace("..", ","), flag) if ".." in name else []
        if len(ends) == 2 and ends[0] <= ends[1]:
            return list(range(ends[0], ends[1] + 1))
        raise InputError(
            f"{self.path}: expected {flag} to be a name in the header ({listed(self.header)}), a "
            f"number from 1 to {self.width} or a range from left to right, got {name!r}"
        )

    def title(self, column: int) -> str:
        """Return what a flag would call a column."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def error(self, row: int, column: int, expected: str, remedy: str) -> InputError:
        """Return an error that names a cell's line, column and value."""
        cell = self.column(column)[row]
        name = repr(self.header[column]) if self.header and self.header[column] else column + 1
        got = repr(cell[:60]) if cell else "an empty cell"
        where = f"{self.path}, line {self.lines[row]}, column {name}"
        return InputError(f"{where}: {expected}, got {got}; {remedy}")

    def not_a_number(self, row: int, column: int) -> InputError:
        values = sorted(set(readings(cell := self.column(column)[row]).values()), key=abs)
        if len(values) < 2:
            remedy = "write a plain number there, or delete the row or the column"
            return self.error(row, column, "expected a finite number", remedy)
        remedy = f"write it as {cell}0 for the first, or drop the thousands separators"
        return self.error(row, column, f"cannot tell {values[0]:g} from {values[1]:g}", remedy)


def words_of(name: str) -> str:
    """Spell a column's name plainly.

    >>> words_of("patientID"), words_of("Time_s"), words_of("Elapsed (ms)")
    ('patient id', 'time s', 'elapsed ms')
    """
    return " ".join(re.findall(r"[^\W_]+|#", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def has_role(name: str) -> bool:
    return any(role.fullmatch(words_of(name)) for role in (NAME, OWNER, LABEL))


def folded(name: str) -> str:
    return " ".join(name.casefold().split())


def listed(names: Sequence[str]) -> str:
    shown = [*names[:6], "...", names[-1]] if len(names) > 8 else names
    return ", ".join(" ".join(name[:40].split()) for name in shown) or "none"


def rises_evenly(values: np.ndarray, least: int = 4) -> bool:
    steps = np.diff(values)
    return len(values) >= least and steps[0] > 0 and np.allclose(steps, steps[0], 1e-3, 0)


def has_fractions(values: np.ndarray) -> bool:
    return bool((values % 1 > 0).any())


@lru_cache(4096)  # The search for a header asks about each cell several times.
def readings(cell: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark that makes it a number.

    >>> readings("1,234"), readings("0,5"), readings("red")
    ({'.': 1234.0, ',': 1.234}, {',': 0.5}, {})
    """
    cell = cell.translate(_SIGNS)
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, grammar in _GRAMMARS.items()
        if grammar.fullmatch(cell)
    }


def is_number(cell: str) -> bool:
    return bool(readings(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def _parse(cells: np.ndarray, columns: np.ndarray, separator: str) -> np.ndarray:
    """Return each cell's number, or NaN if it has none or nothing settles its decimal mark.

    A cell such as 1,234 follows the first cell that can be read in only one way: in its column, or
    else in the table. With none, a point is a decimal one, unless semicolons part the cells.
    """
    # pandas finds the plain numbers. Before version 3 it may round them wrongly.
    values = np.where(pd.isna(pd.to_numeric(cells, "coerce")), np.nan, cells).astype(float)
    if separator != ";" and not any(map(is_number, pd.unique(cells[np.isnan(values)]))):
        return values
    codes, distinct = pd.factorize(cells)
    both = [[ways.get(mark, np.nan) for mark in ".,"] for ways in map(readings, distinct)]
    point, comma = np.array(both)[codes].T
    shown = pd.Series(np.isnan(point), dtype=float).where(np.isnan(point) != np.isnan(comma))
    commas = shown.fillna(shown.groupby(columns).transform("first")).fillna(shown.bfill()[0])
    plain = (point == comma) | ((abs(point) < abs(comma)) & (separator != ";"))
    return np.select([commas == 1, (commas == 0) | plain], [comma, point], np.nan)
