"""The motion side of the scores for sprites, whose true tracks are known."""

from typing import Any

from torch import Tensor

from flowkit.metrics import probe_accuracy
from flowkit_examples.cnf_video.trivial import SUMMARIES
from flowkit_examples.data.sets import sprites
from flowkit_examples.data.sets.moving_sprites import MovingSprites


def track_scores(
    data: MovingSprites, clips: Tensor, donors: Tensor, found: dict[str, Tensor], static: Tensor
) -> dict[str, Any]:
    """Compare the centres ``found`` in decoded clips, each ``(N, T, 2)``, with the true tracks.

    ``clips`` gave λ, ``donors`` gave f, and ``static`` holds the f of ``clips``.
    """
    track, unrelated = (sprites.centre(data.positions[rows]) for rows in (clips, donors))
    # In c-dSprites a size limits the range, so only a sprite of the same size can take any track.
    same = data.margins[clips] == data.margins[donors]
    chance = (track - unrelated)[same].norm(dim=-1).mean()

    def error(name: str) -> float:
        return ((found[name] - track)[same].norm(dim=-1).mean() / chance).item()

    scores: dict[str, Any] = {
        "motion": error("swapped"),
        "motion_reconstructed": error("reconstructed"),
        "trivial": {name: error(name) for name in SUMMARIES if name in found},
    }
    if not same.all():
        # Half a grid step of slack, since the centre is found from pixels.
        reach = 0.5 - sprites.centre(data.margins[donors] - 0.5)
        inside = (found["swapped"] - 0.5).abs().amax(-1) <= reach[:, None]
        scores["inside_range"] = inside[~same].double().mean().item()
    right, low = (track.mean(1) > 0.5).long().T
    scores["quadrant_from_static"] = probe_accuracy(static, 2 * low + right)
    grid_step = (sprites.centre(track.new_ones(())) - sprites.centre(track.new_zeros(()))).item()
    for order, key in enumerate(("speed", "acceleration"), 1):
        if track.shape[1] > order and "new_dynamic" in found:
            scores[key] = {
                name: found[name].diff(order, 1).norm(dim=-1).mean().item() / grid_step
                for name in ("real", "new_dynamic")
            }
    return scores
