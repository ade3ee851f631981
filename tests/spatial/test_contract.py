"""What every family promises. A new family is one line in families.py."""

import copy
import inspect
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from torch.testing import assert_close

from flowkit import spatial
from flowkit.spatial import CPAB, AffineExpm, AffineMatrix, CustomFamily, Family, Homography, warp
from tests.spatial.families import (
    FAMILIES,
    INTERPRETED,
    USUAL,
    draw,
    jacobians,
    kinks,
    over,
    written_out_field,
)

EXACT = {"atol": 1e-11, "rtol": 1e-11}
seeds = st.integers(0, 2**32 - 1)
strengths = st.floats(0, 0.6)
few = settings(max_examples=2 if INTERPRETED else 4)


def test_every_public_family_is_under_contract():
    public = [getattr(spatial, name) for name in spatial.__all__]
    families = {c for c in public if inspect.isclass(c) and issubclass(c, Family)} - {Family}
    assert families - {type(family) for family in FAMILIES} == {CustomFamily}


@over(Family)
def test_zeros_give_the_identity_with_the_right_gradient(family):
    direction, points = draw(family, 0)
    theta = torch.zeros_like(direction, requires_grad=True)
    moved, logdet = family(theta).with_logdet(points)
    assert torch.equal(moved, points)
    assert not logdet.any()
    slope = (torch.autograd.grad(moved.sin().sum(), theta)[0] * direction).sum()
    ahead, behind = (family(h * direction)(points).sin().sum() for h in (1e-6, -1e-6))
    assert_close(slope, (ahead - behind) / 2e-6, atol=1e-6, rtol=1e-6)


@over(Family)
@few
@given(seed=seeds, strength=strengths)
def test_round_trip_and_logdet(family, seed, strength):
    theta, points = draw(family, seed, strength)
    t = family(theta)
    moved, logdet = t.with_logdet(points)
    back, back_logdet = t.inv.with_logdet(moved)
    assert_close(back, points, **EXACT)
    assert_close(back_logdet, -logdet, **EXACT)
    assert_close(t.inv.inv(points), moved, **EXACT)
    sign, expected = torch.linalg.slogdet(jacobians(t, points))
    assert_close(logdet, expected, **EXACT)
    assert isinstance(family, AffineMatrix) or (sign == 1).all()


@over(Family)
@few
@given(data=st.data(), seed=seeds)
def test_composition_across_families(family, data, seed):
    other = data.draw(st.sampled_from([f for f in USUAL if f.ndim == family.ndim]))
    theta, points = draw(family, seed, 0.2)
    first, second = family(theta), other(draw(other, seed + 1, 0.2)[0][:1])
    halfway, first_logdet = first.with_logdet(points)
    end, second_logdet = second.with_logdet(halfway)
    both = second @ first
    assert_close(both.with_logdet(points), (end, first_logdet + second_logdet), **EXACT)
    assert_close(both.inv(end), points, **EXACT)
    assert hasattr(both, "matrix") == (hasattr(first, "matrix") and hasattr(second, "matrix"))


@over(Family)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_first_and_second_derivatives(family, seed):
    theta, points = draw(family, seed, count=4)
    inputs = theta.requires_grad_(), points[0].requires_grad_()

    def function(theta, points):
        return family(theta).inv.with_logdet(points)

    fast = getattr(family, "backend", None) in ("torch", "triton")
    assert torch.autograd.gradcheck(function, inputs, fast_mode=fast)

    def gradients(*moved):
        loss = sum(x.sin().sum() for x in function(*moved))
        return torch.autograd.grad(loss, moved, create_graph=True)

    # Along one direction, the second derivative is the change in the first.
    way = [torch.randn_like(x) for x in inputs]
    ahead, behind = (
        gradients(*(x + h * d for x, d in zip(inputs, way, strict=True))) for h in (1e-7, -1e-7)
    )
    slope = sum((g * d).sum() for g, d in zip(gradients(*inputs), way, strict=True))
    differences = [(a - b) / 2e-7 for a, b in zip(ahead, behind, strict=True)]
    assert_close(torch.autograd.grad(slope, inputs), differences, atol=1e-5, rtol=1e-5)


@over(AffineExpm)
@given(seed=seeds, strength=st.floats(0, 1.5))
@settings(max_examples=20)
def test_the_exponential_agrees_with_scipy(family, seed, strength):
    theta, points = draw(family, seed, strength)
    n = family.ndim
    extents = np.array(family.shape or [2] * n)[::-1] - 1.0
    generators = np.zeros((2, n + 1, n + 1))
    generators[:, :n] = theta.view(2, n, n + 1)
    generators[:, :n, :n] = np.diag(1 / extents) @ generators[:, :n, :n] @ np.diag(extents)
    expected = torch.from_numpy(expm(generators))
    for dtype, tolerance in (torch.float64, 1e-12), (torch.float32, 1e-5):
        error = (family(theta.to(dtype)).matrix - expected).abs().amax((1, 2))
        assert (error <= tolerance * expected.abs().amax((1, 2))).all()
    rows = torch.from_numpy(generators[:, :n])
    assert_close(family(theta).velocity(points), points @ rows[..., :n].mT + rows[:, None, :, n])


