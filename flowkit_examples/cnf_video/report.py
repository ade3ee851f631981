"""A finished run's pictures and ``report.html``."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowkit_examples.cnf_video.dataset import Dataset
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.score_tables import score_tables
from flowkit_examples.cnf_video.trivial import trivial_swaps
from flowkit_examples.cnf_video.views import Viewer
from flowkit_examples.training import pictures
from flowkit_examples.training.report import Report
from flowkit_examples.training.run import Run

_SHOWN = 6
_UNSEEN = "The clips below were held out from training."
_ALL_SEEN = "There were too few clips to hold any out, so these are the training clips."


@torch.no_grad()
def write_report(
    run: Run, model: VideoModel, data: Dataset, test: Tensor, scores: dict[str, Any]
) -> Path:
    viewer, folder = Viewer(model, data.clips.fps), run.path
    clips = data.varied(test, _SHOWN)
    batch = data.batch(clips)
    seen = _ALL_SEEN if len(test) == len(data.lengths) else _UNSEEN
    frame = " × ".join(map(str, model.config.shape))
    report = Report(
        "What stays and what moves",
        f"{Path(run.options.data).absolute().name}: {len(data.lengths):,} clips of up to "
        f"{model.config.frames} frames, each of {frame} values. A clip is split into a static "
        f"code f and a dynamic code λ for each frame. {seen}",
    )
    report.picture(
        "Swaps",
        "Each cell takes f from the real clip at the left of its row, and λ from the real clip at "
        "the top of its column. A row should keep one look, and a column one motion.",
        viewer.save(folder / f"swaps{viewer.suffixes[0]}", viewer.swap_grid(batch, batch)),
    )
    report.picture(
        "Beside swaps without a model",
        "By row: the clips that give the look; those that give the motion; the model's swap; and "
        "the swaps that exchange the two clips' first frames, their means and their medians.",
        viewer.save(folder / f"trivial{viewer.suffixes[0]}", _rivals(viewer, data, clips)),
    )
    for table in score_tables(scores):
        report.table(*table)
    pictures.save_image(folder / "reconstructions.png", viewer.reconstructions(data, clips[:4]))
    report.picture(
        "Reconstructions",
        "Each real clip is above its reconstruction, with time running to the right.",
        folder / "reconstructions.png",
    )
    report.picture(
        "Samples",
        "By row: real clips; their f with a sampled λ; their λ with a sampled f; both sampled.",
        viewer.save(folder / f"samples{viewer.suffixes[0]}", _samples(viewer, *batch)),
    )
    pictures.save_figure(folder / "losses.png", pictures.plot_history(run.history))
    report.picture(
        "Loss curves",
        "Terms are unweighted, for one frame or one clip. The dotted line marks the weights that "
        "were kept, which had the lowest loss on validation clips.",
        folder / "losses.png",
    )
    names = [[index, data.clips.names[clip]] for index, clip in enumerate(clips.tolist(), 1)]
    report.table("Clips shown", "In the order of the rows and columns.", [["", "clip"], *names])
    report.write(folder / "report.html")
    return folder / "report.html"


def _rivals(viewer: Viewer, data: Dataset, clips: Tensor) -> Tensor:
    model, looks, motions = viewer.model, data.batch(clips.roll(1)), data.batch(clips)
    static, dynamic = model.encode(motions[0], lengths=motions[1])
    swapped = model.decode(static.roll(1, 0), dynamic, lengths=motions[1])
    swaps = [(x, motions[1]) for x in (swapped, *trivial_swaps(looks, motions).values())]
    return pictures.tile(torch.stack([viewer.draw(row) for row in (looks, motions, *swaps)]))


def _samples(viewer: Viewer, x: Tensor, lengths: Tensor | None) -> Tensor:
    model, generator = viewer.model, torch.Generator().manual_seed(0)
    static, dynamic = model.encode(x, lengths=lengths)
    statics = model.sample_static(2 * len(x), generator=generator).chunk(2)
    dynamics = model.sample_dynamic(2 * len(x), x.shape[1], generator=generator).chunk(2)
    pairs = [(static, dynamics[0]), (statics[0], dynamic), (statics[1], dynamics[1])]
    rows = [x, *(model.decode(*pair, lengths=lengths) for pair in pairs)]
    return pictures.tile(torch.stack([viewer.draw((row, lengths)) for row in rows]))
