"""The one training loop. It knows a model only by its ``loss``."""

import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from flowkit_examples.errors import InputError, Interrupted
from flowkit_examples.training import processes
from flowkit_examples.training.checkpoint import Checkpoint
from flowkit_examples.training.log import STOP, Log, best_row
from flowkit_examples.training.run import Run

LoadBatch = Callable[[Tensor, torch.Generator], tuple[Tensor | None, ...]]
"""From the items' indices and a CPU generator to the arguments of the model's ``loss``."""

_HISTORY_ROWS = 200
_ROWS_PER_VALIDATION = 10
_POOLED_BATCHES = 6

logger = logging.getLogger(__name__)


class Loss:
    """The scalar to minimise, and its named, unweighted terms, each a scalar or ``(B,)``.

    If the total is a mean over something other than the batch's items, such as their frames,
    ``count`` says how many there are, so that several processes weigh their gradients rightly.
    """

    def __init__(self, total: Tensor, count: Tensor | None = None, **terms: Tensor) -> None:
        self.total, self.count, self.terms = total, count, terms

    @classmethod
    def per_frame(cls, total: Tensor, real: Tensor, **terms: Tensor) -> "Loss":
        """Turn a total that is a mean over clips into the mean over their ``real`` frames."""
        return cls(total * len(real) / real.sum(), real.sum(), **terms)


@dataclass(frozen=True)
class Stage:
    """One spell of Adam, whose rate rises, holds and then falls linearly to zero."""

    name: str
    steps: int
    batch_size: int
    """Over all the processes together."""
    learning_rate: float
    warmup: float = 0.1
    """The share of the steps over which the rate rises."""
    decay: float = 0.9
    """The share of the steps, at the end, over which it falls."""
    betas: tuple[float, float] = (0.9, 0.99)
    max_gradient_norm: float = math.inf
    lengths: Tensor | None = None
    """Each item's length, if they differ. Batches then hold items of about one length."""
    validation: tuple[Tensor | None, ...] | None = None
    """A batch of held-out items. The stage then ends with the weights that did best on it."""

    def rate(self, step: int) -> float:
        rising = (step + 1) / max(self.warmup * self.steps, 1)
        falling = (self.steps - step) / max(self.decay * self.steps, 1)
        return self.learning_rate * min(rising, falling, 1)


