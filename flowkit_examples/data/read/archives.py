"""The files of the UCR and UEA archives: sktime's .ts, Weka's .arff, and their folders."""

import re
from dataclasses import replace
from pathlib import Path

from flowkit_examples.data.flags import NONE, TableFlags
from flowkit_examples.data.limits import CELLS
from flowkit_examples.data.listing import suffix
from flowkit_examples.data.read.columns import ARCHIVE_NAME, Request
from flowkit_examples.data.read.delimited import read_text
from flowkit_examples.data.read.forms import SeriesSet, scattered, series_in
from flowkit_examples.data.read.table_files import unpacked
from flowkit_examples.data.read.tables import Row, Table
from flowkit_examples.errors import InputError

ARCHIVES = (".ts", ".arff")

_ATTRIBUTE = re.compile(r"""(?i)@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(.*)""")


def train_and_test(folder: Path) -> list[str]:
    """Return the two files of a set's folder, which may have them in several formats, or none."""
    files = sorted(folder.glob("[!.]*")) if folder.is_dir() else []
    for kind in (".tsv", *ARCHIVES, ".txt"):
        alike = [file for file in files if suffix(file) == kind]
        own = [f for f in alike if f.stem.rpartition("_")[0] == folder.absolute().name] or alike
        parts = {m[2].upper(): f.name for f in own if (m := ARCHIVE_NAME.fullmatch(f.stem))}
        if len(parts) == len(own) == 2:
            return [parts["TRAIN"], parts["TEST"]]
    return []


def read_archive(path: Path, request: Request) -> SeriesSet:
    text = read_text(path, request.flags.encoding)
    CELLS.check(path, text.count(",") + text.count("\n"))
    head, *data = re.split(r"(?im)^[ \t]*@data[ \t]*$", text, maxsplit=1)
    lines = enumerate(map(str.strip, "".join(data).split("\n")), head.count("\n") + 1)
    if not (body := {number: line for number, line in lines if line and line[0] not in "#%"}):
        raise InputError(f"{path}: expected series after a line @data, got none; check the file")
    head = re.sub(r"(?m)^\s*[#%].*", "", head)
    return (_arff if suffix(unpacked(path)) == ".arff" else _ts)(path, head, body, request)


def _ts(path: Path, head: str, body: dict[int, str], request: Request) -> SeriesSet:
    tags = {words[0]: words[1:] for words in map(str.split, head.lower().split("\n")) if words}
    stamped, classed, scored = (
        tags.get(tag, [])[:1] == ["true"] for tag in ("@timestamps", "@classlabel", "@targetlabel")
    )
    cases, known = {}, tags["@classlabel"][1:] if classed else []
    for number, line in body.items():
        # A colon within brackets belongs to a time.
        parts = re.split(r"(?<=\))\s*:", line) if stamped else line.split(":")
        label = parts.pop().strip() if classed or scored else ""
        if not parts or (known and label.lower() not in known):
            raise InputError(
                f"{path}, line {number}: expected values, a colon and a class of @classLabel, got "
                f"{line[-30:]!r} at the end; correct the line or the header"
            )
        cases[number] = (label, *parts)
    series = _cases(path, cases, classed, request.flags if stamped else None)
    if request.flags.id or request.flags.columns:
        return replace(
            series, notes=["a .ts file has no columns, so --id and --columns are not used"]
        )
    return series


def _arff(path: Path, head: str, body: dict[int, str], request: Request) -> SeriesSet:
    # SciPy's reader takes neither strings nor classes outside ASCII, and names no lines.
    outer = re.sub(r"(?ims)(\srelational)\s*$.*?^\s*@end.*?$", r"\1", head)
    kinds = [(name.strip("'\""), kind.lower()) for name, kind in _ATTRIBUTE.findall(outer)]
    rows = {line: _fields(text) for line, text in body.items()}
    for line, row in rows.items():
        if len(row) != len(kinds) or row[0].startswith("{"):
            raise InputError(
                f"{path}, line {line}: expected a value for each of {len(kinds)} attributes, got "
                f"{len(row)}; write them all, with ? for a missing one, and not in sparse form"
            )
    classed, flags = kinds[-1][1].startswith("{"), request.flags
    for column, (_, kind) in enumerate(kinds):
        if kind.startswith("relational"):
            cases = {line: (row[-1], *row[column].split("\\n")) for line, row in rows.items()}
            return _cases(path, cases, classed, None)
    table = Table(path, tuple(name for name, _ in kinds), [*rows.values()], [*rows])
    if classed and flags.label_column in (None, NONE):
        flags = replace(flags, label_column=table.header[-1])
    form = request.form or ("rows" if table.header[0] in ("att0", "att1") else None)
    return series_in(table, replace(request, flags=flags, form=form))


def _fields(line: str) -> Row:
    # A whole series may be one field, which is longer than the csv module allows.
    fields = re.findall(r"""\s*(?:'([^']*)'\s*|"([^"]*)"\s*|([^,]*)),""", line + ",")
    return tuple("".join(field).strip() for field in fields)


def _cases(
    path: Path, cases: dict[int, Row], classed: bool, stamped: TableFlags | None
) -> SeriesSet:
    """Read lines that hold a series' class, and then the text of each of its channels."""
    count, width = len(cases), len(cases[min(cases)]) - 1
    for line, row in cases.items():
        if len(row) - 1 != width:
            raise InputError(
                f"{path}, line {line}: expected {width} channels as on line {min(cases)}, got "
                f"{len(row) - 1}; write ? for one that is missing"
            )
    labels = Table(path, (), [row[:1] for row in cases.values()], [*cases])
    names, classes = [str(i) for i in range(count)], labels.classes(0) if classed else None
    if stamped:
        table, time = _by_time(path, cases, width), NONE if stamped.time == NONE else "time"
        flags = TableFlags(id="name", time=time, columns=table.header[2:])
        series = series_in(table, Request(flags, "long"))
        return replace(series, names=names, classes=classes, channels=())
    rows = [tuple(map(str.strip, part.split(","))) for row in cases.values() for part in row[1:]]
    table = Table(path, (), rows, [line for line in cases for _ in range(width)])
    found = table.numbers(range(table.width))
    places = found.row // width, found.row % width, found.column
    values = scattered(table, (count, width), places, found.value)
    return SeriesSet(names, values, classes)


def _by_time(path: Path, cases: dict[int, Row], width: int) -> Table:
    """Turn each channel's pairs of a time and a value into a long table."""
    steps: dict[tuple[int, str], list[str]] = {}
    for line, row in cases.items():
        for channel, part in enumerate(row[1:]):
            for pair in re.split(r"\)\s*,", part):
                time, _, value = (cell.strip() for cell in pair.strip("() ").rpartition(","))
                cells = steps.setdefault((line, time), [""] * width)
                if cells[channel] or not time:
                    raise InputError(
                        f"{path}, line {line}: expected pairs (time,value) with each time "
                        f"once, got {pair[:60]!r}; correct it"
                    )
                cells[channel] = value
    header = ("name", "time", *(f"channel {i + 1}" for i in range(width)))
    rows = [(str(line), time, *cells) for (line, time), cells in steps.items()]
    return Table(path, header, rows, [line for line, _ in steps])
