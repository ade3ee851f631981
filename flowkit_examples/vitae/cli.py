"""``flowkit-vitae``: its subcommands, and those that score and encode."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from flowkit_examples import files
from flowkit_examples.command import Commands, run_command
from flowkit_examples.data.split import by_name, by_position
from flowkit_examples.vitae.drawing import Canonicalize, Sample, Swap
from flowkit_examples.vitae.evaluation import encode_all, evaluate
from flowkit_examples.vitae.opened import OnImages
from flowkit_examples.vitae.training import VITAE


@dataclass(frozen=True, kw_only=True)
class Evaluate(OnImages):
    """Score a run, and write its report again.

    Example: flowkit-vitae evaluate runs/faces --labels labels.csv
    """

    labels: str | None = None
    """A table of file names and factors, or folders. None: the run's, if it had any."""
    out: Path | None = None
    """A folder for the report. None: the run folder for its own data; else only print."""

    def run(self) -> None:
        if self.out is not None:
            self.check_folder(self.out)
        data, own = self.read(self.data, labelled=True), self.is_own(self.data)
        if data.images and own:
            data = data.divided(self.stored.stored_split(data.names) or by_position(data.names))
        elif data.images:
            data = data.divided(by_name(data.names, seed=0, validation=0))
        out = self.out or (self.folder if own else None)
        VITAE.publish(self.stored, self.model, data, evaluate(self.model, data), out)


@dataclass(frozen=True, kw_only=True)
class Encode(OnImages):
    """Write each image's name with its appearance and perspective codes.

    Example: flowkit-vitae encode runs/faces --data photos --out codes.npz
    """

    out: Path = Path("codes.npz")
    """An .npz of names, appearance and perspective, or a .csv with a row for each image."""

    def run(self) -> None:
        files.check_output(self.out, self.overwrite, (".npz", ".csv"))
        data = self.read(self.data)
        self.spare_inputs(self.data, data, [self.out])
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
