"""Making sequence transforms out of other transforms."""

from collections.abc import Iterable

import torch
from nflows.transforms import Transform
from torch import Tensor, nn

from flowkit._padding import batch_statistics, map_real_frames
from flowkit.flows._base import Call, Frames, Layer, SequenceTransform, State, step
from flowkit.flows._checks import check_sizes, state_tensors


def check_sequence_transform(transform: object) -> None:
    if not isinstance(transform, SequenceTransform):
        raise TypeError(
            f"expected a SequenceTransform, got {type(transform).__name__}; "
            "wrap a transform of vectors in Framewise, and join several with Chain"
        )


class Chain(Layer):
    r"""Apply sequence transforms in order, each with the same context.

    .. math:: y = h_n \circ \cdots \circ h_1(x)

    The state holds one entry for each transform.

    Example:
        >>> from flowkit.flows import InvertibleLinear, RecurrentCoupling
        >>> chain = Chain([RecurrentCoupling(4), InvertibleLinear(4)])
        >>> y, logdet, state = chain.forward_frames(torch.randn(8, 20, 4))
        >>> len(state)
        2
    """

    def __init__(self, transforms: Iterable[SequenceTransform]) -> None:
        super().__init__()
        transforms = list(transforms)
        for transform in transforms:
            check_sequence_transform(transform)
        self.transforms = nn.ModuleList(transforms)

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        count = len(self.transforms)
        states = [None] * count if state is None else list(state)
        if len(states) < count or state_tensors(states[count:]):
            raise ValueError(
                f"expected a state of {count} entries, got {len(states)}; "
                "pass the state that this same transform returned"
            )
        total = x.new_zeros(x.shape[:2])
        layers: list[tuple[int, Transform]] = list(enumerate(self.transforms))
        for index, layer in reversed(layers) if call.inverse else layers:
            x, logdet, states[index] = step(layer, x, call, states[index])
            total = total + logdet
        return x, total, tuple(states)


class PassThrough(Layer):
    r"""Leave the first features of ``(B, T, D)`` as they are, and transform the others.

    .. math:: y^a_t = x^a_t, \qquad y^b_{1:T} = h(x^b_{1:T}, c)

    Use it for features that mean the same under every context, such as a subject's place.

    Args:
        kept: How many pass.
        transform: Maps the other ``D - kept``, and never sees those that pass.

    Example:
        >>> from flowkit.flows import RecurrentCoupling
        >>> layer, x = PassThrough(2, RecurrentCoupling(4)), torch.randn(8, 20, 6)
        >>> torch.equal(layer(x)[0][..., :2], x[..., :2])
        True
    """

    def __init__(self, kept: int, transform: SequenceTransform) -> None:
        check_sizes(0, kept=kept)
        check_sequence_transform(transform)
        super().__init__()
        self.kept, self.transform = kept, transform

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        y, logdet, state = step(self.transform, x[..., self.kept :], call, state)
        return torch.cat([x[..., : self.kept], y], -1), logdet, state


class Framewise(Layer):
    r"""Apply an nflows transform of vectors to each real frame of ``(B, T, D)``.

    .. math:: y_t = h(x_t, c_t)

    Used bare, such a transform takes time for its feature axis, and may do so silently. This
    wrapper also keeps padding away from it, and runs it with autocast off. It refuses a batch
    normalisation that is using the batch's statistics, which is not causal.

    Args:
        transform: Maps ``(N, D)``, with a context ``(N, C)``.
        use_context: Pass False for an unconditional transform in a conditional chain.

    Example:
        >>> from nflows.transforms import ReversePermutation
        >>> Framewise(ReversePermutation(2))(torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]))[0].tolist()
        [[[2.0, 1.0], [4.0, 3.0]]]
    """

    def __init__(self, transform: Transform, *, use_context: bool = True) -> None:
        super().__init__()
        if not isinstance(transform, Transform) or isinstance(transform, SequenceTransform):
            raise TypeError(
                f"expected an nflows Transform of vectors, got {type(transform).__name__}; "
                "a SequenceTransform needs no wrapper"
            )
        self.transform = transform
        self.use_context = use_context

    def _map(self, x: Tensor, call: Call, state: State | None) -> Frames:
        if (part := batch_statistics(self.transform)) is not None:
            raise ValueError(
                f"expected a transform of each frame alone, got a {type(part).__name__} that uses "
                "the batch's statistics, and so reads later frames; use ActNorm in its place, or "
                "call .eval() on it if it keeps running statistics"
            )
        inputs = [x]
        if call.context is not None and self.use_context:
            context = call.context if call.context.ndim == 3 else call.context[:, None]
            inputs.append(context.expand(-1, x.shape[1], -1))

        def apply(frames: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
            if frames.shape[0] == 0:
                return frames, frames.sum(1)
            return (self.transform.inverse if call.inverse else self.transform)(frames, context)

        with torch.autocast(x.device.type, enabled=False):
            y, logdet = map_real_frames(apply, call.mask, *inputs)
        return y.to(x.dtype), logdet.to(x.dtype), ()
