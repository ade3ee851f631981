"""One recording's frames in another's build: its bones for points, and otherwise its statistics."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flowkit.flows import OwnStatistics
from flowkit_examples.cnf_video.codecs.base import Standardizer
from flowkit_examples.cnf_video.data import spread

_POSES, _DISTANCES_AT_ONCE, _MAJORISATIONS = 512, 2**22, 8
_COMPARED, _NEAR, _SAME, _KNOWN = 1024, 0.3, 0.4, 0.85
# The share of the way to the look that the flow may leave. The frames of points match more exactly.
_LEFT, _LEFT_OF_POINTS = 0.5, 0.75


def carry(looks: list[Tensor], motion: Tensor, axes: int) -> Tensor:
    """The swap of ``(T, D)`` that needs no training. Frames of points have 2 or 3 ``axes``."""
    look = torch.cat(looks)
    if axes:
        return retarget(look, motion, axes)
    units = Standardizer(motion.shape[1]).double()
    units.initialize(torch.cat([look, motion]))
    x, theirs = units.encode(motion.double())[None], units.encode(look.double())[None]
    layer = OwnStatistics(motion.shape[1])
    source, target = (layer.statistics(frames, floor=1e-3) for frames in (x, theirs))
    return units.decode(layer.transport(x, source, target)[0]).to(motion.dtype)


def retarget(look: Tensor, motion: Tensor, axes: int, poses: Tensor | None = None) -> Tensor:
    """Scale the distance of every two points to the look's, as far as they are joined by a bone.

    No skeleton is given. A pair counts by how near and how steady it is, in the two recordings or
    in the ``poses`` of many, and each frame is the least-squares fit to the scaled distances.
    """
    points = motion.double().unflatten(1, (-1, axes))
    (own, own_spread), (theirs, their_spread) = _distances(motion, axes), _distances(look, axes)
    looseness = own.maximum(theirs) + 10 * (own_spread + their_spread + (own - theirs).abs())
    power = 2
    if poses is not None:
        mean, deviation = _distances(poses, axes)
        looseness, power = mean + 100 * deviation, 4
    weights = (looseness / looseness.mean()).nan_to_num().clamp(min=0.01).pow(-power)
    ratio = (theirs / own).where(own > 0, 1.0)
    solve = (weights.sum(1).diag() - weights + 1).inverse()

    def fitted(y: Tensor) -> Tensor:
        wanted = weights * ratio * _apart(y)
        for _ in range(_MAJORISATIONS):  # De Leeuw's (1977) steps, none of which fits worse.
            pull = (wanted / _apart(y)).nan_to_num(0, 0)
            y = solve @ (pull.sum(2, keepdim=True) * y - pull @ y)
        return y

    shapes = torch.cat([fitted(part) for part in points.split(_DISTANCES_AT_ONCE // own.numel())])
    centres = points.mean(1, keepdim=True)
    taller = ((weights * ratio).triu(1).sum() / weights.triu(1).sum()).nan_to_num(1)
    places = centres[0] + taller * (centres - centres[0])  # A taller person takes longer steps.
    return (shapes + places).flatten(1).to(motion.dtype)


def _apart(points: Tensor) -> Tensor:
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")


def _distances(frames: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """The mean and the deviation over time of every two points' distance."""
    points = frames.double().unflatten(1, (-1, axes))
    apart = _apart(points[spread(len(points), 4 * _DISTANCES_AT_ONCE // points.shape[1] ** 2)])
    return apart.mean(0), apart.std(0, correction=0)


def _do_the_same(a: Tensor, b: Tensor) -> bool:
    """Whether, with equal means, each frame of two recordings has a near one in the other."""
    apart = torch.cdist(a - a.mean(0), b - b.mean(0)).square()
    return bool(apart.amin(0).mean() + apart.amin(1).mean() < _SAME * apart.mean())


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """Between two people. If they do other things, it is taken where they are nearest: at rest."""
    if _do_the_same(a, b):
        return a.mean(0) - b.mean(0)
    apart = torch.cdist(a, b).square()
    pairs = (-apart / (_NEAR * apart.min() + 1e-9)).flatten().softmax(0).view_as(apart)
    return pairs.sum(1) @ a - pairs.sum(0) @ b


class VectorCodec(Standardizer):
    """Scales vectors for the flow, and finishes the flow's swaps by a closed form."""

    poses: Tensor
    """Frames from all through the training data, in which bones are what never stretches."""

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.register_buffer("poses", torch.zeros(_POSES, features))

    def initialize(self, frames: Tensor) -> None:
        super().initialize(frames)
        self.poses.copy_(frames[torch.arange(_POSES) * len(frames) // _POSES])

    def _knows(self, frames: Tensor) -> bool:
        """Whether some frame lies nearer to a pose of training than those do to one another."""
        x = self.encode(frames[spread(len(frames), _COMPARED)])
        poses = self.encode(self.poses.unique(dim=0))
        usual = torch.cdist(poses, poses).fill_diagonal_(torch.inf).amin(1).median()
        return bool(torch.cdist(x, poses).min() < _KNOWN * usual)

    def finish(self, looks: list[Tensor], motion: Tensor, drawn: Tensor, axes: int) -> Tensor:
        """Finish ``drawn``, the flow's swap, which knows only the people that it trained on.

        One between such people that has come far is left alone: a closed form costs some action.
        """

        def compared(x: Tensor) -> Tensor:
            if not axes:
                return self.encode(x[spread(len(x), _COMPARED)])
            points = x[spread(len(x), _COMPARED)].unflatten(1, (-1, axes))
            return (points - points.mean(1, keepdim=True)).flatten(1)

        theirs, before, after = map(compared, (look := torch.cat(looks), motion, drawn))
        way, left = _difference(theirs, before), _difference(theirs, after)
        near = left.norm() < (_LEFT_OF_POINTS if axes else _LEFT) * way.norm()
        if near and self._knows(look) and self._knows(motion):
            return drawn
        if axes:
            return retarget(look, drawn, axes, self.poses)
        return carry(looks, drawn, 0) if _do_the_same(theirs, after) else drawn + self.scale * left


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: Literal["vectors"] = "vectors"

    def build(self, shape: tuple[int, ...]) -> VectorCodec:
        return VectorCodec(shape[0])
