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

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.listing import PathLike
from flowkit_examples.data.read.numerals import is_missing, is_number, is_text
from flowkit_examples.data.read.tables import NO_FLAGS, NONE, Table, listed, read_table
from flowkit_examples.errors import InputError

FOLDERS = "folders"

T = TypeVar("T")
_Matches = dict[str, list[int]]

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
    table, factors, matches = _open(Path(path), names, flags)
    if (chosen := flags.label_column) not in (None, NONE):
        if table.has(chosen) or chosen.isdecimal():
            factors = _only(table, factors, chosen)
        else:  # It may be a column of the data.
            logger.warning("%s has no --label-column %r, so all its columns count", path, chosen)
    return {
        factor: np.array(_by_name(table, column, matches, names, _values))
        for factor, column in factors.items()
    }


def read_classes(
    path: PathLike, names: Sequence[str], *, remedy: str = "", flags: TableFlags = NO_FLAGS
) -> list[str]:
    """Like `read_labels`, but give the class names of one factor.

    ``--label-column`` chooses it, unless a ``remedy`` says what else to do about several.
    """
    if str(path) == FOLDERS:
        return _folders(names)
    table, factors, matches = _open(Path(path), names, flags)
    if flags.label_column not in (None, NONE) and not remedy:
        factors = _only(table, factors, flags.label_column)
    if len(factors) > 1:
        advice = f"choose among {listed([*factors])} with --label-column"
        advice = f"it has {listed([*factors])}, so {remedy}" if remedy else advice
        raise InputError(f"{path}: expected one column of classes; {advice}")
    return _by_name(table, next(iter(factors.values())), matches, names, classes_of)


def _folders(names: Sequence[str]) -> list[str]:
    for name in names:
        if "/" not in (part[1] if (part := _PART.fullmatch(name)) else name):
            raise InputError(
                f"expected every file in a folder that names its class, got {name!r} outside; "
                f"move it, or give a table in place of {FOLDERS}"
            )
    return [unicodedata.normalize("NFC", name.partition("/")[0]) for name in names]


def _only(table: Table, factors: dict[str, int], chosen: str) -> dict[str, int]:
    column = factors[chosen] if chosen in factors else table.find(chosen, "--label-column")
    if column not in factors.values():
        raise InputError(f"{table.path}: expected --label-column among {listed([*factors])}")
    return {name: column for name in factors if factors[name] == column}


def _open(
    path: Path, names: Sequence[str], flags: TableFlags
) -> tuple[Table, dict[str, int], _Matches]:
    """Return the table, each factor's column and each file's rows."""
    table = read_table(path, flags.encoding)
    if table.width == 1:
        raise InputError(f"{path}: expected labels beside the file names; add a column")
    files = _Files(names)
    key = _name_column(table, files, flags.id)
    table = _with_header(table, key, files)
    matches = _match_rows(table, key, files)
    used = [table.rows[row] for row in set().union(*matches.values())]
    factors: dict[str, int] = {}
    for column in sorted({i for row in used for i, cell in enumerate(row) if cell} - {key}):
        factor = " ".join(table.header[column].split()) or f"column {column + 1}"
        if _REMARKS.fullmatch(factor) and not table.has(flags.label_column):
            continue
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
                cell, line = table.column(column)[first], table.lines[first]
                expected = f"expected {cell!r} for {name}, as on line {line}"
                raise table.error(row, column, expected, "keep one row for each file")
    return [values[matches[name][0]] for name in names]


def classes_of(table: Table, column: int, rows: Sequence[int] | None = None) -> list[str]:
    """Return some rows' class names. Whole numbers are spelled alike: 01 and 1.0 are both 1."""
    cells = pd.Series(table.column(column), dtype=object)
    cells = cells if rows is None else cells.iloc[list(rows)]
    codes, distinct = cells.factorize()
    starts = cells.index[np.unique(codes, return_index=True)[1]].tolist()
    firsts = {row: " ".join(cell.split()) for row, cell in zip(starts, distinct, strict=True)}
    numeric = not any(map(is_text, firsts.values()))
    spellings: dict[str, int] = {}
    for row, cell in firsts.items():
        # Among words, NA may be a class of its own.
        if is_missing(cell) and (numeric or not cell or "/" in cell):
            raise table.error(row, column, "expected a label", "fill it in, or delete the column")
        first = spellings.setdefault(cell if numeric else _loosely(cell), row)
        if firsts[first] != cell:
            expected = f"expected {firsts[first]!r} as on line {table.lines[first]}"
            raise table.error(row, column, expected, "spell them alike, or rename one")
    names = list(firsts.values())
    if all(map(str.isdecimal, names)):  # Long identifiers would collide as floats.
        names = [name.lstrip("0") or "0" for name in names]
    elif numeric:
        values = _floats(table, column, list(firsts)).tolist()
        names = [repr(value + 0.0).removesuffix(".0") for value in values]
    return [names[code] for code in codes.tolist()]


