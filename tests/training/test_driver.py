import io
import itertools
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from flowkit_examples import files
from flowkit_examples.errors import InputError
from tests import processes
from tests.training import toy, trouble
from tests.training.test_loop import refused, tensors


def scored(folder):
    return json.loads((folder / "metrics.json").read_text())["items"]


def test_a_short_application_gets_the_whole_shell(tmp_path):
    assert len(Path(toy.__file__).read_text(encoding="utf-8").splitlines()) < 150
    toy.main("train", "--out", tmp_path, "--tensorboard")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index("Pictures") < page.index("error of λ") < page.index("Loss curves")
    board = EventAccumulator(str(tmp_path / "tensorboard" / "second")).Reload()
    last = (tmp_path / "history.csv").read_text().splitlines()[-1].split(",")
    assert board.Scalars("second/error")[-1].value == pytest.approx(float(last[2]))


def test_a_run_that_is_killed_while_reading_never_resumes_on_other_data(tmp_path, capsys):
    np.save(data := tmp_path / "data.npy", 2 * toy.NOISE.numpy())
    argv = ["train", "--out", tmp_path / "run"]
    process = processes.start(trouble.main, *argv, "--data", data, TOY_TROUBLE="reading 0 SIGKILL")
    assert processes.exit_code(process) == -signal.SIGKILL
    assert "nothing to resume" in refused(capsys, *argv, "--resume")
    toy.main(*argv, "--resume", "--data", data)
    assert (
        json.loads((tmp_path / "run/config.json").read_text())["options"]["data"] == "../data.npy"
    )


def test_a_kill_before_any_write_resumes_to_the_same_files(tmp_path, monkeypatch):
    argv, replace = ["train", "--resume", "--data", "noise", "--steps", 1, "--out"], Path.replace
    toy.main(*argv, tmp_path / "whole")
    for fatal in range(7):  # The split, the config, two checkpoints with their history, the model.

        def dying(partial, path, count=itertools.count(), fatal=fatal):  # noqa: B008
            if next(count) == fatal:
                raise SystemExit
            replace(partial, path)

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Path, "replace", dying)
            toy.main(*argv, tmp_path / str(fatal))
        toy.main(*argv, out := tmp_path / str(fatal))
        for name in "history.csv", "metrics.json", "split.json":
            assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_grown_data_keeps_its_test_items_and_cannot_be_resumed_on(tmp_path, capsys):
    np.save(data := tmp_path / "data.npy", toy.NOISE.numpy())
    toy.main("train", "--out", out := tmp_path / "run", "--data", data)
    before = scored(out)
    np.save(data, toy.NOISE.repeat(2, 1, 1, 1).numpy())
    toy.main("evaluate", out)
    assert scored(out) == before and 0 < len(before) < 15
    assert "resume on the same data" in refused(capsys, "train", "--out", out, "--resume")


def test_a_run_holds_no_absolute_path_and_moves_with_its_data(tmp_path):
    (tmp_path / "here").mkdir()
    np.save(data := tmp_path / "here" / "data.npy", toy.NOISE.numpy())
    toy.main("train", "--out", out := tmp_path / "here" / "run", "--data", data, "--seed", 1)
    before = scored(out)
    assert not [path for path in out.iterdir() if str(tmp_path).encode() in path.read_bytes()]
    out = (tmp_path / "here").rename(tmp_path / "there") / "run"
    toy.main("train", "--resume", "--out", out)
    toy.main("evaluate", out)
    assert scored(out) == before


@pytest.mark.parametrize(
    "out", ["in.csv", "link.csv", "folder/../in.csv", "folder/a.csv", "folder"]
)
def test_an_input_is_never_an_output(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    for name in "in.csv", "folder/a.csv", "old.csv":
        Path(name).touch()
    Path("link.csv").hardlink_to("in.csv")
    inputs = [tmp_path / "in.csv", "folder", "a built-in name"]
    with pytest.raises(InputError, match="one of the inputs"):
        files.check_output(Path(out), True, inputs=inputs)
    for harmless in "old.csv", "folder/new.csv":
        files.check_output(Path(harmless), True, inputs=inputs)


def test_a_program_trains_on_tensors_with_a_split_of_its_own(tmp_path):
    sides = ["test"] * 3 + ["Train"] * 27
    out = toy.TOY.train(toy.NOISE, str(tmp_path / "a"), {"steps": 3, "split": sides})
    toy.main("evaluate", out)
    assert scored(out) == [0, 1, 2]
    [table] = out.glob("*/split.csv")
    toy.main("train", "--out", tmp_path / "b", "--steps", 3, "--split", table)
    assert_close(tensors(out), tensors(tmp_path / "b"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (toy.NOISE, {"stpes": 1}, TypeError, "'stpes'"),
        (toy.NOISE, {"split": ["train"]}, InputError, "expected 30 split"),
        (toy.NOISE, {"split": ["dev"] * 30}, InputError, "got 'dev'"),
        (toy.NOISE, {"split": ["test"] * 30}, InputError, "at least one item"),
        ("noise", {"split": ["train"] * 30}, InputError, "expected a path for split"),
        ({"a": 1}, {}, InputError, "got dict"),
    ],
)
def test_a_programs_mistake_leaves_no_folder(tmp_path, data, options, error, message):
    with pytest.raises(error, match=message):
        toy.TOY.train(data, tmp_path / "run", options)
    assert not (tmp_path / "run").exists()


def test_a_config_file_gives_flags_and_the_command_line_overrides_them(tmp_path, capsys):
    (config := tmp_path / "run.toml").write_text("steps = 2\nbatch-size = 3\nbfloat16 = true\n")
    toy.main("train", "--steps", 4, "--config", config, "--out", tmp_path / "run")
    options = json.loads((tmp_path / "run/config.json").read_text())["options"]
    assert (options["steps"], options["batch_size"], options["bfloat16"]) == (4, 3, True)
    for text, message in ("stpes = 2", "'stpes'"), ("steps: 2", "TOML"), ("steps = 'x'", "steps"):
        config.write_text(text)
        assert message in refused(capsys, "train", "--config", config)


def test_bfloat16_can_be_turned_off_on_resuming(tmp_path):
    toy.main("train", "--out", tmp_path, "--steps", 1, "--bfloat16")
    for flags, expected in ([], True), (["--no-bfloat16"], False):
        toy.main("train", "--out", tmp_path, "--resume", *flags)
        assert json.loads((tmp_path / "config.json").read_text())["options"]["bfloat16"] is expected


def test_a_console_without_greek(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    toy.main("train", "--out", tmp_path, "--steps", 1)
    console.seek(0)
    assert "error of \\u03bb" in console.read() and (tmp_path / "report.html").exists()


def test_a_batch_that_does_not_fit_gets_a_message(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOY_TROUBLE", "first 1 memory")
    assert "lower --batch-size" in refused(capsys, "train", "--out", tmp_path)


def test_two_processes_with_unequal_items_outlive_a_kill_and_match_one(tmp_path, monkeypatch):
    argv = ["train", "--steps", 3, "--checkpoint-seconds", 0, "--out"]
    options = {"restarts": 1, "TOY_TROUBLE": "second 2 SIGKILL"}
    processes.torchrun(trouble.__file__, *argv, tmp_path / "two", **options)
    monkeypatch.setattr(toy.Toy, "loss", trouble.ragged_loss)
    toy.main(*argv, tmp_path / "one")
    # Adam's first moments are averages of the gradients themselves.
    for name in ("checkpoint-first", "checkpoint-second"):
        assert_close(tensors(tmp_path / "two", name), tensors(tmp_path / "one", name))
