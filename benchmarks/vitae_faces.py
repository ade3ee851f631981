"""C-VITAE with CPAB on a folder of 178×218 colour JPEGs, the size of CelebA's.

    OMP_NUM_THREADS=1 python -m benchmarks.vitae_faces

The faces are drawn here. It resumes as benchmarks.vitae_table does, and writes the time for a step
and docs/images/vitae-faces.jpg.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from benchmarks.pages import IMAGES, markdown, publish
from benchmarks.vitae_runs import RUNS, Scores, measure, stored
from flowkit_examples.training.pictures import save_image
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.datasets import ImageSet
from flowkit_examples.vitae.training import Options
from flowkit_examples.vitae.views import traversals

COUNT, STEPS, BATCH_SIZE = 500, 800, 8


def draw_faces(folder: Path) -> None:
    """Write faces that differ in hair and skin colour, and in width, height and position."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, (hair, skin, *pose) in enumerate(np.random.default_rng(0).random((COUNT, 6))):
        centre = np.array([79, 99]) + 20 * np.array(pose[:2])
        radius = np.array([38, 50]) + 16 * np.array(pose[2:])
        image = Image.new("RGB", (178, 218), (70, 110, 150))
        for x, y, across, down, colour in [
            (0, -0.2, 1.15, 1.0, (30 + 215 * hair, 20 + 180 * hair, 10 + 60 * hair)),
            (0, 0.2, 0.9, 0.9, (120 + 130 * skin, 80 + 130 * skin, 55 + 130 * skin)),
            (-0.35, 0, 0.14, 0.08, (20, 20, 30)),
            (0.35, 0, 0.14, 0.08, (20, 20, 30)),
            (0, 0.6, 0.35, 0.08, (170, 40, 50)),
        ]:
            corners = centre + radius * np.array([[x - across, y - down], [x + across, y + down]])
            ImageDraw.Draw(image).ellipse(corners.ravel().tolist(), tuple(map(int, colour)))
        image.save(folder / f"{index:06}.jpg", quality=95)


@torch.no_grad()
def score(model: Autoencoder, data: ImageSet) -> Scores:
    images = data.read(data.test)
    sheet = traversals(model, images[0], range(sum(model.sizes)))
    save_image(IMAGES / "vitae-faces.jpg", torch.nn.functional.avg_pool2d(sheet, 2))
    guesses = {
        "error": model.decode(*model.encode(images)),
        "error_of_the_mean_face": data.read(data.train).mean(0),
    }
    return {name: (guess - images).square().mean().sqrt().item() for name, guess in guesses.items()}


def main() -> None:
    folder = RUNS / "drawn-faces"
    if stored("faces") is None:
        draw_faces(folder)
    options = Options(data=str(folder), transform="cpab", steps=STEPS, batch_size=BATCH_SIZE)
    measure("faces", options, score)
    run = stored("faces")
    header = ["batch", "CPU seconds a step", "RMS error", "RMS error of the mean face"]
    figures = [run["cpu_seconds"] / run["steps"], run["error"], run["error_of_the_mean_face"]]
    table = markdown(header, [[run["batch_size"], *(f"{figure:.3f}" for figure in figures)]])
    publish("vitae-results.md", "faces", table)


if __name__ == "__main__":
    main()
