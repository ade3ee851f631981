"""The one reader of CSV and TSV tables."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.delimited import MAX_CELLS, Row, check_limit, read_rows
from flowkit_examples.data.read.numerals import (
    decimal_mark,
    is_missing,
    is_number,
    is_text,
    readings,
)
from flowkit_examples.errors import InputError

__all__ = ["SUFFIXES", "Table", "read_table"]

SUFFIXES = (".csv", ".tsv")
NO_FLAGS = TableFlags()

_SAMPLE_ROWS = 60
_SAMPLE_COLUMNS = 50
_PLAIN = re.compile(r"[0-9eE.+\-]*")
# A number with a unit, a currency or brackets, or an infinity: not a word, and not usable either.
_QUANTITY = re.compile(r"[-+−($€£¥ ]*(\d[\d.,' ]*[^\d]{0,6}|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(r"(\d{1,4}([-./])\d\d?\2\d{1,4}|\d\d?:\d\d)([ T:.,].*)?")
_CLOCK = re.compile(r"(date|time|datetime|timestamp)( ?[(\[].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A rectangle of text cells.

    Attributes:
        path: The file, for messages.
        header: The columns' names, or None. A table without numbers gives no sign of a header, so
            its first row stays in ``rows``.
        rows: The cells, stripped of spaces. Short rows are filled with empty cells.
        lines: The line of the file on which each row starts.
        separator: The character between cells.
    """

    path: Path
    header: list[str] | None
    rows: list[list[str]]
    lines: list[int]
    separator: str

    @property
    def width(self) -> int:
        return len(self.rows[0])

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def numeric_columns(self) -> list[int]:
        """Return the columns that hold numbers, as opposed to names, notes, dates and times."""
        return [
            index
            for index in range(self.width)
            if not self.is_clock(index) and any(_is_quantity(row[index]) for row in self.rows)
        ]

    def is_clock(self, index: int) -> bool:
        """Tell whether a column holds dates, times or the steps' numbers."""
        name = self.header[index] if self.header else ""
        if _CLOCK.fullmatch(name) or _DATE.fullmatch(self.rows[0][index]):
            return True
        # A column named t may be a temperature, so it must also count.
        return name.lower() in ("t", "step", "frame") and self.counts(index)

    def counts(self, index: int) -> bool:
        """Tell whether a column starts with numbers that rise in even steps."""
        cells = [row[index] for row in self.rows[:4]]
        return len(cells) == 4 and all(map(is_number, cells)) and _rises_evenly(_rough(cells))

    def matrix(self, columns: Sequence[int] | None = None, *, gaps: bool = False) -> np.ndarray:
        """Return columns, by default the numeric ones, as float64 of shape ``(rows, columns)``.

        Args:
            columns: Their indices, from 0.
            gaps: Give NaN for a missing value, in place of an error.
        """
        columns = self.numeric_columns() if columns is None else columns
        if not columns:
            raise self.error(-1, self.width - 1, "expected numbers", "add rows of values")
        return np.stack([self._numbers(index, gaps) for index in columns], axis=1)

    def error(self, row: int, column: int, expected: str, remedy: str) -> InputError:
        """Return an error that names a cell's line, column and value."""
        cell = self.rows[row][column]
        name = repr(self.header[column]) if self.header and self.header[column] else column + 1
        got = repr(cell[:60]) if cell else "an empty cell"
        where = f"{self.path}, line {self.lines[row]}, column {name}"
        return InputError(f"{where}: {expected}, got {got}; {remedy}")

    @cached_property
    def _decimal_mark(self) -> str | None:
        return decimal_mark(cell for row in self.rows for cell in row)

    def _numbers(self, column: int, gaps: bool) -> np.ndarray:
        cells = self.column(column)
        if _PLAIN.fullmatch("".join(cells)) and self._mark_of(cells) == ".":
            try:
                values = np.array(cells, dtype=np.float64)
            except ValueError:
                pass  # The slow path names the cell.
            else:
                if np.isfinite(values).all():
                    return values
        mark = decimal_mark(cells) or self._decimal_mark
        return np.array([self._number(row, column, mark, gaps) for row in range(len(cells))])

    def _mark_of(self, cells: list[str]) -> str | None:
        """Return the mark for cells without commas. Semicolons go with either convention."""
        shown = decimal_mark(cells) or self._decimal_mark
        return shown or (None if self.separator == ";" else ".")

    def _number(self, row: int, column: int, mark: str | None, gaps: bool) -> float:
        cell = self.rows[row][column]
        if gaps and is_missing(cell):
            return np.nan
        values = readings(cell)
        if not values or not np.isfinite(list(values.values())).all():
            remedy = "write a plain number there, or delete the row or the column"
            raise self.error(row, column, "expected a finite number", remedy)
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        mark = mark or (None if "," in cell else self._mark_of([]))
        if mark is None:
            low, high = sorted(values.values(), key=abs)
            expected = f"cannot tell {low:g} from {high:g}"
            remedy = f"write it as {cell}0 for the first, or drop the thousands separators"
            raise self.error(row, column, expected, remedy)
        return values[mark]


