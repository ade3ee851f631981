"""Recordings in which the action, like the person, is the same from start to end."""

import csv
import json

import numpy as np
import pytest
import scipy.io.wavfile
import soundfile
import torch
from torch.testing import assert_close

from flowkit_examples import cnf_video, files
from flowkit_examples.data import read_clips
from flowkit_examples.data.read.audio import read_spectrograms, sound_of
from tests.cnf_video.clips import BRIEF, BRIEF_VIDEO, command, moving_bar, write_video

COLUMNS = ["Left (mm)", "=Right", "Head", "Girth"]
BUILDS = 1000 + 10 * np.array([[0, 1, 0, 0], [1, 0, 1, 3], [0, 0, 1, 6], [1, 1, 0, 9]])


def gesture(who, what, frames, rng=None):
    """Each person has a build, and each action raises one part of it for a while."""
    steps = np.tile(BUILDS[who], (frames, 1)).astype(float)
    steps[:, what] += 60 * np.sin(np.linspace(0, np.pi, frames)) ** 2
    return steps if rng is None else steps + rng.normal(0, 1, steps.shape)


def write_table(path, steps):
    path.parent.mkdir(exist_ok=True)
    rows = [[f"{0.02 * t:.2f}", *step] for t, step in enumerate(steps)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["time", *COLUMNS], *rows])
    return path


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("people"), np.random.default_rng(0)
    for who, what, take in np.ndindex(4, 3, 4):
        write_table(folder / f"p{who}" / f"{what}-{take}.csv", gesture(who, what, 12 + take, rng))
    return folder


@pytest.fixture(scope="module", params=[[], ["--groups", "folders"]], ids=["alone", "grouped"])
def gestures(request, people, tmp_path_factory):
    out = tmp_path_factory.mktemp("gestures")
    flags = ["--steps", 300, "--hidden", 32, "--batch-size", 24, *request.param]
    if request.param:  # Everybody is trained on, as without groups.
        names = [path.relative_to(people).as_posix() for path in people.glob("*/*")]
        held_out = {"0-3.csv": "test", "1-3.csv": "validation"}
        sides = [(name, held_out.get(name[3:], "train")) for name in names]
        files.write_csv(table := out.with_suffix(".csv"), [("name", "side"), *sides])
        flags += ["--split", table]
    with pytest.MonkeyPatch.context() as patch:  # No test here judges the motion prior's samples.
        patch.setattr("flowkit_examples.cnf_video.training._MOST_MOTION_STEPS", 20)
        command("train", "--data", people, "--out", out, *flags)
    return out


