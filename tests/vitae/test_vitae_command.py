import csv
import dataclasses
import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from flowkit.spatial import CPAB, AffineExpm, warp
from flowkit_examples import vitae
from flowkit_examples.data.read.array import StoredArray
from flowkit_examples.vitae import cli, full_resolution, training
from flowkit_examples.vitae.models.map import Map

SCRIPT = Path(__file__).parents[2] / "examples" / "train_vitae.py"
STORED = Path(__file__).parents[1] / "stored_runs"
ODD_NAME = "<b>=1+1 é.png"


def command(*arguments):
    cli.main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    return line


def pixels(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def blobs(count):
    """Red or blue blobs, 12 high and 10 wide, at random distances across."""
    kinds, x = np.arange(count) % 2, np.random.default_rng(0).uniform(-2, 2, count)
    down, across = np.mgrid[:12, :10]
    glow = np.exp(-((across - 4.5 - x[:, None, None]) ** 2 + (down - 5.5) ** 2) / 5)
    colours = np.array([[255, 60, 0], [0, 60, 255]])[kinds]
    return (glow[..., None] * colours[:, None, None]).astype(np.uint8), kinds, x


def centre(image):
    """The centre of mass of what is bright, in pixels (x, y)."""
    return np.array(ndimage.center_of_mass(np.asarray(image.sum(0)) ** 4)[::-1])


@pytest.fixture(scope="module", autouse=True)
def few_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flowkit_examples.vitae.scoring.IMPORTANCE_SAMPLES", 2)
        yield


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "<i>photos"
    (folder / "more").mkdir(parents=True)
    images, kinds, x = blobs(80)
    names = [ODD_NAME, "=2+2.png", *(f"more/{i}.png" for i in range(78))]
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(folder / name)
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        colours = np.array(["red", "blue"])[kinds]
        csv.writer(file).writerows(
            [("file", "<u>colour", "x"), *zip(names, colours, x, strict=True)]
        )
    return folder


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "blobs"
    command(
        "train",
        "--data",
        photos,
        "--steps",
        100,
        "--width",
        0.25,
        "--appearance",
        2,
        "--perspective",
        4,
        "--transform",
        "expm",
        "--out",
        out,
    )
    return out


@pytest.fixture
def array(tmp_path):
    np.save(tmp_path / "blobs.npy", blobs(12)[0][..., 0])
    return tmp_path / "blobs.npy"


@pytest.fixture
def no_report(monkeypatch):
    quick = dataclasses.replace(
        training.VITAE, score=lambda *_: {}, tables=list, report=lambda *_: None
    )
    monkeypatch.setattr(training, "VITAE", quick)
    monkeypatch.setitem(cli.COMMANDS, "train", quick)
    monkeypatch.setattr("flowkit_examples.training.pictures.plot_history", lambda _: None)
    monkeypatch.setattr("flowkit_examples.training.pictures.save_figure", lambda *_: None)


def test_colour_goes_to_the_appearance_and_position_to_the_perspective(run, photos, tmp_path):
    assert "validation_loss" in (run / "history.csv").read_text()
    command("evaluate", run, "--labels", photos / "labels.csv", "--out", tmp_path)
    factors = json.loads((tmp_path / "metrics.json").read_text())["factors"]
    assert factors["<u>colour"]["appearance"] == 1
    assert factors["x"]["perspective"] > 0.9
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/png') == 9
    assert "&lt;i&gt;photos" in page and "&lt;u&gt;colour" in page
    assert "<i>" not in page and "<u>" not in page


def test_encode_writes_the_models_codes_by_name(run, photos, tmp_path):
    for name in ("codes.npz", "codes.csv"):
        command("encode", run, "--data", photos, "--out", tmp_path / name)
    codes, model = np.load(tmp_path / "codes.npz"), vitae.load(run)
    assert not model.training
    with torch.no_grad():
        expected = model.encode(torch.stack([pixels(photos / name) for name in codes["names"]]))
    np.testing.assert_allclose(codes["appearance"], expected[0], atol=1e-5)
    np.testing.assert_allclose(codes["perspective"], expected[1], atol=1e-5)
    header, *rows = csv.reader((tmp_path / "codes.csv").read_text("utf-8").splitlines())
    assert header[:4] == ["name", "appearance_0", "appearance_1", "perspective_0"]
    assert [row[0] for row in rows[:3]] == [ODD_NAME, "'=2+2.png", "more/0.png"]
    np.testing.assert_allclose(
        np.array(rows)[:, 1:].astype(float), torch.cat(expected, 1), atol=1e-5
    )


def test_canonicalize_lines_the_images_up(run, photos, tmp_path):
    scale = 2
    for out in ("aligned", "aligned.npz"):
        command("canonicalize", run, "--scale", scale, "--out", tmp_path / out)
    stored = np.load(tmp_path / "aligned.npz")
    before, after = (
        torch.stack([pixels(folder / name) for name in stored["names"]])
        for folder in (photos, tmp_path / "aligned")
    )
    assert after.shape == (80, 3, 12 * scale, 10 * scale)
    np.testing.assert_array_equal(stored["images"], (255 * after).round().permute(0, 2, 3, 1))

    def spread(images):
        profile = images[2::2].sum((1, 2))
        return (profile @ torch.linspace(-1, 1, profile.shape[1]) / profile.sum(1)).std()

    assert spread(after) < 0.5 * spread(before)


def test_canonicalize_keeps_files_that_differ_only_in_their_suffix(run, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "a.JPG", "a.JPG.bmp"):
        Image.new("L", (31, 17), 90).save(tmp_path / "in" / name)
    command("canonicalize", run, "--data", tmp_path / "in", "--out", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.png"))) == 3


@pytest.fixture
def large(tmp_path):
    """Two blobs with eight times the detail, in pictures that are wider than the model's frame."""
    (tmp_path / "large").mkdir()
    down, across = np.mgrid[:96, :120]
    for name, x in (("left", 49), ("right", 70)):
        glow = np.exp(-((across - x) ** 2 + (down - 47.5) ** 2) / 320)
        stripes = 40 * (down // 2 % 2) * glow
        image = np.stack([255 * glow, 40 * glow + stripes, 0 * glow], axis=-1)
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / "large" / f"{name}.png")
    return tmp_path / "large"


def test_canonicalize_writes_whole_files_with_the_matrices_that_made_them(run, large, tmp_path):
    for out in ("out", "out.npz"):
        command("canonicalize", run, "--data", large, "--out", tmp_path / out)
    rows = list(csv.DictReader((tmp_path / "out" / "transforms.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["left.png", "right.png"]
    frames = np.load(tmp_path / "out.npz")
    for row, in_frame in zip(rows, frames["matrices"], strict=True):
        before, after = pixels(large / row["name"]), pixels(tmp_path / "out" / row["output"])
        matrix = np.array([[row[k] for k in (a + "x", a + "y", a)] for a in "xy"], float)
        back = np.linalg.inv([*matrix[::-1][:, [1, 0, 2]], [0, 0, 1]])
        expected = ndimage.affine_transform(before[0], back, mode="nearest")
        np.testing.assert_allclose(after[0], expected, atol=2 / 255)
        assert float(row["bend"]) < 1e-3
        # The frame's pixel u covers the file's from 20 + 8u across, and from 8u down.
        to_file = np.array([[8, 0, 23.5], [0, 8, 3.5], [0, 0, 1]])
        np.testing.assert_allclose(
            matrix @ to_file, to_file[:2] @ [*in_frame, [0, 0, 1]], atol=1e-2
        )


def test_an_archive_is_not_unpacked_again_for_each_picture(run, tmp_path, monkeypatch):
    np.savez(tmp_path / "many.npz", blobs(12)[0])
    calls, mapped = [], StoredArray.mapped
    monkeypatch.setattr(StoredArray, "mapped", lambda self: calls.append(1) or mapped(self))
    command("canonicalize", run, "--data", tmp_path / "many.npz", "--out", tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.png"))) == 12 and len(calls) <= 3


def test_a_large_picture_is_moved_in_small_tiles_that_leave_no_seams(monkeypatch):
    image, family = torch.rand(1, 3, 97, 130), CPAB((2, 2))
    t = AffineExpm()(0.2 * torch.randn(1, 6)) @ family(0.3 * torch.randn(1, family.num_params))
    picture, sizes = full_resolution.Original.filling(image, (97, 130)), []
    expected = warp(picture.pixels.float(), t, mode="cubic").clamp(0, 255)
    monkeypatch.setattr(full_resolution, "TILE", 16)
    monkeypatch.setattr(
        full_resolution, "warp", lambda x, *a, **k: sizes.append(x.numel()) or warp(x, *a, **k)
    )
    torch.testing.assert_close(picture.moved(t).float(), expected, atol=0.52, rtol=0)
    assert max(sizes) < image.numel() / 5


def test_a_swap_of_two_files_moves_the_real_pixels_of_one_to_the_others_place(run, large, tmp_path):
    left, right = large / "left.png", large / "right.png"
    for name, donor in (("moved.png", right), ("same.png", left)):
        command("swap", run, "--data", left, "--perspective", donor, "--out", tmp_path / name)
    assert torch.equal(pixels(tmp_path / "same.png"), pixels(left))
    moved = pixels(tmp_path / "moved.png")
    assert moved.shape == (3, 96, 120)
    assert centre(moved) == pytest.approx([70, 47.5], abs=4)  # Half of one of the model's pixels.
    assert moved[1].diff(dim=0).max() > 20 / 255  # The model never saw the stripes.
    command("swap", run, "--data", large, "--out", tmp_path / "grid.png")
    cell = pixels(tmp_path / "grid.png")[:, -193:-97, -80:]
    torch.testing.assert_close(cell, moved[..., 20:100], atol=1.01 / 255, rtol=0)


def test_a_decoded_swap_takes_the_appearance_from_one_file_and_the_perspective_from_another(
    run, photos, tmp_path
):
    red, blue = photos / "more" / "0.png", photos / "more" / "3.png"
    command(
        "swap",
        run,
        "--data",
        red,
        "--perspective",
        blue,
        "--decoded",
        "--out",
        tmp_path / "swap.png",
    )
    model, sheet = vitae.load(run), pixels(tmp_path / "swap.png")
    appearance, perspective = model.encode(torch.stack([pixels(red), pixels(blue)]))
    expected = model.decode(appearance[:1], perspective[1:])[0]
    torch.testing.assert_close(sheet[:, -12:, -10:], expected, atol=1 / 255, rtol=0)
    assert torch.equal(sheet[:, -12:, :10], pixels(red))
    assert torch.equal(sheet[:, :12, -10:], pixels(blue))


@pytest.mark.parametrize(("name", "out"), [("swap", "a.gif"), ("sample", "a.mp4")])
def test_animations_move(run, tmp_path, name, out):
    command(name, run, "--count", 3, "--out", tmp_path / out)
    with av.open(tmp_path / out) as container:
        frames = [
            frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)
        ]
    assert np.abs(frames[0] - frames[len(frames) // 2]).max() > 20


def test_samples_follow_their_seed(run, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        command("sample", run, "--count", 11, "--seed", seed, "--out", tmp_path / f"{name}.png")
    a, b, c = (pixels(tmp_path / f"{name}.png") for name in "abc")
    assert a.shape == (3, 2 * 13 - 1, 8 * 11 - 1)
    assert torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize("flag", ["--data", "--labels"])
def test_evaluating_leaves_the_runs_scores_alone(run, array, photos, capsys, flag):
    before = (run / "metrics.json").read_bytes()
    command("evaluate", run, flag, array if flag == "--data" else photos / "labels.csv")
    assert "ELBO" in capsys.readouterr().out
    assert (run / "metrics.json").read_bytes() == before


def test_the_defaults_train_on_two_faces_of_celebas_size(tmp_path):
    for index, image in enumerate(blobs(2)[0]):
        Image.fromarray(image).resize((178, 218)).save(tmp_path / f"<b>=1+{index}.jpg")
    flags = ("--steps", 2, "--batch-size", 2)
    command("train", "--data", tmp_path, *flags, "--out", tmp_path / "run")
    assert pixels(tmp_path / "run" / "traversals-perspective.png").shape == (
        3,
        6 * 65 - 1,
        7 * 53 - 1,
    )
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "none is held out" in page and "&lt;b&gt;=1+1.jpg" in page


def test_a_baseline_on_idx_files_has_scores_but_nothing_to_undo(idx_folder, tmp_path, capsys):
    flags = (
        "--model",
        "beta-tcvae",
        "--steps",
        2,
        "--width",
        0.1,
        "--bfloat16",
        "--out",
        tmp_path / "run",
    )
    command("train", "--data", idx_folder, *flags)
    assert 0 <= json.loads((tmp_path / "run" / "metrics.json").read_text())["dscore"] <= 1
    assert "no transform to undo" in refusal(
        capsys, "canonicalize", tmp_path / "run", "--out", tmp_path / "c"
    )


def test_reading_flags_reach_the_reader_and_later_commands(tmp_path, capsys, no_report):
    np.save(tmp_path / "a.npy", blobs(6)[0].transpose(1, 2, 3, 0))
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    train = (
        "train",
        "--data",
        tmp_path,
        "--steps",
        1,
        "--out",
        tmp_path / "run",
        "--layout",
        "HWCN",
    )
    assert "broken.png" in refusal(capsys, *train)
    assert not (tmp_path / "run").exists()
    command(*train, "--skip-damaged", "--size", 6, 12, "--channels", 1, "--crop", "pad")
    assert vitae.load(tmp_path / "run").shape == (1, 6, 12)
    command("canonicalize", tmp_path / "run", "--out", tmp_path / "out.npz")
    images = np.load(tmp_path / "out.npz")["images"]
    assert images.shape == (6, 6, 12, 1) and images.any() and not images[:, :, :2].any()


def test_a_runs_own_images_are_not_decoded_again(run, tmp_path, monkeypatch):
    monkeypatch.delattr("flowkit_examples.data.read.image.pages")
    command("encode", run, "--out", tmp_path / "codes.npz")
    assert len(np.load(tmp_path / "codes.npz")["names"]) == 80


@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (8, 64)), ({"preset": "paper"}, (32, 256)), ({"crop": "none", "size": 16}, (2, 16))],
)
def test_large_photographs_are_scaled_down(tmp_path, no_report, options, shape):
    Image.new("L", (2000, 250)).save(tmp_path / "wide.jpg")
    model = vitae.train(tmp_path, tmp_path / "run", steps=1, batch_size=1, width=0.1, **options)
    assert model.shape == (1, *shape)


def test_a_program_trains_on_a_tensor_with_its_own_sides_and_labels(tmp_path, no_report):
    images, kinds, _ = blobs(12)
    sides = ["train"] * 8 + ["test"] * 4
    options = {"labels": kinds, "split": sides, "steps": 1, "width": 0.1, "appearance_kl": 3}
    model = vitae.train(torch.from_numpy(images), tmp_path / "run", **options)
    assert (model.shape, model.kl_weights) == ((3, 12, 10), (3, 1))
    stored = json.loads((tmp_path / "run" / "split.json").read_text())
    assert stored["test"] == [f"data.npy[{row}]" for row in range(8, 12)]


def test_a_new_file_is_never_scored_as_held_out(run, photos, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(cli, "evaluate", lambda _, data: seen.append(data))
    monkeypatch.setattr(type(cli.VITAE), "publish", lambda *_: None)
    added = Path(shutil.copy(photos / "more" / "0.png", photos / "0.png"))
    try:
        command("evaluate", run)
    finally:
        added.unlink()
    scored = {seen[0].names[row] for row in seen[0].split.test}
    assert scored == set(json.loads((run / "split.json").read_text())["test"])


def test_moved_and_renamed_images_keep_their_sides(run, photos, tmp_path, monkeypatch):
    seen, sides = [], json.loads((run / "split.json").read_text())
    monkeypatch.setattr(cli, "evaluate", lambda _, data: seen.append(data))
    monkeypatch.setattr(type(cli.VITAE), "publish", lambda *_: None)
    for side in ("train", "validation", "test"):
        for index, name in enumerate(sides[side]):
            shutil.copy(photos / name, tmp_path / f"{side}{index}.png")
    command("evaluate", run, "--data", tmp_path)
    assert {seen[0].names[row][:4] for row in seen[0].split.test} == {"test"}


def test_a_run_of_format_1_is_trained_again_as_the_release_trained_it(tmp_path, no_report):
    shutil.copy(STORED / "vitae-1-beta-tcvae" / "config.json", tmp_path)
    command("train", "--resume", "--data", STORED / "vitae-tiny.npy", "--out", tmp_path)
    ours, theirs = map(vitae.load, (tmp_path, STORED / "vitae-1-beta-tcvae"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data nowhere", "or use one of bodies, hard-bodies, dsprites, mnist"),
        ("train --data mnist", "pass their folder as --data"),
        ("train --data dsprites --size 32", "never resized"),
        ("train --data dsprites --labels x.csv", "labels of its own"),
        ("train --data {photos} --map-steps 5", "a flag of --preset photographs"),
        ("train --data {photos} --transform expm --cells 3 3", "only with --transform cpab"),
        ("train --data {photos} --model vae --transform cpab", "got --transform"),
        ("train --data {photos} --model vae --appearance-kl 2", "a flag of --model vae"),
        ("train --width 0.001", "at least 0.0625"),
        ("train --data {photos} --labels x.csv", "x.csv"),
        ("train --data {photos} --size 1", "at least 2×2"),
        ("train --size 5000", "at most 1024"),
        ("train --size 1 2 3", "a height and a width"),
        ("train --steps 0", "--steps to be above 0"),
        ("train --learning-rate nan", "--learning-rate to be a finite number"),
        ("train --perspective 9999", "at most 256"),
        ("train --cells 0 4", "--cells to be above 0"),
        ("train --out {run}", "is not empty"),
        ("train --out {run} --resume --appearance 3", "began with --appearance 2"),
        ("evaluate nowhere", "expected a run folder"),
        ("evaluate {run} --data dsprites", "a run that was trained on it"),
        ("encode {run} --out codes.txt", "end in .npz or .csv"),
        ("encode {run} --out {photos}/labels.csv", "one of the inputs"),
        ("sample {run} --count 0", "--count to be above 0"),
        ("swap {run} --count 100000", "lower --count"),
        ("swap {run} --out {photos}/more/1.png --overwrite", "one of the inputs"),
        ("canonicalize {run} --out {photos} --overwrite", "one of the inputs"),
        ("canonicalize {run} --data {photos}/more/1.png --out {photos}/more --overwrite", "inputs"),
        ("canonicalize {run} --out a.png", "end in .npz"),
    ],
)
def test_a_mistake_gets_one_line(line, message, run, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLOWKIT_DATA", raising=False)
    arguments = [word.format(run=run, photos=photos) for word in shlex.split(line)]
    assert message in refusal(capsys, *arguments)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["train", "evaluate", "encode", "swap", "sample", "canonicalize"])
def test_help_shows_defaults_and_an_example(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(name, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert f"Example: flowkit-vitae {name}" in text and "default: cpu" in text


def test_a_damaged_run_is_named(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    config["model"]["model"]["transform"] = "spline"
    (copy / "config.json").write_text(json.dumps(config))
    assert "config.json is damaged" in refusal(capsys, "sample", copy, "--out", tmp_path / "a.png")


def test_a_run_that_blows_up_says_so_in_one_line(array, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        command(
            "train",
            "--data",
            array,
            "--learning-rate",
            100,
            "--preset",
            "paper",
            "--out",
            tmp_path / "run",
        )
    last = capsys.readouterr().err.splitlines()[-1]
    assert "step" in last and "lower --learning-rate" in last


def test_resuming_on_changed_images_is_refused(array, tmp_path, capsys, no_report):
    command("train", "--data", array, "--steps", 1, "--out", tmp_path / "run")
    np.save(array, 255 - np.load(array))
    assert "same data" in refusal(capsys, "train", "--resume", "--out", tmp_path / "run")


def test_a_run_that_stops_in_its_map_ends_as_an_unbroken_one(
    idx_folder, tmp_path, no_report, monkeypatch
):
    options = {"steps": 2, "map_steps": 4, "width": 0.1, "checkpoint_seconds": 0}
    whole, loss = vitae.train(idx_folder, tmp_path / "whole", **options), Map.loss

    def failing(self, *batch, progress, generator):
        assert progress < 0.5
        return loss(self, *batch, progress=progress, generator=generator)

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Map, "loss", failing)
        vitae.train(idx_folder, tmp_path / "broken", **options)
    resumed = vitae.train(None, tmp_path / "broken", resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(idx_folder, tmp_path, no_report):
    flags = ["--data", idx_folder, "--steps", "40", "--batch-size", "4", "--out"]
    script = [sys.executable, SCRIPT, "--checkpoint-seconds", "0", *flags, tmp_path / "killed"]
    with subprocess.Popen(script, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed" / "history.csv").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed" / "model.safetensors").exists()
    command("train", "--resume", "--out", tmp_path / "killed")
    command("train", *flags, tmp_path / "whole")
    weights = [vitae.load(tmp_path / name).state_dict() for name in ("killed", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["photographs", "map"])
def test_the_script_trains_under_torchrun(array, tmp_path, monkeypatch, preset):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # The loopback.
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    flags = ["--data", array, "--preset", preset, "--steps", "3", "--out", tmp_path / "run"]
    done = subprocess.run(
        [*launcher, "--nproc-per-node=2", SCRIPT, *flags],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("report.html") == 1
    assert vitae.load(tmp_path / "run").shape == (1, 12, 10)
