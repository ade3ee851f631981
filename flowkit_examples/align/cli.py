"""The ``flowkit-align`` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from flowkit_examples import files
from flowkit_examples.align.evaluation import align, score
from flowkit_examples.align.export import export, outputs
from flowkit_examples.align.model import APPLICATION, load
from flowkit_examples.align.report import HISTORY, score_rows, write_report
from flowkit_examples.align.series import Series
from flowkit_examples.align.sources import Source, has_test_split
from flowkit_examples.align.training import Options, train
from flowkit_examples.command import run_command
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored
from flowkit_examples.training.pictures import plot_history, save_figure
from flowkit_examples.training.report import format_table
from flowkit_examples.training.run import training_run


@dataclass(frozen=True, kw_only=True)
class Train(Options):
    """Learn to align time series, and write a report.

    Example: flowkit-align train --data heartbeats.csv --out runs/heart
    """

    def run(self) -> None:
        self.check()
        options: Options = self
        with training_run(options, APPLICATION) as run:
            data = run.options.data
            series = run.options.read(data)
            # Read now, so that a damaged test split stops the run before it trains.
            held_out = run.options.read(data, test=True) if has_test_split(data) else None
            if run.is_writer:
                print(f"training on {series.summary()}")
            train(run, series)
        if run.is_writer:
            save_figure(run.path / HISTORY, plot_history(run.history))
            _evaluate(run.path, held_out or series, _about(data, own=True), run.path)


@dataclass(frozen=True, kw_only=True)
class Evaluate(Source):
    """Score a run's alignment of some series, before and after.

    Example: flowkit-align evaluate runs/heart --data new.csv --out runs/heart-new
    """

    folder: tyro.conf.Positional[Path]
    """The run folder."""
    data: str | None = None
    """The series, in any form that train reads. None: the run's own, or their test split."""
    out: Path | None = None
    """A folder for the scores, pictures and report. None: only print the scores."""
    overwrite: bool = False
    """Replace the results in --out."""

    def run(self) -> None:
        if self.out is not None:
            files.check_output(self.out, self.overwrite)
        folder = RunFolder(self.folder, APPLICATION)
        with folder.reading("config.json"):
            config = folder.config()
            options, length = from_stored(Options, config["options"]), config["model"]["length"]
        data = self.data or options.data
        source = options if self.data is None and self.is_default() else self
        series = source.read(data, test=True, length=length)
        _evaluate(self.folder, series, _about(data, own=self.data is None), self.out)


@dataclass(frozen=True, kw_only=True)
class Apply(Source):
    """Align new series, and write them with their warps.

    Example: flowkit-align apply runs/heart --data new.csv --out aligned.csv
    """

    folder: tyro.conf.Positional[Path]
    """The run folder."""
    data: str
    """The series, in any form that train reads. They need no labels."""
    out: Path = Path("aligned.csv")
    """An .npz, or a .csv, whose warps go beside it in NAME-warps.csv."""
    overwrite: bool = False
    """Replace files that exist."""

    def run(self) -> None:
        files.check_output(self.out, self.overwrite, (".csv", ".npz"))
        for path in outputs(self.out):
            files.check_output(path, self.overwrite)
        model = load(self.folder)
        series = self.read(self.data, test=True, length=model.length)
        export(self.out, align(model, series, int(series.lengths.max())))
        print(f"aligned {series.summary()}\nwrote {' and '.join(map(str, outputs(self.out)))}")


def _about(data: str, own: bool) -> str:
    split = " (test split)" if has_test_split(data) else " (the training series)" * own
    return (Path(data).name or data) + split


def _evaluate(path: Path, series: Series, about: str, out: Path | None) -> None:
    model, folder = load(path), RunFolder(path, APPLICATION)
    with folder.reading("config.json"):
        classes = [str(name) for name in folder.config()["data"]["classes"]]
        if max(len(classes), 1) != len(model.templates):
            raise ValueError("its classes are not the model's")
    alignment = align(model, series, model.length)
    scores = score(model, classes, alignment)
    print(f"{about}: {series.summary()}\n\n{format_table(score_rows(scores))}")
    if out is not None:
        write_report(out, path, about, alignment, scores)
        print(f"\nwrote {out / 'report.html'}")


COMMANDS = {"train": Train, "evaluate": Evaluate, "apply": Apply}


def main(argv: Sequence[str] | None = None) -> None:
    run_command("flowkit-align", "Warp time series so that their features line up.", COMMANDS, argv)
