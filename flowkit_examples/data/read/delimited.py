"""From a CSV or TSV file to a `Table`: its text, its separator and its header.

The csv module does the splitting, because pandas.read_csv pads ragged rows to the longest and
forgets the lines that messages name.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from itertools import chain, compress, count, islice
from pathlib import Path

import numpy as np

from flowkit_examples.data.read import tables
from flowkit_examples.data.read.tables import Row, Table, is_missing, is_number, is_text
from flowkit_examples.errors import InputError

MAX_BYTES, MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 256 * 2**20, 5_000_000, 100_000, 30_000_000

_SEPARATORS = "\t;|, "  # In order of precedence: a comma or a space may also be part of a number.
_SAMPLE = 60  # So many rows and columns show how a table is laid out.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNUSUAL = re.compile(r"[^!#-&(-~]")
_SPOILT = re.compile(r"^#\S+[!?]$|\d[.,]\d")  # A value gone wrong, which is no header.

_Rows = dict[int, Row]
"""Rows by their line. None is empty, or ends in an empty cell."""


def read_table(path: Path, encoding: str = "utf-8") -> Table:
    """Read a table without its titles and notes, or unnamed columns of nothing or row numbers."""
    text = read_text(path, encoding)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = _find_separator(text)
    found = _split(path, text, separator)
    if separator == ",":
        _join_decimal_commas(path, found)
    notes: list[str] = []
    _drop_notes(found)
    header = _take_header(found, notes)
    if not (rows := list(found.values())):
        raise InputError(f"{path}: expected rows of data, got none; check that this is the file")
    # R names every column but the first. With commas, an extra cell may be half of a number.
    if header and separator != "," and set(map(len, rows)) == {len(header) + 1}:
        header = ("", *header)
    for line, row in found.items():
        if header and len(row) > len(header):
            raise InputError(
                f"{path}, line {line}: expected {len(header)} cells as in the header, got "
                f"{len(row)}, ending in {row[-1][:60]!r}; name every column, and quote any cell "
                "that holds the separator"
            )
    used = set(chain.from_iterable(compress(count(), row) for row in (header, *rows)))
    unnamed = header and header[first := min(used)] in ("", "Unnamed: 0") and len(used) > 1
    if unnamed and all(row[first:] and row[first].isdigit() for row in rows):
        used.remove(first)
    if not all(kept := [column in used for column in range(max(used) + 1)]):
        header, *rows = (tuple(compress(row, kept)) for row in (header, *rows))
    return Table(path, header, rows, list(found), separator, notes)


def read_text(path: Path, encoding: str) -> str:
    """Return a file's text, with one kind of line end and no byte-order mark."""
    remedy = "save it as CSV in UTF-8, or pass its --encoding, such as cp1252, cp1251 or utf-16"
    try:
        check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
        if (content := path.read_bytes()).startswith(_WORKBOOKS):
            raise InputError(f"{path}: expected text, got a workbook or an archive; save it as CSV")
        text = content.decode(encoding).rstrip("\x1a\0")  # DOS ends a file with Ctrl-Z.
    except OSError as error:
        raise InputError(f"cannot read the table {path}: {error.strerror}") from error
    except LookupError as error:
        raise InputError(f"expected an --encoding such as cp1252, got {encoding!r}") from error
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}: the text is not {encoding}; {remedy}") from error
    if re.search(r"[\x00-\x08]", text):
        raise InputError(f"{path}: expected {encoding} text, got binary data; {remedy}")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    check_limit(path, text.count("\n"), MAX_ROWS, "rows")
    return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\u2060]", "", text))


def check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(
            f"{path}: expected at most {limit:,} {unit}, got {count:,}; split or thin the table"
        )


