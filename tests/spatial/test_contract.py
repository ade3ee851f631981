"""What every family promises. A new family is one line in FAMILIES."""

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
from flowkit.spatial import CPAB, AffineDecomposed, AffineExpm, AffineMatrix, Family, warp

FAMILIES = [
    AffineExpm(1),
    AffineExpm(2),
    AffineExpm(3, shape=(3, 5, 9)),
    AffineDecomposed(),
    AffineDecomposed(shape=(5, 9)),
    AffineMatrix(1),
    AffineMatrix(2, shape=(5, 9)),
    AffineMatrix(3),
    *(
        CPAB(cells, zero_boundary, backend=backend)
        for cells in [(5,), (2, 3), (2, 3, 2)]
        for zero_boundary in (True, False)
        for backend in ("numba", "torch")
    ),
]
EXACT = {"atol": 1e-11, "rtol": 1e-11}
seeds = st.integers(0, 2**32 - 1)
strengths = st.floats(0, 0.6)
few = settings(max_examples=4)


def over(*kinds):
    return pytest.mark.parametrize(
        "family", [f for f in FAMILIES if isinstance(f, kinds)], ids=repr
    )


def draw(family, seed, strength=0.3, count=20):
    """Two thetas, and for each some points inside the domain and outside it."""
    generator = torch.Generator().manual_seed(seed)
    options = {"generator": generator, "dtype": torch.float64}
    theta = strength * torch.randn(2, family.num_params, **options)
    return theta, 2.4 * torch.rand(2, count, family.ndim, **options) - 1.2


def kinks(family):
    """Every vertex, and points on the edges, the faces and the border between them."""
    axes = [torch.linspace(-1, 1, 4 * size + 1, dtype=torch.float64) for size in family.cells]
    return torch.cartesian_prod(*axes).reshape(-1, family.ndim)


def jacobians(t, points):
    points = points.clone().requires_grad_()
    moved = t(points).sum((0, 1))
    return torch.stack([torch.autograd.grad(y, points, retain_graph=True)[0] for y in moved], 2)


def written_out_field(family, theta):
    """A CPAB field straight from its definition, with none of the library's tables."""
    cells, vertices = np.array(family.cells), copy.deepcopy(family).double().vertices.numpy()
    keys = map(tuple, np.rint((vertices + 1) * cells))
    known = dict(zip(keys, theta.numpy().reshape(vertices.shape), strict=True))

    def field(_, x):
        scaled = (x.clip(-1, 1) + 1) * cells / 2
        cell = np.minimum(scaled.astype(int), cells - 1)
        u = scaled - cell

        def at(offset):
            return known.get(tuple(2 * (cell + offset)), np.zeros(len(x)))

        if len(x) == 2:
            axis = np.abs(u - 0.5).argmax()
            side, along = np.eye(2)[axis] * (u[axis] > 0.5), np.eye(2)[1 - axis]
            centre = 1 - 2 * abs(u[axis] - 0.5)
            far = u[1 - axis] - centre / 2
            return centre * at(0.5) + far * at(side + along) + (1 - centre - far) * at(side)
        corner = np.zeros(len(x))
        total = at(corner)
        for axis in np.argsort(-u):
            previous, corner = corner, corner + np.eye(len(x))[axis]
            total = total + u[axis] * (at(corner) - at(previous))
        return total

    return field


def test_every_public_family_is_under_contract():
    public = [getattr(spatial, name) for name in spatial.__all__]
    families = {c for c in public if inspect.isclass(c) and issubclass(c, Family)} - {Family}
    assert families == {type(family) for family in FAMILIES}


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
    other = data.draw(st.sampled_from([f for f in FAMILIES if f.ndim == family.ndim]))
    theta, points = draw(family, seed, 0.2)
    first, second = family(theta), other(draw(other, seed + 1, 0.2)[0][:1])
    halfway, first_logdet = first.with_logdet(points)
    end, second_logdet = second.with_logdet(halfway)
    both = second @ first
    assert_close(both.with_logdet(points), (end, first_logdet + second_logdet), **EXACT)
    assert_close(both.inv(end), points, **EXACT)
    assert hasattr(both, "matrix") == (hasattr(first, "matrix") and hasattr(second, "matrix"))


@over(Family)
@settings(max_examples=2)
@given(seed=seeds)
def test_first_and_second_derivatives(family, seed):
    theta, points = draw(family, seed, count=4)
    inputs = theta.requires_grad_(), points[0].requires_grad_()

    def function(theta, points):
        return family(theta).inv.with_logdet(points)

    fast = getattr(family, "backend", None) == "torch"
    assert torch.autograd.gradcheck(function, inputs, fast_mode=fast)
    assert torch.autograd.gradgradcheck(
        lambda *args: sum(x.sin().sum() for x in function(*args)), inputs, fast_mode=True
    )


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
    if family.zero_boundary:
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
def test_nothing_leaves_the_device(family):
    """A tensor on the meta device cannot be copied to the CPU."""
    theta = torch.empty(2, family.num_params, device="meta", requires_grad=True)
    if getattr(family, "backend", None) == "numba":
        with pytest.raises(ValueError, match="needs theta on the CPU"):
            family(theta)
        family = CPAB(family.cells, family.zero_boundary)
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
