"""A stage's terms on their way to the history, the progress bar and TensorBoard."""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from flowkit_examples.errors import NotFiniteError
from flowkit_examples.training.run import Run

STOP = "stop"
"""Not a term: it is above 0 once any process has been asked to stop."""
PREFIX = "validation_"


def best_row(history: list[dict[str, float]]) -> dict[str, float] | None:
    """The row of a stage's history whose weights were kept, if it was validated."""
    scored = [row for row in history if math.isfinite(row.get(PREFIX + "loss", math.nan))]
    return min(scored, key=lambda row: row[PREFIX + "loss"], default=None)


class Log(ExitStack):
    """Keeps each step's terms on the device until they are checked, so that a step never waits."""

    def __init__(self, run: Run, stage: str, steps: int, done: int) -> None:
        super().__init__()
        self.stage, self.history, self.board = stage, run.history[stage], None
        self.unchecked: list[dict[str, Tensor]] = []
        self.checked: list[dict[str, float]] = []
        bar = tqdm(desc=stage, total=steps, initial=done, mininterval=1, disable=not run.is_writer)
        self.bar = self.enter_context(bar)
        if run.options.tensorboard and run.is_writer:
            from torch.utils.tensorboard import SummaryWriter

            board = SummaryWriter(run.path / "tensorboard" / stage, purge_step=done + 1)
            self.board = self.enter_context(board)

    def add(self, terms: dict[str, Tensor]) -> None:
        self.unchecked.append(terms)
        self.bar.update()

    def check(self, step: int, saved_step: int) -> bool:
        """Fetch the steps up to this one, refuse any that is not finite, and say if to stop."""
        rows = torch.stack([torch.stack([*terms.values()]) for terms in self.unchecked]).tolist()
        for at, row in enumerate(rows, step - len(rows) + 1):
            values = dict(zip(self.unchecked[0], row, strict=True))
            for name, value in values.items():
                if not math.isfinite(value):
                    kept = f"the checkpoint of step {saved_step} is kept; " * bool(saved_step)
                    raise NotFiniteError(
                        f"{name} is {value} at {self.stage} step {at}; {kept}"
                        "check the data, or train with a lower --learning-rate"
                    )
            stop = values.pop(STOP)
            self.checked.append(values)
        self.unchecked.clear()
        return stop > 0

    def end_row(self, step: int, held_out: dict[str, float]) -> None:
        """Add the mean of the checked steps to the history, with any terms of the validation."""
        means = np.mean([[*values.values()] for values in self.checked], 0).tolist()
        row = dict(zip(self.checked[0], means, strict=True))
        row |= {PREFIX + name: value for name, value in held_out.items()}
        self.checked.clear()
        self.history.append({"step": step, **row})
        self.bar.set_postfix(loss=f"{row['loss']:.4g}", refresh=False)
        if self.board is not None:
            for name, value in row.items():
                self.board.add_scalar(f"{self.stage}/{name}", value, step)
