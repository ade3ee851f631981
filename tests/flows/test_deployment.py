"""Flows under PyTorch's compilers and exporters, and on devices other than the CPU."""

import copy
import subprocess
import sys

import pytest
import torch
from nflows import transforms as nf
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowkit import _padding, flows, losses
from flowkit.flows import _lstm_kernels
from flowkit.posteriors import AggregatedEncoder
from tests.randomness import randomize, seeded

slow = pytest.mark.slow


def stack():
    masked = nf.MaskedAffineAutoregressiveTransform(3, 4, context_features=2, num_blocks=1)
    layers = [flows.ConditionalAffine(3, 2, 4), flows.Framewise(masked)]
    return flows.SequenceFlow(flows.Chain(layers), 3)


FLOWS = {
    "LSTMFlow": lambda: flows.LSTMFlow(3, 2, 1, 4),
    "ForecastFlow": lambda: flows.ForecastFlow(3, 2, period=2, hidden_features=4),
    "Framewise": stack,
    "FlowPrior": lambda: flows.FlowPrior(3, 2, 4, context_features=2, splines=True),
}
ONE_QUICK = [name if name == "LSTMFlow" else pytest.param(name, marks=slow) for name in FLOWS]


def example(name, batch, frames=4, gaps=False):
    x, context = torch.randn(batch, frames, 3), torch.randn(batch, 2)
    options = {} if name == "FlowPrior" else {"lengths": (torch.arange(batch) * 3) % (frames + 1)}
    if options:
        x = flows.fill_padding(x, flows.frame_mask(x, options["lengths"]), torch.nan)
    if gaps and name == "ForecastFlow":
        options["observed"] = torch.rand(x.shape) > 0.3
    return {"f" if name == "FlowPrior" else "x": x, "context": context, **options}


def with_gradients(scores, module):
    return scores, torch.autograd.grad(scores.sum(), list(module.parameters()))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
