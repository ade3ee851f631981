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
from flowkit_examples.cnf_video.data import padded
from flowkit_examples.cnf_video.drawing import Sample, Swap
from flowkit_examples.cnf_video.evaluation import all_scores
from flowkit_examples.cnf_video.opened import UsesRun
from flowkit_examples.cnf_video.training import VIDEO
from flowkit_examples.command import Commands, run_command
from flowkit_examples.data.split import by_name
from flowkit_examples.training import pictures
from flowkit_examples.training.options import require_positive


@dataclass(frozen=True, kw_only=True)
class Evaluate(UsesRun):
    """Score swaps and samples. With labels, a judge is trained and kept in the run folder.

    Example: flowkit-video evaluate runs/mine --labels labels.csv --dynamic action
    """

    labels: str | None = None
    """A table with a column of file names and one of classes for each factor, or folders."""
    dynamic: tuple[str, ...] = ()
    """The columns that describe the motion. The others are static."""
    judge_steps: int = judge.STEPS
    """The judge's training steps."""
    seed: int = 0
    """Decides the pairs and the samples."""
    out: Path | None = None
    """A folder for the scores, pictures and report, or a .json file for the scores alone."""

    def run(self) -> None:
        require_positive(self, "judge_steps")
        if self.out:
            files.check_output(self.out, self.overwrite, (".json",) if self.out.suffix else ())
        # Named or not, the run's own data is scored on the clips that were held out of it.
        source, referee = None if self.is_own(self.data) else self.data, None
        data = self.read(source, self.model.config.frames)
        data.label(self.flags(source))
        if data.factors:
            if source and not data.split.held_out:  # The judge must not read its own examples.
                data.split = by_name(data.clips.sources, self.seed, validation=0)
            referee = judge.judge_for(data, self.judge_steps, self.folder, self.device)
        scores = all_scores(self.model, data, referee, self.seed)
        if self.out and self.out.suffix:
            files.write_json(self.out, scores)
        folder = self.out if self.out and not self.out.suffix else None
        VIDEO.publish(self.stored, self.model, data, scores, folder)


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
        data = self.read(self.data, self.frames)
        clips = data.split.test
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
        data = self.read(self.data, None)
        scores = {
            data.clips.names[clip]: oddness.frame_scores(self.model, data, clip)
            for clip in data.split.test.tolist()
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


COMMANDS: Commands = {
    "train": VIDEO,
    "evaluate": Evaluate,
    "encode": Encode,
    "swap": Swap,
    "sample": Sample,
    "score": Score,
}


def main(argv: Sequence[str] | None = None) -> None:
    run_command("flowkit-video", "Split videos into what stays and what moves.", COMMANDS, argv)
