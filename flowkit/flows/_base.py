"""The contract of a sequence transform, and the checks and padding that all our layers share."""

from typing import Any, NamedTuple

import torch
from nflows.transforms import Transform
from torch import Tensor

from flowkit._padding import at_least_float32, fill_padding, optional_mask
from flowkit.flows._checks import check_context, check_dtype, check_sequences, check_state

State = tuple[Any, ...]
"""A nested tuple of batch-first tensors."""

Frames = tuple[Tensor, Tensor, State]
"""The outputs ``(B, T, D)``, each frame's log-determinant ``(B, T)``, and the state."""


class SequenceTransform(Transform):
    r"""An invertible map of sequences in which frame :math:`t` depends on no later frame.

    The Jacobian is then block triangular, so its log-determinant is a sum over frames:

    .. math:: \log\Big|\det \frac{\partial y_{1:T}}{\partial x_{1:T}}\Big|
              = \sum_t \log\Big|\det \frac{\partial y_t}{\partial x_t}\Big|

    A new layer implements :meth:`forward_frames` and :meth:`inverse_frames`. It is also an nflows
    ``Transform``, and works inside a ``CompositeTransform``.

    Example:
        >>> class Negate(SequenceTransform):
        ...     def forward_frames(self, x, context=None, *, lengths=None, state=None):
        ...         return -x, x.new_zeros(x.shape[:2]), ()
        ...     inverse_frames = forward_frames
        >>> Negate()(torch.ones(1, 2, 1))[0].flatten()
        tensor([-1., -1.])
    """

    def forward_frames(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        state: State | None = None,
    ) -> Frames:
        """Map a chunk of frames from data towards noise.

        Args:
            x: ``(B, T, D)``.
            context: ``(B, C)`` or ``(B, T, C)``. A layer that was built without one ignores it.
            lengths: ``(B,)``, the real frames of this chunk, which may be 0.
            state: What the chunk before returned, or None at the start of the sequences.

        Returns:
            The outputs ``(B, T, D)`` and log-determinants ``(B, T)``, both 0 on padding, and each
            row's state after its last real frame: a nested tuple of batch-first tensors.
        """
        return self._step(*prepare(self, x, context, lengths, state, keep_state=True), state)

    def inverse_frames(
        self,
        y: Tensor,
        context: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        state: State | None = None,
    ) -> Frames:
        """Undo :meth:`forward_frames`. The log-determinants are negated, and the state the same."""
        y, call = prepare(self, y, context, lengths, state, inverse=True, keep_state=True)
        return self._step(y, call, state)

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map whole sequences, and return the outputs and a log-determinant ``(B,)``."""
        outputs, logdet, _ = self.forward_frames(inputs, context)
        return outputs, logdet.sum(1)

    def inverse(self, inputs: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Undo :meth:`forward`."""
        outputs, logdet, _ = self.inverse_frames(inputs, context)
        return outputs, logdet.sum(1)

    def _step(self, x: Tensor, call: "Call", state: State | None) -> Frames:
        method = "inverse_frames" if call.inverse else "forward_frames"
        raise NotImplementedError(f"{type(self).__name__} must implement {method}")


class Call(NamedTuple):
    """What every layer of a stack needs to know of one call, checked once."""

    inverse: bool
    context: Tensor | None
    """``(B, C)`` or ``(B, T, C)``, with 0 on padding."""
    mask: Tensor | None
    keep_state: bool
    """The state of a ragged batch is costly, so it is worked out only when it is wanted."""
    observed: Tensor | None = None
    """``(B, T, D)``. Only a forecast's own layer gets it, and only going forward."""


class Layer(SequenceTransform):
    """A transform that writes both directions as one ``_map`` of checked, zero-padded frames."""

    def __init__(self, features: int | None = None, context_features: int = 0) -> None:
        super().__init__()
        self.features = features
        self.context_features = context_features

    def _step(self, x: Tensor, call: Call, state: State | None) -> Frames:
        check_sequences(x, self.features)
        if self.context_features:
            check_context(call.context, x, self.context_features)
        y, logdet, state = self._map(x, call, state)
        return fill_padding(y, call.mask), fill_padding(logdet, call.mask), state

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        """Map the frames. What the result holds on padding does not matter, if it is finite."""
        raise NotImplementedError


def observed_only(x: Tensor, call: Call) -> Tensor:
    return x if call.observed is None else x.where(call.observed, 0.0)


def real_entries(x: Tensor, call: Call) -> Tensor:
    """Mark what is neither missing nor padding."""
    real = torch.ones_like(x, dtype=torch.bool) if call.observed is None else call.observed
    return fill_padding(real, call.mask, False)


def prepare(
    transform: SequenceTransform,
    x: Tensor,
    context: Tensor | None,
    lengths: Tensor | None,
    state: State | None = None,
    inverse: bool = False,
    keep_state: bool = False,
) -> tuple[Tensor, Call]:
    """Check a user's arguments and zero their padding, before anything enters a network."""
    check_sequences(x, None)
    if torch.is_autocast_enabled(x.device.type):
        x = at_least_float32(x)
    check_dtype(x, transform)
    check_state(state, x.shape[0])
    mask = optional_mask(x, lengths)
    if context is not None:
        check_context(context, x, None)
        context = context.to(x.dtype)
        if mask is not None:
            context = fill_padding(context, mask if context.ndim == 3 else mask.any(1, True))
    return fill_padding(x, mask), Call(inverse, context, mask, keep_state)


def step(transform: SequenceTransform, x: Tensor, call: Call, state: State | None) -> Frames:
    """Take prepared frames through one transform, ours or a user's."""
    method = "inverse_frames" if call.inverse else "forward_frames"
    if getattr(type(transform), method) is getattr(SequenceTransform, method):
        return transform._step(x, call, state)
    lengths = None if call.mask is None else call.mask.sum(1)
    y, logdet, state = getattr(transform, method)(x, call.context, lengths=lengths, state=state)
    return fill_padding(y, call.mask), fill_padding(logdet, call.mask), state
