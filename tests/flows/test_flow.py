import math
import subprocess
import sys

import pytest
import torch
from nflows import transforms as nf
from nflows.nn.nets import ResidualNet
from torch.testing import assert_close

from flowkit import flows
from flowkit.flows import Chain, FlowPrior, Framewise, LSTMFlow, RecurrentCoupling, SequenceFlow
from tests.randomness import randomize, seeded


def random_flow(features=3, context=2):
    return randomize(LSTMFlow(features, context, layers=2, hidden_features=8).double(), 0.2)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(("features", "value"), [(1, -3.675754), (3, -11.027262), (5, -18.378771)])
def test_odd_widths(features, value):
    assert_close(LSTMFlow(features).log_prob(torch.zeros(2, 4, features)), torch.full((2,), value))
    flow, x, context = random_flow(features).train(), randn(2, 4, features), randn(2, 2)
    assert_close(flow.decode(flow.encode(x, context), context), x, atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    "features", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 16, 128))]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@torch.no_grad()
def test_a_deep_flow_inverts_over_a_long_sequence(features, dtype, tolerance):
    flow = randomize(LSTMFlow(features, 4, layers=8).to(dtype), 0.05)
    x, context = torch.randn(2, 256, features, dtype=dtype), torch.randn(2, 4, dtype=dtype)
    assert_close(flow.decode(flow.encode(x, context), context), x, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("raw", "scale"), [(3 * math.atanh(math.log(2) / 3), 2), (1e4, math.e**3), (-1e4, math.e**-3)]
)
def test_a_coupling_can_grow_and_shrink_within_bounds(raw, scale):
    layer, x = RecurrentCoupling(2), torch.randn(2, 3, 2)
    layer.head.bias.data[1] = raw
    y, _ = layer(x)
    assert_close(y, x * torch.tensor([1, scale]))
    assert_close(layer.inverse(y)[0], x)


@pytest.mark.parametrize(("flip", "kept"), [(False, [0, 1]), (True, [3, 4])])
def test_which_features_a_coupling_keeps(flip, kept):
    x = torch.randn(2, 3, 5)
    y, _ = randomize(RecurrentCoupling(5, flip=flip))(x)
    assert (y == x).all(0).all(0).nonzero().flatten().tolist() == kept


@pytest.mark.parametrize(
    ("frames", "expected"), [([[1.0, 5], [5, 5]], [[-1.0, 0], [1, 0]]), ([[1.0, 5]], [[0.0, 0]])]
)
def test_initialize_ignores_padding_and_constant_features(frames, expected):
    x = torch.tensor([[*frames, [torch.nan, 1e6]]])
    flow, loaded = LSTMFlow(2), LSTMFlow(2)
    flow.initialize(x, lengths=torch.tensor([len(frames)]))
    loaded.load_state_dict(flow.state_dict())
    assert_close(loaded.encode(x[:, :-1]), torch.tensor([expected]))
    assert loaded.log_prob(x[:, :-1]).isfinite().all()


def test_initialize_alone_sets_every_actnorm():
    inner = Chain([randomize(flows.InvertibleLinear(3)), flows.ActNorm(3)])
    flow, x = SequenceFlow(Chain([flows.ActNorm(3), inner]), 3), 5 + 3 * torch.randn(6, 7, 3)
    flow.initialize(x)
    flow.train().log_prob(100 * x)
    std, mean = torch.std_mean(flow.encode(x), (0, 1), correction=0)
    assert_close((std, mean), (torch.ones(3), torch.zeros(3)))


@pytest.mark.parametrize("filler", [0, 1e6, torch.nan])
def test_padding_reaches_no_likelihood_and_no_gradient(filler):
    lengths = torch.tensor([3, 5, 1])
    padding = (torch.arange(5) >= lengths[:, None])[..., None]
    identity = LSTMFlow(2).log_prob(
        torch.zeros(3, 5, 2).masked_fill(padding, filler), lengths=lengths
    )
    assert_close(identity, torch.tensor([-5.513631, -9.189385, -1.837877]))
    flow = random_flow(2)
    x, context = (randn(3, 5, 2).masked_fill(padding, filler) for _ in range(2))
    together = flow.log_prob(x, context, lengths=lengths)
    alone = torch.cat(
        [flow.log_prob(x[None, i, :n], context[None, i, :n]) for i, n in enumerate(lengths)]
    )
    assert_close(together, alone)
    assert_close(
        *(torch.autograd.grad(v.sum(), list(flow.parameters())) for v in (together, alone))
    )


