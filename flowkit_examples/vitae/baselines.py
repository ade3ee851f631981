"""The four autoencoders that the VITAE paper compares with. None has a transform."""

import math

import torch
from torch import Tensor

from flowkit.losses import elbo, warmup
from flowkit_examples.training.loop import Loss
from flowkit_examples.vitae.autoencoder import KL_WARMUP, Autoencoder, Draw
from flowkit_examples.vitae.networks import Networks


class VAE(Autoencoder):
    """The variational autoencoder of Kingma and Welling (2014). A subclass adds a penalty.

    It has one code of ``appearance + perspective`` dimensions. ``encode`` cuts it in two so that
    it can stand in for VITAE, but the parts have no meaning of their own.
    """

    title = "VAE"

    def __init__(
        self,
        networks: Networks,
        appearance: int = 2,
        perspective: int = 4,
        *,
        gaussian: bool = False,
    ) -> None:
        super().__init__(networks.shape, appearance, perspective, gaussian)
        self.encoder = networks.encoder(2 * sum(self.sizes))
        self.decoder = networks.decoder(sum(self.sizes))

    def loss(
        self, images: Tensor, *, progress: float = 1.0, generator: torch.Generator | None = None
    ) -> Loss:
        """Return the negative ELBO plus the penalty, warmed up as ``progress`` goes to 1."""
        logits, (latent,) = self(images, self._noise(len(images), generator))
        log_likelihood, kl = self.likelihood(logits, images), latent.kl()
        penalty, terms = self.penalty(latent)
        beta = warmup(progress, duration=KL_WARMUP)
        total = elbo(log_likelihood, kl, beta=beta).loss + beta * penalty
        return Loss(total, log_likelihood=log_likelihood, kl=kl, **terms)

    def penalty(self, latent: Draw) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what the model adds to the negative ELBO, and its unweighted terms to log."""
        return latent.loc.new_zeros(()), {}

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, tuple[Draw, ...]]:
        latent = Draw.of(self.encoder(images), noise)
        return self.decoder(latent.value), (latent,)

    def _means(self, images: Tensor) -> tuple[Tensor, Tensor]:
        appearance, perspective, _ = self.encoder(images).split([*self.sizes, sum(self.sizes)], 1)
        return appearance, perspective

    def _logits(self, appearance: Tensor, perspective: Tensor) -> Tensor:
        return self.decoder(torch.cat([appearance, perspective], dim=1))


class BetaVAE(VAE):
    """β-VAE (Higgins et al., 2017): the KL term counts β times. β is the VITAE paper's."""

    title = "β-VAE"
    beta = 8.0

    def penalty(self, latent: Draw) -> tuple[Tensor, dict[str, Tensor]]:
        return (self.beta - 1) * latent.kl().mean(), {}


class BetaTCVAE(VAE):
    r"""β-TCVAE (Chen et al., 2018): of the KL term, only the total correlation counts β times.

    .. math:: \mathrm{TC} = \mathrm{KL}\Big(q(z) \,\Big\|\, \prod_j q(z_j)\Big)

    :math:`q(z)` is taken as the mixture of the batch's posteriors. That differs from the authors'
    minibatch-weighted estimate by a constant, so the gradients are the same.
    """

    title = "β-TCVAE"
    beta = 6.0

    def penalty(self, latent: Draw) -> tuple[Tensor, dict[str, Tensor]]:
        count, dimensions = latent.value.shape
        # log q(z_i | x_j) for each dimension, less a constant that cancels: (B, B, D).
        distances = (latent.value.unsqueeze(1) - latent.loc) / latent.scale
        log_q = -distances.square() / 2 - latent.scale.log()
        joint, marginals = log_q.sum(2).logsumexp(1), log_q.logsumexp(1).sum(1)
        total_correlation = (joint - marginals).mean() + (dimensions - 1) * math.log(count)
        return (self.beta - 1) * total_correlation, {"total_correlation": total_correlation}


class DIPVAE(VAE):
    r"""DIP-VAE-II (Kumar et al., 2018): pulls the covariance of :math:`q(z)` to the identity.

    .. math::

        \lambda \lVert C - I \rVert_F^2, \qquad
        C = \mathrm{Cov}[\mu(x)] + \mathbb{E}[\mathrm{diag}\, \sigma^2(x)]

    One weight serves for the entries on and off the diagonal.
    """

    title = "DIP-VAE-II"
    weight = 10.0

    def penalty(self, latent: Draw) -> tuple[Tensor, dict[str, Tensor]]:
        centred = latent.loc - latent.loc.mean(0)
        covariance = (centred[:, :, None] * centred[:, None]).mean(0)  # Autocast rounds a matmul.
        excess = covariance + (latent.scale.square().mean(0) - 1).diag()
        covariance_error = excess.square().sum()
        return self.weight * covariance_error, {"covariance_error": covariance_error}
