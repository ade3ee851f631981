"""The trained part of a carried swap, and the made-up people that it learns from.

No recording shows two people in one motion. So a recording is dressed in other colours and moved
a little, and the network learns to carry the motion of either version over to the other.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit_examples.cnf_video.carry import pixels
from flowkit_examples.cnf_video.carry.palette import Palette
from flowkit_examples.cnf_video.carry.pixels import blurred, grid, ramp, read_at, resized, shape_at
from flowkit_examples.cnf_video.carry.repair import Patch, rough_patch, sharpened
from flowkit_examples.cnf_video.data import Dataset, spread
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.run import Run

Scene = tuple[Tensor, Tensor]
"""A reference and some frames of its recording, and where in it their pixels came from."""

_LARGEST = 96
_WIDTHS = (16, 32, 48, 64)
_SCENES, _HELD_OUT, _FRAMES, _WINDOW = 400, 32, 6, 250
_MATERIALS = 6


class Retoucher(nn.Module):
    """A small U-Net that improves a rough patch. It starts by changing nothing.

    It sees frames at the size that it was trained on. What it says is enlarged and applied to the
    patch, so the fine detail is still that of real pixels.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.side = min((shape[1] * shape[2]) ** 0.5, _LARGEST)
        self.first = nn.Conv2d(16, _WIDTHS[0], 3, padding=1)
        self.down, self.narrow, self.up = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for a, b in pairwise(_WIDTHS):
            halving, keeping = nn.Conv2d(a, b, 3, 2, 1), nn.Conv2d(b, b, 3, padding=1)
            self.down.append(nn.Sequential(halving, nn.SiLU(), keeping, nn.SiLU()))
            self.narrow.insert(0, nn.Conv2d(b, a, 1))
            self.up.insert(0, nn.Conv2d(a, a, 3, padding=1))
        self.last = nn.Conv2d(_WIDTHS[0], 5, 1)
        for name, weight in self.named_parameters():
            weight.data *= 0 if name.startswith("last") else 2  # The default lets signals fade.

    def forward(self, patch: Patch, frames: Tensor, references: Tensor, looks: Tensor) -> Patch:
        shape = shape_at(frames.shape[2:], self.side)
        now, then, look, paint, cover = (
            resized(x, shape) for x in (frames, references, looks, patch.paint, patch.cover)
        )
        # A small repair, as of lips, is finer than it can see, so it works around the large ones.
        reach = ramp(blurred(ramp(blurred(cover, 10), 0.5, 0.6), 8), 0.02, 0.15)
        if not (self.training or reach.any()):
            return patch
        x = 2 * torch.cat([now - 0.5, now - then, look - 0.5, paint - look, paint - 0.5, cover], 1)
        x = x.to(self.last.weight).contiguous(memory_format=torch.channels_last)
        skips = [F.silu(self.first(x))]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for narrow, block in zip(self.narrow, self.up, strict=True):
            x = F.silu(block(resized(narrow(x), skips[-1].shape[2:]) + skips.pop()))
        shares, colour = (reach * self.last(x).to(frames)).split([2, 3], 1)
        gain, more = resized(shares, frames.shape[2:]).chunk(2, 1)
        cover = (patch.cover + more).clamp(0, 1)
        paint = patch.paint + resized(colour, patch.paint.shape[2:])
        return Patch(patch.gain * (1 + gain), cover, paint)

    def loss(self, *lesson: Tensor, progress: float = 1, generator: object = None) -> Loss:
        """The error of the pixels and of their edges, which a blur cannot lower."""
        frames, references, looks, truth, _, *rough = lesson
        errors = _finished(self(Patch(*rough), frames, references, looks), frames, looks) - truth
        colours = errors.abs().mean()
        edges = errors.diff(dim=2).abs().mean() + errors.diff(dim=3).abs().mean()
        return Loss(100 * (colours + edges / 2), colours=colours, edges=edges)

    def fit(self, data: Dataset, steps: int, run: Run) -> None:
        generator = torch.Generator().manual_seed(run.seed_for("scenes"))
        fitted = self.scenes(data, data.split.train, min(steps, _SCENES), generator)
        watched = self.scenes(data, data.split.validation, min(steps, _HELD_OUT), generator)
        validation = lessons(watched, generator) if watched else None
        rate = 0.3 * run.options.learning_rate
        stage = Stage("retoucher", steps, 4, rate, max_gradient_norm=10, validation=validation)
        fit(self, lambda rows, g: lessons([fitted[i] for i in rows], g), len(fitted), stage, run)

    def scenes(
        self, data: Dataset, clips: Tensor, count: int, generator: torch.Generator
    ) -> list[Scene]:
        """Track some frames from around each of ``count`` clips, within their recordings."""
        recordings: dict[str, list[int]] = {}
        for clip in clips.tolist():
            recordings.setdefault(data.clips.sources[clip], []).append(clip)
        found, clips = [], clips.repeat(count // max(len(clips), 1) + 1)
        for clip in clips[spread(len(clips), count)].tolist():
            near = data.frame_indices(torch.tensor(recordings[data.clips.sources[clip]]))
            near = near[(near - data.starts[clip]).abs() < _WINDOW // 2]
            times = near[torch.randint(len(near), (_FRAMES + 1,), generator=generator)]
            x = pixels.coloured(pixels.shrunk(data.frames(times), self.side))
            found.append((x, pixels.sources_in(x[:1], x[1:])[0]))
        return found

    @torch.no_grad()
    def errors(self, data: Dataset, clips: Tensor, seed: int) -> dict[str, float]:
        """The L1 error of rebuilding real frames from one, as a share of holding that one still."""
        generator = torch.Generator().manual_seed(seed % 2**64)
        scenes = self.scenes(data, clips, min(len(clips), 2 * _HELD_OUT), generator)
        frames, references, looks, truth, still, *rough = lessons(scenes, generator, as_it_is=True)
        patch = Patch(*rough)
        patches = {"untrained": patch, "trained": self(patch, frames, references, looks)}
        drawn = {name: _finished(p, frames, looks).clamp(0, 1) for name, p in patches.items()}
        unit = (still - truth).abs().mean().clamp(min=1e-9)
        return {
            k: float((x - truth).abs().mean() / unit) for k, x in ({"warp": looks} | drawn).items()
        }


def _finished(patch: Patch, frames: Tensor, looks: Tensor) -> Tensor:
    return patch._replace(paint=sharpened(patch.paint, frames)).over(looks)


def lessons(
    scenes: list[Scene], generator: torch.Generator, as_it_is: bool = False
) -> tuple[Tensor, ...]:
    """Two frames of each scene as the arguments of ``Retoucher.loss``."""

    def chance(share: float) -> bool:
        return not as_it_is and bool(torch.rand((), generator=generator) < share)

    rows = []
    for x, sources in scenes:
        chosen = torch.randperm(len(sources), generator=generator)[:2]
        look, sources = torch.cat([x[:1], x[1 + chosen]]), sources[chosen]
        motion = _dressed(look, generator)
        look = look[:, torch.randperm(3, generator=generator)] if chance(0.5) else look
        look = 1 - look if chance(0.3) else look
        look, motion = (motion, look) if chance(0.2) else (look, motion)
        # Two real people never lie on each other exactly.
        misfit = resized(torch.randn(1, 2, 8, 8, generator=generator), x.shape[2:])
        misfit *= 0.04 * torch.rand((), generator=generator)
        look = read_at(look, grid(x.shape[2:]) + misfit, "bicubic").clamp(0, 1)
        references, looks = read_at(torch.cat([motion[:1], look[:1]], 1), sources).chunk(2, 1)
        patch = rough_patch(motion[1:], references, looks, [Palette(motion[0], look[0])] * 2)[0]
        rows.append((motion[1:], references, looks, look[1:], look[[0, 0]], *patch))
    return tuple(map(torch.cat, zip(*rows, strict=True)))


def _dressed(frames: Tensor, generator: torch.Generator) -> Tensor:
    """Give the first frame's most unlike colours new ones at random, and two of them the same."""

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    colours = frames[0].flatten(1).T
    olds, distances = colours[:0], torch.ones(len(colours))
    for _ in range(_MATERIALS):
        olds = torch.cat(
            [olds, colours[torch.multinomial(distances + 1e-9, 1, generator=generator)]]
        )
        distances = distances.minimum((colours - olds[-1]).square().sum(1))
    news = random(_MATERIALS, 1).lerp(random(_MATERIALS, 3), 0.8 * random(_MATERIALS, 1))
    news = olds.lerp(news, (2 * random(_MATERIALS, 1)).clamp(max=1))
    news[-1] = news[int(random() * _MATERIALS)]
    x = frames.flatten(2)
    shares = (
        (2 * olds @ x - olds.square().sum(1, keepdim=True)) / (0.03 + 0.1 * random())
    ).softmax(1)
    return (
        (news.T @ shares + (0.3 + 0.9 * random()) * (x - olds.T @ shares))
        .view_as(frames)
        .clamp(0, 1)
    )
