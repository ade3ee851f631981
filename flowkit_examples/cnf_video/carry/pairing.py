"""Choosing a frame of the motion and a picture of the look, and laying one over the other."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from flowkit.spatial import Diffeomorphism
from flowkit_examples.cnf_video.carry import matching
from flowkit_examples.cnf_video.carry.parts import Parts, figures
from flowkit_examples.cnf_video.carry.pixels import SIDE, blurred, coloured, grid, shrunk
from flowkit_examples.cnf_video.carry.repair import explanation
from flowkit_examples.cnf_video.data import spread

Window = tuple[float, ...]
"""The left, top, right and bottom, as shares of a frame."""

_WHOLE: Window = (0, 0, 1, 1)
_RESTLESS = 0.05  # The share of a background that mostly differs from the reference's.
_COMPARED = 4  # The frames that are compared with every look.
_FEWEST = 8  # The pixels across a window. Fewer would be one patch, which matches nothing.


@dataclass(frozen=True)
class Pairing:
    """A frame of the motion and a picture of the look, ``(1, C, H, W)``, and the map between."""

    reference: Tensor
    look: Tensor
    g: Diffeomorphism
    parts: Parts = field(default_factory=Parts)
    calm: bool = True
    """Whether the motion's background stays as it is."""
    window: Window = _WHOLE
    """The part of the motion's frames that the reference shows."""

    @classmethod
    def of(cls, frames: Tensor, looks: list[Tensor]) -> "Pairing":
        """Choose, among some frames of the motion and pictures of the look, two that agree."""
        small = [coloured(shrunk(x, 2 * SIDE)) for x in looks]
        some, theirs = spread(len(frames), _COMPARED), list(map(matching.described, small))
        ours = matching.described(whole := cut(frames[some], _WHOLE))
        first, best = matching.most_alike(ours, theirs)
        look, features = (small[best], theirs[best]), ours[first, None]
        g = matching.placed(whole[first, None], features, *look)
        frames = frames[(torch.arange(len(frames)) - some[first]).abs().argsort(stable=True)]
        frames = cut(frames, window := _shown_by(g, min(frames.shape[2:])))
        if window != _WHOLE:
            g = matching.placed(frames[:1], features := matching.described(frames[:1]), *look)
        if index := matching.most_like(frames, look[0], g, figures(features)):
            features = matching.described(frames[index, None])
            g = matching.placed(frames[index, None], features, *look)
        reference = frames[index, None]
        changes = matching.changes_from(reference, features, frames)
        g, found = matching.matched(reference, look[0], g, changes)
        behind = blurred(found.figures[:1], 6) < 0.1
        changed = explanation(frames, reference)[1].median(0).values > 0.07
        calm = bool((changed & behind).sum() <= _RESTLESS * behind.sum())
        return cls(reference, looks[best], g, found, calm, window)


def _shown_by(g: Diffeomorphism, side: int) -> Window:
    """What the look shows of the motion, with room to move, unless that is nearly all or none."""
    corners = (g.inv(1.1 * grid((2, 2))[0].flatten(1).T)[0].clamp(-1, 1) + 1) / 2
    least, most = corners.amin(0), corners.amax(0)
    narrower = (most - least).min() > max(0.1, _FEWEST / side) and (most - least).prod() < 0.75
    return (*least.tolist(), *most.tolist()) if narrower else _WHOLE


def cut(frames: Tensor, window: Window) -> Tensor:
    left, top, right, bottom = (
        round(x * n) for x, n in zip(window, 2 * frames.shape[:1:-1], strict=True)
    )
    return coloured(shrunk(frames[..., top:bottom, left:right]))
