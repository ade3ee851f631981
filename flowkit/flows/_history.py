"""Fixed averages over the recent past of a series that may have missing values.

Time comes first here: a history is ``(W + T, B, D)``, a window of W frames and then a chunk. Beside
each value stands its *gap*: 0 if it was observed, n if it was filled in n frames after the last
observation, and -1 if nothing has been observed yet.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_RECENT = 48  # The frames that the running level and scale reach back.
_CYCLES = 14  # The periods that the season does.
_WEEKS = 4  # The sevens of periods that a season of seasons does, such as an hourly series' week.
_PHASES = 24  # A long period's level is read from no more frames than this.
_LEAST_SCALE = 0.01  # Of the usual step. It bounds the density of a value that repeats exactly.


class Tracks(NamedTuple):
    """A history and its differences. Each pair is terms, and then weights of 0 or 1."""

    values: Tensor
    known: Tensor
    steps: Tensor
    stepped: Tensor
    sizes: Tensor
    """Of observed steps; one across a gap is scaled as a random walk's."""
    measured: Tensor
    gaps: Tensor


def tracks(values: Tensor, gaps: Tensor) -> Tracks:
    """Difference a history. Its first frame has no step, and what stands there is never read."""
    before = gaps.roll(1, 0)
    known, stepped = (gaps >= 0).to(values.dtype), (before >= 0).to(values.dtype)
    steps, measured = (values - values.roll(1, 0)) * stepped, stepped * (gaps == 0)
    sizes = steps.abs() * (measured / (1 + before.abs()).sqrt())
    return Tracks(values, known, steps, stepped, sizes, measured, gaps)


class Summary(NamedTuple):
    """What the past says of each frame: two tensors ``(T, B, D)``, and three ``(K, T, B, D)``."""

    last: Tensor
    scale: Tensor
    levels: Tensor
    """How far each running or seasonal level lies from the last value, in units of the scale."""
    steps: Tensor
    """The latest steps, last first, and those at this phase of earlier periods, likewise."""
    conditions: Tensor
    """Other scales beside that one, the gap, and how much of a past there is."""


class Past(nn.Module):
    """The differences, running levels, running scales and seasonal lags of a series."""

    def __init__(self, period: int | None) -> None:
        super().__init__()
        levels: list[Sequence[int]] = [range(1, n + 1) for n in (4, 12, _RECENT)]
        steps: list[Sequence[int]] = [[1], [2]]
        sizes = [range(1, n + 1) for n in (_RECENT, 12, 3)]
        self.window = max(_RECENT + 1, 7 * _WEEKS * (period or 0) + 3)
        self.season = None
        if period is not None:
            cycles = [range(period, n * period + 1, period) for n in (1, 4, _CYCLES)]
            week, *weeks = (
                range(7 * period, 7 * n * period + 1, 7 * period) for n in (1, 2, _WEEKS)
            )
            levels += [range(1, period + 1, -(-period // _PHASES))]
            levels += [[lag + 1 for lag in row] for row in (week, *cycles, weeks[-1])]
            # The level of all those periods, from frames that fall on many phases.
            strides = itertools.count(-(-_CYCLES * period // _RECENT))
            stride = next(n for n in strides if math.gcd(n, period) == 1)
            levels += [range(1, _CYCLES * period + 1, stride)]
            steps += [[lag + shift for lag in row] for row in cycles for shift in (-1, 0, 1, 2)]
            steps += [week]
            steps += [[lag + shift for lag in row] for row in weeks for shift in (-1, 0, 1, 2)]
            sizes += [cycles[-1]]
            self.season = Averages(cycles[-1:], self.window)
        steps += [[lag] for lag in range(3, 13)]
        self.levels = Averages(levels, self.window)
        self.steps = Averages(steps, self.window)
        self.sizes = Averages(sizes, self.window)
        self.moves, self.conditions = len(levels) + len(steps), len(sizes) + 4

    def extend(self, values: Tensor, gaps: Tensor, x: Tensor, seen: Tensor | None) -> Tracks:
        """Add a chunk to a window. Through a gap, the last value moves by the season's steps."""
        if seen is None:
            return tracks(torch.cat([values, x]), torch.cat([gaps, torch.zeros_like(x)]))
        times = torch.arange(1, x.shape[0] + 1, device=x.device)[:, None, None]
        latest = (times * seen).cummax(0).values
        before = gaps[-1].where(latest == 0, 0.0)
        gaps = torch.cat([gaps, (before + (times - latest)).where(before >= 0, -1.0)])
        filled = torch.cat([values[-1:], x]).gather(0, latest)
        if self.season is not None:
            raw, both = torch.cat([values, x]), ((gaps == 0) & (gaps.roll(1, 0) == 0)).to(x.dtype)
            usual = self.season((raw - raw.roll(1, 0)) * both, both)[0][0, :-1]
            drift = torch.cat([torch.zeros_like(x[:1]), usual.where(~seen, 0.0)]).cumsum(0)
            filled = filled + (drift[1:] - drift.gather(0, latest))
        return tracks(torch.cat([values, filled]), gaps)

    def forward(self, history: Tracks, step: Tensor, spread: Tensor) -> Summary:
        """Summarise the past of every frame after the window, and of the one that follows them.

        ``step`` is each feature's usual step, and ``spread`` the scale of a first value.
        """
        last, gap = history.values[self.window - 1 :], history.gaps[self.window - 1 :]
        sizes, measured = self.sizes(history.sizes, history.measured)
        sizes = (sizes / step * measured + 1) / (measured + 1) + _LEAST_SCALE
        scale = torch.where(gap < 0, spread, step * sizes[0] * (1 + gap.abs()).sqrt())
        levels, known = self.levels(history.values, history.known, origin=last)
        steps, _ = self.steps(history.steps, history.stepped)
        conditions = [
            0.5 * sizes[0].log(),
            *(sizes[1:] / sizes[0]).log().unbind(),
            (1 + gap.clamp(min=0)).log(),
            gap.clamp(max=0),
            1 / (1 + measured[0]),
            1 / (1 + known[2 if self.season is None else 7]),
        ]
        return Summary(last, scale, levels / scale, steps / scale, torch.stack(conditions))


class Averages(nn.Module):
    """Means over chosen sets of lags. The cost follows the number of lags, not their reach."""

    rows: Tensor
    kernel: Tensor

    def __init__(self, lag_sets: Sequence[Sequence[int]], window: int) -> None:
        super().__init__()
        self.window = window
        lags = sorted(set().union(*lag_sets))
        kernel = [[float(lag in chosen) for lag in lags] for chosen in lag_sets]
        self.register_buffer("rows", window - torch.tensor(lags), persistent=False)
        self.register_buffer("kernel", torch.tensor(kernel), persistent=False)

    def forward(
        self, terms: Tensor, weights: Tensor, origin: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give the means, which are 0 if empty, and their counts, each ``(K, T + 1, B, D)``.

        Terms without weight must be 0, unless the means are to be measured from an ``origin``.
        """
        frames = terms.shape[0] - self.window + 1
        rows = self.rows[:, None] + torch.arange(frames, device=terms.device)
        terms, weights = (
            part.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            for part in (terms, weights)
        )
        if origin is not None:
            terms = (terms - origin).mul_(weights)
        total, count = (torch.tensordot(self.kernel, part, 1) for part in (terms, weights))
        return total / count.clamp(min=1), count
