"""The judge: classifiers trained with labels on real clips, which then read swapped ones.

A judge learns any shortcut that it is left. So it trains on clips whose place, gain and speed are
changed, reads a static factor from frames taken one by one, and a dynamic one at any size.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.flows import frame_mask, frame_mean
from flowkit.spatial import AffineMatrix, warp
from flowkit_examples import files
from flowkit_examples.cnf_video.augmentation import changed, displaced, softened, zoomed
from flowkit_examples.cnf_video.codecs.base import Standardizer
from flowkit_examples.cnf_video.data import Dataset
from flowkit_examples.data.sets.moving_sprites import MovingSprites, centres
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.networks import mlp
from flowkit_examples.training.options import TrainOptions
from flowkit_examples.training.run import Run, training_run

STEPS = 1200

_WIDTH = 64


class Judge(nn.Module):
    """Gives the logits of each of the data's factors, in their order."""

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.factors, self.sides = list(data.factors), nn.ModuleDict()
        for side, kind in ("static", _LookJudge), ("dynamic", _MotionJudge):
            names = [n for n in data.factors if (n in data.dynamic) == (side == "dynamic")]
            if names:
                self.sides[side] = kind(data, names)

    def forward(self, clips: Tensor, lengths: Tensor | None) -> list[Tensor]:
        logits: dict[str, Tensor] = {}
        for side in self.sides.values():
            logits |= side(clips, lengths)
        return [logits[name] for name in self.factors]


class _Side(nn.Module):
    """Judges some of the factors from features that are averaged over a clip."""

    batch_size = 64

    def __init__(self, data: Dataset, names: list[str]) -> None:
        super().__init__()
        self.classes = {name: int(data.factors[name].max()) + 1 for name in names}
        self.head = nn.Linear(_WIDTH, sum(self.classes.values()))

    def examples(self, data: Dataset, clips: Tensor, generator: torch.Generator) -> tuple:
        """These clips as this side learns from them, and their lengths."""
        raise NotImplementedError

    def features(self, clips: Tensor, real: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, clips: Tensor, lengths: Tensor | None) -> dict[str, Tensor]:
        real = frame_mask(clips, lengths)
        logits = self.head(frame_mean(self.features(clips, real), lengths))
        return dict(zip(self.classes, logits.split(list(self.classes.values()), 1), strict=True))

    def fit(self, name: str, data: Dataset, steps: int, run: Run) -> None:
        train = data.split.train
        labels = torch.stack([data.factors[factor] for factor in self.classes], 1)

        def load_batch(rows: Tensor, generator: torch.Generator) -> tuple[Tensor | None, ...]:
            return *self.examples(data, train[rows], generator), labels[train[rows]]

        fit(self, load_batch, len(train), Stage(name, steps, self.batch_size, 6e-3), run)

    def loss(self, clips: Tensor, lengths: Tensor | None, labels: Tensor, **_: object) -> Loss:
        pairs = zip(self(clips, lengths).values(), labels.T, strict=True)
        error = torch.stack([F.cross_entropy(logits, truth) for logits, truth in pairs]).sum()
        return Loss(error, cross_entropy=error)


class _LookJudge(_Side):
    """Reads frames one by one, so it cannot know a person by the way in which they move."""

    def __init__(self, data: Dataset, names: list[str]) -> None:
        super().__init__(data, names)
        self.frame_net = _frame_net(data, in_time=False)

    def examples(self, data: Dataset, clips: Tensor, generator: torch.Generator) -> tuple:
        count = 1 if data.kind == "video" else 8
        x = displaced(data, (data.random_frames(clips, count, generator), None), generator)
        return softened(x, generator) if data.kind == "video" else x, None

    def features(self, clips: Tensor, real: Tensor) -> Tensor:
        return _each_frame(self.frame_net, clips, real)


