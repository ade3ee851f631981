"""A drawn clip in a look's own pixels: its nearest real frames, each warped the rest of the way.

A drawing is too blurred to paint from, so nothing is repaired. The look's frames are compared with
it as the model draws them, so that the model's faults cancel.
"""

import logging
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit.registration import track
from flowkit_examples.cnf_video.carry.pixels import grid, ramp, read_at, resized, side_of, table

logger = logging.getLogger(__name__)

MOST_FRAMES = 1000
"""Of a look. The search takes time with their square."""

# The cost of a cut, and of each usual step's worth of change in it, in the log of a frame's misfit.
_CUT, _CHANGE = 2.0, 0.5
_CELLS, _SMOOTHNESS, _STEADY, _SLOW = 16, 10.0, 7, 0.003


def replayed(drawn: Tensor, look: Tensor, redraw: Callable[[Tensor], Tensor]) -> Tensor:
    """Give ``drawn`` in the pixels of ``look``. ``redraw`` takes frames through the model."""
    shape = drawn.shape[2:]
    middle = middle_of(look, shape)
    references = redraw(real := resized(middle, shape))
    path = chosen_frames(drawn, references, real)
    shifts = _without_jolts(_shifts(drawn, references[path], real[path]))
    if len(look) == 1 and drawn.diff(dim=0).any() and not shifts.any():
        logger.warning("no warp of this picture follows the codes, so it is still; give a clip")
    own = grid(look.shape[2:])
    share = (torch.tensor(middle.shape[:1:-1]) / torch.tensor(look.shape[:1:-1])).view(2, 1, 1)
    frames = [
        read_at(look[index, None], own + share * read_at(shift[None], own / share), "bicubic")
        for index, shift in zip(path, shifts, strict=True)
    ]
    return torch.cat(frames).clamp(0, 1)


def chosen_frames(drawn: Tensor, references: Tensor, real: Tensor) -> Tensor:
    """For each drawn frame, the index of a ``real`` one, whose drawings are the ``references``.

    This is Viterbi's search. The real clip plays to and fro for free, and a cut costs more the more
    it shows. A drawing that is far from every reference has little say.
    """
    states = torch.cat([forwards := torch.arange(len(real)), forwards.flip(0)])
    misfits, changes = _apart(drawn, references), _apart(real, real)[states][:, states]
    misfits = (misfits + 1e-3 * misfits.mean() + 1e-12).log()[:, states]
    cuts = _CUT + _CHANGE * changes / (changes.diagonal(1).mean() + 1e-12)
    cuts = cuts.fill_diagonal_(0).roll(-1, 0)
    costs, befores = misfits[0], []
    for misfit in misfits[1:]:
        costs, before = (costs[:, None] + cuts).min(0)
        costs = costs + misfit
        befores.append(before)
    path = [costs.argmin()]
    for before in reversed(befores):
        path.append(before[path[-1]])
    return states[torch.stack(path[::-1])]


def _apart(a: Tensor, b: Tensor) -> Tensor:
    centre = b.mean(0)
    return torch.cdist((a - centre).flatten(1), (b - centre).flatten(1)).square()


def _shifts(drawn: Tensor, references: Tensor, real: Tensor) -> Tensor:
    """From each drawn pixel to its place in the reference, as far as that can be trusted.

    A warp must explain most of the difference, and the reference must look like its real frame.
    """
    shape, size, m, found = drawn.shape[2:], max(side_of(drawn) / _CELLS, 3), None, []
    for x, y in zip(drawn, references, strict=True):
        m = track(x[None], y, cell_size=size, smoothness=_SMOOTHNESS, stillness=0.2, initial=m)
        found.append(table(m.inv, shape))
    sources = torch.cat(found)
    pairs = [(read_at(references, sources), drawn), (references, drawn), (references, real)]
    errors = torch.stack([(a - b).square().mean((1, 2, 3)) for a, b in pairs])
    errors = torch.cat([errors, real.var((2, 3)).mean(1)[None]])
    left, whole, unlike, contrast = F.avg_pool1d(errors, _STEADY, 1, _STEADY // 2) + 1e-9
    trust = ramp(left / whole, 0.6, 0.2) * ramp(unlike / contrast, 0.8, 0.2)
    return trust.view(-1, 1, 1, 1) * (sources - grid(shape))


def _without_jolts(shifts: Tensor) -> Tensor:
    """Spread a step that is far above the usual one, as where a forecast leaves its past."""
    steps = shifts.diff(dim=0, prepend=shifts[:1]).square().mean((1, 2, 3)).sqrt()
    most, kept = max(3 * float(steps.median()), _SLOW), [shifts[0]]
    for shift in shifts[1:]:
        step = (shift - kept[-1]).square().mean().sqrt()
        kept.append(kept[-1].lerp(shift, (most / step).clamp(max=1)))
    return torch.stack(kept)


def middle_of(pictures: Tensor, shape: Sequence[int]) -> Tensor:
    """The largest middle part with the proportions of this shape."""
    scale = min(n / m for n, m in zip(pictures.shape[2:], shape, strict=True))
    for axis, side in enumerate((round(scale * m) for m in shape), 2):
        pictures = pictures.narrow(axis, (pictures.shape[axis] - side) // 2, side)
    return pictures
