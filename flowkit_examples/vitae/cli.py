"""``flowkit-vitae``: the subcommands that use a finished run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.command import Commands, OnData, OnRun, run_command
from flowkit_examples.data.flags import Crop
from flowkit_examples.data.split import Split, by_name, by_position
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import Count, Whole
from flowkit_examples.training.pictures import save_animation, save_image
from flowkit_examples.vitae import plots
from flowkit_examples.vitae.data import ImageSet, open_images
from flowkit_examples.vitae.full_resolution import Original
from flowkit_examples.vitae.models.base import Autoencoder, Warping
from flowkit_examples.vitae.scoring import encode_all, evaluate
from flowkit_examples.vitae.training import VITAE

STILLS, ANIMATIONS = (".png", ".jpg", ".jpeg"), (".gif", ".mp4")
# A sheet of real pixels gives up detail to stay under the first count. None may pass the second.
DETAILED_SHEET_VALUES, MAX_SHEET_VALUES = 2**25, 2**28
FPS = 12
TRANSFORMS = "transforms.csv"


@dataclass(frozen=True, kw_only=True)
class OnImages(OnData):
    application = VITAE
    inputs = ("data", "labels", "perspective")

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
            data = open_images(flags, config["model"]["longest"])
            if data.shape == self.model.shape:
                return data
        flags = replace(flags, size=(scale * height, scale * width), channels=channels)
        return open_images(flags, whites=config["data"].get("whites"))

    def check_folder(self, path: Path) -> None:
        if path.is_file():
            raise InputError(f"expected --out to be a folder, but {path} is a file")
        self.check_output(path)


@dataclass(frozen=True, kw_only=True)
class Evaluate(OnImages):
    """Score a run on images that its training never saw.

    Example: flowkit-vitae evaluate runs/faces --labels labels.csv
    """

    labels: str | None = None
    """A table of file names and factors, or folders. None: the run's, if it had any."""
    out: Path | None = None
    """A folder for the scores and the report. None: only print the scores."""

    def run(self) -> None:
        if self.out is not None:
            self.check_folder(self.out)
        data = self.read(self.data, labelled=True)
        if data.images:
            data = data.divided(self._sides(data.names, data.images.contents))
        VITAE.publish(self.stored, self.model, data, evaluate(self.model, data), self.out)

    def _sides(self, names: Sequence[str], contents: Sequence[int]) -> Split:
        own, trained = self.is_own(self.data), self.stored.config()["data"]["images"]
        if not self.stored.sides() and (own or len(names) == trained):
            return by_position(names)  # A run that stored no split drew it so.
        if own and (split := self.stored.stored_split(names)):
            return split
        split = self.stored.unseen_split(names, contents)
        # Factors are predicted from images whose factors are known, so those need a side too.
        needs_known = self.labels and not len(split.train) + len(split.validation)
        return by_name(names, seed=0, validation=0, contents=contents) if needs_known else split


@dataclass(frozen=True, kw_only=True)
class Encode(OnImages):
    """Write each image's name with its appearance and perspective codes.

    Example: flowkit-vitae encode runs/faces --data photos --out codes.npz
    """

    out: Path = Path("codes.npz")
    """An .npz of names, appearance and perspective, or a .csv with a row for each image."""

    def run(self) -> None:
        self.check_output(self.out, (".npz", ".csv"))
        data = self.read(self.data)
        codes = encode_all(self.model, map(data.read, data.chunks(torch.arange(data.count))))
        appearance, perspective = np.hsplit(codes, [self.model.sizes[0]])
        parts = {"appearance": appearance, "perspective": perspective}
        if self.out.suffix.lower() == ".npz":
            files.write_npz(self.out, names=data.names, **parts)
        else:
            header = [f"{name}_{i}" for name, part in parts.items() for i in range(part.shape[1])]
            rows = ([name, *code] for name, code in zip(data.names, codes, strict=True))
            files.write_csv(self.out, [["name", *header], *rows])
        print(f"Wrote the codes of {data.count:,} images to {self.out}")


@dataclass(frozen=True, kw_only=True)
class Swap(OnImages):
    """Show images in other images' perspectives: one file at its own size, or several in a grid.

    Example: flowkit-vitae swap runs/faces --data a.jpg --perspective b.jpg --out swap.png
    """

    perspective: str | None = None
    """The images that give the columns their perspectives. None: those of --data."""
    decoded: bool = False
    """Draw what the codes decode to, as for a baseline or a built-in set, not the files' pixels."""
    count: Count = 6
    """The most rows and columns. Files are taken at even steps through their names."""
    out: Path = Path("swap.png")
    """A .png or .jpg; or a .gif or .mp4, in which each image moves to its new perspective."""

    def run(self) -> None:
        self.check_output(self.out, STILLS + ANIMATIONS)
        model = self.model
        _check_sheet(self.out, model, (self.count + 1) ** 2)
        donors = [self._donors(self.data)]
        donors.append(self._donors(self.perspective) if self.perspective else donors[0])
        rows, columns = (torch.cat(list(d.batches(at))).to(self.target) for d, at in donors)
        if self.decoded or not donors[0][0].images or not isinstance(model, Warping):
            _save(self.out, lambda phase: plots.swaps(model, rows, columns, _share(phase)))
            return
        own, wanted = model.encode(rows)[1], model.encode(columns)[1]
        if len(rows) == len(columns) == 1 and self.out.suffix.lower() in STILLS:
            picture = Original.of(donors[0][0], int(donors[0][1]))
            transform = model.transform(wanted) @ model.transform(own).inv
            save_image(self.out, picture.moved(transform)[0])
            print(f"Wrote {self.out}")
            return
        values = _sheet_values(self.out, model, (len(rows) + 1) * (len(columns) + 1))
        most = max(1, math.sqrt(DETAILED_SHEET_VALUES / values))
        left, top = (
            [Original.of(data, row).shrunk(most) for row in at.tolist()] for data, at in donors
        )
        _save(self.out, lambda at: plots.real_swaps(model, left, top, own, wanted, _share(at)))

    def _donors(self, source: str | None) -> tuple[ImageSet, Tensor]:
        data = self.read(source)
        return data, data.spread(self.count) if data.images else data.split.test[: self.count]


