"""Carrying the motion of one subject over to the pixels of another."""

from typing import NamedTuple

import torch
from torch import Tensor

from flowkit.spatial import Diffeomorphism, warp
from flowkit_examples.cnf_video.carry.pairing import Pairing, cut
from flowkit_examples.cnf_video.carry.palette import Palette
from flowkit_examples.cnf_video.carry.pixels import (
    SIDE,
    blurred,
    coloured,
    grid,
    ramp,
    read_at,
    resized,
    shrunk,
    sources_in,
    table,
)
from flowkit_examples.cnf_video.carry.repair import (
    Patch,
    painted,
    rough_patch,
    sharpened,
)
from flowkit_examples.cnf_video.carry.retoucher import Retoucher
from flowkit_examples.cnf_video.data import Batch, spread, unpadded

_COARSE = 48  # The side at which the margin is found.


class Sketch(NamedTuple):
    """A frame at the reference's size: how the look moves, and its rough repair."""

    shifts: Tensor
    patch: Patch
    seen: tuple[Tensor, Tensor, Tensor]
    """The frame, and the reference and the look as warped to it."""
    figure: Tensor
    """0 where the paint shows the background."""
    shaded: Tensor
    covered: Tensor
    """Where the patch's gain may act, and its cover."""


class Carrier:
    """Turns frames of the motion, a few at a time and in order, into frames of the look.

    With m from the reference to a frame, the subject is sampled once through ``g @ m @ g.inv``.
    Since g never changes, it and its inverse are read from tables.
    """

    def __init__(self, pairing: Pairing, retoucher: Retoucher | None = None) -> None:
        self.reference, look, g = coloured(shrunk(pairing.reference)), pairing.look, pairing.g
        self.retoucher, self.window, self.related = retoucher, pairing.window, pairing.parts.related
        self.channels, self.grey = look.shape[1], bool((look == look[:, :1]).all())
        self.calm = pairing.calm
        self.before: Diffeomorphism | None = None
        shape = self.reference.shape[2:]
        self.there, self.back = table(g, shape), table(g.inv, look.shape[2:])
        self.grid = grid(look.shape[2:])
        # Where the look shows more than the motion does, it comes to rest. A limb that has left the
        # motion's edge is rubbed out further, or its hand would stay behind.
        outside = self.back.abs().amax(1, keepdim=True) - 1
        moves, mends = ramp(outside, 0.15, 0), ramp(outside, 0.03, 0)
        self.shares = torch.cat([moves, moves, mends, mends, ramp(outside, 0.3, 0.2) - mends], 1)

        ours, theirs = (figures := pairing.parts.figures.expand(2, 1, *shape)).split(1)
        apart = self.related * pairing.parts.apart.expand(1, 1, *shape)
        seen = self.there.abs().amax(1, keepdim=True) <= 1.05
        self.followed = ramp(blurred(ours, 3), 0.6, 0.9) * seen
        self.subject = ramp(blurred(ours.maximum(theirs), 4, least=1), 0.1, 0.3) * seen
        laid = warp(coloured(shrunk(look, 2 * SIDE)), g.inv, size=shape, antialias=True)
        self.palette = Palette(self.reference[0], laid[0], 1 - apart[0], figures[:, 0])
        # The look first takes the reference's pose, where the two differ.
        paint, figure = painted(self.reference, torch.ones_like(apart), laid, [self.palette])
        paint, self.look = sharpened(paint, self.reference), coloured(look)
        if apart.any():
            laid = laid.lerp(paint, apart)
            self.look = self._drawn(0 * self.there, Patch(0 * apart, apart, paint), figure)
        misfit = ramp(blurred((paint - laid).norm(dim=1, keepdim=True), 1.5), 0.08, 0.2)
        inner = self.followed * figure * ramp(blurred(theirs.maximum(apart), 3), 0.6, 0.9)
        self.layers = torch.cat([self.reference, laid, self.there, self.subject, inner, misfit], 1)

    def __call__(self, frames: Tensor) -> Tensor:
        return self.draw(self.follow(frames))

    @torch.inference_mode()
    def follow(self, frames: Tensor) -> list[Sketch]:
        """Track the next frames, and sketch each. That is about half of the work."""
        frames = resized(cut(frames, self.window), self.reference.shape[2:])
        sources, self.before = sources_in(self.reference, frames, self.before, self.followed)
        # The background stays, but for a margin around where the subject is and where it was.
        was = shrunk(self.subject, _COARSE)
        margin = 2 * blurred(read_at(was, shrunk(sources, _COARSE)).maximum(was), 12)
        sources = grid(frames.shape[2:]).lerp(
            sources, resized(margin.clamp(max=1), frames.shape[2:])
        )
        return list(map(self._sketch, frames.split(1), sources.split(1)))

    def _sketch(self, frame: Tensor, sources: Tensor) -> Sketch:
        moved = read_at(self.layers, sources)
        reference, look, there, subject, inner, misfit = moved.split([3, 3, 2, 1, 1, 1], 1)
        # The warp drags the margin along, which is nothing to repair.
        dragged, still = ((frame - x).abs().sum(1, True) for x in (reference, self.reference))
        reference = reference.lerp(self.reference, (still < dragged) * (1 - inner))
        patch, figure = rough_patch(frame, reference, look, [self.palette], misfit)
        # An arm may reach out before a calm background. In a restless one it is not to be found.
        covered = self.related * (subject.maximum(figure) if self.calm else inner)
        seen = frame, reference, look
        return Sketch(there - self.there, patch, seen, figure, self.related * inner, covered)

    @torch.inference_mode()
    def draw(self, sketches: list[Sketch]) -> Tensor:
        frames = []
        for shifts, patch, seen, figure, shaded, covered in sketches:
            gain, cover, paint = self.retoucher(patch, *seen) if self.retoucher else patch
            patch = Patch(shaded * gain, covered * cover, sharpened(paint, seen[0]))
            frames.append(self._drawn(shifts, patch, figure))
        drawn = torch.cat(frames)
        return drawn.mean(1, keepdim=True).repeat(1, self.channels, 1, 1) if self.grey else drawn

    def _drawn(self, shifts: Tensor, patch: Patch, figure: Tensor) -> Tensor:
        """The look at its own size, moved and repaired."""
        gain, cover, paint = patch
        change = torch.cat([shifts, gain, cover, cover * (1 - figure), paint], 1)
        change, paint = read_at(change, self.back).split([5, 3], 1)
        shifts, gain, cover, rubbed = (change * self.shares).split([2, 1, 1, 1], 1)
        moved = read_at(self.look, self.grid + shifts, "bicubic")
        return Patch(gain, cover + rubbed, paint).over(moved).clamp(0, 1)


def carried(looks: Batch, motions: Batch, *retouchers: Retoucher | None) -> list[Tensor]:
    """Swap short clips row by row, and give the padded result as each retoucher finishes it."""
    results = [torch.zeros_like(motions[0]) for _ in retouchers]
    for row, (look, motion) in enumerate(zip(unpadded(looks), unpadded(motions), strict=True)):
        pairing = Pairing.of(motion[spread(len(motion), 4)], list(look[spread(len(look), 4), None]))
        followed = (carrier := Carrier(pairing)).follow(motion)
        for result, carrier.retoucher in zip(results, retouchers, strict=True):
            result[row, : len(motion)] = carrier.draw(followed)
    return results
