"""The fused kernels: on a GPU, in Triton's interpreter, and through its compiler."""

import importlib.util
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from flowkit.spatial import CPAB, AffineExpm, warp
from flowkit.spatial._cpab import choice, compiled
from flowkit.spatial._cpab.mesh import build_mesh
from tests.spatial.families import INTERPRETED, draw, on_triton, results

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
ROOT = Path(__file__).parents[2]
FUSED = "flowkit.spatial._cpab.fused"
# The interpreter is too slow for the rest of the contract, which is not about the integrator.
TRUTHS = "zeros", "round_trip", "derivatives", "scipy", "walls", "broadcast"


def fused(test):
    return on_triton[0](test) if on_triton else test


def run(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    options = {"cwd": ROOT, "env": environment, "text": True, "capture_output": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_interpreter_crosses_a_wall_as_the_closed_form_does():
    """Under v = θ(1 − |x|), −½ reaches 1 − 2exp(−θ), and log|det J| is 2 log 2 − θ."""
    script = """
import torch
from flowkit.spatial import CPAB
theta = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
moved, logdet = CPAB((2,), backend="triton")(theta).with_logdet(torch.tensor([[-0.5]]))
(moved + 10 * logdet).backward()
print(f"{moved.item():.9f} {logdet.item():.9f} {theta.grad.item():.9f}")
"""
    output = run("-c", script, interpret=True)
    assert output.split() == ["0.264241118", "0.386294361", "-9.264241118"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "names"),
    [
        *(("contract", f"triton and {name}") for name in TRUTHS),
        ("triton", "fused_"),
    ],
)
def test_the_gpus_tests_pass_in_the_interpreter(file, names):
    command = "-m", "pytest", "-q", f"tests/spatial/test_{file}.py", "-k", names, "-m", "not slow"
    assert " passed" in run(*command, interpret=True)


@pytest.mark.slow
def test_the_kernels_build_for_an_h100():
    cases = [f"{ndim},{dtype}" for ndim in (1, 2, 3) for dtype in ("float32", "float64")]
    run("-m", "tests.spatial.build_for_hopper", *cases, interpret=False)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter takes any device")
@pytest.mark.slow
def test_the_cpu_is_refused():
    with pytest.raises(ValueError, match="needs theta on a CUDA device"):
        CPAB((2,), backend="triton")(torch.ones(1, 1))(torch.zeros(1, 1))


@pytest.fixture
def as_if_cuda(monkeypatch):
    """Every device counts as CUDA, and none has been checked yet."""
    monkeypatch.setattr(choice, "_is_cuda", lambda device: True)
    monkeypatch.setattr(choice, "_checked", cache(choice._checked.__wrapped__))


def test_auto_takes_the_fused_kernels_once_they_pass_their_check():
    script = """
import torch, warnings
from flowkit.spatial import CPAB
from flowkit.spatial._cpab import choice, fused
warnings.filterwarnings("error", "CPAB takes")
choice._is_cuda, launch = lambda device: True, fused._launch
fused._launch = lambda kernel, *a, **k: (print(kernel.fn.__name__), launch(kernel, *a, **k))
for _ in range(2):
    print(f"{CPAB((2,))(torch.ones(1, 1))(torch.tensor([[0.5]])).item():.4f}")
"""
    output = run("-c", script, interpret=True)
    assert output.split() == ["flow", "pull_back", "flow", "0.8161", "flow", "0.8161"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(0, "its points differ"), (2, "gradients in theta differ"), (None, "needs Triton")],
)
def test_auto_warns_once_and_falls_back_if_they_fail_it(as_if_cuda, monkeypatch, fault, message):
    def spoiled(function, first):
        def call(cells, border, *tensors):
            both = function(build_mesh(cells, border), *tensors)
            return [x * (1.01 if k == fault else 1) for k, x in enumerate(both, first)]

        return call

    monkeypatch.setattr(f"{FUSED}.flow", spoiled(compiled.flow, 0))
    monkeypatch.setattr(f"{FUSED}.pull_back", spoiled(compiled.pull_back, 2))
    if fault is None:
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, FUSED)
        monkeypatch.delattr(FUSED)
    inputs = draw(CPAB((3,)), 0)
    with pytest.warns(UserWarning, match=message) as caught:
        found = [results(CPAB((3,)), *inputs) for _ in range(2)]
    assert len(caught) == 1
    assert_close(found[0], results(CPAB((3,), backend="torch"), *inputs), atol=0, rtol=0)


def test_the_backend_that_cuda_gets_reads_no_value(as_if_cuda, monkeypatch):
    """The launchers themselves run on tensors with no values, and not their fake operator."""
    launched = []
    monkeypatch.setattr(choice, "_compare", lambda *_: None)
    monkeypatch.setattr("flowkit.spatial._cpab.operators.is_recorded", lambda _: False)
    monkeypatch.setattr(f"{FUSED}.INTERPRETED", True)
    monkeypatch.setattr(
        f"{FUSED}._launch", lambda kernel, *a, **k: launched.append(kernel.fn.__name__)
    )
    cuda_step(CPAB(), torch.zeros(4, 50, device="meta"), torch.zeros(4, 3, 8, 8, device="meta"))
    assert launched == ["flow", "pull_back"]


