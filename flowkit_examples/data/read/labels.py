"""A table of labels by file name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.numerals import is_missing, is_number, is_text
from flowkit_examples.data.read.tables import NO_FLAGS, Table, read_table
from flowkit_examples.errors import InputError

__all__ = ["classes_of", "read_classes", "read_labels"]

T = TypeVar("T")
_Matches = dict[str, list[int]]

_NAME_COLUMN = re.compile(r"file|path|name|clip|video|image|recording", re.IGNORECASE)
_EXTENSION = re.compile(r"(?<=[^/])\.(?=\d?[a-z])\w{2,4}$", re.IGNORECASE)


def read_labels(
    path: str | Path, names: Sequence[str], flags: TableFlags = NO_FLAGS
) -> dict[str, np.ndarray]:
    """Read a table with a column of file names and a column for each factor.

    A row may give a file's relative path, a longer path, or, where only one file fits, its bare
    name or stem. Rows for other files are ignored.

    Args:
        path: A CSV or TSV file.
        names: Relative file names, one for each item. They may repeat.

    Returns:
        An array for each factor, aligned with ``names``. Text and whole numbers become int64
        classes, counted from 0 in sorted order. Other numbers become float64.

    Raises:
        InputError: If a file has no row, rows that disagree, or an empty cell.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "labels.csv")
        ...     _ = path.write_text("file,colour,size\\na,red,0.5\\nb,blue,2\\n")
        ...     read_labels(path, ["b.mp4", "a.mp4", "a.mp4"])
        {'colour': array([0, 1, 1]), 'size': array([2. , 0.5, 0.5])}
    """
    if str(path) == "folders":
        return {"folder": np.unique(read_classes(path, names), return_inverse=True)[1]}
    table, factors, matches = _open(path, names)
    return {
        factor: np.array(_by_name(table, column, matches, names, _values))
        for factor, column in factors.items()
    }


def read_classes(
    path: str | Path,
    names: Sequence[str],
    factor: str | None = None,
    remedy: str = "",
    flags: TableFlags = NO_FLAGS,
) -> list[str]:
    """Like :func:`read_labels`, but give the class names of one factor, by default the only one."""
    if str(path) == "folders":
        return [name.split("/")[0] for name in names]
    factor = factor or (None if remedy else flags.label_column)
    table, factors, matches = _open(path, names)
    fitting = [column for name, column in factors.items() if factor in (None, name)]
    if len(fitting) != 1:
        names_of_columns = ", ".join(factors)
        advice = f"choose among {names_of_columns} with --label-column"
        advice = f"it has {names_of_columns}, so {remedy}" if remedy else advice
        raise InputError(f"{path}: expected one column of classes; {advice}")
    return _by_name(table, fitting[0], matches, names, classes_of)


def _open(path: str | Path, names: Sequence[str]) -> tuple[Table, dict[str, int], _Matches]:
    """Return the table, each factor's column and each file's rows."""
    table = read_table(path)
    if table.width == 1:
        raise InputError(f"{path}: expected labels beside the file names; add a column")
    files = _Files(names)
    key = _name_column(table, files)
    table = _with_header(table, key, files)
    matches = _match_rows(table, key, files)
    factors: dict[str, int] = {}
    for column, factor in enumerate(table.header or ()):
        cells = (table.rows[row][column] for rows in matches.values() for row in rows)
        if column != key and any(cells):
            factor = " ".join(factor.split()) or f"column {column + 1}"
            if factors.setdefault(factor, column) != column:
                raise InputError(f"{path}: two columns are named {factor!r}; rename one")
    if not factors:
        raise InputError(f"{path}: expected labels, got only empty cells; fill them in")
    return table, factors, matches


def _by_name(
    table: Table,
    column: int,
    matches: _Matches,
    names: Sequence[str],
    parse: Callable[[Table, int, list[int]], Iterable[T]],
) -> list[T]:
    """Parse the matched rows of a column, and give each name the value on which its rows agree."""
    used = sorted({row for rows in matches.values() for row in rows})
    values = dict(zip(used, parse(table, column, used), strict=True))
    for name, (first, *others) in matches.items():
        for row in others:
            if values[row] != values[first]:
                cell, line = table.rows[first][column], table.lines[first]
                expected = f"expected {cell!r} for {name}, as on line {line}"
                raise table.error(row, column, expected, "keep one row for each file")
    return [values[matches[name][0]] for name in names]


def classes_of(table: Table, column: int, rows: Sequence[int]) -> list[str]:
    """Return some rows' class names. Whole numbers are spelled alike: 01 and 1.0 are both 1."""
    cells = [" ".join(table.rows[row][column].split()) for row in rows]
    numeric = not any(map(is_text, cells))
    spellings: dict[str, int] = {}
    for index, (row, cell) in enumerate(zip(rows, cells, strict=True)):
        # Among words, NA may be a class of its own.
        if is_missing(cell) and (numeric or not cell or "/" in cell):
            raise table.error(row, column, "expected a label", "fill it in, or delete the column")
        first = spellings.setdefault(cell if numeric else _loosely(cell), index)
        if cells[first] != cell:
            expected = f"expected {cells[first]!r} as on line {table.lines[rows[first]]}"
            raise table.error(row, column, expected, "spell them alike, or rename one class")
    if not numeric or all(map(str.isdecimal, cells)):
        # Long identifiers would collide as floats.
        return [cell.lstrip("0") or "0" for cell in cells] if numeric else cells
    return [repr(value + 0.0).removesuffix(".0") for value in _floats(table, column, rows).tolist()]


