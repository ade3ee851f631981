"""What fit holds out, when it stops, and which weights it keeps."""

import copy

import pytest
import torch
from torch.testing import assert_close

from flowkit.flows import ActNorm, FlowPrior, ForecastFlow, LSTMFlow, SequenceFlow, fit
from flowkit.flows._windows import Windows
from flowkit.metrics import crps
from tests.randomness import randomize, seeded


def test_it_stops_by_itself_and_keeps_the_weights_that_suit_the_end(capsys):
    flow, x = LSTMFlow(1, layers=0, hidden_features=16).eval(), torch.randn(1, 40, 1).cumsum(1)
    history = fit(flow, x)
    losses = [record["validation"] for record in history]
    assert history[-1]["step"] < 1500 and min(losses) < losses[-1] and not flow.training
    assert -flow.frame_log_prob(x)[0][0, 34:].mean().item() == pytest.approx(min(losses), abs=1e-5)
    assert "validation=" in capsys.readouterr().err


def test_the_end_of_each_row_takes_no_step_and_padding_is_never_read():
    x, lengths, histories = torch.randn(2, 200, 1), torch.tensor([200, 20]), []
    for end, padding in ((0, 0), (9, torch.nan)):
        x[0, 170:], x[1, 17:], x[1, 20:] = end, end, padding
        flow = SequenceFlow(ActNorm(1), 1)
        given = {"lengths": lengths, "generator": seeded(), "initialize": False, "steps": 40}
        histories.append(fit(flow, x, progress=False, **given))
    assert [r["training"] for r in histories[0]] == [r["training"] for r in histories[1]]
    assert histories[1][0]["validation"] - histories[0][0]["validation"] == pytest.approx(81 / 2)


def test_a_generator_repeats_a_fit_on_arrays_with_gaps_and_covariates():
    x, context = torch.randn(2, 300, 2).double().cumsum(1), torch.randn(2, 300, 1)
    x[torch.rand(x.shape) < 0.2] = torch.nan
    flows = [flow := ForecastFlow(2, 1, hidden_features=4), copy.deepcopy(flow)]
    for flow in flows:
        given = {"observed": x.isfinite().numpy(), "generator": seeded(), "steps": 3}
        with torch.no_grad():
            history = fit(flow, x.numpy(), context.numpy(), progress=False, **given)
    assert [record["step"] for record in history] == [0, 3]
    assert_close(flows[0].state_dict(), flows[1].state_dict(), atol=0, rtol=0)


def test_a_forecast_is_scored_with_all_the_past_that_it_reads():
    """Its 28 periods reach farther back than a window of training does."""
    x, context = torch.randn(1, 600, 2).cumsum(1), torch.randn(1, 600, 1)
    flow, observed = randomize(ForecastFlow(2, 1, period=12), 0.1), torch.rand(x.shape) > 0.2
    given = {"observed": observed, "initialize": False, "steps": 0, "progress": False}
    scores = flow.frame_log_prob(x, context, observed=observed)[0][0, 510:]
    expected = -scores.sum().item() / observed[0, 510:].sum().item()
    assert fit(flow, x, context, **given)[0]["validation"] == pytest.approx(expected, abs=1e-5)


def test_the_last_stages_loss_follows_the_crps_of_counts_and_has_a_gradient():
    x = torch.poisson(torch.full((1, 2000, 1), 9.0))
    flow, observed = ForecastFlow(1, hidden_features=4), torch.rand(x.shape) > 0.1
    flow.initialize(x)
    data = Windows(flow, x.where(observed, torch.nan), None, None, observed, 0.5, seeded())
    past, truth = x[0, 900:].unfold(0, 53, 5).mT.split([50, 3], 1)
    weights, terms, scores = flow.transform.transforms[0].predictor.own, [], []
    for bias in (0.0, 1.0):
        weights.data[0, -2] += bias
        terms.append(data.validation(3) - data.validation(0))
        with torch.no_grad():
            futures = flow.sample(3, state=flow.frame_log_prob(past)[1], num_samples=10)
        scores.append(crps(futures, truth).mean())
    assert terms == pytest.approx([0, 4 * (scores[1] / scores[0]).log().item()], rel=0.2, abs=1e-6)
    term = data._forecasts(0 * data.cuts, data.cuts, 32, 3, seeded())
    assert torch.autograd.grad(term, weights)[0][0, -2] > 0