def test_a_forecast_continues_each_row_from_its_last_real_frame():
    flow, lengths = random_flow(), torch.tensor([3, 5, 1])
    past, context = randn(3, 5, 3), randn(3, 2)
    scores, state = flow.frame_log_prob(past, context, lengths=lengths)
    assert_close(scores.sum(1), flow.log_prob(past, context, lengths=lengths))
    future = flow.sample(4, context, state=state, num_samples=2, generator=seeded())
    noise = torch.randn(2, 3, 4, 3, dtype=torch.float64, generator=seeded())
    assert future.dtype == torch.float64
    for draw in range(2):
        for row, length in enumerate(lengths):
            whole = torch.cat([past[row, :length], future[draw, row]])[None]
            assert_close(flow.encode(whole, context[None, row])[0, length:], noise[draw, row])


@pytest.mark.parametrize("temperature", [0.0, 0.6, torch.tensor([[1.0], [1.0], [0.5], [0.0]])])
def test_a_temperature_scales_the_noise(temperature):
    flow, context = random_flow(), randn(2, 2)
    x = flow.sample(4, context, generator=seeded(), temperature=temperature)
    noise = torch.randn(2, 4, 3, dtype=torch.float64, generator=seeded())
    assert_close(flow.encode(x, context), temperature * noise)


def test_sample_shapes():
    flow = LSTMFlow(3)
    assert flow.sample(4).shape == (1, 4, 3)
    assert flow.sample(0, batch_size=2, num_samples=5).shape == (5, 2, 0, 3)
    assert SequenceFlow(Chain([]), 3).double().sample(2).dtype == torch.float64


def test_encode_and_decode_turn_autocast_off():
    flow, x, context = random_flow().float(), torch.randn(2, 9, 3), torch.randn(2, 2)
    noise = flow.encode(x, context)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(flow.encode(x, context), noise)
        assert_close(flow.decode(noise, context), x)
        assert flow.log_prob(x, context).dtype == torch.float32


def spline_coupling(context_features):
    return nf.PiecewiseRationalQuadraticCouplingTransform(
        torch.tensor([1, 0, 1, 0]),
        lambda i, o: ResidualNet(i, o, 8, context_features=context_features),
        tails="linear",
        tail_bound=3.0,
    )


def test_our_layers_and_nflows_layers_nest_both_ways():
    layers = [
        Framewise(spline_coupling(2)),
        RecurrentCoupling(4, 2, 8),
        Framewise(spline_coupling(None), use_context=False),
    ]
    theirs = randomize(nf.CompositeTransform(layers).double(), 0.2)
    x, context = randn(1, 3, 4), randn(1, 2)
    x[0, 0] = torch.tensor([-3.0, 3.0, 2.999999, 40.0])
    y, logdet = theirs(x, context)
    assert_close(Chain(layers)(x, context), (y, logdet))
    assert_close(theirs.inverse(y, context), (x, -logdet))
    x[0, 0, :2] = 0.5  # The spline has a kink in its second derivative at the tails' start.
    jacobian = torch.autograd.functional.jacobian(lambda x: theirs(x, context)[0], x)
    assert_close(jacobian.reshape(12, 12).slogdet()[1], theirs(x, context)[1][0])


def test_a_users_layer_and_a_users_override_work_in_a_chain():
    class Difference(flows.SequenceTransform):
        def forward_frames(self, x, context=None, *, lengths=None, state=None):
            return x.diff(dim=1, prepend=0 * x[:, :1]), x.new_zeros(x.shape[:2]), ()

    class Negated(flows.ActNorm):
        def forward_frames(self, x, context=None, **kwargs):
            return super().forward_frames(-x, context, **kwargs)

    flow = SequenceFlow(Chain([Difference(), Negated(1)]), 1)
    noise = flow.encode(torch.tensor([[[1.0], [4], [torch.nan]]]), lengths=torch.tensor([2]))
    assert noise.flatten().tolist() == [-1, -3, 0]


def test_the_prior_is_a_density_that_its_samples_follow():
    prior = randomize(FlowPrior(2, hidden_features=8).double(), 0.25).requires_grad_(False)
    axis = torch.linspace(-30, 30, 401, dtype=torch.float64)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1)
    mass = prior.log_prob(grid).exp() * (axis[1] - axis[0]) ** 2
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    samples = prior.sample(50_000, generator=seeded())
    assert_close(samples.mean(0), (mass[..., None] * grid).sum((0, 1)), atol=0.03, rtol=0)


