"""What a forecast expects of the next frame, from its past and from the context."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows._conditioners import bounded
from flowkit.flows._errors import Errors, moments
from flowkit.flows._history import Past, Summary, Tracks
from flowkit.flows._linear import units
from flowkit.flows._support import Cells

# An output that sums many units moves faster under Adam than a single weight does. This evens them.
_GAIN = 0.3


class Predictor(nn.Module):
    """The next step and its scale: a linear filter of the past, and a small network's correction.

    The network reads one feature at a time, with shared weights. The LSTM links the features.
    """

    filter_gain = 0.1
    """The filter starts near its best, and a forecast compounds an optimiser's noise in it."""
    steadiness: Tensor
    """The usual step's share in the scale. It is not learned: where values repeat, the likelihood
    would hand it all to the running scale, which is least between jumps and too wide after one."""
    freedom: Tensor
    """The most that the networks may add. It grows with the data, lest they learn that by heart."""

    def __init__(self, features: int, past: Past, remembered: int, hidden: int) -> None:
        super().__init__()
        self.seasonal = past.season is not None
        self.of_feature = nn.Linear(past.moves + past.conditions, hidden, bias=False)
        self.of_memory = nn.Linear(remembered, hidden)
        self.embedding = nn.Parameter(torch.zeros(features, hidden))
        self.output = nn.Parameter(torch.zeros(2, hidden))
        self.direct = nn.Parameter(torch.zeros(2 * features, remembered))
        # The filter's weights and then two biases: those of all features, plus each one's own.
        self.shared = nn.Parameter(torch.zeros(past.moves + 2))
        self.own = nn.Parameter(torch.zeros(features, past.moves + 2))
        self.pull = nn.Parameter(torch.zeros(features))  # Its square draws the level to the centre.
        self.register_buffer("steadiness", torch.zeros(features))
        self.register_buffer("freedom", torch.tensor(math.inf))

    def forward(
        self, past: Summary, remembered: Tensor, widening: Tensor, centre: Tensor
    ) -> tuple[Tensor, Tensor]:
        moves, weights = torch.cat([past.levels, past.steps]), self.shared + self.own
        clipped = moves * (1 + (moves / 3).square()).rsqrt()
        inputs = torch.cat([clipped, past.conditions]).movedim(0, -1)
        hidden = self.of_feature(inputs) + self.of_memory(remembered)[:, :, None] + self.embedding
        direct = F.linear(remembered, self.direct).unflatten(-1, (-1, 2))
        raw = F.linear(F.silu(hidden), _GAIN * self.output) + direct
        moved, wider = (raw * (1 + (raw / self.freedom).square()).rsqrt()).unbind(-1)
        filtered = past.scale * (weights[:, :-2].T[:, None, None] * moves).sum(0)
        filtered = filtered + self.filter_gain * self.pull.square() * (centre - past.last)
        unit = _steadied(past, self.steadiness)
        # The network reads the past in running scales, and answers in them, whatever the level.
        shift = self.filter_gain * filtered + past.scale * moved + unit * weights[:, -2]
        return shift, unit * bounded(wider + weights[:, -1] + widening).exp()

    def initialize(
        self, past: Summary, now: Tracks, cells: Cells, centre: Tensor, step: Tensor, law: Errors
    ) -> None:
        """Fit the filter, the scale and the tails to the measured steps, with no optimiser."""
        count = now.measured.sum((0, 1))

        def mean(terms: Tensor) -> Tensor:
            return (terms * now.measured).sum((0, 1)) / count.clamp(min=1)

        target, way = now.steps / step * now.measured, (centre - past.last) / step
        # A random walk only seems to have a long-run level: it strays far for its steps' size.
        length = count / now.measured.amax(0).sum(0).clamp(min=1)
        returns = length * mean(target.square()) > 50 * mean(way.square())
        returns &= not self.seasonal  # A season's steps hide that, and its lags reach far enough.
        moves = torch.cat([past.levels, past.steps]) * (past.scale / step)
        inputs = torch.cat([moves, (way * returns)[None]]) * now.measured
        # Nearly a regression of the median, so that jumps teach nothing. Among many zeros, the
        # median is 0 whatever the past, so there it is one of the mean.
        discrete = (cells.mass * now.measured).sum((0, 1)) > 0
        softness = torch.where(discrete, 10.0, 0.3).to(step.dtype)
        weights = _regress(inputs, target, softness[:, None], count)
        weights[:, -1].relu_()
        errors = target - (weights.T[:, None, None] * inputs).sum(0)
        sizes = errors.abs() + 1e-3

        # The steadiness that suits Laplace errors best, and the least among equals.
        choices = torch.linspace(0, 1, 11, dtype=step.dtype, device=step.device)
        tried = (_steadied(past, choice) / step for choice in choices)
        losses = torch.stack([mean(sizes / unit).log() + mean(unit.log()) for unit in tried])
        steadiness = choices[(losses.nan_to_num() + 1e-3 * choices[:, None]).argmin(0)]
        unit = _steadied(past, steadiness)
        scale = (math.sqrt(math.pi / 2) * mean(sizes * step / unit)).where(count > 0, 1.0)
        bias = torch.zeros_like(scale)
        # Expectation-maximisation, for the Gaussian that point masses were cut and rounded from.
        for _ in range(30 if discrete.any() else 0):
            score, low, high = (
                ((errors * step + end) / unit - bias) / scale for end in (0, *cells[:2])
            )
            wide = (cells.zero | (high - low > 0.05)) & (high > -20) & ((low < 20) | cells.zero)
            first, second = moments(low.where(~cells.zero, -40.0), high.clamp(max=40))
            first, second = mean(first.where(wide, score)), mean(second.where(wide, score**2))
            bias = bias + discrete * scale * first
            scale = scale * (second - first**2).clamp(min=0.25).sqrt().where(discrete, 1.0)
        self.shared.zero_()
        self.own[:, :-2], self.own[:, -2] = weights[:, :-1] / self.filter_gain, bias
        self.own[:, -1] = law.initialize(
            errors * step / unit, scale.log().clamp(-3, 3), now.measured * ~discrete
        )
        self.pull[:], self.steadiness[:] = weights[:, -1].sqrt() / self.filter_gain, steadiness
        self.freedom.copy_(count.sum().clamp(min=1) / 5000)