@pytest.mark.parametrize("last", [0, 1], ids=["no error", "few errors"])
def test_worse_forecasts_of_rare_counts_never_validate_better(last):
    x, flow = torch.zeros(1, 400, 1), ForecastFlow(1, hidden_features=4)
    x[0, :300:25] = 1
    flow.initialize(x)
    data, terms = Windows(flow, x, None, None, None, 0.15, seeded()), {}
    for bias in (6 * last, -9, 6, 9):
        flow.transform.transforms[0].predictor.own.data[0, -2] = bias
        terms[bias] = data.validation(2) - data.validation(0)
    assert terms[-9] <= terms[6] + 1e-6 <= terms[9] + 2e-6


def test_a_long_periods_forecasts_are_validated_in_parts(monkeypatch):
    flow, x = ForecastFlow(1, period=2, hidden_features=4), torch.randn(1, 300, 1).cumsum(1)
    flow.initialize(x)
    data, sizes, sample = Windows(flow, x, None, None, None, 0.15, seeded()), [], flow.sample

    def noiseless(*given, state, **options):
        sizes.append(state[0][0].numel())
        return sample(*given, state=state, **options, temperature=0)

    monkeypatch.setattr(flow, "sample", noiseless)
    whole = data.validation(2)
    monkeypatch.setattr("flowkit.flows._windows._RECALLED", 20_000)
    assert data.validation(2) == pytest.approx(whole, abs=1e-5)
    assert max(sizes[1:]) <= 20_000 < sum(sizes[1:]) == sizes[0]


@pytest.mark.slow
def test_a_stage_of_forecasts_follows_those_of_the_likelihood_and_loses_nothing():
    x, flows, histories = torch.randn(2, 400, 1).cumsum(1), [], []
    for horizon in (0, 4, 5):  # The 120 held-out values are too few for the last.
        torch.manual_seed(0)
        flows.append(ForecastFlow(1, hidden_features=4))
        histories.append(fit(flows[-1], x, horizon=horizon, progress=False))
    plain, with_forecasts, too_few = histories
    assert plain == too_few != with_forecasts and plain[:7] == with_forecasts[:7]
    assert flows[1](x).sum().item() / 800 == pytest.approx(flows[0](x).sum().item() / 800, abs=0.03)


def test_a_prior_takes_sorted_and_padded_vectors_and_leaves_frozen_weights():
    context = torch.linspace(-1, 1, 200)[:, None]
    x = 3 * context[:, None] + torch.randn(200, 4, 2)
    x[:, 3] = torch.nan
    prior = FlowPrior(2, 0, 8, context_features=1)
    frozen = prior.flow.transform.transforms[0].shift.requires_grad_(False)
    fit(prior, x, context, lengths=torch.full((200,), 3), steps=100, progress=False)
    assert_close(prior.sample(2000, torch.ones(1)).mean(0), torch.full((2,), 3.0), atol=0.4, rtol=0)
    assert not frozen.any()


def test_a_rate_that_diverges_leaves_the_weights_as_good_as_they_were():
    prior, x = FlowPrior(2, 2, 8), torch.randn(100, 2)
    fit(prior, x, learning_rate=1e6, progress=False)
    assert -prior(x).mean() < 3.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fit(ForecastFlow(2), x[0]), "the batch comes first"),
        (lambda x: fit(ForecastFlow(2), x[:1, :1]), "frames to hold out, got 1"),
        (lambda x: fit(ForecastFlow(2), x.log()), "observed=x.isfinite"),
        (lambda x: fit(FlowPrior(2), x, observed=x > 0), "only a ForecastFlow"),
        (lambda x: fit(FlowPrior(2), x, held_out=0), "between 0 and 1"),
        (lambda x: fit(FlowPrior(2, support="counts"), x, initialize=False), "outside the flow's"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(3, 10, 2))
