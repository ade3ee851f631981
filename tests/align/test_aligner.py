import copy

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d
from sklearn.neighbors import NearestCentroid

from flowkit_examples.align import Aligner
from flowkit_examples.align.data import class_names, make_beats, resampled, select, summary
from flowkit_examples.align.model import _view
from flowkit_examples.align.posterior import _channels, _shapes
from flowkit_examples.align.scoring import Alignment, align, align_each, score
from flowkit_examples.data.read.series import SeriesSet


def randomised(*arguments, **options):
    model = Aligner(*arguments, **options)
    torch.nn.init.normal_(model.localizer[-1].weight, std=0.2)
    torch.nn.init.normal_(model.templates, std=0.1)
    return model


def test_a_new_model_is_the_identity():
    series = torch.rand(3, 2, 20)
    torch.testing.assert_close(Aligner(2, 20)(series)[0], series)


@pytest.mark.parametrize("length", [30, 300])
@pytest.mark.parametrize("fixed_ends", [False, True])
def test_the_result_is_the_series_read_at_the_inverse_warp(fixed_ends, length):
    series = torch.randn(3, 2, length, dtype=torch.float64)
    aligned, t = randomised(2, 30, fixed_ends=fixed_ends).requires_grad_(False)(series)
    grid = torch.linspace(-1, 1, length, dtype=torch.float64)
    sources = t.inv(grid[:, None])[..., 0]
    expected = [
        [np.interp(s, grid, row) for row in x] for s, x in zip(sources, series, strict=True)
    ]
    np.testing.assert_allclose(aligned, expected, atol=1e-10)
    assert (sources - grid).abs().max() > 0.01
    assert (sources.diff() > 0).all()
    assert torch.allclose(sources[:, [0, -1]], grid[[0, -1]]) == fixed_ends


def test_a_second_pass_warps_the_first_result():
    series, model = torch.randn(3, 1, 30), randomised(1, 30)
    points = torch.linspace(-1, 1, 7)[:, None]
    aligned, first = model(series)
    _, second = model(aligned)
    model.passes = 2
    torch.testing.assert_close(model(series)[1](points), second(first(points)))


@pytest.mark.parametrize("fixed_ends", [False, True])
@torch.no_grad()
def test_refinements_find_a_known_warp_of_the_nearest_template(fixed_ends):
    """The network is untrained, and so gives the identity."""
    grid = torch.linspace(-1, 1, 200)

    def waves(times):
        return torch.stack([torch.sin(9 * times), torch.cos(7 * times)])

    model = Aligner(2, 200, 2, fixed_ends=fixed_ends, stiffness=0, refinements=3)
    model.templates.copy_(torch.stack([-waves(grid), waves(grid)]) / 5)
    clock = grid + 0.05 * torch.sin(torch.pi * grid)
    _, t = model(torch.stack([waves(clock), -waves(clock)]))
    torch.testing.assert_close(t(grid[:, None])[..., 0], clock.expand(2, -1), atol=3e-3, rtol=0)


def calibrated(series):
    """Its network is random, and so bends every series for no reason."""
    model = Aligner(*series.shape[1:], refinements=3, cautious=True)
    torch.nn.init.normal_(model.localizer[-1].weight, std=0.03)
    model.initialize(series)
    model.calibrate(series)
    return model.requires_grad_(False)


def smooth_noise(*shape):
    return torch.from_numpy(gaussian_filter1d(torch.randn(shape).numpy(), 4, mode="wrap")) * 3


def test_the_posterior_mends_rough_warps_and_leaves_each_shape_where_it_was():
    """The first motions shift by a quarter too little, and they part the shapes."""
    grid, groups = torch.linspace(-1, 1, 128), torch.arange(20) % 2
    shifts, signs = torch.linspace(-0.2, 0.2, 10).repeat_interleave(2), 2 * groups - 1
    x = (signs[:, None] * torch.exp(-(((grid + shifts[:, None]) / 0.1) ** 2)))[:, None]
    model, first = Aligner(1, 128, cautious=True), torch.zeros(20, 17)
    first[:, 0] = 1.5 * shifts + 0.3 * signs
    model.posterior.fit(x, first, model._bounded)
    t = model.posterior(x, first, model._bounded, 2)
    assert model.posterior.count == 2
    assert t(-shifts[:, None, None]).abs().max() < (grid[1] - grid[0]) / 2


