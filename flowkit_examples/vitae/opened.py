"""A finished run's model and images, for the subcommands that use them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from flowkit_examples import files
from flowkit_examples.command import OnData
from flowkit_examples.data.flags import Crop
from flowkit_examples.data.listing import existing
from flowkit_examples.errors import InputError
from flowkit_examples.vitae.data import ImageSet, open_images
from flowkit_examples.vitae.recipe import Recipe
from flowkit_examples.vitae.training import VITAE


@dataclass(frozen=True, kw_only=True)
class OnImages(OnData):
    application = VITAE

    crop: Crop | None = None
    """How an image of another shape is made to fit. None: as in training."""
    layout: str | None = None
    """The axes of an array, such as NHWC. None: inferred, or as in training."""

    def read(self, source: str | None, scale: int = 1, labelled: bool = False) -> ImageSet:
        """Open images at ``scale`` times the model's size."""
        flags, config = self.flags_for(source, "crop"), self.stored.config()
        flags = replace(flags, split=None, labels=flags.labels if labelled else None)
        channels, height, width = self.model.shape
        if self.is_own(source) and scale == 1:
            # Asking as training did finds the images in the cache, already decoded.
            data = open_images(flags, config["model"].get("longest", Recipe.longest))
            if data.shape == self.model.shape:
                return data
        flags = replace(flags, size=(scale * height, scale * width), channels=channels)
        return open_images(flags, whites=config["data"].get("whites"))

    def spare_inputs(self, source: str | None, data: ImageSet, outputs: Iterable[Path]) -> None:
        """Refuse, even with --overwrite, to write over the files that are being read."""
        if data.images is None:
            return
        path = existing(source or self.trained.data)
        inputs = {path.resolve(), *((path / name).resolve() for name in data.names)}
        for output in outputs:
            if output.exists() and output.resolve() in inputs:
                raise InputError(f"{output} is one of the inputs; choose another --out")

    def check_folder(self, path: Path) -> None:
        if path.is_file():
            raise InputError(f"expected --out to be a folder, but {path} is a file")
        files.check_output(path, self.overwrite)
