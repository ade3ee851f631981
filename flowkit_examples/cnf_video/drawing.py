"""``flowkit-video swap`` and ``sample``, which make new clips."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from tyro.conf import FlagCreatePairsOff, Positional

from flowkit_examples.cnf_video import export, signals
from flowkit_examples.cnf_video.carry.footage import Footage, looks_in, picture_in, recordings_in
from flowkit_examples.cnf_video.carry.pixels import resized, shrunk
from flowkit_examples.cnf_video.carry.replay import middle_of
from flowkit_examples.cnf_video.data import Batch, Dataset
from flowkit_examples.cnf_video.plots import Viewer
from flowkit_examples.cnf_video.recipe import Train
from flowkit_examples.cnf_video.subcommand import UsesRun
from flowkit_examples.cnf_video.swapping import swap
from flowkit_examples.data.listing import ARRAYS, IMAGES, VIDEOS, listed, suffix
from flowkit_examples.data.read.vectors import columns_beside
from flowkit_examples.data.sequences import Clips
from flowkit_examples.errors import InputError
from flowkit_examples.training import pictures
from flowkit_examples.training.options import Count, flag, given

_MAX_FRAMES_DRAWN = 20_000
_MAX_STEPS_WRITTEN = 1_000_000
_LARGEST_SAMPLE, _MAX_PIXELS_SAMPLED, _REPLAYED = 384, 2**27, 200


class _Chosen(NamedTuple):
    """Real clips that a new one is made from."""

    flags: Train
    data: Dataset
    clips: Tensor
    batch: Batch


@dataclass(frozen=True, kw_only=True)
class _Draws(UsesRun):
    count: Count = 6
    """The most clips along a side of the picture."""
    frames: Count | None = None
    """The length of a clip; by default that of the training clips."""
    out: Path | None = None
    """A picture of the clips: .gif or .mp4, or .png for sounds and vectors; by default swap.gif or
    sample.gif, and swap.mp4 for a look's own pixels. Or one clip as data: .npy, .csv for sounds and
    vectors, or .wav for sounds."""

    def output(self, name: str) -> Path:
        suffixes = Viewer(self.model, None).suffixes
        out = self.out or Path(name + suffixes[0])
        self.check_output(out, suffixes + export.SUFFIXES[self.model.config.kind])
        return out

    @property
    def as_data(self) -> bool:
        kind = self.model.config.kind
        return self.out is not None and self.out.suffix.lower() in export.SUFFIXES[kind]

    @property
    def side(self) -> int:
        return 1 if self.as_data else self.count

    def length(self) -> int:
        return self.frames or self.model.config.frames

    def check_size(self, total: int) -> None:
        moving = self.model.config.kind == "video"
        most = _MAX_STEPS_WRITTEN if self.as_data and not moving else _MAX_FRAMES_DRAWN
        if total > most:
            raise InputError(
                f"expected at most {most:,} frames to draw, got {total:,}; "
                "lower --count or --frames"
            )

    def real(self, source: str | None, frames: int | None, role: str) -> _Chosen:
        """Choose some clips and print their names. With no ``frames``, recordings stay whole."""
        data = self.read(source, frames)
        clips = data.varied(data.split.test, self.side)
        self.check_size(int(data.lengths[clips].clamp(max=frames or _MAX_STEPS_WRITTEN + 1).sum()))
        print(f"{role}: {', '.join(repr(data.clips.names[clip]) for clip in clips.tolist())}")
        return _Chosen(self.flags(source), data, clips, data.batch(clips, frames))

    def write_data(self, out: Path, clip: Tensor, timed_as: _Chosen | None) -> None:
        """Write a clip laid out like the one that gave its motion, or like the training data."""
        step_shape, columns, beside = self.model.config.step_shape, self.model.config.columns, []
        if timed_as and isinstance(clips := timed_as.data.clips, Clips):
            step_shape, columns = clips.step_shape, tuple(clips.columns) or columns
            flags, index = timed_as.flags, int(timed_as.clips[0])
            rows = slice(clips.starts[index], clips.starts[index] + len(clip))
            if timed_as.data.kind == "vectors":
                whole = columns_beside(flags.data, clips.sources[index], flags, columns)
                beside = [[name, *cells[rows]] for name, *cells in whole]
        export.write_clip(out, clip, step_shape, list(columns), beside)
        print(f"Wrote {out}")


@dataclass(frozen=True, kw_only=True)
class Swap(_Draws):
    """Give a look the motion of another recording, or draw a grid of such swaps.

    Example: flowkit-video swap --static portrait.jpg --dynamic talk.mp4 --out swap.mp4
    """

    folder: Positional[Path | None] = None  # type: ignore[assignment]
    """The run folder that train wrote. Without one, the swap is the one that needs no training."""
    frames: Count | None = None
    """The length of a clip. By default a single recording stays whole, and those of a set are cut
    to the length of the training clips."""
    static: str | None = None
    """The look: a photograph, a recording or a folder. In a grid, the rows; by default --data."""
    dynamic: str | None = None
    """The motion: a recording, or a folder of them for a folder as --out. In a grid, the columns;
    by default --data."""
    bare: FlagCreatePairsOff[bool] = False
    """Leave out the real clips along the edges of a grid."""
    no_bare: FlagCreatePairsOff[bool] = False
    """Show the look and the motion beside a single swap."""

    def run(self) -> None:
        if self.bare and self.no_bare:
            raise InputError("expected --bare or --no-bare, got both")
        if self.folder is None or self._is_one_look():
            self._carry()
        else:
            self._redraw()

    def _is_one_look(self) -> bool:
        """Whether the run carries the look's own signal, and the flags ask for no grid."""
        if (kind := self.model.config.kind) != "video" and self.static and self.dynamic:
            if self.out is None or self.out.suffix.lower() not in ("", *signals.SUFFIXES[kind]):
                return False
            is_set = kind == "vectors" and not Path(self.dynamic).is_dir()
            return not is_set or len(self.read(self.dynamic, None).lengths) == 1
        if not (self.model.retoucher and self.static and self.dynamic) or "count" in given(self):
            return False
        arrays = [x for x in (self.static, self.dynamic) if suffix(x) in ARRAYS]
        if any(picture_in(x) is None and len(self.read(x, None).lengths) > 1 for x in arrays):
            return False
        return not recordings_in(self.dynamic) or bool(self.out and not self.out.suffix)

    def _carry(self) -> None:
        if not (self.static and self.dynamic):
            raise InputError(
                "expected --static LOOK and --dynamic MOTION, or a run folder for a grid"
            )
        idle = ["data", "count", "skip_damaged", *([] if self.folder else ["device"])]
        if idle := [name for name in idle if name in given(self)]:
            raise InputError(f"expected {flag(idle[0])} only for a run's grid; leave it out")
        tables = self.flags(self.dynamic) if self.folder else self
        out = self.out or self._default_out(self.dynamic)
        if self.folder and out.suffix:
            self.check_output(out)
        options: dict[str, Any] = {k: getattr(self, k) for k in ("overwrite", "frames", "layout")}
        model = self.model if self.folder else None
        options |= {"bare": not self.no_bare, "tables": tables}
        swap(self.static, self.dynamic, model=model, out=out, **options)
        print(f"Wrote {out}")

    def _default_out(self, motion: str) -> Path:
        if (kind := signals.kind_of_motion(motion, self.layout)) == "video":
            return Path("swap" if recordings_in(motion) else "swap.mp4")
        many, ending = signals.motions_in(motion, kind, self)
        return Path("swap" if many else "swap" + ending)

    def _redraw(self) -> None:
        out, model = self.output("swap"), self.model
        if self.as_data and (self.static or self.data) == (self.dynamic or self.data):
            raise InputError(
                f"expected --static and --dynamic to name two recordings, since {out} holds one "
                "clip; give both, or write a picture of many swaps"
            )
        if suffix(look := self.static or "") in IMAGES and len(looks_in(look, most=2)) == 1:
            raise InputError(
                f"expected a recording as --static, since a grid or a run that redraws takes no "
                f"photograph, got {look}; leave out the run folder"
            )
        rows, columns = self._donors(self.static, "Rows"), self._donors(self.dynamic, "Columns")
        self.check_size(len(rows.clips) * columns.batch[0].shape[:2].numel())
        if self.as_data:
            static, dynamic = model.encode(rows.batch[0])[0], model.encode(columns.batch[0])[1]
            drawn = signals.finished(
                model, rows.batch, columns.batch, model.decode(static, dynamic)
            )
            self.write_data(out, drawn[0], columns)
            return
        viewer = Viewer(model, columns.data.clips.fps)
        single = self.static and self.dynamic and len(rows.clips) == len(columns.clips) == 1
        grid = viewer.swap_grid(
            rows.batch, columns.batch, self.no_bare or not (self.bare or single)
        )
        print(f"Wrote {viewer.save(out, grid)}")

    def _donors(self, own: str | None, role: str) -> _Chosen:
        whole = own and not self.frames and len(self.read(own, None).lengths) == 1
        return self.real(own or self.data, None if whole else self.length(), role)


