"""Telling a table's data from what surrounds it: titles, headers, comments and summary rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, combinations, compress, count, islice, takewhile
from pathlib import Path
from statistics import mode

import numpy as np

from flowkit_examples.data.read import tables
from flowkit_examples.data.read.tables import Row, Table, is_missing, is_number, is_text
from flowkit_examples.errors import InputError

_SAMPLE = 60  # So many rows and columns show how a table is laid out.
_SUMMARY = (
    r"((grand |sub)?totals?|sum|average|avg|mean|median|minimum|maximum|count|variance"
    r"|std|st(d|andard)? ?dev(iation)?|summe|gesamt|mittelwert|moyenne|promedio)"
)
# Max may be a person, and SD a state, so these count only after a surer name.
_SUMMARIES = re.compile(rf"(?m)^({_SUMMARY}|min\nmax|max\nmin)(\n({_SUMMARY}|min|max|sd|se|n))*\Z")

_Rows = dict[int, Row]
"""Rows by their line. None is empty, or ends in an empty cell."""


def table_of(path: Path, rows: _Rows, separator: str, of_labels: bool) -> Table:
    """Make a table of all the rows of a file."""
    (rows, width), notes = _without_notes(rows, not of_labels), list[str]()
    top = dict(islice(rows.items(), 100))
    header, levels = _take_header(top, width, of_labels, notes)
    start = min(top, default=np.inf)
    # Tables that were joined repeat their headers.
    if not (
        rows := {line: row for line, row in rows.items() if line >= start and row not in levels}
    ):
        raise InputError(f"{path}: expected rows of data, got none; check that this is the file")
    # R names every column but the first. With commas, an extra cell may be half of a number.
    if header and separator != "," and {*map(len, rows.values())} == {len(header) + 1}:
        header = ("", *header)
    for line, row in rows.items():
        if len(row) > len(header) > 0:
            raise InputError(
                f"{path}, line {line}: expected {len(header)} cells as in the header, got "
                f"{len(row)}, with {row[-1][:60]!r} too many; name every column, and quote any "
                "cell that holds the separator"
            )
    used = {column for row in (header, *rows.values()) for column in compress(count(), row)}
    unnamed = header and header[first := min(used)] in ("", "Unnamed: 0") and len(used) > 1
    if unnamed and all(row[first].isdigit() for row in rows.values()):
        used.remove(first)
    kept = [column in used for column in range(max(used) + 1)]
    parts = [
        tuple(compress(row, kept)) for row in levels if len(levels) > 1 and header not in levels
    ]
    header, *body = (tuple(compress(row, kept)) for row in (header, *rows.values()))
    return Table(path, header, body, [*rows], separator, notes, parts)


def _without_notes(rows: _Rows, summaries: bool) -> tuple[_Rows, int]:
    """Drop comments, closing remarks and summary rows. Also return the usual cells in a row."""
    lone = {line: row[-1] for line, row in rows.items() if not any(row[:-1])}
    remarks = {line for line, cell in lone.items() if len(lone) < len(rows) and is_text(cell)}
    sizes = (len(_filled(row)) for line, row in rows.items() if line not in remarks)
    width = mode(sorted(islice(sizes, _SAMPLE), reverse=True) or [1])
    remarks = remarks if width > 1 else set()
    lines = [line for line in rows if line not in remarks]
    names = [next(filter(None, rows[line])) for line in lines]
    last = "\n".join(re.sub(r"[.:]", "", name).lower() for name in names[1:][-20:])
    found = _SUMMARIES.search(last) if summaries else None
    for _ in found[0].split("\n") if found else ():
        if names.count(names[len(lines) - 1]) == 1:  # One that recurs is a class, or a series.
            lines.pop()
    comments, end = {line for line in remarks if lone[line].startswith("#")}, max(lines, default=0)
    return {line: row for line, row in rows.items() if line <= end and line not in comments}, width


def _filled(row: Row) -> list[str]:
    return [cell for cell in row if cell]


def _numbers(row: Row) -> list[str]:
    return [cell for cell in row[:_SAMPLE] if is_number(cell)]


def _words(row: Row, numeric: list[int]) -> int:
    """Count the words in the columns of numbers."""
    cells = [row[column] for column in numeric if column < len(row)]
    return sum(is_text(cell) and not tables.QUANTITY.fullmatch(cell) for cell in cells)


def _take_header(rows: _Rows, width: int, flat: bool, notes: list[str]) -> tuple[Row, list[Row]]:
    """Remove all that is above the data. Return the header, if one shows, and the rows of it."""
    votes: Counter[int] = Counter()
    for row in islice(filter(_numbers, reversed(rows.values())), 20):
        if 2 * len(row) > width:
            known = [(i, cell) for i, cell in enumerate(row[:_SAMPLE]) if not is_missing(cell)]
            votes.update({i: 1 if is_number(cell) else -1 for i, cell in known})
    numeric = sorted(column for column, vote in votes.items() if vote >= 0)
    if numeric:
        _drop_settings(rows, width, numeric)
    # Names that span several columns leave their row so empty that it looks like a title.
    groups: list[Row] = []
    while len(rows) > 1 and _is_title(rows, width):
        apart, row = _set_apart(rows), rows.pop(min(rows))
        spans = "" in row[row.index(_filled(row)[0]) :] or "Frame#" in row
        groups = [] if apart else groups + [row] * spans
    if not numeric:
        return (), []
    first = rows[min(rows)]
    numbers = sum(is_number(first[column]) for column in numeric if column < len(first))
    heads = _words(first, numeric) > numbers or _is_axis(rows, 0 in numeric, notes)
    if not (heads or (numbers and _continues(rows, numeric, votes, [], flat))):
        return (), []
    levels = [rows.pop(min(rows))]
    while rows and _continues(rows, numeric, votes, levels, flat):
        levels.append(rows.pop(min(rows)))
    if not (header := _fullest(levels + [row for row in groups if "Frame#" in row])):
        levels = (groups + levels)[-8:]
        header = _joined(levels) if len(levels) > 1 else levels[0]
    corner = header[0].removeprefix("#").strip()
    # Above the frames' numbers, pandas and DeepLabCut write the names of the header's rows.
    indexed = header not in levels and all(row[0] for row in levels) and 0 in numeric
    if corner == "coords" or (indexed and corner == levels[-1][0] and not tables.has_role(corner)):
        corner = "frame"
    return (corner, *header[1:]), levels


def _drop_settings(rows: _Rows, width: int, numeric: list[int]) -> None:
    """Drop the rate, units and version that motion capture writes above its header."""

    def is_data(row: Row) -> bool:
        starts = is_number("".join(row[numeric[0] :][:1])) and (len(row) > 1 or width == 1)
        return starts and not _words(row, numeric)

    above = [*takewhile(lambda line: not is_data(rows[line]), rows)]
    while above and (_numbers(rows[above[-1]]) or _words(rows[above[-1]], numeric) < 2):
        above.pop()
    for index, row in reversed([*enumerate(map(rows.__getitem__, above))]):
        fractions = not all(map(str.isdigit, _numbers(row)))
        if is_number(row[0]) or (fractions and _words(row, numeric) > 1):
            for line in above[: index + 1]:
                del rows[line]
            return


def _is_title(rows: _Rows, width: int) -> bool:
    """Tell a title, or a line such as ``Rate,50``, from a header or data, by the rows after it."""
    (filled, after), row = map(_filled, [*rows.values()][:2]), rows[min(rows)]
    if not is_text(filled[0]) or len(_numbers(tuple(filled))) > 1:
        return len(row) == 1 and is_number(row[0]) and width > 2  # A rate, or a count of rows.
    words_follow = all(map(is_text, after[:_SAMPLE]))
    if len(filled) == 1:  # A value that has gone wrong is no header.
        return width > 1 or (words_follow and not re.search(r"^#\S+[!?]$|\d[.,]\d", after[0]))
    apart = _set_apart(rows) and any(map(_numbers, [*rows.values()][2:4]))
    return 2 * len(filled) < width or (words_follow and (len(row) < width or apart))


def _set_apart(rows: _Rows) -> bool:
    lines = [*rows][:3]
    return len(lines) == 3 and lines[1] - lines[0] > lines[2] - lines[1]


def _continues(
    rows: _Rows, numeric: list[int], votes: Counter[int], levels: list[Row], flat: bool
) -> bool:
    """Tell whether the next row belongs to the header. Once all is named, only units do."""
    row, after = ([*rows.values()][:2] * 2)[:2]
    if len(numeric) == 1:  # A lone word may be a value that has gone wrong.
        return _filled(row) == ["-"]
    named = flat or bool(_fullest(levels))
    if _numbers(row):  # Such as the markers' numbers, between their names and their axes.
        whole = all(map(str.isdigit, _numbers(row))) and not row[0][:1].isdigit()
        more = after not in levels and not _numbers(after) and _words(after, numeric) > 1
        return whole and more and not named
    if all(votes[column] >= 0 for column, cell in enumerate(row) if cell):
        return "-" in row[:_SAMPLE] or _words(row, numeric) > 0
    return not named and _words(row, numeric) > 1


def _fullest(levels: list[Row]) -> Row:
    """Return the first row that gives each column a name of its own, or none."""
    named = {column for row in levels for column, cell in enumerate(row) if cell}
    return next((row for row in levels if len({*_filled(row)}) == len(named)), ())


def _joined(levels: list[Row]) -> Row:
    """Name each column by the rows that tell it from the others, as in nose_x."""
    width = max(map(len, levels))
    # TRC files count the markers in X1, Y1, Z1. A name that spans columns is written once.
    rows = [[re.sub(r"^([XYZ]) ?\d+$", r"\1", cell) for cell in row] for row in levels]
    rows = [row + [""] * (width - len(row)) for row in rows]
    spans = [[*accumulate(row, _or_left)] for row in rows]
    # The first columns, such as the frame and the time, belong to no group.
    grouped = [[bool(cell) and span.count(cell) > 1 for cell in span[:_SAMPLE]] for span in spans]
    start = max((row.index(True) for row in grouped if any(row)), default=0)

    def names_by(some: Sequence[int]) -> list[str]:
        return ["_".join(filter(None, (spans[i][c] for i in some))) for c in range(start, width)]

    every = range(len(rows))
    choices = (some for size in every for some in combinations(every, size + 1))
    fewest = max(choices, key=lambda some: len({*names_by(some)}))
    last, order = rows[fewest[-1]], [rows[i] for i in reversed((*every, *fewest))]
    names = [next((row[c] for row in order if row[c]), "") for c in range(start)] + names_by(fewest)
    pairs = zip(last, names, strict=True)
    return tuple(own if tables.has_role(own) and last.count(own) == 1 else n for own, n in pairs)


def _is_axis(rows: _Rows, numbers_first: bool, notes: list[str]) -> bool:
    """Recognise a header of numbers, such as years or the times 0, 1, 2."""
    cells, below = ([row[:_SAMPLE] for row in [*rows.values()][:2]] * 2)[:2]
    first, second = (
        np.array([min(tables.readings(cell).values(), key=abs) for cell in _numbers(row)])
        for row in (cells, below)
    )
    if len(first) < 3 or abs(np.sign(np.diff(first)).sum()) < len(first) - 1:
        return False
    even = tables.rises_evenly(np.sort(first), 3)
    corner = numbers_first and not is_number(cells[0]) and (even or is_text(cells[0]))
    years = np.isin(first, range(1800, 2101)).all() > np.isin(second, range(1800, 2101)).all()
    if corner or any(map(tables.has_role, cells)) or (years and not is_number(cells[0])):
        return True
    if not tables.rises_evenly(first, 3) or tables.rises_evenly(second, 3):
        return False
    counts = first[0] in (0, 1) and first[1] == first[0] + 1
    above_fractions = tables.has_fractions(second) and not tables.has_fractions(first)
    header = bool(years) or sum([counts, above_fractions, len(first) >= 8]) > 1
    if not (counts and first[0] == 0 and above_fractions):  # As pandas writes an array.
        notes.append(
            f"line {min(rows)} rises in even steps, and is read as "
            f"{'the header' if header else 'data'}; a header such as t0, t1, t2 leaves no doubt"
        )
    return header


def _or_left(left: str, cell: str) -> str:
    return cell or left
