"""The judge: a classifier trained with labels on real clips, which then reads swapped ones."""

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit_examples.cnf_video.codecs import Standardizer, dense
from flowkit_examples.cnf_video.dataset import Dataset
from flowkit_examples.cnf_video.model import real_frames
from flowkit_examples.data.moving_sprites import MovingSprites
from flowkit_examples.training import processes
from flowkit_examples.training.loop import Loss, Stage, fit
from flowkit_examples.training.options import TrainOptions
from flowkit_examples.training.run import training_run

STEPS = 800

_WIDTH = 64


class Judge(nn.Module):
    """Averages features over a clip's frames. With ``temporal``, a GRU also sees their order."""

    def __init__(self, shape: Sequence[int], classes: Sequence[int], temporal: bool) -> None:
        super().__init__()
        self.classes = list(classes)
        self.frame_net = _PictureNet(shape, temporal) if len(shape) == 3 else _VectorNet(shape[0])
        self.gru = nn.GRU(_WIDTH, _WIDTH, batch_first=True) if temporal else None
        self.head = dense(_WIDTH * (2 if temporal else 1), 2 * _WIDTH, sum(classes))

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
        pairs = zip(self(clips, lengths), labels.T, strict=True)
        error = torch.stack([F.cross_entropy(logits, truth) for logits, truth in pairs]).sum()
        return Loss(error, cross_entropy=error)


class _PictureNet(nn.Module):
    def __init__(self, shape: Sequence[int], sees_place: bool) -> None:
        super().__init__()
        levels = max(math.ceil(math.log2(shape[-1] / 4)), 1)
        widths = [shape[0]] + [min(16 * 2**level, _WIDTH) for level in range(levels)]
        self.convolutions = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            halving = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
            self.convolutions.extend([halving, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        self.side = 4 * 2**levels
        self.places = 4 if sees_place else 1
        self.output = nn.Linear(widths[-1] * self.places**2, _WIDTH)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        extra = self.side - frames.shape[-1]
        frames = F.pad(frames, (0, extra, 0, extra)).contiguous(memory_format=torch.channels_last)
        maps = F.adaptive_avg_pool2d(self.convolutions(frames), self.places)
        return F.silu(self.output(maps.flatten(1)))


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
    # A sprite's factors all show in any one frame, and single frames train far faster.
    temporal = not isinstance(data.clips, MovingSprites)

    def load_batch(indices: Tensor, _: torch.Generator) -> tuple[Tensor | None, ...]:
        return *data.batch(train[indices], None if temporal else 1), labels[indices]

    if processes.rank() == 0:
        out.mkdir(exist_ok=True)
    with training_run(TrainOptions(out=out, resume=True, device=device), "judge") as run:
        judge = Judge(data.clips.shape, classes, temporal)
        if isinstance(judge.frame_net, _VectorNet):
            judge.frame_net.standardizer.initialize(data.some_frames(train))
        run.write_config(model={"factors": list(data.factors), "classes": classes}, data=facts)
        batch_size = 16 if temporal else 64
        fit(judge, load_batch, len(train), Stage("judge", steps, batch_size, 8e-3), run)
    return judge.cpu().requires_grad_(False)
