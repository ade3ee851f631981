"""CPAB's errors beside libcpab's, and a mesh's cost: ``python -m benchmarks.cpab_accuracy``."""

import statistics
import time
import tracemalloc
import warnings

import torch
from libcpab import Cpab

from benchmarks.cpab_fields import SIZES, TOP_SPEEDS, field, grid, in_peer_basis, noise
from benchmarks.pages import markdown, publish
from flowkit.spatial import CPAB

ROUND_TRIP_MESHES = [(2,), (16,), (2, 4), (16, 16), (2, 2, 2), (4, 4, 4)]


def errors(cells: tuple[int, int], rows: int, side: int, strength: str) -> list[str]:
    family, peer = CPAB(cells), Cpab(list(cells))
    theta, points = field(family, rows, TOP_SPEEDS[strength]), grid(side, 2)
    t, peer_theta = family(theta), in_peer_basis(peer, family, theta)
    exact = family(theta.double())(points)
    their_end = peer.transform_grid((points.T + 1) / 2, peer_theta)
    their_back = peer.transform_grid(their_end, -peer_theta)
    differences = [
        2 * their_end.mT - 1 - exact,
        t(points) - exact,
        2 * their_back.mT - 1 - points,
        t.inv(t(points)) - points,
    ]
    largest = [f"{difference.abs().max():.0e}" for difference in differences]
    return ["×".join(map(str, cells)), strength, f"{t.lipschitz.max():.1f}", *largest]


def round_trip(ndim: int, backend: str, dtype: torch.dtype, lipschitz: float) -> str:
    """The largest error over 8 fields and 2,000 points, on two meshes with each boundary."""
    points = 2.2 * torch.rand(2000, ndim, generator=torch.Generator().manual_seed(0)) - 1.1
    found = []
    for cells in (cells for cells in ROUND_TRIP_MESHES if len(cells) == ndim):
        for family in CPAB(cells, True, backend=backend), CPAB(cells, False, backend=backend):
            theta = noise(family, 8)
            t = family((theta * lipschitz / family(theta).lipschitz[:, None]).to(dtype))
            found.append((t.inv(t(points)) - points).abs().max().item())
    return f"{max(found):.0e}"


def mesh_cost(side: int) -> list[str]:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        CPAB((side, side))
        times.append(1e3 * (time.perf_counter() - start))
    tracemalloc.start()
    CPAB((side, side))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [f"{side}×{side}", f"{statistics.median(times):.0f}", f"{peak / 1e6:.1f}"]


def main() -> None:
    warnings.filterwarnings("ignore", module="libcpab")
    torch.set_num_threads(1)
    header = ["cells", "field", "L", "libcpab", "flowkit", "round trip: libcpab", "flowkit"]
    rows = [errors(*size, strength) for strength in TOP_SPEEDS for size in SIZES]
    publish("cpab.md", "errors", markdown(header, rows))
    settings = {
        f"{backend}, {name}": (backend, getattr(torch, name), lipschitz)
        for backend in ("numba", "torch")
        for name, lipschitz in (("float64", 12), ("float32", 6))
    }
    rows = [[ndim, *(round_trip(ndim, *row) for row in settings.values())] for ndim in (1, 2, 3)]
    publish("cpab.md", "round trips", markdown(["axes", *settings], rows))
    rows = [mesh_cost(side) for side in (16, 32, 64)]
    publish("cpab.md", "meshes", markdown(["cells", "ms", "peak memory, MB"], rows))


if __name__ == "__main__":
    main()
