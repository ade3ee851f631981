"""A set of named time series, which may differ in length."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter1d

from flowkit_examples.errors import InputError

MIN_LENGTH = 4
MAX_CHANNELS = 256
MAX_VALUES = 100_000_000
_LARGEST = 1e30  # Leaves float32 room for sums.


@dataclass(frozen=True)
class Series:
    """Each of ``values`` is ``(channels, length)``, with NaN in its gaps."""

    names: list[str]
    values: list[np.ndarray]
    labels: list[str] | None = None

    def __post_init__(self) -> None:
        check_size(sum(values.size for values in self.values))
        for name, values in zip(self.names, self.values, strict=True):
            if len(values) != self.channels or len(values) > MAX_CHANNELS:
                raise InputError(
                    f"expected {min(self.channels, MAX_CHANNELS)} channels in each series, and at "
                    f"most {MAX_CHANNELS}, got {len(values)} in {name}; check it, and --layout"
                )
            known = int((~np.isnan(values)).sum(1).min())
            if known < MIN_LENGTH:
                raise InputError(
                    f"expected at least {MIN_LENGTH} values in each channel, got {known} in series "
                    f"{name}; remove it, or check --layout"
                )
            if (peak := np.nanmax(abs(values))) > _LARGEST:
                raise InputError(
                    f"expected values below {_LARGEST:g}, got {peak:g} in series {name}; "
                    "rescale it, or write NaN for a missing value"
                )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def channels(self) -> int:
        return len(self.values[0])

    @property
    def lengths(self) -> np.ndarray:
        return np.array([values.shape[1] for values in self.values])

    @property
    def classes(self) -> list[str]:
        """The labels' distinct values, with whole numbers in numerical order."""
        return sorted(set(self.labels or ()), key=lambda name: (name.isdecimal() * len(name), name))

    def class_indices(self) -> np.ndarray:
        """Index ``classes``. Without labels, every series is in one class."""
        index = {name: number for number, name in enumerate(self.classes)}
        return np.array([index[label] for label in self.labels] if self.labels else [0] * len(self))

    def select(self, indices: np.ndarray) -> "Series":
        labels = self.labels and [self.labels[index] for index in indices]
        return Series([self.names[i] for i in indices], [self.values[i] for i in indices], labels)

    def resampled(self, length: int) -> np.ndarray:
        """Stretch each series to one length and bridge its gaps, giving float64 ``(N, C, L)``."""
        check_size(len(self) * self.channels * length)
        return np.array([[_resample(row, length) for row in values] for values in self.values])

    def summary(self) -> str:
        shortest, longest = self.lengths.min(), self.lengths.max()
        gaps = sum(int(np.isnan(values).sum()) for values in self.values)
        parts = [
            f"{len(self)} series of {shortest}{f' to {longest}' * int(longest > shortest)} steps",
            f"{self.channels} channel{'s' * (self.channels > 1)}",
            f"{len(self.classes)} class{'es' * (len(self.classes) > 1)}"
            if self.labels
            else "no labels",
        ]
        return ", ".join(parts + [f"{gaps} missing values interpolated"] * (gaps > 0))


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"expected at most {MAX_VALUES:,} values in all, got {values:,}; use fewer series"
        )


def _resample(row: np.ndarray, length: int) -> np.ndarray:
    steps = np.arange(len(row))
    known = ~np.isnan(row)
    row = np.interp(steps, steps[known], row[known])
    # Averaging first keeps a narrow peak from falling between the new steps.
    if len(row) >= 2 * length:
        row = uniform_filter1d(row, math.ceil((len(row) - 1) / (length - 1)) | 1, mode="nearest")
    return np.interp(np.linspace(0, len(row) - 1, length), steps, row)