def read_table(path: str | Path) -> Table:
    """Read delimited text, whatever its separator, decimal mark and encoding.

    Titles, notes, empty rows and columns, repeated headers and an unnamed column of row numbers
    are left out.

    Raises:
        InputError: If the file is not a table, is past a limit or can be read in two ways.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "track.csv")
        ...     _ = path.write_text("A track\\n\\nx;y\\n0,5;1\\n1,5;2\\n")
        ...     table = read_table(path)
        >>> table.header, table.matrix().tolist()
        (['x', 'y'], [[0.5, 1.0], [1.5, 2.0]])
    """
    path = Path(path)
    rows, separator = read_rows(path)
    if separator == ",":
        rows = _join_decimal_commas(path, rows)
    header, rows = _find_header(_without_notes(rows))
    if not rows:
        raise InputError(f"{path}: expected rows of data, got none; check that this is the file")
    width = max(len(row.cells) for row in rows)
    if header:
        # R names every column but the first. With commas, an extra cell may be half of a number.
        if separator != "," and {len(row.cells) for row in rows} == {len(header) + 1}:
            header = ["", *header]
        _check_widths(path, header, rows)
        width = len(header)
    check_limit(path, width * len(rows), MAX_CELLS, "cells")
    for row in rows:
        row.cells.extend([""] * (width - len(row.cells)))
    kept = [index for index in range(width) if any(row.cells[index] for row in rows)]
    if header and len(kept) > 1 and _is_row_numbers(header[kept[0]], rows, kept[0]):
        kept = kept[1:]
    cells = [row.cells if len(kept) == width else [row.cells[i] for i in kept] for row in rows]
    names = [header[index] for index in kept] if header else None
    return Table(path, names, cells, [row.line for row in rows], separator)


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


def _find_header(rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    """Split the rows into the header, if one shows, and the data. Titles are dropped."""
    width = _usual_width(rows)
    if width == 1 and all(map(_is_remark, rows[:_SAMPLE_ROWS])):
        return None, rows
    start = 0
    while start + 1 < len(rows) and _is_title(rows[start : start + 3], width):
        start += 1
    rows = rows[start:]
    numeric = _mostly_numbers(rows[1:_SAMPLE_ROWS] or rows)
    if not rows or not numeric:
        return None, rows
    if not (_is_words(rows[0], numeric) or _is_axis(rows, numeric)):
        return None, rows
    header, *body = rows
    body = [row for row in body if row.cells != header.cells]
    if body and _is_units(body[0], numeric):
        del body[0]
    return [header.cells[0].removeprefix("#").strip(), *header.cells[1:]], body


def _is_title(rows: list[Row], width: int) -> bool:
    """Tell a title, or a line such as ``Rate,50``, from a header or data, by the rows after it."""
    row, following, *rest = rows
    filled, after = _filled(row), _filled(following)
    if not is_text(filled[0]):
        return False
    words_follow = all(map(is_text, after[:_SAMPLE_COLUMNS]))
    if len(filled) == 1:
        return width > 1 or words_follow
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
    return len(numeric) > 1 and not named and not any(map(is_number, row.cells))


def _is_axis(rows: list[Row], numeric: list[int]) -> bool:
    """Recognise a header of numbers, such as the times 0, 1, 2, by its even steps."""
    if len(rows) < 2:
        return False
    first, second = (_rough(row.cells[:_SAMPLE_COLUMNS]) for row in rows[:2])
    if not _rises_evenly(first) or _rises_evenly(second):
        return False
    corner = numeric[0] == 0 and not is_number(rows[0].cells[0])
    counts = first[0] in (0, 1) and first[1] == first[0] + 1 and (second % 1).any()
    return bool(corner or counts or len(first) >= 8)


def _rough(cells: list[str]) -> np.ndarray:
    """Return the numbers among some cells, taking a doubtful mark for a decimal one."""
    return np.array([min(readings(cell).values(), key=abs) for cell in cells if is_number(cell)])


def _rises_evenly(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def _check_widths(path: Path, header: list[str], rows: list[Row]) -> None:
    for line, cells in rows:
        if len(cells) > len(header):
            raise InputError(
                f"{path}, line {line}: expected {len(header)} cells as in the header, got "
                f"{len(cells)}, ending in {cells[-1][:60]!r}; name every column, and quote any "
                "cell that holds the separator"
            )


def _is_row_numbers(name: str, rows: list[Row], column: int) -> bool:
    cells = {row.cells[column] for row in rows}
    return name in ("", "Unnamed: 0") and len(cells) == len(rows) and all(map(str.isdigit, cells))
