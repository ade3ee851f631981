"""Reading a set of time series from a table, an array, an archive's file, or a folder of them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from flowkit_examples.data.damage import Findings, reading
from flowkit_examples.data.flags import NO_FLAGS, NONE, TableFlags
from flowkit_examples.data.listing import ARRAYS, Listing, PathLike, existing, listed, suffix
from flowkit_examples.data.read.archives import train_and_test
from flowkit_examples.data.read.array import stored_arrays
from flowkit_examples.data.read.columns import Form, Request
from flowkit_examples.data.read.forms import SeriesSet
from flowkit_examples.data.read.labels import read_classes
from flowkit_examples.data.read.vectors import Tables, data_files, read_file, read_vectors
from flowkit_examples.errors import InputError

Layout = Literal["rows", "columns", "NT", "NDT", "TN", "TD", "NTD"]
"""Time runs along the rows if T is the last axis, and otherwise down the columns."""

logger = logging.getLogger(__name__)


def read_series(
    path: PathLike,
    flags: TableFlags = NO_FLAGS,
    *,
    layout: Layout | None = None,
    labels: PathLike | None = None,
    test: bool = False,
    length: int | None = None,
    channels: Sequence[str] = (),
    skip_damaged: bool = False,
) -> SeriesSet:
    """Read series that may differ in length.

    Args:
        path: A file or a folder.
        flags: What the user said of the tables.
        layout: Whether time runs along the rows or down the columns.
        labels: A table of classes by name, or ``"folders"``.
        test: Of an archive's folder, read the test file and not the training one.
        length: The length of a run's series, which settles what a table leaves open.
        channels: The names of a run's channels, which a table with a header must have.
        skip_damaged: Leave out the damaged files of a folder.
    """
    path = existing(path)
    if pair := train_and_test(path):
        path /= pair[test]
    own = replace(flags, label_column=NONE) if labels else flags
    form: Form | None = layout and ("rows" if layout in ("rows", "NT", "NDT") else "columns")
    request = Request(own, form, length=length, wanted=channels)
    if path.is_dir():
        series = _folder(path, request, skip_damaged)
    elif suffix(path) in ARRAYS:
        series = _arrays(listed(path), _axes(path, form), skip_damaged)
    else:
        series = read_file(path, request)
    for note in series.notes:
        logger.warning("%s: %s", path, note)
    if flags.label_column == NONE:
        return replace(series, classes=None)
    if labels:
        return replace(series, classes=read_classes(labels, series.names, flags=flags))
    if flags.label_column and series.classes is None:
        raise InputError(f"{path} holds no classes for --label-column; give them with --labels")
    return series


def has_test_split(path: PathLike) -> bool:
    return bool(train_and_test(existing(path)))


def _folder(path: Path, request: Request, skip: bool) -> SeriesSet:
    if request.form == "rows":
        raise InputError("expected a folder's files to have a row for each step; drop --layout")
    root, names = data_files(listed(path), request.flags.encoding)
    if suffix(names[0]) in ARRAYS:
        return _arrays(Listing(path, root, names), None, skip)
    flags = replace(request.flags, label_column=request.flags.label_column or NONE)
    reader = Tables(root, names, Request(flags, "long", wanted=request.wanted), held=len(names))
    findings = Findings()
    headers = findings.gather(names, reader.probe)
    findings.check(root, names, skip)
    plan = reader.plan(headers)
    sets = findings.gather(headers, lambda name: reader.matched(name, plan))
    findings.notes = {name: [*own.notes] for name, own in sets.items()}
    findings.report(root, names, skip)
    every = list(sets.values())
    return SeriesSet(
        [f"{file}[{n}]" if len(s.names) > 1 else file for file, s in sets.items() for n in s.names],
        [values for s in every for values in s.values],
        [c for s in every for c in s.classes or ()] if all(s.classes for s in every) else None,
        tuple(plan["columns"]),
        [t for s in every for t in s.times or ()] if all(s.times for s in every) else None,
        "long",
        every[0].titles,
    )


def _arrays(found: Listing, axes: str | None, skip: bool) -> SeriesSet:
    clips = read_vectors(found, layout=axes, skip_damaged=skip)
    names = clips.names if found.path.is_dir() else [str(row) for row in range(len(clips))]
    return SeriesSet(names, [clip.numpy().T for clip in clips])


def _axes(path: Path, layout: Form | None) -> str | None:
    with reading(path):
        stored = stored_arrays(path)[0]
    if stored.offsets or stored.label or len(stored.shape) not in (2, 3):
        return None
    if len(stored.shape) == 2:
        return "TN" if layout == "columns" else "NT"
    # Series have more steps than channels.
    layout = layout or ("rows" if stored.shape[2] >= stored.shape[1] else "columns")
    return "NDT" if layout == "rows" else "NTD"
