"""How much of the network's warp a series really asks for."""

from collections.abc import Callable

import torch
from scipy.linalg import toeplitz
from sklearn.cluster import KMeans
from torch import Tensor, nn

from flowkit.spatial import Diffeomorphism, warp

Warps = Callable[[Tensor], Diffeomorphism]
"""From motions ``(B, M)`` to their warps."""

_EVIDENCE = 8  # A warp also soaks up differences of shape, so a channel counts as this few values.
_DECISIVENESS = 32  # A template's weight falls with this power of its cost.
_WHITE = 4.0  # Added to the noise's covariance, which few series cannot give exactly.
# A further shape needs this many series, and must explain this share of their first variance.
_SERIES_PER_SHAPE, _LEAST_GAIN, _MOST_SHAPES = 5, 0.25, 4
_FAR = 4.0  # A misfit, as a multiple of the training set's variance.
_ROUNDS = 4
_TINY = 1e-7


class Posterior(nn.Module):
    """Series as a few templates, each warped by a Gaussian motion, plus stationary noise.

    The network is trained with a low cost of stretching, or it would not find large warps. It
    then also bends away differences of shape. Here that cost is what the spreads of the motions
    and of the noise imply, and is learned from the series, by empirical Bayes.

    Args:
        channels: Those of a series.
        basis: The velocity at each step for each unit motion, ``(M, L)``.
        roughness: That of each unit motion, ``(M,)``.
    """

    basis: Tensor
    roughness: Tensor
    templates: Tensor
    offsets: Tensor
    precision: Tensor
    stiffness: Tensor
    count: Tensor

    def __init__(self, channels: int, basis: Tensor, roughness: Tensor) -> None:
        super().__init__()
        motions, steps = basis.shape
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("roughness", roughness, persistent=False)
        self.register_buffer("templates", torch.zeros(_MOST_SHAPES, channels, steps))
        self.register_buffer("offsets", torch.zeros(_MOST_SHAPES, motions))
        self.register_buffer("precision", torch.eye(steps))
        self.register_buffer("stiffness", torch.ones(()))
        self.register_buffer("count", torch.tensor(1))

    def used(self) -> Tensor:
        return self.templates[: int(self.count)]

    def forward(self, x: Tensor, first: Tensor, warps: Warps, steps: int) -> Diffeomorphism:
        """From the network's motions ``(B, M)``, return the mean warp over the likely templates."""
        motion, count = first, int(self.count)
        for _ in range(steps):
            # A step is exact only for a warp that follows the network's, and not for their sum.
            aligned = warp(x, warps(motion - first) @ warps(first))
            found = [self._step(aligned, motion, k)[:2] for k in range(count)]
            motions, costs = map(torch.stack, zip(*found, strict=True))
            weights = (-_DECISIVENESS * costs[..., None].clamp(min=1e-4).log()).softmax(0)
            motion = (weights * motions).sum(0)
        # Each shape stays, on average, where it was.
        offset = (weights * self.offsets[:count, None]).sum(0)
        return warps(-offset) @ warps(motion - first) @ warps(first)

    @torch.no_grad()
    def fit(self, x: Tensor, first: Tensor, warps: Warps) -> None:
        """Learn from series ``(N, C, L)`` and the network's motions for them."""
        groups = _shapes(x, warp(x, warps(first)))
        members = [groups == k for k in range(int(groups.max()) + 1)]
        self.count.fill_(len(members))
        self.offsets[: len(members)] = torch.stack([first[rows].mean(0) for rows in members])
        motion, free = first.clone(), torch.full((len(x),), float(len(self.basis)))
        for _ in range(_ROUNDS + 1):
            aligned = warp(x, warps(motion - first) @ warps(first))
            self.used().copy_(torch.stack([aligned[rows].mean(0) for rows in members]))
            residuals = aligned - self.templates[groups]
            self.precision.copy_(_precision(residuals))
            evidence = _EVIDENCE * _channels(residuals)
            # MacKay's update: a motion's spread counts only in the directions that the data fix.
            spread = ((motion - self.offsets[groups]).square() @ self.roughness).mean()
            self.stiffness.copy_((free.mean() + _TINY) / (evidence * (spread + _TINY)))
            for k, rows in enumerate(members):
                motion[rows], _, free[rows] = self._step(aligned[rows], motion[rows], k)

    def _step(self, aligned: Tensor, motion: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the likeliest motions for template k, their costs, and the directions fixed.

        To first order, a velocity v changes a series near μ by −μ′v, so this is a ridge regression.
        """
        template, prior = self.templates[k], self.stiffness * self.roughness
        (slopes,) = torch.gradient(template, spacing=2 / (template.shape[1] - 1), dim=1)
        curvature = self.basis @ (self.precision * (slopes.T @ slopes)) @ self.basis.T
        covariance = torch.linalg.inv(curvature + prior.diag())
        residual, bent = aligned - template, motion - self.offsets[k]
        # A series far outside the training set's range says nothing of its warp.
        residual = residual / (residual.square().mean((1, 2), keepdim=True) / _FAR).clamp(min=1)
        whitened = residual @ self.precision
        pull = (whitened * slopes).sum(1) @ self.basis.T - prior * bent
        change = pull @ covariance
        cost = (whitened * residual).sum((1, 2)) + bent.square() @ prior - (change * pull).sum(1)
        return motion + change, cost, (covariance * curvature).sum()


def _shapes(before: Tensor, after: Tensor) -> Tensor:
    """Cluster the aligned series. Those that differ in timing alone are by now alike."""
    most = min(_MOST_SHAPES, max(len(after) // _SERIES_PER_SHAPE, 1), len(after.unique(dim=0)))
    unaligned, aligned = (
        [KMeans(k + 1, n_init=3, random_state=0).fit(x.flatten(1).numpy()) for k in range(most)]
        for x in (before, after)
    )
    price = _LEAST_GAIN * unaligned[0].inertia_
    best = min(aligned, key=lambda clusters: clusters.inertia_ + price * clusters.n_clusters)
    # If clusters are tighter with no warps, then the warps have only hidden what differs.
    best = next((clusters for clusters in unaligned if clusters.inertia_ < best.inertia_), best)
    return torch.from_numpy(best.labels_).long()


def _channels(residuals: Tensor) -> Tensor:
    """Count the independent channels. A copy of one, or a constant one, adds nothing."""
    moments = torch.einsum("ncs,nds->cd", residuals, residuals)
    return (moments.trace().square() / (moments.square().sum() + _TINY)).clamp(min=1)


def _precision(residuals: Tensor) -> Tensor:
    """Invert the covariance in time of ``(N, C, L)``, scaled to give a mean cost of 1."""
    unit = torch.eye(residuals.shape[2])
    moments = torch.einsum("ncs,nct->st", residuals, residuals) / len(residuals) + _TINY * unit
    lags = [moments.diagonal(lag).sum().item() for lag in range(len(unit))]
    precision = torch.linalg.inv(torch.tensor(toeplitz(lags)).float() / lags[0] + _WHITE * unit)
    return precision / (precision * moments).sum()
