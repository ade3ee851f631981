"""Training by maximum likelihood, with no loop to write."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm.auto import tqdm

from flowkit._padding import frame_mask
from flowkit.flows._checks import check_sizes
from flowkit.flows._flow import SequenceFlow
from flowkit.flows._prior import FlowPrior
from flowkit.flows._windows import Windows

_CHECK = 20  # The steps between validations, whose weights are averaged.
_PATIENCE = 3  # The validations without a gain that end a stage.
_GAIN = 2e-4  # The least that counts as one, in nats a value.
_FORECAST_STEPS = 240  # The most of that stage, in which a step costs as much as ten others.


def fit(
    flow: SequenceFlow | FlowPrior,
    x: Tensor,
    context: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    observed: Tensor | None = None,
    generator: torch.Generator | None = None,
    steps: int = 1500,
    learning_rate: float | None = None,
    held_out: float = 0.15,
    horizon: int = 24,
    initialize: bool = True,
    progress: bool = True,
) -> list[dict[str, float]]:
    """Train a flow on random windows until the held-out data stops gaining, and keep the best.

    What is held out is the end of each series, or random rows of vectors and of many short
    sequences. Whenever its likelihood stalls, Adam returns to the best weights at a lower rate.
    In a :class:`ForecastFlow`'s last stage, the loss also holds the CRPS of its own forecasts,
    since the likelihood of one frame is nearly blind to errors that add up over many.

    Args:
        flow: Changed in place. Weights that need no gradient stay as they are.
        x: ``(B, T, D)``, or ``(..., F)`` for a :class:`FlowPrior`. Tensors and arrays are brought
            to the flow's dtype and device.
        context: As the flow's ``log_prob`` takes it, and so are ``lengths`` and ``observed``.
        generator: Draws the windows and the held-out rows.
        steps: The most to take.
        learning_rate: The first. By default it is lower for wider networks, from 0.01 at 32 units.
        held_out: The share of the data that judges the weights, and takes no step.
        horizon: The frames of those forecasts. With 0, the likelihood is the only loss.
        initialize: Pass False to go on from a trained flow, in the units that it has.
        progress: Whether to show a bar.

    Returns:
        For each validation, from before the first step: the ``step``, and the ``training`` and
        ``validation`` losses in nats a value. A stage with forecasts adds their term to both.

    Example:
        >>> prior, x = FlowPrior(2), 5 + torch.randn(500, 2).cumsum(1)
        >>> history = fit(prior, x, steps=20, progress=False)
        >>> history[-1]["validation"] < history[0]["validation"]
        True
    """
    if not isinstance(flow, SequenceFlow | FlowPrior):
        raise TypeError(f"expected a SequenceFlow or a FlowPrior, got {type(flow).__name__}")
    check_sizes(0, steps=steps, horizon=horizon)
    if not 0 < held_out < 1:
        raise ValueError(f"expected a held_out share between 0 and 1, got {held_out}")
    like = next(flow.parameters(), torch.zeros(()))
    x = torch.as_tensor(x).detach().to(like)
    context = None if context is None else torch.as_tensor(context).detach().to(like)
    if isinstance(flow, FlowPrior):
        if lengths is not None:
            real = frame_mask(x, lengths).flatten().repeat_interleave(x.shape[2:-1].numel())
        x, context = flow._as_frames(x, context)
        flow, lengths = flow.flow, None if lengths is None else real.long()
    if initialize:
        flow.initialize(x, context, lengths=lengths, observed=observed)
    data = Windows(flow, x, context, lengths, observed, held_out, generator)
    weights: list[Tensor] = [weight for weight in flow.parameters() if weight.requires_grad]
    if learning_rate is None:
        widest = max((weight.shape[-1] for weight in weights if weight.ndim), default=1)
        learning_rate = 0.01 * min(1.0, 40 / widest)
    # Each stage has a share of the rate, a horizon, and a limit on its steps.
    last = (0.2, horizon, _FORECAST_STEPS) if data.judges_forecasts(horizon) else (0.09, 0, steps)
    history: list[dict[str, float]] = []
    taken, was_training = 0, flow.training
    bar = tqdm(desc="fit", unit=" steps", disable=not progress, mininterval=1)
    try:
        for share, frames, most in (1, 0, steps), (0.3, 0, steps), last:
            span = range(taken, min(taken + most, steps) if weights else 0)
            for record in _descend(data, frames, weights, span, share * learning_rate):
                history.append(record)
                bar.set_postfix(validation=f"{record['validation']:.4f}", refresh=False)
                bar.update(record["step"] - taken)
                taken = int(record["step"])
            if taken == steps or not weights:
                break
    finally:
        bar.close()
        flow.train(was_training)
    return history


def _descend(
    data: Windows, horizon: int, weights: list[Tensor], steps: range, rate: float
) -> Iterator[dict[str, float]]:
    """One stage: take steps until the validations stall, and leave the best weights."""
    least, best = data.validation(horizon), [weight.detach().clone() for weight in weights]
    if not steps.start:
        if not math.isfinite(least):
            raise ValueError(
                f"expected a finite loss on the held-out data, got {least}; "
                "look for NaN, and for values outside the flow's support"
            )
        with torch.no_grad():
            first = data.training(horizon).item()
        yield {"step": 0, "training": first, "validation": least}
    if not steps:
        return
    optimizer, stalled = torch.optim.Adam(weights, rate, foreach=True), 0
    mean = [weight.clone() for weight in best]
    try:
        for start in steps[::_CHECK]:
            count, total = min(_CHECK, steps.stop - start), torch.zeros(())
            origin = steps.start if horizon else start  # Forecasts are noisy, and average longer.
            for step in range(start - origin, start - origin + count):
                with torch.enable_grad():
                    (loss := data.training(horizon)).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
                total = total + loss.detach()
                for average, weight in zip(mean, weights, strict=True):
                    average.lerp_(weight.detach(), 2 / (step + 2))
            latest = _exchange(weights, mean)
            found = data.validation(horizon)
            stalled = 0 if found < least - _GAIN else stalled + 1
            if found < least:
                least, best = found, [average.clone() for average in mean]
            yield {"step": start + count, "training": float(total) / count, "validation": found}
            if stalled == _PATIENCE or not math.isfinite(found):
                break
            _exchange(weights, latest)
    finally:  # An interrupted fit keeps its best weights too.
        _exchange(weights, best)


@torch.no_grad()
def _exchange(weights: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    before = [weight.clone() for weight in weights]
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)
    return before
