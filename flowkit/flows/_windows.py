"""What ``fit`` trains on and what it holds out, and a flow's loss on each."""

import math

import torch
from torch import Tensor

from flowkit._padding import frame_mask
from flowkit._random import uniform
from flowkit.flows._base import State
from flowkit.flows._flow import SequenceFlow
from flowkit.flows._forecast import ForecastFlow

_FRAMES, _WINDOW = 1024, 128  # In a batch, and in each of its rows.
_HELD_FRAMES = 16 * _FRAMES  # More would cost more than the steps between validations.
_FORECASTS = 128  # In a batch, of one feature each. A validation has six times as many.
_RECALLED = 2**20  # The values of their pasts at a time, which a long period makes many.
_WEIGHT = 4  # Forecasts that are 1% better are worth 0.04 nats a value.


class Windows:
    """Sequences whose rows are each cut into frames for training and frames for validation."""

    def __init__(
        self,
        flow: SequenceFlow,
        x: Tensor,
        context: Tensor | None,
        lengths: Tensor | None,
        observed: Tensor | None,
        share: float,
        generator: torch.Generator | None,
    ) -> None:
        self.x, call = flow._prepare(x, context, lengths, observed)
        self.flow, self.context, self.observed = flow, call.context, call.observed
        self.generator, ends = generator, frame_mask(x, lengths).sum(1).cpu()
        longest, rows = int(ends.max()), ends.nonzero()[:, 0]
        self.size = min(longest, _WINDOW)
        rows = rows[uniform(rows.shape, ends, generator).argsort()]
        share = min(share, _HELD_FRAMES / max(1, int(ends.sum())))
        if longest == self.size and (len(rows) >= 20 or longest == 1):
            self.cuts = ends.index_fill(0, rows[: math.ceil(share * len(rows))], 0)
        else:
            self.cuts = (ends - (share * ends).round().clamp(min=1).long()).relu()
        if not self.cuts.any():
            raise ValueError(
                f"expected frames to train on and frames to hold out, got {int(ends.sum())} in all"
            )
        self.ends, self.held = ends, (self.cuts < ends).nonzero()[:, 0]
        self.first_crps: Tensor | None = None
        self.reach = flow._reach if isinstance(flow, ForecastFlow) else 0

    def judges_forecasts(self, horizon: int) -> bool:
        """With fewer than 30 to hold out, a flow would only learn its forecasts by heart."""
        values = (self.ends - self.cuts).sum() * self.x.shape[2]
        return self.reach > 0 and 0 < 30 * horizon <= int(values)

    def training(self, horizon: int) -> Tensor:
        """The loss of a batch of windows, each around a random training frame."""
        self.flow.train()
        size = min(self.size, int(self.cuts.max()))
        count = math.ceil(min(_FRAMES, int(self.cuts.sum())) / size)
        rows, frames = _draw(self.cuts, count, self.generator)
        cuts = self.cuts[rows]
        starts = (frames - size // 2).minimum(cuts - size).relu()
        score, values = self._score(rows, starts, starts, cuts.minimum(starts + size))
        loss = -score / values.clamp(min=1)
        if not horizon:
            return loss
        return loss + self._forecasts(0 * self.cuts, self.cuts, _FORECASTS, horizon, self.generator)

    @torch.no_grad()
    def validation(self, horizon: int) -> float:
        """The loss of all held-out frames, each row after a window of its past."""
        self.flow.eval()
        parts = []
        for rows in self.held.split(max(1, _HELD_FRAMES // self.size)):
            cuts = self.cuts[rows]
            parts.append(self._score(rows, (cuts - self.size).relu(), cuts, self.ends[rows]))
        score, values = map(sum, zip(*parts, strict=True))
        if not values:
            raise ValueError("expected values to hold out, got none; cut off the unobserved end")
        loss = float(-score / values)
        if horizon:  # The same noise each time, so that it hardly sways a comparison.
            same = torch.Generator().manual_seed(0)
            loss += float(self._forecasts(self.cuts, self.ends, 6 * _FORECASTS, horizon, same))
        return loss

    def _score(
        self, rows: Tensor, starts: Tensor, firsts: Tensor, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Read from ``starts``, and sum the log-densities and values of ``firsts`` to ``ends``."""
        lengths = ends - starts
        x, context, scored = self._take(rows, starts, int(lengths.max()), firsts, ends)
        ragged = None if lengths.min() == lengths.max() else lengths
        observed = None
        if self.observed is not None:
            observed = self._take(rows, starts, x.shape[1], starts, ends)[2]
        prepared = self.flow._prepare(x, context, ragged, observed)
        scores = self.flow._score(*prepared, self._state(rows, starts))[0]
        return scores.where(scored.any(2), 0.0).sum(), scored.sum()

    def _forecasts(
        self, firsts: Tensor, ends: Tensor, count: int, horizon: int, rng: torch.Generator | None
    ) -> Tensor:
        """The logarithm of each feature's CRPS over its first, of forecasts at random frames."""
        rows, frames = _draw(ends - firsts, math.ceil(count / self.x.shape[2]), rng)
        most = max(1, _RECALLED // (self.reach * self.x.shape[2]))
        places = torch.stack([rows, firsts[rows] + frames, ends[rows]]).split(most, 1)
        total, values = torch.stack([self._crps(place, horizon, rng) for place in places]).sum(0)
        crps = total / values.clamp(min=1)
        self.first_crps = first = crps if self.first_crps is None else self.first_crps
        # Rare counts are often forecast with no error. What began so has nothing to gain.
        shares = (crps / first.where(first > 0, 1.0)).where(first > 0, 1.0)
        return _WEIGHT * shares.clamp(min=1e-3).log().mean()

    def _crps(self, place: Tensor, horizon: int, rng: torch.Generator | None) -> Tensor:
        """Each feature's summed CRPS, from two draws a forecast, above its number of values."""
        rows, starts, ends = place
        x, context, real = self._take(rows, starts, horizon, starts, ends)
        state = self._state(rows, starts)
        one, two = self.flow.sample(horizon, context, state=state, num_samples=2, generator=rng)
        crps = ((one - x).abs() + (two - x).abs() - (one - two).abs()).where(real, 0.0)
        return torch.stack([crps / 2, real]).sum((1, 2))

    def _state(self, rows: Tensor, starts: Tensor) -> State | None:
        """A forecast reads far back, and must learn with the past that it will have in use."""
        if not isinstance(self.flow, ForecastFlow):
            return None
        frames = min(self.reach, int(starts.max()) + 1)
        return self.flow._recall(*self._take(rows, starts - frames, frames, 0 * starts, starts))

    def _take(
        self, rows: Tensor, starts: Tensor, frames: int, firsts: Tensor, ends: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Cut out frames and their context, and mark the values from ``firsts`` to ``ends``."""
        times = starts[:, None] + torch.arange(frames)
        place = rows[:, None], times.clamp(0, self.x.shape[1] - 1)
        x, context = self.x[place], self.context
        if context is not None:
            context = context[place if context.ndim == 3 else rows]
        real = ((times >= firsts[:, None]) & (times < ends[:, None])).to(x.device)[..., None]
        return (
            x,
            context,
            real.expand_as(x) if self.observed is None else real & self.observed[place],
        )


def _draw(lengths: Tensor, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Give the rows and the times of frames that are drawn evenly from all."""
    reached = lengths.cumsum(0)
    frames = (uniform((count,), lengths, generator).double() * reached[-1]).long()
    rows = torch.searchsorted(reached, frames, right=True)
    return rows, frames - (reached - lengths)[rows]
