"""Hooks that complete the state dicts of earlier releases, so that they give the same numbers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Stored = dict[str, Tensor]


def complete_actnorm(layer: nn.Module, stored: Stored, prefix: str, *_: Any) -> None:
    """Release 0.1.0 kept the data's units in the two parameters."""
    if (shift := stored.get(prefix + "shift")) is not None:
        stored.setdefault(prefix + "centre", torch.zeros_like(shift))
        stored.setdefault(prefix + "spread", torch.ones_like(shift))


def complete_forecast(chain: Any, stored: Stored, prefix: str, *_: Any) -> None:
    """A forecast of three layers was real, and had no limits and no long-run level or scale."""
    if (power := stored.pop(prefix + "transforms.1.log_power", None)) is None:
        return
    zeros, layer = torch.zeros_like(power), prefix + "transforms.0."
    added = {
        "errors.tails.log_power": power,
        "errors.factor": stored.pop(prefix + "transforms.2.factor"),
        "support.table": torch.stack([zeros - math.inf, zeros + math.inf, zeros]),
        "support.depth": zeros + 1,
        "widest": zeros + math.inf,
        "predictor.freedom": power.new_tensor(math.inf),
        "predictor.pull": zeros,
        "predictor.steadiness": zeros,
    }
    # Its filter read 3 levels and 2 steps, or with a period 8 and 15. Further lags follow each.
    past, slow = chain.transforms[0].past, chain.transforms[0].predictor.filter_gain
    levels, steps = (3, 2) if past.season is None else (8, 15)
    more = len(past.levels.kernel) - levels, len(past.steps.kernel) - steps
    for name, gain in {"shared": slow, "own": slow, "of_feature.weight": 1}.items():
        *parts, rest = stored[f"{layer}predictor.{name}"].tensor_split([levels, levels + steps], -1)
        parts = [F.pad(part / gain, (0, n)) for part, n in zip(parts, more, strict=True)]
        added[f"predictor.{name}"] = torch.cat([*parts, rest], -1)
    stored.update({layer + name: value for name, value in added.items()})


def complete_window(part: Tensor, frames: int) -> Tensor:
    """A saved state may hold 14 periods and not 28. Nothing was observed before those."""
    held = max(49, (frames + 3) // 2)
    return F.pad(part, (0, 0, frames - held, 0), value=-1) if part.shape[1:-1] == (held,) else part


def complete_prior(prior: Any, stored: Stored, prefix: str, *_: Any) -> None:
    """A prior of width 1 had no tails and no splines, which is what zero weights give."""
    chain = prior.flow.transform.transforms
    prefix += "flow.transform.transforms."
    if prefix + "0.shift" in stored and f"{prefix}{len(chain) - 3}.log_power" not in stored:
        for name, value in chain.state_dict().items():
            if int(name.partition(".")[0]) >= len(chain) - 3:
                stored[prefix + name] = value if ".hidden." in name else torch.zeros_like(value)
