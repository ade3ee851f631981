import csv
import json

import numpy as np
import pytest
import torch

from flowkit_examples import align
from flowkit_examples.align import training
from flowkit_examples.align.cli import main
from flowkit_examples.align.sources import Source
from flowkit_examples.files import write_csv

GRID = np.linspace(0, 1, 40)
NAMES = ["<b>=1+1.mp4", "=1+1", "c", "d"]


def run(*arguments):
    main([str(argument) for argument in arguments])


def bumps(centres):
    return np.exp(-(((GRID - np.asarray(centres)[:, None]) / 0.06) ** 2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on unlabelled pairs of channels: a bump somewhere, and its negative in other units."""
    path = tmp_path_factory.mktemp("align")
    series = bumps(np.linspace(0.3, 0.7, 24))
    np.save(path / "train.npy", np.stack([series, -100 * series], 1))
    run("train", "--data", path / "train.npy", "--out", path / "run", "--steps", 150)
    return path / "run"


@pytest.fixture
def table(tmp_path):
    values = bumps([0.35, 0.45, 0.55, 0.65]).tolist()
    labels = ["$<i>^$", "$<i>^$", "-up", "-up"]
    rows = [[name, label, *row] for name, label, row in zip(NAMES, labels, values, strict=True)]
    write_csv(tmp_path / "table.csv", [["name", "label", *range(40)], *rows])
    return tmp_path / "table.csv"


def test_new_peaks_line_up_and_the_warps_say_where_they_were(folder, tmp_path):
    centres = np.array([0.33, 0.48, 0.66])
    series = np.stack([bumps(centres), -100 * bumps(centres)], 1)
    np.save(tmp_path / "new.npy", series)
    run("apply", folder, "--data", tmp_path / "new.npy", "--out", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as result:
        aligned, warps = result["aligned"], result["warps"]
    peaks = aligned[:, 0].argmax(1)
    assert np.ptp(peaks) <= 1
    assert aligned[:, 0].max(1).min() > 0.85
    np.testing.assert_allclose(warps[range(3), peaks], centres * 39, atol=1)
    np.testing.assert_allclose(
        aligned[1, 1], np.interp(warps[1], range(40), series[1, 1]), atol=1e-4
    )
    loaded, _ = align.load(folder)(torch.from_numpy(series))
    np.testing.assert_allclose(loaded.detach(), aligned, atol=1e-3)

    run("apply", folder, "--data", tmp_path / "new.npy", "--out", tmp_path / "out.csv")
    np.testing.assert_array_equal(Source().read(str(tmp_path / "out.csv")).values, aligned)
    np.testing.assert_array_equal(
        Source().read(str(tmp_path / "out-warps.csv")).values, warps[:, None]
    )


def test_evaluate_repeats_the_scores_of_training(folder, capsys):
    scores = json.loads((folder / "metrics.json").read_text())
    assert scores["fit_error"]["after"] < 0.1 * scores["fit_error"]["before"]
    run("evaluate", folder)
    assert f"{scores['variance']['after']:.4g}" in capsys.readouterr().out


def test_names_stay_text(table, tmp_path):
    run("train", "--data", table, "--out", tmp_path / "run", "--steps", 2)
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;=1+1.mp4" in page
    assert "<b>" not in page and "<i>" not in page
    run("apply", tmp_path / "run", "--data", table, "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert [row[0] for row in csv.reader(file)] == ["name", NAMES[0], "'=1+1", "c", "d"]
    assert Source().read(str(tmp_path / "out.csv")).names == NAMES


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr("flowkit_examples.align.cli._evaluate", lambda *_: None)
    monkeypatch.setattr("flowkit_examples.align.cli.save_figure", lambda *_: None)
    run("train", "--out", tmp_path / "whole", "--steps", 6)
    loss = training.Aligner.loss

    def failing(self, *batch, progress, **context):
        if progress >= 0.5:
            raise KeyboardInterrupt
        return loss(self, *batch, progress=progress, **context)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(training.Aligner, "loss", failing)
        run("train", "--out", tmp_path / "broken", "--steps", 6, "--checkpoint-seconds", 0)
    run("train", "--out", tmp_path / "broken", "--resume")
    states = [align.load(tmp_path / name).state_dict() for name in ("whole", "broken")]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data absent.csv", "found none"),
        ("train --cells 1", "--cells to be at least 2"),
        ("train --stiffness nan", "--stiffness to be 0 or more"),
        ("train --data table.csv --label-column name", "two series of one class"),
        ("train --out RUN", "--resume"),
        ("evaluate absent", "expected a run folder"),
        ("evaluate RUN --data table.csv", "expected 2 channels"),
        ("apply RUN --data table.csv --out table.csv", "--overwrite"),
        ("apply RUN --data table.csv --out x.png", "end in .csv or .npz"),
    ],
)
def test_a_mistake_gets_one_line(folder, table, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(table.parent)
    with pytest.raises(SystemExit) as stop:
        run(*(folder if word == "RUN" else word for word in arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert message in line
