"""The judge: a classifier trained with labels on real clips, which then reads swapped ones."""

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.spatial import AffineMatrix, warp
from flowkit_examples.cnf_video.codecs import Standardizer, dense
from flowkit_examples.cnf_video.dataset import Dataset
from flowkit_examples.cnf_video.padding import real_frames
from flowkit_examples.data.moving_sprites import MovingSprites, centres
from flowkit_examples.training import processes
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.options import TrainOptions
from flowkit_examples.training.run import training_run

STEPS = 800

_WIDTH = 64


class Judge(nn.Module):
    """Averages features over a clip's frames, beside those of a GRU that sees their order.

    A judge of sprites has no GRU, and looks at a window about the sprite: their factors show in
    any one frame, wherever it is.
    """

    def __init__(self, shape: Sequence[int], classes: Sequence[int], of_sprites: bool) -> None:
        super().__init__()
        self.classes = list(classes)
        self.frame_net = _PictureNet(shape, of_sprites) if len(shape) == 3 else _VectorNet(shape[0])
        self.gru = None if of_sprites else nn.GRU(_WIDTH, _WIDTH, batch_first=True)
        self.head = dense(_WIDTH * (1 if of_sprites else 2), 2 * _WIDTH, sum(classes))

    def forward(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, ...]:
        """Give the logits of each factor."""
        real = real_frames(clips, lengths)
        seen = self.frame_net(clips[real]).float()
        features = seen.new_zeros(*real.shape, _WIDTH).index_put((real,), seen)
        if self.gru is not None:
            features = torch.cat([features, self.gru(features)[0] * real[..., None]], -1)
        return self.head(features.sum(1) / real.sum(1, keepdim=True)).split(self.classes, -1)

    def loss(
        self,
        clips: Tensor,
        lengths: Tensor | None,
        labels: Tensor,
        *,
        progress: float,
        generator: torch.Generator,
    ) -> Loss:
        if isinstance(self.frame_net, _PictureNet):
            clips = _softened(clips, generator)
        pairs = zip(self(clips, lengths), labels.T, strict=True)
        error = torch.stack([F.cross_entropy(logits, truth) for logits, truth in pairs]).sum()
        return Loss(error, cross_entropy=error)


def _softened(clips: Tensor, generator: torch.Generator) -> Tensor:
    """Blur each clip and change its brightness, by random small amounts.

    A judge that has seen only crisp frames reads their finest texture, which no decoder draws.
    """
    blur, gain = torch.rand(2, len(clips), 1, 1, 1, 1, device=clips.device, generator=generator)
    wide = F.pad(clips.flatten(0, 1), (1, 1, 1, 1), mode="replicate")
    rows = wide[..., :-2] + wide[..., 1:-1] + wide[..., 2:]
    blurred = (rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :]).view_as(clips) / 9
    return clips.lerp(blurred, blur) * (0.9 + 0.2 * gain)


class _PictureNet(nn.Module):
    def __init__(self, shape: Sequence[int], follows: bool) -> None:
        super().__init__()
        self.window = math.ceil(shape[-1] / 2) if follows else None
        levels = max(math.ceil(math.log2((self.window or shape[-1]) / 4)), 1)
        widths = [shape[0]] + [min(16 * 2**level, _WIDTH) for level in range(levels)]
        self.convolutions = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            halving = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
            self.convolutions.extend([halving, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        self.side = 4 * 2**levels
        self.output = nn.Linear(widths[-1] * 4**2, _WIDTH)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        if self.window:
            frames = _about_the_sprite(frames, self.window)
        extra = self.side - frames.shape[-1]
        frames = F.pad(frames, (0, extra, 0, extra)).contiguous(memory_format=torch.channels_last)
        return F.silu(self.output(self.convolutions(frames).flatten(1)))


def _about_the_sprite(frames: Tensor, side: int) -> Tensor:
    """Cut out a square of half the frame's width."""
    x, y = (2 * centres(frames) - 1).unbind(1)
    half, zero = torch.full_like(x, -0.5), torch.zeros_like(x)
    window = AffineMatrix()(torch.stack([half, zero, x, zero, half, y], 1))
    return warp(frames, window.inv, size=(side, side))


class _VectorNet(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(features)
        self.net = dense(features, 2 * _WIDTH, _WIDTH)

    def forward(self, frames: Tensor) -> Tensor:
        return F.silu(self.net(self.standardizer.encode(frames)))


def judge_for(data: Dataset, train: Tensor, steps: int, folder: Path, device: str) -> Judge:
    """Train a judge of the data's factors, or reuse the one that the run folder keeps for them."""
    labels = torch.stack(list(data.factors.values()), 1)[train]
    classes = [int(values.max()) + 1 for values in data.factors.values()]
    facts = data.facts() | {"labels": zlib.crc32(labels.numpy().tobytes()), "steps": steps}
    out = folder / f"judge-{zlib.crc32(repr(facts).encode()):08x}"
    of_sprites = isinstance(data.clips, MovingSprites)

    def load_batch(indices: Tensor, _: torch.Generator) -> tuple[Tensor | None, ...]:
        return *data.batch(train[indices], 1 if of_sprites else None), labels[indices]

    if processes.rank() == 0:
        out.mkdir(exist_ok=True)
    with training_run(TrainOptions(out=out, resume=True, device=device), "judge") as run:
        judge = Judge(data.clips.shape, classes, of_sprites)
        if isinstance(judge.frame_net, _VectorNet):
            judge.frame_net.standardizer.initialize(data.some_frames(train))
        run.write_config(model={"factors": list(data.factors), "classes": classes}, data=facts)
        batch_size = 64 if of_sprites else 16
        fit(judge, load_batch, len(train), Stage("judge", steps, batch_size, 8e-3), run)
    return judge.cpu().requires_grad_(False)
