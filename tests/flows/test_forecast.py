"""What ForecastFlow adds to the contract: gaps, seasons and covariates."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from flowkit.flows import ForecastFlow, fit
from flowkit.metrics import coverage, crps
from tests.randomness import randomize, seeded


def random_flow(features=3, context=2, period=3):
    flow = ForecastFlow(features, context, period=period, hidden_features=4).double()
    return randomize(flow, 0.05)


def series(batch=2, frames=70, features=3):
    x = 5 + torch.randn(batch, frames, features, dtype=torch.float64).cumsum(1)
    return x, torch.randn(batch, frames, 2, dtype=torch.float64), torch.rand(x.shape) > 0.3


@pytest.mark.parametrize("period", [None, 2])
def test_beyond_its_window_it_inverts_streams_and_forecasts(period):
    flow, (x, context, _) = random_flow(period=period), series()
    flow.initialize(x, context)
    noise = flow.encode(x, context)
    assert_close(flow.decode(noise, context), x, atol=1e-9, rtol=0)
    _, state = flow.frame_log_prob(x[:, :64], context[:, :64])
    future = flow.sample(6, context[:, 64:], state=state, generator=seeded())
    drawn = torch.randn(2, 6, 3, dtype=x.dtype, generator=seeded())
    assert_close(flow.encode(torch.cat([x[:, :64], future], 1), context)[:, 64:], drawn)


def test_gradients_pass_through_a_forecast():
    flow, (x, context, _) = random_flow(1), series(1, 7, 1)

    def forecast(past):
        _, state = flow.frame_log_prob(past, context[:, :4])
        return flow.sample(3, context[:, 4:], state=state, generator=seeded())

    torch.autograd.gradcheck(forecast, x[:, :4].requires_grad_(), fast_mode=True)


def test_a_new_flow_is_a_random_walk_with_a_running_scale():
    flow, x = ForecastFlow(1), torch.tensor([10.0, 12, 8, 11]).view(1, 4, 1)
    scales = [1, 1.01, (1 + 2) / 2 + 0.01, (1 + 2 + 4) / 3 + 0.01]
    expected = stats.norm.logpdf(x.flatten(), [0, 10, 12, 8], scales)
    assert flow.frame_log_prob(x)[0][0].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("period", [None, 3])
def test_what_is_missing_reaches_no_value_no_state_and_no_gradient(period):
    (x, context, observed), lengths = series(), torch.tensor([70, 9])
    observed[0, :5], observed[0, -3:, 0], observed[1, :, 1] = False, False, False
    results = []
    for filler in (0.0, 1e30, torch.nan, torch.inf):
        torch.manual_seed(0)
        flow, data = random_flow(period=period), x.where(observed, filler).requires_grad_()
        given = {"lengths": lengths, "observed": observed}
        flow.initialize(data, context, **given)
        scores, state = flow.frame_log_prob(data, context, **given)
        assert_close(flow(data, context, **given), scores.sum(1))
        future = flow.sample(2, context[:, :2], state=state, generator=seeded())
        gradients = torch.autograd.grad(scores.sum() + future.sum(), [data, *flow.parameters()])
        assert not gradients[0][~observed].any() and not scores[0, :5].any()
        results.append((scores, future, gradients))
    for result in results[1:]:
        assert_close(result, results[0], atol=0, rtol=0)


def test_gaps_stream_and_pad_as_whole_rows_do():
    flow, (x, context, observed) = random_flow(), series()
    observed[0, 5:60, 0] = False
    whole, last = flow.frame_log_prob(x, context, observed=observed)
    state, chunks = None, []
    for part, given, seen in zip(*(t.split(16, 1) for t in (x, context, observed)), strict=True):
        scores, state = flow.frame_log_prob(part, given, state=state, observed=seen)
        chunks.append(scores)
    assert_close((torch.cat(chunks, 1), state), (whole, last))
    _, ragged = flow.frame_log_prob(x, context, lengths=torch.tensor([70, 20]), observed=observed)
    _, alone = flow.frame_log_prob(x[1:, :20], context[1:, :20], observed=observed[1:, :20])
    assert_close([part[1:] for part in ragged[0]], list(alone[0]))
    everything = torch.ones_like(observed)
    assert_close(flow.log_prob(x, context, observed=everything), flow.log_prob(x, context))


@torch.no_grad()
def test_a_frames_missing_entry_is_integrated_out():
    flow, (x, _, observed) = random_flow(context=0), series(1, 9)
    randomize(flow.transform.transforms[0].errors, 0.2)
    _, state = flow.frame_log_prob(x[:, :8], observed=observed[:, :8])
    angles = torch.linspace(-7, 7, 501, dtype=x.dtype)
    frames = x[:, 8:].repeat(501, 1, 1)
    frames[:, 0, 1] += angles.sinh()
    density = flow.distribution(1, state=state).log_prob(frames).exp()
    marginal, _ = flow.frame_log_prob(
        x[:, 8:], state=state, observed=torch.tensor([[[1, 0, 1]]]) > 0
    )
    assert marginal.item() == pytest.approx(torch.trapezoid(density * angles.cosh(), angles).log())


@torch.no_grad()
def test_a_gap_is_bridged_by_the_season():
    x = torch.tensor([0.0, 3, 1, 7]).repeat(4).view(1, 16, 1)
    observed = (torch.arange(16) < 13).view(1, 16, 1)
    for period, expected in ((4, 7.0), (None, 0.0)):
        flow = ForecastFlow(1, period=period)
        _, state = flow.frame_log_prob(x, observed=observed)
        assert flow.sample(1, state=state, temperature=0).item() == expected


def test_it_learns_a_season_and_a_covariate_on_a_wandering_level():
    """The truth's own forecast of a value has a deviation of 0.1 times the root of the horizon."""
    price = 1e4 * torch.randn(64, 64, 1)
    season = torch.tensor([0.0, 0.6, 0.2, -0.5]).repeat(16)[:, None]
    x = 1e-3 * (50 + (0.1 * torch.randn(64, 64, 1)).cumsum(1) + season + price / 2e4)
    flow = ForecastFlow(1, 1, period=4, hidden_features=8)
    fit(flow, x[:32], price[:32], steps=40, progress=False)
    with torch.no_grad():
        _, state = flow.frame_log_prob(x[32:, :60], price[32:, :60])
        futures = flow.sample(4, price[32:, 60:], state=state, num_samples=100)
    best = 1e-4 * torch.arange(1, 5).sqrt().mean() / math.sqrt(math.pi)
    assert crps(futures, x[32:, 60:]).mean() < 1.25 * best
    assert 0.8 < coverage(futures, x[32:, 60:]) < 0.97


