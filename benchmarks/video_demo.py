"""The scores of ``make demo`` by seed: ``python -m benchmarks.video_demo``.

Finished seeds are not trained again, and a broken one resumes.
"""

import json
import statistics
from pathlib import Path

import torch
from PIL import Image, ImageSequence

from benchmarks.pages import IMAGES, RESULTS
from flowkit_examples import cnf_video, files, launch
from flowkit_examples.data.sets.moving_sprites import MovingSprites

SEEDS = (0,)


def scores_of(seed: int) -> dict[str, float]:
    out = Path("runs", f"video-demo-{seed}")
    if not (out / "report.html").exists():
        flags = ["--preset", "sprites", "--steps", "1100", "--autoencoder-steps", "1200"]
        flags += ["--seed", str(seed), "--out", str(out)]
        launch.video(["train", *flags, *["--resume"] * out.exists()])
    if seed == SEEDS[0]:
        enlarge(out / "swaps.gif", IMAGES / "swaps.gif")
    return flattened(json.loads((out / "metrics.json").read_text())) | {
        "splices_found": splices_found(cnf_video.load(out))
    }


def enlarge(source: Path, target: Path) -> None:
    """Double the pixels, which a Markdown page would otherwise blur."""
    with Image.open(source) as gif:
        size = (2 * gif.width, 2 * gif.height)
        first, *rest = (
            f.convert("RGB").resize(size, Image.Resampling.NEAREST)
            for f in ImageSequence.Iterator(gif)
        )
    first.save(target, save_all=True, append_images=rest, duration=160, loop=0)


def splices_found(model: cnf_video.VideoModel, count: int = 500) -> float:
    """Put one frame of another clip in each of some new clips; how often is it the least likely?"""
    clips = MovingSprites(count, 8, model.size, causal=False, seed=1)
    videos = clips.frames(torch.arange(8 * count)).unflatten(0, (count, 8))
    rows, places = torch.arange(count), torch.arange(count) % 8
    videos[rows, places] = videos[rows - 1, places]
    return round((model.frame_log_prob(videos).argmin(1) == places).double().mean().item(), 4)


def flattened(scores: dict, prefix: str = "") -> dict[str, float]:
    flat = {}
    for name, value in scores.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{name}/")
        elif isinstance(value, float):
            flat[prefix + name] = float(f"{value:.4g}")
    return flat


def main() -> None:
    runs = [scores_of(seed) for seed in SEEDS]
    table = {name: [run[name] for run in runs] for name in runs[0]}
    files.write_json(RESULTS / "video_demo.json", table)
    for name, values in table.items():
        print(f"{name:40} median {statistics.median(values):<10.4g} seeds {values}")


if __name__ == "__main__":
    main()
