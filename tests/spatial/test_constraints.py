"""Fields that slide along the border, or that preserve volume."""

import pytest
import torch
from torch.testing import assert_close

from flowkit.spatial import CPAB
from tests.spatial.families import draw, jacobians

INCOMPRESSIBLE = [
    CPAB(cells, volume_preserving=True, **options).double()
    for cells, options in [
        ((4, 3), {}),
        ((3, 2), {"sliding": True}),
        ((3, 2), {"zero_boundary": False}),
        ((2, 2, 2), {"zero_boundary": False}),
        ((3,), {"zero_boundary": False}),
    ]
]


@pytest.mark.parametrize("family", INCOMPRESSIBLE, ids=repr)
def test_volume_is_preserved(family):
    theta, points = draw(family, 0, 1.0, count=200)
    points = points.clamp(-1, 1) if family.sliding else points
    t = family(theta)
    assert (t(points) - points).abs().max() > 0.05
    assert_close(jacobians(t, points).det(), torch.ones(2, 200).double(), atol=1e-11, rtol=0)


@pytest.mark.parametrize("family", INCOMPRESSIBLE, ids=repr)
def test_theta_is_projected_at_right_angles(family):
    identity = torch.eye(family.num_params).double()
    projection = family(identity).velocity(family.vertices).flatten(1)
    assert_close(projection, projection.T)
    assert_close(projection @ projection, projection)


def test_no_field_without_divergence_is_lost():
    """Their stream functions are the C¹ quadratic splines, one for each cell off the border."""
    family = CPAB((5, 4), volume_preserving=True).double()
    projection = family(torch.eye(family.num_params).double()).velocity(family.vertices).flatten(1)
    assert projection.trace().item() == pytest.approx(3 * 2)


@pytest.mark.parametrize("zero_boundary", [True, False])
def test_a_sliding_border_follows_the_field_along_it(zero_boundary):
    family = CPAB((2, 1), zero_boundary, sliding=True)
    top = (family.vertices == torch.tensor([0, -1])).all(1)
    t = family((top[:, None] * torch.tensor([1.0, 5.0])).view(1, -1))
    moved = t(torch.tensor([[-0.5, -1], [0.5, -1.5], [1, -1]]))
    assert_close(moved[0], torch.tensor([[0.264241, -1], [0.816060, -1.5], [1, -1]]))


def test_a_sliding_prior_pins_the_component_across_the_border():
    family = CPAB((4, 4), sliding=True).double()
    spread = family.prior(length_scale=0.5, scale=0.2).stddev.view(-1, 2)
    across = family.vertices.abs() == 1
    assert_close(spread[across], torch.full((20,), 0.002).double())
    assert_close(spread[family.vertices == 0], torch.full((10,), 0.2).double(), atol=1e-4, rtol=0)
