import math

import mpmath
import pytest
import torch
from torch.testing import assert_close

from flowkit.spatial import AffineDecomposed, AffineExpm, AffineMatrix

TURN = [[0, -math.pi / 2, 1, math.pi / 2, 0, 0]]


@pytest.mark.filterwarnings("error")
def test_a_quarter_turn_with_a_shift():
    expected = torch.tensor([[[0, -1, 2 / math.pi], [1, 0, 2 / math.pi], [0, 0, 1]]])
    assert_close(AffineExpm()(torch.tensor(TURN)).matrix, expected)
    for dtype in torch.float16, torch.bfloat16:
        matrix = AffineExpm()(torch.tensor(TURN, dtype=dtype)).matrix
        assert_close(matrix, expected.to(dtype), atol=0.005, rtol=0)


def test_a_large_upstream_gradient():
    theta = torch.tensor([[0.5, 0, 0, 0, 0.5, 0]], requires_grad=True)
    (1e8 * AffineExpm()(theta)(torch.tensor([[1.0, 0]]))[0, 0, 0]).backward()
    assert theta.grad[0, 0].item() == pytest.approx(1e8 * math.exp(0.5), rel=1e-6)


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_large_generators_against_forty_digits(ndim):
    """SciPy's own error reaches 1e-12 at this size."""
    for rows in 5 * torch.randn(4, ndim, ndim + 1, dtype=torch.float64):
        with mpmath.workdps(40):
            exact = mpmath.expm(mpmath.matrix([*rows.tolist(), [0] * (ndim + 1)]))
        expected = rows.new_tensor([[float(x) for x in row] for row in exact.tolist()])
        error = AffineExpm(ndim)(rows.view(1, -1)).matrix[0] - expected
        assert error.abs().max() < 1e-13 * expected.abs().max()


def test_each_row_keeps_its_precision_beside_a_large_one():
    theta = torch.tensor([[0.01, 1e6], [-20.0, 0], [40, 0]])
    rate, shift = theta.double().T
    expected = torch.stack([rate.exp(), shift * rate.expm1() / rate], 1).float()
    rows = AffineExpm(1)(theta).matrix[:, 0]
    assert_close(rows[0], expected[0], atol=0, rtol=3e-7)
    assert_close(rows, expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize("size", [100.0, 1e30])
@pytest.mark.parametrize("family", [AffineExpm(), AffineDecomposed()], ids=repr)
def test_an_overflow_is_an_error(family, size):
    with pytest.raises(ValueError, match=r"overflows torch.float32 in rows \[0\]"):
        family(torch.tensor([[size, 0, 0, 0, 0, 0]]))(torch.zeros(1, 2))


def test_the_decomposition_is_rotation_shear_scale():
    theta = torch.tensor([[math.log(2), math.log(3), 0.4, 0.7, 0.1, -0.2]])
    cos, sin = math.cos(0.4), math.sin(0.4)
    linear = torch.tensor([[cos, -sin], [sin, cos]]) @ torch.tensor([[1, 0.7], [0, 1]])
    linear = linear @ torch.diag(torch.tensor([2.0, 3]))
    extents = torch.diag(torch.tensor([8.0, 4]))
    for shape, expected in (None, linear), ((5, 9), extents.inverse() @ linear @ extents):
        t = AffineDecomposed(shape=shape)(theta)
        assert_close(t.matrix[0, :2], torch.cat([expected, theta[:, 4:].T], 1))
        assert_close(t.inv.matrix, t.matrix.inverse())


def test_a_product_has_the_product_matrix():
    a, b = AffineMatrix()(torch.randn(3, 6)), AffineDecomposed()(torch.randn(1, 6))
    assert_close((a @ b).matrix, a.matrix @ b.matrix)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("linear", [[[0, 0], [0, 0]], [[1, 2], [2, 4]], [[0.1, 0.7], [0.3, 2.1]]])
def test_a_singular_matrix_maps_points_but_has_no_inverse(linear, dtype):
    theta = torch.zeros(2, 2, 3, dtype=dtype)
    theta[1, :, :2] = torch.tensor(linear, dtype=dtype) - torch.eye(2)
    t = AffineMatrix()(theta.flatten(1))
    assert_close(t(torch.eye(2))[1].T, torch.tensor(linear, dtype=dtype))
    with pytest.raises(ValueError, match=r"singular one in rows \[1\]"):
        t.inv  # noqa: B018


def test_a_mirror_and_a_strong_squeeze_have_inverses():
    t = AffineMatrix()(torch.tensor([[-2, 0, 0, 0, 2.0**-20 - 1, 0]]))
    assert_close(t.inv.matrix[0].diagonal(), torch.tensor([-1, 2.0**20, 1]))


@pytest.mark.parametrize(
    "options", [{"ndim": 4}, {"shape": (1, 5)}, {"shape": (3, 5, 5)}, {"shape": 5}], ids=str
)
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=f"expected .*{next(iter(options))}"):
        AffineExpm(**options)
