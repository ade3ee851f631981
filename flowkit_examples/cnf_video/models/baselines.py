"""The sequential VAEs that the paper compares with, on the latents of a frozen codec.

The originals train their encoder and decoder end to end on pixels, and are larger.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

from flowkit.flows import FlowPrior, frame_mask
from flowkit.losses import gaussian_log_likelihood, kl, warmup
from flowkit.posteriors import sample_gaussian
from flowkit_examples.cnf_video.segments import Latents, Segments
from flowkit_examples.training.loop import Loss, Stage
from flowkit_examples.training.networks import mlp
from flowkit_examples.training.run import Run

# A weight of 10 on the squared error, as in Naiman et al.
_SCALE = math.sqrt(1 / 20)
_TEMPERATURE = 0.5
_MEMORY = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: Literal["dsvae", "c-dsvae", "spyl"]
    static: int
    hidden: int
    static_kl: float = 1.0
    dynamic_kl: float = 1.0

    def build(self, features: int, placed: int, of_sound: bool) -> tuple["DSVAE", None]:
        return BASELINES[self.name](features, self), None


class DynamicPrior(nn.Module):
    """A Gaussian for each dynamic code, given those before it."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, _MEMORY, batch_first=True)
        self.head = nn.Linear(_MEMORY, 2 * features)

    def forward(self, codes: Tensor) -> Normal:
        return _gaussian(self.head(_run(self.lstm, F.pad(codes, (0, 0, 1, 0))[:, :-1])))

    def extend(self, past: Tensor, frames: int, generator: torch.Generator | None) -> Tensor:
        """Add sampled frames to codes ``(B, T, D)``, where T may be 0."""
        codes, state = [F.pad(past, (0, 0, 1, 0))], None
        for _ in range(frames):
            with torch.autocast(past.device.type, enabled=False):
                outputs, state = self.lstm(codes[-1], state)
            codes.append(_draw(_gaussian(self.head(outputs[:, -1:])), generator))
        return torch.cat([past, *codes[1:]], 1)


