"""A finished run's tables and pictures, for ``report.html``."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowkit_examples.align.data import Data, class_names, class_numbers, summary
from flowkit_examples.align.model import Aligner
from flowkit_examples.align.scoring import Alignment, align
from flowkit_examples.training.driver import Scores
from flowkit_examples.training.report import Report, Table

_CLASSES, _CHANNELS, _LINES = 6, 3, 30
_SCORES = {
    "variance": "variance within classes",
    "fit_error": "error of the class mean",
    "between": "variance between {groups}",
    "accuracy": "nearest-centroid accuracy",
}


def score_tables(scores: Scores) -> Iterator[Table]:
    caption = (
        "Errors are shares of each channel's variance in training. The class mean's error is taken "
        "on each series' own time axis, so squeezing a peak away cannot lower it."
    )
    if "accuracy" in scores:
        caption += " The centroids are the training classes' means."
    else:
        caption += " Any timing that tells kinds of series apart is now in the warps alone."
    heading, shapes = f"Scores on {scores['data']}", scores.get("shapes")
    if shapes:
        heading += f", in which the model finds {shapes} shape{'s' * (shapes > 1)}"
    if "between" in scores:
        caption += " If the variance between groups falls, the warps have made them more alike."
    titles = {k: v.format(groups="shapes" if shapes else "classes") for k, v in _SCORES.items()}
    rows = [[title, *scores[name].values()] for name, title in titles.items() if name in scores]
    yield heading, caption, [["score", "before", "after"], *rows]


def add_pictures(report: Report, model: Aligner, data: Data, scores: Scores) -> None:
    series, alignment = data.test, align(model, data.test)
    report.title, report.summary = "Time-series alignment", f"{data.about}: {summary(series)}."
    shown = f"Thin lines are up to {_LINES} series, and the black line is the mean of all."
    shown += f" These are the first {_CLASSES} classes." * (len(class_names(series)) > _CLASSES)
    names = series.channels or [f"channel {index + 1}" for index in range(model.channels)]
    for index, name in enumerate(names[:_CHANNELS]):
        heading = "Series and their means" + f": {name}" * (len(names) > 1)
        report.picture(f"channel-{index + 1}.png", heading, shown, plot_series(alignment, index))
    caption = "How far ahead in the original series each aligned step was taken from."
    report.picture("warps.png", "Warps", caption, _plot_warps(alignment))
    moved, classes = abs(_displacements(alignment)).mean(1), series.classes
    rows = [[series.names[i], classes and classes[i], moved[i]] for i in np.argsort(-moved)[:5]]
    caption = "The series whose steps moved furthest on average. Look here for outliers."
    report.table("Most warped", caption, [["series", classes and "class", "steps moved"], *rows])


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
    names, indices = class_names(alignment.series), class_numbers(alignment.series)
    titles = [f"class {name[:20]}" if name.isdecimal() else name[:24] for name in names]
    return [
        (title, np.flatnonzero(indices == index)[:_LINES])
        for index, title in enumerate(titles[:_CLASSES] or ["all series"])
    ]


def _tidy(axes: Axes, label: str) -> None:
    axes.set_xlabel(label, fontsize=12)
    axes.tick_params(labelsize=11)
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
