"""The variationally inferred transformational autoencoder of Detlefsen and Hauberg (2019)."""

import torch
from torch import Tensor, nn

from flowkit.losses import elbo, warmup
from flowkit.spatial import Diffeomorphism, Family, warp
from flowkit_examples.training.loop import Loss
from flowkit_examples.vitae.autoencoder import KL_WARMUP, Autoencoder, Draw
from flowkit_examples.vitae.networks import Networks, perceptron

# Small steps in theta keep the first updates from throwing the image out of its frame.
THETA_SCALE = 0.1


class UnconditionalVITAE(Autoencoder):
    r"""U-VITAE: an image is a decoded appearance, seen through a decoded transform.

    .. math::

        p(x \mid z_A, z_P) = \mathrm{Bernoulli}\big(T_{\gamma(z_P)}(\mathrm{decode}(z_A))\big),
        \qquad q(z_A, z_P \mid x) = q(z_A \mid x)\, q(z_P \mid x)

    From Detlefsen and Hauberg, "Explicit Disentanglement of Appearance and Perspective in
    Generative Models", NeurIPS 2019.

    Args:
        networks: Makes the encoders and the decoder, and gives the image shape ``(C, H, W)``.
        family: Any 2-D family of :mod:`flowkit.spatial`.
        appearance: The dimensions of :math:`z_A`.
        perspective: The dimensions of :math:`z_P`.
        stiffness: A price on theta's mean square, for each value of an image. It is no part of the
            ELBO. Without it, a flexible warp paints a large image by stretching a few pixels.
        gaussian: Give pixels a Gaussian likelihood with a learned scale, in place of the Bernoulli.
        kl_weights: The weights in the loss of the KL terms of :math:`z_A` and :math:`z_P`.

    Example:
        >>> from flowkit.spatial import AffineExpm
        >>> from flowkit_examples.vitae import Dense
        >>> model = UnconditionalVITAE(Dense((1, 8, 8)), AffineExpm())
        >>> appearance, perspective = model.encode(torch.rand(5, 1, 8, 8))
        >>> model.decode(appearance, perspective.roll(1, 0)).shape
        torch.Size([5, 1, 8, 8])
    """

    title = "U-VITAE"

    def __init__(
        self,
        networks: Networks,
        family: Family,
        appearance: int = 2,
        perspective: int = 4,
        stiffness: float = 0.0,
        *,
        gaussian: bool = False,
        kl_weights: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        super().__init__(networks.shape, appearance, perspective, gaussian)
        self.family, self.stiffness, self.kl_weights = family, stiffness, kl_weights
        self.appearance_encoder = networks.encoder(2 * appearance)
        self.perspective_encoder = networks.encoder(2 * perspective)
        self.appearance_decoder = networks.decoder(appearance)
        self.perspective_decoder = perceptron(perspective, 256, 512, family.num_params)
        for parameter in self.perspective_decoder[-1].parameters():
            nn.init.zeros_(parameter)

    def loss(
        self, images: Tensor, *, progress: float = 1.0, generator: torch.Generator | None = None
    ) -> Loss:
        """Return the negative ELBO, with the KL terms warmed up as ``progress`` goes to 1."""
        logits, draws = self(images, self._noise(len(images), generator))
        return self._bound(images, logits, draws[0], draws[1], progress)

    def _bound(
        self, images: Tensor, logits: Tensor, appearance: Draw, perspective: Draw, progress: float
    ) -> Loss:
        log_likelihood = self.likelihood(logits, images)
        appearance_kl, perspective_kl = appearance.kl(), perspective.kl()
        beta = [weight * warmup(progress, duration=KL_WARMUP) for weight in self.kl_weights]
        total = elbo(log_likelihood, appearance_kl, perspective_kl, beta=beta).loss
        if self.stiffness:
            strain = self._theta(perspective.value).square().mean()
            total = total + self.stiffness * images[0].numel() * strain
        return Loss(
            total,
            log_likelihood=log_likelihood,
            appearance_kl=appearance_kl,
            perspective_kl=perspective_kl,
        )

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, tuple[Draw, ...]]:
        appearance, perspective, transform = self._infer(images, noise)
        return self._render(appearance.value, transform), (appearance, perspective)

    def transform(self, perspective: Tensor) -> Diffeomorphism:
        """Return the transforms that codes ``(B, P)`` stand for: canonical frame to image."""
        return self.family(self._theta(perspective))

    def canonicalize(self, images: Tensor) -> Tensor:
        """Return the images ``(B, C, H, W)`` themselves, with their perspective undone."""
        return warp(images, self.transform(self.encode(images)[1]).inv)

    def _theta(self, perspective: Tensor) -> Tensor:
        return THETA_SCALE * self.perspective_decoder(perspective).to(perspective.dtype)

    def _infer(self, images: Tensor, noise: Tensor) -> tuple[Draw, Draw, Diffeomorphism]:
        appearance_noise, perspective_noise = noise.split(list(self.sizes), dim=1)
        perspective = Draw.of(self.perspective_encoder(images), perspective_noise)
        # A family refuses NaN. It stays in the posterior, so that training can name the term.
        transform = self.transform(perspective.value.nan_to_num(0.0, 0.0, 0.0))
        seen = self._appearance_input(images, transform)
        return Draw.of(self.appearance_encoder(seen), appearance_noise), perspective, transform

    def _appearance_input(self, images: Tensor, transform: Diffeomorphism) -> Tensor:
        return images

    def _render(self, appearance: Tensor, transform: Diffeomorphism) -> Tensor:
        # The border is repeated, because a logit of zero outside the frame would mean grey.
        return warp(self.appearance_decoder(appearance).to(appearance.dtype), transform)

    def _means(self, images: Tensor) -> tuple[Tensor, Tensor]:
        no_noise = images.new_zeros(len(images), sum(self.sizes))
        appearance, perspective, _ = self._infer(images, no_noise)
        return appearance.loc, perspective.loc

    def _logits(self, appearance: Tensor, perspective: Tensor) -> Tensor:
        return self._render(appearance, self.transform(perspective))


class ConditionalVITAE(UnconditionalVITAE):
    r"""C-VITAE: the same generative model, which reads the appearance from the canonical image.

    .. math::

        q(z_A, z_P \mid x) = q\big(z_A \mid T_{\gamma(z_P)}^{-1}(x)\big)\, q(z_P \mid x)

    The arguments and the source are those of :class:`UnconditionalVITAE`.

    Example:
        >>> from flowkit.spatial import AffineExpm
        >>> from flowkit_examples.vitae import Convolutional
        >>> model = ConditionalVITAE(Convolutional((3, 11, 9)), AffineExpm(shape=(11, 9)))
        >>> model.canonicalize(torch.rand(5, 3, 11, 9)).shape
        torch.Size([5, 3, 11, 9])
    """

    title = "C-VITAE"

    def _appearance_input(self, images: Tensor, transform: Diffeomorphism) -> Tensor:
        return warp(images, transform.inv)
