"""A swap in the user's own pixels or voice, with or without a trained model."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from flowkit_examples import files
from flowkit_examples.cnf_video import signals
from flowkit_examples.cnf_video.carry import footage
from flowkit_examples.cnf_video.carry.carrier import Carrier
from flowkit_examples.cnf_video.carry.footage import Footage, is_path
from flowkit_examples.cnf_video.carry.pixels import coloured, resized
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.data.flags import NO_FLAGS, TableFlags
from flowkit_examples.data.listing import VIDEOS, existing, suffix
from flowkit_examples.errors import InputError
from flowkit_examples.training import animation, pictures

# The pixels of the frames that are held at once, and the most that are returned as a tensor.
_AT_ONCE, _MOST_RETURNED = 2**21, 2**28


def swap(
    look: Any,
    motion: Any,
    *,
    model: VideoModel | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    frames: int | None = None,
    bare: bool = True,
    layout: str | None = None,
    tables: TableFlags = NO_FLAGS,
) -> Any:
    """Do what ``flowkit-video swap`` does: give the look the motion.

    Sounds and vectors are swapped too; see :doc:`/voices`. In memory, a sound is ``(samples,
    rate)`` and vectors are ``(T, D)`` or ``(T, joints, 2 or 3)``. The result is of the same kind.

    Args:
        look: A photograph, a clip or a folder of either. In memory, bytes or floats in [0, 1],
            with the channels first or last.
        motion: A clip, likewise. A folder of clips gives a folder of results.
        model: What :func:`load` gives. It improves on the swap that needs none.
        out: An ``.mp4``, ``.gif`` or ``.npy`` to write, or a folder for a folder of motions.
        overwrite: Replace ``out`` if it exists.
        frames: Stop after so many frames.
        bare: If false, the look stands at the result's left and the motion at its right.
        layout: The axes of an array in a file, such as ``"THWC"``.
        tables: How to read tables.

    Returns:
        ``out`` as a path, or without it the frames, ``(T, C, H, W)`` in [0, 1].

    Example:
        >>> swap("portrait.jpg", "talk.mp4", out="swap.mp4")  # doctest: +SKIP
        PosixPath('swap.mp4')
    """
    look, motion = (existing(x) if is_path(x) else x for x in (look, motion))
    if frames is not None and frames < 1:
        raise InputError(f"expected frames to be 1 or more, got {frames}; None gives them all")
    inputs = [x for x in (look, motion) if is_path(x)]
    if (kind := model.config.kind if model else signals.kind_of_motion(motion, layout)) != "video":
        if not bare:
            raise InputError(f"expected --no-bare only for video, got {kind}; leave it out")
        sources, ending = signals.motions_in(motion, kind, tables)
        paths = _outputs(motion, sources, out, ending) if sources else [Path(out)] if out else []
        for target in paths:
            files.check_output(target, overwrite, signals.SUFFIXES[kind], inputs)
        if kind == "audio":
            results = signals.swap_sounds(look, sources or [motion], model, paths, frames)
        else:
            read = signals.VectorReader(layout, tables)
            results = signals.swap_vectors(look, sources or [motion], model, paths, frames, read)
        return Path(out) if out else results
    if model is not None and model.retoucher is None:
        raise InputError(
            "expected a model that carries pixels, but this one only redraws them; swap with its "
            "encode and decode, leave it out, or train --preset recordings at 32 pixels or more"
        )
    jobs = [(motion, Path(out) if out else None)]
    if motions := footage.recordings_in(motion):
        jobs = list(zip(motions, _outputs(motion, motions, out, ".mp4"), strict=True))
    for target in (path for _, path in jobs if path):
        files.check_output(target, overwrite, animation.SUFFIXES, inputs)
    looks = footage.looks_in(look, layout)
    for source, path in jobs:
        drawn = _carried(looks, Footage(source, layout), model, frames, bare)
        heard = is_path(source) and suffix(source) in VIDEOS and suffix(source) != ".gif"
        with closing(drawn):
            if not path:
                return _joined(drawn)
            timed = ((end, pictures.to_bytes(frame)) for end, frame in drawn)
            animation.write_animation(path, timed, source if heard else None)
    return Path(str(out))


def _outputs(folder: Path, motions: list[Path], out: str | Path | None, ending: str) -> list[Path]:
    """A file in ``out`` for each motion. Two of one stem keep their own suffixes in their names."""
    if not out or (Path(out).suffix and not Path(out).is_dir()):
        raise InputError(
            f"expected --out to name a folder, since {folder} holds {len(motions)} recordings, "
            f"got {out}; or give one of them as the motion"
        )
    names = [path.relative_to(folder) for path in motions]
    stems = [name.with_suffix("") for name in names]
    return [
        Path(out, f"{name}{ending}") for name in (stems if len(set(stems)) == len(stems) else names)
    ]


def _carried(
    looks: list[Tensor], motion: Footage, model: VideoModel | None, most: int | None, bare: bool
) -> Generator[tuple[float, Tensor], None, None]:
    pairing = motion.paired_with(looks)
    carrier, look = Carrier(pairing, model.retoucher if model else None), pairing.look
    frames = iter(
        tqdm(itertools.islice(motion, most), "swap", unit=" frames", delay=2, leave=False)
    )

    def parts() -> Iterator[tuple[Any, ...]]:
        for first in frames:
            count = min(_AT_ONCE // max(look[0, 0].numel(), first[1][0, 0].numel()), 16)
            ends, part = zip(first, *itertools.islice(frames, max(count - 1, 0)), strict=True)
            yield ends, (moving := torch.cat(part)), carrier.follow(moving)

    for ends, moving, followed in _ahead(parts()):
        drawn = carrier.draw(followed)
        if not bare:
            shape = look.shape[2], round(moving.shape[3] * look.shape[2] / moving.shape[2])
            panels = look.expand_as(drawn), drawn, resized(moving, shape)
            drawn = torch.cat(list(map(coloured, panels)), 3)
        yield from zip(ends, drawn, strict=True)


def _ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Make each item while the last is used. Small tensors gain little from PyTorch's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, items, None)
            while item := coming.result():
                coming = pool.submit(next, items, None)
                yield item
    finally:
        torch.set_num_threads(threads)


def _joined(drawn: Iterator[tuple[float, Tensor]]) -> Tensor:
    frames = []
    for _, frame in drawn:
        frames.append(frame)
        if len(frames) * frame[0].numel() > _MOST_RETURNED:
            raise InputError(
                f"expected at most {_MOST_RETURNED:,} pixels to return, got more after "
                f"{len(frames)} frames; give out=, which writes them as they come"
            )
    return torch.stack(frames)
