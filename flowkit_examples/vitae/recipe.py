"""What a run settles of its model and its training, the presets, and the flags of ``train``."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from flowkit import spatial
from flowkit_examples.data.flags import Crop
from flowkit_examples.errors import InputError
from flowkit_examples.training import options
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.baselines import DIPVAE, VAE, BetaTCVAE, BetaVAE
from flowkit_examples.vitae.model import ConditionalVITAE, UnconditionalVITAE
from flowkit_examples.vitae.neighbours import MappedVITAE
from flowkit_examples.vitae.networks import Convolutional, Dense, Networks
from flowkit_examples.vitae.posed import PosedVITAE

BUILT_IN = ("bodies", "hard-bodies", "dsprites", "mnist")

Kind = Literal["files", "bodies", "dsprites", "mnist"]
Preset = Literal["photographs", "map", "paper"]
ModelName = Literal["c-vitae", "u-vitae", "vae", "beta-vae", "beta-tcvae", "dip-vae"]
TransformName = Literal["expm", "decomposed", "matrix", "cpab"]
NetworkName = Literal["mlp", "conv"]
Likelihood = Literal["bernoulli", "gaussian"]

_BASELINES = {"vae": VAE, "beta-vae": BetaVAE, "beta-tcvae": BetaTCVAE, "dip-vae": DIPVAE}
_AFFINE = {
    "expm": spatial.AffineExpm,
    "decomposed": spatial.AffineDecomposed,
    "matrix": spatial.AffineMatrix,
}
# Dense layers grow with the image. Up to the first count they are the default; past the second
# their weights and Adam's moments would take gigabytes.
_MLP_DEFAULT_VALUES, _MLP_MAX_VALUES = 64 * 64, 2**18
_LIMITS = {"appearance": 256, "perspective": 256, "batch_size": 2**16, "width": 8}
_MAX_CELLS, _MAX_SIDE = 32, 1024


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A run stores all of it. Each default is what a run of format 1 meant, so none may change.

    The fields that have a flag are described there, in :class:`Train`.
    """

    shape: tuple[int, int, int] = (0, 0, 0)
    """The images' ``(C, H, W)``, once they are read."""
    longest: int = 256
    """The side that a user's images are scaled down to, if no size is asked for."""
    model: ModelName = "c-vitae"
    posed: bool = False
    """Whether C-VITAE is a :class:`PosedVITAE`."""
    transform: TransformName = "expm"
    cells: tuple[int, int] = (2, 4)
    stiffness: float = 0.0
    networks: NetworkName = "mlp"
    width: float = 1.0
    appearance: int = 2
    perspective: int = 4
    likelihood: Likelihood = "bernoulli"
    appearance_kl: float = 1.0
    perspective_kl: float = 1.0
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float = 1e-3
    map_steps: int = 0
    validation: float = 0.0
    """The share of a user's training images that is set aside, to choose the best weights."""

    def build(self) -> Autoencoder:
        """Make the model. A baseline is widened until it has as many parameters as VITAE."""
        family = self._family()
        if self.model not in _BASELINES:
            return self._vitae(family)
        widths = [self.width * step / 128 for step in range(128, 2048)]
        with torch.device("meta"):
            target = count_parameters(self._vitae(family))

            def excess(width: float) -> int:
                return count_parameters(self._vae(width)) - target

            above = bisect.bisect_left(widths, 0, lo=1, key=excess)
            width = min(widths[above - 1 : above + 1], key=lambda width: abs(excess(width)))
        return self._vae(width)

    def _family(self) -> spatial.Family:
        if self.transform == "cpab":
            return spatial.CPAB(cells=self.cells)
        return _AFFINE[self.transform](shape=self.shape[1:])

    def _networks(self, width: float) -> Networks:
        return (Dense if self.networks == "mlp" else Convolutional)(self.shape, width)

    def _vitae(self, family: spatial.Family) -> Autoencoder:
        conditional = (
            PosedVITAE if self.posed else MappedVITAE if self.map_steps else ConditionalVITAE
        )
        return (UnconditionalVITAE if self.model == "u-vitae" else conditional)(
            self._networks(self.width),
            family,
            self.appearance,
            self.perspective,
            self.stiffness,
            gaussian=self.likelihood == "gaussian",
            kl_weights=(self.appearance_kl, self.perspective_kl),
        )

    def _vae(self, width: float) -> Autoencoder:
        sizes, gaussian = (self.appearance, self.perspective), self.likelihood == "gaussian"
        return _BASELINES[self.model](self._networks(width), *sizes, gaussian=gaussian)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


PRESETS: dict[Preset, Recipe] = {
    # A few hundred photographs cannot teach a decoder their detail, so the pose must not need it.
    "photographs": Recipe(
        longest=64,
        posed=True,
        transform="cpab",
        stiffness=10.0,
        networks="conv",
        appearance=32,
        perspective=6,
        likelihood="gaussian",
        steps=1500,
        batch_size=16,
        learning_rate=2e-3,
        validation=0.1,
    ),
    # The ELBO learns the alignment soon, and never learns to keep like images together.
    "map": Recipe(width=0.5, steps=800, batch_size=128, learning_rate=2e-3, map_steps=1200),
    "paper": Recipe(),
}
# The paper trains each of its sets in its own way.
PAPER: dict[Kind, Recipe] = {
    "mnist": Recipe(steps=10_000, batch_size=128),
    "dsprites": Recipe(steps=4_000, batch_size=64),
    "bodies": Recipe(steps=3_000, batch_size=64, transform="cpab"),
    "files": Recipe(steps=3_000, batch_size=32),
}
_USUAL_PRESETS: dict[Kind, Preset] = {"files": "photographs", "mnist": "map"}