class DSVAE(nn.Module):
    """Li and Mandt (2018): a static code from the whole clip, and dynamic codes given it."""

    conditional = True

    def __init__(self, features: int, settings: Settings) -> None:
        super().__init__()
        self.features, self.settings, hidden = features, settings, settings.hidden
        self.frame_net = mlp(features, hidden, 2 * _MEMORY)
        self.forwards = nn.LSTM(2 * _MEMORY, _MEMORY, batch_first=True)
        self.backwards = nn.LSTM(2 * _MEMORY, _MEMORY, batch_first=True)
        self.static_head = mlp(2 * _MEMORY, hidden, 2 * settings.static)
        given = 4 * _MEMORY + settings.static * self.conditional
        self.dynamic_head = mlp(given, hidden, 2 * features)
        self.decoder = mlp(settings.static + features, 2 * hidden, hidden, features)
        self.prior = FlowPrior(settings.static, layers=0).requires_grad_(False)  # N(0, I)
        self.dynamic_prior = DynamicPrior(features)

    def posteriors(
        self, x: Tensor, lengths: Tensor | None, generator: torch.Generator | None = None
    ) -> tuple[Normal, Tensor, Normal]:
        """Give q(f|x), the f that was used (its mean, without a generator), and q(λ|x, f)."""
        real, seen = frame_mask(x, lengths), self.frame_net(x)
        back = -torch.arange(x.shape[1], device=x.device).expand_as(real)
        before = _run(self.forwards, seen)
        after = _reordered(_run(self.backwards, _reordered(seen, back, real)), back, real)
        last = before[torch.arange(len(x), device=x.device), real.sum(1) - 1]
        q_static = _gaussian(self.static_head(torch.cat([last, after[:, 0]], -1)))
        static = q_static.loc if generator is None else _draw(q_static, generator)
        given = torch.cat([seen, before, after], -1)
        if self.conditional:
            given = _beside(static, given)
        return q_static, static, _gaussian(self.dynamic_head(given))

    def fit(self, latents: Latents, stage: Stage, run: Run) -> None:
        x, lengths = latents.some()
        mean = x[frame_mask(x, lengths)].mean(0)[: self.features]
        self.get_parameter("decoder.4.bias").data.copy_(mean)
        latents.fit(self, Segments.windows, stage, run)

    def encode(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        _, static, q_dynamic = self.posteriors(x, lengths)
        return static, q_dynamic.loc * frame_mask(x, lengths)[..., None]

    def decode(self, static: Tensor, dynamic: Tensor, lengths: Tensor | None) -> Tensor:
        return self.decoder(_beside(static, dynamic)) * frame_mask(dynamic, lengths)[..., None]

    def bound(self, x: Tensor, lengths: Tensor | None, generator: torch.Generator) -> Tensor:
        terms = Pass(self, x, lengths, generator).terms
        return terms["log_likelihood"] - terms["static_kl"] - terms["dynamic_kl"]

    def loss(
        self, x: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        return Pass(self, x, lengths, generator).loss(1.0)


class Pass:
    """One sample through a sequential VAE, and the terms of its ELBO."""

    def __init__(
        self, model: DSVAE, x: Tensor, lengths: Tensor | None, generator: torch.Generator
    ) -> None:
        self.real, self.settings = frame_mask(x, lengths), model.settings
        self.q_static, self.static, self.q_dynamic = model.posteriors(x, lengths, generator)
        self.dynamic = _draw(self.q_dynamic, generator)
        decoded = model.decode(self.static, self.dynamic, lengths)
        self.terms = {
            "log_likelihood": gaussian_log_likelihood(decoded, x, _SCALE, lengths=lengths),
            "static_kl": kl(self.q_static, Normal(0.0, 1.0)),
            "dynamic_kl": kl(self.q_dynamic, model.dynamic_prior(self.dynamic), lengths=lengths),
        }

    def loss(self, static_weight: float, **weighted: tuple[float, Tensor]) -> Loss:
        terms = self.terms
        total = static_weight * self.settings.static_kl * terms["static_kl"]
        total = total + self.settings.dynamic_kl * terms["dynamic_kl"] - terms["log_likelihood"]
        total = total.mean() + sum(weight * term for weight, term in weighted.values())
        extra = {name: term for name, (_, term) in weighted.items()}
        return Loss.per_frame(total, self.real, **terms, **extra)


class CDSVAE(DSVAE):
    """Bai et al. (2021): independent posteriors, a price on I(f; λ), and two contrastive terms.

    In training, each frame holds its latent and then that of a restyled copy of its clip.
    """

    conditional = False

    def loss(
        self, x: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        x, restyled = x.chunk(2, -1)
        seen = Pass(self, x, lengths, generator)
        keys = torch.rand(seen.real.shape, device=x.device, generator=generator)
        same_look = self.encode(_reordered(x, keys, seen.real), lengths)[0]
        same_motion = self.encode(restyled, lengths)[1]
        motion = seen.q_dynamic.loc * seen.real[..., None]
        contrast = info_nce(seen.q_static.loc, same_look) + info_nce(motion, same_motion)
        information = mutual_information(
            seen.q_static, seen.static, seen.q_dynamic, seen.dynamic, seen.real
        )
        return seen.loss(1.0, information=(1.0, information), contrast=(10.0, contrast))


class SPYL(DSVAE):
    """Naiman et al. (2023): contrastive terms whose examples the model itself draws."""

    conditional = False

    def loss(
        self, x: Tensor, lengths: Tensor | None, *, progress: float, generator: torch.Generator
    ) -> Loss:
        seen = Pass(self, x, lengths, generator)
        contrast = self._contrast(seen, lengths, generator) if progress >= 0.2 else x.new_zeros(())
        return seen.loss(5.0, contrast=(warmup(progress, start=0.2, duration=0.1), contrast))

    def _contrast(self, seen: Pass, lengths: Tensor | None, generator: torch.Generator) -> Tensor:
        with torch.no_grad():
            static = sample_gaussian(torch.zeros_like(seen.static), 1.0, generator=generator)
            dynamic = self.dynamic_prior.extend(seen.dynamic[:, :0], seen.real.shape[1], generator)
            pairs = (seen.static, dynamic), (static, seen.dynamic), (static, dynamic.roll(1, 0))
            drawn = torch.cat([self.decode(*pair, lengths) for pair in pairs])
        q_static, _, q_dynamic = self.posteriors(drawn, seen.real.sum(1).repeat(3))
        statics, dynamics = _thirds(q_static), _thirds(q_dynamic)
        weight = seen.real[..., None]
        return _against_far(seen.q_static, statics[0], statics[2], 1.0) + _against_far(
            seen.q_dynamic, dynamics[1], dynamics[2], weight
        )


BASELINES = {"dsvae": DSVAE, "c-dsvae": CDSVAE, "spyl": SPYL}


def restyled(clips: Tensor, generator: torch.Generator) -> Tensor:
    """Change each clip's look and keep its motion: reorder its colours, and change its contrast."""
    shape = (len(clips), 1, clips.shape[2], *[1] * (clips.ndim - 3))
    if clips.ndim == 5:
        order = torch.rand(shape, generator=generator).argsort(2)
        clips = clips.gather(2, order.expand_as(clips))
    return clips * (0.7 + 0.3 * torch.rand(shape, generator=generator))


def info_nce(anchors: Tensor, positives: Tensor) -> Tensor:
    """The cross-entropy of finding each row's own positive among all, by cosine similarity."""
    logits = _unit(anchors) @ _unit(positives).T / _TEMPERATURE
    return -logits.log_softmax(1).diagonal().mean()


def mutual_information(
    q_static: Normal, static: Tensor, q_dynamic: Normal, dynamic: Tensor, real: Tensor
) -> Tensor:
    """Estimate the sum over t of I(f; λ_t), with each marginal a mixture over the batch."""
    of_static = _cross_log_prob(q_static.loc, q_static.scale, static)
    by_time = (part.transpose(0, 1) for part in (q_dynamic.loc, q_dynamic.scale, dynamic))
    of_dynamic = _cross_log_prob(*by_time)
    present = real.T
    weights = (present / present.sum(1, keepdim=True).clamp(min=1)).clamp(min=1e-30).log()[:, None]
    joint, first, second = (
        (part + weights).logsumexp(-1) for part in (of_static + of_dynamic, of_static, of_dynamic)
    )
    return ((joint - first - second) * present).sum() / len(static)


def _against_far(anchor: Normal, positive: Normal, drawn: Normal, weight: Tensor | float) -> Tensor:
    """InfoNCE whose negatives are the third of the drawn codes that lie farthest by KL."""
    with torch.no_grad():
        loc, scale, other, spread = (
            part.flatten(1) for part in (anchor.loc, anchor.scale, drawn.loc, drawn.scale)
        )
        far = -_cross_log_prob(other, spread, loc) + 0.5 * scale.square() @ spread.pow(-2).T
        negatives = far.topk(max(len(loc) // 3, 1)).indices
    own, alike, others = (_unit(q.loc * weight) for q in (anchor, positive, drawn))
    logits = torch.cat([(own * alike).sum(1, True), (own @ others.T).gather(1, negatives)], 1)
    return -(logits / _TEMPERATURE).log_softmax(1)[:, 0].mean()


def _cross_log_prob(loc: Tensor, scale: Tensor, values: Tensor) -> Tensor:
    """The log-density, up to a constant, of value i under Gaussian j: ``(..., B, B)``."""
    with torch.autocast(loc.device.type, enabled=False):
        precision = scale.pow(-2)
        own = (loc.square() * precision / 2 + scale.log()).sum(-1)[..., None, :]
        return values @ (loc * precision).mT - values.square() @ precision.mT / 2 - own


def _reordered(x: Tensor, keys: Tensor, real: Tensor) -> Tensor:
    """Sort the real frames of ``(B, T, D)`` by keys below 2. The padding stays at the end."""
    order = keys.masked_fill(~real, 2).argsort(dim=1, stable=True)
    return x.gather(1, order[..., None].expand_as(x))


def _gaussian(outputs: Tensor) -> Normal:
    loc, raw = outputs.to(torch.promote_types(outputs.dtype, torch.float32)).chunk(2, -1)
    return Normal(loc, F.softplus(raw - 1) + 0.01, validate_args=False)


def _draw(q: Normal, generator: torch.Generator | None) -> Tensor:
    return sample_gaussian(q.loc, q.scale, generator=generator)


def _thirds(q: Normal) -> list[Normal]:
    parts = zip(q.loc.chunk(3), q.scale.chunk(3), strict=True)
    return [Normal(loc, scale, validate_args=False) for loc, scale in parts]


def _beside(static: Tensor, frames: Tensor) -> Tensor:
    return torch.cat([static[:, None].expand(-1, frames.shape[1], -1), frames], -1)


def _unit(codes: Tensor) -> Tensor:
    return F.normalize(codes.flatten(1))


def _run(lstm: nn.LSTM, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return lstm(inputs.to(next(lstm.parameters()).dtype))[0]
