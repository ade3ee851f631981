"""What VITAE and its baselines have in common: codes, bounds on the likelihood, settings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Independent, Normal

from flowkit import losses, spatial
from flowkit.spatial import Diffeomorphism
from flowkit_examples.vitae.models.networks import Convolutional, Dense, Networks

Shape = tuple[int, int, int]
NetworkName = Literal["mlp", "conv"]
Likelihood = Literal["bernoulli", "gaussian"]
TransformName = Literal["expm", "decomposed", "matrix", "cpab"]

# The share of training over which the KL terms and penalties rise to their full weight.
KL_WARMUP = 0.5
MAX_LOG_SCALE = 10.0
# Pixels were rounded to 256 levels, and a narrower Gaussian would be rewarded for finding them.
MIN_PIXEL_SCALE = 1 / 255


class Draw(NamedTuple):
    """A diagonal Gaussian posterior, each field ``(B, D)``, and one draw from it."""

    loc: Tensor
    scale: Tensor
    value: Tensor

    @classmethod
    def of(cls, encoded: Tensor, noise: Tensor) -> "Draw":
        """Read an encoder's output as means and log-scales, and draw with the given noise."""
        # Under autocast the encoder gives bfloat16, which is too coarse for a KL term.
        loc, raw = encoded.to(noise.dtype).chunk(2, dim=1)
        scale = (MAX_LOG_SCALE * torch.tanh(raw / MAX_LOG_SCALE)).exp()
        return cls(loc, scale, loc + scale * noise)

    @property
    def posterior(self) -> Independent:
        return Independent(Normal(self.loc, self.scale, validate_args=False), 1)

    def kl(self) -> Tensor:
        """Return the KL divergence to the standard normal prior, ``(B,)``."""
        return losses.kl(self.posterior, Normal(0.0, 1.0, validate_args=False))

    def log_ratio(self) -> Tensor:
        """Return log p(z) − log q(z | x) at the draw, ``(B,)``."""
        noise = (self.value - self.loc) / self.scale
        return (self.scale.log() + (noise.square() - self.value.square()) / 2).sum(1)


class Gaussian(nn.Module):
    """The likelihood of pixels about the sigmoid of their logits, with one learned scale."""

    def __init__(self) -> None:
        super().__init__()
        self.raw_scale = nn.Parameter(torch.zeros(()))

    def forward(self, logits: Tensor, images: Tensor) -> Tensor:
        # Adam moves a weight by about its rate in a step, too slowly for a scale without the 5.
        scale = MIN_PIXEL_SCALE + 0.3 * (5 * self.raw_scale).exp()
        return losses.gaussian_log_likelihood(logits.sigmoid(), images, scale)


