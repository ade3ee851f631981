"""A run's pictures and its report."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowkit_examples import files
from flowkit_examples.align.evaluation import Alignment, Scores
from flowkit_examples.training.pictures import save_figure
from flowkit_examples.training.report import Report

HISTORY = "history.png"

_CLASSES, _CHANNELS, _LINES = 6, 3, 30
_SCORES = {
    "variance": "variance within classes",
    "fit_error": "error of the class mean",
    "accuracy": "nearest-centroid accuracy",
}


def score_rows(scores: Scores) -> list[list[object]]:
    rows: list[list[object]] = [[_SCORES[name], *pair.values()] for name, pair in scores.items()]
    return [["score", "before", "after"], *rows]


def write_report(out: Path, run: Path, about: str, alignment: Alignment, scores: Scores) -> None:
    """Write ``metrics.json``, the pictures and ``report.html`` into ``out``."""
    series = alignment.series
    files.write_json(out / "metrics.json", {"data": about, "series": len(series), **scores})
    report = Report("Time-series alignment", f"{about}: {series.summary()}.")
    report.table(
        "Scores",
        "Errors are shares of each channel's variance in training. The class mean's error is taken "
        "on each series' own time axis, so squeezing a peak away cannot lower it."
        + " The centroids are the training classes' means."
        * ("accuracy" in scores),
        score_rows(scores),
    )
    shown = f"Thin lines are up to {_LINES} series, and the black line is the mean of all."
    if len(series.classes) > _CLASSES:
        shown += f" These are the first {_CLASSES} classes."
    for channel in range(min(series.channels, _CHANNELS)):
        path = out / f"channel-{channel + 1}.png"
        save_figure(path, plot_series(alignment, channel))
        which = f": channel {channel + 1} of {series.channels}" * (series.channels > 1)
        report.picture(f"Series and their means{which}", shown, path)
    save_figure(out / "warps.png", _plot_warps(alignment))
    caption = "How far ahead in the original series each aligned step was taken from."
    report.picture("Warps", caption, out / "warps.png")
    moved = abs(_displacements(alignment)).mean(1)
    labels = series.labels or [""] * len(series)
    report.table(
        "Most warped",
        "The series whose steps moved furthest on average. Look here for outliers.",
        [
            ["series", "class" * bool(series.labels), "steps moved"],
            *([series.names[i], labels[i], float(moved[i])] for i in np.argsort(-moved)[:5]),
        ],
    )
    if (run / HISTORY).is_file():
        report.picture("Training", "Each term of the loss, before its weight.", run / HISTORY)
    report.write(out / "report.html")


def plot_series(alignment: Alignment, channel: int) -> Figure:
    """Draw a row for each class: its series and their mean, before and after."""
    groups, means = _groups(alignment), alignment.means()
    figure = Figure(figsize=(8, 0.8 + 1.7 * len(groups)), layout="constrained")
    grid = figure.subplots(len(groups), 2, sharex=True, sharey="row", squeeze=False)
    for index, (name, rows) in enumerate(groups):
        for side, (when, x) in enumerate(
            [("before", alignment.before), ("after", alignment.after)]
        ):
            axes = grid[index, side]
            axes.plot(x[rows, channel].T, color=f"C{index}", linewidth=0.6, alpha=0.4)
            axes.plot(means[side, index, channel], color="black", linewidth=1.5)
            # A dollar sign in a class's name must not start a formula.
            axes.set_title(f"{name}: {when}", loc="left", fontsize=13, parse_math=False)
            _tidy(axes, "step" * (index == len(groups) - 1))
    return figure


def _plot_warps(alignment: Alignment) -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, displacements = figure.subplots(), _displacements(alignment)
    for index, (_, rows) in enumerate(_groups(alignment)):
        axes.plot(displacements[rows].T, color=f"C{index}", linewidth=0.7, alpha=0.6)
    axes.set_ylabel("steps", fontsize=12)
    _tidy(axes, "aligned step")
    return figure


def _displacements(alignment: Alignment) -> np.ndarray:
    length = alignment.sources.shape[1]
    return alignment.sources * (length - 1) - np.arange(length)


def _groups(alignment: Alignment) -> list[tuple[str, np.ndarray]]:
    """Return the first classes' titles, each with the rows to draw."""
    series = alignment.series
    titles = [f"class {name[:20]}" if name.isdecimal() else name[:24] for name in series.classes]
    indices = series.class_indices()
    return [
        (title, np.flatnonzero(indices == index)[:_LINES])
        for index, title in enumerate(titles[:_CLASSES] or ["all series"])
    ]


def _tidy(axes: Axes, label: str) -> None:
    axes.set_xlabel(label, fontsize=12)
    axes.tick_params(labelsize=11)
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
