"""Swaps of sounds and of vectors, from a user's files or arrays to a file of the same kind."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from flowkit.flows import frame_mask
from flowkit_examples.cnf_video import export
from flowkit_examples.cnf_video.codecs import vectors, vocoder, voice
from flowkit_examples.cnf_video.codecs.sounds import SoundCodec
from flowkit_examples.cnf_video.data import Batch, axes_of
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.recipe import MAX_WIDTH
from flowkit_examples.data import Clips, listing
from flowkit_examples.data.damage import reading
from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.array import stored_arrays
from flowkit_examples.data.read.audio import read_audio
from flowkit_examples.data.read.kinds import Kind, kind_of
from flowkit_examples.data.read.vectors import columns_beside, data_files, read_vectors
from flowkit_examples.errors import InputError

SUFFIXES = {"audio": (".wav", ".flac"), "vectors": export.SUFFIXES["vectors"]}

_LEAST_RATE, _FRAME_SECONDS = 4000, 0.016


def kind_of_motion(motion: Any, layout: str | None) -> Kind:
    """A motion is no photograph, so an array ``(A, B, 2 or 3)`` is of points."""
    if isinstance(motion, str | os.PathLike):
        if layout or _shape_of(motion)[2:] not in [(2,), (3,)]:
            return kind_of(motion, layout=layout)
        return "vectors"
    if isinstance(motion, tuple) and np.isscalar(motion[-1]):
        return "audio"
    shape = tuple(getattr(motion, "shape", ()))
    if len(shape) == 1:
        return "audio"
    return "vectors" if len(shape) == 2 or axes_of(shape[1:]) else "video"


def motions_in(motion: Any, kind: Kind, tables: TableFlags) -> tuple[list[Path], str]:
    """The files of a folder of motions, or none for one motion; and the suffix of a result."""
    if not isinstance(motion, str | os.PathLike):
        return [], ""
    found = listing.listed(motion)
    if kind == "audio":
        return _sound_files(found.path) if found.path.is_dir() else [], ".wav"
    root, names = data_files(found, tables.encoding)
    ending = ".npy" if listing.suffix(names[0]) in listing.ARRAYS else ".csv"
    return [root / name for name in names if found.path.is_dir()], ending


def swap_sounds(
    look: Any, motions: list, model: VideoModel | None, outs: list[Path], frames: int | None = None
) -> Tensor:
    """Say each motion's words in the look's voice. Write them to ``outs``, and return the last."""
    heard = (voice.voice_of(vocoder.analyse(*sound)) for sound in _sounds(look))
    if not (voices := [part for part in heard if part.voiced.any()]):
        raise _no_speech("the look")
    pooled, codec = voice.pooled(voices), model and model.codec
    said = codec.said if isinstance(codec, SoundCodec) and codec.used.all() else None
    for index, motion in enumerate(tqdm(motions, "swap", unit=" files", delay=2, leave=False)):
        samples, rate = _sound(motion)
        speech = vocoder.analyse(samples[: frames and round(frames * _FRAME_SECONDS * rate)], rate)
        if not voice.voice_of(speech).voiced.any():
            raise _no_speech(str(motion) if isinstance(motion, Path) else "the motion")
        samples = voice.swap_voice(pooled, speech, said)
        samples /= max(np.abs(samples).max(), 1.0)
        if outs:
            export.write_sound(outs[index], samples, rate)
    return torch.from_numpy(samples)


def _no_speech(where: str) -> InputError:
    return InputError(
        f"expected speech in {where}, but nothing in it has a pitch; give a recording that is "
        "spoken aloud, and not whispered"
    )


def _sound_files(folder: listing.PathLike) -> list[Path]:
    root, names = listing.list_files(folder, "sounds", listing.SOUNDS)
    return [root / name for name in names]


def _sounds(given: Any) -> Iterator[tuple[np.ndarray, int]]:
    if isinstance(given, str | os.PathLike) and listing.existing(given).is_dir():
        given = _sound_files(given)
    if not isinstance(given, list):
        yield _sound(given)
        return
    for part in tqdm(given, "look", unit=" files", delay=2, leave=False):
        yield from _sounds(part)


def _sound(given: Any) -> tuple[np.ndarray, int]:
    if isinstance(given, str | os.PathLike):
        given = read_audio(given)
    if not isinstance(given, tuple) or len(given) != 2:
        raise InputError(
            f"expected a sound as a path or (samples, rate), got {type(given).__name__}"
        )
    samples, rate = torch.as_tensor(given[0]).detach().cpu(), int(given[1])
    if samples.ndim != 1 or not samples.is_floating_point() or not len(samples):
        raise InputError(
            f"expected samples as floats of shape (N,), got {samples.dtype} of shape "
            f"{tuple(samples.shape)}; average the channels, and scale them to ±1"
        )
    if rate < _LEAST_RATE or not samples.isfinite().all():
        got = f"{rate} a second" if rate < _LEAST_RATE else "NaN or infinity"
        raise InputError(f"expected finite samples, {_LEAST_RATE} a second or more, got {got}")
    return samples.float().numpy(), rate


class VectorReader(NamedTuple):
    layout: str | None
    tables: TableFlags

    def __call__(
        self, given: Any, step: tuple[int, ...], columns: tuple[str, ...]
    ) -> tuple[list[Tensor], Clips | None]:
        """Each recording with the axes that its time steps had, and what they were read from."""
        if isinstance(given, str | os.PathLike):
            if not step and axes_of(_shape_of(given)[1:]):
                step = _shape_of(given)[1:]
            clips = read_vectors(
                given, layout=self.layout, flags=self.tables, step_shape=step, columns=columns
            )
            return [x.unflatten(1, clips.step_shape) for x in clips], clips
        arrays = [torch.as_tensor(x) for x in (given if isinstance(given, list) else [given])]
        for x in arrays or [torch.zeros(0)]:
            if x.ndim not in (2, 3) or not x.numel() or not x.isfinite().all():
                raise InputError(
                    "expected a recording of finite numbers, (T, D) or (T, joints, 2 or 3), got "
                    f"{tuple(x.shape) if x.isfinite().all() else 'NaN or infinity'}"
                )
        return [x.cpu().to(torch.promote_types(x.dtype, torch.float32)) for x in arrays], None


@torch.no_grad()
def swap_vectors(
    look: Any,
    motions: list,
    model: VideoModel | None,
    outs: list[Path],
    frames: int | None,
    read: VectorReader,
) -> Tensor:
    """Give each motion's frames the look's build. Write them to ``outs``, and return the last."""
    step, columns = (model.config.step_shape, model.config.columns) if model else ((), ())
    for index, motion in enumerate(tqdm(motions, "swap", unit=" files", delay=2, leave=False)):
        (x, *others), clips = read(motion, step, columns)
        if others:
            raise InputError(
                f"expected one recording as a motion, got {1 + len(others)}; save each in its own "
                "file, or name the axes with --layout"
            )
        shape, columns = x[:frames].shape, tuple(clips.columns if clips else ()) or columns
        if not index:
            looks = [y.flatten(1) for y in read(look, tuple(shape[1:]), columns)[0]]
        x = x[:frames].flatten(1)
        width = model.config.shape[0] if model else min(x.shape[1], MAX_WIDTH)
        if (widths := {y.shape[1] for y in (x, *looks)}) != {width}:
            wanted = f"{width}, as in training" if model else f"at most {MAX_WIDTH}"
            raise InputError(
                "expected the look and the motion to have as many numbers in a time step "
                f"({wanted}), got {sorted(widths)}; check --layout"
            )
        x = _by_model(model, looks, x) if model else vectors.carry(looks, x, axes_of(shape[1:]))
        if outs:
            beside = columns_beside(motion, clips.sources[0], read.tables, columns) if clips else []
            beside = [column[: 1 + len(x)] for column in beside]
            export.write_clip(outs[index], x, tuple(shape[1:]), list(columns), beside)
    return x.view(shape)


def _shape_of(path: listing.PathLike) -> tuple[int, ...]:
    """That of the array in a ``.npy``, or nothing for any other path."""
    if listing.suffix(path) != ".npy":
        return ()
    with reading(path := listing.existing(path)):
        return next(iter(stored_arrays(path))).shape


def _by_model(model: VideoModel, looks: list[Tensor], motion: Tensor) -> Tensor:
    like = next(model.parameters())
    looks, motion = [look.to(like) for look in looks], motion.to(like)
    static = torch.cat([model.encode(look[None])[0] for look in looks]).mean(0, keepdim=True)
    drawn = model.decode(static, model.encode(motion[None])[1])[0]
    return model.codec.finish(looks, motion, drawn, model.config.axes).cpu()


def finished(model: VideoModel, looks: Batch, motions: Batch, drawn: Tensor) -> Tensor:
    """Make a batch of the flow's swaps of vectors what :func:`swap_vectors` gives."""
    if model.config.kind != "vectors":
        return drawn
    drawn, real = drawn.clone(), (frame_mask(*looks), frame_mask(*motions))
    for look, motion, swap, seen, moving in zip(looks[0], motions[0], drawn, *real, strict=True):
        parts = [look[seen]], motion[moving], swap[moving]
        swap[moving] = model.codec.finish(*parts, model.config.axes)
    return drawn
