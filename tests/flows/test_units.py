"""The data's units change no training, and weights from before that was so still load."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from flowkit.flows import FlowPrior, ForecastFlow, LSTMFlow
from tests.randomness import randomize, seeded

FLOWS = {
    "LSTMFlow": lambda: LSTMFlow(3, layers=1, hidden_features=8),
    "ForecastFlow": lambda: ForecastFlow(3, period=2, hidden_features=8),
    "FlowPrior": lambda: FlowPrior(3, 2, 8),
}


def trained(name, x):
    torch.manual_seed(0)
    flow = FLOWS[name]().to(x.dtype)
    flow.initialize(x)
    optimizer = torch.optim.Adam(flow.parameters(), 1e-2, eps=1e-3)  # Or it amplifies rounding.
    before = flow.log_prob(x).mean()
    for _ in range(5):
        optimizer.zero_grad()
        (-flow.log_prob(x).mean()).backward()
        optimizer.step()
    assert flow.log_prob(x).mean() > before + 0.01
    return flow.log_prob(x).reshape(len(x), -1).sum(1) / x.shape[1]


@pytest.mark.parametrize("name", FLOWS)
@pytest.mark.parametrize(
    ("constant", "dtype", "tolerance"), [(False, torch.float32, 1e-3), (True, torch.float64, 1e-9)]
)
def test_training_does_not_depend_on_units(name, constant, dtype, tolerance):
    x = 5 + torch.randn(8, 12, 3, dtype=dtype).cumsum(1)
    x[..., 1] += x[..., 0]
    if constant:
        x[..., 2] = 4.0
    expected = trained(name, x)
    for units in torch.tensor([[1e-6] * 3, [1e6] * 3, [1e-12, 1.0, 1e20]], dtype=dtype):
        assert_close(trained(name, x * units) + units.log().sum(), expected, atol=tolerance, rtol=0)


def test_weights_of_the_first_release_give_the_same_values():
    """Release 0.1.0 wrote the file. It is never regenerated."""
    stored = load_file(Path(__file__).with_name("release-0.1.0.safetensors"))
    x, context = stored["x"], stored["context"]
    flow, prior = LSTMFlow(3, 2, 2, 4), FlowPrior(3, 2, 4)
    flow.initialize(100 * x, context)  # Loading must forget these units.
    for prefix, module in {"flow/": flow, "prior/": prior}.items():
        names = [name for name in stored if name.startswith(prefix)]
        module.load_state_dict({name.removeprefix(prefix): stored[name] for name in names})
    assert_close(flow.log_prob(x, context, lengths=torch.tensor([4, 2])), stored["flow log_prob"])
    assert_close(flow.sample(4, context, generator=seeded()), stored["flow sample"])
    assert_close(prior.log_prob(x), stored["prior log_prob"])
    assert_close(prior.sample(2, generator=seeded()), stored["prior sample"])


def test_weights_from_before_supports_and_splines_give_the_same_values():
    """Release 800b80d wrote the file. It is never regenerated."""
    stored = load_file(Path(__file__).with_name("release-800b80d.safetensors"))
    x, context = stored["x"], stored["context"]

    def load(name, module):
        keys = [key for key in stored if key.startswith(name + "/")]
        module.load_state_dict({key.partition("/")[2]: stored[key] for key in keys})
        return module

    flow = ForecastFlow(3, 2, period=2, hidden_features=4)
    flow.initialize(x.abs().round(), context)  # Loading must forget that these were counts.
    load("forecast", flow)
    assert_close(flow(x, context, observed=stored["observed"]), stored["forecast log_prob"])
    values, gaps, *memory = flow.frame_log_prob(x, context)[1][0]
    state = ((values[:, -49:], gaps[:, -49:], *memory), (), ())  # As that release gave it.
    future = flow.sample(5, context[:, :5], state=state, generator=seeded())
    assert_close(future, stored["forecast sample"], atol=1e-4, rtol=1e-5)
    flow.initialize(x.abs().round(), context)
    assert flow.support == "real"
    for name, width in {"prior": 0, "conditional": 2}.items():
        prior = load(name, randomize(FlowPrior(1, 2, 4, context_features=width)))
        given = context[0] if width else None
        assert_close(
            prior.log_prob(x[0, :, :1], given), stored[f"{name} log_prob"], atol=1e-5, rtol=1e-5
        )
        assert_close(
            prior.sample(60, given, generator=seeded()),
            stored[f"{name} sample"],
            atol=1e-5,
            rtol=1e-5,
        )
