"""Densities over sequences."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._pytree import tree_map_only

from flowkit._padding import at_least_float32, fill_padding
from flowkit._random import standard_normal
from flowkit.flows._affine import RecurrentAutoregressive, RecurrentCoupling
from flowkit.flows._base import Call, SequenceTransform, State, prepare, step
from flowkit.flows._checks import (
    check_context_is_used,
    check_observed,
    check_sequences,
    check_sizes,
    check_temperature,
    state_tensors,
)
from flowkit.flows._compose import Chain, check_sequence_transform
from flowkit.flows._distribution import FlowDistribution
from flowkit.flows._linear import ActNorm, InvertibleLinear, initializing


class SequenceFlow(nn.Module):
    r"""A density over sequences ``(B, T, D)``: a causal transform to standard normal noise.

    .. math:: \log p(x_t \mid x_{<t}, c) = \log \mathcal N(y_t; 0, I)
              + \log\Big|\det \frac{\partial y_t}{\partial x_t}\Big|

    In every method, ``context`` is ``(B, C)`` or ``(B, T, C)``, and ``lengths`` is ``(B,)``.
    Only a :class:`ForecastFlow` takes ``observed``.

    Args:
        transform: From data to noise.
        features: ``D``.

    Example:
        >>> flow = SequenceFlow(RecurrentCoupling(2), features=2)
        >>> flow.log_prob(torch.zeros(2, 5, 2), lengths=torch.tensor([3, 5])).detach()
        tensor([-5.5136, -9.1894])
    """

    context_features: int | None = None
    """Known for the ready-made flows, which refuse a context that they would ignore."""
    _takes_gaps = False
    _origin: Tensor

    def __init__(self, transform: SequenceTransform, features: int) -> None:
        super().__init__()
        check_sequence_transform(transform)
        check_sizes(1, features=features)
        self.transform = transform
        self.features = features
        # It follows .to(), so samples have a dtype and a device even if no layer has weights.
        self.register_buffer("_origin", torch.zeros(()), persistent=False)

    def initialize(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        observed: Tensor | None = None,
    ) -> None:
        """Take the data's units from the real frames. Call it before wrapping in DDP.

        A :class:`ForecastFlow` also takes its support and its limits, and fits its linear parts in
        closed form, so give it all of the training data.
        """
        x, call = self._prepare(x, context, lengths, observed)
        frames = x.shape[:2].numel() if call.mask is None else int(call.mask.sum())
        if not frames or not x.isfinite().all():
            remedy = "; mark missing values with observed=x.isfinite()" * self._takes_gaps
            got = f"NaN or infinity{remedy}" if frames else "no frame"
            raise ValueError(f"expected finite, real frames to initialize from, got {got}")
        if call.context is not None and not call.context.isfinite().all():
            raise ValueError("expected a finite context, got NaN or infinity; fill in its gaps")
        with initializing(self):
            self._exactly(x, call, None)

    def log_prob(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        observed: Tensor | None = None,
    ) -> Tensor:
        """Give each sequence's log-density, ``(B,)``, in nats."""
        return self._score(*self._prepare(x, context, lengths, observed), None)[0].sum(1)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        observed: Tensor | None = None,
    ) -> Tensor:
        """Call :meth:`log_prob`, for wrappers such as DDP and ``torch.compile``."""
        return self.log_prob(x, context, lengths=lengths, observed=observed)

    def frame_log_prob(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        state: State | None = None,
        observed: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Give each frame's log-density given the past, ``(B, T)``, and the state to go on from."""
        x, call = self._prepare(x, context, lengths, observed, state=state, keep_state=True)
        return self._score(x, call, state)

    def encode(
        self, x: Tensor, context: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        """Map data to noise, ``(B, T, D)``. Autocast is off, so that :meth:`decode` undoes it."""
        return self._exactly(*self._prepare(x, context, lengths), None)

    def decode(
        self, noise: Tensor, context: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        """Map noise to data, ``(B, T, D)``, with autocast off."""
        return self._exactly(*self._prepare(noise, context, lengths, inverse=True), None)

    def sample(
        self,
        frames: int,
        context: Tensor | None = None,
        *,
        state: State | None = None,
        batch_size: int | None = None,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        temperature: float | Tensor = 1.0,
    ) -> Tensor:
        """Draw ``(B, frames, D)``, or ``(num_samples, B, frames, D)``. Gradients pass through.

        Args:
            frames: How many new frames to draw.
            context: ``(B, C)``, or ``(B, frames, C)`` for the new frames alone.
            state: What :meth:`frame_log_prob` gave for the past, to forecast from it.
            batch_size: ``B``. It must agree with ``context`` and ``state``, and is 1 without them.
            num_samples: How many sequences to draw for each row.
            generator: The source of the noise.
            temperature: The noise's standard deviation: below 1 gives tamer draws, and 0 one
                central path. A tensor must broadcast to ``(B, frames, D)``.
        """
        batch = _batch_size(context, state, batch_size)
        copies = 1 if num_samples is None else num_samples
        check_sizes(0, frames=frames, batch_size=batch, num_samples=copies)
        like = next(self.parameters(), self._origin)
        shape = (batch, frames, self.features)
        check_temperature(temperature, shape)
        noise = standard_normal((copies, *shape), like, generator).mul_(temperature).flatten(0, 1)
        context, state = tree_map_only(
            Tensor, lambda rows: rows.expand(copies, *rows.shape).flatten(0, 1), (context, state)
        )
        x = self._exactly(*self._prepare(noise, context, None, state=state, inverse=True), state)
        return x if num_samples is None else x.unflatten(0, (copies, batch))

    def distribution(
        self, frames: int, context: Tensor | None = None, *, state: State | None = None
    ) -> Distribution:
        """Bind a context and a past, and give a ``torch.distributions`` object with ``rsample``.

        Its event shape is ``(frames, D)``. Its batch shape is ``(B,)`` with a ``context`` or a
        ``state``, which are as in :meth:`sample`, and ``()`` without. Its ``sample`` and
        ``rsample`` also take a ``generator``, and its ``log_prob`` takes ``lengths``.
        """
        check_sizes(0, frames=frames)
        batch = (_batch_size(context, state, None),) if state_tensors((context, state)) else ()
        return FlowDistribution(self, batch, (frames, self.features), context, state)

    def _prepare(
        self,
        x: Tensor,
        context: Tensor | None,
        lengths: Tensor | None,
        observed: Tensor | None = None,
        **how: Any,
    ) -> tuple[Tensor, Call]:
        check_sequences(x, self.features)
        check_context_is_used(context, self.context_features)
        if observed is not None and not self._takes_gaps:
            raise ValueError("expected no observed, which only a ForecastFlow takes; fill the gaps")
        x, call = prepare(self.transform, x, context, lengths, **how)
        if observed is None:
            return x, call
        observed = torch.as_tensor(observed)
        check_observed(observed, x)
        observed = observed.to(x.device, non_blocking=observed.is_cpu)
        observed = fill_padding(observed, call.mask, False)
        return x.where(observed, 0.0), call._replace(observed=observed)

    def _score(self, x: Tensor, call: Call, state: State | None) -> tuple[Tensor, State]:
        noise, logdet, state = step(self.transform, x, call, state)
        noise = at_least_float32(noise)
        count = self.features if call.observed is None else call.observed.sum(-1).to(noise.dtype)
        energy = noise.square().sum(-1) + count * math.log(2 * math.pi)
        return fill_padding(logdet - 0.5 * energy, call.mask), state

    def _exactly(self, x: Tensor, call: Call, state: State | None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return step(self.transform, x, call, state)[0]


class LSTMFlow(SequenceFlow):
    """A ready-made :class:`SequenceFlow`, for sequences ``(B, T, D)`` that keep to one range.

    It is an :class:`ActNorm`, a :class:`RecurrentAutoregressive`, and then pairs of a
    :class:`RecurrentCoupling` and an :class:`InvertibleLinear`. For measured series, whose level
    wanders, use :class:`ForecastFlow`.

    Args:
        features: ``D``.
        context_features: C, or 0 for no context.
        layers: The number of pairs.
        hidden_features: The width of each LSTM and MLP.

    Example:
        >>> flow, past = LSTMFlow(3), torch.randn(8, 20, 3)
        >>> flow.initialize(past)
        >>> _, state = flow.frame_log_prob(past)
        >>> flow.sample(5, state=state, num_samples=100).shape
        torch.Size([100, 8, 5, 3])
    """

    def __init__(
        self, features: int, context_features: int = 0, layers: int = 4, hidden_features: int = 128
    ) -> None:
        check_sizes(0, layers=layers)
        sizes = features, context_features, hidden_features
        stack = [ActNorm(features), RecurrentAutoregressive(*sizes)]
        for index in range(layers):
            stack += [RecurrentCoupling(*sizes, flip=index % 2 == 1), InvertibleLinear(features)]
        super().__init__(Chain(stack), features)
        self.context_features = context_features


def _batch_size(context: Tensor | None, state: State | None, batch_size: int | None) -> int:
    if context is not None and context.ndim < 2:
        raise ValueError(
            f"expected context of shape (B, C) or (B, frames, C), got {tuple(context.shape)}; "
            "add a batch axis"
        )
    sources = {"context": context, "state": next(iter(state_tensors(state)), None)}
    sizes = {name: tensor.shape[0] for name, tensor in sources.items() if tensor is not None}
    if batch_size is not None:
        sizes["batch_size"] = batch_size
    if len(set(sizes.values())) > 1:
        raise ValueError(f"expected one batch size, got {sizes}; use num_samples for more draws")
    return next(iter(sizes.values()), 1)