@pytest.mark.parametrize("name", ONE_QUICK)
def test_log_prob_compiles_to_one_graph(name, backend):
    torch.compiler.reset()
    flow, given = randomize(FLOWS[name](), 0.1), example(name, 3, gaps=True)
    compiled = torch.compile(flow.log_prob, fullgraph=True, backend=backend)
    expected = with_gradients(flow(**given), flow)
    assert_close(with_gradients(compiled(**given), flow), expected, atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("name", ["LSTMFlow", "ForecastFlow", "FlowPrior"])
def test_one_compiled_graph_serves_every_batch_and_length(name):
    torch.compiler.reset()
    flow = randomize(FLOWS[name](), 0.1)
    score = getattr(flow, "frame_log_prob", flow.log_prob)
    compiled = torch.compile(score, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(**example(name, 5, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        given = example(name, 7, 9)
        assert_close(compiled(**given), score(**given), atol=1e-4, rtol=1e-4)


@slow
def test_a_whole_loss_compiles_to_one_graph():
    torch.compiler.reset()
    encoder, prior = AggregatedEncoder(torch.nn.Linear(3, 6)), randomize(FLOWS["FlowPrior"](), 0.1)

    def loss(x, context, lengths):
        posterior = encoder(x, lengths=lengths)
        fit = prior(posterior.rsample_shuffled(), context).sum(1)
        return losses.elbo(
            fit, losses.kl(posterior.frames, prior, lengths=lengths, context=context)
        )

    given, results = example("LSTMFlow", 3), []
    for function in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(with_gradients(function(**given).loss, encoder))
    assert_close(*results)


@pytest.mark.parametrize("by_steps", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_the_compilers_lstm_is_pytorchs(by_steps, monkeypatch):
    monkeypatch.setattr(_lstm_kernels, "_by_steps", lambda x: by_steps)
    module = torch.nn.LSTM(2, 4).double()
    x, h, c = (torch.randn(s).double().requires_grad_() for s in ((5, 3, 2), (3, 4), (3, 4)))
    inputs, upstream = (x, h, c, list(module.parameters())), (x.new(5, 3, 4).normal_(), h.detach())
    y, (_, cell) = module(x, (h[None], c[None]))
    ours, theirs = torch.ops.flowkit.lstm(*inputs)[:2], (y, cell[0])
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(o, tree_leaves(inputs), upstream) for o in (ours, theirs)))
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.flowkit.lstm, inputs, test_utils=checks)


def exported(name, gaps=False):
    flow, given = randomize(FLOWS[name](), 0.1).eval(), example(name, 4, gaps=gaps)
    if name == "ForecastFlow":  # A limit that holds back some of the errors.
        flow.transform.transforms[0].widest.fill_(1.0)
    batch = torch.export.Dim("batch")
    shapes = {key: {0: batch} for key in given}
    return flow, torch.export.export(flow, (), given, dynamic_shapes=shapes)


@pytest.mark.parametrize("name", ONE_QUICK)
def test_an_export_takes_another_batch(name):
    flow, program = exported(name, gaps=True)
    for batch in (1, 7):
        given = example(name, batch, gaps=True)
        assert_close(program.module()(**given), flow(**given))


@slow
@pytest.mark.parametrize("name", FLOWS)
def test_onnx_agrees(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    flow, program = exported(name)
    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    given = example(name, 7)
    (scores,) = onnxruntime.InferenceSession(model).run(
        None, {k: v.numpy() for k, v in given.items()}
    )
    assert_close(torch.from_numpy(scores), flow(**given), atol=1e-4, rtol=1e-5)


class Watch(TorchDispatchMode):
    """Notes the dtypes that are asked for."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.dtypes |= {t.dtype for t in tree_leaves(result) if isinstance(t, torch.Tensor)}
        return result


def training_step(name, flow, encoder, given):
    """Every part of a loss, with the state of a ragged batch, and a draw."""
    x, _, *_ = given.values()
    lengths = given.get("lengths")
    posterior = encoder(x, lengths=lengths)
    context = posterior.rsample_shuffled(generator=seeded())
    if name == "FlowPrior":
        scores = flow.log_prob(x, context).sum(1) + flow.sample(len(x), context[:, 0]).sum()
    else:
        scores, state = flow.frame_log_prob(**given | {"context": context})
        scores = scores.sum(1) + flow.sample(1, context[:, 0], state=state).sum()
    loc, scale = posterior.frames.mean, posterior.frames.stddev
    terms = [
        losses.kl(posterior.frames, posterior.frames, lengths=lengths),
        losses.agreement_penalty(loc, scale, posterior.aggregate.mean, lengths=lengths),
        -losses.gaussian_log_likelihood(loc, context, scale, lengths=lengths),
    ]
    losses.elbo(scores, *terms).loss.backward()


@pytest.mark.parametrize("name", FLOWS)
def test_nothing_asks_for_float64(name):
    flow, encoder = FLOWS[name](), AggregatedEncoder(torch.nn.Linear(3, 4))
    given = example(name, 3, gaps=True)
    with Watch() as watch:
        flow.initialize(**given)
        training_step(name, flow, encoder, given)
    assert torch.float32 in watch.dtypes and torch.float64 not in watch.dtypes


@pytest.mark.parametrize("name", ONE_QUICK)
def test_a_training_step_reads_no_value(name):
    """Fake tensors have none, so whatever would wait for a GPU fails on them."""
    flow, encoder = FLOWS[name](), AggregatedEncoder(torch.nn.Linear(3, 4))
    given = example(name, 3, 2, gaps=True)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        training_step(name, flow, encoder, {k: mode.from_tensor(v) for k, v in given.items()})
    assert all(weight.grad is not None for weight in flow.parameters())


class Logarithm(nf.Transform):
    def forward(self, x, context=None):
        assert (x > 0).all(), "the padding, or a zero in its place"
        return x.log(), -x.log().sum(1)


def test_padding_is_kept_from_networks_without_reading_the_mask(monkeypatch):
    flow = flows.SequenceFlow(flows.Framewise(Logarithm()), 3)
    encoder, lengths = AggregatedEncoder(torch.nn.Linear(3, 4)), torch.tensor([0, 4, 2])
    x = torch.rand(3, 4, 3)
    x = flows.fill_padding(x, flows.frame_mask(x, lengths), torch.nan).requires_grad_()
    results = []
    for readable in (True, False):
        monkeypatch.setattr(_padding, "can_read", lambda x, readable=readable: readable)
        values = flow.log_prob(x, lengths=lengths), encoder(x, lengths=lengths).aggregate.mean
        total = sum(value.sum() for value in values)
        results.append((values, torch.autograd.grad(total, [x, encoder.net.weight])))
    assert_close(*results)


@slow
def test_turning_tf32_off_leaves_no_trace():
    """In a process of its own, since PyTorch has no way back to its default."""
    script = """
import torch
from torch.backends import cudnn
from flowkit.flows._lstm_kernels import without_tf32

def settings():
    seen = []
    for root in ("ieee", "tf32", "none"):
        torch.backends.fp32_precision = root
        seen += [part.fp32_precision for part in (cudnn, cudnn.rnn, cudnn.conv)]
    return seen

for owner, value in [(torch.backends, "none"), (torch.backends, "tf32"), (cudnn, "tf32"),
                     (cudnn.rnn, "tf32"), (cudnn.rnn, "ieee")]:
    owner.fp32_precision = value
    before = settings()
    owner.fp32_precision = value
    with without_tf32():
        assert cudnn.rnn.fp32_precision == "ieee"
    assert settings() == before, (owner, value)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def on_cuda(given):
    return {key: value.cuda() for key, value in given.items()}


@pytest.mark.cuda
@pytest.mark.parametrize("features", [2, 16, 128])
@torch.no_grad()
def test_a_deep_flow_inverts_on_cuda(features):
    flow = randomize(flows.LSTMFlow(features, 4, layers=8), 0.05).cuda()
    x, context = torch.randn(8, 256, features).cuda(), torch.randn(8, 4).cuda()
    assert_close(flow.decode(flow.encode(x, context), context), x, atol=1e-4, rtol=0)
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", FLOWS)
def test_cuda_gives_the_cpus_gradients_in_eval_mode(name, compiled):
    torch.compiler.reset()
    flow, given = randomize(FLOWS[name](), 0.1).eval(), example(name, 3, gaps=True)
    twin = copy.deepcopy(flow).cuda()
    scores = torch.compile(twin, fullgraph=True, disable=not compiled)(**on_cuda(given))
    ours, expected = with_gradients(scores, twin), with_gradients(flow(**given), flow)
    assert_close(ours, expected, atol=2e-3, rtol=2e-3, check_device=False)  # Gradients use TF32.


@pytest.mark.cuda
@pytest.mark.parametrize("name", FLOWS)
def test_a_training_step_does_not_wait_on_cuda(name):
    flow, encoder = FLOWS[name]().cuda(), AggregatedEncoder(torch.nn.Linear(3, 4)).cuda()
    given = on_cuda(example(name, 3, gaps=True))
    training_step(name, flow, encoder, given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        training_step(name, flow, encoder, given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad.isfinite().all() for weight in flow.parameters())