def test_a_swap_takes_the_person_from_one_clip_and_the_action_from_the_other(gestures):
    model, kinds = cnf_video.load(gestures), list(np.ndindex(4, 3))
    clips = torch.tensor(np.stack([gesture(*kind, 14) for kind in kinds])).float()
    static, dynamic = model.encode(clips)
    looks, motions = torch.cartesian_prod(*[torch.arange(12)] * 2).T
    swaps = model.decode(static[looks], dynamic[motions])
    nearest = torch.cdist(swaps.flatten(1), clips.flatten(1)).argmin(1)
    # By chance, a third and a quarter would be right.
    least = 0.95 if json.loads((gestures / "config.json").read_text())["options"]["groups"] else 0.8
    assert (nearest % 3 == motions % 3).double().mean() > least
    assert (nearest // 3 == looks // 3).double().mean() > least


def test_a_table_comes_out_as_it_went_in(gestures, tmp_path):
    look = write_table(tmp_path / "a.csv", gesture(3, 0, 12))
    motion = write_table(tmp_path / "b.csv", gesture(0, 1, 300))
    for name in "out.csv", "out.npy":
        command("swap", gestures, "--static", look, "--dynamic", motion, "--out", tmp_path / name)
    header, *rows = csv.reader((tmp_path / "out.csv").open())
    assert header == ["time", "Left (mm)", "'=Right", "Head", "Girth"]
    assert [row[0] for row in rows] == [f"{0.02 * t:.2f}" for t in range(300)]
    values = np.array(rows, dtype="f4")[:, 1:]
    assert np.array_equal(values, np.load(tmp_path / "out.npy"))
    assert np.abs(values - gesture(3, 1, 300)).mean() < 8
    command("sample", gestures, "--frames", 5, "--out", tmp_path / "new.csv")
    header, *rows = csv.reader((tmp_path / "new.csv").open())
    assert (header[0], np.shape(rows)) == ("Left (mm)", (5, 4))


def test_columns_are_matched_by_name(gestures, tmp_path):
    usual = write_table(tmp_path / "a.csv", gesture(3, 0, 12))
    lines = [",".join(line.split(",")[::-1]) for line in usual.read_text().splitlines()]
    (tmp_path / "b.csv").write_text("\n".join(lines))
    for name in "ab":
        command(
            "encode",
            gestures,
            "--data",
            tmp_path / f"{name}.csv",
            "--out",
            tmp_path / f"{name}.npz",
        )
    assert np.array_equal(*(np.load(tmp_path / f"{name}.npz")["dynamic"] for name in "ab"))


def test_the_report_gives_each_stages_validation_loss(gestures):
    kept = json.loads((gestures / "metrics.json").read_text())["kept"]
    history = list(csv.DictReader((gestures / "history.csv").open()))
    for stage in "look", "flow", "motion":
        curve = [row["validation_loss"] for row in history if row["stage"] == stage]
        assert kept[stage]["validation"] == min(map(float, filter(None, curve)))


def test_groups_from_a_table_are_those_from_folders(people, tmp_path):
    names = [str(path.relative_to(people)) for path in people.glob("*/*")]
    (tmp_path / "who.csv").write_text("file,who\n" + "".join(f"{n},p{n[1]}\n" for n in names))
    weights = []
    for index, flags in enumerate(
        [["--groups", tmp_path / "who.csv"], ["--groups", "folders"], []]
    ):
        command("train", "--data", people, "--out", tmp_path / str(index), *BRIEF, *flags)
        weights.append(cnf_video.load(tmp_path / str(index)).state_dict())
    assert_close(weights[0], weights[1], atol=0, rtol=0)
    assert any(not torch.equal(value, weights[2][name]) for name, value in weights[1].items())


@pytest.mark.parametrize(
    ("inside", "flags", "message"),
    [
        ("p0", ["--groups", "folders"], "inside a folder"),
        ("", ["--groups", "one.csv"], "two groups or more"),
        ("", ["--groups", "two.csv"], "keep only the column of groups"),
        ("", ["--groups", "absent.csv"], "absent.csv"),
        ("", ["--groups", "folders", "--preset", "paper"], "--preset recordings"),
        ("", ["--autoencoder", "nowhere"], "expected a run folder"),
    ],
)
def test_a_mistake_is_named_before_any_training(
    people, tmp_path, monkeypatch, capsys, inside, flags, message
):
    monkeypatch.chdir(tmp_path)
    names = [path.relative_to(people) for path in people.glob("*/*")]
    (tmp_path / "one.csv").write_text("file,who\n" + "".join(f"{n},ann\n" for n in names))
    (tmp_path / "two.csv").write_text("file,who,what\n" + "".join(f"{n},a,b\n" for n in names))
    with pytest.raises(SystemExit, match="2"):
        command("train", "--data", people / inside, "--out", "run", *flags)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


def test_an_array_keeps_its_axes(tmp_path):
    (data := tmp_path / "data").mkdir()
    for n in range(3):
        np.save(data / f"{n}.npy", np.random.default_rng(n).random((6 + n, 5, 3)))
    command("train", "--data", data, "--out", tmp_path / "run", *BRIEF)
    donors = ["--static", data / "0.npy", "--dynamic", data / "2.npy"]
    command("swap", tmp_path / "run", *donors, "--out", tmp_path / "swap.npy")
    assert np.load(tmp_path / "swap.npy").shape == (8, 5, 3)


def vowel(seconds):
    t = np.arange(int(8000 * seconds)) / 8000
    phase = 2 * np.pi * (120 * t + 30 * t**2)
    return sum(0.2 / n * np.sin(n * phase) for n in range(1, 20)) * np.sin(np.pi * t / seconds)


def test_a_spectrogram_can_be_heard_again(tmp_path):
    scipy.io.wavfile.write(tmp_path / "a.wav", 8000, vowel(1))
    before = read_spectrograms(tmp_path)[0].numpy()
    scipy.io.wavfile.write(tmp_path / "b.wav", 8000, sound_of(before))
    after = read_spectrograms(tmp_path)[1].numpy()
    heard = before > before.max() - np.log(1e4)
    assert np.abs(after - before)[heard].mean() < np.log(10**0.2)  # 2 dB


def test_a_swapped_sound_is_as_long_as_its_motion(tmp_path):
    (data := tmp_path / "data").mkdir()
    for n in range(1, 4):
        scipy.io.wavfile.write(data / f"{n}.wav", 8000, vowel(0.2 * n).astype("f4"))
    command("train", "--data", data, "--out", tmp_path / "run", *BRIEF)
    donors = ["--static", data / "1.wav", "--dynamic", data / "3.wav"]
    command("swap", tmp_path / "run", *donors, "--out", tmp_path / "swap.wav")
    assert read_spectrograms(tmp_path / "swap.wav").lengths == read_spectrograms(donors[3]).lengths
    command("sample", tmp_path / "run", "--out", tmp_path / "sample.wav")
    for name in "swap.wav", "sample.wav":
        with soundfile.SoundFile(tmp_path / name) as file:
            assert "Generated" in file.comment


def test_wide_video_stays_wide_and_its_autoencoder_can_be_reused(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    for n in range(3):
        write_video(data / f"{n}.mp4", moving_bar(6, np.eye(3)[n], n, 40)[:, :16])
    first, second = tmp_path / "first", tmp_path / "second"
    command("train", "--data", data, "--out", first, "--crop", "none", "--size", 20, *BRIEF_VIDEO)
    model = cnf_video.load(first)
    assert model.config.shape == read_clips(data, size=model.size, crop="none").shape == (3, 8, 20)
    donors = ["--static", data / "0.mp4", "--dynamic", data / "1.mp4"]
    command("swap", first, *donors, "--out", tmp_path / "swap.npy")
    assert np.load(tmp_path / "swap.npy").shape == (6, 8, 20, 3)

    with pytest.raises(SystemExit, match="2"):
        command("train", "--data", data, "--out", second, "--autoencoder", first, "--latents", 9)
    assert "--latents beside --autoencoder" in capsys.readouterr().err
    command("train", "--data", data, "--out", second, "--autoencoder", first, "--steps", 4)
    first.rename(tmp_path / "moved")
    command("train", "--resume", "--out", second, "--steps", 6)
    assert "autoencoder:" not in capsys.readouterr().err
    assert_close(
        cnf_video.load(second).codec.state_dict(), model.codec.state_dict(), atol=0, rtol=0
    )


def test_labels_come_from_folders_and_never_reach_the_model(people, tmp_path):
    command("train", "--data", people, "--out", tmp_path / "plain", *BRIEF)
    command("train", "--data", people, "--out", tmp_path / "told", *BRIEF, "--labels", "folders")
    weights = (cnf_video.load(tmp_path / name).state_dict() for name in ("plain", "told"))
    assert_close(*weights, atol=0, rtol=0)
    command("evaluate", tmp_path / "told", "--judge-steps", 60, "--out", tmp_path / "scores.json")
    [who] = json.loads((tmp_path / "scores.json").read_text())["factors"].values()
    assert who["real"] == 1


def test_a_program_trains_on_tensors_and_the_commands_open_its_run(tmp_path):
    recordings = [torch.tensor(gesture(n // 2, 0, 9 + n)) for n in range(6)]
    sides = ["train"] * 5 + ["test"]
    model = cnf_video.train(recordings, tmp_path / "run", steps=3, groups=[*"aabbcc"], split=sides)
    command("encode", tmp_path / "run", "--out", tmp_path / "codes.npz")
    static, _ = model.encode(recordings[-1][None].float())
    assert np.load(tmp_path / "codes.npz")["static"] == pytest.approx(static.numpy(), abs=1e-5)


def test_a_dark_file_keeps_the_scale_of_the_training_set(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, peak in ("bright", 4000), ("dark", 900):
        np.save(data / f"{name}.npy", (peak * moving_bar(4, np.ones(3), 0)).astype("u2"))
    command("train", "--data", data, "--out", tmp_path / "run", *BRIEF_VIDEO)
    for name, path in ("both", data), ("alone", data / "dark.npy"):
        command("encode", tmp_path / "run", "--data", path, "--out", tmp_path / f"{name}.npz")
    both, alone = (np.load(tmp_path / f"{name}.npz")["dynamic"][-1] for name in ("both", "alone"))
    assert alone == pytest.approx(both, abs=1e-3)
