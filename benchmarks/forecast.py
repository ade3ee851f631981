"""Forecast exchange rates and ETTh1 beside the naive rivals, and fill docs/forecasting.md.

    python -m benchmarks.forecast DATA [--sets exchange] [--validation]

DATA holds series/exchange_rate.txt.gz and series/ETTh1.csv.gz.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks import pages
from flowkit.flows import ForecastFlow
from flowkit.metrics import coverage, crps

STEPS, BATCH, RATE, SAMPLES, MISSING = 400, 4, 1e-2, 100, 0.2
SEEDS = {"exchange": 5, "etth1": 1}


class Task(NamedTuple):
    x: Tensor
    context: Tensor
    period: int | None
    training: int
    """How many of the first frames may be trained on."""
    starts: Tensor
    """The first frame of each forecast."""
    horizon: int

    @property
    def frames(self) -> int:
        """A training window, and the past that a forecast reads."""
        return max(256, 28 * (self.period or 0))


def exchange(data: Path, validation: bool) -> Task:
    x = torch.tensor(np.loadtxt(data / "series/exchange_rate.txt.gz", delimiter=",")).float()
    training, windows = (5171, 30) if validation else (6071, 5)
    return Task(x, x[:, :0], None, training, training + 30 * torch.arange(windows), 30)


def etth1(data: Path, validation: bool) -> Task:
    table = np.loadtxt(data / "series/ETTh1.csv.gz", delimiter=",", skiprows=1, usecols=range(1, 8))
    angle = torch.arange(len(table))[:, None] % 24 * (2 * math.pi / 24)
    month, first = 30 * 24, 12 if validation else 16
    starts = torch.arange(first * month, (first + 4) * month, 24)
    hour = torch.cat([angle.sin(), angle.cos()], 1)
    return Task(torch.tensor(table).float(), hour, 24, 12 * month, starts, 24)


TASKS = {"exchange": exchange, "etth1": etth1}


def windows(series: Tensor, starts: Tensor, frames: int) -> Tensor:
    return series[starts[..., None] + torch.arange(frames)]


def observed_in(x: Tensor) -> Tensor | None:
    return x.isfinite() if x.isnan().any() else None


def train(task: Task) -> ForecastFlow:
    x, context = task.x[: task.training], task.context[: task.training]
    flow = ForecastFlow(x.shape[1], context.shape[1], period=task.period)
    flow.initialize(x[None], context[None], observed=observed_in(x[None]))
    optimizer = torch.optim.Adam(flow.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for starts in torch.randint(len(x) - task.frames + 1, (STEPS, BATCH)):
        batch, given = (windows(series, starts, task.frames) for series in (x, context))
        optimizer.zero_grad()
        (-flow.log_prob(batch, given, observed=observed_in(batch)).sum() / batch.numel()).backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 1)
        optimizer.step()
        schedule.step()
    return flow


@torch.no_grad()
def forecast(flow: ForecastFlow, task: Task) -> Tensor:
    futures = []
    for starts in task.starts.split(5):
        past, given = (windows(s, starts - task.frames, task.frames) for s in task[:2])
        _, state = flow.frame_log_prob(past, given, observed=observed_in(past))
        ahead = windows(task.context, starts, task.horizon)
        futures.append(flow.sample(task.horizon, ahead, state=state, num_samples=SAMPLES))
    return torch.cat(futures, 1)


def naive(task: Task, lag: int, same_phase: bool = False) -> Tensor:
    """Repeat the frame ``lag`` before, plus one of that rule's errors on the training frames."""
    errors = task.x[lag : task.training] - task.x[: task.training - lag]
    frames = list(windows(task.x, task.starts - lag, lag).unbind(1))
    for step in range(task.horizon):
        rows = torch.randint(len(errors) // lag * lag, (SAMPLES, len(task.starts)))
        if same_phase:
            rows = rows // lag * lag + (task.starts + step) % lag
        frames.append(frames[-lag] + errors[rows])
    return torch.stack(frames[lag:], 2)


def scores(samples: Tensor, task: Task) -> dict[str, float]:
    truth = windows(task.x, task.starts, task.horizon)
    total = truth.sum(-1)
    return {
        "crps": (crps(samples, truth).sum() / truth.abs().sum()).item(),
        "crps_sum": (crps(samples.sum(-1), total).sum() / total.abs().sum()).item(),
        "coverage": coverage(samples, truth),
    }


def contest(task: Task, seed: int) -> Iterator[tuple[str, dict[str, float]]]:
    torch.manual_seed(seed)
    if task.period is None:
        yield "random walk", scores(naive(task, 1), task)
    else:
        yield "seasonal naive", scores(naive(task, task.period), task)
        yield "seasonal naive, errors by hour", scores(naive(task, task.period, True), task)
    holed = task._replace(x=task.x.where(torch.rand(task.x.shape) >= MISSING, torch.nan))
    for name, given in {"`ForecastFlow`": task, "`ForecastFlow`, a fifth missing": holed}.items():
        torch.manual_seed(seed)
        start = time.process_time()
        flow = train(given)
        seconds = time.process_time() - start
        yield name, scores(forecast(flow, given), task) | {"seconds": seconds}


def table(figures: dict[str, list[dict[str, Any]]], digits: int) -> str:
    def cell(runs: list[dict[str, Any]], name: str, form: str) -> str:
        values = [run[name] for run in runs]
        span = f" ({min(values):{form}}–{max(values):{form}})" * (len(values) > 1)
        return f"{statistics.mean(values):{form}}{span}"

    rows = [
        [
            model,
            *(cell(runs, name, f".{digits}f") for name in ("crps", "crps_sum")),
            cell(runs, "coverage", ".1%"),
            f"{max(run['seconds'] for run in runs):.0f}" if "seconds" in runs[0] else "",
        ]
        for model, runs in figures.items()
    ]
    return pages.markdown(["", "CRPS", "CRPS-sum", "inside the 90% interval", "training, s"], rows)


def tables() -> pages.Tables:
    return {
        ("forecasting.md", name): table(pages.stored(f"forecast-{name}"), digits)
        for name, digits in {"exchange": 5, "etth1": 3}.items()
        if pages.is_stored(f"forecast-{name}")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--validation", action="store_true", help="one seed, printed and not kept")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.sets:
        task, figures = TASKS[name](options.data, options.validation), {}
        for seed in range(1 if options.validation else SEEDS[name]):
            for model, found in contest(task, seed):
                print(name, seed, model, found, flush=True)
                figures.setdefault(model, []).append(found)
        if not options.validation:
            settings = {"steps": STEPS, "batch": BATCH, "rate": RATE, "samples": SAMPLES}
            pages.store(f"forecast-{name}", settings, figures)
    if not options.validation:
        pages.publish_all(tables())


if __name__ == "__main__":
    main()
