"""The subcommands that use a finished run."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Positional

from flowkit.spatial import warp
from flowkit_examples import files
from flowkit_examples.data.listing import existing
from flowkit_examples.errors import InputError
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored, require_positive
from flowkit_examples.training.pictures import save_animation, save_image
from flowkit_examples.training.processes import choose_device
from flowkit_examples.vitae import views
from flowkit_examples.vitae.architecture import APPLICATION, load
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.datasets import ImageSet
from flowkit_examples.vitae.evaluation import encode_all, evaluate
from flowkit_examples.vitae.model import UnconditionalVITAE
from flowkit_examples.vitae.report import as_text, write_report
from flowkit_examples.vitae.sources import BUILT_IN, Crop, Reading, open_images
from flowkit_examples.vitae.training import Options

STILLS, ANIMATIONS = (".png", ".jpg", ".jpeg"), (".gif", ".mp4")
MAX_SHEET_VALUES = 2**28
FPS = 12


@dataclass(frozen=True, kw_only=True)
class _OnRun:
    folder: Positional[Path]
    """The run folder that train wrote."""
    device: str = "cpu"
    """A PyTorch device, such as cpu or cuda."""
    overwrite: bool = False
    """Replace --out if it exists."""

    def model(self) -> Autoencoder:
        return load(self.folder).to(choose_device(self.device))


@dataclass(frozen=True, kw_only=True)
class _OnImages(_OnRun):
    data: str | None = None
    """A built-in name or a path; images are brought to the model's size. None: the run's data."""
    crop: Crop | None = None
    """How an image of another shape is made to fit. None: as in training."""
    layout: str | None = None
    """The axes of an array, such as NHWC. None: inferred, or as in training."""
    skip_damaged: bool = False
    """Leave out damaged files, and name them, instead of stopping."""

    def trained(self) -> Options:
        run = RunFolder(self.folder, APPLICATION)
        with run.reading("config.json"):
            return from_stored(Options, run.config()["options"])

    def source(self) -> str:
        return self.trained().data if self.data is None else self.data

    def is_own(self, source: str) -> bool:
        """Tell whether these are the images that the run was trained on."""
        own = self.trained().data
        return source == own or Path(source).resolve() == Path(own)

    def open(
        self, model: Autoencoder, source: str, labels: Path | None = None, scale: int = 1
    ) -> ImageSet:
        trained = self.trained()
        before = trained if self.is_own(source) else Reading()
        reading = Reading(
            size=(scale * model.shape[1], scale * model.shape[2]),
            channels=1 if model.shape[0] == 1 else 3,
            crop=self.crop or trained.crop,
            layout=self.layout or before.layout,
            skip_damaged=self.skip_damaged or before.skip_damaged,
        )
        if before is trained and scale == 1:
            # Asking as training did finds the images in the cache, already decoded.
            asked = dataclasses.replace(reading, size=trained.size, channels=trained.channels)
            if (data := open_images(source, asked, labels)).shape == model.shape:
                return data
        return open_images(source, reading, labels)

    def spare_inputs(self, source: str, data: ImageSet, outputs: list[Path]) -> None:
        """Refuse, even with --overwrite, to write over the images that are being read."""
        if source in BUILT_IN:
            return
        path = existing(source)
        inputs = {path.resolve(), *((path / name).resolve() for name in data.names or ())}
        for output in outputs:
            if output.exists() and output.resolve() in inputs:
                raise InputError(f"{output} is one of the inputs; choose another --out")


@dataclass(frozen=True, kw_only=True)
class Evaluate(_OnImages):
    """Score a run, and write its report again.

    Example: flowkit-vitae evaluate runs/faces --labels labels.csv
    """

    labels: Path | None = None
    """A CSV of file names and factors, to score each code on. None: the run's, if it had one."""
    out: Path | None = None
    """A folder for the report. None: the run folder for its own data; else only print."""

    def run(self) -> None:
        model, source = self.model(), self.source()
        own = self.is_own(source)
        if self.out is not None:
            _check_folder(self.out, self.overwrite)
        data = self.open(model, source, self.labels or (self.trained().labels if own else None))
        scores = evaluate(model, data)
        print(as_text(scores))
        if out := self.out or (self.folder if own else None):
            write_report(out, self.folder, model, data, source, scores)
            print(f"\nwrote {out / 'report.html'}")


@dataclass(frozen=True, kw_only=True)
class Encode(_OnImages):
    """Write each image's name with its appearance and perspective codes.

    Example: flowkit-vitae encode runs/faces --data photos --out codes.npz
    """

    out: Path = Path("codes.npz")
    """An .npz of names, appearance and perspective, or a .csv with a row for each image."""

    def run(self) -> None:
        files.check_output(self.out, self.overwrite, (".npz", ".csv"))
        model, source = self.model(), self.source()
        data = self.open(model, source)
        self.spare_inputs(source, data, [self.out])
        codes = encode_all(model, map(data.read, data.chunks(torch.arange(data.count))))
        parts = dict(
            zip(("appearance", "perspective"), np.hsplit(codes, [model.sizes[0]]), strict=True)
        )
        if self.out.suffix.lower() == ".npz":
            files.write_npz(self.out, names=_names(data), **parts)
        else:
            header = [f"{name}_{i}" for name, part in parts.items() for i in range(part.shape[1])]
            rows = ([name, *code] for name, code in zip(_names(data), codes, strict=True))
            files.write_csv(self.out, [["name", *header], *rows])
        print(f"wrote the codes of {data.count:,} images to {self.out}")