def _loosely(word: str) -> str:
    """Hide the differences that are likelier slips than classes. A single letter keeps its case."""
    if len(word) == 1:
        return word
    return unicodedata.normalize("NFKC", word).casefold().rstrip(".,;")


def _floats(table: Table, column: int, rows: list[int]) -> np.ndarray:
    values = table.vector(column)[rows]
    for index in np.flatnonzero(np.isnan(values)):
        raise table.not_a_number(rows[index], column)
    return values


def _values(table: Table, column: int, rows: list[int]) -> np.ndarray:
    cells = table.column(column)
    numbers = [row for row in rows if is_number(cells[row])]
    # Fractions with a few words among them are measurements with a mistake, not classes.
    if 2 * len(numbers) > len(rows) and (_floats(table, column, numbers) % 1).any():
        return _floats(table, column, rows)
    return _numbered(classes_of(table, column, rows))


def _numbered(classes: list[str]) -> np.ndarray:
    order = sorted(set(classes))
    if all(re.fullmatch(r"-?\d+(\.\d+)?(e\+\d+)?", name) for name in order):
        order.sort(key=float)
    return pd.Index(order).get_indexer(pd.Index(classes)).astype(np.int64)


class _Files:
    """Finds the files that a cell may mean. A part, ``a.csv[anna]``, also goes by either half."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(dict.fromkeys(names))
        parts = {name: part for name in self.names if (part := _PART.fullmatch(name))}
        self.owners = {name: part[1] for name, part in parts.items()}
        self._exact = {_as_path(name): name for name in (*self.owners.values(), *self.names)}
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._tails: dict[str, list[str]] = defaultdict(list)
        for path, name in self._exact.items():
            tails = [_as_path(parts[name][2]).casefold()] if name in parts else []
            for form in dict.fromkeys((path.casefold(), _EXTENSION.sub("", path.casefold()))):
                self._whole[form].append(name)
                tails += _tails(form)
            # A spreadsheet turns the stem 007 into 7.
            for tail in {*tails, *(tail.lstrip("0") or "0" for tail in tails if tail.isdecimal())}:
                self._tails[tail].append(name)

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


def _name_column(table: Table, files: _Files, chosen: str | None) -> int:
    """Choose the column that names the most files, and among equals one with a fitting header."""
    titled = table if table.header else replace(table, header=table.rows[0])
    if chosen and titled.has(chosen):  # Otherwise --id is about the data.
        return titled.find(chosen, "--id")

    def merit(column: int) -> tuple[int, bool, int]:
        found = [files.find(cell) for cell in set(table.column(column))]
        named = {name for _, fitting in found for name in fitting}
        covered = sum(name in named or files.owners.get(name) in named for name in files.names)
        title = "".join(titled.header[column : column + 1])
        return covered, bool(_NAME_COLUMN.search(title)), -min(level for level, _ in found)

    return max(range(table.width), key=merit)


def _with_header(table: Table, key: int, files: _Files) -> Table:
    """Settle by the file names whether the first row is a header."""
    first = table.header or table.rows[0] + [""] * (table.width - len(table.rows[0]))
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
    for name, owner in files.owners.items():
        if name not in candidates and owner in candidates:
            candidates[name] = candidates[owner]
    if absent := [name for name in files.names if name not in candidates]:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        raise InputError(
            f"{table.path}: expected a row for each file, got none for {absent[0]!r}{more}; add "
            f"the missing rows (line {table.lines[0]} names {table.column(key)[0][:60]!r})"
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
