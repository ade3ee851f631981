"""Labels by file name: from a table, or from the folders that the files are in."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from flowkit_examples.data.flags import NO_FLAGS, NONE, TableFlags
from flowkit_examples.data.listing import PathLike
from flowkit_examples.data.read.delimited import read_table
from flowkit_examples.data.read.tables import Table, has_fractions, is_number, listed
from flowkit_examples.errors import InputError

FOLDERS = "folders"

T = TypeVar("T")

_NAME_COLUMN = re.compile(r"file|path|name|clip|video|image|recording|^id$", re.IGNORECASE)
_EXTENSION = re.compile(r"(?<=[^/])\.(?=\d?[a-z])\w{2,4}$", re.IGNORECASE)
_REMARKS = re.compile(r"notes|remarks?|comments?", re.IGNORECASE)
_PART = re.compile(r"(.+)\[([^\[]+)\]")

logger = logging.getLogger(__name__)


def read_labels(
    path: PathLike, names: Sequence[str], flags: TableFlags = NO_FLAGS
) -> dict[str, np.ndarray]:
    """Return each factor's value for each of ``names``, which are relative and may repeat.

    Text and whole numbers become int64 classes, counted from 0 in sorted order. Other numbers
    become float64.

    Example:
        >>> read_labels("folders", ["walk/a.mp4", "run/a.mp4", "walk/b.mp4"])
        {'folder': array([1, 0, 1])}
    """
    if str(path) == FOLDERS:
        return {"folder": _numbered(_folders(names))}
    labels = _Labels(Path(path), names, flags)
    if (chosen := flags.label_column) not in (None, NONE):
        if labels.table.named(chosen) or chosen.isdecimal():
            labels.keep(chosen)
        else:  # It may be a column of the data.
            logger.warning("%s has no --label-column %r, so all its columns count", path, chosen)
    return {factor: np.array(labels.of(factor, _values)) for factor in labels.factors}


def read_classes(
    path: PathLike, names: Sequence[str], *, remedy: str = "", flags: TableFlags = NO_FLAGS
) -> list[str]:
    """Like `read_labels`, but give the class names of one factor.

    ``--label-column`` chooses it, unless a ``remedy`` says what else to do about several.
    """
    if str(path) == FOLDERS:
        return _folders(names)
    labels = _Labels(Path(path), names, flags)
    if flags.label_column not in (None, NONE) and not remedy:
        labels.keep(flags.label_column)
    if len(factors := list(labels.factors)) > 1:
        advice = f"choose among {listed(factors)} with --label-column"
        advice = f"it has {listed(factors)}, so {remedy}" if remedy else advice
        raise InputError(f"{path}: expected one column of classes; {advice}")
    return labels.of(factors[0], Table.classes)


def _folders(names: Sequence[str]) -> list[str]:
    for name in names:
        if "/" not in _file_of(name):
            raise InputError(
                f"expected every file inside a folder that names its class or group, got {name!r}; "
                f"move it, or give a table in place of {FOLDERS}"
            )
    return [unicodedata.normalize("NFC", name.partition("/")[0]) for name in names]


def _values(table: Table, column: int, rows: list[int]) -> np.ndarray:
    cells = table.column(column)
    numbers = [row for row in rows if is_number(cells[row])]
    # Fractions with a few words among them are measurements with a mistake, not classes.
    if 2 * len(numbers) > len(rows) and has_fractions(table.floats(column, numbers)):
        return table.floats(column, rows)
    return _numbered(table.classes(column, rows))


def _numbered(classes: list[str]) -> np.ndarray:
    order = sorted(set(classes))
    if all(re.fullmatch(r"-?\d+(\.\d+)?(e\+\d+)?", name) for name in order):
        order.sort(key=float)
    return pd.Index(order).get_indexer(pd.Index(classes)).astype(np.int64)


class _Labels:
    """A table of labels, with each factor's column and each name's rows."""

    def __init__(self, path: Path, names: Sequence[str], flags: TableFlags) -> None:
        self.names, self._find = names, _finder(names)
        self.table = read_table(path, flags.encoding, of_labels=True)
        if self.table.width == 1:
            raise InputError(f"{path}: expected labels beside the file names; add a column")
        key = self._name_column(flags.id)
        self.table = table = self._with_header(key)
        self.rows = self._closest_rows(key)
        self.used = sorted(set().union(*self.rows.values()))
        self.factors: dict[str, int] = {}
        filled = {
            column for row in self.used for column, cell in enumerate(table.rows[row]) if cell
        }
        for column in sorted(filled - {key}):
            factor = " ".join(table.header[column].split()) or f"column {column + 1}"
            if _REMARKS.fullmatch(factor) and not table.named(flags.label_column):
                continue
            if self.factors.setdefault(factor, column) != column:
                raise InputError(f"{path}: two columns are named {factor!r}; rename one")
        if not self.factors:
            raise InputError(f"{path}: expected labels, got only empty cells; fill them in")

    def keep(self, chosen: str) -> None:
        table, factors = self.table, self.factors
        columns = [factors[chosen]] if chosen in factors else table.find(chosen, "--label-column")
        self.factors = {factor: column for factor, column in factors.items() if column in columns}
        if not self.factors:
            raise InputError(f"{table.path}: expected --label-column among {listed([*factors])}")

    def of(self, factor: str, parse: Callable[[Table, int, list[int]], Iterable[T]]) -> list[T]:
        """Parse a factor's column, and give each name the value on which its rows agree."""
        table, column = self.table, self.factors[factor]
        values = dict(zip(self.used, parse(table, column, self.used), strict=True))
        for name, (first, *others) in self.rows.items():
            for row in (row for row in others if values[row] != values[first]):
                cell, line = table.column(column)[first], table.lines[first]
                expected = f"expected {cell!r} for {name}, as on line {line}"
                raise table.error(row, column, expected, "keep one row for each file")
        return [values[self.rows[name][0]] for name in self.names]

    def _name_column(self, chosen: str | None) -> int:
        """Choose the column that names the most files, and among equals one so headed."""
        table = self.table
        titled = replace(table, header=table.header or table.first)
        if columns := titled.named(chosen):  # Otherwise --id is about the data.
            return columns[0]

        def merit(column: int) -> tuple[int, bool, int]:
            found = [self._find(cell) for cell in set(table.column(column))]
            named = {name for _, fitting in found for name in fitting}
            covered = sum(name in named or _file_of(name) in named for name in set(self.names))
            title = "".join(titled.header[column : column + 1])
            return covered, bool(_NAME_COLUMN.search(title)), -min(found)[0]

        return max(range(table.width), key=merit)

    def _with_header(self, key: int) -> Table:
        """Settle by the file names whether the first row is a header."""
        table, first = self.table, self.table.header or self.table.first
        rows, lines = table.rows, table.lines
        if table.header:
            rows, lines = [first, *rows], [lines[0] - 1, *lines]
        names_a_file = self._find(first[key])[1] or _EXTENSION.search(first[key])
        if names_a_file and not _NAME_COLUMN.fullmatch(first[key]):
            first = ("label" if table.width == 2 else "",) * table.width
        elif not (rows := rows[1:]):
            raise InputError(f"{table.path}: expected a row for each file, got only a header")
        return replace(table, header=first, rows=rows, lines=lines[-len(rows) :])

    def _closest_rows(self, key: int) -> dict[str, list[int]]:
        table, cells = self.table, self.table.column(key)
        found = [self._find(cell) for cell in cells]
        by_looseness: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, (looseness, fitting) in enumerate(found):
            for name in fitting:
                by_looseness[name][looseness].append(row)
        matches = {n: by_looseness.get(n) or by_looseness[_file_of(n)] for n in self.names}
        if absent := [name for name in matches if not matches[name]]:
            more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
            raise InputError(
                f"{table.path}: expected a row for each file, got none for {absent[0]!r}{more}; "
                f"add the missing rows (line {table.lines[0]} names {cells[0][:60]!r})"
            )
        closest = {name: rows[min(rows)] for name, rows in matches.items()}
        for row in (row for rows in closest.values() for row in rows):
            if len(fitting := found[row][1]) > 1:
                remedy = f"it fits both {fitting[0]} and {fitting[1]}, so write the path in full"
                raise table.error(row, key, "expected the name of one file", remedy)
        return closest


