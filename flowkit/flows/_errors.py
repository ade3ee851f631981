"""From a forecast's errors, which are heavy-tailed and correlated, to white noise."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.special import log_ndtr

from flowkit.flows._base import Call, Frames, Layer, State
from flowkit.flows._checks import is_exporting
from flowkit.flows._conditioners import MAX_LOG_SCALE, bounded
from flowkit.flows._support import Cells

# These weights are few and have far to go, so each step of the optimiser counts for more.
_GAIN = 2.0
_MAX_LOG_POWER = 1.2  # A draw grows at most as the 3.3rd power of its noise.
_NARROW = 1e-3  # A narrower cell's probability is its density: its ends' difference would round.


class Tails(Layer):
    r"""Give each feature's tails a weight of their own (Jones and Pewsey 2009).

    .. math:: y = \sinh(\delta \operatorname{arsinh} x)
    """

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.log_power = nn.Parameter(torch.zeros(features))

    def bend(self, x: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        log_power = bounded(_GAIN * self.log_power, _MAX_LOG_POWER)
        log_power = -log_power if inverse else log_power
        before = x.asinh()
        after = before * log_power.exp()
        return after.sinh(), log_power + after.logaddexp(-after) - before.logaddexp(-before)

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        y, logdets = self.bend(x, call.inverse)
        return y, logdets.sum(2), ()


class Law(NamedTuple):
    """The distribution of a frame's errors."""

    scale: Tensor
    widest: Tensor
    """No quantile lies farther out than that of a Gaussian with this deviation."""
    whiten: Tensor
    colour: Tensor


class Errors(nn.Module):
    r"""A Gaussian copula: each error gets a normal score :math:`e`, and :math:`y = W e`.

    :math:`W` is lower triangular, so each feature is Gaussian given those before it. A point mass
    gets that Gaussian's probability of its cell, and later features read one score inside the cell.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.tails = Tails(features)
        self.factor = nn.Parameter(torch.zeros(features, features))

    def initialize(self, errors: Tensor, log_scale: Tensor, weights: Tensor) -> Tensor:
        """Choose the likeliest of a few tails for ``(T, B, D)``, and give the log-scale to match.

        Under Gaussian tails, the first steps of training would widen every forecast for rare jumps.
        """
        count, found = weights.sum((0, 1)), []
        share = weights / count.clamp(min=1)
        for power, lower in itertools.product((0, -0.1, -0.25, -0.5, -1), (0, 1, 2, 4)):
            self.tails.log_power.fill_(power)
            narrowed = bounded(log_scale - lower)
            score, logdets = self.tails.bend(errors / narrowed.exp(), inverse=False)
            variance = (share * score.square()).sum((0, 1)).where(count > 0, 1.0)
            log_gain = -variance.log().clamp(-2, 3) / 2
            loss = (
                variance * (2 * log_gain).exp() / 2
                - log_gain
                - (share * (logdets - narrowed)).sum((0, 1))
            )
            loss = loss + 1e-3 * lower + 2 * bool(power) / count.clamp(min=1)
            found.append(torch.stack([loss, 0 * loss + power, log_gain, log_scale - lower]))
        table = torch.stack(found)
        best = table.gather(0, table[:, 0].argmin(0).expand(1, 4, -1))[0]
        _, self.tails.log_power[:], log_gain, log_scale = best
        self.factor[:] = (MAX_LOG_SCALE * (log_gain / MAX_LOG_SCALE).atanh() / _GAIN).diag()
        return log_scale

    def law(self, scale: Tensor, widest: Tensor) -> Law:
        eye = torch.eye(len(self.factor), dtype=self.factor.dtype, device=self.factor.device)
        gain = _GAIN * min(1.0, 8 / len(eye))  # A wide row's many entries move together.
        diagonal = bounded(_GAIN * self.factor.diagonal()).exp()
        whiten = diagonal[:, None] * (eye + gain * self.factor.tril(-1))
        if not is_exporting():
            colour = torch.linalg.solve_triangular(whiten, eye, upper=False)
            return Law(scale, widest, whiten, colour)
        colour = eye / diagonal  # ONNX has no solver. Newton's steps end exactly on a triangle.
        for _ in range((len(eye) - 1).bit_length()):
            colour = 2 * colour - colour @ whiten @ colour
        return Law(scale, widest, whiten, colour)

    def to_score(self, error: Tensor, law: Law) -> tuple[Tensor, Tensor]:
        score, logdets = self.tails.bend(error / law.scale, inverse=False)
        slope = law.colour.norm(dim=1) / law.widest
        far = (slope * error).abs() > score.abs()
        logdets = torch.where(far, slope.where(far, 1.0).log(), logdets - law.scale.log())
        return torch.where(far, slope * error, score), logdets

    def from_score(self, score: Tensor, law: Law) -> Tensor:
        error = law.scale * self.tails.bend(score, inverse=True)[0]
        slope = law.colour.norm(dim=1) / law.widest
        far = (slope * error).abs() > score.abs()
        return torch.where(far, score / slope.where(far, 1.0), error)

    def in_cells(self, error: Tensor, cells: Cells, law: Law) -> tuple[Tensor, ...]:
        """Give the score that stands for each value, its cell's ends, and where there is a cell."""
        ends = torch.stack([error, error + cells.below, error + cells.above])
        score, low, high = self.to_score(ends, law)[0]
        mass = cells.zero | (cells.mass & (high - low > _NARROW))
        # The midpoint is then near the mean of a normal score below the upper end.
        low = low.where(~cells.zero, -(high.square() + 2.5).sqrt())
        return score.where(~mass, (low + high) / 2), low, high, mass

    def forward(
        self, error: Tensor, law: Law, cells: Cells | None, observed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Give the noise, each entry's log-derivative, and which entries are point masses.

        For those, it is what must be added to the noise's log-density to give their probability.
        """
        score, logdets = self.to_score(error, law)
        if cells is not None:
            score, low, high, mass = self.in_cells(error, cells, law)
        if observed is None:
            y, gain = F.linear(score, law.whiten), law.whiten.diagonal()
        else:  # The factor of the observed entries' covariance marginalises the others exactly.
            both = observed[..., None] & observed[..., None, :]
            eye = torch.eye(error.shape[2], dtype=error.dtype, device=error.device)
            root, _ = torch.linalg.cholesky_ex((law.colour @ law.colour.T).where(both, eye))
            y = torch.linalg.solve_triangular(root, score[..., None], upper=False)[..., 0]
            y, gain = y.where(observed, 0.0), 1 / root.diagonal(dim1=2, dim2=3)
        if cells is None:
            return y, logdets + gain.log(), None
        low, high = y + gain * (low - score), y + gain * (high - score)
        low = low.where(mass & ~cells.zero, high.clamp(max=0) - 20)
        ratio = log_mass(low, high) + 0.5 * (y.square() + math.log(2 * math.pi))
        return y, ratio.where(mass, logdets + gain.log()), mass


def log_mass(low: Tensor, high: Tensor) -> Tensor:
    """Give a standard normal's log-probability of an interval, precisely in either tail."""
    upper, lower = log_ndtr(high.minimum(-low)), log_ndtr(low.minimum(-high))
    return upper + (-(lower - upper).clamp(max=-1e-7).expm1()).log()


def moments(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Give the mean and the mean square of a standard normal within an interval."""
    mass = log_mass(low, high) + 0.5 * math.log(2 * math.pi)
    at_low, at_high = ((-0.5 * end.square() - mass).exp() for end in (low, high))
    return at_low - at_high, 1 + low * at_low - high * at_high
