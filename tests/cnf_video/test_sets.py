"""The sets that are composed from a user's own copy of public data."""

import numpy as np
import pytest
import torch
from PIL import Image

from flowkit_examples.cnf_video.data import open_dataset
from flowkit_examples.cnf_video.recipe import Train
from flowkit_examples.data.sets.lpc import PARTS
from flowkit_examples.errors import InputError


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_mpi3d_clips_show_their_own_factors_and_tracks(tmp_path, save):
    """Each image is one pixel, whose bytes spell its row in the file."""
    rows = np.arange(1_036_800)
    images = np.stack([rows >> 16, rows >> 8, rows], -1).astype(np.uint8)
    save(tmp_path / "real", images[:, None, None])
    data = open_dataset(Train(data=str(next(tmp_path.iterdir())), frames=6))
    pixels = (255 * data.batch(torch.arange(500))[0].flatten(2)).round().long().numpy()
    found = np.unravel_index(pixels @ [2**16, 2**8, 1], (6, 6, 2, 3, 3, 40, 40))
    for values, factor in zip(found[:5], data.factors.values(), strict=True):
        assert (values == factor[:500, None].numpy()).all()
    _, _, size, _, light, *track = found
    speeds = np.abs(np.diff(track)).max(2)
    moving = [speeds[:, light[:, 0] == kind].any(1).tolist() for kind in range(3)]
    assert moving == [[True, False], [False, True], [True, True]]
    assert [speeds[:, size[:, 0] == kind].max() for kind in range(2)] == [4, 2]


@pytest.fixture
def sheets(tmp_path):
    """Every sheet is clear, but for pixels that spell its style and each cell's row and column."""
    rows, columns = np.mgrid[:21, :13]
    for layer, part in enumerate((*PARTS, "shoes")):
        (tmp_path / part).mkdir()
        for style in [1] if part == "shoes" else range(6):
            sheet = np.zeros((1344, 832, 4), np.uint8)
            sheet[::64, layer::64] = np.stack([0 * rows + style, rows, columns, 0 * rows + 255], -1)
            sheet[1::64, ::64] = [layer, 0, 0, 255]
            Image.fromarray(sheet).save(tmp_path / part / f"{style}.png", compress_level=1)
    return tmp_path


def test_lpc_clips_come_from_the_right_cells_of_the_right_sheets(sheets):
    data = open_dataset(Train(data=str(sheets)))
    clip = data.clips.names.index("character 5203 right slash")
    frames = (255 * data.batch(torch.tensor([clip]))[0][0]).round()
    assert frames[0, 0, 0, :5].tolist() == [5, 2, 0, 3, 1]
    assert frames[:, 1:, 0, 0].tolist() == [[15, column] for column in (0, 1, 2, 3, 4, 5, 4, 0)]
    assert frames[0, 0, 1, 0] == 4
    train, test = (
        {data.clips.sources[i] for i in part.tolist()} for part in data.fixed_split()[::2]
    )
    assert (len(train), len(test), train & test) == (1000, 296, set())


def test_a_sheet_of_another_size_is_named(sheets):
    Image.new("RGBA", (64, 64)).save(sheets / "hair" / "2.png")
    with pytest.raises(InputError, match=r"hair.2\.png has 64×64"):
        open_dataset(Train(data=str(sheets)))
