"""The one reader of CSV and TSV tables: where the header is, and what each cell holds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.delimited import Row, read_rows
from flowkit_examples.data.read.numerals import is_missing, is_number, is_text, parse, readings
from flowkit_examples.errors import InputError

NO_FLAGS = TableFlags()
NONE = "none"
"""In place of a column, tells a flag to use none."""

# These match a header as `words_of` spells it.
NAME = re.compile(r"name|id|file|(series|trial|case) ?id")
OWNER = re.compile(
    r"(subj(ect)?|patient|participant|person|user|animal|trial|series|sequence|case|file|recording"
    r"|session|episode|clip|station|country|city)( ?(id|name|no|nr|num|number|code))?|.+ id|[psu]id"
)
LABEL = re.compile(r"(labels?|class|target|category|group)( (id|name|label|val))?")

_SAMPLE_ROWS = 60
_SAMPLE_COLUMNS = 50
# A number with a unit, a currency or brackets, or an infinity: not a word, and not usable either.
_QUANTITY = re.compile(r"[-+−($€£¥ ]*(\d[\d.,' ]*[^\d]{0,6}|inf|infinity)", re.IGNORECASE)
_SPOILT = re.compile(r"^#\S+[!?]$|\d[.,]\d")  # A value gone wrong, which is no header.


class Cells(NamedTuple):
    """Cells in the file's order. Nothing is padded, so a ragged table costs what it holds."""

    row: np.ndarray
    column: np.ndarray
    value: np.ndarray

    def where(self, mask: np.ndarray) -> "Cells":
        return Cells(*(part[mask] for part in self))


@dataclass(frozen=True)
class Table:
    """Rows of text, which may differ in length."""

    path: Path
    header: list[str]
    """Empty if there is none. A table without numbers shows none, and keeps its first row."""
    rows: list[list[str]]
    lines: list[int]
    separator: str = ","
    notes: list[str] = field(default_factory=list)
    """What was settled without proof, to be told to the user."""

    @cached_property
    def width(self) -> int:
        return len(self.header) or max(map(len, self.rows))

    @cached_property
    def words(self) -> list[str]:
        return [words_of(name) for name in self.header] or [""] * self.width

    @cached_property
    def cells(self) -> Cells:
        """Every cell that is not a missing value. One without a usable number is NaN."""
        lengths = np.fromiter(map(len, self.rows), np.int32)
        texts = np.fromiter(chain.from_iterable(self.rows), object)
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        columns = (np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]).astype(np.int32)
        values = parse(texts, columns, self.separator)
        filled = ~np.isnan(values)
        codes, others = pd.factorize(texts[~filled])
        filled[~filled] = np.array([not is_missing(cell) for cell in others], bool)[codes]
        return Cells(rows, columns, values).where(filled)

    @cached_property
    def numeric(self) -> list[int]:
        """The columns with any number in them, as opposed to those of names and notes."""
        found = np.zeros(self.width, bool)
        found[self.cells.column[~np.isnan(self.cells.value)]] = True
        rest = self.cells.where(~found[self.cells.column])
        for row, column in zip(rest.row.tolist(), rest.column.tolist(), strict=True):
            found[column] = found[column] or _is_quantity(self.rows[row][column])
        return np.flatnonzero(found).tolist()

    def column(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self.rows]

    def vector(self, index: int) -> np.ndarray:
        """Return a column's numbers, with NaN for anything else."""
        cells, values = (
            self.cells.where(self.cells.column == index),
            np.full(len(self.rows), np.nan),
        )
        values[cells.row] = cells.value
        return values

    def numbers(self, columns: Sequence[int]) -> Cells:
        """Return the numbers of some columns, which are then counted by their place among these."""
        places = np.full(self.width, -1, np.int32)
        places[list(columns)] = range(len(columns))
        cells = self.cells.where(places[self.cells.column] >= 0)
        for index in np.flatnonzero(np.isnan(cells.value)):
            raise self.not_a_number(cells.row[index], cells.column[index])
        return cells._replace(column=places[cells.column])

    def has(self, name: str | None) -> bool:
        return name is not None and _folded(name) in self._places

    def find(self, name: str, flag: str) -> int:
        """Return the column with this name, or else with this number from 1."""
        if self.has(name):
            return self._places[_folded(name)][0]
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        raise InputError(
            f"{self.path}: expected {flag} to be a name in the header ({listed(self.header)}) or a "
            f"number from 1 to {self.width}, got {name!r}"
        )

    def named(self, names: Sequence[str]) -> list[int]:
        """Return the columns that other data had. Those that share a name keep their order."""
        places = {name: iter(columns) for name, columns in self._places.items()}
        found = [next(places.get(_folded(name), iter(())), -1) for name in names]
        if -1 in found:
            raise InputError(
                f"{self.path}: expected a column {names[found.index(-1)]!r}, got only "
                f"{listed(self.header)}; rename one, or give those for {listed(names)} in --columns"
            )
        return found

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

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            places.setdefault(_folded(name), []).append(column)
        return places


