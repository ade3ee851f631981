"""``flowkit-video``: the subcommands that use a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tyro.conf import Positional

from flowkit_examples import files
from flowkit_examples.cnf_video import judge, oddness
from flowkit_examples.cnf_video.dataset import BUILT_IN, Batch, Dataset, Reading, open_dataset
from flowkit_examples.cnf_video.model import APPLICATION, VideoModel, load
from flowkit_examples.cnf_video.score_tables import format_scores
from flowkit_examples.cnf_video.scores import flow_scores, swap_scores
from flowkit_examples.cnf_video.train import Train
from flowkit_examples.cnf_video.views import Viewer
from flowkit_examples.command import run_command
from flowkit_examples.errors import InputError
from flowkit_examples.training import pictures
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored, require_positive

_MAX_FRAMES_DRAWN = 20_000


@dataclass(frozen=True, kw_only=True)
class _UsesRun:
    folder: Positional[Path]
    """The run folder that train wrote."""
    data: str | None = None
    """A built-in name or a path, read as in training; by default the run's own test clips."""
    layout: str | None = None
    """The axes of an array, such as NTHWC or TNHW; by default they are inferred."""
    skip_damaged: bool = False
    """Leave out damaged files, naming each, instead of stopping."""
    overwrite: bool = False
    """Replace --out if it exists."""

    @cached_property
    def model(self) -> VideoModel:
        return load(self.folder)

    @cached_property
    def trained(self) -> Train:
        folder = RunFolder(self.folder, APPLICATION)
        with folder.reading("config.json"):
            return from_stored(Train, folder.config()["options"])

    def read(self, data: str | None, frames: int | None) -> tuple[Dataset, Tensor]:
        """Open the data as the model needs it, and say which of its clips are meant."""
        config, trained = self.model.config, self.trained
        own = data is None
        name = trained.data if data is None else data
        reading = Reading(
            frames=config.frames if own or (name in BUILT_IN and not frames) else frames,
            fps=trained.fps,
            crop=trained.crop,
            layout=self.layout or (trained.layout if own else None),
            skip_damaged=self.skip_damaged or (own and trained.skip_damaged),
        )
        dataset = open_dataset(name, reading, config.shape)
        if (dataset.kind, dataset.clips.shape) != (config.kind, config.shape):
            raise InputError(
                f"expected {config.kind} with frames of shape {config.shape}, as in training, but "
                f"{name} is {dataset.kind} with {dataset.clips.shape}"
            )
        held_out = own or name in BUILT_IN
        return dataset, dataset.split()[1] if held_out else torch.arange(len(dataset.lengths))


@dataclass(frozen=True, kw_only=True)
class Evaluate(_UsesRun):
    """Score swaps and samples. With labels, a judge is trained and kept in the run folder.

    Example: flowkit-video evaluate runs/mine --labels labels.csv --dynamic action
    """

    labels: Path | None = None
    """A CSV table with a column of file names and a column of classes for each factor."""
    dynamic: tuple[str, ...] = ()
    """The columns that describe the motion. The others are static."""
    judge_steps: int = judge.STEPS
    """The judge's training steps."""
    seed: int = 0
    """Decides the pairs and the samples."""
    out: Path | None = None
    """A .json file for the scores, which are printed in any case."""

    def run(self) -> None:
        require_positive(self, "judge_steps")
        if self.out:
            files.check_output(self.out, self.overwrite, (".json",))
        data, clips = self.read(self.data, self.model.config.frames)
        if self.labels:
            data.label(self.labels)
        if unknown := [name for name in self.dynamic if name not in data.factors]:
            raise InputError(
                f"expected --dynamic to name columns of --labels ({', '.join(data.factors)}), "
                f"got {unknown[0]!r}"
            )
        referee, dynamic = None, (*self.dynamic, *data.dynamic)
        if data.factors:
            train, clips = data.split()
            referee = judge.judge_for(data, train, self.judge_steps, self.folder, "cpu")
        scores = swap_scores(self.model, data, clips, referee, dynamic, self.seed)
        scores |= flow_scores(self.model, data, clips)
        print(format_scores(scores))
        if self.out:
            files.write_json(self.out, scores)


@dataclass(frozen=True, kw_only=True)
class Encode(_UsesRun):
    """Write each recording's codes: names, static (N, F), dynamic (N, T, D) and lengths.

    Example: flowkit-video encode runs/mine --data more_videos --out codes.npz
    """

    frames: int | None = None
    """Cut --data into clips of this length; by default each recording stays whole."""
    out: Path = Path("codes.npz")
    """The .npz file to write."""

    def run(self) -> None:
        files.check_output(self.out, self.overwrite, (".npz",))
        data, clips = self.read(self.data, self.frames)
        statics: list[Tensor] = []
        dynamics: list[Tensor] = []
        for group in data.in_groups(clips):
            latents = data.map_frames(self.model.codec.encode, group)
            static, dynamic = self.model.codes.encode(*latents.batch(torch.arange(len(group))))
            statics.append(static)
            dynamics += dynamic.unbind()
        files.write_npz(
            self.out,
            names=[data.clips.names[clip] for clip in clips.tolist()],
            static=torch.cat(statics).numpy(),
            dynamic=pad_sequence(dynamics, batch_first=True).numpy(),
            lengths=data.lengths[clips].numpy(),
        )
        print(f"Wrote the codes of {len(clips)} clips to {self.out}")


