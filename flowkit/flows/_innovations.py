"""The first layer of a forecast: from a series to its surprises."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit._padding import fill_padding
from flowkit.flows._base import Call, Frames, State, observed_only
from flowkit.flows._checks import check_state_shapes
from flowkit.flows._conditioners import Memory, bounded
from flowkit.flows._history import Past, Summary, Tracks, tracks
from flowkit.flows._linear import Standardizing, units

# An output that sums many units moves faster under Adam than a single weight does. This evens them.
_GAIN = 0.3


class Innovations(Standardizing):
    r"""Subtract from each value what is expected of it, and divide by the expected error.

    .. math:: u_t = x_t - r(c_t), \qquad y_t = \frac{u_t - u_{t-1} - \sigma_t m_t}{\sigma_t e^{s_t}}

    The running scale :math:`\sigma_t` comes from the past of :math:`u`, and so do :math:`m_t` and
    :math:`s_t`; the latter also reads the context. With zero weights this is a random walk.

    The state is a window of :math:`u`, its gaps, and the LSTM's pair.
    """

    centre: Tensor
    spread: Tensor
    step: Tensor
    context_centre: Tensor
    context_spread: Tensor

    def __init__(
        self, features: int, context_features: int, period: int | None, hidden: int
    ) -> None:
        super().__init__(features, context_features)
        self.past = Past(period)
        remembered = (hidden + 1) // 2
        self.memory = Memory(features, remembered)
        self.predictor = Predictor(features, self.past, remembered, hidden)
        self.covariates = (
            Covariates(features, context_features, hidden) if context_features else None
        )
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.register_buffer("step", torch.ones(features))
        self.register_buffer("context_centre", torch.zeros(context_features))
        self.register_buffer("context_spread", torch.ones(context_features))

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        if self._initializing:
            self._take_units(x, call)
        state = self._start(x, state)
        if x.shape[1] == 0:
            return x, x.sum(2), state
        with torch.autocast(x.device.type, enabled=False):
            offset, widening = self._effects(x, call)
            if not call.inverse:
                return self._surprises(x - offset, widening, call, state)
            u, logdet, after = self._roll_out(x, widening, state)
            if call.mask is not None and call.keep_state:
                after = self._surprises(u, widening, call, state)[2]
            return u + offset, logdet, after

    def _effects(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Give the context's shift of each value, and its term of the log-scale."""
        if self.covariates is None or call.context is None:
            return x.new_zeros(()), torch.zeros_like(x)
        context = call.context if call.context.ndim == 3 else call.context[:, None]
        offset, widening = self.covariates((context - self.context_centre) / self.context_spread)
        return self.spread * offset, widening.expand_as(x)

    def _surprises(self, u: Tensor, widening: Tensor, call: Call, state: State) -> Frames:
        history = self._history(u, call.observed, state)
        past = self.past(Tracks(*(track[:-1] for track in history)), self.step, self.spread)
        remembered, recurrent = self.memory(_flip(past.steps[0].asinh()), call, state[2:])
        shift, scale = self.predictor(past, _flip(remembered), _flip(widening))
        y = observed_only(u - _flip(past.last) - _flip(shift), call) / _flip(scale)
        window = [_flip(track) for track in (history.values, history.gaps)]
        if call.mask is None:
            window = [track[:, -self.past.window :].clone() for track in window]
        else:
            rows = call.mask.sum(1)[:, None] + torch.arange(self.past.window, device=u.device)
            window = [track.gather(1, rows[..., None].expand_as(state[0])) for track in window]
        return y, -observed_only(_flip(scale).log(), call).sum(2), (*window, *recurrent)

    def _roll_out(self, y: Tensor, widening: Tensor, state: State) -> Frames:
        history, recurrent = self._history(torch.zeros_like(y), None, state), state[2:]
        history = history._replace(steps=history.steps.clone())  # Autograd holds the original.
        window, logdets = self.past.window, []
        for t, (noise, wider) in enumerate(zip(y.unbind(1), widening.unbind(1), strict=True)):
            now = window + t
            past = self.past(Tracks(*(track[t:now] for track in history)), self.step, self.spread)
            recurrent = self.memory.one_frame(past.steps[0, 0].asinh(), recurrent)
            shift, scale = self.predictor(past, recurrent[0][None], wider)
            pair = torch.cat([past.last, past.last + (shift + scale * noise)])
            new = tracks(pair, history.gaps[now - 1 : now + 1])
            history.values[now], history.steps[now] = new.values[1], new.steps[1]
            history.sizes[now] = new.sizes[1]
            logdets.append(scale[0].log().sum(1))
        after = [_flip(track[-window:]).clone() for track in (history.values, history.gaps)]
        return _flip(history.values[window:]), torch.stack(logdets, 1), (*after, *recurrent)

    def _history(self, u: Tensor, observed: Tensor | None, state: State) -> Tracks:
        seen = None if observed is None else _flip(observed)
        return self.past.extend(_flip(state[0]), _flip(state[1]), _flip(u), seen)

    def _start(self, x: Tensor, state: State | None) -> State:
        shape = (x.shape[0], self.past.window, x.shape[2])
        if state is None:
            return self.centre.expand(shape), x.new_full(shape, -1.0), *self.memory.start(x, None)
        check_state_shapes(state[:2], shape, shape)
        return *state[:2], *self.memory.start(x, state[2:])

    def _take_units(self, x: Tensor, call: Call) -> None:
        real = torch.ones_like(x, dtype=torch.bool) if call.observed is None else call.observed
        real = fill_padding(real, call.mask, False)
        if not real.any(1).any(0).all():
            absent = (~real.any(1).any(0)).nonzero().flatten().tolist()
            raise ValueError(
                f"expected an observed value of every feature, got none of {absent}; "
                "initialize from more data, or leave those features out"
            )
        self.centre[:], self.spread[:] = units(x, real)
        history = self._history(x, real, self._start(x, None))
        step = units(history.sizes[1:], history.measured[1:] > 0)[0]
        self.step[:] = step.where(step > 0, self.spread)
        if call.context is not None and self.context_features:
            context = call.context if call.context.ndim == 3 else call.context[:, None]
            context = context.expand(-1, x.shape[1], -1)
            self.context_centre[:], self.context_spread[:] = units(context, real.any(2, True))