@dataclass(frozen=True, kw_only=True)
class Swap(_OnImages):
    """Draw a grid of some images' appearances in other images' perspectives.

    Example: flowkit-vitae swap runs/faces --data a.jpg --perspective b.jpg --out swap.png
    """

    perspective: str | None = None
    """The images that give the columns their perspectives. None: those of --data."""
    count: int = 6
    """The most rows and columns. Files are taken at even steps through their names."""
    out: Path = Path("swap.png")
    """A .png or .jpg; or a .gif or .mp4, in which each image moves to its new perspective."""

    @torch.no_grad()
    def run(self) -> None:
        require_positive(self, "count")
        files.check_output(self.out, self.overwrite, STILLS + ANIMATIONS)
        model = self.model()
        _check_sheet(self.out, model, (self.count + 1) ** 2)
        rows = self._donors(model, self.source())
        columns = rows if self.perspective is None else self._donors(model, self.perspective)
        _save(
            self.out,
            lambda phase: views.swaps(
                model, rows, columns, (1 + math.cos(2 * math.pi * phase)) / 2
            ),
        )

    def _donors(self, model: Autoencoder, source: str) -> Tensor:
        data = self.open(model, source)
        self.spare_inputs(source, data, [self.out])
        rows = data.spread(self.count) if data.kind == "files" else data.test[: self.count]
        return torch.cat(list(data.batches(rows))).to(next(model.parameters()).device)


@dataclass(frozen=True, kw_only=True)
class Sample(_OnRun):
    """Draw new images from the prior.

    Example: flowkit-vitae sample runs/faces --count 32 --out samples.png
    """

    count: int = 32
    """The number of images."""
    seed: int = 0
    """Decides the draws."""
    out: Path = Path("samples.png")
    """A .png or .jpg; or a .gif or .mp4, in which each image goes through perspectives."""

    @torch.no_grad()
    def run(self) -> None:
        require_positive(self, "count")
        require_positive(self, "seed", or_zero=True)
        files.check_output(self.out, self.overwrite, STILLS + ANIMATIONS)
        model = self.model()
        _check_sheet(self.out, model, self.count)
        _save(self.out, lambda phase: views.samples(model, self.count, self.seed % 2**64, phase))


@dataclass(frozen=True, kw_only=True)
class Canonicalize(_OnImages):
    """Write images with their perspective undone.

    Example: flowkit-vitae canonicalize runs/faces --data photos --out aligned
    """

    scale: int = 1
    """Write files at this many times the model's size, from the originals' own detail."""
    out: Path = Path("canonical")
    """A folder, for a PNG of each image; or an .npz, for names and uint8 (N, H, W, C) images."""

    @torch.no_grad()
    def run(self) -> None:
        require_positive(self, "scale")
        to_folder = self.out.suffix.lower() not in (".npz", ".npy", *STILLS, *ANIMATIONS)
        if to_folder:
            _check_folder(self.out, self.overwrite)
        else:
            files.check_output(self.out, self.overwrite, (".npz",))
        model, source = self.model(), self.source()
        if not isinstance(model, UnconditionalVITAE):
            raise InputError(
                f"{self.folder} is a {model.title} run, which has no transform to undo; "
                "train with --model c-vitae"
            )
        data = detailed = self.open(model, source)
        if self.scale > 1:
            if data.kind != "files":
                raise InputError(f"{source} has no more detail to give; leave out --scale")
            detailed = self.open(model, source, scale=self.scale)
        outputs = [self.out / name for name in _png_names(data)] if to_folder else [self.out]
        self.spare_inputs(source, data, outputs)
        device, kept = next(model.parameters()).device, []
        for rows in detailed.chunks(torch.arange(data.count)):
            transform = model.transform(model.encode(data.read(rows).to(device))[1])
            images = warp(detailed.read(rows).to(device), transform.inv).cpu()
            if to_folder:
                for row, image in zip(rows.tolist(), images, strict=True):
                    save_image(outputs[row], image)
            else:
                kept.append((255 * images).round().byte().permute(0, 2, 3, 1))
        if kept:
            files.write_npz(self.out, names=_names(data), images=torch.cat(kept).numpy())
        print(f"wrote {data.count:,} images to {self.out}")


def _names(data: ImageSet) -> list[str]:
    return list(data.names or map(str, range(data.count)))


def _png_names(data: ImageSet) -> list[str]:
    """Change each suffix to .png; if two names would then clash, add .png to all instead."""
    names = _names(data)
    stems = [name if name.endswith("]") else name.removesuffix(Path(name).suffix) for name in names]
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return [f"{name}.png" for name in (stems if distinct else names)]


def _check_folder(path: Path, overwrite: bool) -> None:
    if path.is_file():
        raise InputError(f"expected --out to be a folder, but {path} is a file")
    files.check_output(path, overwrite)


def _check_sheet(path: Path, model: Autoencoder, images: int) -> None:
    frames = views.FRAMES if path.suffix.lower() in ANIMATIONS else 1
    if (values := images * frames * math.prod(model.shape)) > MAX_SHEET_VALUES:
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
    print(f"wrote {path}")
