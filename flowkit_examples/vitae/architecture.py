"""A model from a few plain settings, which a run folder can store."""

import bisect
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from flowkit import spatial
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.baselines import DIPVAE, VAE, BetaTCVAE, BetaVAE
from flowkit_examples.vitae.model import ConditionalVITAE, UnconditionalVITAE
from flowkit_examples.vitae.networks import Convolutional, Dense, Networks

APPLICATION = "vitae"

ModelName = Literal["c-vitae", "u-vitae", "vae", "beta-vae", "beta-tcvae", "dip-vae"]
TransformName = Literal["expm", "decomposed", "matrix", "cpab"]
NetworkName = Literal["mlp", "conv"]

VITAES = {"c-vitae": ConditionalVITAE, "u-vitae": UnconditionalVITAE}
BASELINES = {"vae": VAE, "beta-vae": BetaVAE, "beta-tcvae": BetaTCVAE, "dip-vae": DIPVAE}
NETWORKS: dict[str, type[Networks]] = {"mlp": Dense, "conv": Convolutional}
AFFINE = {
    "expm": spatial.AffineExpm,
    "decomposed": spatial.AffineDecomposed,
    "matrix": spatial.AffineMatrix,
}


@dataclass(frozen=True)
class Architecture:
    """Everything that decides a model's layers. ``shape`` is the images' ``(C, H, W)``."""

    shape: tuple[int, int, int]
    model: ModelName = "c-vitae"
    transform: TransformName = "expm"
    networks: NetworkName = "mlp"
    appearance: int = 2
    perspective: int = 4
    cells: tuple[int, int] = (2, 4)
    stiffness: float = 0.0

    def build(self) -> Autoencoder:
        """Make the model. A baseline is widened until it has as many parameters as VITAE."""
        family = self._family()
        if self.model in VITAES:
            return self._vitae(self.model, family)
        widths = [step / 128 for step in range(128, 2048)]
        with torch.device("meta"):
            target = count_parameters(self._vitae("c-vitae", family))

            def excess(width: float) -> int:
                return count_parameters(self._vae(width)) - target

            above = bisect.bisect_left(widths, 0, lo=1, key=excess)
            width = min(widths[above - 1 : above + 1], key=lambda width: abs(excess(width)))
        return self._vae(width)

    def _family(self) -> spatial.Family:
        if self.transform == "cpab":
            return spatial.CPAB(cells=self.cells)
        return AFFINE[self.transform](shape=self.shape[1:])

    def _vitae(self, name: str, family: spatial.Family) -> Autoencoder:
        networks = NETWORKS[self.networks](self.shape)
        return VITAES[name](networks, family, self.appearance, self.perspective, self.stiffness)

    def _vae(self, width: float) -> Autoencoder:
        networks = NETWORKS[self.networks](self.shape, width)
        return BASELINES[self.model](networks, self.appearance, self.perspective)


def load(run_folder: str | Path) -> Autoencoder:
    """Return the model of a finished ``flowkit-vitae train``, on the CPU and in eval mode.

    ``model.encode(images)`` takes floats in [0, 1] of shape ``(B, *model.shape)`` to the appearance
    and perspective codes, and ``model.decode(appearance, perspective)`` takes them back.

    Raises:
        ValueError: If the folder is damaged, unfinished or from a newer flowkit.

    Example:
        >>> model = load(vitae_run)
        >>> appearance, perspective = model.encode(torch.rand(3, *model.shape))
        >>> model.decode(appearance, perspective.flip(0)).shape
        torch.Size([3, 1, 16, 16])
    """
    folder = RunFolder(run_folder, APPLICATION)
    return folder.load_model(lambda settings: from_stored(Architecture, settings).build())


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