def read_table(path: Path, encoding: str = NO_FLAGS.encoding) -> Table:
    """Read delimited text, whatever its separator and decimal mark.

    Titles, notes, empty rows, repeated headers, and unnamed columns that are empty or number the
    rows are left out.
    """
    rows, separator = read_rows(path, encoding)
    if separator == ",":
        rows = _join_decimal_commas(path, rows)
    notes: list[str] = []
    header, rows = _find_header(_without_notes(rows), notes)
    if not rows:
        raise InputError(f"{path}: expected rows of data, got none; check that this is the file")
    if header:
        # R names every column but the first. With commas, an extra cell may be half of a number.
        if separator != "," and {len(row.cells) for row in rows} == {len(header) + 1}:
            header = ["", *header]
        _check_widths(path, header, rows)
    cells = [row.cells for row in rows]
    used = set(chain.from_iterable(compress(count(), row) for row in (header, *cells)))
    first = min(used)
    numbered = all(row[first:] and row[first].isdigit() for row in cells)
    if header and header[first] in ("", "Unnamed: 0") and numbered and len(used) > 1:
        used.remove(first)
    if not all(kept := [column in used for column in range(max(used) + 1)]):
        header, *cells = (list(compress(row, kept)) for row in (header, *cells))
    return Table(path, header, cells, [row.line for row in rows], separator, notes)