def test_a_cautious_model_leaves_series_that_differ_by_noise_alone():
    grid = torch.linspace(-1, 1, 100)
    series = torch.sin(6 * grid) + smooth_noise(60, 1, 100) / 2
    model = calibrated(series[:30])

    def moved():
        return (model(series[30:])[1](grid[:, None])[..., 0] - grid).std(0).mean()

    cautious = moved()
    model.posterior = None
    assert cautious < moved() / 10


def test_shapes_that_the_warps_hid_are_still_told_apart():
    signs, noise = torch.tensor([1, -1] * 10), torch.randn(20, 1, 30)
    ramps = signs[:, None, None] * torch.linspace(-1, 1, 30) + noise / 10
    assert (_shapes(ramps, noise / 4) == 0).tolist() in ((signs > 0).tolist(), (signs < 0).tolist())
    assert not _shapes(ramps, noise / 100).any()


def test_a_copy_of_a_channel_is_no_further_evidence():
    noise = torch.randn(50, 3, 128)
    assert _channels(noise) == pytest.approx(3, abs=0.05)
    assert _channels(noise[:, [0, 0, 1, 1]]) == pytest.approx(2, abs=0.05)


def test_a_step_is_the_least_of_its_linear_problem():
    posterior = calibrated(smooth_noise(12, 2, 128)).posterior.double()
    posterior.stiffness.fill_(0.5)
    aligned, motion = smooth_noise(1, 2, 128).double(), torch.randn(1, 17).double() / 10
    template = posterior.templates[0]
    slopes = torch.from_numpy(np.gradient(template.numpy(), 2 / 127, axis=1))
    best, cost, _ = posterior._step(aligned, motion, 0)
    best.requires_grad_()
    residual = aligned[0] - slopes * ((best - motion) @ posterior.basis) - template
    prior = 0.5 * (best - posterior.offsets[0]).square() @ posterior.roughness
    expected = (residual @ posterior.precision @ residual.T).trace() + prior
    torch.testing.assert_close(cost, expected)
    assert torch.autograd.grad(expected, best)[0].abs().max() < 1e-6


def test_constant_series_stay_as_they_are():
    series = torch.full((12, 2, 20), 3.0)
    torch.testing.assert_close(calibrated(series)(series)[0], series)


@pytest.mark.parametrize("length", [256, 301, 5000])
def test_a_long_series_is_seen_as_adaptive_pooling_shows_it(length):
    series = torch.randn(2, 3, length) + 1
    expected = torch.nn.functional.adaptive_avg_pool1d(series, 128)
    torch.testing.assert_close(_view(series), expected, atol=1e-4, rtol=0)


def test_warps_do_not_depend_on_units():
    series, model = torch.randn(6, 2, 30), randomised(2, 30, refinements=1)
    units = torch.tensor([[1e4], [1e-4]])
    other = copy.deepcopy(model)
    model.initialize(series)
    other.initialize((series + 3) * units)
    aligned = other((series + 3) * units)[0] / units - 3
    torch.testing.assert_close(aligned, model(series)[0], atol=1e-3, rtol=0)


def test_the_loss_at_the_identity_has_a_closed_form():
    model = Aligner(1, 8, 2, jitter=0)
    model.templates.data[1] = 0.6  # The templates are 0 and 3.
    loss = model.loss(torch.ones(1, 1, 8), torch.tensor([1]))
    assert loss.terms["misfit"].item() == pytest.approx(4)
    assert loss.total.item() == pytest.approx(4 + 0.1 * np.log(1 + 4**3))


@torch.no_grad()
def test_the_papers_misfit_is_the_variance_of_the_aligned_series():
    model, series = randomised(1, 30, jitter=0, misfit="variance"), torch.randn(5, 1, 30)
    aligned, _ = model(series)
    model.templates[0] = aligned.mean(0) / 5
    misfit = model.loss(series, torch.zeros(5, dtype=torch.long), progress=0.0).terms["misfit"]
    torch.testing.assert_close(misfit.mean(), aligned.var(0, correction=0).mean())


