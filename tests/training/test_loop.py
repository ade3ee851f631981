import contextlib
import csv
import errno
import json
import signal
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import torch
from torch.testing import assert_close

from flowkit_examples import files
from flowkit_examples.errors import InputError
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.loop import Loss, Stage, _batches, fit
from flowkit_examples.training.options import TrainOptions
from flowkit_examples.training.report import Report
from flowkit_examples.training.run import training_run
from tests import processes
from tests.training import toy
from tests.training import trouble as troubled


def tensors(folder, name="model"):
    return RunFolder(folder, "toy").read_tensors(name)[0]


def refused(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        troubled.main(*argv)
    assert stop.value.code
    return capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def finished(tmp_path):
    toy.main("train", "--out", tmp_path / "finished")
    return tmp_path / "finished"


@pytest.mark.parametrize("stage", ["first", "second"])
@pytest.mark.parametrize(
    ("trouble", "status", "kept"),
    [("SIGINT", 130, 7), ("SIGTERM", 130, 7), ("SIGKILL", -signal.SIGKILL, 6), ("full", 1, 6)],
)
def test_a_broken_run_resumes_to_the_same_weights(tmp_path, finished, stage, trouble, status, kept):
    out = tmp_path / "broken"
    argv = ["train", "--out", out, "--checkpoint-seconds", 0 if kept == 6 else 1000]
    process = processes.start(troubled.main, *argv, TOY_TROUBLE=f"{stage} 7 {trouble}")
    assert processes.exit_code(process) == status
    assert RunFolder(out, "toy").read_tensors(f"checkpoint-{stage}")[1]["step"] == kept
    toy.main("train", "--out", out, "--resume")
    assert_close(tensors(out), tensors(finished), atol=0, rtol=0)
    assert (out / "history.csv").read_text() == (finished / "history.csv").read_text()


def test_a_nan_names_its_step_and_term_and_spares_the_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOY_TROUBLE", "first 3 nan")
    message = refused(capsys, "train", "--out", tmp_path, "--checkpoint-seconds", 0)
    assert "error is nan at first step 3; the checkpoint of step 2 is kept" in message
    assert all(value.isfinite().all() for value in tensors(tmp_path, "checkpoint-first").values())


def test_training_lowers_the_loss_and_logs_each_term(tmp_path):
    toy.main("train", "--out", tmp_path, "--steps", 60, "--bfloat16")
    rows = list(csv.DictReader((tmp_path / "history.csv").open()))
    assert list(rows[0]) == ["stage", "step", "error", "loss", "gradient_norm"]
    first, last = (sum(float(row["error"]) for row in part) for part in (rows[:10], rows[-10:]))
    assert last < first / 3


def test_the_rate_rises_and_falls():
    rates = [Stage("", 10, 1, 2.0, warmup=0.2, decay=0.4).rate(step) for step in range(10)]
    assert rates == [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5]


def test_resume_keeps_the_flags_and_may_add_steps(tmp_path, capsys):
    toy.main("train", "--out", tmp_path, "--noise", 0.5, "--steps", 4)
    toy.main("train", "--out", tmp_path, "--resume", "--steps", 6)
    options = RunFolder(tmp_path, "toy").config()["options"]
    assert (options["noise"], options["steps"]) == (0.5, 6)
    # The second stage was fitted to the first as it then stood, so it starts again.
    assert tensors(tmp_path, "checkpoint-second")["0/step"] == 6
    assert "second:   0%" in capsys.readouterr().err.split("first:  67%")[1]
    assert "--noise 0.5, but got 0.7" in refused(
        capsys, "train", "--out", tmp_path, "--resume", "--noise", 0.7
    )
    assert "but got 0.1" in refused(capsys, "train", "--out", tmp_path, "--resume", "--noise=0.1")
    toy.main("train", "--out", tmp_path, "--resume")


@pytest.mark.parametrize(("smaller", "done"), [(20, 20), (13, 15)])
def test_a_mistyped_count_can_be_taken_back(finished, smaller, done):
    argv = ["train", "--out", finished, "--resume", "--checkpoint-seconds", 0, "--steps"]
    process = processes.start(troubled.main, *argv, 100_000, TOY_TROUBLE="first 4 SIGKILL")
    assert processes.exit_code(process) == -signal.SIGKILL
    toy.main(*argv, smaller)
    steps = [tensors(finished, f"checkpoint-{stage}")["0/step"] for stage in ("first", "second")]
    assert steps == [done, smaller]


def test_a_run_never_overwrites_another(finished, capsys, monkeypatch):
    before = {path: path.read_bytes() for path in finished.iterdir()}
    assert "is not empty" in refused(capsys, "train", "--out", finished)
    with filelock.FileLock(finished / ".lock"):
        assert "another process" in refused(capsys, "train", "--out", finished, "--resume")
    assert {path: path.read_bytes() for path in finished.iterdir()} == before
    monkeypatch.chdir(finished)
    Path("runs", "toy-kept-7").mkdir(parents=True)
    for flags in ([], [], ["--resume"]):
        toy.main("train", "--steps", 1, *flags)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["toy-1", "toy-2", "toy-kept-7"]


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(format_version=4), "format 4.*upgrade flowkit"),
        (edit_config(format_version="one"), "config.json is damaged"),
        (edit_config(application="other"), "expected a toy run"),
        (edit_config(model={"depth": 3}), "config.json is damaged"),
        (edit_bytes("config.json", lambda old: old[:20]), "config.json is damaged"),
        (edit_bytes("config.json", lambda old: b"[]"), "config.json is damaged"),
        (edit_bytes("model.safetensors", lambda old: old[:-9]), "model.safetensors is damaged"),
        (edit_bytes("model.safetensors", lambda old: old[:-4] + bytes(4)), "checksum"),
        (lambda f: torch.save({}, f / "model.safetensors"), "model.safetensors is damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "--resume"),
        (lambda f: (f / "config.json").unlink(), "expected a run folder"),
    ],
)
def test_a_damaged_run_folder_gets_one_clear_line(finished, damage, message):
    damage(finished)
    with pytest.raises(InputError, match=message) as error:
        RunFolder(finished, "toy").load_model(toy.Recipe)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["trian"], "expected one of train, evaluate, got 'trian'"),
        (["train", "--device", "abacus"], "'abacus'"),
        (["train", "--resume"], "no run at"),
    ],
)
def test_a_mistaken_flag_gets_one_line(tmp_path, monkeypatch, capsys, argv, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        toy.main(*argv)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("flags", [["--stpes", "3"], ["--steps", "many"]])
def test_a_flag_that_does_not_parse_is_named(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        toy.main("train", *flags)
    assert flags[0] in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(OSError, match=r"kept\.txt"), files.atomic(path) as partial:
        partial.write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.txt", "old")]


def test_users_text_stays_text(tmp_path):
    files.write_csv(tmp_path / "a.csv", [["=1+1.mp4", "@a", "<b>=1+1.mp4", "-1", -2.5, 'é,"']])
    [row] = csv.reader((tmp_path / "a.csv").open(encoding="utf-8-sig"))
    assert row == ["'=1+1.mp4", "'@a", "<b>=1+1.mp4", "-1", "-2.5", 'é,"']
    report = Report(tmp_path)
    report.title = report.summary = "<b>"
    report.table("<b>", "<b>", [["<b>"], ["<b>=1+1.mp4"]])
    report.write()
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;=1+1.mp4" in page


def test_ragged_items_are_batched_by_length_and_each_comes_once_an_epoch():
    lengths = torch.arange(24) % 6
    stage = Stage("any", 12, 4, 0.1, lengths=lengths)
    run = SimpleNamespace(seed_for=lambda *purpose: purpose[-1])
    batches = torch.stack(list(islice(_batches(24, stage, run, 0), 12)))
    assert (lengths[batches].diff() == 0).all()
    assert batches[6:].flatten().sort().values.tolist() == list(range(24))
    assert torch.equal(next(_batches(24, stage, run, 8)), batches[8])


@pytest.mark.parametrize("broken", [False, True])
def test_a_stage_ends_with_the_weights_that_did_best_on_held_out_items(tmp_path, broken):
    """Training pulls one number from 0 to 2, and so past the 1 that the held-out item wants."""

    class Number(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.nn.Parameter(torch.zeros(()))

        def loss(self, target, *, progress, generator):
            if self.training and broken and progress > 0.9 and not resume:
                raise KeyboardInterrupt
            return Loss((self.value - target).square().mean())

    stage = Stage("only", 200, 1, 0.02, validation=(torch.ones(1),))
    for resume in False, True:
        options, model = TrainOptions(out=tmp_path, resume=resume, checkpoint_seconds=0), Number()
        with training_run(options, "toy") as run, contextlib.suppress(KeyboardInterrupt):
            run.write_config(model={}, data={})
            fit(model, lambda *_: (torch.tensor([2.0]),), 1, stage, run)
    assert model.value.item() == pytest.approx(1, abs=0.08)
    assert tensors(tmp_path, "checkpoint-only")["model/value"] > 1.5


def test_the_curves_show_each_term_with_its_validation_and_the_step_that_was_kept(plot_history):
    rows = [{"step": step, "error": 1 / step, "loss": 2 / step} for step in (1, 2, 4)]
    for row, value in zip(rows[1:], (3, 5), strict=True):
        row |= {"validation_error": value, "validation_loss": value}
    figure = plot_history({"fit": rows})
    figure.draw_without_rendering()
    assert [axes.get_title() for axes in figure.axes] == ["fit: error", "fit: loss"]
    training, validation, kept = figure.axes[1].lines
    assert training.get_xydata().tolist() == [[1, 2], [2, 1], [4, 0.5]]
    assert validation.get_xydata().tolist() == [[2, 3], [4, 5]]
    assert kept.get_xdata()[0] == 2
