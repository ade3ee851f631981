"""Which of DINOv2's patches show the subject, and where two subjects hold themselves otherwise.

Features are unit vectors ``(N, D, rows, columns)``, and each answer is a map from 0 to 1.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit_examples.cnf_video.carry.pixels import blurred, ramp

# How many of the motion's largest changes are kept, and how many of them must explain a patch.
_CHANGES, _WITNESSES, _REACH = 100, 3, 4


@dataclass(frozen=True)
class Parts:
    """What a reference and the look that lies over it show. By default, one subject throughout."""

    figures: Tensor = field(default_factory=lambda: torch.ones(()))
    """Where the subject is in each, ``(2, 1, H, W)``."""
    apart: Tensor = field(default_factory=lambda: torch.zeros(()))
    """Where their poses differ, ``(1, 1, H, W)``."""
    related: bool = True
    """False for subjects of two kinds, which get no repair: a rabbit is not painted over a face."""


def figures(features: Tensor) -> Tensor:
    """A linear rule, fitted to tell the patches least like the rim from those most like it.

    The rim leaves out where a subject often touches it: the bottom, and the middle of the top.
    """
    rim = torch.zeros(features.shape[2:], dtype=torch.bool)
    low, corner = max(len(rim) * 5 // 6, 1), rim.shape[1] // 4 + 1
    rim[:low, 0] = rim[:low, -1] = rim[0, :corner] = rim[0, -corner:] = True
    likeness = features.flatten(2).mT @ features[:, :, rim]
    likeness = likeness.topk(min(_WITNESSES, likeness.shape[2])).values.mean(2)
    inner = likeness < likeness.quantile(0.25, 1, keepdim=True)
    sure = inner | (likeness > likeness.quantile(0.55, 1, keepdim=True))
    patches = F.pad(features.flatten(2).mT, (0, 1), value=1.0)
    x = patches[sure]
    rule = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ inner[sure].float())
    return ramp(patches @ rule, 0.35, 0.65).view(-1, 1, *rim.shape)


def posed_apart(pair: Tensor, shown: Tensor, changes: Tensor) -> Tensor:
    """Where two subjects differ in a way that the motion itself changes, as by a raised hand.

    A collar or a haircut differs too, but in ways that never change. ``shown`` is the pair's
    :func:`figures`, and ``changes`` holds differences of features between frames of the motion.
    """
    changes = changes.movedim(1, -1).flatten(0, 2)
    sizes, largest = changes.norm(dim=1).topk(min(_CHANGES, len(changes)))
    directions = changes[largest] / sizes.clamp(min=0.6)[:, None]
    along = (pair.diff(dim=0).movedim(1, -1) @ directions.T).abs()
    along = along.topk(min(_WITNESSES, len(largest))).values.mean(3)[None]
    along = along * (shown.amax(0) + shown.diff(dim=0).abs()).clamp(max=1.6)
    # A limb is several patches, and it is followed from where it is plain to where it is less so.
    apart = ramp(blurred(ramp(along, 0.4, 0.65), 0, least=1), 0.5, 0.65)
    likely = ramp(blurred(along, 0, least=0.6), 0.35, 0.42)
    for _ in range(_REACH):
        apart = F.max_pool2d(apart, 3, 1, 1).minimum(likely)
    return ramp(blurred(apart, 0, least=0.7), 0.1, 0.4)