@dataclass(frozen=True, kw_only=True)
class Train(options.TrainOptions):
    """Learn an appearance code and a perspective code for images, and write a report.

    Example: flowkit-vitae train --data photos --out runs/faces
    """

    built_in = BUILT_IN

    data: str = "bodies"
    """bodies, hard-bodies, dsprites or mnist; or a folder of images or IDX files, or an array."""
    labels: str | None = None
    """A table of file names and factors, or folders, for the scores. Training never sees them."""
    size: tuple[int, ...] | None = None
    """A side, or a height and a width. None: the commonest size, scaled down to 64 pixels a side
    for photographs, and to 256 in the other presets."""
    channels: Literal[1, 3] | None = None
    """None: 1 if no image has any colour."""
    crop: Crop = "center"
    """For an image of another shape: keep its middle, add black bars, or distort it. With none the
    commonest shape is kept, and --size is its longer side."""
    layout: str | None = None
    """The axes of an array, such as NHWC. None: inferred."""
    preset: Preset | None = None
    """The recipe: for photographs, for a 2-D map of thousands of small images, or the paper's. It
    gives each flag below that is left at None. None: photographs for your own images, map for
    mnist, else paper."""
    model: ModelName = "c-vitae"
    """VITAE, or one of its baselines."""
    transform: TransformName | None = None
    """One of three affine families, or cpab. For photographs it adds to a shift, turn and zoom."""
    cells: tuple[int, int] = (2, 4)
    """The cells of cpab, across and down."""
    stiffness: float | None = None
    """The price on large warps of --transform."""
    networks: NetworkName | None = None
    """None: conv for photographs and for images of over 4096 values, else mlp."""
    width: float | None = None
    """Scales every layer of the encoders and the decoder."""
    appearance: int | None = None
    """The dimensions of the appearance code."""
    perspective: int | None = None
    """The dimensions of the perspective code."""
    likelihood: Likelihood | None = None
    """That of a pixel. The Gaussian's scale is learned."""
    appearance_kl: float | None = None
    """The weight of the appearance code's KL term in VITAE."""
    perspective_kl: float | None = None
    """That of the perspective code's."""
    steps: int | None = None
    """The steps of the whole model."""
    batch_size: int | None = None
    """The images in one of them, over all processes."""
    learning_rate: float | None = None
    """Adam's rate, before it falls to zero over the last 40 percent of the steps."""
    map_steps: int | None = None
    """Further steps that draw C-VITAE's appearance codes of like images together."""

    def check(self) -> None:
        weights = ("appearance_kl", "perspective_kl")
        options.require_positive(self, "steps", "learning_rate", *_LIMITS)
        options.require_positive(self, "stiffness", "map_steps", *weights, or_zero=True)
        options.require_at_most(self, _LIMITS)
        if (self.width or 1) < 1 / 16:
            raise InputError(f"expected --width to be at least 0.0625, got {self.width}")
        if not all(1 <= count <= _MAX_CELLS for count in self.cells):
            raise InputError(f"expected --cells from 1 to {_MAX_CELLS} each, got {self.cells}")
        if self.size is not None and (len(self.size) not in (1, 2) or max(self.size) > _MAX_SIDE):
            raise InputError(
                f"expected --size to be a side, or a height and a width, of at most {_MAX_SIDE} "
                f"pixels, got {' '.join(map(str, self.size)) or 'nothing'}"
            )
        for name in weights if self.model in _BASELINES else ():
            if getattr(self, name) is not None:
                raise InputError(f"expected {options.flag(name)} only with a VITAE; leave it out")

    def chosen_preset(self, kind: Kind) -> Recipe:
        name = self.preset or _USUAL_PRESETS.get(kind, "paper")
        return PAPER[kind] if name == "paper" else PRESETS[name]

    def recipe(self, kind: Kind, shape: tuple[int, int, int]) -> Recipe:
        """The preset, fitted to these images, with every flag that was given."""
        preset, values = self.chosen_preset(kind), math.prod(shape)
        fitted: dict[str, Any] = {"shape": shape}
        if values > _MLP_DEFAULT_VALUES:
            fitted["networks"] = "conv"
        if self.model != "c-vitae":
            fitted["map_steps"] = 0
            if preset.posed:
                preset = replace(preset, posed=False, transform="expm", stiffness=0.0)
        if (kind, self.transform, preset.posed) == ("files", "cpab", False):
            fitted["stiffness"] = 0.1
        recipe = options.overridden(replace(preset, **fitted), self)
        if min(shape[1:]) < 2:
            raise InputError(f"expected images of at least 2×2 pixels, got {shape[1:]}")
        if recipe.networks == "mlp" and values > _MLP_MAX_VALUES:
            raise InputError(
                f"expected at most {_MLP_MAX_VALUES:,} values an image for mlp, got {values:,}; "
                "use --networks conv or a smaller --size"
            )
        if recipe.map_steps and (recipe.posed or recipe.model != "c-vitae"):
            raise InputError("expected --map-steps only with c-vitae in --preset map or paper")
        return recipe
