"""CPAB beside libcpab 0.1.3: speed, the round trip, and the cost of building a mesh.

    python -m benchmarks.cpab

Every field is standard normal at the free vertices, drawn with seed 0 and scaled row by row: to a
top speed for the timings, and to a Lipschitz constant for the round trips. libcpab gets the same
fields in its own basis. It builds that basis on first use, which takes minutes on the 16×16 mesh,
and keeps it beside its package.
"""

import argparse
import json
import math
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from libcpab import Cpab
from torch import Tensor

from flowkit.spatial import CPAB

# Cells, images and the side of an image.
SIZES = [((2, 4), 64, 28), ((4, 4), 32, 64), ((16, 16), 4, 64)]
# In domain widths for each unit of time.
TOP_SPEEDS = {"mild": 0.1, "strong": 1.0}
ROUND_TRIP_MESHES = [(2,), (16,), (2, 4), (16, 16), (2, 2, 2), (4, 4, 4)]


def noise(family: CPAB, rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, family.num_params, generator=generator, dtype=torch.float64)


def field(family: CPAB, rows: int, top_speed: float) -> Tensor:
    theta = noise(family, rows)
    fastest = theta.view(rows, -1, family.ndim).norm(dim=2).amax(1, keepdim=True)
    return (theta * 2 * top_speed / fastest).float()


def grid(side: int, ndim: int) -> Tensor:
    return torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * ndim).view(-1, ndim).flip(1)


def in_peer_basis(peer: Cpab, family: CPAB, theta: Tensor) -> Tensor:
    """The same field as libcpab's theta. Its domain is [0, 1], and its triangles are ours."""
    corners = peer.tesselation.verts
    points = torch.from_numpy(2 * corners[..., :2].reshape(-1, 2) - 1)
    velocities = family(theta).velocity(points).numpy().reshape(len(theta), -1, 3, 2) / 2
    matrices = np.linalg.solve(corners, velocities).swapaxes(2, 3).reshape(len(theta), -1)
    coefficients = matrices @ peer.params.basis
    np.testing.assert_allclose(coefficients @ peer.params.basis.T, matrices, atol=1e-8)
    return torch.from_numpy(coefficients).float()


def timed(move: Callable[[Tensor], Tensor], theta: Tensor) -> tuple[float, float]:
    """Milliseconds for the forward pass, and for it and the backward pass together."""
    theta = theta.clone().requires_grad_()
    start = time.perf_counter()
    moved = move(theta)
    middle = time.perf_counter()
    moved.square().sum().backward()
    return 1e3 * (middle - start), 1e3 * (time.perf_counter() - start)


def summary(times: list[tuple[float, float]]) -> dict:
    forward, both = zip(*times, strict=True)
    return {
        "forward_ms": statistics.median(forward),
        "ms": statistics.median(both),
        "range_ms": [min(both), max(both)],
    }


def compare(cells: tuple[int, int], rows: int, side: int, strength: str, repeats: int) -> dict:
    family, plain, peer = CPAB(cells), CPAB(cells, backend="torch"), Cpab(list(cells))
    theta, points = field(family, rows, TOP_SPEEDS[strength]), grid(side, 2)
    peer_theta, peer_points = in_peer_basis(peer, family, theta), (points.T + 1) / 2

    def ours(theta: Tensor) -> Tensor:
        return family(theta)(points)

    def theirs(theta: Tensor) -> Tensor:
        return peer.transform_grid(peer_points, theta)

    exact = family(theta.double())(points)
    our_end, their_end = ours(theta), theirs(peer_theta)
    our_back, their_back = family(theta).inv(our_end), peer.transform_grid(their_end, -peer_theta)
    timed(ours, theta)
    our_times, their_times, threaded_times = [], [], []
    for _ in range(repeats):
        their_times.append(timed(theirs, peer_theta))
        our_times += [timed(ours, theta) for _ in range(3)]
        torch.set_num_threads(2)
        threaded_times += [timed(ours, theta) for _ in range(3)]
        torch.set_num_threads(1)

    def errors(end: Tensor, back: Tensor) -> dict:
        return {
            "error": (end - exact).abs().max().item(),
            "round_trip": (back - points).abs().max().item(),
        }

    return {
        "cells": cells,
        "images": [rows, side, side],
        "field": strength,
        "lipschitz": family(theta).lipschitz.max().item(),
        "speedup": summary(their_times)["ms"] / summary(our_times)["ms"],
        "flowkit": summary(our_times) | errors(our_end, our_back),
        "libcpab": summary(their_times) | errors(2 * their_end.mT - 1, 2 * their_back.mT - 1),
        "two_threads": summary(threaded_times),
        "torch_backend": summary([timed(lambda theta: plain(theta)(points), theta)]),
    }


def round_trips(ndim: int, backend: str) -> dict:
    """The largest error over 8 fields and 2,000 points, on two meshes with each boundary."""
    result = {"ndim": ndim, "backend": backend}
    points = 2.2 * torch.rand(2000, ndim, generator=torch.Generator().manual_seed(0)) - 1.1
    for name, dtype, lipschitz in ("float64", torch.float64, 12), ("float32", torch.float32, 6):
        errors = []
        for cells in (cells for cells in ROUND_TRIP_MESHES if len(cells) == ndim):
            for family in CPAB(cells, True, backend=backend), CPAB(cells, False, backend=backend):
                theta = noise(family, 8)
                t = family((theta * lipschitz / family(theta).lipschitz[:, None]).to(dtype))
                errors.append((t.inv(t(points)) - points).abs().max().item())
        result[name] = max(errors)
    return result


def mesh_cost(side: int) -> dict:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        CPAB((side, side))
        times.append(1e3 * (time.perf_counter() - start))
    tracemalloc.start()
    CPAB((side, side))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"cells": [side, side], "build_ms": statistics.median(times), "peak_mb": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/cpab.json")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="libcpab")
    torch.set_num_threads(1)

    jobs = {
        "speed": [
            partial(compare, *size, strength, options.repeats)
            for strength in TOP_SPEEDS
            for size in SIZES
        ],
        "round_trips": [
            partial(round_trips, ndim, backend)
            for backend in ("numba", "torch")
            for ndim in (1, 2, 3)
        ],
        "meshes": [partial(mesh_cost, side) for side in (16, 32, 64)],
    }
    results = {"versions": {name: version(name) for name in ("torch", "numba", "libcpab")}}
    for section, rows in jobs.items():
        results[section] = []
        for job in rows:
            # Three digits are more than a timing holds.
            row = json.loads(json.dumps(job()), parse_float=lambda x: float(f"{float(x):.3g}"))
            results[section].append(row)
            print(json.dumps(row), flush=True)
    for strength in TOP_SPEEDS:
        ratios = [row["speedup"] for row in results["speed"] if row["field"] == strength]
        print(
            f"{strength}: {math.prod(ratios) ** (1 / len(ratios)):.1f} times faster, geometric mean"
        )
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