def test_a_series_is_aligned_alike_in_any_company():
    model = calibrated(smooth_noise(12, 2, 30))
    rng = np.random.default_rng(0)
    values = [rng.normal(size=(2, length)) for length in (30, 9, 300, 30)]
    values[3] *= 1000
    series = SeriesSet(list("abcd"), values)
    for row, together in enumerate(zip(*align_each(model, series), strict=True)):
        for part, (alone,) in zip(together, align_each(model, select(series, [row])), strict=True):
            assert part.shape[-1] == values[row].shape[1]
            np.testing.assert_allclose(part, alone, atol=1e-4 * abs(alone).max())


def test_a_gap_is_bridged_and_counted():
    series = SeriesSet(["a", "b"], [np.array([[0.5, np.nan, 2.5, 3.5, 4.5]]), np.ones((1, 7))])
    assert resampled(series.values, 5)[0, 0].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert "5 to 7 steps, 1 channel, no labels, 1 missing" in summary(series)


def test_shortening_keeps_a_narrow_peak():
    spike = np.zeros((1, 1001))
    spike[0, 505] = 1
    assert resampled([spike], 101).max() > 0.05


@pytest.mark.parametrize("progress", [0.0, 1.0])
def test_a_batch_costs_the_mean_of_its_series(progress):
    model, series, classes = (
        randomised(2, 30, 3, jitter=0),
        torch.randn(4, 2, 30),
        torch.arange(4) % 3,
    )
    halves = [model.loss(series[i::2], classes[i::2], progress=progress).total for i in range(2)]
    torch.testing.assert_close(
        model.loss(series, classes, progress=progress).total, sum(halves) / 2
    )


@pytest.mark.parametrize("bfloat16", [False, True])
def test_constant_series_have_finite_gradients(bfloat16):
    model, series = Aligner(1, 20, 2), torch.full((4, 1, 20), 3.0)
    model.initialize(series)
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        loss = model.loss(series, torch.tensor([0, 1, 0, 1]), progress=0.0)
    loss.total.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_accuracy_agrees_with_scikit_learn():
    model, train, test = randomised(1, 128, 3), make_beats(30, 0), make_beats(60, 1)
    seen, new = align(model, train, 128), align(model, test, 128)
    model.centroids.copy_(torch.from_numpy(seen.means()))
    for stage, accuracy in score(model, class_names(train), new)["accuracy"].items():
        judge = NearestCentroid().fit(getattr(seen, stage)[:, 0], train.classes)
        assert accuracy == pytest.approx(judge.score(getattr(new, stage)[:, 0], test.classes))


def test_squeezing_peaks_away_lowers_the_variance_but_not_the_fit_error():
    before = np.array([[[0, 1.0, 0, 0, 0]], [[0, 0, 0, 1.0, 0]]])
    sources = np.array([[0, 0.5, 0.6, 0.75, 1], [0, 0.25, 0.4, 0.5, 1]])
    squeezed = Alignment(SeriesSet(["a", "b"], list(before)), before, before * 0, sources)
    assert score(Aligner(1, 5), [], squeezed) == {
        "variance": {"before": 0.1, "after": 0},
        "fit_error": {"before": 0.1, "after": 0.2},
        "shapes": 1,
    }


def test_classes_that_a_warp_made_alike_show_in_the_variance_between_them():
    before = np.array([[[0, 1.0, 0, 0, 0]], [[0, 0, 0, 1.0, 0]]])
    series, sources = SeriesSet(["a", "b"], list(before), ["early", "late"]), np.zeros((2, 5))
    merged = Alignment(series, before, before[[0, 0]], sources)
    assert score(Aligner(1, 5), [], merged)["between"] == {"before": 0.1, "after": 0}


@pytest.mark.parametrize(
    ("series", "message"),
    [(torch.rand(2, 20, 1), "time comes last"), (torch.full((2, 1, 20), torch.nan), "gaps")],
)
def test_bad_series(series, message):
    with pytest.raises(ValueError, match=message):
        Aligner(1, 20)(series)