def _footage(chosen: _Chosen, clip: int, side: int) -> Tensor:
    """The frames of a clip's recording around it. A video's are at its own size, up to ``side``."""
    data, flags, clips = chosen.data, chosen.flags, cast(Clips, chosen.data.clips)
    source, most = clips.sources[clip], max(_REPLAYED, clips.lengths[clip])
    end = clips.starts[clip] + most
    if flags.crop != "center" or suffix(source) not in VIDEOS:
        own = torch.tensor([i for i, name in enumerate(clips.sources) if name == source])
        return data.frames(data.frame_indices(own)[:end][-most:])
    video = Footage(listed(flags.data).root / source).at_rate(flags.fps)
    frames = torch.cat([*deque((shrunk(x, side) for x in islice(video, end)), most)])
    return frames if clips.shape[0] == 3 else frames.mean(1, keepdim=True)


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
        out, model = self.output("sample"), self.model
        self.check_size(self.side * self.length())
        keep = self.keep or ("past" if self.data else "nothing")
        generator = torch.Generator().manual_seed(self.seed % 2**64)
        static = model.sample_static(self.side, generator=generator)
        dynamic = model.sample_dynamic(self.side, self.length(), generator=generator)
        lengths, fps, timed_as = None, self.trained.fps, None
        if keep != "nothing":
            frames = self.length() if keep == "dynamic" else model.config.frames
            chosen = self.real(self.data, frames, "From")
            (x, real_lengths), fps = chosen.batch, chosen.data.clips.fps
            rows = torch.arange(self.side) % len(x)
            real_lengths = None if real_lengths is None else real_lengths[rows]
            real_static, real_dynamic = model.encode(x[rows], lengths=real_lengths)
            if keep == "dynamic":
                dynamic, lengths, timed_as = real_dynamic, real_lengths, chosen
            else:
                static = real_static
            if keep == "past":
                common = x.shape[1] if real_lengths is None else int(real_lengths.min())
                dynamic = model.forecast(
                    real_dynamic[:, :common], self.length(), generator=generator
                )
        if model.retoucher and keep in ("static", "past") and isinstance(chosen.data.clips, Clips):
            decoded = self._replayed(chosen, rows, static, dynamic)
        else:
            decoded = model.decode(static, dynamic, lengths=lengths)
        if self.as_data:
            self.write_data(out, decoded[0], timed_as)
            return
        viewer = Viewer(model, fps or model.config.fps)
        clips = viewer.draw((decoded, lengths))
        print(f"Wrote {viewer.save(out, pictures.tile(clips[None]))}")

    def _replayed(self, chosen: _Chosen, rows: Tensor, static: Tensor, dynamic: Tensor) -> Tensor:
        side = min(_LARGEST_SAMPLE, int((_MAX_PIXELS_SAMPLED / dynamic.shape[:2].numel()) ** 0.5))
        made = [
            self.model.decode(f[None], moves[None], look=_footage(chosen, clip, side)[None])[0]
            for clip, f, moves in zip(chosen.clips[rows].tolist(), static, dynamic, strict=True)
        ]
        if len({x.shape for x in made}) > 1:
            made = [resized(middle_of(x, (1, 1)), (side, side)) for x in made]
        return torch.stack(made)