class Autoencoder(nn.Module, ABC):
    """A variational autoencoder of images in [0, 1], with a code in two parts.

    Attributes:
        shape: The ``(C, H, W)`` of its images.
        sizes: The dimensions of the appearance code and of the perspective code.
    """

    title: str

    def __init__(self, shape: Shape, appearance: int, perspective: int, gaussian: bool) -> None:
        super().__init__()
        self.shape = shape
        self.sizes = (appearance, perspective)
        self.likelihood = Gaussian() if gaussian else losses.bernoulli_log_likelihood

    @abstractmethod
    def infer(self, images: Tensor, noise: Tensor) -> tuple[Draw, ...]:
        """Return the posteriors, appearance first, and their draws from ``(B, A + P)`` noise."""

    @abstractmethod
    def logits(self, appearance: Tensor, perspective: Tensor) -> Tensor:
        """Return what :meth:`decode` gives, before its sigmoid."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior means ``(B, A)`` and ``(B, P)`` of images ``(B, C, H, W)``."""
        self._check(images)
        return self._codes(self.infer(images, images.new_zeros(len(images), sum(self.sizes))))

    def decode(self, appearance: Tensor, perspective: Tensor) -> Tensor:
        """Return the mean images ``(B, C, H, W)`` of codes ``(B, A)`` and ``(B, P)``."""
        got = tuple(appearance.shape), tuple(perspective.shape)
        if got != tuple((*appearance.shape[:1], size) for size in self.sizes):
            raise ValueError(
                f"expected an appearance of shape (B, {self.sizes[0]}) and a perspective of shape "
                f"(B, {self.sizes[1]}), got {got[0]} and {got[1]}"
            )
        return self.logits(appearance, perspective).sigmoid()

    def sample(self, count: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Decode ``count`` draws from the prior."""
        return self.decode(*self._noise(count, generator).split(list(self.sizes), dim=1))

    def bounds(
        self, images: Tensor, samples: int = 1, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        r"""Return two lower bounds on each image's log-likelihood, both ``(B,)`` and in nats.

        With :math:`w_k = p(x, z_k) / q(z_k \mid x)` for ``samples`` draws, they are the ELBO
        :math:`\frac1K \sum_k \log w_k` and the tighter importance-weighted bound
        :math:`\log \frac1K \sum_k w_k` (Burda et al., 2016).
        """
        self._check(images)
        rows = []
        for _ in range(samples):
            draws = self.infer(images, self._noise(len(images), generator))
            log_ratio = sum(draw.log_ratio() for draw in draws)
            rows.append(self.likelihood(self.logits(*self._codes(draws)), images) + log_ratio)
        log_weights = torch.stack(rows)
        return log_weights.mean(0), losses.importance_weighted_bound(log_weights)

    def _codes(self, draws: tuple[Draw, ...]) -> tuple[Tensor, Tensor]:
        code = torch.cat([draw.value for draw in draws], dim=1)
        return code[:, : self.sizes[0]], code[:, self.sizes[0] :]

    def _noise(self, count: int, generator: torch.Generator | None) -> Tensor:
        weight = next(self.parameters())
        device = weight.device if generator is None else generator.device
        noise = torch.randn(count, sum(self.sizes), generator=generator, device=device)
        return noise.to(weight)

    def _check(self, images: Tensor) -> None:
        if images.shape[1:] != self.shape or not images.is_floating_point():
            raise ValueError(
                f"expected floats in [0, 1] of shape (B, {', '.join(map(str, self.shape))}), "
                f"got {images.dtype} of shape {tuple(images.shape)}"
            )


class Warping(Autoencoder):
    """One whose perspective code stands for a transform."""

    @abstractmethod
    def transform(self, perspective: Tensor) -> Diffeomorphism:
        """Return the transforms that codes ``(B, P)`` stand for: canonical frame to image."""

    @abstractmethod
    def _infer(self, images: Tensor, noise: Tensor) -> tuple[Draw, Draw, Diffeomorphism]: ...

    @abstractmethod
    def _render(self, z_a: Tensor, t: Diffeomorphism) -> Tensor: ...

    def infer(self, images: Tensor, noise: Tensor) -> tuple[Draw, ...]:
        return self._infer(images, noise)[:2]

    def logits(self, appearance: Tensor, perspective: Tensor) -> Tensor:
        return self._render(appearance, self.transform(perspective))

    def canonicalize(self, images: Tensor) -> Tensor:
        """Return the images ``(B, C, H, W)`` themselves, with their perspective undone."""
        return spatial.warp(images, self.transform(self.encode(images)[1]).inv)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The settings that every model has. Each is described with its flag."""

    networks: NetworkName = "mlp"
    width: float = 1.0
    appearance: int = 2
    perspective: int = 4
    likelihood: Likelihood = "bernoulli"

    def sizes(self) -> "Sizes":
        return Sizes(**{field.name: getattr(self, field.name) for field in fields(Sizes)})

    def layers(self, shape: Shape) -> Networks:
        return (Dense if self.networks == "mlp" else Convolutional)(shape, self.width)


@dataclass(frozen=True, kw_only=True)
class WarpSettings(Sizes):
    """Those of a VITAE that learns its transform from the ELBO."""

    transform: TransformName = "expm"
    cells: tuple[int, int] = (2, 4)
    stiffness: float = 0.0
    appearance_kl: float = 1.0
    perspective_kl: float = 1.0

    def family(self, shape: Shape) -> spatial.Family:
        if self.transform == "cpab":
            return spatial.CPAB(cells=self.cells)
        return getattr(spatial, f"Affine{self.transform.title()}")(shape=shape[1:])

    def make(self, kind: type, shape: Shape) -> Any:
        return kind(
            *(self.layers(shape), self.family(shape), self.appearance, self.perspective),
            self.stiffness,
            gaussian=self.likelihood == "gaussian",
            kl_weights=(self.appearance_kl, self.perspective_kl),
        )
