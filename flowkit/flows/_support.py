"""Data with bounds or point masses, and its map to the whole line."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowkit.flows._base import Call, Frames, State, real_entries
from flowkit.flows._linear import Standardizing, units

Bounds = str | tuple[float, float]
Supports = Bounds | None | Sequence[Bounds | None]

_SMOOTH, _RESTING, _WHOLE = range(3)
_NAMED = {
    "real": (-math.inf, math.inf, _SMOOTH),
    "positive": (0, math.inf, _SMOOTH),
    "nonnegative": (0, math.inf, _RESTING),
    "counts": (0, math.inf, _WHOLE),
}
_MARGIN = 1e-6  # An interval's end is scored as a value this share of its length inside.


class Cells(NamedTuple):
    """The stretch of the line that each point mass comes from, measured from the value's image."""

    below: Tensor
    above: Tensor
    zero: Tensor
    """Marks the cells that have no lower end."""
    mass: Tensor
    """Marks all the cells."""


class Support(Standardizing):
    r"""Map each feature from its support to the line, by a logarithm, a logit or a square root.

    After a square root, the way back is :math:`\max(u, 0)^2`, which counts then round. So a whole
    cell of the line gives one value. As a layer, it draws :math:`u` evenly from that cell, which
    makes a flow's log-density an estimate of a lower bound on the log-probability.
    """

    table: Tensor
    """Each feature's lower end, upper end and kind."""
    depth: Tensor
    """How far below 0 a zero is drawn."""

    def __init__(self, features: int, support: Supports) -> None:
        super().__init__(features)
        one = support is None or isinstance(support, str) or _is_interval(support)
        self.asked: list[Any] = [support] * features if one else list(support or ())
        if len(self.asked) != features:
            raise ValueError(f"expected one support, or one for each of {features}, got {support}")
        self.register_buffer("table", torch.empty(3, features))
        self.register_buffer("depth", torch.ones(features))
        self._become([bounds or "real" for bounds in self.asked])

    def _become(self, names: list[Any]) -> None:
        for name in names:
            if not (_is_interval(name) and name[0] < name[1]) and name not in list(_NAMED):
                raise ValueError(
                    f"expected a support among {list(_NAMED)}, or (low, high) with low < high, "
                    f"got {name!r}"
                )
        rows = [_NAMED[name] if isinstance(name, str) else (*name, _SMOOTH) for name in names]
        self.table.copy_(self.table.new_tensor(rows).T)
        # Kept in Python as well, so that choosing a path never waits for a device.
        self.names, self.real = names, set(rows) == {_NAMED["real"]}
        self.discrete = any(kind != _SMOOTH for *_, kind in rows)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if prefix + "table" in state_dict:
            names = {row: name for name, row in _NAMED.items()}
            self.asked = [names.get(row, row[:2]) for row in map(tuple, self.table.T.tolist())]
            self._become(self.asked)

    def choose(self, x: Tensor, real: Tensor) -> None:
        """Settle the supports that were left open, and refuse data outside the others."""

        def always(holds: Tensor) -> Tensor:
            return (holds | ~real).flatten(0, 1).all(0)

        # Large floats are all whole, and one constant among other data says nothing.
        whole = always((x >= 0) & (x % 1 == 0) & (x < 0.25 / torch.finfo(x.dtype).eps))
        whole &= whole.all() | ~always(x == x.where(real, -math.inf).amax((0, 1)))
        rests = always(x >= 0) & (((x == 0) & real).sum((0, 1)) > 1)
        found = [
            "counts" if w else "nonnegative" if r else "real"
            for w, r in zip(whole, rests, strict=True)
        ]
        self._become([asked or name for asked, name in zip(self.asked, found, strict=True)])
        if len(strays := (self.outside(x) & real).nonzero()):
            raise ValueError(
                f"expected feature {int(strays[0, 2])} in its support, {self.names[strays[0, 2]]}, "
                f"got {x[tuple(strays[0])]:g}; choose a support that holds all of the data"
            )

    def outside(self, x: Tensor) -> Tensor:
        low, high, kind = self.table
        end = ((x == low) | (x == high)) & (kind == _SMOOTH) & (high - low).isinf()
        return (x < low) | (x > high) | end | ((kind == _WHOLE) & (x % 1 > 0))

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give :math:`u` and each entry's log-derivative. They are finite outside the support."""
        if self.real:
            return x, torch.zeros_like(x)
        low, high, kind = self.table
        span = (high - low).nan_to_num(posinf=1.0)
        above, below = (
            gap.where(~(gap <= 0), _MARGIN * span).where(end.isfinite(), 1.0).log()
            for gap, end in ((x - low, low), (high - x, high))
        )
        u = (above - below).where(low.isfinite() | high.isfinite(), x)
        smooth, root = kind == _SMOOTH, x.where(~(x <= 0), 1.0).sqrt()
        logdets = torch.where(smooth, span.log() - above - below, -(2 * root).log())
        return torch.where(smooth, u, root * (x > 0)), logdets

    def from_line(self, u: Tensor) -> Tensor:
        if self.real:
            return u
        low, high, kind = self.table
        start, stop = low.nan_to_num(neginf=0.0), high.nan_to_num(posinf=0.0)
        most = math.log(torch.finfo(u.dtype).max) - 1
        x = torch.where(low.isinf(), stop - (-u).clamp(max=most).exp(), u)
        x = torch.where(high.isinf(), start + u.clamp(max=most).exp(), x)
        x = torch.where((high - low).isinf(), x, start.lerp(stop, u.sigmoid()))
        x = x.clamp(low.nextafter(high), high.nextafter(low))
        x, square = x.where(low.isfinite() | high.isfinite(), u), u.relu().square()
        whole = square + (square.round() - square).detach()  # The gradient skips the rounding.
        return x.where(kind == _SMOOTH, square.where(kind == _RESTING, whole))

    def cells(self, x: Tensor) -> Cells:
        whole, zero = self.table[2] == _WHOLE, (self.table[2] != _SMOOTH) & (x <= 0)
        count = x.detach().relu()
        # The roots' differences, in a form that a large count does not round away.
        below, above = (
            whole * half / (count.sqrt() + (count + half).abs().sqrt()) for half in (-0.5, 0.5)
        )
        return Cells(below, above, zero, whole | zero)

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        if call.inverse:
            x = self.from_line(x)
            return x, -self.to_line(x)[1].sum(2), ()
        if self._initializing:
            self.choose(x, real := real_entries(x, call))
            self.depth[:] = units(self.to_line(x)[0], real)[1]
        u, logdets = self.to_line(x)
        if self.discrete:
            below, above, zero, mass = self.cells(x)
            below = below.where(~zero, -self.depth)
            u = u + mass * below.lerp(above, torch.rand_like(u))
            logdets = logdets.where(~mass, (above - below).log())
        return u, logdets.masked_fill(self.outside(x), -math.inf).sum(2), ()


def _is_interval(support: Any) -> bool:
    pair = isinstance(support, Sequence) and len(support) == 2
    return pair and all(isinstance(end, Real) for end in support)