def words_of(name: str) -> str:
    """Spell a column's name plainly.

    >>> words_of("patientID"), words_of("Time_s"), words_of("Elapsed (ms)")
    ('patient id', 'time s', 'elapsed ms')
    """
    return " ".join(re.findall(r"[^\W_]+|#", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def listed(names: Sequence[str]) -> str:
    shown = [*names[:6], "...", names[-1]] if len(names) > 8 else names
    return ", ".join(" ".join(name[:40].split()) for name in shown) or "none"


def rises_evenly(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _is_quantity(cell: str) -> bool:
    return is_number(cell) or bool(_QUANTITY.fullmatch(cell))


def _join_decimal_commas(path: Path, rows: list[Row]) -> list[Row]:
    """Tell one column of numbers such as 1,5 from two columns of whole numbers."""
    start = next((i for i, row in enumerate(rows) if is_number(row.cells[0])), len(rows))
    above, body = rows[:start], rows[start:]
    if above and len(above[-1].cells) > 1:
        return rows
    if not all(re.fullmatch(r"[-−]?\d+(,\d+([eE][-+]?\d+)?)?", ",".join(c)) for _, c in body):
        return rows
    pairs = [row for row in body if len(row.cells) == 2]
    if not pairs:
        return rows
    # No whole number is written as -0 or as 05.
    telling = any(re.match(r"-0,|.*,0\d", ",".join(row.cells)) for row in pairs)
    if not (above or telling):
        raise InputError(
            f"{path}, line {pairs[0].line}: {','.join(pairs[0].cells)!r} is one number with a "
            "decimal comma, or two numbers; add a header that names each column"
        )
    return above + [Row(row.line, [",".join(row.cells)]) for row in body]


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _usual_width(rows: list[Row]) -> int:
    """Return the commonest count of filled cells. Notes may outnumber the rows of a small table."""
    sample = rows[:_SAMPLE_ROWS]
    widths = Counter(len(_filled(row)) for row in sample if not _is_remark(row))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _is_remark(row: Row) -> bool:
    filled = _filled(row)
    return len(filled) == 1 and is_text(filled[0])


def _without_notes(rows: list[Row]) -> list[Row]:
    """Drop comments, and the remarks and the totals that follow a table."""
    if _usual_width(rows) > 1:
        rows = [row for row in rows if not (row.cells[0].startswith("#") and _is_remark(row))]
        while _is_remark(rows[-1]):
            rows.pop()
    if len(rows) > 1 and re.fullmatch(r"(grand )?totals?:?", _filled(rows[-1])[0].lower()):
        rows.pop()
    return rows


def _find_header(rows: list[Row], notes: list[str]) -> tuple[list[str], list[Row]]:
    """Split the rows into the header, if one shows, and the data. Titles are dropped."""
    width = _usual_width(rows)
    if width == 1 and all(map(_is_remark, rows[:_SAMPLE_ROWS])):
        return [], rows
    start = 0
    while start + 1 < len(rows) and _is_title(rows[start : start + 3], width):
        start += 1
    rows = rows[start:]
    numeric = _mostly_numbers(rows[1:_SAMPLE_ROWS] or rows)
    if not rows or not numeric:
        return [], rows
    if not (_is_words(rows[0], numeric) or _is_axis(rows, numeric, notes)):
        return [], rows
    header, *body = rows
    body = [row for row in body if row.cells != header.cells]
    if body and _is_units(body[0], numeric):
        # Of two rows, the one that names more columns is the header: not units, nor groups.
        header = max(header, body.pop(0), key=lambda row: len(set(_filled(row))))
    return [header.cells[0].removeprefix("#").strip(), *header.cells[1:]], body


def _is_title(rows: list[Row], width: int) -> bool:
    """Tell a title, or a line such as ``Rate,50``, from a header or data, by the rows after it."""
    row, following, *rest = rows
    filled, after = _filled(row), _filled(following)
    if not is_text(filled[0]):
        return False
    words_follow = all(map(is_text, after[:_SAMPLE_COLUMNS]))
    if len(filled) == 1:
        return width > 1 or (words_follow and not _SPOILT.search(after[0]))
    if sum(map(is_number, filled[:_SAMPLE_COLUMNS])) > 1:
        return False
    narrow = len(row.cells) < width
    numbers_next = any(is_number(cell) for row in rest for cell in row.cells[:_SAMPLE_COLUMNS])
    set_apart = numbers_next and following.line - row.line > rest[0].line - following.line
    return 2 * len(filled) < width or (words_follow and (narrow or set_apart))


def _mostly_numbers(rows: list[Row]) -> list[int]:
    votes: Counter[int] = Counter()
    for row in rows:
        for index, cell in enumerate(row.cells[:_SAMPLE_COLUMNS]):
            if not is_missing(cell):
                votes[index] += 1 if is_number(cell) else -1
    return sorted(index for index, vote in votes.items() if vote >= 0)


def _is_words(row: Row, numeric: list[int]) -> bool:
    cells = [row.cells[index] for index in numeric if index < len(row.cells)]
    words = sum(is_text(cell) and not _QUANTITY.fullmatch(cell) for cell in cells)
    return words > sum(map(is_number, cells))


def _is_units(row: Row, numeric: list[int]) -> bool:
    named = any(cell and i not in numeric for i, cell in enumerate(row.cells[:_SAMPLE_COLUMNS]))
    worded = any(cell == "-" or is_text(cell) for cell in row.cells)
    return len(numeric) > 1 and worded and not named and not any(map(is_number, row.cells))


def _is_axis(rows: list[Row], numeric: list[int], notes: list[str]) -> bool:
    """Recognise a header of numbers, such as years or the times 0, 1, 2."""
    cells = rows[0].cells[:_SAMPLE_COLUMNS]
    first, second = _rough(cells), _rough(rows[:2][-1].cells[:_SAMPLE_COLUMNS])
    if len(first) < 3 or abs(np.sign(np.diff(first)).sum()) < len(first) - 1:
        return False
    even, whole = rises_evenly(np.sort(first)), not (first % 1).any()
    corner = numeric[0] == 0 and not is_number(cells[0]) and (even or is_text(cells[0]))
    titled = any(p.fullmatch(words_of(cell)) for cell in cells for p in (NAME, OWNER, LABEL))
    years = [((row >= 1800) & (row <= 2100) & (row % 1 == 0)).all() for row in (first, second)]
    if corner or titled or (years == [True, False] and not is_number(cells[0])):
        return True
    if not rises_evenly(first) or rises_evenly(second):
        return False
    counts, fractions = first[0] in (0, 1) and first[1] == first[0] + 1, (second % 1).any()
    signs = counts and first[0] == 0, whole and fractions, len(first) >= 8
    header = bool(sum(signs) > 1 or (counts and fractions) or years == [True, False])
    if (header and not (signs[0] and fractions)) or (
        not header and (signs[2] or is_text(cells[0]))
    ):
        notes.append(
            f"line {rows[0].line} rises in even steps, and is read as "
            f"{'the header' if header else 'data'}; a header such as t0, t1, t2 leaves no doubt"
        )
    return header


def _rough(cells: list[str]) -> np.ndarray:
    """Return the numbers among some cells, taking a doubtful mark for a decimal one."""
    return np.array([min(readings(cell).values(), key=abs) for cell in cells if is_number(cell)])


def _check_widths(path: Path, header: list[str], rows: list[Row]) -> None:
    for line, cells in rows:
        if len(cells) > len(header):
            raise InputError(
                f"{path}, line {line}: expected {len(header)} cells as in the header, got "
                f"{len(cells)}, ending in {cells[-1][:60]!r}; name every column, and quote any "
                "cell that holds the separator"
            )
