"""From a file of text or a workbook to a `Table`: its text, its separator and its cells."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import re
import unicodedata
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd

from flowkit_examples.data.damage import DECODING_ERRORS, Damaged, reason
from flowkit_examples.data.limits import BYTES, CELLS, COLUMNS, ROWS
from flowkit_examples.data.listing import is_stray, suffix
from flowkit_examples.data.read.headers import table_of
from flowkit_examples.data.read.tables import Row, Table, is_number
from flowkit_examples.errors import InputError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = "\t;|, "  # In order of precedence: a comma or a space may also be part of a number.
# These keep a spreadsheet from reading text as something else.
_GUARDS = re.compile(r"""^(?:="(.*)"|'([=+\-@\d][^']*))$""")
_ONE_NUMBER = re.compile(r'"?[-−]?\d+(,\d+([eE][-+]?\d+)?)?"?')

logger = logging.getLogger(__name__)


def read_table(path: Path, encoding: str = "utf-8", *, of_labels: bool = False) -> Table:
    """Read a table without its titles and notes, or unnamed columns of nothing or row numbers.

    Last rows such as Total and Average go too, unless it is a table ``of_labels``.
    """
    text = read_text(path, encoding)
    if declared := re.match(r'"?sep=([\t -~])"?[,;\t]*\n', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = _find_separator(text)
    if separator == "," and _has_decimal_commas_alone(path, text):
        separator = "\t"
    table = table_of(path, _split(path, text, separator), separator, of_labels)
    return replace(table, open_end=not text.endswith(("\n", separator)))


def read_text(path: Path, encoding: str) -> str:
    """Return a file's text, unpacked, with one kind of line end and no byte-order mark."""
    remedy = "save it as CSV in UTF-8, or pass its --encoding, such as cp1252 or cp1251"
    try:
        BYTES.check(path, path.stat().st_size)
        with _unpacked(path) as file:
            blocks = iter(partial(file.read, 2**14), b"")
            content = b"".join(islice(blocks, 1 + BYTES.most // 2**14))
        BYTES.check(path, len(content))
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            content, encoding = _sheet(path, content).encode(), "utf-8"
    except InputError:
        raise
    except (*DECODING_ERRORS, ImportError, KeyError, lzma.LZMAError) as error:
        why = f"cannot read the table {path} ({reason(error)})"
        raise InputError(f"{why}; check the file, or save it as CSV or .xlsx") from error
    try:
        shown = json.detect_encoding(content)  # Any byte-order mark.
        text = content.decode(encoding if shown == "utf-8" else shown)
    except LookupError as error:
        raise InputError(f"expected an --encoding such as cp1252, got {encoding!r}") from error
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}: the text is not {encoding}; {remedy}") from error
    text = text.rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")  # DOS ends with Ctrl-Z.
    if re.search(r"[\x00-\x08]", text):
        raise InputError(f"{path}: expected {encoding} text, got binary data; {remedy}")
    ROWS.check(path, text.count("\n"))
    return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\u2060]", "", text))


def _unpacked(path: Path) -> IO[bytes]:
    if suffix(path) != ".zip":
        return _OPENERS.get(suffix(path), open)(path, "rb")
    archive = zipfile.ZipFile(path)
    if len(names := [n for n in archive.namelist() if not is_stray(n) and n[-1] != "/"]) != 1:
        raise Damaged(f"expected one file in it, got {len(names)}")
    return archive.open(names[0])


def _sheet(path: Path, content: bytes) -> str:
    """Return the one table of a workbook as text. Far smaller sheets are notes."""
    parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
    BYTES.check(path, sum(part.file_size for part in parts))
    sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False)
    sizes = {name: int(sheet.ne("").to_numpy().sum()) for name, sheet in sheets.items()}
    name = max(sizes, key=sizes.__getitem__)
    for other in (other for other in sheets if other != name and sizes[other]):
        if sheets[other].head(1).equals(sheets[name].head(1)) or 2 * sizes[other] > sizes[name]:
            raise InputError(
                f"{path}: expected one table, got the sheets {name!r} and {other!r}; save each as "
                "a file of its own"
            )
        logger.warning("%s: read the sheet %r, and left out %r", path, name, other)
    text = sheets[name].to_csv(sep="\t", header=False, index=False, na_rep="#N/A")
    return re.sub(r"(?<=-\d\d) 00:00:00\b(?!\.)", "", text)  # A workbook has no dates, only times.


def _find_separator(text: str) -> str:
    """Choose the separator that splits the most lines, and leaves the tidiest cells."""
    lines = [line[0][:2000].strip(" ") for line in islice(re.finditer(r".+", text), 400)]
    sample = [line for line in lines if line.strip(_SEPARATORS)][:: 1 + len(lines) // 60]

    def score(separator: str) -> int:
        rows = [next(csv.reader([s], delimiter=separator, skipinitialspace=True)) for s in sample]
        rows = [row[:20] for row in rows if len(row) > 1]
        if separator == " " and 2 * len(rows) <= len(sample):
            return 0
        words = ["".join(cell for cell in row if not is_number(cell.strip())) for row in rows]
        return sum(1 + (not left) + (not re.search("[\t;|,]", left)) for left in words)

    return max(_SEPARATORS, key=score)


def _has_decimal_commas_alone(path: Path, text: str) -> bool:
    """Tell one column of numbers such as 1,5 from two columns of whole numbers."""
    first = re.search(r"(?m)^ *[-−]?\d+(,| *$)", text[:100_000])
    above, below = (text[: first.start()].strip(), text[first.start() :]) if first else ("", "")
    lines = filter(None, (line[0].strip(" ,") for line in re.finditer(".+", below)))
    header = next(csv.reader([above.rstrip(",\n").rpartition("\n")[2]]))
    if len(header) > 1 or not all(map(_ONE_NUMBER.fullmatch, lines)):
        return False
    pair = re.search(r"\S+,\d\S*", below)
    if pair and not above and not re.search(r"-0,|,0\d", below):  # Nobody writes -0 or 05.
        line = text.count("\n", 0, text.index(pair[0])) + 1
        raise InputError(
            f"{path}, line {line}: {pair[0]!r} is one number with a decimal comma, or two numbers; "
            "add a header that names each column"
        )
    return bool(pair)


def _split(path: Path, text: str, separator: str) -> dict[int, Row]:
    """Return the rows by their lines. None is empty, or ends in an empty cell."""
    if separator not in text:  # In a lone column, this is how pandas writes a missing value.
        text = re.sub(r'(?m)^""$(?!\n[^\W\d])', "NaN", text)
    parts = sum(1 for _ in re.finditer(" +", text)) if separator == " " else text.count(separator)
    CELLS.check(path, parts + text.count("\n"))
    # pandas would pad each row to the longest. The line that is added shows that quotes are closed.
    lines = (line[0] for line in re.finditer(".*\n", f"{text}\n\1\n"))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line, guarded = dict[int, Row](), 1, "'" in text or '="' in text
    with suppress(csv.Error):  # A cell too long to be one.
        for cells in reader:
            if cells == ["\1"]:
                return rows
            COLUMNS.check(path, len(cells))
            cells = [_GUARDS.sub(r"\1\2", c.strip()) if guarded else c.strip() for c in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[line] = tuple(cells)
            line = reader.line_num + 1
        line = max(rows)
    raise InputError(f"{path}, line {line}: a quote is never closed, or a cell is huge; correct it")