def _loosely(word: str) -> str:
    """Hide the differences that are likelier slips than classes. A single letter keeps its case."""
    if len(word) == 1:
        return word
    return unicodedata.normalize("NFKC", word).casefold().rstrip(".,;")


def _floats(table: Table, column: int, rows: Sequence[int]) -> np.ndarray:
    # Other rows may be incomplete, but their numbers still show the decimal mark.
    wanted = set(rows)
    shown = [i for i, row in enumerate(table.rows) if i in wanted or is_number(row[column])]
    part = replace(
        table, rows=[table.rows[i] for i in shown], lines=[table.lines[i] for i in shown]
    )
    return part.matrix([column])[np.searchsorted(shown, rows), 0]


def _values(table: Table, column: int, rows: list[int]) -> np.ndarray:
    cells = [table.rows[row][column] for row in rows]
    numbers = [row for row, cell in zip(rows, cells, strict=True) if is_number(cell)]
    # Fractions with a few words among them are measurements with a mistake, not classes.
    if 2 * len(numbers) > len(rows) and (_floats(table, column, numbers) % 1).any():
        return _floats(table, column, rows)
    classes = classes_of(table, column, rows)
    order = sorted(set(classes))
    if len(numbers) == len(rows):
        order.sort(key=float)
    index = {name: number for number, name in enumerate(order)}
    return np.array([index[name] for name in classes], dtype=np.int64)


class _Files:
    """Finds the files that a cell may mean."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(dict.fromkeys(names))
        self._exact = {_as_path(name): name for name in self.names}
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._tails: dict[str, list[str]] = defaultdict(list)
        for path, name in self._exact.items():
            for form in dict.fromkeys((path.casefold(), _EXTENSION.sub("", path.casefold()))):
                self._whole[form].append(name)
                for tail in _tails(form):
                    self._tails[tail].append(name)
                # A spreadsheet turns the stem 007 into 7.
                if (stem := _tails(form)[-1]).isdecimal() and stem != str(int(stem)):
                    self._tails[str(int(stem))].append(name)

    def find(self, cell: str) -> tuple[int, list[str]]:
        """Return how loose the best match is, from 0, and the files that fit it."""
        path = _as_path(cell)
        if path in self._exact:
            return 0, [self._exact[path]]
        folded = path.casefold()
        if folded in self._whole:
            return 1, self._whole[folded]
        if folded in self._tails:
            return 2, self._tails[folded]
        return 3, next((self._whole[tail] for tail in _tails(folded) if tail in self._whole), [])


def _as_path(name: str) -> str:
    path = unicodedata.normalize("NFC", name).strip().replace("\\", "/")
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _name_column(table: Table, files: _Files) -> int:
    """Choose the column that names the most files, and among equals one with a fitting header."""

    def merit(column: int) -> tuple[int, bool]:
        named = {name for cell in set(table.column(column)) for name in files.find(cell)[1]}
        return len(named), bool(_NAME_COLUMN.search((table.header or table.rows[0])[column]))

    return max(range(table.width), key=merit)


def _with_header(table: Table, key: int, files: _Files) -> Table:
    """Settle by the file names whether the first row is a header."""
    first = table.header or table.rows[0]
    names_a_file = files.find(first[key])[1] or _EXTENSION.search(first[key])
    if names_a_file and not _NAME_COLUMN.fullmatch(first[key]):
        if table.header:
            table = replace(
                table, rows=[first, *table.rows], lines=[table.lines[0] - 1, *table.lines]
            )
        return replace(table, header=["label" if table.width == 2 else ""] * table.width)
    if table.header:
        return table
    if len(table.rows) == 1:
        raise InputError(f"{table.path}: expected a row for each file, got only a header")
    return replace(table, header=first, rows=table.rows[1:], lines=table.lines[1:])


def _match_rows(table: Table, key: int, files: _Files) -> _Matches:
    """Return the rows that match each file most closely."""
    found = [files.find(cell) for cell in table.column(key)]
    candidates: dict[str, list[int]] = defaultdict(list)
    for row, (_, fitting) in enumerate(found):
        for name in fitting:
            candidates[name].append(row)
    if absent := [name for name in files.names if name not in candidates]:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        raise InputError(
            f"{table.path}: expected a row for each file, got none for {absent[0]!r}{more}; add "
            f"the missing rows (line {table.lines[0]} names {table.rows[0][key][:60]!r})"
        )
    matches = {}
    for name in files.names:
        closest = min(found[row][0] for row in candidates[name])
        matches[name] = [row for row in candidates[name] if found[row][0] == closest]
        for row in matches[name]:
            if len(fitting := found[row][1]) > 1:
                remedy = f"it fits both {fitting[0]} and {fitting[1]}, so write the path in full"
                raise table.error(row, key, "expected the name of one file", remedy)
    return matches
