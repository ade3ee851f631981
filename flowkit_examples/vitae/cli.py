"""The ``flowkit-vitae`` command."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowkit_examples.command import run_command
from flowkit_examples.training.pictures import plot_history, save_figure
from flowkit_examples.training.run import training_run
from flowkit_examples.vitae.architecture import APPLICATION
from flowkit_examples.vitae.commands import Canonicalize, Encode, Evaluate, Sample, Swap
from flowkit_examples.vitae.evaluation import evaluate
from flowkit_examples.vitae.report import HISTORY, as_text, write_report
from flowkit_examples.vitae.training import Options, train


@dataclass(frozen=True, kw_only=True)
class Train(Options):
    """Learn an appearance code and a perspective code for images, and write a report.

    Example: flowkit-vitae train --data photos --size 64 --transform cpab --out runs/faces
    """

    def run(self) -> None:
        self.check()
        options: Options = self
        with training_run(options, APPLICATION) as run:
            data = run.options.images()
            model = train(run, data)
        if run.is_writer:
            save_figure(run.path / HISTORY, plot_history(run.history))
            scores = evaluate(model, data)
            write_report(run.path, run.path, model, data, run.options.data, scores)
            print(f"{as_text(scores)}\n\nwrote {run.path / 'report.html'}")


COMMANDS = {
    command.__name__.lower(): command
    for command in (Train, Evaluate, Encode, Swap, Sample, Canonicalize)
}


def main(argv: Sequence[str] | None = None) -> None:
    description = "Separate what images show (appearance) from how they show it (perspective)."
    run_command("flowkit-vitae", description, COMMANDS, argv)