@over(CPAB)
@settings(max_examples=2)
@given(seed=seeds)
def test_the_flow_agrees_with_scipy_on_kinks_and_off_them(family, seed):
    theta, points = draw(family, seed, 0.4, count=2)
    special = kinks(family)
    picks = np.random.default_rng(seed).integers(len(special), size=2)
    points = torch.cat([points[0], special[picks]])
    t, field = family(theta[:1]), written_out_field(family, theta[0])
    for x, y in zip(points.numpy(), t(points)[0].numpy(), strict=True):
        expected = solve_ivp(field, (0, 1), x, rtol=1e-11, atol=1e-11).y[:, -1]
        np.testing.assert_allclose(y, expected, atol=2e-8, rtol=0)
    places = torch.cat([1.3 * special[::7], special[::5]])
    expected = np.stack([field(0, x) for x in places.numpy()])
    assert_close(t.velocity(places)[0], torch.from_numpy(expected), **EXACT)


@over(CPAB)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_paths_along_walls_and_through_vertices(family, dtype):
    """Velocities of −½, 0 and ½ make walls that paths follow, graze and come to rest on."""
    theta = (torch.randint(-1, 2, (3, family.num_params)).to(dtype) / 2).requires_grad_()
    points = kinks(family).to(dtype).requires_grad_()
    t = family(theta)
    moved, logdet = t.with_logdet(points)
    assert_close(t.inv(moved), points.expand_as(moved), atol=300 * torch.finfo(dtype).eps, rtol=0)
    half = family(theta.detach() / 2)
    assert_close(half(half(points)), moved, atol=100 * torch.finfo(dtype).eps, rtol=0)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(moved.sum() + logdet.sum(), [theta, points])
    )
    if family.sliding:
        across = points.abs() == 1
        assert_close(moved[:, across], points[across].expand(3, -1), atol=1e-7, rtol=0)
        assert moved.abs().max() <= 1
    elif family.zero_boundary:
        border = points.abs().amax(1) == 1
        assert_close(moved[:, border], points[border].expand(3, -1, -1), atol=1e-15, rtol=0)
        assert moved.abs().max() <= 1
        assert torch.equal(t(1.5 * points[border])[0], 1.5 * points[border])


@over(Family)
def test_batches_broadcast_and_may_be_empty(family):
    theta, points = draw(family, 1)
    each = torch.cat([family(row[None])(x) for row, x in zip(theta, points, strict=True)])
    assert_close(family(theta)(points), each, **EXACT)
    assert_close(family(theta[:1])(points), family(theta[[0, 0]])(points), **EXACT)
    assert_close(family(theta)(points[0]), family(theta)(points[[0, 0]]), **EXACT)
    for rows, count in (0, 3), (2, 0), (1, 0):
        some = theta[:rows].clone().requires_grad_()
        moved, logdet = family(some).with_logdet(points[0, :count])
        assert (moved.shape, logdet.shape) == ((rows, count, family.ndim), (rows, count))
        assert not torch.autograd.grad(moved.sum(), some)[0].any()


@over(Family)
def test_dtypes_and_autocast(family):
    theta, points = (x.bfloat16() for x in draw(family, 2))
    for a, b in itertools.product([torch.bfloat16, torch.float32, torch.float64], repeat=2):
        results = family(theta.to(a)).with_logdet(points.to(b))
        assert {x.dtype for x in results} == {torch.promote_types(a, b)}
    expected = family(theta.float()).inv.with_logdet(points.float())
    with torch.autocast("cpu"):
        assert_close(family(theta).inv.with_logdet(points), expected, atol=0, rtol=0)


@over(Family)
def test_families_and_transforms_are_values(family):
    theta, points = draw(family, 3)
    t = family(theta)
    expected = t(points)
    twin = copy.deepcopy(family).half().double()
    twin.load_state_dict(family.state_dict())
    assert torch.equal(twin(theta)(points), expected)
    theta.zero_()
    assert torch.equal(pickle.loads(pickle.dumps(t))(points), expected)


@over(Family)
def test_indexing_detaching_and_converting(family):
    theta, points = draw(family, 5, count=3)
    theta = torch.cat([theta, theta.flip(0) / 2]).requires_grad_()
    for t in family(theta).inv, family(theta) @ family(theta[:1]):
        whole = t(points[0])
        for index in 1, -1, slice(1, 3), [3, 0, 0], torch.tensor(2), torch.arange(4) > 1:
            assert_close(t[index](points[0]), whole[index].view(-1, 3, family.ndim), **EXACT)
        assert [part.batch_size for part in t] == [1] * 4
        for index in 4, (0, 0), None, torch.zeros(1, 1, dtype=torch.long):
            with pytest.raises(IndexError):
                t[index]
        assert whole.requires_grad and not t.detach()(points[0]).requires_grad
        assert_close(t.detach()(points[0]), whole, **EXACT)
        assert_close(t.to(torch.float32)(points[0].float()), whole.float())
        if getattr(family, "backend", None) != "numba":
            assert t.to("meta")(points[0].to("meta")).is_meta
    with pytest.raises(TypeError, match="floating-point dtype"):
        t.to(torch.int64)


