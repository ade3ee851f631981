"""A network that reads a warp of time from each series."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.spatial import CPAB, Diffeomorphism, warp
from flowkit_examples.align.posterior import Posterior
from flowkit_examples.training.loop import Loss

_VIEW = 128  # The network sees every series at this length.
_MAX_SLOPE = 4.0  # A cell stretches time by at most e to this power, so warps stay invertible.
_SHIFT_COST = 0.02  # A shift distorts nothing, so it costs far less than a stretch.
_TEMPLATE_GAIN = 5.0  # Adam's steps suit the network, and are too small for the templates.
_DAMPING = 5.0  # A refinement is this much stiffer than the network, as it must stay small.
_LEAST_STIFFNESS = 0.01
_JITTER_MODES = 4
_CALIBRATING_SERIES = 500
_FIRST_BLUR = 0.08  # As a share of the duration.


class Aligner(nn.Module):
    r"""Warp each series in time towards the others of its class, without being told the class.

    A convolutional network reads the velocity field :math:`v` of a CPAB warp :math:`t` from a
    series :math:`x` (Shapira Weber et al., "Diffeomorphic Temporal Alignment Nets", 2019). Each
    class :math:`k` has a learned template :math:`\mu_k`, and a series of class :math:`y` costs

    .. math::
        \overline{(\mu_y \circ t - x)^2} + \text{stiffness} \cdot \overline{v'^2}
        - \text{separation} \cdot \log \frac{d_y^{-3}}{\sum_k d_k^{-3}},
        \quad d_k = \overline{(x \circ t^{-1} - \mu_k)^2}

    where a bar is a mean over time. The first term is the inverse-consistency error of Shapira
    Weber and Freifeld, 2023. It is taken on the series' own time axis, so a warp gains nothing by
    squeezing a peak away. The last keeps a warp from making one class look like another.

    Args:
        channels: The channels of a series. They share one warp.
        length: The steps of the series in training. Later ones may have any length.
        classes: The number of classes, each with a template; 1 aligns all series together.
        cells: The pieces of the velocity field.
        fixed_ends: Keep the first and last steps in place. Otherwise a warp may also shift.
        stiffness: The weight of the warp's roughness.
        separation: The weight of the classes' confusion.
        jitter: The strength of the random warps that vary the series in training.
        passes: How often ``forward`` runs the network, each time on the last result. The warps
            compose, so the series is resampled once. Training uses one pass.
        refinements: The Gauss-Newton steps towards the nearest template with which each pass
            ends. They need no training, so they mend what a network of few series gets wrong.
        cautious: With one class, refine so as to keep only as much of a warp as the series asks
            for. That is learned in ``calibrate``, after the network's training.
        misfit: With ``"variance"``, the first term is :math:`d_y`, as in the paper of 2019.

    Attributes:
        centroids: Each class's mean in training before and after alignment, ``(2, classes, C, L)``.

    Example:
        >>> aligned, t = Aligner(channels=2, length=50)(torch.rand(8, 2, 50))
        >>> aligned.shape, t.batch_size
        (torch.Size([8, 2, 50]), 8)
    """

    centre: Tensor
    scale: Tensor
    centroids: Tensor

    def __init__(
        self,
        channels: int,
        length: int,
        classes: int = 1,
        *,
        cells: int = 16,
        fixed_ends: bool = False,
        stiffness: float = 0.1,
        separation: float = 0.1,
        jitter: float = 0.15,
        passes: int = 1,
        refinements: int = 0,
        cautious: bool = False,
        misfit: Literal["inverse", "variance"] = "inverse",
    ) -> None:
        super().__init__()
        if misfit not in ("inverse", "variance"):
            raise ValueError(f'expected misfit to be "inverse" or "variance", got {misfit!r}')
        self.channels, self.length, self.classes, self.cells = channels, length, classes, cells
        self.fixed_ends, self.stiffness, self.misfit = fixed_ends, stiffness, misfit
        self.separation, self.jitter, self.passes = separation, jitter, passes
        self.refinements = refinements
        self.family = CPAB((cells,), zero_boundary=fixed_ends)
        self.localizer = _localizer(channels, cells + 1)
        self.templates = nn.Parameter(torch.zeros(classes, channels, length))
        self.register_buffer("centre", torch.zeros(channels, 1))
        self.register_buffer("scale", torch.ones(channels, 1))
        self.register_buffer("centroids", torch.zeros(2, classes, channels, length))
        self.posterior = Posterior(channels, *self._unit_motions()) if cautious else None

    @torch.no_grad()
    def initialize(self, series: Tensor) -> None:
        """Take each channel's units from the training series ``(N, C, L)``.

        Every template starts as the mean of all series, so that the classes share a time axis.
        """
        scale, centre = torch.std_mean(series.double(), (0, 2), correction=0)
        self.centre.copy_(centre[:, None])
        self.scale.copy_(scale.where(scale > 0, 1)[:, None])
        self.templates.copy_(self.standardize(series.mean(0)) / _TEMPLATE_GAIN)

    @torch.no_grad()
    def calibrate(self, series: Tensor) -> None:
        """Fit a cautious model's refinement to a sample of the training series."""
        if self.posterior:
            rows = torch.randperm(len(series), generator=torch.Generator().manual_seed(0))
            x = _view(self.standardize(series[rows[:_CALIBRATING_SERIES]]))
            self.posterior.fit(x, self._motion(x), self._bounded)

    def nearest(self, aligned: Tensor) -> Tensor:
        """Return the number of the template that each aligned series is most like."""
        templates = self.posterior.used() if self.posterior else _TEMPLATE_GAIN * self.templates
        return _errors(_view(self.standardize(aligned)), _view(templates)).argmin(1)

    def standardize(self, series: Tensor) -> Tensor:
        return (series - self.centre) / self.scale

    def forward(self, series: Tensor) -> tuple[Tensor, Diffeomorphism]:
        """Return the aligned series ``(B, C, L)``, and the warps: step p moves to t(p)."""
        if series.ndim != 3 or series.shape[1] != self.channels or series.shape[2] < 2:
            raise ValueError(
                f"expected series of shape (B, {self.channels}, L) with L of at least 2, got "
                f"{tuple(series.shape)}; time comes last"
            )
        if not series.is_floating_point() or not series.isfinite().all():
            raise ValueError("expected finite floats; call .float(), and fill in any gaps")
        x = self.standardize(series)
        t = self._one_pass(x)
        for _ in range(self.passes - 1):
            t = self._one_pass(warp(x, t)) @ t
        return warp(series, t), t

    def loss(
        self,
        series: Tensor,
        classes: Tensor,
        *,
        progress: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> Loss:
        x = self._jittered(self.standardize(series), generator)
        motion = self._motion(x)
        t = self._warps(motion.nan_to_num())  # The roughness keeps a NaN, for the loop to name.
        templates = _TEMPLATE_GAIN * self.templates
        if self.misfit == "variance":
            misfit = _misfit(templates[classes], warp(x, t), 0)
        else:
            blur = _FIRST_BLUR * max(1 - 2 * progress, 0)
            misfit = _misfit(warp(templates[classes], t.inv), x, blur)
        roughness = _roughness(motion)
        total = misfit + self.stiffness * roughness
        if len(templates) == 1:
            return Loss(total.mean(), misfit=misfit, roughness=roughness)
        logits = -3 * (_errors(warp(x, t), templates) + 1e-6).log()
        confusion = F.cross_entropy(logits, classes, reduction="none")
        total = total + self.separation * confusion
        return Loss(total.mean(), misfit=misfit, roughness=roughness, confusion=confusion)

    def _one_pass(self, x: Tensor) -> Diffeomorphism:
        x = x.to(self.templates.dtype)
        x = _view(x) if x.shape[2] > _VIEW else x
        motion = self._motion(x)
        if self.posterior and self.refinements:
            return self.posterior(_view(x), motion, self._bounded, self.refinements)
        for _ in range(self.refinements):
            correction = self._correction(warp(x, self._warps(motion)))
            motion = (motion + correction).clamp(-_MAX_SLOPE, _MAX_SLOPE)
        return self._warps(motion)

    def _motion(self, x: Tensor) -> Tensor:
        """Return a shift, and then the velocity's slope in each cell."""
        x = x.to(self.templates.dtype)
        return _MAX_SLOPE * torch.tanh(self.localizer(_view(x)).to(x.dtype) / _MAX_SLOPE)

    def _correction(self, x: Tensor) -> Tensor:
        """Return the small motion that best fits each series to its nearest template."""
        templates, x = _view(_TEMPLATE_GAIN * self.templates), _view(x)
        nearest = torch.cdist(x.flatten(1), templates.flatten(1)).argmin(1)
        (slopes,) = torch.gradient(templates, spacing=2 / (_VIEW - 1), dim=2)
        basis, roughness = self._unit_motions()
        curvature = (basis * slopes.square().mean(1, keepdim=True)) @ basis.T / _VIEW
        damping = _DAMPING * max(self.stiffness, _LEAST_STIFFNESS) * roughness.diag()
        pull = (slopes[nearest] * (x - templates[nearest])).mean(1) @ basis.T / _VIEW
        return (torch.linalg.inv(curvature + damping)[nearest] * pull[:, None]).sum(2)

    def _unit_motions(self) -> tuple[Tensor, Tensor]:
        """Return each one's velocity at the steps of the view, and its roughness."""
        units = torch.eye(1 + self.cells).to(self.scale)
        basis = F.interpolate(self._velocity(units)[None], _VIEW, mode="linear", align_corners=True)
        return basis[0], _roughness(units)

    def _velocity(self, motion: Tensor) -> Tensor:
        """Return the velocity at every cell's ends, which is linear in the motion."""
        # Summing slopes makes a small change of the network a smooth change of the warp.
        shift, slopes = motion[:, :1], motion[:, 1:]
        if self.fixed_ends:
            slopes = slopes - slopes.mean(1, keepdim=True)
        velocity = F.pad(slopes.cumsum(1), (1, 0)) * (2 / self.cells)
        if self.fixed_ends:
            return velocity
        return velocity - velocity.mean(1, keepdim=True) + shift / 2

    def _warps(self, motion: Tensor) -> Diffeomorphism:
        velocity = self._velocity(motion)
        return self.family(velocity[:, 1:-1] if self.fixed_ends else velocity)

    def _bounded(self, motion: Tensor) -> Diffeomorphism:
        return self._warps(motion.clamp(-_MAX_SLOPE, _MAX_SLOPE))

    def _jittered(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        if not self.jitter:
            return x
        noise = x.new_empty(len(x), 1 + _JITTER_MODES).normal_(generator=generator)
        modes = torch.arange(1, 1 + _JITTER_MODES, dtype=x.dtype, device=x.device)[:, None]
        places = (torch.arange(self.cells, dtype=x.dtype, device=x.device) + 0.5) / self.cells
        slopes = (noise[:, 1:, None] * torch.cos(math.pi * modes * places) / modes).sum(1)
        return warp(x, self._warps(self.jitter * torch.cat([0.3 * noise[:, :1], slopes], 1)))


def _view(x: Tensor) -> Tensor:
    if (length := x.shape[2]) < 2 * _VIEW:
        return F.interpolate(x, _VIEW, mode="linear", align_corners=True)
    # These are adaptive pooling's means, which MPS has only for a length that divides.
    edges, sums = torch.arange(_VIEW + 1, device=x.device) * length, F.pad(x.cumsum(2), (1, 0))
    starts, ends = edges[:-1] // _VIEW, (edges[1:] + _VIEW - 1) // _VIEW
    return (sums[..., ends] - sums[..., starts]) / (ends - starts)


def _roughness(motion: Tensor) -> Tensor:
    return motion[:, 1:].square().mean(1) + _SHIFT_COST * motion[:, 0].square()


def _misfit(fitted: Tensor, x: Tensor, blur: float) -> Tensor:
    """The mean squared error. Early in training it is blurred, so that distant peaks attract."""
    width = blur * x.shape[2]
    if width < 0.3:
        return (fitted - x).square().mean((1, 2))
    steps = torch.arange(x.shape[2], dtype=x.dtype, device=x.device)
    kernel = (-0.5 * ((steps[:, None] - steps) / width).square()).softmax(0)
    residual, smooth = (torch.stack([fitted - x, x]) @ kernel).to(x.dtype)
    # Blurring flattens the signal, which would otherwise leave the stiffness to rule.
    gain = (x.var(2).mean(1) + 0.01) / (smooth.detach().var(2).mean(1) + 0.01)
    return gain * residual.square().mean((1, 2))


def _errors(aligned: Tensor, templates: Tensor) -> Tensor:
    """The mean squared distance of each series from each template."""
    distances = torch.cdist(
        aligned.flatten(1), templates.flatten(1), compute_mode="donot_use_mm_for_euclid_dist"
    )
    return distances.square() / templates[0].numel()


def _localizer(channels: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after, kernel in (channels, 16, 7), (16, 32, 5), (32, 32, 5):
        layers += [
            nn.Conv1d(before, after, kernel, 2, kernel // 2),
            nn.GroupNorm(1, after),
            nn.ReLU(),
        ]
    last = nn.Linear(64, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * _VIEW // 8, 64), nn.ReLU(), last)
