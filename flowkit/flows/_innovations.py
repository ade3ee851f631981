"""The layer of a forecast: from a series to its surprises, and back one frame at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit.flows._base import Call, Frames, State, observed_only, real_entries
from flowkit.flows._checks import check_state_shapes
from flowkit.flows._conditioners import Memory, keep_rows
from flowkit.flows._errors import Errors, Law
from flowkit.flows._history import Past, Summary, Tracks, tracks
from flowkit.flows._linear import Standardizing, units
from flowkit.flows._predictor import Covariates, Predictor
from flowkit.flows._stored import complete_window
from flowkit.flows._support import Support

# A Gaussian's deviation over its mean size. Draws no wider cannot feed the running scale's growth.
_SUSTAINED = math.sqrt(math.pi / 2)
_WARM = 16  # The frames that the LSTM reads of a recalled past.


class Innovations(Standardizing):
    r"""Subtract from each value what its past and the context predict, and whiten the errors.

    The state is a window of the series, on the line and less the context's effect, then its gaps,
    and the LSTM's pair.
    """

    centre: Tensor
    spread: Tensor
    step: Tensor
    widest: Tensor
    context_centre: Tensor
    context_spread: Tensor

    def __init__(
        self,
        features: int,
        context_features: int,
        period: int | None,
        hidden: int,
        support: Support,
    ) -> None:
        super().__init__(features, context_features)
        self.support, self.past = support, Past(period)
        remembered = (hidden + 1) // 2
        self.memory = Memory(features, remembered)
        self.predictor = Predictor(features, self.past, remembered, hidden)
        self.covariates = (
            Covariates(features, context_features, hidden) if context_features else None
        )
        self.errors = Errors(features)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.register_buffer("step", torch.ones(features))
        self.register_buffer("widest", torch.full((features,), math.inf))
        self.register_buffer("context_centre", torch.zeros(context_features))
        self.register_buffer("context_spread", torch.ones(context_features))

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        if self._initializing:
            self._take_units(x, call)
        state = self._start(x, state)
        if x.shape[1] == 0:
            return x, x.sum(2), state
        with torch.autocast(x.device.type, enabled=False):
            effects = self._effects(x, call)
            if not call.inverse:
                return self._surprises(x, *effects, call, state)
            x, logdet, after = self._roll_out(x, *effects, state)
            if call.mask is not None and call.keep_state:
                after = self._surprises(x, *effects, call, state)[2]
            return x, logdet, after

    def _effects(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Give the context's shift of each value, and its term of the log-scale."""
        if self.covariates is None or call.context is None:
            return torch.zeros_like(x), torch.zeros_like(x)
        context = call.context if call.context.ndim == 3 else call.context[:, None]
        offset, widening = self.covariates((context - self.context_centre) / self.context_spread)
        return (self.spread * offset).expand_as(x), widening.expand_as(x)

    def _predict(self, past: Summary, remembered: Tensor, widening: Tensor) -> list[Tensor]:
        """Give the expected step, its scale, and the widest that its distribution may be."""
        shift, scale = self.predictor(past, remembered, widening, self.centre)
        return [
            _flip(part) for part in (shift, scale, self.widest.maximum(_SUSTAINED * past.scale))
        ]

    def _surprises(
        self, x: Tensor, offset: Tensor, widening: Tensor, call: Call, state: State
    ) -> Frames:
        u = self.support.to_line(x)[0] - offset
        history = self._history(u, call.observed, state)
        past = self.past(Tracks(*(track[:-1] for track in history)), self.step, self.spread)
        remembered, recurrent = self.memory(_flip(past.steps[0].asinh()), call, state[2:])
        shift, *scales = self._predict(past, _flip(remembered), _flip(widening))
        error = observed_only(u - _flip(past.last) - shift, call)
        y, logdets = self._whiten(x, error, scales, call.observed)
        window = [_flip(track) for track in (history.values, history.gaps)]
        if call.mask is None:
            window = [track[:, -self.past.window :].clone() for track in window]
        else:
            rows = call.mask.sum(1)[:, None] + torch.arange(self.past.window, device=u.device)
            window = [track.gather(1, rows[..., None].expand_as(state[0])) for track in window]
        return y, observed_only(logdets, call).sum(2), (*window, *recurrent)

    def recall(self, x: Tensor, call: Call) -> State:
        """Give the state after whole rows, with an LSTM that has read only their last frames."""
        start, window = self._start(x, None), self.past.window
        u = self.support.to_line(x)[0] - self._effects(x, call)[0]
        history = self._history(u, call.observed, start)
        recent = Tracks(*(track[-window - _WARM : -1] for track in history))
        steps = self.past(recent, self.step, self.spread).steps[0]
        recurrent = self.memory(_flip(steps.asinh()), call, None)[1]
        recurrent = keep_rows((history.gaps[-1] >= 0).any(1), recurrent, start[2:])
        return _flip(history.values[-window:]), _flip(history.gaps[-window:]), *recurrent

    def _whiten(
        self, x: Tensor, error: Tensor, scales: list[Tensor], observed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        cells = self.support.cells(x) if self.support.discrete else None
        y, logdets, mass = self.errors(error, self.errors.law(*scales), cells, observed)
        if self.support.real:
            return y, logdets
        stretch = self.support.to_line(x)[1]
        logdets = logdets + (stretch if mass is None else stretch.where(~mass, 0.0))
        return y, logdets.masked_fill(self.support.outside(x), -math.inf)

    def _roll_out(self, y: Tensor, offset: Tensor, widening: Tensor, state: State) -> Frames:
        history, recurrent = self._history(torch.zeros_like(y), None, state), state[2:]
        history = history._replace(steps=history.steps.clone())  # Autograd holds the original.
        window, frames, law = self.past.window, [], self.errors.law(self.step, self.widest)
        given = zip(*(part.split(1, 1) for part in (y, offset, widening)), strict=True)
        for t, (noise, moved, wider) in enumerate(given):
            now = window + t
            past = self.past(Tracks(*(track[t:now] for track in history)), self.step, self.spread)
            recurrent = self.memory.one_frame(past.steps[0, 0].asinh(), recurrent)
            shift, scale, widest = self._predict(past, recurrent[0][None], _flip(wider))
            expected = _flip(past.last) + shift + moved
            x, u = self._draw(noise, expected, law._replace(scale=scale, widest=widest))
            new = tracks(torch.cat([past.last, _flip(u - moved)]), history.gaps[now - 1 : now + 1])
            history.values[now], history.steps[now] = new.values[1], new.steps[1]
            history.sizes[now] = new.sizes[1]
            frames.append((x, u - expected, scale, widest))
        x, error, *scales = (torch.cat(parts, 1) for parts in zip(*frames, strict=True))
        after = [_flip(track[-window:]).clone() for track in (history.values, history.gaps)]
        return x, -self._whiten(x, error, scales, None)[1].sum(2), (*after, *recurrent)

    def _draw(self, noise: Tensor, expected: Tensor, law: Law) -> tuple[Tensor, Tensor]:
        """Give one frame, and its image on the line.

        A feature depends on how those before it were rounded, so each pass settles one more.
        """
        score = F.linear(noise, law.colour)
        for left in reversed(range(noise.shape[2] if self.support.discrete else 1)):
            x = self.support.from_line(expected + self.errors.from_score(score, law))
            u = self.support.to_line(x)[0]
            if left:
                settled = self.errors.in_cells(u - expected, self.support.cells(x), law)[0]
                score = (noise - F.linear(settled, law.whiten.tril(-1))) / law.whiten.diagonal()
        return x, u

    def _history(self, u: Tensor, observed: Tensor | None, state: State) -> Tracks:
        seen = None if observed is None else _flip(observed)
        return self.past.extend(_flip(state[0]), _flip(state[1]), _flip(u), seen)

    def _start(self, x: Tensor, state: State | None) -> State:
        shape = (x.shape[0], self.past.window, x.shape[2])
        if state is None:
            return self.centre.expand(shape), x.new_full(shape, -1.0), *self.memory.start(x, None)
        window = [complete_window(part, shape[1]) for part in state[:2]]
        check_state_shapes(window, shape, shape)
        return *window, *self.memory.start(x, state[2:])

    def _take_units(self, x: Tensor, call: Call) -> None:
        real = real_entries(x, call)
        if not real.any(1).any(0).all():
            absent = (~real.any(1).any(0)).nonzero().flatten().tolist()
            raise ValueError(
                f"expected an observed value of every feature, got none of {absent}; "
                "initialize from more data, or leave those features out"
            )
        self.support.choose(x, real)
        u = self.support.to_line(x)[0]
        self.centre[:], self.spread[:] = units(u, real)
        history = self._measure(u, real)
        if call.context is not None and self.covariates is not None:
            context = call.context if call.context.ndim == 3 else call.context[:, None]
            context = context.expand(-1, x.shape[1], -1)
            self.context_centre[:], self.context_spread[:] = units(context, real.any(2, True))
            context = (context - self.context_centre) / self.context_spread
            self.covariates.initialize(_flip(context), history, self.step, self.spread)
            history = self._measure(u - self._effects(x, call)[0], real)
        past = self.past(Tracks(*(track[:-1] for track in history)), self.step, self.spread)
        now = Tracks(*(track[self.past.window :] for track in history))
        self.predictor.initialize(
            past, now, self.support.cells(_flip(x)), self.centre, self.step, self.errors
        )

    def _measure(self, u: Tensor, real: Tensor) -> Tracks:
        """Take the usual step, and a limit on the errors that holds the largest step."""
        history = self._history(u, real, self._start(u, None))
        step, deviation = units(history.sizes[1:], history.measured[1:] > 0)
        self.step[:] = step.where(step > 0, self.spread)
        self.widest[:] = (history.sizes.amax((0, 1)) / 3).maximum(2 * (self.step + deviation))
        return history


def _flip(x: Tensor) -> Tensor:
    """Exchange the batch and time axes."""
    return x.transpose(0, 1)