@fused
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_fused_kernels_pass_the_check_of_auto(ndim, dtype):
    choice._compare(torch.device("cpu" if INTERPRETED else "cuda"), ndim, dtype)


@fused
@pytest.mark.parametrize("cells", [(7,), (3, 4), (2, 3, 3)], ids=str)
def test_fused_float32_agrees_with_the_cpus_float64(cells):
    family = CPAB(cells, False, backend="triton")
    theta, points = (x.float() for x in draw(family, 0, 0.15, count=200))
    exact = results(CPAB(cells, False), theta.double(), points.double())
    found = [x.double() for x in results(family, theta, points)]
    assert_close(found[:2], exact[:2], atol=1e-5, rtol=0)
    for x, y in zip(found[2:], exact[2:], strict=True):
        assert (x - y).norm() < 1e-4 * y.norm()


@fused
def test_fused_rings_and_shares_do_not_change_the_result(monkeypatch):
    """Paths outrun their rings, and rows straddle both blocks and programs."""
    for name, value in {"RING": 2, "BLOCK": 4, "PROGRAMS": 2}.items():
        monkeypatch.setattr(f"{FUSED}.{name}", value)
    theta = torch.tensor([[1.0], [-0.8], [0.5]]).double() + 0.1 * torch.randn(3, 6).double()
    points = torch.tensor([[-0.9], [0.1], [0.8]]).double()
    found = results(CPAB((5,), False, backend="triton"), theta, points)
    assert_close(found, results(CPAB((5,), False), theta, points), atol=1e-11, rtol=1e-11)


@fused
def test_fused_gradients_hold_where_the_field_squeezes_past_rounding():
    """Both paths end on the same float32, so neither could be followed back from its end.

    For x < 0, log|det J| is −θ − 2 log(1 + x).
    """
    theta = torch.tensor([[25.0]], requires_grad=True)
    points = torch.tensor([[-0.875], [-0.5]], requires_grad=True)
    CPAB((2,), backend="triton")(theta).with_logdet(points)[1].sum().backward()
    assert_close(theta.grad, torch.tensor([[-2.0]]), atol=0, rtol=1e-5)
    assert_close(points.grad, torch.tensor([[-16.0], [-4]]), atol=0, rtol=1e-5)


@fused
def test_fused_failures_are_nan_and_spare_the_other_rows(monkeypatch):
    monkeypatch.setattr(f"{FUSED}.FUSED_STEPS", 12)
    family = CPAB((20,), False, backend="triton")
    theta = torch.tensor([[0.01], [torch.nan], [0.01], [2], [0.01]]).repeat(1, 21)
    theta[4, 0] = 1e7
    points = torch.tensor([-0.95, -0.95, torch.inf, -0.95, -0.95]).view(5, 1, 1)

    each = torch.func.vmap(lambda a, b: family(a[None]).with_logdet(b))

    def move(theta):  # Under vmap, nothing on the CPU reads the values first.
        return SimpleNamespace(with_logdet=partial(each, theta))

    for x in results(move, theta, points):
        assert x.isnan().flatten(1).any(1).tolist() == [False, True, True, True, True]


def cuda_step(family, theta, images):
    leaves = [x.clone().requires_grad_() for x in (theta, images)]
    return torch.autograd.grad(warp(leaves[1], family(leaves[0])).square().sum(), leaves)


@pytest.mark.cuda
@pytest.mark.parametrize("family", [AffineExpm(), CPAB()], ids=repr)
def test_a_step_on_the_gpu_never_waits(family):
    inputs = 0.1 * torch.randn(4, family.num_params).cuda(), torch.rand(4, 3, 32, 32).cuda()
    expected = cuda_step(family, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = cuda_step(family, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_many_points_on_the_gpu_agree_with_the_cpu(backend):
    theta, points = draw(CPAB((8, 8)), 0, 0.1, count=100_000)
    found = results(CPAB((8, 8), backend=backend), theta.cuda(), points.cuda())
    expected = results(CPAB((8, 8)), theta, points)
    assert_close(found, expected, atol=1e-8, rtol=1e-8, check_device=False)


@pytest.mark.cuda
def test_the_gpu_repeats_its_bits_when_asked_to():
    family = CPAB(backend="triton")
    inputs = [x.float().cuda() for x in draw(family, 0, count=100_000)]
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(results(family, *inputs), results(family, *inputs), atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
def test_inductor_on_the_gpu():
    family = CPAB(backend="triton")
    theta, points = (x.cuda() for x in draw(family, 0))
    compiled = torch.compile(lambda theta: family(theta)(points), fullgraph=True)
    found, expected = compiled(theta.requires_grad_()), family(theta)(points)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), theta) for x in (found, expected)))
