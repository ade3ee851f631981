"""A stage's checkpoint: the weights, the optimiser's moments, the best weights and the history."""

import time
from collections import defaultdict

from torch import Tensor, nn
from torch.optim import Optimizer

from flowkit_examples.training.run import Run


class Checkpoint:
    """Restores a stage as it was last saved, if it was, and saves it from then on."""

    def __init__(self, run: Run, stage: str, model: nn.Module, optimizer: Optimizer) -> None:
        self.run, self.model, self.optimizer = run, model, optimizer
        self.name, self.step, self.time = f"checkpoint-{stage}", 0, time.monotonic()
        self.best: dict[str, Tensor] = {}
        """The weights that have done best on the held-out items."""
        self.history = run.history[stage] = []
        if run.has_tensors(self.name):
            with run.reading(f"{self.name}.safetensors"):
                self._restore(*run.read_tensors(self.name))

    def _restore(self, tensors: dict[str, Tensor], notes: dict) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            groups[group][name] = value
        self.model.load_state_dict(groups.pop("model"))
        self.step, self.best = int(notes["step"]), groups.pop("best", {})
        self.history += notes["history"]
        moments = {int(index): state for index, state in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        for parameter, state in self.optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                # The fused optimiser walks memory in order, so a moment must be laid out as its
                # parameter is, which may be channels last.
                state[name] = parameter.detach().clone().copy_(state[name])

    def save(self, step: int) -> None:
        if self.run.is_writer:
            groups = {"model": self.model.state_dict(), "best": self.best}
            groups |= self.optimizer.state_dict()["state"]
            tensors = {f"{key}/{name}": x for key in groups for name, x in groups[key].items()}
            self.run.write_history()  # First, since nothing writes it once the last step is saved.
            self.run.write_tensors(self.name, tensors, {"step": step, "history": self.history})
        self.step, self.time = step, time.monotonic()

    def drop_later(self) -> None:
        """The stage is about to train further, so whatever was fitted on top of it is stale."""
        for path in self.run.path.glob("checkpoint-*.safetensors") if self.run.is_writer else ():
            if path.stem.removeprefix("checkpoint-") not in self.run.history:
                path.unlink()
