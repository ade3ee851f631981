"""A finished run's pictures, for ``report.html``."""

from typing import Any

import torch
from torch import Tensor

from flowkit_examples.cnf_video.carry.carrier import carried
from flowkit_examples.cnf_video.data import Dataset, padded
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.plots import Viewer
from flowkit_examples.cnf_video.scoring.naive import naive_swaps
from flowkit_examples.cnf_video.scoring.players import add_players
from flowkit_examples.cnf_video.scoring.tables import novelty
from flowkit_examples.cnf_video.signals import finished
from flowkit_examples.training import pictures
from flowkit_examples.training.report import Report

_SHOWN, _SHOWN_CARRIED, _FRAMES_CARRIED = 6, 4, 48


@torch.no_grad()
def add_pictures(report: Report, model: VideoModel, data: Dataset, scores: dict[str, Any]) -> None:
    viewer = Viewer(model, data.clips.fps)
    clips = data.varied(data.split.test, _SHOWN_CARRIED if model.retoucher else _SHOWN)
    batch = data.batch(clips)

    def add(name: str, heading: str, caption: str, frames: Tensor) -> None:
        picture = frames if viewer.moving else frames[0]
        report.picture(name + viewer.suffixes[0], heading, caption, picture, viewer.fps)

    tested, people = novelty(scores)
    report.title = "What stays and what moves"
    report.summary = (
        f"{data.name}: {len(data.lengths):,} clips of up to {model.config.frames} frames, each of "
        f"{' × '.join(map(str, model.config.shape))} values. A clip is split into a static code f "
        f"and a dynamic code λ for each frame. The clips below are {tested}. Their people are "
        f"{people}."
    )
    if model.retoucher:
        add(
            "carried",
            "In the look's own pixels",
            "By row: the looks; the motions; the swap that needs no training; and this run's. "
            "They are at the run's size here, and at the look's own from the swap command.",
            _carried(viewer, data, clips),
        )
    if data.kind == "audio":
        add_players(report, model, data)
    if data.axes:
        caption = "The swaps below as points, seen along their last axis if they have three."
        few = data.batch(clips[:4], 200)
        moving = Viewer(model, None, points=True).swap_grid(few, few)
        report.picture("points.gif", "Swaps in motion", caption, moving, data.clips.fps or 15.0)
    add(
        "swaps",
        "Swaps",
        "Each cell takes its look from the real clip at the left of its row, and its motion from "
        "that at the top of its column. A row should keep one look, and a column one motion.",
        viewer.swap_grid(batch, batch),
    )
    add(
        "naive",
        "Beside swaps without a model",
        "By row: the clips that give the look; those that give the motion; the model's swap; and "
        "the swaps that exchange the two clips' first frames, their means and their medians.",
        _rivals(viewer, data, clips),
    )
    report.picture(
        "reconstructions.png",
        "Reconstructions",
        "Each real clip is above its reconstruction, with time running to the right.",
        viewer.reconstructions(data, clips[:4]),
    )
    add(
        "samples",
        "Samples",
        "By row: real clips; their f with a sampled λ; their λ with a sampled f; both sampled.",
        _samples(viewer, *batch),
    )
    names = [[index, data.clips.names[clip]] for index, clip in enumerate(clips.tolist(), 1)]
    report.table("Clips shown", "In the order of the rows and columns.", [["", "clip"], *names])


def _carried(viewer: Viewer, data: Dataset, clips: Tensor) -> Tensor:
    """Clips are short, so each is shown with those that follow it in its recording."""
    sources, runs = data.clips.sources, []
    for clip in clips.tolist():
        later = [i for i in data.split.test.tolist() if i >= clip and sources[i] == sources[clip]]
        runs.append(data.frame_indices(torch.tensor(later))[:_FRAMES_CARRIED])
    looks, motions = (
        padded(data.frames(torch.cat(x)), torch.tensor(list(map(len, x))))
        for x in (runs[-1:] + runs[:-1], runs)
    )
    swaps = [(x, motions[1]) for x in carried(looks, motions, None, viewer.model.retoucher)]
    return pictures.tile(torch.stack([viewer.draw(row) for row in (looks, motions, *swaps)]))


def _rivals(viewer: Viewer, data: Dataset, clips: Tensor) -> Tensor:
    model, looks, motions = viewer.model, data.batch(clips.roll(1)), data.batch(clips)
    static, dynamic = model.encode(motions[0], lengths=motions[1])
    swapped = model.decode(static.roll(1, 0), dynamic, lengths=motions[1])
    swapped = finished(model, looks, motions, swapped)
    swaps = [(x, motions[1]) for x in (swapped, *naive_swaps(looks, motions).values())]
    return pictures.tile(torch.stack([viewer.draw(row) for row in (looks, motions, *swaps)]))


def _samples(viewer: Viewer, x: Tensor, lengths: Tensor | None) -> Tensor:
    model, generator = viewer.model, torch.Generator().manual_seed(0)
    static, dynamic = model.encode(x, lengths=lengths)
    statics = model.sample_static(2 * len(x), generator=generator).chunk(2)
    dynamics = model.sample_dynamic(2 * len(x), x.shape[1], generator=generator).chunk(2)
    pairs = [(static, dynamics[0]), (statics[0], dynamic), (statics[1], dynamics[1])]
    rows = [x, *(model.decode(*pair, lengths=lengths) for pair in pairs)]
    return pictures.tile(torch.stack([viewer.draw((row, lengths)) for row in rows]))
