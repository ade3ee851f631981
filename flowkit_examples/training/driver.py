"""The one driver: it reads an application's data, then trains, scores and reports its model."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from flowkit_examples import files
from flowkit_examples.training import in_memory, pictures
from flowkit_examples.training.folder import Recipe, RunFolder
from flowkit_examples.training.options import Options, configured, flag, with_flags
from flowkit_examples.training.report import Report, Table, format_tables
from flowkit_examples.training.run import Run, training_run

Scores = dict[str, Any]

_HISTORY = "history.png"


class HasFacts(Protocol):
    def facts(self) -> dict[str, Any]:
        """JSON values that change if the data does, so that a resumed run notices."""


Data = TypeVar("Data", bound=HasFacts)
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class Application(Generic[Options, Data, Model]):
    """What is particular to one application, in the order in which the driver needs it."""

    name: str
    options: type[Options]
    recipe: type[Recipe[Model]]
    read: Callable[[Run[Options]], Data]
    configure: Callable[[Run[Options], Data], Recipe[Model]]
    """Settle a new run's recipe. A resumed run keeps what it stored."""
    fit: Callable[[Run[Options], Model, Data], None]
    score: Callable[[Run[Options], Model, Data], Scores]
    tables: Callable[[Scores], Iterable[Table]]
    report: Callable[[Report, Model, Data, Scores], None]
    """Add the title and the pictures. The driver adds the tables and the loss curves."""

    def run(self, options: Options, values: dict[str, Any] | None = None) -> Path:
        """Carry out ``train``, and give the run folder."""
        options = configured(options)
        options.check()
        with training_run(options, self.name) as run:
            run.recipe = run.stored_recipe(self.recipe) if run.is_resumed else None
            with in_memory.as_files(run, values or {}):
                data = self.read(run)
                run.recipe = run.recipe or self.configure(run, data)
                run.write_config(model=dataclasses.asdict(run.recipe), data=data.facts())
            model = run.recipe.build()
            self.fit(run, model, data)
            if run.is_writer:
                run.write_tensors("model", model.state_dict(), {})
        if run.is_writer:
            pictures.save_figure(run.path / _HISTORY, pictures.plot_history(run.history))
            scores = self.score(run, model.eval(), data)
            self.publish(run, model, data, scores, run.path)
        return run.path

    def train(self, data: Any, out: str | Path | None, options: dict[str, Any]) -> Path:
        """Carry out ``train`` for a program, whose data and labels may be in memory."""
        if unknown := options.keys() - self.options.__dataclass_fields__.keys():
            raise TypeError(
                f"expected the flags of train as options, with underscores, got {min(unknown)!r}"
            )
        values = {k: v for k, v in (options | {"data": data, "out": out}).items() if v is not None}
        held = {k: values.pop(k) for k in self.options.paths if in_memory.holds(values.get(k))}
        return self.run(with_flags(self.options(typed=tuple(map(flag, held))), values), held)

    def publish(
        self, run: RunFolder, model: Model, data: Data, scores: Scores, out: Path | None
    ) -> None:
        """Print the scores, and write them with the pictures and ``report.html`` into ``out``."""
        tables = list(self.tables(scores))
        print(f"\n{format_tables(tables)}")
        if out is None:
            return
        files.write_json(out / "metrics.json", scores)
        report = Report(out)
        self.report(report, model, data, scores)
        if (run.path / _HISTORY).is_file():
            caption = "Terms are unweighted. A dotted line marks the weights that were kept."
            report.embed("Loss curves", caption, run.path / _HISTORY, is_plot=True)
        print(f"\nReport: {report.write(tables)}")
