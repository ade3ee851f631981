"""Every family under PyTorch's compilers, tracers and function transforms, and on other devices."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowkit.spatial import (
    CPAB,
    AffineDecomposed,
    AffineExpm,
    AffineMatrix,
    Homography,
    SpatialTransformer,
    warp,
)
from tests.spatial.families import Stretch, draw

KINDS = [
    AffineExpm(shape=(5, 9)),
    CPAB((2, 3), sliding=True),
    AffineDecomposed(),
    AffineMatrix(3),
    Homography(),
    Stretch(2, 2),
    CPAB((5,)),
    CPAB((3, 4), volume_preserving=True),
    CPAB((2, 2), False, backend="torch"),
]
every_kind = pytest.mark.parametrize("family", KINDS, ids=repr)
# Forward mode and the exporters use parts of PyTorch that it has itself deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def quick(*chosen):
    marked = [f if f in chosen else pytest.param(f, marks=pytest.mark.slow) for f in KINDS]
    return pytest.mark.parametrize("family", marked, ids=repr)


class Mover(nn.Module):
    def __init__(self, family, rich=False):
        super().__init__()
        self.family, self.rich = family, rich

    def forward(self, theta, points):
        t = self.family(theta)
        if not self.rich:
            return t.inv.with_logdet(points)
        fields = [t.velocity(points)] if hasattr(t, "velocity") else []
        return *(t[:1] ** 2).after(t.detach().inv).after(t).inv.with_logdet(points), *fields


def inputs(family, rows, seed=0):
    theta, points = draw(family, seed, count=3)
    scales = torch.linspace(0.5, 1, rows, dtype=torch.float64)[:, None]
    return theta[:1] * scales, points[:1] * scales[..., None]


def with_gradients(function, *arguments):
    leaves = [x.clone().requires_grad_() for x in arguments]
    results = function(*leaves)
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), leaves)


def exported(model, *arguments):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(model, arguments, dynamic_shapes=[rows] * len(arguments))


def check_compiled(model, backend):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows, stance in (4, "default"), (7, "fail_on_recompile"):
        theta, points = inputs(model.family, rows)
        leaves = [x.requires_grad_() for x in (theta, points)]
        for x in leaves:
            torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            results = compiled(*leaves)
        gradients = torch.autograd.grad(sum(x.sin().sum() for x in results), leaves)
        assert_close((results, gradients), with_gradients(model, theta, points))


@quick(KINDS[1])
def test_one_graph_serves_every_batch(family):
    check_compiled(Mover(family), "aot_eager")


@pytest.mark.slow
@every_kind
def test_powers_indices_and_fields_compile(family):
    model, arguments = Mover(family, rich=True), inputs(family, 4)
    torch.compiler.reset()
    assert_close(
        torch.compile(model, fullgraph=True, backend="eager")(*arguments), model(*arguments)
    )


@pytest.mark.slow
def test_transforms_with_several_tables_are_arguments_of_a_dynamic_graph():
    def function(first, second, points):
        return second.after(first)(points) + second.velocity(points)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for families in (
        (AffineDecomposed(shape=(5, 9)), KINDS[1]),
        (AffineDecomposed(shape=(7, 4)), KINDS[7]),
    ):
        arguments = *(f(inputs(f, 3)[0]) for f in families), inputs(families[0], 3)[1]
        assert_close(compiled(*arguments), function(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS[:2], ids=repr)
def test_inductor(family):
    check_compiled(Mover(family), "inductor")


@quick(KINDS[0])
def test_an_exported_family_serves_other_batches_and_marks_bad_rows(family):
    model, file = Mover(family), io.BytesIO()
    torch.export.save(exported(model, *(x / 100 for x in inputs(family, 4))), file)
    file.seek(0)
    program = torch.export.load(file).module()
    if isinstance(family, AffineExpm):
        turn = torch.tensor([[0, -5.0, 0, 5, 0, 0]]).double(), inputs(family, 1)[1]
        assert_close(program(*turn), model(*turn))
    for rows in 1, 7:
        theta, points = inputs(family, rows, seed=1)
        assert_close(with_gradients(program, theta, points), with_gradients(model, theta, points))
    expected, theta[2, 0] = model(theta, points)[0], torch.inf
    expected[2] = torch.nan
    assert_close(program(theta, points)[0], expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@every_kind
def test_a_trace_at_a_small_theta_holds_at_a_large_one(family):
    model, (theta, points) = Mover(family), inputs(family, 2)
    traced = torch.jit.trace(model, (theta / 100, points), check_trace=False)
    if isinstance(family, AffineExpm):
        theta[0] = torch.tensor([0, -5, 0, 5, 0, 0])
    assert_close(traced(theta, points), model(theta, points))


@every_kind
def test_vmap_jacrev_and_jvp(family):
    model, (theta, points) = Mover(family), inputs(family, 2)
    thetas = torch.stack([theta, -theta, theta / 3], 1)
    each = [with_gradients(model, x, points) for x in thetas.unbind(1)]
    mapped = torch.func.vmap(model, (1, None))(thetas, points)
    assert_close(mapped, [torch.stack([x[0][k] for x in each]) for k in range(2)])
    slope = torch.func.grad(lambda x: sum(y.sin().sum() for y in model(x, points)))
    assert_close(torch.func.vmap(slope, 1)(thetas), torch.stack([x[1][0] for x in each]))

    jacobians = torch.func.jacrev(model, (0, 1))(theta, points)
    directions = torch.randn_like(theta), torch.randn_like(points)
    pushed = [
        sum(torch.tensordot(j, d, d.ndim) for j, d in zip(row, directions, strict=True))
        for row in jacobians
    ]
    assert_close(torch.func.jvp(model, (theta, points), directions)[1], pushed)
    ahead, behind = (
        model(theta + h * directions[0], points + h * directions[1]) for h in (1e-6, -1e-6)
    )
    differences = [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)]
    assert_close(pushed, differences, atol=1e-6, rtol=1e-6)


def test_the_kernel_has_jacfwd_and_a_hessian():
    theta, points = inputs(CPAB((2, 2)), 1)

    def loss(theta, backend="numba"):
        return sum(x.sin().sum() for x in CPAB((2, 2), backend=backend)(theta).with_logdet(points))

    assert_close(torch.func.jacfwd(loss)(theta), torch.func.grad(loss)(theta))
    expected = torch.autograd.functional.hessian(lambda x: loss(x, "torch"), theta)
    assert_close(torch.func.hessian(loss)(theta), expected)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_bad_rows_and_points_give_nan_and_spare_the_others(backend):
    family = CPAB((2, 2), backend=backend)
    theta, points = inputs(family, 3)
    expected = with_gradients(Mover(family), theta, points)
    theta[0, 0] = points[1, 0, 0] = torch.nan

    def move(theta, points):
        return [x[0] for x in torch.func.vmap(Mover(family))(theta[None], points[None])]

    results = with_gradients(move, theta, points)
    for got, clean in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert got[0].isnan().all() and got[1, 0].isnan().all()
        assert_close(got[2], clean[2])
    assert_close(results[0][0][1, 1:], expected[0][0][1, 1:])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_the_operators_follow_pytorchs_rules(backend):
    velocities = 0.3 * torch.randn(2, 5, 2, requires_grad=True)
    arguments = velocities, torch.rand(2, 3, 2, requires_grad=True), [2, 2], "fixed", backend
    torch.library.opcheck(torch.ops.flowkit.cpab_flow, arguments)


def transformer(family):
    localizer = nn.Sequential(nn.Flatten(), nn.Linear(45, family.num_params))
    return SpatialTransformer(family, localizer).eval()


@pytest.mark.parametrize(
    "family", [KINDS[1], pytest.param(KINDS[0], marks=pytest.mark.slow)], ids=repr
)
def test_an_exported_transformer_returns_its_transform(family):
    layer, images, file = transformer(family), torch.rand(7, 1, 5, 9), io.BytesIO()
    torch.export.save(exported(layer, images[:4]), file)
    file.seek(0)
    (warped, t), (expected, truth) = torch.export.load(file).module()(images), layer(images)
    assert_close(warped, expected)
    assert_close(warp(images, t), warp(images, truth))


@pytest.mark.parametrize(
    "family",
    [AffineMatrix(), *(pytest.param(KINDS[k], marks=pytest.mark.slow) for k in (0, 2, 4))],
    ids=repr,
)
def test_a_transformer_agrees_in_onnxruntime(family):
    onnxruntime = pytest.importorskip("onnxruntime")
    layer, images = transformer(family), torch.rand(7, 1, 5, 9)
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.onnx.export(layer, (images[:4],), dynamic_shapes=shapes, dynamo=True)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    warped = session.run(None, {"images": images.numpy()})[0]
    assert_close(torch.from_numpy(warped), layer(images)[0], atol=2e-5, rtol=0)


class Watch(TorchDispatchMode):
    """Notes the dtype and device of everything that an operator is given or gives."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, tree_leaves((args, result)))
        self.seen |= {(x.dtype, x.device.type) for x in tensors}
        return result


@every_kind
def test_a_step_asks_for_no_float64_no_value_and_no_second_upload(family):
    """Apple's MPS has no float64. The meta device has no values to wait for."""
    device = "cpu" if getattr(family, "backend", None) == "torch" else "meta"
    theta, points = (x.float().to(device) for x in inputs(family, 2))
    with Watch() as first:
        with_gradients(Mover(family, rich=True), theta, points)
    with Watch() as second:
        with_gradients(Mover(family, rich=True), theta, points)
    assert (torch.float64, "meta") not in first.seen
    assert (torch.float64, device) not in second.seen
    assert {place for _, place in second.seen} == {device}
