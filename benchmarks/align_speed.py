"""The time to align new series and to learn, beside tslearn's DTW, on one thread.

    FLOWKIT_DATA=FOLDER python -m benchmarks.align_speed

The rivals have the settings that `benchmarks.align_rivals` chose for each set.
"""

import time
from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import torch

from benchmarks import pages
from benchmarks.align_rivals import ITERATIONS, Rival
from benchmarks.align_sets import UNSEEN, folder, splits
from benchmarks.align_ucr import trained
from flowkit_examples.align import Aligner

NAME = "align_speed"
LEARNED = ("ItalyPowerDemand", "FaceFour", "Car")
"""The shortest series, some of middling length and the longest. The others train briefly."""
BRIEF_STEPS, BATCH, REPEATS = 60, 256, 3
RIVAL_SERIES = 4  # tslearn takes one pair at a time, so more series would be no cheaper.


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def by_network(model: Aligner, series: torch.Tensor) -> torch.Tensor:
    return torch.cdist(model(series)[0].flatten(1), model.centroids[1].flatten(1)).argmin(1)


def by_dtw(rival: Rival, series: np.ndarray, centres: np.ndarray) -> None:
    from tslearn.metrics import dtw_path

    for one, nearest in zip(series, rival.nearest(series, centres), strict=True):
        dtw_path(one, centres[nearest], **rival.constraint(len(one)))


def measure(name: str) -> dict[str, dict[str, float]]:
    (train, test), chosen = splits(name), pages.stored("align_rivals")[name]
    dba, soft = (Rival(chosen[key]["band"], chosen[key]["gamma"]) for key in ("dba", "soft_dtw"))
    start = time.process_time()
    model = trained(folder(name), steps=None if name in LEARNED else BRIEF_STEPS)
    learning = {"flowkit": time.process_time() - start}
    for key, rival in (("dba", dba), ("soft_dtw", soft)) if name in LEARNED else ():
        learning[key] = seconds(partial(rival.barycentres, train, ITERATIONS))
    batch = torch.from_numpy(np.resize(test.series, (BATCH, 1, model.length))).float()
    # What a centre holds does not change DTW's work.
    few = test.series[:RIVAL_SERIES], np.stack([x.mean(0)[:, None] for x in train.by_class()])
    jobs = {
        "flowkit": (partial(by_network, model, batch), BATCH),
        "dtw": (partial(by_dtw, Rival(1.0), *few), RIVAL_SERIES),
        "banded": (partial(by_dtw, dba, *few), RIVAL_SERIES),
        "soft_dtw": (partial(soft.nearest, *few), RIVAL_SERIES),
    }
    applying = {key: seconds(job, REPEATS) / count for key, (job, count) in jobs.items()}
    return {"applying": applying} | ({"learning": learning} if name in LEARNED else {})


def tables() -> pages.Tables:
    figures = pages.stored(NAME)
    times = {name: np.array([*figures[name]["applying"].values()]) for name in UNSEEN}
    times["**mean**"] = np.mean([*times.values()], 0)
    applying = [
        [name, f"{1e6 * ours:.0f}", *(f"{1e6 * t:,.0f} ({t / ours:.0f}×)" for t in theirs)]
        for name, (ours, *theirs) in times.items()
    ]
    learning = [[n, *(f"{t:.2f}" for t in figures[n]["learning"].values())] for n in LEARNED]
    header = ["µs for a new series", "flowkit", "DTW", "DTW in DBA's band", "soft-DTW"]
    return {
        ("align.md", "applying"): pages.markdown(header, applying),
        ("align.md", "learning"): pages.markdown(
            ["seconds to learn", "flowkit", "DBA", "soft-DTW"], learning
        ),
    }


def main() -> None:
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    trained(folder(LEARNED[0]), steps=1)  # The first calls load or compile the kernels.
    for rival in Rival(0.1), Rival(0.1, 1.0):
        rival.barycentres(splits(LEARNED[0])[0], 1)
    settings = {"batch": BATCH, "repeats": REPEATS, "brief_steps": BRIEF_STEPS}
    pages.store(NAME, settings, {name: measure(name) for name in UNSEEN})
    pages.publish_all(tables())


if __name__ == "__main__":
    main()
