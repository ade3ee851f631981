"""A two-stage application that is small enough to kill, starve and spread over processes."""

import os
import resource
import signal
from dataclasses import dataclass

import torch
from torch import nn

from flowkit_examples.command import run_command
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.options import TrainOptions
from flowkit_examples.training.run import training_run

DATA = torch.randn(23, 2, 4, 4, generator=torch.Generator().manual_seed(0))


class Toy(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))
        self.to(memory_format=torch.channels_last)
        self.noise = noise

    def loss(self, x, *, progress, generator):
        x = x + self.noise * torch.randn(x.shape, generator=generator)
        error = (self.net(x)[:, 0] - x[:, 0, 0, 0]).square()
        return Loss((1 + progress) * error.mean(), error=error)


@dataclass(frozen=True, kw_only=True)
class Train(TrainOptions):
    """Train the toy."""

    steps: int = 12
    batch_size: int = 5
    noise: float = 0.1

    def run(self):
        with training_run(self, "toy") as run:
            options, model = run.options, Toy(run.options.noise)
            run.write_config(model={"noise": options.noise}, data={"items": len(DATA)})
            for name in ("first", "second"):
                stage = Stage(name, options.steps, options.batch_size, 0.05, max_gradient_norm=3)
                fit(model, loader(name), len(DATA), stage, run)
            if run.is_writer:
                run.save_weights(model)
                gradients = {name: value.grad for name, value in model.named_parameters()}
                if None not in gradients.values():
                    run.write_tensors("gradients", gradients, {})


def loader(stage):
    """TOY_TROUBLE, such as "second 7 nan", says what goes wrong at which batch of which stage."""
    where, when, what = os.environ.get("TOY_TROUBLE", "- 0 -").split()
    calls = 0

    def load_batch(indices, generator):
        nonlocal calls
        calls += 1
        if (stage, calls) == (where, int(when)):
            if what == "nan":
                return (DATA[indices] * torch.nan,)
            if what == "full":  # From here on, a write past 100 bytes fails as on a full disk.
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            else:
                os.kill(os.getpid(), getattr(signal, what))
        return (DATA[indices],)

    return load_batch


def main(*argv):
    run_command("toy", "A toy.", {"train": Train}, [str(part) for part in argv] or None)


if __name__ == "__main__":
    main()
