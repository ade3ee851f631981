import numpy as np
import pytest
import torch
from scipy import stats

from flowkit.metrics import coverage, crps


@pytest.mark.parametrize("count", [1, 2, 17])
def test_crps_is_its_definition_by_pairs(count):
    rng = np.random.default_rng(0)
    samples, truth = rng.integers(0, 9, (count, 4, 3)), 9 * rng.random((4, 3))
    expected = abs(samples - truth).mean(0) - abs(samples - samples[:, None]).mean((0, 1)) / 2
    np.testing.assert_allclose(crps(samples, truth), expected)
    scores = crps(torch.tensor(samples, dtype=torch.bfloat16), truth)
    torch.testing.assert_close(scores, torch.tensor(expected).float())


def test_crps_of_a_gaussian_has_its_closed_form_far_from_zero():
    samples, z = stats.norm.ppf((np.arange(2000) + 0.5) / 2000), 0.7
    expected = z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5
    assert crps(1e9 + 3 * samples, 1e9 + 3 * z) == pytest.approx(3 * expected, rel=1e-4)


def test_crps_has_gradients_and_keeps_a_missing_truth_to_itself():
    samples = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    torch.autograd.gradcheck(lambda samples: crps(samples, [0.0, 1.0]), samples)
    assert crps(samples, [0.0, np.nan]).isnan().tolist() == [False, True]


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_coverage_of_a_perfect_forecast(level):
    draws = torch.randn(41, 20_000)
    assert coverage(draws[1:], draws[0], level) == pytest.approx(level * 39 / 41, abs=0.01)
    assert coverage(torch.ones(3, 2), [1, 2], level) == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crps(np.zeros((3, 5)), np.zeros(3)), "samples come first"),
        (lambda: crps(np.zeros((0, 5)), np.zeros(5)), "S > 0"),
        (lambda: coverage(np.zeros((3, 5)), np.zeros((5, 1))), "samples come first"),
        (lambda: coverage(np.zeros((3, 1)), [np.nan]), "finite truth"),
        (lambda: coverage(np.zeros((3, 0)), []), "at least one"),
        (lambda: coverage(np.zeros((3, 1)), [0], 90), "such as 0.9"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
