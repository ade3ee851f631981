"""``flowkit-video``: its subcommands, and those that score and encode."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowkit_examples import files
from flowkit_examples.cnf_video import judge, oddness
from flowkit_examples.cnf_video.dataset import (
    padded,
)
from flowkit_examples.cnf_video.drawing import Sample, Swap
from flowkit_examples.cnf_video.opened import UsesRun
from flowkit_examples.cnf_video.score_tables import format_scores
from flowkit_examples.cnf_video.scores import flow_scores, swap_scores
from flowkit_examples.cnf_video.train import Train
from flowkit_examples.command import run_command
from flowkit_examples.errors import InputError
from flowkit_examples.training import pictures
from flowkit_examples.training.options import require_positive


@dataclass(frozen=True, kw_only=True)
class Evaluate(UsesRun):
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
        referee, data.dynamic = None, (*self.dynamic, *data.dynamic)
        if data.factors:
            train, clips = data.split()
            referee = judge.judge_for(data, train, self.judge_steps, self.folder, "cpu")
        scores = swap_scores(self.model, data, clips, referee, self.seed)
        scores |= flow_scores(self.model, data, clips)
        print(format_scores(scores))
        if self.out:
            files.write_json(self.out, scores)


@dataclass(frozen=True, kw_only=True)
class Encode(UsesRun):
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
            static, dynamic = self.model.codes.encode(*padded(latents, data.lengths[group]))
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
class Score(UsesRun):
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