def _find_separator(text: str) -> str:
    """Choose the separator that splits the most lines, and leaves the tidiest cells."""
    lines = [line[0][:2000].strip(" ") for line in islice(re.finditer(r".+", text), 400)]
    sample = [line for line in lines if line.strip(_SEPARATORS)][:: 1 + len(lines) // _SAMPLE]

    def score(separator: str) -> int:
        rows = [next(csv.reader([s], delimiter=separator, skipinitialspace=True)) for s in sample]
        rows = [row[:20] for row in rows if len(row) > 1]
        if separator == " " and 2 * len(rows) <= len(sample):
            return 0
        words = ["".join(cell for cell in row if not is_number(cell.strip())) for row in rows]
        return sum(1 + (not left) + (not re.search("[\t;|,]", left)) for left in words)

    return max(_SEPARATORS, key=score)


def _split(path: Path, text: str, separator: str) -> _Rows:
    if separator not in text:  # In a lone column, this is how pandas writes a missing value.
        text = re.sub(r'(?m)^""$', "NaN", text)
    parts = sum(1 for _ in re.finditer(" +", text)) if separator == " " else text.count(separator)
    check_limit(path, parts + text.count("\n"), MAX_CELLS, "cells")
    # A quote that is never closed swallows the mark at the end, which gives it away.
    reader = csv.reader(io.StringIO(f"{text}\n\x01"), delimiter=separator, skipinitialspace=True)
    rows: _Rows = {}
    line, unclosed = 1, "a quote is never closed; close or remove it"
    try:
        for cells in reader:
            check_limit(path, len(cells), MAX_COLUMNS, "columns")
            if _UNUSUAL.search("".join(cells)):
                cells = [_tidy(cell) for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[line] = tuple(cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a cell is too long, or {unclosed}") from error
    line, last = rows.popitem()
    if last != ("\x01",):
        raise InputError(f"{path}, line {line}: {unclosed}")
    return rows


def _tidy(cell: str) -> str:
    """Strip spaces, and the guards that keep a spreadsheet from reading text as something else."""
    guarded = re.fullmatch(r"""="(.*)"|'([=+\-@\d][^']*)""", cell := cell.strip())
    return (guarded[1] or guarded[2] or "") if guarded else cell


def _join_decimal_commas(path: Path, rows: _Rows) -> None:
    """Tell one column of numbers such as 1,5 from two columns of whole numbers."""
    start = next((line for line, row in rows.items() if is_number(row[0])), 0)
    above = [row for line, row in rows.items() if line < start]
    if above and len(above[-1]) > 1:
        return
    pairs = {}
    for line, row in islice(rows.items(), len(above), None):
        if not re.fullmatch(r"[-−]?\d+(,\d+([eE][-+]?\d+)?)?", joined := ",".join(row)):
            return
        if len(row) == 2:
            pairs[line] = joined
    # No whole number is written as -0 or as 05.
    if pairs and not above and not any(re.match(r"-0,|.*,0\d", pair) for pair in pairs.values()):
        raise InputError(
            f"{path}, line {min(pairs)}: {pairs[min(pairs)]!r} is one number with a decimal comma, "
            "or two numbers; add a header that names each column"
        )
    rows.update({line: (pair,) for line, pair in pairs.items()})


def _filled(row: Row) -> list[str]:
    return [cell for cell in row if cell]


def _is_remark(row: Row) -> bool:
    return len(_filled(row)) == 1 and is_text(row[-1])


def _drop_notes(rows: _Rows) -> None:
    """Drop comments, the titles above a table, and the remarks and the totals below it."""
    # Notes may outnumber the rows of a small table.
    widths = [len(_filled(row)) for row in islice(rows.values(), _SAMPLE) if not _is_remark(row)]
    if not widths:
        return
    width = Counter(sorted(widths, reverse=True)).most_common(1)[0][0]
    if width > 1:
        for line in [n for n, row in rows.items() if row[0].startswith("#") and _is_remark(row)]:
            del rows[line]
        while _is_remark(rows[next(reversed(rows))]):
            rows.popitem()
    last = _filled(next(reversed(rows.values())))[0]
    if len(rows) > 1 and re.fullmatch(r"(grand )?totals?:?", last.lower()):
        rows.popitem()
    lines = list(rows)
    for start in range(len(lines) - 1):
        if not _is_title(rows, lines[start : start + 3], width):
            break
        del rows[lines[start]]


def _is_title(rows: _Rows, lines: list[int], width: int) -> bool:
    """Tell a title, or a line such as ``Rate,50``, from a header or data, by the rows after it."""
    filled, after, *rest = (_filled(rows[line]) for line in lines)
    if not is_text(filled[0]) or sum(map(is_number, filled[:_SAMPLE])) > 1:
        return False
    words_follow = all(map(is_text, after[:_SAMPLE]))
    if len(filled) == 1:
        return width > 1 or (words_follow and not _SPOILT.search(after[0]))
    then_numbers = bool(rest) and any(map(is_number, rest[0][:_SAMPLE]))
    set_apart = then_numbers and lines[1] - lines[0] > lines[2] - lines[1]
    return 2 * len(filled) < width or (words_follow and (len(rows[lines[0]]) < width or set_apart))


def _take_header(rows: _Rows, notes: list[str]) -> Row:
    """Remove and return the header, if one shows above the columns of numbers."""
    sample = [row[:_SAMPLE] for row in islice(rows.values(), _SAMPLE)]
    votes: Counter[int] = Counter()
    for row in sample[1:] or sample:
        votes.update({i: 1 if is_number(c) else -1 for i, c in enumerate(row) if not is_missing(c)})
    if not (numeric := {column for column, vote in votes.items() if vote >= 0}):
        return ()
    above = [cell for column, cell in enumerate(sample[0]) if column in numeric]
    words = sum(is_text(cell) and not tables.QUANTITY.fullmatch(cell) for cell in above)
    if words <= sum(map(is_number, above)) and not _is_axis(sample, 0 in numeric, min(rows), notes):
        return ()
    header = rows[min(rows)]
    for line in [line for line, row in rows.items() if row == header]:
        del rows[line]
    second = next(iter(rows.values()), ())[:_SAMPLE]
    over_numbers = all(column in numeric for column, cell in enumerate(second) if cell)
    worded = any(c == "-" or is_text(c) for c in second) and not any(map(is_number, second))
    if len(numeric) > 1 and over_numbers and worded:
        # Of two rows, the one that names more columns is the header: not units, nor groups.
        header = max(header, rows.pop(min(rows)), key=lambda row: len(set(_filled(row))))
    return (header[0].removeprefix("#").strip(), *header[1:])


def _is_axis(sample: list[Row], numbers_first: bool, line: int, notes: list[str]) -> bool:
    """Recognise a header of numbers, such as years or the times 0, 1, 2."""
    cells = sample[0]
    first, second = (
        np.array([min(tables.readings(cell).values(), key=abs) for cell in row if is_number(cell)])
        for row in (cells, sample[:2][-1])
    )
    if len(first) < 3 or abs(np.sign(np.diff(first)).sum()) < len(first) - 1:
        return False
    even = tables.rises_evenly(np.sort(first), 3)
    corner = numbers_first and not is_number(cells[0]) and (even or is_text(cells[0]))
    roles = (tables.NAME, tables.OWNER, tables.LABEL)
    titled = any(role.fullmatch(tables.words_of(cell)) for cell in cells for role in roles)
    years = np.isin(first, range(1800, 2101)).all() > np.isin(second, range(1800, 2101)).all()
    if corner or titled or (years and not is_number(cells[0])):
        return True
    if not tables.rises_evenly(first, 3) or tables.rises_evenly(second, 3):
        return False
    counts = first[0] in (0, 1) and first[1] == first[0] + 1
    above_fractions = tables.has_fractions(second) and not tables.has_fractions(first)
    header = bool(years) or sum([counts, above_fractions, len(first) >= 8]) > 1
    if not (counts and first[0] == 0 and above_fractions):  # As pandas writes an array.
        notes.append(
            f"line {line} rises in even steps, and is read as {'the header' if header else 'data'};"
            " a header such as t0, t1, t2 leaves no doubt"
        )
    return header
