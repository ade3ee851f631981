"""A whole application: a model, its data and its report. The shell does the rest."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from flowkit_examples import files
from flowkit_examples.command import OnData, run_command
from flowkit_examples.data.split import Split
from flowkit_examples.training.driver import Application
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.options import TrainOptions, overridden
from flowkit_examples.training.pictures import tile

NOISE = torch.randn(30, 2, 4, 4, generator=torch.Generator().manual_seed(0))


class Toy(nn.Module):
    """Guesses a picture's first pixel."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))
        self.to(memory_format=torch.channels_last)
        self.noise = noise

    def loss(self, x, *, progress, generator):
        x = x + self.noise * torch.randn(x.shape, generator=generator)
        error = (self.net(x)[:, 0] - x[:, 0, 0, 0]).square()
        return Loss((1 + progress) * error.mean(), error=error)


@dataclass(frozen=True)
class Recipe:
    noise: float = 0.1

    def build(self):
        return Toy(self.noise)


@dataclass(frozen=True, kw_only=True)
class Train(TrainOptions):
    """Train the toy."""

    built_in = ("noise",)
    data: str = "noise"
    steps: int = 12
    batch_size: int = 5
    noise: float | None = None


@dataclass
class Pictures:
    values: torch.Tensor
    split: Split

    def facts(self):
        return {"content": files.checksum(self.values)}

    def batch(self, rows, generator):
        return (self.values[self.split.train[rows]],)


def read(source, split):
    values = NOISE if source == "noise" else torch.from_numpy(np.load(source))
    return Pictures(values, split([f"data.npy[{row}]" for row in range(len(values))]))


def fit_twice(run, model, data):
    for name in ("first", "second"):
        stage = Stage(name, run.options.steps, run.options.batch_size, 0.05, max_gradient_norm=3)
        fit(model, data.batch, len(data.split.train), stage, run)


def score(model, data):
    test = data.values[data.split.test]
    error = model.loss(test, progress=0, generator=torch.Generator().manual_seed(0)).total
    return {"error of λ": error.item(), "items": data.split.test.tolist()}


def report(page, model, data, scores):
    page.title, page.summary = "A toy", f"{len(data.values)} pictures."
    page.picture("seen.png", "Pictures", "The first channel.", tile(data.values[None, :4, :1]))


TOY = Application(
    name="toy",
    options=Train,
    recipe=Recipe,
    read=lambda run: read(run.options.data, lambda names: run.split(names, validation=0)),
    configure=lambda run, data: overridden(Recipe(), run.options),
    fit=fit_twice,
    score=lambda run, model, data: score(model, data),
    tables=lambda scores: [("Scores", "On the test items.", [["score", "value"], *scores.items()])],
    report=report,
)


@dataclass(frozen=True, kw_only=True)
class Evaluate(OnData):
    """Score the toy again."""

    application = TOY

    def run(self):
        data = read(self.flags_for(self.data).data, self.stored.stored_split)
        TOY.publish(self.stored, self.model, data, score(self.model, data), self.folder)


def main(*argv):
    commands = {"train": TOY, "evaluate": Evaluate}
    run_command("toy", "A toy.", commands, [str(part) for part in argv] or None)
