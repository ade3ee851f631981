"""Reading a set of time series from a table, an array, an archive's file, or a folder of them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from flowkit_examples.data.damage import reading
from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.listing import ARRAYS, Listing, PathLike, existing, listed, suffix
from flowkit_examples.data.read.archives import ARCHIVES, read_archive, train_and_test
from flowkit_examples.data.read.array import stored_arrays
from flowkit_examples.data.read.forms import Form, SeriesSet, series_in
from flowkit_examples.data.read.labels import read_classes
from flowkit_examples.data.read.tables import NO_FLAGS, NONE, read_table
from flowkit_examples.data.read.vectors import commonest, data_files, read_vectors, table_among
from flowkit_examples.errors import InputError

__all__ = ["Layout", "SeriesSet", "has_test_split", "read_series"]

Layout = Literal["rows", "columns"]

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
    notes: list[str] = []
    if path.is_dir() or suffix(path) in ARRAYS:
        series = _files(listed(path), own, layout, channels, skip_damaged)
    elif suffix(path) in ARCHIVES:
        series = read_archive(path, own, layout, notes, length=length, wanted=channels)
    else:
        table = read_table(path, flags.encoding)
        series, notes = series_in(table, own, layout, length=length, wanted=channels), table.notes
    for note in notes:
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


def _files(
    found: Listing, flags: TableFlags, layout: Layout | None, channels: Sequence[str], skip: bool
) -> SeriesSet:
    path = found.path
    if path.is_dir() and layout == "rows":
        raise InputError(
            "expected a folder's files to have a row for each time step; drop --layout rows"
        )
    root, names = data_files(found)
    if suffix(names[0]) not in ARRAYS:
        return _tables(root, names, flags, channels, skip)
    axes = None if path.is_dir() else _axes(path, layout)
    clips = read_vectors(Listing(path, root, names), layout=axes, skip_damaged=skip)
    names = clips.names if path.is_dir() else [str(row) for row in range(len(clips))]
    form: Form = "rows" if clips.shape == (1,) else "long"
    return SeriesSet(names, [clip.numpy().T for clip in clips], form=form)


def _tables(
    root: Path, names: list[str], flags: TableFlags, channels: Sequence[str], skip: bool
) -> SeriesSet:
    flags = replace(flags, label_column=flags.label_column or NONE)
    read: dict[str, tuple[SeriesSet, list[str]]] = {}

    def take(name: str, wanted: Sequence[str], width: int = 0) -> None:
        path = root / name
        form: Form | None = None if suffix(name) in ARCHIVES else "long"
        try:
            read[name] = table_among(
                path, flags, form, wanted, trained=bool(channels), vectors=False
            )
            if width not in (0, got := len(read[name][0].values[0])):
                raise InputError(f"{path}: expected {width} channels as in most files, got {got}")
        except InputError as error:
            read.pop(name, None)
            if skip and (read or name != names[-1]):
                return logger.warning("skipped %s", error)
            advice = "; or pass --skip-damaged to leave it out" * (len(names) > 1 and not skip)
            raise InputError(f"{error}{advice}") from error

    for name in names:
        take(name, channels)
    width = Counter(len(series.values[0]) for series, _ in read.values()).most_common(1)[0][0]
    wanted = commonest(s.channels for s, _ in read.values() if len(s.values[0]) == width)
    for name, (series, _) in list(read.items()):
        if series.channels not in (wanted, ()) or len(series.values[0]) != width:
            take(name, channels or wanted, width)
    noted = Counter(note for _, notes in read.values() for note in notes)
    for name, (_, notes) in read.items():
        for note in notes:
            if count := noted.pop(note, 0):
                logger.warning(
                    "%s%s: %s", root / name, f" and {count - 1} more" * (count > 1), note
                )
    sets = {name: series for name, (series, _) in read.items()}
    every = sets.values()
    return SeriesSet(
        [f"{file}[{n}]" if len(s.names) > 1 else file for file, s in sets.items() for n in s.names],
        [values for s in every for values in s.values],
        [c for s in every for c in s.classes or ()] if all(s.classes for s in every) else None,
        wanted,
        [t for s in every for t in s.times or ()] if all(s.times for s in every) else None,
        "long",
        next(iter(every)).titles,
    )


def _axes(path: Path, layout: Layout | None) -> str | None:
    with reading(path):
        stored = stored_arrays(path)[0]
    if stored.offsets or stored.label or len(stored.shape) not in (2, 3):
        return None
    if len(stored.shape) == 2:
        return "TN" if layout == "columns" else "NT"
    # Series have more steps than channels.
    layout = layout or ("rows" if stored.shape[2] >= stored.shape[1] else "columns")
    return "NDT" if layout == "rows" else "NTD"