def test_initializing_finds_an_autoregression_and_leaves_a_random_walk_alone():
    x = torch.randn(1, 2000, 2)
    for t in range(1, 2000):
        x[:, t] += torch.tensor([0.6, 1.0]) * x[:, t - 1]
    flow = ForecastFlow(2)
    flow.initialize(x)
    pasts = x[0].view(20, 100, 2)
    expected = flow.sample(2, state=flow.frame_log_prob(pasts)[1], temperature=0)[:, -1]
    assert (expected[:, 0] - 0.6**2 * pasts[:, -1, 0]).abs().mean() < 0.15
    assert_close(expected[:, 1], pasts[:, -1, 1])


def test_initializing_finds_a_slow_covariate_of_a_series_with_no_memory():
    season = (torch.arange(1000) / 60).sin().view(1, -1, 1)
    flow, x = ForecastFlow(1, 1), 2 * season + torch.randn(1, 1000, 1)
    flow.initialize(x, season)
    low, high = (flow.sample(1, torch.full((1, 1), c), temperature=0).item() for c in (-1.0, 1.0))
    assert high - low == pytest.approx(4, rel=0.15)  # The ridge takes about a tenth.


def trained(x, steps):
    """By a plain loop of so many steps, with nothing held out, or by ``fit`` for None."""
    flow = ForecastFlow(1)
    if steps is None:
        fit(flow, x, steps=60, progress=False)
    else:
        flow.initialize(x)
    optimizer = torch.optim.Adam(flow.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps or 1)
    for _ in range(steps or 0):
        optimizer.zero_grad()
        (-flow.log_prob(x).sum() / x.numel()).backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 1)
        optimizer.step()
        schedule.step()
    return flow.requires_grad_(False)


def futures_of(flow, past, frames, count=200):
    return flow.sample(frames, state=flow.frame_log_prob(past)[1], num_samples=count)


def long(steps):
    return pytest.param(steps, marks=pytest.mark.slow)


@pytest.mark.parametrize("steps", [0, 40, long(300), long(None)])
def test_a_pegged_rate_stays_near_its_peg(real_data, steps):
    rates = np.loadtxt(real_data / "series/exchange_rate.txt.gz", delimiter=",", usecols=4)
    past, truth = torch.tensor(rates[3200:4290]).float().view(1, -1, 1).split([1000, 90], 1)
    futures = futures_of(trained(past, steps), past, 90)
    assert (futures - 0.125).abs().max() < 0.025  # Twice the past's largest step.
    assert crps(futures, truth).mean() < (past[:, -1:] - truth).abs().mean()


