"""The flags of a training run, their defaults for each kind of data, and the run itself."""

import dataclasses
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flowkit_examples.errors import InputError, NotFiniteError
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.options import TrainOptions, require_at_most, require_positive
from flowkit_examples.training.run import Run
from flowkit_examples.vitae.architecture import Architecture, ModelName, NetworkName, TransformName
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.datasets import ImageSet
from flowkit_examples.vitae.sources import BUILT_IN, Reading, open_images

# Dense layers grow with the image. Up to the first count they are the default; past the second
# their weights and Adam's moments would take gigabytes.
MLP_DEFAULT_VALUES, MLP_MAX_VALUES = 64 * 64, 2**18
LIMITS = {"appearance": 256, "perspective": 256, "batch_size": 2**16}
MAX_CELLS = 32
MAX_SIDE = 1024


class Recipe(NamedTuple):
    steps: int
    batch_size: int
    transform: TransformName


RECIPES = {
    "mnist": Recipe(10_000, 128, "expm"),
    "dsprites": Recipe(4_000, 64, "expm"),
    "bodies": Recipe(3_000, 64, "cpab"),
    "files": Recipe(3_000, 32, "expm"),
}


@dataclass(frozen=True, kw_only=True)
class Options(Reading, TrainOptions):
    """What a run learns, and from what."""

    built_in = BUILT_IN
    changeable = (*TrainOptions.changeable, "labels")

    data: str = "bodies"
    """bodies, dsprites or mnist; or a folder of images or IDX files, an .npy or an .npz."""
    labels: Path | None = None
    """A CSV of file names and factors, for the report's scores. Training never sees them."""
    model: ModelName = "c-vitae"
    """VITAE, or one of its baselines."""
    transform: TransformName | None = None
    """The perspective: one of three affine families, or cpab. None: cpab for bodies, else expm."""
    cells: tuple[int, int] = (2, 4)
    """The cells of cpab, across and down."""
    stiffness: float | None = None
    """The price on large warps. None: 0.1 for cpab on your own images, else 0."""
    networks: NetworkName | None = None
    """None: mlp up to 4096 values an image, else conv."""
    appearance: int = 2
    """The dimensions of the appearance code."""
    perspective: int = 4
    """The dimensions of the perspective code."""
    steps: int | None = None
    """None: 10000 for mnist, 4000 for dsprites, else 3000."""
    batch_size: int | None = None
    """Over all processes. None: 128 for mnist, 64 for dsprites and bodies, else 32."""
    learning_rate: float = 1e-3
    """Adam's rate, before it falls to zero over the last 40 percent of the steps."""

    def check(self) -> None:
        require_positive(self, "steps", "learning_rate", *LIMITS)
        require_positive(self, "stiffness", or_zero=True)
        require_at_most(self, LIMITS)
        if not all(1 <= count <= MAX_CELLS for count in self.cells):
            raise InputError(f"expected --cells from 1 to {MAX_CELLS} each, got {self.cells}")
        if self.size is not None and not (len(self.size) in (1, 2) and max(self.size) <= MAX_SIDE):
            raise InputError(
                f"expected --size to be a side, or a height and a width, of at most {MAX_SIDE} "
                f"pixels, got {' '.join(map(str, self.size)) or 'nothing'}"
            )

    def images(self) -> ImageSet:
        return open_images(self.data, self, self.labels)

    def architecture(self, data: ImageSet) -> Architecture:
        values = math.prod(data.shape)
        if min(data.shape[1:]) < 2:
            raise InputError(f"expected images of at least 2×2 pixels, got {data.shape[1:]}")
        if self.networks == "mlp" and values > MLP_MAX_VALUES:
            raise InputError(
                f"expected at most {MLP_MAX_VALUES:,} values an image for mlp, got {values:,}; "
                "use --networks conv or a smaller --size"
            )
        stiffness = 0.1 if (data.kind, self.transform) == ("files", "cpab") else 0.0
        return Architecture(
            data.shape,
            self.model,
            self.transform or RECIPES[data.kind].transform,
            self.networks or ("mlp" if values <= MLP_DEFAULT_VALUES else "conv"),
            self.appearance,
            self.perspective,
            self.cells,
            stiffness if self.stiffness is None else self.stiffness,
        )

    def stage(self, data: ImageSet) -> Stage:
        recipe = RECIPES[data.kind]
        return Stage(
            "model",
            self.steps or recipe.steps,
            self.batch_size or recipe.batch_size,
            self.learning_rate,
            warmup=0.02,
            decay=0.4,
            max_gradient_norm=100.0,
        )


def train(run: Run[Options], data: ImageSet) -> Autoencoder:
    """Train a model on the training split, or go on training it, and save its weights."""
    architecture = run.options.architecture(data)
    model = architecture.build()
    facts = {"kind": data.kind, "images": data.count}
    if data.kind == "files":
        facts["checksum"] = zlib.crc32(data.read(data.spread(16)).numpy().tobytes())
    run.write_config(model=dataclasses.asdict(architecture), data=facts)
    stage = run.options.stage(data)
    try:
        fit(model, data.load_batch, len(data.train), stage, run)
    except InputError:
        raise
    except ValueError as error:
        # A family refuses a singular or overflowing transform before there is a loss to check.
        step = max((row["step"] for row in run.history.get(stage.name, ())), default=0)
        raise NotFiniteError(
            f"the transform broke down after step {step} ({str(error).partition(' in rows')[0]}); "
            "train with a lower --learning-rate"
        ) from error
    if run.is_writer:
        run.save_weights(model)
    return model
