"""A flow as a ``torch.distributions`` object."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.utils._pytree import tree_map_only

from flowkit.flows._base import State

if TYPE_CHECKING:
    from flowkit.flows._flow import SequenceFlow


class FlowDistribution(Distribution):
    """A flow with its context and its past bound. It reads the flow's weights at each call.

    An event is ``(frames, D)``, or ``(D,)`` for a single frame without its time axis. ``context``
    and ``state`` have one row for each element of the flattened batch.
    """

    has_rsample = True

    def __init__(
        self,
        flow: "SequenceFlow",
        batch_shape: Sequence[int],
        event_shape: Sequence[int],
        context: Tensor | None,
        state: State | None,
    ) -> None:
        self._flow, self._given = flow, (context, state)
        self._frames = math.prod(event_shape[:-1])
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "FlowDistribution":
        return FlowDistribution(self._flow, batch_shape, self.event_shape, *self._rows(batch_shape))

    def rsample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        shape = (*sample_shape, *self.batch_shape)
        context, state = self._rows(shape)
        x = self._flow.sample(
            self._frames, context, state=state, batch_size=math.prod(shape), generator=generator
        )
        return x.reshape(*shape, *self.event_shape)

    @torch.no_grad()
    def sample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        return self.rsample(sample_shape, generator=generator)

    def log_prob(self, value: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        axes = len(self.event_shape)
        if value.shape[-axes:] != self.event_shape:
            raise ValueError(
                f"expected values that end in the event's shape, {tuple(self.event_shape)}, "
                f"got {tuple(value.shape)}"
            )
        shape = torch.broadcast_shapes(value.shape[:-axes], self.batch_shape)
        x = value.expand(*shape, *self.event_shape)
        x = x.reshape(math.prod(shape), self._frames, self._flow.features)
        if lengths is not None:
            lengths = torch.as_tensor(lengths).expand(shape).reshape(-1)
        context, state = self._rows(shape)
        scores, _ = self._flow._score(*self._flow._prepare(x, context, lengths, state=state), state)
        return scores.sum(1).reshape(shape)

    def _rows(self, shape: Sequence[int]) -> tuple[Tensor | None, State | None]:
        def spread(rows: Tensor) -> Tensor:
            rest = rows.shape[1:]
            rows = rows.reshape(*self.batch_shape, *rest).expand(*shape, *rest)
            return rows.reshape(math.prod(shape), *rest)

        return tree_map_only(Tensor, spread, self._given)
