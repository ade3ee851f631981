"""The whole model: a frozen frame codec around the static/dynamic flow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from flowkit.flows import frame_mask
from flowkit_examples.cnf_video.carry.replay import MOST_FRAMES, replayed
from flowkit_examples.cnf_video.carry.retoucher import Retoucher
from flowkit_examples.cnf_video.codecs.autoencoder import WarpingAutoencoder
from flowkit_examples.cnf_video.data import axes_of
from flowkit_examples.cnf_video.models.baselines import DSVAE, DynamicPrior
from flowkit_examples.cnf_video.models.motion_prior import WhitePrior
from flowkit_examples.cnf_video.models.paper import PaperFlow
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.data.read.kinds import Kind
from flowkit_examples.errors import InputError
from flowkit_examples.training.folder import RunFolder

APPLICATION = "video"


@dataclass(frozen=True)
class ModelConfig:
    kind: Kind
    shape: tuple[int, ...]
    """Of one frame."""
    frames: int
    """The length of the longest training clip."""
    recipe: Recipe
    fps: float | None = None
    step_shape: tuple[int, ...] = ()
    columns: tuple[str, ...] = ()
    """Like the two above, as the training data had them, for the clips that are written."""
    whites: dict[str, float] = field(default_factory=dict)
    """What stood for white in deep pictures and arrays, so that later files get the same scale."""

    @property
    def axes(self) -> int:
        """2 or 3 if each vector lists points of that many coordinates, and otherwise 0."""
        return axes_of(self.step_shape)

    def build(self) -> "VideoModel":
        return VideoModel(self)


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

    codes: PaperFlow | DSVAE
    motion_prior: WhitePrior | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.codec = codec = config.recipe.codec.build(config.shape)
        parts = config.recipe.model.build(codec.features, codec.placed, config.kind == "audio")
        self.codes, self.motion_prior = parts
        self.retoucher = Retoucher(config.shape) if config.recipe.retoucher_steps else None

    @property
    def size(self) -> int:
        """The longer side of the frames that it was trained on, or the width of its vectors."""
        return max(self.config.shape[-2:])

    def encode(self, videos: Tensor, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Give the static codes ``(B, F)`` and the dynamic codes ``(B, T, D)``."""
        return self.codes.encode(self._latents(videos, lengths), lengths)

    def decode(
        self,
        static: Tensor,
        dynamic: Tensor,
        *,
        lengths: Tensor | None = None,
        look: Tensor | None = None,
    ) -> Tensor:
        """Make videos from static codes ``(B, F)`` and dynamic codes ``(B, T, D)``.

        With ``look``, real pictures ``(B, C, H, W)`` or unpadded clips ``(B, T, C, H, W)`` of any
        size, the videos are their own pixels. For each drawn frame, the nearest of a clip's first
        1,000 is warped the rest of the way. These carry no gradient.
        """
        drawn = _each_frame(self.codec.decode, self.codes.decode(static, dynamic, lengths), lengths)
        return drawn if look is None else self._carried(look, drawn, lengths)

    @torch.no_grad()
    def _carried(self, look: Tensor, drawn: Tensor, lengths: Tensor | None) -> Tensor:
        looks = look[:, None] if look.ndim == 4 else look
        fits = drawn.ndim == looks.ndim == 5 and looks.shape[::2][:2] == drawn.shape[::2][:2]
        if not fits or 0 in looks.shape[1:]:
            raise ValueError(
                f"expected a look of shape (B, C, H, W) or (B, T, C, H, W) for videos of shape "
                f"{tuple(drawn.shape)}, got {tuple(look.shape)}"
            )
        if not look.is_floating_point():
            raise ValueError(
                f"expected a look of floats in [0, 1], got {look.dtype}; divide it by 255"
            )

        def redraw(frames: Tensor) -> Tensor:
            latents = self._latents(frames[None].to(drawn), None)
            return _each_frame(self.codec.decode, latents, None)[0].cpu().float()

        real = frame_mask(drawn, lengths)
        videos = looks.new_zeros(*real.shape, *looks.shape[2:])
        for row in real.any(1).nonzero()[:, 0].tolist():
            frames, own = (x.cpu().float() for x in (drawn[row, real[row]], looks[row]))
            videos[row, : len(frames)] = replayed(frames, own[:MOST_FRAMES], redraw)
        return videos

    def perspective(self, videos: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        """Give each frame's perspective, ``(B, T, 3)``: the subject's x and y, and its log size.

        All three are 0 for the subject's usual place and size, and x and y are in the coordinates
        of :mod:`flowkit.spatial`. The static and dynamic codes carry it too.
        """
        return self._warping().perspectives(self._latents(videos, lengths))

    def decode_at(
        self, static: Tensor, dynamic: Tensor, perspective: Tensor, *, lengths: Tensor | None = None
    ) -> Tensor:
        """Like :meth:`decode`, but put the subject where ``perspective`` ``(B, T, 3)`` says."""
        if perspective.shape != (*dynamic.shape[:2], 3):
            raise ValueError(
                f"expected a perspective of shape {(*dynamic.shape[:2], 3)}, got "
                f"{tuple(perspective.shape)}; take it from model.perspective(videos)"
            )
        x = self._warping().moved(self.codes.decode(static, dynamic, lengths), perspective)
        return _each_frame(self.codec.decode, x, lengths)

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
        return self._log_prob(self._latents(videos, lengths), lengths)

    def _log_prob(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if isinstance(self.codes, DSVAE) or self.motion_prior is None:
            raise InputError(
                f"expected a flow, but this run is a {self.config.recipe.model.name}, which has "
                "no density of frames; train with --model flow"
            )
        real = frame_mask(x, lengths)
        static = self.codes.steady_static(x, lengths)
        dynamic, logdet = self.codes.with_logdet(x, static, lengths)
        return (self.motion_prior.frame_log_prob(dynamic) + logdet).where(real, 0.0)

    def _dynamic_prior(self) -> WhitePrior | DynamicPrior:
        return self.motion_prior or cast(DSVAE, self.codes).dynamic_prior

    def _warping(self) -> WarpingAutoencoder:
        if not isinstance(self.codec, WarpingAutoencoder):
            raise InputError(
                "expected a model with a perspective, but this one has none; train on video, "
                "without --no-centre or --preset paper, and with over 3 --latents"
            )
        return self.codec

    def _latents(self, videos: Tensor, lengths: Tensor | None) -> Tensor:
        if self.config.step_shape and videos.shape[2:] == self.config.step_shape:
            videos = videos.reshape(*videos.shape[:2], *self.config.shape)
        if videos.shape[2:] != self.config.shape or not videos.is_floating_point():
            shape = ", ".join(map(str, self.config.shape))
            remedy = "read video with size=model.size and divide it by 255"
            if self.config.kind != "video":
                remedy = "put the recordings first, and then time"
            raise ValueError(
                f"expected floats of shape (B, T, {shape}), got {videos.dtype} of shape "
                f"{tuple(videos.shape)}; {remedy}"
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
    return RunFolder(run_folder, APPLICATION).load_model(ModelConfig).requires_grad_(False)


def _each_frame(apply: Callable[[Tensor], Tensor], x: Tensor, lengths: Tensor | None) -> Tensor:
    """Apply a codec to the real frames, a few at a time and with autocast off; padding gives 0."""
    real = frame_mask(x, lengths)
    with torch.autocast(x.device.type, enabled=False):
        results = torch.cat([apply(part) for part in x[real].split(256)])
    return results.new_zeros(*real.shape, *results.shape[1:]).index_put_((real,), results)
