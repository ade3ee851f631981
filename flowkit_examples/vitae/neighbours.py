"""A second stage, which makes a narrow appearance code a map on which like images lie together.

The ELBO asks only that a code decodes to its image. In two dimensions that splits a kind of image
into several patches, and spends the room on thickness and on the pose that z_P could not hold.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowkit.losses import elbo
from flowkit.spatial import AffineExpm, warp
from flowkit_examples.training.loop import Loss
from flowkit_examples.vitae.autoencoder import Draw
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.model import ConditionalVITAE

NEIGHBOURS, COMPONENTS = 8, 48
MAX_IMAGES, MAX_VALUES = 30_000, 2**26
# The distance at which two codes are half alike, and the weight at which the map fills the prior.
RADIUS, WEIGHT = 0.04, 15.0
# The spread of a random affine warp's theta, which the map learns to ignore.
JITTER = 0.07 * torch.tensor([1, 1.5, 0.5, 1.5, 1, 0.5])
# The decoder learns from this many images of a batch.
DECODED = 64


class Pairs:
    """Canonical training images, each with those nearest to it by their principal components."""

    @torch.no_grad()
    def __init__(self, model: ConditionalVITAE, data: ImageSet) -> None:
        rows = data.split.train[: min(MAX_IMAGES, MAX_VALUES // math.prod(model.shape))]
        device = next(model.parameters()).device
        self.images = torch.cat(
            [model.canonicalize(x.to(device)).cpu() for x in data.batches(rows)]
        )
        flat = self.images.flatten(1)
        mean = flat.mean(0)
        # A resumed run must find the same neighbours.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            axes = torch.pca_lowrank(flat[:5000], min(COMPONENTS, *flat.shape))[2]
        directions = F.normalize(flat @ axes - mean @ axes, dim=1)
        count = min(NEIGHBOURS + 1, len(flat))
        nearest = [(some @ directions.T).topk(count).indices for some in directions.split(128)]
        self.nearest = torch.cat(nearest)[:, min(1, count - 1) :]

    def __len__(self) -> int:
        return len(self.images)

    def load_batch(self, indices: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        ranks = torch.randint(self.nearest.shape[1], indices.shape, generator=generator)
        theta = JITTER * torch.randn(len(indices), 6, generator=generator)
        jittered = warp(self.images[indices], AffineExpm(shape=self.images.shape[2:])(theta))
        return jittered, self.images[self.nearest[indices, ranks]]


class Map(nn.Module):
    r"""Trains a model's appearance networks on canonical images, and leaves its perspective alone.

    With :math:`s_{ij} = 1 / (1 + \lVert \mu_i - \mu'_j \rVert^2 / r^2)` between image :math:`i` and
    the neighbour of image :math:`j`, the means minimise :math:`-\log s_{ii} / \sum_j s_{ij}`, the
    contrastive form of t-SNE (Damrich et al., 2023). The decoder follows them.
    """

    def __init__(self, model: ConditionalVITAE) -> None:
        super().__init__()
        self.encoder, self.decoder = model.appearance_encoder, model.appearance_decoder
        self.likelihood, self.size = model.likelihood, model.sizes[0]
        self.kl_weight = model.kl_weights[0]

    def loss(
        self, images: Tensor, neighbours: Tensor, *, progress: float, generator: torch.Generator
    ) -> Loss:
        noise = torch.randn(2 * len(images), self.size, generator=generator, device=images.device)
        codes = Draw.of(self.encoder(torch.cat([neighbours, images])), noise)
        near, own = (codes.loc / RADIUS).chunk(2)
        alike = 1 / (1 + (own.T[:, :, None] - near.T[:, None]).square().sum(0))
        apartness = (alike.sum(1) / alike.diagonal()).log()
        some = slice(min(DECODED, len(images)))
        drawn = codes.loc.detach() + codes.scale * noise
        log_likelihood = self.likelihood(self.decoder(drawn[some]).float(), neighbours[some])
        kl = codes.kl()[some]
        total = elbo(log_likelihood, kl, beta=self.kl_weight).loss + WEIGHT * apartness.mean()
        return Loss(total, log_likelihood=log_likelihood, appearance_kl=kl, apartness=apartness)
