"""Sequence flows beside nflows, zuko, their own floor, and themselves on longer sequences."""

import itertools
from collections.abc import Iterator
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


def training(flow: nn.Module, x: Tensor) -> Work:
    weights = list(flow.parameters())
    return lambda: torch.autograd.grad(flow.log_prob(x).sum(), weights)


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
    for frames, features in itertools.product((16, 256), (16, 128)):
        flow, x = stack(features), torch.randn(64, frames, features)
        peers = {name: peer(flow) for name, peer in PEERS.items()}
        ours, lowest, *others = race(
            training(flow, x), floor(flow, x), *(training(peer, x) for peer in peers.values())
        )
        work = f"`log_prob`, T={frames}, D={features}"
        for (name, peer), theirs in zip(peers.items(), others, strict=True):
            with torch.no_grad():
                check = agreement(flow.log_prob(x), peer.log_prob(x))
            yield Row(work, name, ours, theirs, check=check)
        yield Row(work, "the floor", ours, lowest, within=True)


@torch.no_grad()
def sampling() -> Iterator[Row]:
    flow = stack(16).eval()
    peers = {name: peer(flow).eval() for name, peer in PEERS.items()}
    for batch in (1, 16, 64):
        noise = torch.randn(batch, 256, 16)
        rollouts = [partial(peer.roll_out, noise) for peer in peers.values()]
        ours, *others = race(partial(flow.decode, noise), *rollouts)
        for name, rollout, theirs in zip(peers, rollouts, others, strict=True):
            check = agreement(flow.decode(noise), rollout())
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
