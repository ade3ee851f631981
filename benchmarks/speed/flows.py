"""Sequence flows beside nflows, zuko, their own floor, and themselves on longer sequences."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.peer_flows import Nflows, Zuko
from benchmarks.speed.timing import Row, Work, agreement, race
from flowkit.flows import Chain, InvertibleLinear, LSTMFlow, RecurrentCoupling, SequenceFlow

PEERS = {"nflows": Nflows, "zuko": Zuko}


def shaken(flow: SequenceFlow) -> SequenceFlow:
    """Move the weights off the identity."""
    for weight in flow.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return flow


def stack(features: int) -> SequenceFlow:
    layers = []
    for index in range(4):
        layers += [RecurrentCoupling(features, flip=index % 2 == 1), InvertibleLinear(features)]
    return shaken(SequenceFlow(Chain(layers), features))


def training(flow: nn.Module, x: Tensor, log_prob: Callable | None = None) -> Work:
    weights, log_prob = list(flow.parameters()), log_prob or flow.log_prob
    return lambda: torch.autograd.grad(log_prob(x).sum(), weights)


def floor(flow: SequenceFlow, x: Tensor) -> Work:
    """The flow's LSTM and linear calls, each forward and backward on a ready input."""
    calls = []

    def add(function: object, width: int, *weights: Tensor) -> None:
        inputs = torch.randn(*x.shape[:2], width, requires_grad=bool(calls))
        leaves = [inputs, *weights] if calls else weights
        calls.append((function, inputs, leaves, torch.randn_like(function(inputs))))

    for layer in flow.transform.transforms:
        if isinstance(layer, InvertibleLinear):
            add(partial(F.linear, weight=layer.factors), layer.features, layer.factors)
            continue
        lstm, head = layer.memory.lstm, layer.head
        add(lambda inputs, lstm=lstm: lstm(inputs)[0], lstm.input_size, *lstm.parameters())
        add(head.hidden, head.hidden.in_features, *head.hidden.parameters())
        output = partial(F.linear, weight=head.weight, bias=head.bias)
        add(output, head.hidden.out_features, head.weight, head.bias)
    functions, inputs, leaves, upstream = zip(*calls, strict=True)

    def work() -> object:
        outputs = [function(x) for function, x in zip(functions, inputs, strict=True)]
        return torch.autograd.grad(outputs, list(itertools.chain(*leaves)), upstream)

    return work


def likelihoods() -> Iterator[Row]:
    """The smallest work and the largest, eager and then compiled."""
    for frames, features in ((16, 16), (256, 128)):
        flow, x = stack(features), torch.randn(64, frames, features)
        work = f"`log_prob`, T={frames}, D={features}"
        peers = {name: peer(flow) for name, peer in PEERS.items()}
        torch.compiler.reset()
        whole = torch.compile(flow.log_prob, fullgraph=True)
        sides = [training(flow, x), training(flow, x, whole), floor(flow, x)]
        for peer in peers.values():  # Compiled, each breaks its graph at the LSTMs.
            sides += [training(peer, x), training(peer, x, torch.compile(peer.log_prob))]
        # The peers' layers share their code, so each would count as another's recompilation.
        with torch._dynamo.config.patch(cache_size_limit=64, automatic_dynamic_shapes=False):
            ours, compiled, lowest, *others = race(*sides)
        yield Row(work, "the floor", ours, lowest, within=True)
        for (name, peer), eager, fused in zip(
            peers.items(), others[::2], others[1::2], strict=True
        ):
            theirs = peer.log_prob(x)
            yield Row(work, name, ours, eager, check=agreement(flow.log_prob(x), theirs))
            best = min(eager, fused, key=statistics.median)
            against = f"{name}, best {'eager' if best is eager else 'compiled'}"
            yield Row(
                f"compiled {work}", against, compiled, best, check=agreement(whole(x), theirs)
            )


@torch.no_grad()
def sampling() -> Iterator[Row]:
    """Couplings invert in one pass, on every side."""
    flow = stack(16).eval()
    peers = {name: peer(flow).eval() for name, peer in PEERS.items()}
    for batch in (1, 64):
        noise = torch.randn(batch, 256, 16)
        ours, *others = race(*(partial(side.decode, noise) for side in (flow, *peers.values())))
        for (name, peer), theirs in zip(peers.items(), others, strict=True):
            check = agreement(flow.decode(noise), peer.decode(noise))
            yield Row(f"sampling 256 frames, B={batch}", name, ours, theirs, check=check)


@torch.no_grad()
def long_sequences() -> Iterator[Row]:
    flow = shaken(LSTMFlow(16))
    long, short = race(*(partial(flow.sample, frames, batch_size=16) for frames in (1000, 100)))
    yield Row("`LSTMFlow.sample`, 1,000 frames", "100 frames", long, short, within=True)
    frame = torch.randn(1, 1, 16)
    states = [flow.frame_log_prob(torch.randn(1, frames, 16))[1] for frames in (10_000, 10)]
    late, early = race(*(partial(flow.frame_log_prob, frame, state=state) for state in states))
    held = "the states hold {:,} and {:,} bytes".format(*map(_bytes, states))
    yield Row("a streamed frame after 10,000", "after 10", late, early, within=True, check=held)


def _bytes(state: tuple | Tensor) -> int:
    return state.untyped_storage().nbytes() if torch.is_tensor(state) else sum(map(_bytes, state))


JOBS = likelihoods, sampling, long_sequences
