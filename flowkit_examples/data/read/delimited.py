"""From the bytes of a CSV file to rows of cells.

The csv module does the splitting, because pandas.read_csv pads ragged rows to the longest and
forgets the lines that messages name.
"""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flowkit_examples.data.read.numerals import is_number
from flowkit_examples.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_COLUMNS = 100_000
MAX_ROWS = 5_000_000
MAX_CELLS = 30_000_000

# In order of precedence: a comma or a space may also be part of a number.
_SEPARATORS = "\t;|, "
_SAMPLE_LINES = 40
_SAMPLE_CHARACTERS = 2_000
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_END = "\x01"
_UNUSUAL = re.compile(r"[^!#-&(-~]")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, encoding: str) -> tuple[list[Row], str]:
    """Return the rows that are not empty, without their trailing empty cells, and the separator."""
    text = read_text(path, encoding)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = _find_separator(text)
    if separator not in text:  # In a lone column, this is how pandas writes a missing value.
        text = re.sub(r'(?m)^""$', "NaN", text)
    lines = text.count("\n")
    check_limit(path, lines, MAX_ROWS, "rows")
    if separator != " ":  # Spaces come in runs, so their count says nothing.
        check_limit(path, text.count(separator) + lines, MAX_CELLS, "cells")
    return list(_parse(path, text, separator)), separator


def check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(
            f"{path}: expected at most {limit:,} {unit}, got {count:,}; split or thin the table"
        )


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
    return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\u2060]", "", text))


def _find_separator(text: str) -> str:
    """Choose the separator that splits the most lines, and leaves the tidiest cells."""
    matches = itertools.islice(re.finditer(r"[^\n]+", text), 10 * _SAMPLE_LINES)
    filled = [m[0][:_SAMPLE_CHARACTERS].strip(" ") for m in matches if m[0].strip(_SEPARATORS)]
    sample = filled[:: 1 + len(filled) // _SAMPLE_LINES]

    def score(separator: str) -> int:
        rows = [
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in sample
        ]
        rows = [row for row in rows if len(row) > 1]
        if separator == " " and 2 * len(rows) <= len(sample):
            return 0
        texts = [
            [cell for cell in row[:20] if cell and not is_number(cell.strip())] for row in rows
        ]
        return sum(1 + (not row) + (not re.search("[\t;|,]", "".join(row))) for row in texts)

    return max(_SEPARATORS, key=score)


def _parse(path: Path, text: str, separator: str) -> Iterator[Row]:
    # A quote that is never closed swallows the last line, which gives it away.
    reader = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=separator, skipinitialspace=True)
    start, line, total = 1, 1, 0
    unclosed = "a quote is never closed; close or remove it"
    try:
        for cells in reader:
            if cells == [_END]:
                return
            total += len(cells)
            check_limit(path, len(cells), MAX_COLUMNS, "columns")
            check_limit(path, total, MAX_CELLS, "cells")
            if _UNUSUAL.search("".join(cells)):
                cells = [_tidy(cell) for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            start, line = line, reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a cell is too long, or {unclosed}") from error
    raise InputError(f"{path}, line {start}: {unclosed}")


def _tidy(cell: str) -> str:
    """Strip spaces, and the guards that keep a spreadsheet from reading text as something else."""
    cell = cell.strip()
    if guarded := re.fullmatch(r"""="(.*)"|'([=+\-@\d][^']*)""", cell):
        return guarded[1] or guarded[2] or ""
    return cell
