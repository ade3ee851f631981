"""Watching a stage on held-out items, and keeping the weights that did best on them."""

import math
from typing import Any

import torch
from torch import Tensor

PREFIX = "validation_"


class Validation:
    """Scores one fixed batch, with the same noise each time, so that two scores can be compared."""

    def __init__(self, batch: tuple[Tensor | None, ...], device: torch.device) -> None:
        self.batch = [part if part is None else part.to(device) for part in batch]
        self.generator = torch.Generator(device)
        self.best: dict[str, Tensor] = {}

    @torch.no_grad()
    def score(self, model: Any, history: list[dict[str, float]]) -> dict[str, float]:
        """Give the loss and its terms, weighted as at the stage's end, and note a new best."""
        loss = model.eval().loss(*self.batch, progress=1.0, generator=self.generator.manual_seed(0))
        model.train()
        if loss.total < min((row[PREFIX + "loss"] for row in _scored(history)), default=math.inf):
            self.best = {name: value.clone() for name, value in model.state_dict().items()}
        terms = {**loss.terms, "loss": loss.total}
        return {PREFIX + name: term.float().mean().item() for name, term in terms.items()}


def best_row(history: list[dict[str, float]]) -> dict[str, float] | None:
    """The row of a stage's history whose weights were kept, if it was validated."""
    return min(_scored(history), key=lambda row: row[PREFIX + "loss"], default=None)


def _scored(history: list[dict[str, float]]) -> list[dict[str, float]]:
    return [row for row in history if math.isfinite(row.get(PREFIX + "loss", math.nan))]
