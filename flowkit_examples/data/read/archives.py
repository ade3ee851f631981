"""The files of the UCR and UEA archives: sktime's .ts, Weka's .arff, and their folders."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.listing import suffix
from flowkit_examples.data.read.delimited import MAX_CELLS, Row, check_limit, read_text
from flowkit_examples.data.read.forms import ARCHIVE_NAME, Form, SeriesSet, scattered, series_in
from flowkit_examples.data.read.labels import classes_of
from flowkit_examples.data.read.tables import NONE, Table
from flowkit_examples.errors import InputError

ARCHIVES = (".ts", ".arff")

_ATTRIBUTE = re.compile(r"""(?i)@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(.*)""")
_Case = tuple[int, list[str], str]
"""A series' line, the text of each of its channels, and its class."""


def train_and_test(folder: Path) -> list[str]:
    """Return the two files of a set's folder, which may have them in several formats, or none."""
    files = sorted(folder.glob("[!.]*")) if folder.is_dir() else []
    for kind in (".tsv", *ARCHIVES):
        alike = [file for file in files if suffix(file) == kind]
        own = [f for f in alike if f.stem.rpartition("_")[0] == folder.absolute().name] or alike
        parts = {m[2].upper(): f.name for f in own if (m := ARCHIVE_NAME.fullmatch(f.stem))}
        if len(parts) == len(own) == 2:
            return [parts["TRAIN"], parts["TEST"]]
    return []


def read_archive(
    path: Path, flags: TableFlags, form: Form | None, notes: list[str], **asked: Any
) -> SeriesSet:
    """Read a .ts or .arff file. What is ``asked`` goes to `series_in`, if the file is a table."""
    text = read_text(path, flags.encoding)
    check_limit(path, text.count(",") + text.count("\n"), MAX_CELLS, "cells")
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1)]
    lines = [(n, line) for n, line in lines if line and line[0] not in "#%"]
    start = next((i for i, (_, line) in enumerate(lines) if line.lower() == "@data"), len(lines))
    head, body = [line for _, line in lines[:start]], lines[start + 1 :]
    if not body:
        raise InputError(f"{path}: expected series after a line @data, got none; check the file")
    if suffix(path) == ".arff":
        return _arff(path, head, body, flags, form, notes, asked)
    if flags.id or flags.columns:
        notes.append("a .ts file has no columns, so --id and --columns are not used")
    tags = {words[0]: words[1:] for words in (line.lower().split() for line in head)}
    stamped, classed, scored = (
        tags.get(tag, [])[:1] == ["true"] for tag in ("@timestamps", "@classlabel", "@targetlabel")
    )
    cases: list[_Case] = []
    for number, line in body:
        # A colon within brackets belongs to a time.
        parts = re.split(r"(?<=\))\s*:", line) if stamped else line.split(":")
        label = parts.pop().strip() if classed or scored else ""
        if not parts or (
            classed and label.lower() not in (tags["@classlabel"][1:] or [label.lower()])
        ):
            raise InputError(
                f"{path}, line {number}: expected values, a colon and a class of @classLabel, got "
                f"{line[-30:]!r} at the end; correct the line or the header"
            )
        cases.append((number, parts, label))
    classes = _classes(path, cases, classed)
    series = _stamped(path, cases, flags, notes) if stamped else _plain(path, cases)
    return replace(series, classes=classes)


