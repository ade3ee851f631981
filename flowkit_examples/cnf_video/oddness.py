"""Each frame's log-likelihood along a recording of any length, and its plot."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from flowkit_examples.cnf_video.dataset import Dataset
from flowkit_examples.cnf_video.model import VideoModel

PLOTTED = 8

_WINDOWS_AT_ONCE = 32


def frame_scores(model: VideoModel, data: Dataset, clip: int) -> Tensor:
    """Score a recording in half-overlapping windows as long as the clips that the model knows.

    Each frame takes its score from the window in which it has the most past.
    """
    length = int(data.lengths[clip])
    window = min(model.config.frames, length)
    starts = torch.tensor([*range(0, length - window, max(window // 2, 1)), length - window])
    scores, done = torch.empty(length), 0
    for group in starts.split(_WINDOWS_AT_ONCE):
        indices = data.starts[clip] + group[:, None] + torch.arange(window)
        videos = data.frames(indices.flatten()).unflatten(0, indices.shape)
        for start, row in zip(group.tolist(), model.frame_log_prob(videos), strict=True):
            scores[done : start + window] = row[done - start :]
            done = start + window
    return scores


def plot_scores(scores: dict[str, Tensor]) -> Figure:
    """Plot the recordings that hold the least likely frames, and mark those frames."""
    names = sorted(scores, key=lambda name: scores[name].min().item())[:PLOTTED]
    figure = Figure(figsize=(8, 0.6 + 1.4 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        lowest = int(scores[name].argmin())
        axes.plot(scores[name])
        axes.plot(lowest, scores[name][lowest], "o", color="tab:red")
        title = f"{name.encode(errors='replace').decode()}: least likely at frame {lowest}"
        axes.set_title(title, fontsize=10, loc="left", parse_math=False)
        if scores[name][lowest] < -1000:
            axes.set_yscale("symlog", linthresh=100)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("frame, counted from 0", fontsize=10)
    figure.supylabel("log-likelihood, nats", fontsize=10)
    return figure
