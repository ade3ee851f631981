import math
import struct

import numpy as np
import pytest
import torch

from flowkit_examples.data.sets.bodies import make_bodies, render_bodies
from flowkit_examples.data.sets.dsprites import DSprites, holds_dsprites
from flowkit_examples.data.sets.mnist import perturb, read_idx, read_mnist
from flowkit_examples.errors import InputError
from flowkit_examples.vitae.data import open_images
from flowkit_examples.vitae.recipe import Train


def moments(images):
    """Each image's centre of mass (x, y), and the clockwise angle of its long axis in degrees."""
    mass = images[:, 0] / images.sum((1, 2, 3))[:, None, None]
    y, x = torch.meshgrid(*map(torch.arange, mass.shape[1:]), indexing="ij")
    cx, cy = ((mass * axis).sum((1, 2), keepdim=True) for axis in (x, y))
    xx, xy, yy = (
        (mass * a * b).sum((1, 2))
        for a, b in ((x - cx, x - cx), (x - cx, y - cy), (y - cy, y - cy))
    )
    return cx.flatten(), cy.flatten(), torch.atan2(2 * xy, xx - yy) * 90 / math.pi


@pytest.mark.parametrize(
    ("hard", "whole", "corners"), [(False, 27092554, 448735), (True, 27006738, 445981)]
)
def test_the_bodies_are_the_ones_that_the_published_scores_used(hard, whole, corners):
    images, _ = make_bodies(hard, 400)
    assert images.shape == (400, 1, 48, 40)
    # Another processor may round a few edge pixels the other way.
    assert images.sum().item() == pytest.approx(whole, rel=1e-6)
    assert images[::7, 0, :20, :17].sum().item() == pytest.approx(corners, rel=1e-5)


def test_hard_bodies_lean_as_their_factor_says():
    images, factors = make_bodies(True, 400)
    lean, tight = moments(images / 255)[2] % 180 - 90, factors["pose"] == 0
    torch.testing.assert_close(lean[tight], factors["lean"][tight], atol=1, rtol=0)


def test_poses_raise_and_spread_the_arms():
    half, zeros = torch.full((4,), 0.5), torch.zeros(4)
    images = render_bodies(torch.arange(4), half, 2 * half, zeros, zeros)
    widths, heights = images.amax(2).sum((1, 2)), moments(images)[1]
    assert min(widths[1], widths[3]) > max(widths[0], widths[2]) + 8
    assert max(heights[2:]) < min(heights[:2]) - 2


def test_perturb_reports_the_pose_that_it_applied():
    bars = torch.zeros(200, 1, 24, 32)
    bars[..., 11:13, 8:24] = 1
    images, poses = perturb(bars, torch.Generator().manual_seed(0))
    x, y, angle = moments(images)
    torch.testing.assert_close(angle, poses[:, 0], atol=0.3, rtol=0)
    torch.testing.assert_close(
        torch.stack([x - 15.5, y - 11.5], 1), poses[:, 1:], atol=0.05, rtol=0
    )
    limits = torch.tensor([20.0, 3, 3])
    for extreme in (poses.amax(0), -poses.amin(0)):
        assert ((0.9 * limits < extreme) & (extreme <= limits)).all()


@pytest.mark.parametrize("gzipped", [True, False])
@pytest.mark.parametrize(
    "name", ["{}-idx{}-ubyte.gz", "{}.idx{}-ubyte", "{0}-idx{1}-ubyte/{0}-idx{1}-ubyte"]
)
def test_idx_files_are_found_however_they_were_unpacked(tmp_path, write_idx, name, gzipped):
    pixels = np.arange(24).reshape(2, 3, 4)
    write_idx(tmp_path / name.format("train-images", 3), pixels, gzipped)
    write_idx(tmp_path / name.format("train-labels", 1), np.array([7, 2]), gzipped)
    images, labels = read_mnist(tmp_path, "train")
    assert images[:, 0].tolist() == pixels.tolist()
    assert labels.tolist() == [7, 2]


