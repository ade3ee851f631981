"""From ``--data`` to series: read, checked, split, and stretched to one length."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.align.recipe import BUILT_IN, Train
from flowkit_examples.data.damage import DECODING_ERRORS
from flowkit_examples.data.flags import NONE
from flowkit_examples.data.listing import ARRAYS, listed, suffix
from flowkit_examples.data.read.array import stored_arrays
from flowkit_examples.data.read.labels import read_classes
from flowkit_examples.data.read.series import SeriesSet, has_test_split, read_series
from flowkit_examples.data.split import Split
from flowkit_examples.errors import InputError
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.run import Run

MIN_LENGTH, MAX_CHANNELS = 4, 256
MAX_VALUES, MAX_TEMPLATE_VALUES = 100_000_000, 10_000_000
MAX_TRAINING_LENGTH = 1024  # A warp has few cells, so a longer series says no more about it.
_LARGEST = 1e30  # Leaves float32 room for sums.

# Each wave is a Gaussian bump: its centre and width as shares of the beat, and its height.
_WAVES = {
    "plain": [(0.22, 0.03, 0.25), (0.42, 0.018, 1.0), (0.48, 0.018, -0.3), (0.72, 0.045, 0.4)],
    "notched": [(0.22, 0.03, 0.25), (0.40, 0.016, 0.75), (0.47, 0.016, 0.7), (0.72, 0.045, 0.4)],
    "deep": [(0.22, 0.03, 0.25), (0.42, 0.018, 0.75), (0.48, 0.018, -0.6), (0.72, 0.045, 0.3)],
}


@dataclass(frozen=True)
class Data:
    """The series that a run is scored on, and in training those that it learns from."""

    about: str
    test: SeriesSet
    series: SeriesSet
    split: Split
    length: int

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """The series ``(N, C, length)``, and the number of each one's class."""
        values = torch.from_numpy(resampled(self.series.values, self.length)).float()
        return values, torch.from_numpy(class_numbers(self.series))

    def facts(self) -> dict[str, Any]:
        series, checksum = self.series, files.checksum(*reversed(self.tensors))
        names = {"classes": class_names(series), "channels": series.channels}
        return {"series": len(series.names), **names, "checksum": checksum}


def for_training(run: Run[Train]) -> Data:
    flags, known = run.options, run.config()["data"] if run.is_resumed else {}
    series, split = read(flags, channels=known.get("channels", ())), None
    if flags.split or flags.held_out:
        keys = _keys(flags, series) if flags.split else None
        share, contents = flags.held_out, _contents(series)
        split = run.split(series.names, keys, test=share, validation=0, contents=contents)
    rows = split.train.tolist() if split else range(len(series.names))
    length = int(min(np.median([series.values[row].shape[1] for row in rows]), MAX_TRAINING_LENGTH))
    data = _own(flags, series, split, length)
    _check_classes(data)
    return data


def for_scoring(
    flags: Train, length: int, channels: Sequence[str], run: RunFolder, own: bool
) -> Data:
    """Of the run's ``own`` data, or of a copy, take what was held out of its training."""
    series = read(flags, not own, length, channels)
    if own:
        return _own(flags, series, run.stored_split(series.names), length)
    # Row numbers are names too, and say nothing of which series these are in a set of another size.
    may_be_own = len(series.names) == run.config()["data"]["series"]
    split = run.unseen_split([name * may_be_own for name in series.names], _contents(series))
    if len(split.train):
        return _own(flags, series, split, length)
    about = Path(flags.data).name + " (test split)" * _has_two_splits(flags.data)
    return Data(about, series, series, split, length)


def _contents(series: SeriesSet) -> list[int]:
    """A number for each series that only its copies share."""
    # Training flushes denormal numbers to zero, and scoring does not.
    flushed = (np.where(abs(x) < 1e-30, 0, x).astype(np.float32) for x in series.values)
    return [int.from_bytes(hashlib.blake2b(x.tobytes(), digest_size=6).digest()) for x in flushed]


def _own(flags: Train, series: SeriesSet, split: Split | None, length: int) -> Data:
    side, test, split = "the training series", series, split or _whole(series)
    if split.held_out:
        side, test = "held out", select(series, split.test.tolist())
    elif _has_two_splits(flags.data):
        side, test = "test split", read(flags, True, length, series.channels)
    return Data(f"{Path(flags.data).name} ({side})", test, series, split, length)


def _has_two_splits(data: str) -> bool:
    return data in BUILT_IN or has_test_split(data)


def _whole(series: SeriesSet) -> Split:
    rows = torch.arange(len(series.names))
    return Split(rows, rows[:0], rows)


def read(
    flags: Train, test: bool = False, length: int | None = None, channels: Sequence[str] = ()
) -> SeriesSet:
    """Read ``--data``. Of a source with two splits, ``test`` chooses which."""
    labelled_here = flags.labels and (flags.data in BUILT_IN or flags.data.endswith(".npy"))
    if flags.data in BUILT_IN:
        series = make_beats(300, 1) if test else make_beats(90, 0)
    else:
        _check_size(_stored_values(flags.data))
        series = read_series(
            flags.data,
            replace(flags, label_column=NONE) if labelled_here else flags,
            layout=flags.layout,
            labels=flags.labels,
            test=test,
            length=length,
            channels=channels,
            skip_damaged=flags.skip_damaged,
        )
    if flags.label_column == NONE:
        series = replace(series, classes=None)
    elif labelled_here:
        classes = read_classes(str(flags.labels), _keys(flags, series), flags=flags)
        series = replace(series, classes=classes)
    _check_size(sum(values.size for values in series.values))
    for name, values in zip(series.names, series.values, strict=True):
        _check_series(name, values)
    return series