def _arff(
    path: Path,
    head: list[str],
    body: list[tuple[int, str]],
    flags: TableFlags,
    form: Form | None,
    notes: list[str],
    asked: dict[str, Any],
) -> SeriesSet:
    # SciPy's reader takes neither strings nor classes outside ASCII, and names no lines.
    outer = re.sub(r"(?ims)(\srelational)\s*$.*?^@end.*?$", r"\1", "\n".join(head))
    kinds = [(name.strip("'\""), kind.lower()) for name, kind in _ATTRIBUTE.findall(outer)]
    rows = [Row(number, _fields(line)) for number, line in body]
    for line, cells in rows:
        if len(cells) != len(kinds) or cells[0].startswith("{"):
            raise InputError(
                f"{path}, line {line}: expected a value for each of {len(kinds)} attributes, got "
                f"{len(cells)}; write them all, with ? for a missing one, and not in sparse form"
            )
    classed = kinds[-1][1].startswith("{")
    for column, (_, kind) in enumerate(kinds):
        if kind.startswith("relational"):
            cases = [(line, cells[column].split("\\n"), cells[-1]) for line, cells in rows]
            classes = _classes(path, cases, classed)
            return replace(_plain(path, cases), classes=classes)
    header, lines = [name for name, _ in kinds], [row.line for row in rows]
    table = Table(path, header, [row.cells for row in rows], lines, notes=notes)
    if classed and flags.label_column in (None, NONE):
        flags = replace(flags, label_column=header[-1])
    form = form or ("rows" if header[0] in ("att0", "att1") else None)
    return series_in(table, flags, form, **asked)


def _fields(line: str) -> list[str]:
    if quote := re.search("['\"]", line):
        # A whole series may be one field, which is longer than the csv module allows.
        pattern = rf"\s*(?:{quote[0]}([^{quote[0]}]*){quote[0]}\s*|([^,]*)),"
        return [(quoted or bare).strip() for quoted, bare in re.findall(pattern, line + ",")]
    return [cell.strip() for cell in line.split(",")]


def _classes(path: Path, cases: Sequence[_Case], classed: bool) -> list[str] | None:
    """Return the classes, once all series are known to have as many channels."""
    for line, parts, _ in cases:
        if len(parts) != len(cases[0][1]):
            raise InputError(
                f"{path}, line {line}: expected {len(cases[0][1])} channels as on line "
                f"{cases[0][0]}, got {len(parts)}; write ? for one that is missing"
            )
    table = Table(path, ["class"], [[case[2]] for case in cases], [case[0] for case in cases])
    return classes_of(table, 0) if classed else None


def _plain(path: Path, cases: Sequence[_Case]) -> SeriesSet:
    width = len(cases[0][1])
    rows = [[cell.strip() for cell in part.split(",")] for _, parts, _ in cases for part in parts]
    table = Table(path, [], rows, [line for line, parts, _ in cases for _ in parts])
    row, step, value = table.numbers(range(table.width))
    values = scattered(table, (len(cases), width), (row // width, row % width, step), value)
    form: Form = "rows" if width == 1 else "long"
    return SeriesSet([str(i) for i in range(len(cases))], values, form=form)


def _stamped(path: Path, cases: Sequence[_Case], flags: TableFlags, notes: list[str]) -> SeriesSet:
    """Read pairs of a time and a value, as a long table."""
    width, lines = len(cases[0][1]), []
    rows: list[list[str]] = []
    for index, (line, parts, _) in enumerate(cases):
        steps: dict[str, list[str]] = {}
        for channel, part in enumerate(parts):
            for pair in re.split(r"\)\s*,", part):
                time, _, value = (cell.strip() for cell in pair.strip("() ").rpartition(","))
                cells = steps.setdefault(time, [str(index), time, *[""] * width])
                if cells[2 + channel] or not time:
                    raise InputError(
                        f"{path}, line {line}: expected pairs (time,value) with each time once, "
                        f"got {pair[:60]!r}; correct it"
                    )
                cells[2 + channel] = value
        rows += steps.values()
        lines += [line] * len(steps)
    header = ["name", "time", *(f"channel {i + 1}" for i in range(width))]
    given = TableFlags(
        id="name", time=NONE if flags.time == NONE else "time", columns=(*header[2:],)
    )
    series = series_in(Table(path, header, rows, lines, notes=notes), given, "long")
    return replace(series, channels=())
