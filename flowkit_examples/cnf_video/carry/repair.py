"""What no warp can show, such as teeth or an arm before the body, in the look's colours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit_examples.cnf_video.carry.palette import DARK, Palette
from flowkit_examples.cnf_video.carry.pixels import blurred, ramp, resized, shrunk

_TRANSLATED = 96  # The side at which pixels are painted.
_UNEXPLAINED = 0.07  # The difference from the warped reference at which that starts.


class Patch(NamedTuple):
    """A repair: the warped look is shaded by ``gain``, and then covered by ``paint``."""

    gain: Tensor
    cover: Tensor
    paint: Tensor

    def over(self, look: Tensor) -> Tensor:
        shaded = torch.addcmul(look, look + DARK, self.gain)
        return shaded.lerp(self.paint, self.cover)


def rough_patch(
    frames: Tensor,
    references: Tensor,
    looks: Tensor,
    palettes: list[Palette],
    misfit: Tensor | float = 0,
) -> tuple[Patch, Tensor]:
    """The repair that needs no training, and where its paint shows the subject.

    The references and looks are warped to the frames, and ``misfit`` is 1 where those two differ.
    """
    explained, difference = explanation(frames, references)
    # Where all of a frame fits badly, as with a shaking camera, only the worst is repaired.
    misfits = (frames[..., ::4, ::4] - references[..., ::4, ::4]).abs().sum(1).flatten(1)
    usual = misfits.kthvalue(round(0.6 * misfits.shape[1]))[0].view(-1, 1, 1, 1)
    # The cover is grown, since the look's own arm is never exactly where the reference's is.
    unexplained = _most_nearby(difference / (_UNEXPLAINED + 2 * usual) - 1).clamp(0, 1)
    cover = (3 * blurred(unexplained, 2.2, least=1)).clamp(max=1)
    cover = cover.maximum(misfit * ramp(blurred(cover, 5), 0.25, 0.5))
    now, then = (x.mean(1, keepdim=True) + DARK for x in (frames, references.lerp(explained, 0.5)))
    shade = blurred((now / then).log(), 0.6)
    gain = (shade - shade.clamp(-0.02 - 2 * usual, 0.02 + 2 * usual)).expm1()
    paint, figure = painted(frames, cover, looks, palettes)
    return Patch(gain, cover, paint), figure


def painted(
    frames: Tensor, cover: Tensor, looks: Tensor, palettes: list[Palette]
) -> tuple[Tensor, Tensor]:
    """Small copies of the looks with the frames under the cover, and where that is the subject."""
    small = shrunk(torch.cat([frames, cover, looks], 1), _TRANSLATED)
    small, near, behind = small.split([3, 1, 3], 1)
    paint = torch.stack(list(map(Palette.translated, palettes, small, near[:, 0] > 0.01)))
    return paint[:, :3].where(near > 0.01, behind), resized(paint[:, 3:], frames.shape[2:])


def explanation(frames: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest colour among those around each pixel in the reference, and how far off it is."""
    explained = frames.clamp(-_most_nearby(-references), _most_nearby(references))
    return explained, blurred((frames - explained).square().sum(1, keepdim=True).sqrt(), 1)


def _most_nearby(x: Tensor) -> Tensor:
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")  # Six maxima are far quicker than max_pool2d.
    x = x[..., 1:-1].maximum(x[..., 2:]).maximum(x[..., :-2])
    return x[:, :, 1:-1].maximum(x[:, :, 2:]).maximum(x[:, :, :-2])


def sharpened(paint: Tensor, frames: Tensor) -> Tensor:
    """Give the paint the frames' size and edges, by the guided filter of He et al. (2010)."""
    grey = frames.mean(1, keepdim=True)
    small = resized(grey, paint.shape[2:])
    means = blurred(torch.cat([small, small.square(), paint, paint * small], 1), 1.6)
    mean, square, colour, product = means.split([1, 1, 3, 3], 1)
    slope = (product - colour * mean) / (square - mean.square() + 0.015**2)
    line = blurred(torch.cat([slope, colour - slope * mean], 1), 1.2)
    slope, offset = resized(line, frames.shape[2:]).chunk(2, 1)
    return torch.addcmul(offset, slope, grey)