@dataclass(frozen=True, kw_only=True)
class Score(_UsesRun):
    """Write each frame's log-likelihood as CSV, and a plot beside it, to find odd moments.

    Example: flowkit-video score runs/mine --data recording.mp4 --out scores.csv
    """

    out: Path = Path("scores.csv")
    """The .csv file to write. The plot gets the same name with .png."""

    def run(self) -> None:
        plot = self.out.with_name(self.out.stem + ".png")
        files.check_output(self.out, self.overwrite, (".csv",))
        files.check_output(plot, self.overwrite)
        data, clips = self.read(self.data, None)
        scores = {
            data.clips.names[clip]: oddness.frame_scores(self.model, data, clip)
            for clip in clips.tolist()
        }
        rows: list[Any] = [
            (name, frame, round(value, 4))
            for name, values in scores.items()
            for frame, value in enumerate(values.tolist())
        ]
        files.write_csv(self.out, [("name", "frame", "log_likelihood"), *rows])
        pictures.save_figure(plot, oddness.plot_scores(scores))
        name, frame, value = min(rows, key=lambda row: row[2])
        print(f"The least likely is frame {frame} of {name!r}, at {value:.1f} nats.")
        print(f"Wrote {self.out} and {plot}")


@dataclass(frozen=True, kw_only=True)
class _Draws(_UsesRun):
    count: int = 6
    """The most clips along a side of the picture."""
    frames: int | None = None
    """The length of a clip; by default that of the training clips."""
    out: Path | None = None
    """A .gif or .mp4, or a .png for sounds and vectors; by default swap.gif or sample.gif."""

    def output(self, name: str, cells: int) -> Path:
        require_positive(self, "count", "frames")
        if (total := cells * self.length()) > _MAX_FRAMES_DRAWN:
            raise InputError(
                f"expected at most {_MAX_FRAMES_DRAWN:,} frames to draw, got {total:,}; "
                "lower --count or --frames"
            )
        suffixes = Viewer(self.model, None).suffixes
        out = self.out or Path(name + suffixes[0])
        files.check_output(out, self.overwrite, suffixes)
        return out

    def length(self) -> int:
        return self.frames or self.model.config.frames

    def real(self, source: str | None, frames: int, role: str) -> tuple[Batch, float | None]:
        """Choose some clips, print their names, and give them with their frame rate."""
        data, clips = self.read(source, frames)
        clips = data.varied(clips, self.count)
        print(f"{role}: {', '.join(repr(data.clips.names[clip]) for clip in clips.tolist())}")
        return data.batch(clips, frames), data.clips.fps


@dataclass(frozen=True, kw_only=True)
class Swap(_Draws):
    """Draw a grid in which each row's look takes each column's motion.

    Example: flowkit-video swap runs/mine --static a.mp4 --dynamic b.mp4 --out swap.mp4
    """

    static: str | None = None
    """The clips that give f, for the rows; by default --data."""
    dynamic: str | None = None
    """The clips that give λ, for the columns; by default --data."""
    bare: bool = False
    """Leave out the real clips along the edges."""

    def run(self) -> None:
        out = self.output("swap", self.count**2)
        rows, _ = self.real(self.static or self.data, self.length(), "Rows")
        columns, fps = self.real(self.dynamic or self.data, self.length(), "Columns")
        viewer = Viewer(self.model, fps)
        print(f"Wrote {viewer.save(out, viewer.swap_grid(rows, columns, not self.bare))}")


@dataclass(frozen=True, kw_only=True)
class Sample(_Draws):
    """Draw new clips, from nothing or from a part of real ones.

    Example: flowkit-video sample runs/mine --data a.mp4 --keep past --out sample.gif
    """

    keep: Literal["nothing", "static", "dynamic", "past"] | None = None
    """What real clips give: their look, their motion, or their first clip to go on from, for
    --frames more frames. By default past with --data, and otherwise nothing."""
    seed: int = 0
    """Decides the samples."""

    def run(self) -> None:
        out, model = self.output("sample", self.count), self.model
        keep = self.keep or ("past" if self.data else "nothing")
        generator = torch.Generator().manual_seed(self.seed % 2**64)
        static = model.sample_static(self.count, generator=generator)
        dynamic = model.sample_dynamic(self.count, self.length(), generator=generator)
        lengths, fps = None, self.trained.fps
        if keep != "nothing":
            given = self.length() if keep == "dynamic" else model.config.frames
            (x, real_lengths), fps = self.real(self.data, given, "From")
            rows = torch.arange(self.count) % len(x)
            real_lengths = None if real_lengths is None else real_lengths[rows]
            real_static, real_dynamic = model.encode(x[rows], lengths=real_lengths)
            if keep == "dynamic":
                dynamic, lengths = real_dynamic, real_lengths
            else:
                static = real_static
            if keep == "past":
                common = x.shape[1] if real_lengths is None else int(real_lengths.min())
                dynamic = model.forecast(
                    real_dynamic[:, :common], self.length(), generator=generator
                )
        viewer = Viewer(model, fps)
        clips = viewer.draw((model.decode(static, dynamic, lengths=lengths), lengths))
        print(f"Wrote {viewer.save(out, pictures.tile(clips[None]))}")


COMMANDS = {
    "train": Train,
    "evaluate": Evaluate,
    "encode": Encode,
    "swap": Swap,
    "sample": Sample,
    "score": Score,
}


def main(argv: Sequence[str] | None = None) -> None:
    run_command("flowkit-video", "Split videos into what stays and what moves.", COMMANDS, argv)
