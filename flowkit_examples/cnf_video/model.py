"""The whole model: a frozen frame codec around the static/dynamic flow."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from flowkit_examples.cnf_video.baselines import BASELINES, DSVAE, DynamicPrior
from flowkit_examples.cnf_video.centring import Centring
from flowkit_examples.cnf_video.codecs import (
    Codec,
    ImageAutoencoder,
    SpectrumAutoencoder,
    Standardizer,
)
from flowkit_examples.cnf_video.codes import MotionPrior, StaticDynamicFlow
from flowkit_examples.cnf_video.dataset import Dataset
from flowkit_examples.cnf_video.padding import real_frames
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.data.kinds import Kind
from flowkit_examples.errors import InputError
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored

APPLICATION = "video"


@dataclass(frozen=True)
class ModelConfig:
    kind: Kind
    shape: tuple[int, ...]
    """Of one frame."""
    frames: int
    """The length of the longest training clip."""
    recipe: Recipe

    @classmethod
    def fitting(cls, data: Dataset, train: Tensor, recipe: Recipe) -> "ModelConfig":
        """The configuration for these training clips, with the recipe's open choices made."""
        shape, centred = data.clips.shape, False
        if data.kind == "video" and recipe.centre:
            centring = Centring(*shape[:2])
            centring.initialize(data.some_frames(train))
            centred = bool(centring.used)
        recordings = len({data.clips.sources[clip] for clip in train.tolist()})
        recipe = recipe.settled(data.kind, shape[-1], centred, recordings)
        return cls(data.kind, shape, int(data.lengths.max()), recipe)


class VideoModel(nn.Module):
    r"""A static code :math:`f` for a clip and a dynamic code :math:`\lambda_t` for each frame.

    .. math:: x_t = \mathrm{encoder}(\mathrm{frame}_t), \qquad
              f = \mathbb{E}\, q(f \mid x_{1:T}), \qquad \lambda_{1:T} = h^{-1}(x_{1:T}, f)

    Get one from :func:`load`. Videos are floats in [0, 1], ``(B, T, C, H, W)``, right-padded, with
    ``lengths`` of shape ``(B,)``. A model of sounds or vectors takes ``(B, T, D)`` instead.

    Example:
        >>> model = load(video_run)
        >>> videos = torch.rand(2, 4, 3, model.size, model.size)
        >>> static, dynamic = model.encode(videos)
        >>> model.decode(static.flip(0), dynamic).shape == videos.shape
        True
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.codec: Codec
        features = config.recipe.latents
        assert features is not None
        if config.kind == "video":
            self.codec = ImageAutoencoder(
                config.shape[0], self.size, features, config.recipe.centre
            )
        elif config.kind == "audio":
            self.codec = SpectrumAutoencoder(self.size, features)
        else:
            self.codec, features = Standardizer(self.size), self.size
        self.codes: StaticDynamicFlow | DSVAE
        if config.recipe.model == "flow":
            self.codes = StaticDynamicFlow(features, config.recipe, config.kind == "audio")
            self.motion_prior = MotionPrior(features)
        else:
            self.codes = BASELINES[config.recipe.model](features, config.recipe)

    @property
    def size(self) -> int:
        """The side of the frames that it was trained on, or the width of its vectors."""
        return self.config.shape[-1]

    def encode(self, videos: Tensor, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Give the static codes ``(B, F)`` and the dynamic codes ``(B, T, D)``."""
        return self.codes.encode(self._latents(videos, lengths), lengths)

    def decode(self, static: Tensor, dynamic: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        """Make videos from static codes ``(B, F)`` and dynamic codes ``(B, T, D)``."""
        return _each_frame(self.codec.decode, self.codes.decode(static, dynamic, lengths), lengths)

    def sample_static(self, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw ``(n, F)`` static codes from their prior."""
        return self.codes.prior.sample(n, generator=generator)

    def sample_dynamic(
        self, n: int, frames: int, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw ``(n, frames, D)`` dynamic codes from their prior."""
        no_past = next(self.parameters()).new_zeros(n, 0, self.codes.features)
        return self._dynamic_prior().extend(no_past, frames, generator)

    def forecast(
        self, dynamic: Tensor, frames: int, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Continue dynamic codes ``(B, T, D)`` at random, to ``(B, T + frames, D)``."""
        return self._dynamic_prior().extend(dynamic, frames, generator)

    def frame_log_prob(self, videos: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        """Give the log-density of each frame's latent, given f and the past, as ``(B, T)``.

        Here f is the median of the frames' own estimates, which one odd frame cannot move.
        """
        if isinstance(self.codes, DSVAE):
            raise InputError(
                f"expected a flow, but this run is a {self.config.recipe.model}, which has no "
                "density of frames; train with --model flow"
            )
        x = self._latents(videos, lengths)
        real = real_frames(x, lengths)
        estimates = self.codes.static_encoder(x, lengths=lengths).frames.mean
        static = estimates.masked_fill(~real[..., None], torch.nan).nanmedian(1).values
        dynamic, logdet, _ = self.codes.flow.transform.forward_frames(x, static, lengths=lengths)
        return (self.motion_prior.frame_log_prob(dynamic) + logdet).where(real, 0.0)

    def _dynamic_prior(self) -> MotionPrior | DynamicPrior:
        return self.codes.dynamic_prior if isinstance(self.codes, DSVAE) else self.motion_prior

    def _latents(self, videos: Tensor, lengths: Tensor | None) -> Tensor:
        if videos.shape[2:] != self.config.shape or not videos.is_floating_point():
            shape = ", ".join(map(str, self.config.shape))
            raise ValueError(
                f"expected floats of shape (B, T, {shape}), got {videos.dtype} of shape "
                f"{tuple(videos.shape)}; read video with size=model.size and divide it by 255"
            )
        dtype = next(self.parameters()).dtype
        return _each_frame(lambda frames: self.codec.encode(frames.to(dtype)), videos, lengths)


def load(run_folder: str | Path) -> VideoModel:
    """Open a finished run of ``flowkit-video train``, as a CPU model in eval mode.

    Its weights are frozen, so results carry no gradient; ``requires_grad_()`` thaws them.

    Example:
        >>> load(video_run).size
        8
    """
    folder = RunFolder(run_folder, APPLICATION)
    model = folder.load_model(lambda stored: VideoModel(from_stored(ModelConfig, stored)))
    return model.requires_grad_(False)


def _each_frame(apply: Callable[[Tensor], Tensor], x: Tensor, lengths: Tensor | None) -> Tensor:
    """Apply a codec to the real frames, a few at a time and with autocast off; padding gives 0."""
    real = real_frames(x, lengths)
    with torch.autocast(x.device.type, enabled=False):
        results = torch.cat([apply(part) for part in x[real].split(256)])
    return results.new_zeros(*real.shape, *results.shape[1:]).index_put_((real,), results)
