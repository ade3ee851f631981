"""Time flowkit beside its peers, and write the tables and the plot of docs/speed.md: make bench."""

import argparse
import dataclasses
import json
import statistics
import warnings

import torch
from matplotlib.figure import Figure

from benchmarks.pages import IMAGES, RESULTS, markdown, publish
from benchmarks.speed import affine, cpab, flows, growth, steps
from benchmarks.speed.timing import Row
from flowkit_examples import files
from flowkit_examples.training.pictures import save_figure

SECTIONS = {
    "flows": (flows.likelihoods, flows.sampling, flows.long_sequences),
    "affine": (affine.exponentials, affine.warps),
    "cpab": (cpab.planes, cpab.volumes, cpab.lines, cpab.two_threads),
    "steps": (steps.vitae_warps, steps.loops),
    "growth": (growth.tenfold,),
}
HEADER = ["work", "against", "ours, ms", "theirs, ms", "ratio (quartiles)", "goal", "check"]


def cells(row: Row) -> list[str]:
    low, median, high = (f"{float(f'{ratio:.3g}'):g}" for ratio in row.ratios())
    times = (f"{float(f'{1e3 * statistics.median(t):.3g}'):,g}" for t in (row.ours, row.theirs))
    ratio = f"{median}× {'the time' if row.within else 'faster'} ({low}–{high})"
    goal = "" if row.target is None else f"{'≤' if row.within else '≥'} {row.target:g}"
    return [
        row.work,
        row.against,
        *times,
        ratio,
        goal + ", **missed**" * (row.met() is False),
        row.check,
    ]


def plot(rows: list[Row]) -> Figure:
    rows = [row for row in rows if row.target and not row.within][::-1]
    figure = Figure(figsize=(8, 0.8 + 0.2 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times faster")
    for place, row in enumerate(rows):
        low, median, high = row.ratios()
        colour = "tab:blue" if row.met() else "tab:red"
        axes.barh(place, median - 1, left=1, xerr=[[median - low], [high - median]], color=colour)
    axes.plot([row.target for row in rows], range(len(rows)), "k|", markersize=12, label="goal")
    names = [f"{row.work}, against {row.against}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.set_ylim(-0.7, len(rows) - 0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    warnings.filterwarnings("ignore", module="libcpab|nflows")
    torch.set_num_threads(1)
    path = RESULTS / "speed.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    for section in parser.parse_args().only:
        torch.manual_seed(0)
        rows = [row for job in SECTIONS[section] for row in job()]
        publish("speed.md", section, markdown(HEADER, map(cells, rows)))
        exact = json.dumps([dataclasses.asdict(row) for row in rows])
        stored[section] = json.loads(exact, parse_float=lambda x: float(f"{float(x):.4g}"))
        files.write_bytes(path, json.dumps(stored).encode() + b"\n")
    every = [Row(**row) for section in SECTIONS for row in stored.get(section, ())]
    save_figure(IMAGES / "speed.png", plot(every))


if __name__ == "__main__":
    main()
