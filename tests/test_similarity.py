import math

import numpy as np
import pytest
import torch
from sklearn.metrics import mutual_info_score
from torch.testing import assert_close

from flowkit.losses import local_correlation, mutual_information, smoothness_penalty

shapes = pytest.mark.parametrize("shape", [(17,), (6, 7), (4, 5, 3)], ids=str)
similarities = pytest.mark.parametrize("similarity", [local_correlation, mutual_information])


@shapes
def test_correlation_is_that_of_the_pixels_that_count_in_each_window(shape):
    a, b = torch.rand(2, 1, 1, *shape).double()
    mask = torch.rand(1, 1, *shape) > 0.2
    keep = mask[0, 0].numpy()
    x, y = (image[0, 0].numpy() / image[mask].std(correction=0).item() for image in (a, b))
    values = []
    for place in np.argwhere(keep):
        window = tuple(slice(max(i - 1, 0), i + 2) for i in place)
        c = np.cov(x[window][keep[window]], y[window][keep[window]], bias=True) + 1e-3
        values.append(c[0, 1] / math.sqrt(c[0, 0] * c[1, 1]))
    assert local_correlation(a, b, window=3, mask=mask).item() == pytest.approx(np.mean(values))


def test_information_of_well_separated_levels_is_that_of_their_labels():
    a = torch.randint(3, (1, 1, 900))
    b = (a + (torch.rand(a.shape) < 0.3)) % 3
    expected = mutual_info_score(a.flatten(), b.flatten())
    assert mutual_information(a.double(), b.double()).item() == pytest.approx(expected)


def test_information_of_correlated_gaussians():
    a, noise = torch.randn(2, 1, 1, 200, 200)
    assert mutual_information(a, 0.6 * noise - 0.8 * a) == pytest.approx(-math.log(0.6), abs=0.03)
    assert mutual_information(a, noise) < 0.01


@similarities
def test_units_rows_and_what_a_mask_hides_do_not_matter(similarity):
    a, b = torch.rand(2, 3, 2, 9, 12).double()
    expected = torch.cat([similarity(a[[k], ..., :8], b[[k], ..., :8]) for k in range(3)])
    a[..., 8:] = b[..., 8:] = math.nan
    mask = a[:1, :1].isfinite()
    value = similarity(1e-9 * a.requires_grad_(), 1e9 * (b + 5), mask=mask)
    assert_close(value, expected)
    assert torch.autograd.grad(value.sum(), a)[0].isfinite().all()


@similarities
@shapes
def test_gradients(similarity, shape):
    inputs = [torch.rand(2, 2, *shape).double().requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(similarity, inputs, fast_mode=True)


@similarities
def test_flat_images_and_empty_masks_have_finite_gradients(similarity):
    a, b = torch.full((2, 1, 8, 8), 0.1, requires_grad=True), torch.rand(2, 1, 8, 8)
    value = similarity(a, b, mask=torch.tensor([1, 0]).view(2, 1, 1, 1).expand(2, 1, 8, 8))
    assert value[1] == 0
    assert torch.autograd.grad(value.sum(), a)[0].isfinite().all()


def test_penalties_of_polynomials():
    y, x = torch.meshgrid(torch.arange(5.0), torch.arange(7.0), indexing="ij")
    plane, bowl = torch.stack([3 * x + 4 * y, x])[None], (x**2 + 3 * x * y)[None, None]
    assert smoothness_penalty(plane, order=1) == 26
    assert smoothness_penalty(plane) == 0
    assert smoothness_penalty(bowl) == 2**2 + 2 * 3**2
    assert smoothness_penalty(4 * x[None, None], order=1, knee=3) == pytest.approx(2 * 3 * (5 - 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: local_correlation(x, x, window=4), "odd window"),
        (lambda x: local_correlation(x, x[..., 1:]), "one shape"),
        (lambda x: local_correlation(x, x, mask=x[0]), "mask as a tensor of shape"),
        (lambda x: mutual_information(x, x, bins=2), "bins"),
        (lambda x: mutual_information(x.long(), x), "floating-point"),
        (lambda x: smoothness_penalty(x[0, 0]), r"\(B, C, L\)"),
        (lambda x: smoothness_penalty(x, order=3), "order"),
        (lambda x: smoothness_penalty(x, knee=0), "knee"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.rand(2, 1, 6, 6))
