"""Which colour of the motion is which of the look, from the two laid over each other."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit_examples.cnf_video.carry.pixels import blurred, grid, ramp, side_of

DARK = 0.15
"""Added before two brightnesses are divided, since dark pixels are mostly noise."""

# The swatches along a side, and the pixels that are compared with them at once.
_SWATCHES, _AT_ONCE = 24, 256
# How far two colours of one material differ, in the reference and in the look.
_LIKE, _AGREEING = 0.07, 0.14
_EDGE = 0.08  # The roughness at which a swatch counts a quarter.
_NEAR = 0.01  # The squared distance within which swatches are equally near.


class Palette:
    """Swatches from all over a reference ``(3, H, W)`` and the look that lies over it.

    ``alike`` is 0 where the two show different things, and ``figures``, ``(2, H, W)``, is 0 in the
    background of each.
    """

    def __init__(
        self,
        reference: Tensor,
        look: Tensor,
        alike: Tensor | float = 1,
        figures: Tensor | float = 1,
    ) -> None:
        pair, whole = torch.cat([reference, look])[None], torch.ones_like(look[None, :2])
        both = blurred(pair, 1)
        # On an edge a swatch would be a mixture of two materials.
        edges = blurred((pair - both).square().sum(1, keepdim=True), 1.5) / _EDGE**2
        layers = both, grid(look.shape[1:]), blurred(figures * whole, 4), alike / (1 + edges) ** 2
        step = max(round(side_of(look) / _SWATCHES), 1)
        swatches = torch.cat(layers, 1)[0, :, step // 2 :: step, step // 2 :: step].flatten(1).T
        sides = _weights(*swatches.split([3, 3, 2, 2, 1], 1))
        swatches = torch.cat([swatches[:, :8], sides], 1)
        # A shadow is no other material, so each bright swatch of the subject has a darker copy.
        shadows = swatches[(swatches[:, :3].amax(1) > 0.4) & (sides[:, 0] > 0.01 * sides.mean())]
        swatches = torch.cat([swatches, shadows * torch.tensor([*6 * [0.55], 1, 1, 0.2, 0])])
        colours, places, sides = swatches.split([6, 2, 2], 1)
        self.colours = (sides[..., None] * F.pad(colours, (0, 1), value=1.0)[:, None]).flatten(1)
        self.keys, self.places = _right(_key(colours[:, :3]), 1), _right(places, _NEAR)

    def translated(self, frame: Tensor, where: Tensor) -> Tensor:
        """A frame ``(3, H, W)`` in the look's colours, at the pixels that a mask chooses.

        A fourth channel is 1 where it shows the subject, and 0 where it shows the background.
        """
        colours, places = frame[:, where].T, grid(where.shape)[0][:, where].T
        parts = zip(*(_left(x).split(_AT_ONCE) for x in (_key(colours), places)), strict=True)
        sums = torch.cat(
            [
                (key @ self.keys).square_().square_().mul_(place @ self.places).reciprocal_()
                @ self.colours
                for key, place in parts
            ]
        )
        subject, behind = sums.chunk(2, 1)
        # A pixel shows the subject or what is behind it, and their mixture would be a ghost.
        share = (3 * (subject[:, 6:].log() - behind[:, 6:].log())).sigmoid().nan_to_num()
        own, theirs = (subject[:, :6] / (subject[:, 6:] + 1e-30)).chunk(2, 1)
        ratio = (colours + DARK) / (own + DARK)
        ratio = ratio.mean(1, keepdim=True).lerp(ratio, 0.5)  # Half of a change of hue is kept.
        painted = ((theirs + DARK) * ratio - DARK).clamp(0, 1)
        painted = (behind[:, 3:6] / (behind[:, 6:] + 1e-30)).lerp(painted, share)
        return frame.new_zeros(4, *where.shape).masked_scatter(
            where, torch.cat([painted, share], 1).T
        )


def _weights(ours: Tensor, theirs: Tensor, places: Tensor, shown: Tensor, prior: Tensor) -> Tensor:
    """How much each swatch counts for the subject, and for the background."""
    like_ours, like_theirs = (_nearness(_key(x), _key(x), 1) for x in (ours, theirs))
    nearby = _nearness(places, places, _NEAR)
    votes = [like.square().square() * nearby for like in (like_ours, like_theirs)]
    # A figure's outline is a patch wide, so a swatch asks those of its colour that are sure.
    first, second = (
        ramp(_shares(vote * ((2 * figure.T - 1) ** 16 + 1e-6)) @ figure, 0.3, 0.7)
        for vote, figure in zip(votes, shown.split(1, 1), strict=True)
    )
    subject = prior * first * second * (shown.amin(1, keepdim=True) ** 8 + 0.02) + 1e-6
    # A bare arm may lie on a sleeve, but that colour is mostly the shirt's, and a hand is not.
    mutual = (_shares(like_theirs.square() * subject.T) * like_ours).sum(1, keepdim=True)
    # Nor may a large material outvote a small one.
    subject = subject * mutual.clamp(min=0.15) ** 2 * (like_ours.square() @ subject + 1).rsqrt()
    sides = torch.cat([subject, 0.04 * prior * (1 - first) * (1 - second)], 1)
    # Along an outline the two never fit, so a swatch counts as far as its likes agree with it.
    agree = (_left(theirs) @ _right(theirs, 0) / -(_AGREEING**2)).clamp(min=-20).exp()
    trust = torch.ones_like(prior)
    for _ in range(2):
        likes = _shares(votes[0] * (sides * trust).sum(1))
        trust = (likes * agree).sum(1, keepdim=True).square() + 1e-4
    return sides * trust


def _shares(weights: Tensor) -> Tensor:
    return F.normalize(weights, 1, eps=1e-30)


def _key(colours: Tensor) -> Tensor:
    """Hue says more of a material than brightness does, and dark materials differ by little."""
    colours = 1.3 * (colours.clamp(min=0) + 0.02).sqrt()
    grey = colours.mean(1, keepdim=True)
    return torch.cat([0.7 * grey, 2 * (colours - grey)], 1) / _LIKE


def _left(a: Tensor) -> Tensor:
    return F.pad(torch.cat([-2 * a, a.square().sum(1, keepdim=True)], 1), (0, 1), value=1.0)


def _right(b: Tensor, least: float) -> Tensor:
    """Its product with :func:`_left` is ``least`` plus each squared distance."""
    return torch.cat([F.pad(b, (0, 1), value=1.0), b.square().sum(1, keepdim=True) + least], 1).T


def _nearness(a: Tensor, b: Tensor, least: float) -> Tensor:
    return (_left(a) @ _right(b, least)).reciprocal()