@pytest.mark.parametrize("gzipped", [True, False])
@pytest.mark.parametrize("kept", [0, 3, 10, -1])
def test_a_cut_idx_file_is_named(tmp_path, write_idx, kept, gzipped):
    write_idx(path := tmp_path / "cut", np.ones((2, 3, 4)), gzipped)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cannot read .*cut"):
        read_idx(path)


def test_other_faults_of_idx_files_are_explained(idx_folder, write_idx):
    labels = idx_folder / "t10k-labels-idx1-ubyte.gz"
    for content, message in [
        (b"<html>Not found</html>", "to be an IDX file"),
        (struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**31), "at most 2 GiB"),
        (struct.pack(">HBBIB", 0, 8, 1, 1, 5), "a label for each of 12"),
    ]:
        labels.write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_mnist(idx_folder, "t10k")
    labels.unlink()
    with pytest.raises(InputError, match="expected t10k-labels"):
        read_mnist(idx_folder, "t10k")


def test_real_mnist(real_data):
    data = open_images(Train(data=str(real_data / "mnist")))
    assert tuple(map(len, data.split)) == (55_000, 5_000, 10_000)
    assert data.factors["digit"][data.split.test[:5]].tolist() == [7, 2, 1, 0, 4]
    assert data.read(torch.arange(60_000)).mean().item() == pytest.approx(0.1307, abs=1e-4)


def test_digits_are_perturbed_afresh_for_training_and_alike_for_scoring(idx_folder):
    data, generator = open_images(Train(data=str(idx_folder))), torch.Generator().manual_seed(0)
    first, second = (data.load_batch(torch.arange(4), generator)[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(next(data.batches(data.split.test)), next(data.batches(data.split.test)))


def test_procedural_sprites_follow_the_published_order():
    sprites = DSprites()
    ellipses = [
        (1, 5, 0, 0, 16),
        (1, 5, 0, 31, 16),
        (1, 5, 0, 0, 31),
        (1, 0, 0, 0, 16),
        (1, 5, 5, 9, 9),
    ]
    rows = torch.from_numpy(np.ravel_multi_index(np.transpose(ellipses), (3, 6, 40, 32, 32)))
    images = sprites.images(rows)
    x, y, angle = moments(images)
    assert images.unique().tolist() == [0, 1]
    assert (x[1] - x[0], y[1] - y[0]) == pytest.approx((31, 0), abs=1e-3)
    assert (x[2] - x[0], y[2] - y[0]) == pytest.approx((0, 15), abs=1e-3)
    assert (images[0].sum() / images[3].sum()).item() == pytest.approx(4, rel=0.1)
    assert angle[4].item() == pytest.approx(45, abs=2)
    assert sprites.factors()["x"][rows].tolist() == [0, 31, 0, 0, 9]


@pytest.fixture
def archive(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "imgs": rng.integers(0, 2, (30, 64, 64), np.uint8),
        "latents_classes": rng.integers(0, 3, (30, 6)),
    }
    np.savez_compressed(tmp_path / "sprites.npz", **arrays, metadata=np.array({"pickled": True}))
    return tmp_path / "sprites.npz", arrays


def test_a_users_sprites_are_read_in_chunks_without_their_metadata(archive, monkeypatch):
    monkeypatch.setattr("flowkit_examples.data.sets.dsprites.CHUNK", 7)
    path, arrays = archive
    data = open_images(Train(data=str(path)))
    assert data.kind == "dsprites"
    np.testing.assert_array_equal(data.read(torch.arange(30))[:, 0], arrays["imgs"])
    np.testing.assert_array_equal(
        np.stack([*data.factors.values()], 1), arrays["latents_classes"][:, 1:]
    )
    assert sorted(torch.cat(data.split).tolist()) == list(range(30))


def test_damaged_sprites_are_named_and_other_archives_are_not_sprites(archive, tmp_path):
    path, arrays = archive
    np.savez(tmp_path / "other.npz", imgs=arrays["imgs"])
    assert not holds_dsprites(tmp_path / "other.npz")
    content = bytearray(path.read_bytes())
    content[15_000] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"sprites\.npz"):
        open_images(Train(data=str(path)))