def _finder(names: Sequence[str]) -> Callable[[str], tuple[int, list[str]]]:
    """Return a search for the names that fit a cell, with how loose the fit is, from 0.

    A part of a file, ``a.csv[anna]``, also goes by either half.
    """
    exact = {_as_path(name): name for name in (*map(_file_of, names), *names)}
    whole: dict[str, list[str]] = defaultdict(list)
    ends: dict[str, list[str]] = defaultdict(list)
    for path, name in exact.items():
        tails = {_as_path(part[2]).casefold()} if (part := _PART.fullmatch(name)) else set()
        for form in {path.casefold(), _EXTENSION.sub("", path.casefold())}:
            whole[form].append(name)
            tails.update(_tails(form))
        # A spreadsheet turns the stem 007 into 7.
        for tail in tails | {tail.lstrip("0") or "0" for tail in tails if tail.isdecimal()}:
            ends[tail].append(name)

    def find(cell: str) -> tuple[int, list[str]]:
        if (path := _as_path(cell)) in exact:
            return 0, [exact[path]]
        if (path := path.casefold()) in whole or path in ends:
            return (1, whole[path]) if path in whole else (2, ends[path])
        return 3, next((whole[tail] for tail in _tails(path) if tail in whole), [])

    return find


def _file_of(name: str) -> str:
    return part[1] if (part := _PART.fullmatch(name)) else name


def _as_path(name: str) -> str:
    path = unicodedata.normalize("NFC", name).strip().replace("\\", "/")
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def _tails(path: str) -> list[str]:
    return [path.split("/", start)[-1] for start in range(path.count("/") + 1)]