def make_beats(count: int, seed: int) -> SeriesSet:
    """Noisy heartbeat-like curves of three kinds, each played at its own pace."""
    rng, length = np.random.default_rng(seed), 128
    classes = [list(_WAVES)[index % len(_WAVES)] for index in range(count)]
    # The clock integrates a random, positive pace, so these warps are not CPAB's own.
    modes = np.arange(1, 4)[:, None]
    cosines = np.cos(np.pi * modes * np.linspace(0, 1, length)) / modes
    clocks = np.exp(rng.normal(0, 0.3, (count, len(modes))) @ cosines).cumsum(1)
    clocks = (clocks - clocks[:, :1]) / (clocks[:, -1:] - clocks[:, :1])
    values = []
    for clock, name in zip(clocks, classes, strict=True):
        centres, widths, heights = np.transpose(_WAVES[name])
        beat = np.exp(-0.5 * ((clock[:, None] - centres) / widths) ** 2) @ heights
        values.append(beat[None] + rng.normal(0, 0.03, length))
    return SeriesSet([f"beat {index}" for index in range(count)], values, classes)


def _keys(flags: Train, series: SeriesSet) -> list[str]:
    """The names to look up in a table, where an array's row may be ``3`` or ``data.npy[3]``."""
    file = Path(flags.data).name
    return [f"{file}[{name}]" if file.endswith(".npy") else name for name in series.names]


def select(series: SeriesSet, rows: Sequence[int]) -> SeriesSet:
    parts = {name: getattr(series, name) for name in ("names", "values", "classes", "times")}
    chosen: dict[str, Any] = {k: part and [part[row] for row in rows] for k, part in parts.items()}
    return replace(series, **chosen)


def class_names(series: SeriesSet) -> list[str]:
    """The distinct classes, with whole numbers in numerical order."""
    return sorted(set(series.classes or ()), key=lambda name: (name.isdecimal() * len(name), name))


def class_numbers(series: SeriesSet) -> np.ndarray:
    """Index `class_names`. Without labels, every series is in one class."""
    numbers = {name: number for number, name in enumerate(class_names(series))}
    return np.array([numbers[name] for name in series.classes or ()] or [0] * len(series.names))


def resampled(values: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Stretch each series to one length and bridge its gaps, giving float64 ``(N, C, length)``."""
    _check_size(len(values) * len(values[0]) * length)
    return np.array([[_resample(row, length) for row in series] for series in values])


def _resample(row: np.ndarray, length: int) -> np.ndarray:
    steps, known = np.arange(len(row)), ~np.isnan(row)
    row = np.interp(steps, steps[known], row[known])
    # Averaging first keeps a narrow peak from falling between the new steps.
    if len(row) >= 2 * length:
        row = uniform_filter1d(row, math.ceil((len(row) - 1) / (length - 1)) | 1, mode="nearest")
    return np.interp(np.linspace(0, len(row) - 1, length), steps, row)


def summary(series: SeriesSet) -> str:
    lengths = sorted({values.shape[1] for values in series.values})
    channels, classes = len(series.values[0]), len(class_names(series))
    gaps = sum(int(np.isnan(values).sum()) for values in series.values)
    longest = f" to {lengths[-1]}" * (len(lengths) > 1)
    parts = [
        f"{len(series.names)} series of {lengths[0]}{longest} steps",
        f"{channels} channel{'s' * (channels > 1)}",
        f"{classes} class{'es' * (classes > 1)}" if classes else "no labels",
    ]
    return ", ".join(parts + [f"{gaps} missing values interpolated"] * (gaps > 0))


def _stored_values(data: str) -> int:
    """How many values the arrays there hold, by their headers."""
    listing, total = listed(data), 0
    for name in (name for name in listing.names if suffix(name) in ARRAYS):
        with suppress(*DECODING_ERRORS):  # The reader names a damaged file.
            total += sum(math.prod(array.shape) for array in stored_arrays(listing.root / name))
    return total


def _check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"expected at most {MAX_VALUES:,} values in all, got {values:,}; use fewer series"
        )


def _check_series(name: str, values: np.ndarray) -> None:
    if len(values) > MAX_CHANNELS:
        raise InputError(
            f"expected at most {MAX_CHANNELS} channels, got {len(values)} in series {name}; "
            "check --layout, or choose some with --columns"
        )
    if (known := int((~np.isnan(values)).sum(1).min())) < MIN_LENGTH:
        raise InputError(
            f"expected at least {MIN_LENGTH} values in each channel, got {known} in series "
            f"{name}; remove it, or check --layout"
        )
    if (peak := float(np.nanmax(abs(values)))) > _LARGEST:
        raise InputError(
            f"expected values below {_LARGEST:g}, got {peak:g} in series {name}; "
            "rescale it, or write NaN for a missing value"
        )


def _check_classes(data: Data) -> None:
    train = select(data.series, data.split.train.tolist())
    classes, channels = max(len(class_names(train)), 1), len(train.values[0])
    if absent := sorted(
        {*class_names(data.series), *class_names(data.test)} - {*class_names(train)}
    ):
        raise InputError(
            f"expected a training series of every class, got none of {absent[0]!r}; give it one "
            "with --split, or pass --label-column none"
        )
    if classes == len(train.names):
        raise InputError(
            f"expected at least two series of one class to align, got {summary(train)}; "
            "check --layout and --label-column"
        )
    if classes * channels * data.length > MAX_TEMPLATE_VALUES:
        raise InputError(
            f"expected classes × channels × steps of at most {MAX_TEMPLATE_VALUES:,}, got "
            f"{classes} × {channels} × {data.length}; use fewer classes or channels"
        )