@dataclass(frozen=True, kw_only=True)
class Sample(OnRun):
    """Draw new images from the prior.

    Example: flowkit-vitae sample runs/faces --count 32 --out samples.png
    """

    application = VITAE

    count: Count = 32
    """The number of images."""
    seed: Whole = 0
    """Decides the draws."""
    out: Path = Path("samples.png")
    """A .png or .jpg; or a .gif or .mp4, in which each image goes through perspectives."""

    def run(self) -> None:
        self.check_output(self.out, STILLS + ANIMATIONS)
        model = self.model
        _check_sheet(self.out, model, self.count)
        _save(self.out, lambda phase: plots.samples(model, self.count, self.seed % 2**64, phase))


@dataclass(frozen=True, kw_only=True)
class Canonicalize(OnImages):
    """Write images with their perspective undone, and the transform of each.

    Example: flowkit-vitae canonicalize runs/faces --data photos --out aligned
    """

    scale: Count | None = None
    """Write the model's frame, at this many times its size. None: each whole picture at its own
    size in a folder, and 1 in an .npz."""
    out: Path = Path("canonical")
    """A folder, for a PNG of each image and transforms.csv; or an .npz, for names, uint8
    (N, H, W, C) images, matrices and perspective."""

    def run(self) -> None:
        to_folder = self.out.suffix.lower() not in (".npz", ".npy", *STILLS, *ANIMATIONS)
        if to_folder:
            self.check_folder(self.out)
        else:
            self.check_output(self.out, (".npz",))
        if not isinstance(model := self.model, Warping):
            raise InputError(
                f"{self.folder} is a {model.title} run, which has no transform to undo; "
                "train with --model c-vitae"
            )
        data = framed = self.read(self.data)
        if self.scale and self.scale > 1:
            if data.images is None:
                raise InputError(f"{data.name} has no more detail to give; leave out --scale")
            framed = self.read(self.data, self.scale)
        names = _png_names(data.names)
        for name in (*names, TRANSFORMS) if to_folder and self.overwrite else ():
            self.check_output(self.out / name)
        whole, rows = to_folder and not self.scale, torch.arange(data.count)
        kept, found = [], []
        for some in rows.split(1) if whole else framed.chunks(rows):
            codes = model.encode(data.read(some).to(self.target))[1]
            undo = model.transform(codes).inv
            if whole:
                picture = Original.of(data, int(some))
            else:
                picture = Original.filling(framed.read(some), model.shape[1:])
            images = picture.moved(undo, mode="cubic" if whole else "linear")
            found.append((*picture.matrices(undo), codes.cpu()))
            if to_folder:
                for row, image in zip(some.tolist(), images, strict=True):
                    save_image(self.out / names[row], image)
            else:
                kept.append(images.permute(0, 2, 3, 1))
        matrices, bends, codes = map(torch.cat, zip(*found, strict=True))
        if to_folder:
            header = ["name", "output", "xx", "xy", "x", "yx", "yy", "y", "bend"]
            header += [f"perspective_{i}" for i in range(codes.shape[1])]
            numbers = torch.cat([matrices.flatten(1), bends[:, None], codes], 1).round(decimals=6)
            table = zip(data.names, names, *numbers.T.tolist(), strict=True)
            files.write_csv(self.out / TRANSFORMS, [header, *table])
        else:
            arrays = {"images": torch.cat(kept), "matrices": matrices, "perspective": codes}
            files.write_npz(self.out, names=data.names, **arrays)
        print(f"Wrote {data.count:,} images and their transforms to {self.out}")


def _png_names(names: Sequence[str]) -> list[str]:
    """Change each suffix to .png; if two names would then clash, add .png to all instead."""
    stems = [name if name.endswith("]") else name.removesuffix(Path(name).suffix) for name in names]
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return [f"{name}.png" for name in (stems if distinct else names)]


def _share(phase: float) -> float:
    return (1 + math.cos(2 * math.pi * phase)) / 2


def _sheet_values(path: Path, model: Autoencoder, images: int) -> int:
    frames = plots.FRAMES if path.suffix.lower() in ANIMATIONS else 1
    return images * frames * math.prod(model.shape)


def _check_sheet(path: Path, model: Autoencoder, images: int) -> None:
    if (values := _sheet_values(path, model, images)) > MAX_SHEET_VALUES:
        raise InputError(
            f"expected at most {MAX_SHEET_VALUES:,} values in {path}, but it would have "
            f"{values:,}; lower --count"
        )


def _save(path: Path, draw: Callable[[float], Tensor]) -> None:
    """Write the picture at phase 0, or an animation that takes the phase once around."""
    if path.suffix.lower() in STILLS:
        save_image(path, draw(0.0))
    else:
        frames = [draw(frame / plots.FRAMES).cpu() for frame in range(plots.FRAMES)]
        save_animation(path, torch.stack(frames), FPS)
    print(f"Wrote {path}")


COMMANDS: Commands = {
    "train": VITAE,
    "evaluate": Evaluate,
    "encode": Encode,
    "swap": Swap,
    "sample": Sample,
    "canonicalize": Canonicalize,
}


def main(argv: Sequence[str] | None = None) -> None:
    description = "Separate what images show (appearance) from how they show it (perspective)."
    run_command("flowkit-vitae", description, COMMANDS, argv)