class Predictor(nn.Module):
    """The next step and its scale: a linear filter of the past, and a small network's correction.

    The network reads one feature at a time, with shared weights. The LSTM links the features.
    """

    def __init__(self, features: int, past: Past, remembered: int, hidden: int) -> None:
        super().__init__()
        self.of_feature = nn.Linear(past.moves + past.conditions, hidden, bias=False)
        self.of_memory = nn.Linear(remembered, hidden)
        self.embedding = nn.Parameter(torch.zeros(features, hidden))
        self.output = nn.Parameter(torch.zeros(2, hidden))
        self.direct = nn.Parameter(torch.zeros(2 * features, remembered))
        # The filter's weights and then two biases: those of all features, plus each one's own.
        self.shared = nn.Parameter(torch.zeros(past.moves + 2))
        self.own = nn.Parameter(torch.zeros(features, past.moves + 2))

    def forward(self, past: Summary, remembered: Tensor, widening: Tensor) -> tuple[Tensor, Tensor]:
        moves, weights = torch.cat([past.levels, past.steps]), self.shared + self.own
        clipped = moves * (1 + (moves / 3).square()).rsqrt()
        inputs = torch.cat([clipped, past.conditions]).movedim(0, -1)
        hidden = self.of_feature(inputs) + self.of_memory(remembered)[:, :, None] + self.embedding
        direct = F.linear(remembered, self.direct).unflatten(-1, (-1, 2))
        raw = F.linear(F.silu(hidden), _GAIN * self.output) + direct + weights[:, -2:]
        shift = raw[..., 0] + (weights[:, :-2].T[:, None, None] * moves).sum(0)
        return past.scale * shift, past.scale * bounded(raw[..., 1] + widening).exp()


class Covariates(nn.Module):
    """A regression of each feature's level and log-scale on the context: a line plus an MLP.

    It acts on levels. Effects on steps would add up over a forecast, and their errors with them.
    """

    def __init__(self, features: int, context_features: int, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(context_features, hidden)
        self.output = nn.Parameter(torch.zeros(2 * features, context_features + hidden))

    def forward(self, context: Tensor) -> tuple[Tensor, ...]:
        inputs = torch.cat([context, _GAIN * F.silu(self.hidden(context))], -1)
        return F.linear(inputs, self.output).chunk(2, -1)


def _flip(x: Tensor) -> Tensor:
    """Exchange the batch and time axes."""
    return x.transpose(0, 1)