@pytest.mark.parametrize("steps", [0, long(300), None])
@pytest.mark.parametrize(("kind", "most"), [("steps", 1.05), ("spikes", 1.0)])
def test_rare_jumps_are_forecast_as_well_as_by_the_last_value(kind, most, steps):
    """For steps, the last value is the true median, and the true distribution gains only 5%."""
    jumps = 5 * torch.randn(41, 1030, 1) * (torch.rand(41, 1030, 1) < 0.01)
    x = 10.5 + (jumps.cumsum(1) if kind == "steps" else jumps)
    futures = futures_of(trained(x[:1, :1000], steps), x[1:, 900:1000], 30, 30)
    assert crps(futures, x[1:, 1000:]).mean() < most * (x[1:, 999:1000] - x[1:, 1000:]).abs().mean()


@pytest.mark.slow
@pytest.mark.parametrize(("share", "noise"), [(0.003, 0), (0.05, 0), (0.3, 0), (0.01, 0.003)])
def test_a_long_training_on_values_that_repeat_does_no_harm(share, noise):
    steps = 5 * torch.randn(41, 1030, 1) * (torch.rand(41, 1030, 1) < share)
    x = 10.5 + (steps + noise * torch.randn_like(steps)).cumsum(1)
    futures = futures_of(trained(x[:1, :1000], 300), x[1:, 900:1000], 30, 30)
    assert crps(futures, x[1:, 1000:]).mean() < 1.05 * (x[1:, 999:1000] - x[1:, 1000:]).abs().mean()


def test_whatever_its_tails_and_scales_no_draw_outruns_the_largest_step():
    flow, x = ForecastFlow(1).requires_grad_(False), torch.randn(1, 300, 1).cumsum(1)
    flow.initialize(x)
    layer = flow.transform.transforms[0]
    layer.errors.tails.log_power[:], layer.errors.factor[:] = -9, -9
    layer.predictor.own[:, -1] = 9
    futures = futures_of(flow, x, 60)
    assert futures.diff(dim=2).abs().mean() < x.diff(dim=1).abs().max()


@pytest.mark.parametrize("steps", [0, None])
def test_counts_come_whole_and_with_their_mean(steps):
    x = torch.poisson(torch.full((1, 1000, 1), 0.3))
    futures = futures_of(trained(x, steps), x, 30)
    assert (futures >= 0).all() and not (futures % 1).any()
    assert futures.mean() == pytest.approx(0.3, abs=0.05)
    assert (futures == 0).float().mean() == pytest.approx(math.exp(-0.3), abs=0.04)


@pytest.mark.parametrize("steps", [0, None])
def test_rain_is_as_often_zero_and_never_negative(steps):
    x = 7 * torch.empty(1, 1000, 1).exponential_() * (torch.rand(1, 1000, 1) > 0.57)
    futures = futures_of(trained(x, steps), x, 30)
    assert futures.min() == 0 and futures.max() < 3 * x.max()
    assert (futures == 0).float().mean() == pytest.approx(0.57, abs=0.05)


@pytest.mark.slow
def test_a_long_training_on_few_values_does_no_harm():
    spots = pytest.importorskip("statsmodels.datasets.sunspots").load().data["SUNACTIVITY"]
    x = torch.tensor(spots.to_numpy()).float().view(1, -1, 1)
    past, truth = x[0, 121:].unfold(0, 111, 1).mT.split([100, 11], 1)
    short, longer = (futures_of(trained(x[:, :221], n), past, 11, 100) for n in (100, 400))
    assert crps(longer, truth).mean() < 1.05 * crps(short, truth).mean()
    assert coverage(longer, truth, 0.8) > coverage(short, truth, 0.8) - 0.05


X = torch.zeros(2, 5, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.log_prob(X, observed=X), "booleans of shape"),
        (lambda f: f.log_prob(X, observed=X[..., 0] == 0), r"\(2, 5, 3\), got torch.bool"),
        (lambda f: f.log_prob(X, X), "context_features"),
        (lambda f: f.initialize(X / 0), "observed=x.isfinite"),
        (lambda f: f.initialize(X, observed=X + torch.arange(3) != 1), r"none of \[1\]"),
        (lambda f: ForecastFlow(3, 3).initialize(X, X / 0), "finite context"),
        (lambda f: ForecastFlow(3, period=1), "period to be an integer of 2 or more"),
        (
            lambda f: f.sample(1, state=ForecastFlow(3, period=9).frame_log_prob(X)[1]),
            "same transform",
        ),
        (
            lambda f: ForecastFlow(3, period=9).sample(1, state=f.frame_log_prob(X)[1]),
            r"got \[\(2, 49, 3\)",
        ),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(ForecastFlow(3))
