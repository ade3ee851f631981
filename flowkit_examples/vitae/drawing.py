"""The subcommands that write pictures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.command import OnRun
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import require_positive
from flowkit_examples.training.pictures import save_animation, save_image
from flowkit_examples.vitae import views
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.model import UnconditionalVITAE
from flowkit_examples.vitae.opened import OnImages
from flowkit_examples.vitae.originals import Original
from flowkit_examples.vitae.training import VITAE

STILLS, ANIMATIONS = (".png", ".jpg", ".jpeg"), (".gif", ".mp4")
# A sheet of real pixels gives up detail to stay under the first count. None may pass the second.
DETAILED_SHEET_VALUES, MAX_SHEET_VALUES = 2**25, 2**28
FPS = 12
TRANSFORMS = "transforms.csv"


@dataclass(frozen=True, kw_only=True)
class Swap(OnImages):
    """Show images in other images' perspectives: one file at its own size, or several in a grid.

    Example: flowkit-vitae swap runs/faces --data a.jpg --perspective b.jpg --out swap.png
    """

    perspective: str | None = None
    """The images that give the columns their perspectives. None: those of --data."""
    decoded: bool = False
    """Draw what the codes decode to, as for a baseline or a built-in set, not the files' pixels."""
    count: int = 6
    """The most rows and columns. Files are taken at even steps through their names."""
    out: Path = Path("swap.png")
    """A .png or .jpg; or a .gif or .mp4, in which each image moves to its new perspective."""

    def run(self) -> None:
        require_positive(self, "count")
        files.check_output(self.out, self.overwrite, STILLS + ANIMATIONS)
        model = self.model
        _check_sheet(self.out, model, (self.count + 1) ** 2)
        donors = [self._donors(self.data)]
        donors.append(self._donors(self.perspective) if self.perspective else donors[0])
        rows, columns = (torch.cat(list(d.batches(at))).to(self.target) for d, at in donors)
        if self.decoded or not donors[0][0].images or not isinstance(model, UnconditionalVITAE):
            _save(self.out, lambda phase: views.swaps(model, rows, columns, _share(phase)))
            return
        own, wanted = model.encode(rows)[1], model.encode(columns)[1]
        if len(rows) == len(columns) == 1 and self.out.suffix.lower() in STILLS:
            picture = Original.of(donors[0][0], int(donors[0][1]), self.target)
            swapped = picture.moved(model.transform(wanted) @ model.transform(own).inv)
            _save(self.out, lambda _: swapped[0])
            return
        values = _sheet_values(self.out, model, (len(rows) + 1) * (len(columns) + 1))
        most = max(1, math.sqrt(DETAILED_SHEET_VALUES / values))
        left, top = (
            [Original.of(data, row, self.target).shrunk(most) for row in at.tolist()]
            for data, at in donors
        )
        _save(self.out, lambda at: views.real_swaps(model, left, top, own, wanted, _share(at)))

    def _donors(self, source: str | None) -> tuple[ImageSet, Tensor]:
        data = self.read(source)
        self.spare_inputs(source, data, [self.out])
        return data, data.spread(self.count) if data.images else data.split.test[: self.count]


@dataclass(frozen=True, kw_only=True)
class Sample(OnRun):
    """Draw new images from the prior.

    Example: flowkit-vitae sample runs/faces --count 32 --out samples.png
    """

    application = VITAE

    count: int = 32
    """The number of images."""
    seed: int = 0
    """Decides the draws."""
    out: Path = Path("samples.png")
    """A .png or .jpg; or a .gif or .mp4, in which each image goes through perspectives."""

    def run(self) -> None:
        require_positive(self, "count")
        require_positive(self, "seed", or_zero=True)
        files.check_output(self.out, self.overwrite, STILLS + ANIMATIONS)
        model = self.model
        _check_sheet(self.out, model, self.count)
        _save(self.out, lambda phase: views.samples(model, self.count, self.seed % 2**64, phase))


@dataclass(frozen=True, kw_only=True)
class Canonicalize(OnImages):
    """Write images with their perspective undone, and the transform of each.

    Example: flowkit-vitae canonicalize runs/faces --data photos --out aligned
    """

    scale: int | None = None
    """Write the model's frame, at this many times its size. None: each whole picture at its own
    size in a folder, and 1 in an .npz."""
    out: Path = Path("canonical")
    """A folder, for a PNG of each image and transforms.csv; or an .npz, for names, uint8
    (N, H, W, C) images, matrices and perspective."""

    def run(self) -> None:
        require_positive(self, "scale")
        to_folder = self.out.suffix.lower() not in (".npz", ".npy", *STILLS, *ANIMATIONS)
        if to_folder:
            self.check_folder(self.out)
        else:
            files.check_output(self.out, self.overwrite, (".npz",))
        if not isinstance(model := self.model, UnconditionalVITAE):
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
        outputs = [self.out / name for name in names] if to_folder else [self.out]
        self.spare_inputs(self.data, data, outputs)
        whole, rows = to_folder and not self.scale, torch.arange(data.count)
        kept, found = [], []
        for some in rows.split(1) if whole else framed.chunks(rows):
            codes = model.encode(data.read(some).to(self.target))[1]
            undo = model.transform(codes).inv
            if whole:
                picture = Original.of(data, int(some), self.target)
            else:
                picture = Original.filling(framed.read(some).to(self.target), model.shape[1:])
            images = picture.moved(undo, mode="cubic" if whole else "linear").cpu()
            found.append((*picture.matrices(undo), codes.cpu()))
            if to_folder:
                for row, image in zip(some.tolist(), images, strict=True):
                    save_image(outputs[row], image)
            else:
                kept.append((255 * images).round().byte().permute(0, 2, 3, 1))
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
    frames = views.FRAMES if path.suffix.lower() in ANIMATIONS else 1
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
        frames = [draw(frame / views.FRAMES).cpu() for frame in range(views.FRAMES)]
        save_animation(path, torch.stack(frames), FPS)
    print(f"Wrote {path}")