def _steadied(past: Summary, steadiness: Tensor) -> Tensor:
    """A geometric mean of the running scale and the usual step."""
    return past.scale * (-2 * steadiness * past.conditions[0]).exp()


def _regress(inputs: Tensor, target: Tensor, softness: Tensor | float, count: Tensor) -> Tensor:
    """Regress ``(T, B, D)`` on ``(K, T, B, D)`` robustly, and keep what the data bears out."""
    inputs, target = inputs.flatten(1, 2).permute(2, 1, 0), target.flatten(0, 1).T
    errors = target
    for _ in range(8):
        precision = 1 / (errors.abs() + softness)
        weighted = inputs.mT * precision[:, None]
        gram = weighted @ inputs
        noise = (precision * errors.square()).sum(1, True) / count.clamp(min=1)[:, None] + 1e-6
        ridge = 10 * noise + 1e-4 * gram.diagonal(dim1=1, dim2=2)
        weights = torch.linalg.solve(gram + ridge.diag_embed(), weighted @ target[..., None])
        errors = target - (inputs @ weights)[..., 0]
    evidence = (weights.mT @ gram @ weights)[:, 0] / noise  # About K, where nothing is predictable.
    return weights[..., 0] * (1 - (2 * inputs.shape[2] / evidence.clamp(min=1)).square()).relu()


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

    def initialize(self, context: Tensor, history: Tracks, step: Tensor, spread: Tensor) -> None:
        """Fit the line to what is new in each observed frame, given the context ``(T, B, C)``.

        That is the step for a random walk, and the value itself for a series with no memory.
        """
        both = (history.gaps == 0) & (history.gaps.roll(1, 0) == 0)
        both, values = both[-len(context) :], history.values[-len(context) - 1 :]
        values = (values - units(values[1:], both)[0]) / step
        now, before = values[1:] * both, values[:-1] * both
        kept = (1 - (now - before).square().sum((0, 1)) / (2 * now.square().sum((0, 1)) + 1)).relu()
        changes = (
            context.movedim(2, 0)[..., None] - kept * context.roll(1, 0).movedim(2, 0)[..., None]
        )
        slopes = _regress(changes * both, now - kept * before, 1.0, both.sum((0, 1)))
        self.output.zero_()
        self.output[: len(step), : context.shape[2]] = slopes * (step / spread)[:, None]
