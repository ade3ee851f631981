"""Pictures, animations and plots. Images are floats in [0, 1], ``(..., C, H, W)``."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from flowkit_examples import files
from flowkit_examples.training.animation import write_animation
from flowkit_examples.training.log import PREFIX, best_row


def tile(images: Tensor, *, gap: int = 1) -> Tensor:
    """Lay ``(rows, columns, ..., C, H, W)`` out as one ``(..., C, height, width)``, on white."""
    padded = F.pad(images, (0, gap, 0, gap), value=1.0)
    sheet = padded.movedim(0, -3).movedim(0, -2).flatten(-4, -3).flatten(-2)
    return sheet[..., : sheet.shape[-2] - gap, : sheet.shape[-1] - gap]


def with_donors(grid: Tensor, row_donors: Tensor, column_donors: Tensor) -> Tensor:
    """Tile a swap grid, with each row's donor at its left and each column's above, set apart."""
    gap = max(grid.shape[-1] // 8, 2)
    top, left = tile(column_donors[None]), tile(row_donors[:, None])
    top = F.pad(top, (left.shape[-1] + gap, 0, 0, gap), value=1.0)
    return torch.cat([top, torch.cat([F.pad(left, (0, gap), value=1.0), tile(grid)], -1)], -2)


def save_image(path: Path, image: Tensor) -> None:
    """Write floats or bytes ``(C, H, W)`` in the format of the path's suffix."""
    with files.atomic(path) as partial:
        Image.fromarray(to_bytes(image)[..., 0 if len(image) == 1 else slice(3)]).save(partial)


def save_animation(path: Path, frames: Tensor, fps: float) -> None:
    """Write ``(T, C, H, W)`` as a looping GIF or as H.264 in an mp4, by the path's suffix."""
    write_animation(path, ((i / fps, frame) for i, frame in enumerate(to_bytes(frames), 1)))


def save_figure(path: Path, figure: Figure) -> None:
    with files.atomic(path) as partial:
        figure.savefig(partial, dpi=110)


def plot_history(history: dict[str, list[dict[str, float]]]) -> Figure:
    """Draw one panel for each term of each stage, with its held-out curve if it has one."""
    panels = [
        (stage, term, rows)
        for stage, rows in history.items()
        for term in (rows[0] if rows else ())
        if term not in ("step", "gradient_norm") and not term.startswith(PREFIX)
    ]
    columns = 3
    lines = max(math.ceil(len(panels) / columns), 1)
    figure = Figure(figsize=(3 * columns, 2 * lines))
    for index, (stage, term, rows) in enumerate(panels):
        # Placed by hand, since finding a layout for twenty panels takes seconds.
        line, column = divmod(index, columns)
        corner = (column + 0.22) / columns, (lines - line - 0.8) / lines
        axes = figure.add_axes((*corner, 0.73 / columns, 0.64 / lines))
        axes.locator_params(nbins=3)
        values = np.array([row[term] for row in rows])
        marker = "." if len(rows) < 20 else ""
        axes.plot([row["step"] for row in rows], values, marker=marker, label="training")
        # The first steps are so far off that they would flatten the rest.
        settled = values[len(values) // 20 :]
        if best := best_row(rows):
            steps, held_out = np.array(
                [(row["step"], row[PREFIX + term]) for row in rows if PREFIX + term in row]
            ).T
            axes.plot(steps, held_out, marker=".", label="validation")
            axes.axvline(best["step"], color="grey", linestyle=":", label="kept")
            settled = np.append(settled, held_out[np.isfinite(held_out)])
            if not any(other.get_legend() for other in figure.axes):
                axes.legend(fontsize=8, frameon=False)
        if margin := 0.1 * np.ptp(settled):
            axes.set_ylim(settled.min() - margin, settled.max() + margin)
        axes.set_title(f"{stage}: {term.replace('_', ' ')}", fontsize=10, y=1)
        axes.set_xlabel("step", fontsize=8)
        axes.xaxis.set_label_coords(0.5, -0.18)
        axes.yaxis.set_label_coords(0, 0)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def to_bytes(images: Tensor) -> np.ndarray:
    """Bytes ``(..., H, W, C)``, from floats or bytes."""
    if images.is_floating_point():
        images = (255 * images.detach().cpu().float().nan_to_num().clamp(0, 1)).round().byte()
    return images.movedim(-3, -1).contiguous().numpy()