@pytest.mark.parametrize("features", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_flow_learns_a_gaussian_ar1_process(features):
    rho, spread = 0.9, math.sqrt(1 - 0.9**2)

    def draw(count):
        x = torch.randn(count, 12, features)
        for t in range(1, 12):
            x[:, t] = rho * x[:, t - 1] + spread * x[:, t]
        return x

    flow = LSTMFlow(features, layers=2, hidden_features=24)
    optimizer = torch.optim.Adam(flow.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 250)
    for _ in range(250):
        optimizer.zero_grad()
        (-flow.log_prob(draw(64)).mean()).backward()
        optimizer.step()
        schedule.step()
    x, normal = draw(2000), torch.distributions.Normal
    first, rest = normal(0, 1).log_prob(x[:, 0]), normal(rho * x[:, :-1], spread).log_prob(x[:, 1:])
    gap = (first.sum() + rest.sum() - flow.log_prob(x).sum().item()) / x.numel()
    # A model that ignores time is 0.76 nats a value away.
    assert -0.002 < gap < 0.02


X = torch.zeros(8, 20, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.log_prob(X[0], X[:, 0]), r"\(B, T, 4\), got \(20, 4\)"),
        (lambda f: f.log_prob(X), r"\(8, 4\) or \(8, 20, 4\), got None"),
        (lambda f: f.log_prob(X, X[:, 0].T), r"got \(4, 8\); the batch comes first"),
        (lambda f: f.log_prob(X, X[..., :3]), r"\(8, 20, 4\), got \(8, 20, 3\)"),
        (lambda f: f.log_prob(X.double(), X), "float32, got torch.float64"),
        (lambda f: f.log_prob(X, X, lengths=torch.full((8,), 21)), "from 0 to 20"),
        (lambda f: f.log_prob(X, X, lengths=torch.ones(8)), "integer lengths"),
        (lambda f: f.log_prob(X, X, lengths=torch.tensor([1])), r"shape \(8,\)"),
        (lambda f: f.sample(3, X[:, 0], batch_size=2), "one batch size"),
        (lambda f: f.sample(3, X[:, 0], temperature=-1), "temperature of 0 or more"),
        (lambda f: f.sample(3, X[:, 0], temperature=torch.ones(3)), r"\(frames, 1\)"),
        (lambda f: f.sample(-1, X[:, 0]), "frames to be an integer"),
        (lambda f: f.frame_log_prob(X[:2], X[:2], state=f.frame_log_prob(X, X)[1]), "of 2 rows"),
        (
            lambda f: f.frame_log_prob(X, X, state=LSTMFlow(4).frame_log_prob(X)[1]),
            "same transform",
        ),
        (lambda f: f.initialize(X, X, lengths=torch.zeros(8).long()), "got no frame"),
        (lambda f: f.initialize(X / 0, X), "got NaN"),
        (lambda f: LSTMFlow(4).log_prob(X, X), "context_features"),
        (lambda f: LSTMFlow(0), "features to be an integer of 1 or more"),
        (lambda f: FlowPrior(3).log_prob(X), r"\(..., 3\)"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(LSTMFlow(4, 4, hidden_features=8))


def test_a_bare_vector_transform_is_refused():
    with pytest.raises(TypeError, match="Framewise"):
        Chain([nf.ReversePermutation(4)])


@pytest.mark.parametrize(
    "transform",
    [
        nf.CompositeTransform([nf.BatchNorm(4)]),
        nf.MaskedAffineAutoregressiveTransform(4, 8, use_batch_norm=True),
    ],
)
def test_batch_statistics_are_refused(transform):
    layer, x = Framewise(transform), torch.randn(2, 5, 4)
    with pytest.raises(ValueError, match="reads later frames"):
        layer.train()(x)
    assert_close(layer.eval()(x)[0][:1, :2], layer(x[:1, :2])[0])


def test_importing_the_library_has_no_side_effects():
    script = """
import sys, torch
def state():
    return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()
before = state()
import flowkit.flows, flowkit.posteriors, flowkit.losses, flowkit.spatial, flowkit.metrics
assert state() == before
print(*(name for name in ("matplotlib", "numba", "sklearn") if name in sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize("remember_context", [True, False])
def test_a_coupling_is_its_formula_written_plainly(remember_context):
    layer = randomize(flows.RecurrentCoupling(5, 3, 8, remember_context=remember_context), 0.3)
    x, context = torch.randn(2, 6, 5), torch.randn(2, 6, 3)
    given, head = torch.cat([x[..., :2], context], -1), layer.head
    lstm = torch.nn.LSTM(5 if remember_context else 2, 8, batch_first=True)
    lstm.load_state_dict(layer.memory.lstm.state_dict())
    past = lstm(given if remember_context else x[..., :2])[0]
    hidden = torch.nn.functional.silu(head.hidden(torch.cat([past, given], -1)))
    shift, raw = (hidden @ head.weight.T + head.bias).chunk(2, -1)
    expected = (x[..., 2:] + shift) * (3 * torch.tanh(raw / 3)).exp()
    torch.testing.assert_close(layer(x, context)[0][..., 2:], expected)