@over(Family)
def test_powers(family):
    theta, points = draw(family, 6, 0.2, count=3)
    t = family(theta)
    assert torch.equal((t**0)(points), points)
    assert_close((t**-1)(points), t.inv(points), **EXACT)
    assert_close((t**3).with_logdet(points), (t @ t @ t).with_logdet(points), **EXACT)
    assert_close(((t @ t) ** -2.0)((t**4)(points)), points, **EXACT)
    for bad in torch.nan, torch.tensor([0.5, torch.inf]), torch.ones(3), torch.ones(2, 1):
        with pytest.raises(ValueError, match="power"):
            t**bad
    if not (hasattr(t, "velocity") or getattr(family, "has_velocity", False)):
        with pytest.raises(ValueError, match="has no velocity"):
            t**0.5
        return
    assert_close((t**0.5 @ t**0.5)(points), t(points), **EXACT)
    times = torch.tensor([0.3, -0.6], dtype=torch.float64, requires_grad=True)
    moved = (t[0] ** times)(points[0])
    assert_close(moved[1:], (t[0] ** -0.6)(points[0]), **EXACT)
    if hasattr(t, "velocity"):
        speeds = torch.autograd.grad(moved.sum(), times)[0]
        assert_close(speeds, t[0].velocity(moved).sum((1, 2)), **EXACT)


@over(Homography)
def test_a_homography_agrees_with_scipy(family):
    theta, points = draw(family, 7, 1.0)
    generators = np.pad(theta.numpy(), ((0, 0), (0, 1))).reshape(2, 3, 3)
    extents = np.array(family.shape or [2, 2])[::-1] - 1.0
    generators[:, :2, :2] *= extents / extents[:, None]
    matrices = expm(generators)
    matrices = torch.from_numpy(matrices / np.cbrt(np.linalg.det(matrices))[:, None, None])
    assert_close(family(theta).matrix, matrices, **EXACT)
    lifted = torch.nn.functional.pad(points, (0, 1), value=1.0) @ matrices.mT
    assert_close(family(theta)(points), lifted[..., :2] / lifted[..., 2:], **EXACT)
    theta[:, 6:] = 0
    affine = AffineExpm(shape=family.shape)(theta[:, :6])
    assert_close(family(theta)(points), affine(points), **EXACT)


def test_a_custom_family_is_told_what_it_lacks():
    class Shift(CustomFamily):
        def move(self, theta, points):
            return points + theta[:, None], theta.new_zeros(len(theta))

    t = Shift(1, 1)(torch.ones(2, 1))
    with pytest.raises(ValueError, match=r"Shift.move to return shapes \(2, 3, 1\) and \(2, 3\)"):
        t(torch.zeros(3, 1))
    with pytest.raises(NotImplementedError, match="write move_back"):
        t.inv(torch.zeros(3, 1))


@over(Family)
def test_nothing_leaves_the_device(family):
    """A tensor on the meta device cannot be copied to the CPU."""
    theta = torch.empty(2, family.num_params, device="meta", requires_grad=True)
    if getattr(family, "backend", None) == "numba":
        with pytest.raises(ValueError, match="needs theta on the CPU"):
            family(theta)
        family = CPAB(family.cells, family.zero_boundary, sliding=family.sliding)
    warp(torch.empty(2, 1, *[4] * family.ndim, device="meta"), family(theta)).sum().backward()
    assert theta.grad.is_meta


@over(Family)
def test_bad_input_gets_a_clear_error(family):
    theta, points = draw(family, 4)
    t = family(theta)
    for bad in theta[0], theta[:, 1:], theta[None]:
        with pytest.raises(
            ValueError, match=rf"expected theta of shape \(B, {family.num_params}\)"
        ):
            family(bad)
    for value in torch.nan, torch.inf, -torch.inf:
        theta[1, 0] = value
        with pytest.raises(ValueError, match=r"finite theta.* rows \[1\]"):
            family(theta)
    for bad in points.mT, points[0, 0], points[None]:
        with pytest.raises(ValueError, match="expected points of shape"):
            t(bad)
    with pytest.raises(ValueError, match="batch of 1 or 2"):
        t(points[[0, 0, 0]])
    with pytest.raises(ValueError, match="points on cpu"):
        t(points.to("meta"))
    with pytest.raises(TypeError, match="floating-point points"):
        t(points.long())
    with pytest.raises(TypeError, match="as a tensor"):
        family(theta.numpy())
    with pytest.raises(TypeError, match=r"call t\(points\)"):
        t @ points
    other = AffineExpm(family.ndim % 3 + 1)
    with pytest.raises(ValueError, match=f"in {family.ndim}-D"):
        t @ other(torch.zeros(1, other.num_params))
