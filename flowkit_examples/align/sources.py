"""From ``--data`` and the flags that describe it to a set of series."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from flowkit_examples.align.beats import make_beats
from flowkit_examples.align.layouts import NO_LABELS, UCR_NAME, Layout, series_in
from flowkit_examples.align.series import Series, check_size
from flowkit_examples.data.listing import ARRAYS, existing, suffix
from flowkit_examples.data.read.array import stored_arrays
from flowkit_examples.data.read.damage import DECODING_ERRORS, reason
from flowkit_examples.data.read.labels import read_classes
from flowkit_examples.data.read.tables import read_table
from flowkit_examples.data.read.vectors import read_vectors
from flowkit_examples.errors import InputError

BUILT_IN = ("beats",)


@dataclass(frozen=True, kw_only=True)
class Source:
    """The flags that say how to read ``--data``."""

    layout: Layout | None = None
    """Whether time runs along the rows or down the columns. None: tell from the file."""
    labels: Path | None = None
    """A CSV of classes by file name or series name."""
    label_column: str | None = None
    """The column of classes, by name or from 1; none aligns all series together."""
    skip_damaged: bool = False
    """Leave out the damaged files of a folder."""

    def is_default(self) -> bool:
        return all(getattr(self, field.name) == field.default for field in fields(Source))

    def read(self, data: str, *, test: bool = False, length: int | None = None) -> Series:
        """Read the data. Of a source with two splits, ``test`` chooses which."""
        own_column = self.label_column if self.labels is None else NO_LABELS
        if data in BUILT_IN:
            series = make_beats(300, seed=1) if test else make_beats(90, seed=0)
        elif (path := _split(existing(data), test)).is_dir() or suffix(path) in ARRAYS:
            series = self._read_files(path)
        else:
            series = series_in(read_table(path), self.layout, own_column, length)
        if self.label_column == NO_LABELS:
            return replace(series, labels=None)
        if self.labels is not None:
            series = replace(
                series, labels=read_classes(self.labels, series.names, self.label_column)
            )
        if self.label_column is not None and series.labels is None:
            raise InputError(f"{data} holds no classes for --label-column; give them with --labels")
        return series

    def _read_files(self, path: Path) -> Series:
        if path.is_dir() and self.layout == "rows":
            raise InputError(
                "expected a folder's files to have a row for each time step; drop --layout rows"
            )
        axes = None if path.is_dir() else _axes(path, self.layout)
        clips = read_vectors(path, layout=axes, skip_damaged=self.skip_damaged)
        values, total = [], 0
        for clip in clips:
            check_size(total := total + clip.numel())
            values.append(clip.numpy().T)
        names = list(clips.names) if path.is_dir() else [str(row) for row in range(len(values))]
        return Series(names, values)


def has_test_split(data: str) -> bool:
    return data in BUILT_IN or _split(existing(data), True) != _split(existing(data), False)


def _split(path: Path, test: bool) -> Path:
    """Find one file of a UCR set's folder. Any other path stands for itself."""
    files = sorted(path.glob("[!.]*.[tT][sS][vV]")) if path.is_dir() else []
    splits = {match[1].upper(): file for file in files if (match := UCR_NAME.fullmatch(file.stem))}
    return splits["TEST" if test else "TRAIN"] if len(splits) == len(files) == 2 else path


def _axes(path: Path, layout: Layout | None) -> str | None:
    try:
        stored = stored_arrays(path)[0]
    except DECODING_ERRORS as error:
        raise InputError(f"{path} is damaged: {reason(error)}") from error
    if stored.offsets or stored.label or len(stored.shape) not in (2, 3):
        return None
    if len(stored.shape) == 2:
        return "TN" if layout == "columns" else "NT"
    # Series have more steps than channels.
    layout = layout or ("rows" if stored.shape[2] >= stored.shape[1] else "columns")
    return "NDT" if layout == "rows" else "NTD"