def fit(model: nn.Module, load_batch: LoadBatch, items: int, stage: Stage, run: Run) -> None:
    """Train ``model`` on ``run.device``, from the stage's checkpoint if there is one.

    Each step calls ``model.loss(*load_batch(indices, generator), progress=..., generator=...)``,
    where ``progress`` goes from 0 to 1 over the stage. Both must draw from their generator alone:
    then a resumed run ends with the weights of an unbroken one. The model ends in eval mode.
    """
    model.to(run.device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=stage.betas, fused=True)
    saved = Checkpoint(run, stage.name, model, optimizer)
    if saved.step > stage.steps and run.is_writer:
        logger.warning("the %s stage has had %d steps, and ends there", stage.name, saved.step)
    if saved.step < stage.steps:
        saved.drop_later()
    take_step = _Step(model, load_batch, optimizer, stage, run)
    steps_per_row = max(stage.steps // _HISTORY_ROWS, 1)
    steps, batches = range(saved.step + 1, stage.steps + 1), _batches(items, stage, run, saved.step)
    with Log(run, stage.name, stage.steps, saved.step) as log, _deferred_signals() as stop:
        for step, indices in zip(steps, batches, strict=False):
            log.add(take_step(step, indices, stop.is_set()))
            ends_row = step % steps_per_row == 0 or step == stage.steps
            due = time.monotonic() - saved.time >= run.options.checkpoint_seconds
            if not (ends_row or due or stop.is_set()):
                continue
            asked = log.check(step, saved.step)
            # Several processes must stop together, and so only where all of them look at the log.
            stopping = asked and ends_row if take_step.world > 1 else stop.is_set()
            if ends_row:
                checked = step % (_ROWS_PER_VALIDATION * steps_per_row) == 0 or step == stage.steps
                log.end_row(step, _held_out(model, stage.validation, run) if checked else {})
                if checked and best_row(log.history) is log.history[-1]:
                    saved.best = {name: x.clone() for name, x in model.state_dict().items()}
            if due or stopping or step == stage.steps:
                saved.save(step)
            if stopping:
                break
    if stop.is_set() or saved.step < stage.steps:
        raise Interrupted(
            f"stopped after {stage.name} step {saved.step}; go on with --resume --out {run.path}"
        )
    if saved.best:
        model.load_state_dict(saved.best)
    model.eval()


@torch.no_grad()
def _held_out(model: Any, batch: tuple[Tensor | None, ...] | None, run: Run) -> dict[str, float]:
    """The loss and its terms, weighted as at the stage's end, with the same noise each time."""
    if not batch:
        return {}
    sent, generator = [_sent(part, run.device) for part in batch], torch.Generator(run.device)
    loss = model.eval().loss(*sent, progress=1.0, generator=generator.manual_seed(0))
    model.train()
    return {
        name: x.float().mean().item() for name, x in (loss.terms | {"loss": loss.total}).items()
    }


class _Objective(nn.Module):
    """DistributedDataParallel hooks into ``forward``, so the loss must pass through one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *batch: Tensor | None, **context: Any) -> tuple:
        loss = self.model.loss(*batch, **context)
        return {**loss.terms, "loss": loss.total}, loss.count


class _Step:
    """One update by the gradient of the processes' joined batch, with no wait for the device."""

    def __init__(
        self,
        model: nn.Module,
        load_batch: LoadBatch,
        optimizer: torch.optim.Optimizer,
        stage: Stage,
        run: Run,
    ) -> None:
        self.load_batch, self.optimizer, self.stage, self.run = load_batch, optimizer, stage, run
        self.rank, self.world = processes.rank(), processes.world_size()
        if stage.batch_size < self.world:
            raise InputError(
                f"expected a batch of at least one item for each of {self.world} processes, "
                f"got {stage.batch_size}; raise --batch-size"
            )
        self.objective: nn.Module = _Objective(model)
        if self.world > 1:
            self.objective = DistributedDataParallel(self.objective)
        self.data_generator = torch.Generator()
        self.noise_generator = torch.Generator(run.device)

    def __call__(self, step: int, indices: Tensor, stop: bool) -> dict[str, Tensor]:
        """Return each term's mean, and whether any process was asked to stop."""
        stage, run, group = self.stage, self.run, self.optimizer.param_groups[0]
        self.data_generator.manual_seed(run.seed_for(stage.name, "data", step, self.rank))
        self.noise_generator.manual_seed(run.seed_for(stage.name, "noise", step, self.rank))
        shard = indices[self.rank :: self.world]
        batch = [_sent(part, run.device) for part in self.load_batch(shard, self.data_generator)]
        with torch.autocast(run.device.type, torch.bfloat16, enabled=run.options.bfloat16):
            terms, count = self.objective(
                *batch, progress=(step - 1) / stage.steps, generator=self.noise_generator
            )
        share = len(shard) / len(indices)
        weight = share if count is None else count / processes.summed(count.clone())
        self.optimizer.zero_grad()
        (terms["loss"] * (weight * self.world)).backward()
        gradients = [parameter.grad for parameter in group["params"] if parameter.grad is not None]
        foreach = run.device.type in ("cpu", "cuda")
        norm = nn.utils.get_total_norm(gradients, foreach=foreach)
        if math.isfinite(stage.max_gradient_norm):
            nn.utils.clip_grads_with_norm_(group["params"], stage.max_gradient_norm, norm, foreach)
        group["lr"] = stage.rate(step - 1)
        self.optimizer.step()
        terms |= {"gradient_norm": norm, STOP: torch.full_like(norm, stop)}
        means = torch.stack([term.detach().float().mean() for term in terms.values()])
        return dict(zip(terms, processes.summed(means * share), strict=True))


def _sent(part: Tensor | None, device: torch.device) -> Tensor | None:
    if part is not None and part.is_cpu and device.type == "cuda":
        return part.pin_memory().to(device, non_blocking=True)  # Only a pinned copy does not wait.
    return part if part is None else part.to(device)


def _batches(items: int, stage: Stage, run: Run, done: int) -> Iterator[Tensor]:
    """Yield the indices of each batch after the first ``done``, reshuffling for each epoch."""
    count = max(items, stage.batch_size)
    per_epoch = count // stage.batch_size
    first, skipped = divmod(done, per_epoch)
    for epoch in itertools.count(first):
        generator = torch.Generator().manual_seed(run.seed_for(stage.name, "order", epoch))
        order = torch.randperm(count, generator=generator) % items
        batches = order[: per_epoch * stage.batch_size].view(per_epoch, -1)
        if stage.lengths is not None:
            for pool in map(torch.flatten, batches.split(_POOLED_BATCHES)):
                pool.copy_(pool[stage.lengths[pool].argsort(stable=True)])
            batches = batches[torch.randperm(per_epoch, generator=generator)]
        yield from batches[skipped:]
        skipped = 0


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Let Ctrl-C and SIGTERM wait for the end of the step, where a checkpoint is whole."""
    stop = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
