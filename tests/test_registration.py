"""Every deformation here is a closed form that SciPy applies, so CPAB made none of them."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from flowkit.registration import register
from flowkit.registration._lbfgs import minimise
from flowkit.spatial import AffineDecomposed, displacement, warp


def pair(shape, seed=0, shift=1.0):
    """Moving and fixed textures, and where each fixed pixel came from."""
    rng, places = np.random.default_rng(seed), np.indices(shape).astype(float)
    scene = sum(
        w * ndimage.gaussian_filter(rng.normal(size=np.add(shape, 40)), w) for w in (1.5, 5)
    )
    waves = [np.sin(5 * x / n + seed) for x, n in zip(places, shape, strict=True)]
    flow = shift + 0.04 * max(shape) * np.roll(waves, 1, 0)
    moving, fixed = (ndimage.map_coordinates(scene, x + 20) for x in (places, places + flow))
    arrays = moving[None, None], fixed[None, None], flow[None, ::-1].copy()
    return [torch.tensor(x, dtype=torch.float32) for x in arrays]


def error(t, flow):
    """The mean distance in pixels, away from the border."""
    distances = (displacement(t.inv, flow.shape[2:]) - flow).norm(dim=1)
    return distances[(..., *[slice(n // 6, -n // 6) for n in flow.shape[2:]])].flatten(1).mean(1)


@pytest.mark.parametrize("shape", [(100,), (36, 48), (14, 16, 18)], ids=str)
def test_a_smooth_deformation_is_recovered(shape):
    moving, fixed, flow = pair(shape)
    assert error(register(moving, fixed), flow) < 0.2


@pytest.mark.parametrize(
    ("similarity", "change"),
    [
        ("squared", lambda x: x),
        ("correlation", lambda x: (x + 5) * torch.linspace(1, 1.3, x.shape[-1])),
        ("information", lambda x: (3 * x).cos()),
    ],
)
def test_each_similarity_bears_its_change_of_intensities_in_any_units(similarity, change):
    moving, fixed, flow = pair((40, 40))
    t = register(1e-6 * moving, 1e-6 * change(fixed), similarity=similarity)
    assert error(t, flow) < 0.3


def test_outlines_that_do_not_touch():
    x, y = torch.meshgrid(*[torch.linspace(-1, 1, 40)] * 2, indexing="xy")
    disc, square = (m.float()[None, None] for m in (x.hypot(y) < 0.3, x.abs().max(y.abs()) < 0.5))
    assert (warp(disc, register(disc, square)) - square).square().mean() < 0.005


def test_rows_are_solved_apart_and_broadcast():
    moving, near, near_flow = pair((100,))
    _, far, far_flow = pair((100,), shift=-12)
    with torch.inference_mode(), torch.autocast("cpu"):
        t = register(moving.double(), torch.cat([near, far, moving, 0 * near]).double())
    assert (error(t[:2], torch.cat([near_flow, far_flow])) < 0.2).all()
    assert displacement(t[2], (100,)).abs().max() < 0.01
    assert displacement(t[3], (100,)).isfinite().all()
    alone = register(moving.double().requires_grad_(), far.double())
    assert_close(displacement(alone, (100,)), displacement(t[1], (100,)), atol=1e-3, rtol=0)
    assert not displacement(alone, (100,)).requires_grad
    assert register(moving[:0], far).batch_size == 0


def test_a_mask_hides_whatever_is_under_it():
    moving, fixed, flow = pair((100,))
    mask = (torch.arange(100) // 10 != 4).view(1, 1, -1)
    t = register(moving, torch.where(mask, fixed, torch.tensor([[[math.nan]], [[9]]])), mask=mask)
    # Each row meets itself, since some CPUs round a matrix product's rows differently.
    clean = register(moving, fixed.expand(2, -1, -1), mask=mask)
    assert_close(displacement(t, (100,)), displacement(clean, (100,)), atol=0, rtol=0)
    assert (error(t, flow) < 0.3).all()


@pytest.mark.parametrize(("angle", "guess"), [(0.55, None), (2.5, 2.4)])
def test_an_affine_map_between_images_of_two_sizes(angle, guess):
    moving, family = pair((48, 48))[0], AffineDecomposed()
    true = family(torch.tensor([[0.05, -0.05, angle, 0, 0.2, -0.1]]))
    initial = guess and family(torch.tensor([[0, 0, guess, 0, 0.15, 0]]))
    t = register(moving, warp(moving, true, size=(36, 36)), deformable=False, initial=initial)
    assert_close(t.matrix, true.matrix, atol=0.01, rtol=0)


def test_the_optimiser_solves_each_row_of_rosenbrocks_valley():
    ends = torch.tensor([1.0, -0.5, 0.0], dtype=torch.float64)

    def cost(x):
        return (ends - x[:, 0]) ** 2 + 100 * (x[:, 1] - x[:, 0] ** 2) ** 2

    found = minimise(cost, torch.zeros(3, 2).double(), 80, max_step=1)
    assert_close(found, torch.stack([ends, ends**2], 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"moving": np.zeros((2, 1, 8, 8))}, "as a tensor"),
        ({"fixed": torch.zeros(2, 1, 8, 8, dtype=torch.uint8)}, r"call \.float"),
        ({"moving": torch.zeros(8, 8)}, r"\(B, C, H, W\)"),
        ({"moving": torch.zeros(2, 1, 1, 8)}, "2 or more pixels"),
        ({"moving": torch.zeros(2, 3, 8, 8)}, "same axes, channels"),
        ({"moving": torch.zeros(3, 1, 8, 8)}, "batch of 1"),
        ({"fixed": torch.full((2, 1, 8, 8), math.nan)}, "mask="),
        ({"mask": torch.ones(8, 8)}, "mask as a tensor of shape"),
        ({"mask": torch.zeros(2, 1, 8, 8)}, "keeps a pixel"),
        ({"similarity": "ncc"}, "similarity among"),
        ({"smoothness": -1}, "smoothness"),
        ({"cell_size": 0}, "cell_size"),
        ({"initial": torch.eye(3)}, "expected a transform"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message):
    good = {"moving": torch.rand(2, 1, 8, 8), "fixed": torch.rand(2, 1, 8, 8)}
    with pytest.raises((ValueError, TypeError), match=message):
        register(**good | arguments)