class _MotionJudge(_Side):
    """Reads each frame, and then convolves over time."""

    def __init__(self, data: Dataset, names: list[str]) -> None:
        super().__init__(data, names)
        self.frame_net = _frame_net(data, in_time=True)
        self.in_time = nn.ModuleList(
            nn.Conv1d(_WIDTH, _WIDTH, 3, padding="same", dilation=step) for step in (1, 2, 4)
        )
        if data.kind == "video":
            self.batch_size = 16

    def examples(self, data: Dataset, clips: Tensor, generator: torch.Generator) -> tuple:
        x, lengths = changed(data, data.batch(clips), generator)
        return softened(zoomed(x, generator), generator) if data.kind == "video" else x, lengths

    def features(self, clips: Tensor, real: Tensor) -> Tensor:
        if clips.ndim == 5:
            # What moves is a few pixels, which are learned far sooner when they are shown apart.
            clips = torch.cat([clips, 3 * (clips - frame_mean(clips, real.sum(1))[:, None])], 2)
        features = _each_frame(self.frame_net, clips, real).mT
        for convolution in self.in_time:
            features = features + F.silu(convolution(features)) * real[:, None]
        return features.mT


def _each_frame(net: nn.Module, clips: Tensor, real: Tensor) -> Tensor:
    seen = net(clips[real]).float()
    return seen.new_zeros(*real.shape, _WIDTH).index_put((real,), seen)


def _frame_net(data: Dataset, in_time: bool) -> nn.Module:
    shape = data.clips.shape
    if data.kind != "video":
        return _VectorNet(data.some_frames(data.split.train))
    follows = isinstance(data.clips, MovingSprites) and not in_time
    return _PictureNet((shape[0] * (1 + in_time), *shape[1:]), follows, coarse=in_time)


class _PictureNet(nn.Module):
    """Convolutions down to 4 × 4. One that follows looks at a window about the sprite."""

    def __init__(self, shape: Sequence[int], follows: bool, coarse: bool) -> None:
        super().__init__()
        self.window = math.ceil(shape[-1] / 2) if follows else None
        side = self.window or max(shape[1:])
        first = 4 if coarse and side > 32 else 2
        strides = [first] + [2] * max(math.ceil(math.log2(side / (4 * first))), 0)
        widths = [shape[0]] + [min(8 * first * 2**n, _WIDTH) for n in range(len(strides))]
        self.convolutions = nn.Sequential()
        for (inputs, outputs), stride in zip(pairwise(widths), strides, strict=True):
            shrinking = nn.Conv2d(inputs, outputs, stride + 2, stride, 1, bias=False)
            self.convolutions.extend([shrinking, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        self.side = 4 * math.prod(strides)
        self.output = nn.Linear(widths[-1] * 4**2, _WIDTH)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        if self.window:
            frames = _about_the_sprite(frames, self.window)
        extra = (0, self.side - frames.shape[-1], 0, self.side - frames.shape[-2])
        frames = F.pad(frames, extra).contiguous(memory_format=torch.channels_last)
        return F.silu(self.output(self.convolutions(frames).flatten(1)))


def _about_the_sprite(frames: Tensor, side: int) -> Tensor:
    """Cut out a square of half the frame's width."""
    x, y = (2 * centres(frames) - 1).unbind(1)
    half, zero = torch.full_like(x, -0.5), torch.zeros_like(x)
    window = AffineMatrix()(torch.stack([half, zero, x, zero, half, y], 1))
    return warp(frames, window.inv, size=(side, side))


class _VectorNet(nn.Module):
    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        self.standardizer = Standardizer(frames.shape[1])
        self.standardizer.initialize(frames)
        self.net = mlp(frames.shape[1], 2 * _WIDTH, _WIDTH)

    def forward(self, frames: Tensor) -> Tensor:
        return F.silu(self.net(self.standardizer.encode(frames)))


def judge_for(data: Dataset, steps: int, folder: Path, device: str) -> Judge:
    """Train a judge of the data's factors, or reuse the one that the run folder keeps for them."""
    train = data.split.train
    labels = files.checksum(train, *(values[train] for values in data.factors.values()))
    sides = [name in data.dynamic for name in data.factors]
    facts = replace(data, groups=None).facts()
    facts |= {"labels": labels, "steps": steps, "dynamic": sides}
    out = folder / f"judge-{files.checksum(repr(facts).encode()):08x}"
    options = TrainOptions(out=out, resume=True, device=device)
    with training_run(options, "judge", alone=True) as run:
        judge = Judge(data)
        run.write_config(model={"factors": judge.factors}, data=facts)
        for name, side in judge.sides.items():
            cast(_Side, side).fit(f"{name}-judge", data, steps, run)
    return judge.cpu().eval().requires_grad_(False)
