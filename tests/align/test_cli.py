import csv
import json

import numpy as np
import pytest
import torch

from flowkit_examples import align
from flowkit_examples.align.cli import main
from flowkit_examples.align.data import read
from flowkit_examples.align.recipe import Train
from flowkit_examples.data.read.series import read_series
from flowkit_examples.files import write_csv

GRID = np.linspace(0, 1, 40)
NAMES = ["<b>=1+1.mp4", "=1+1", "c", "d"]


def run(*arguments):
    main([str(argument) for argument in arguments])


def bumps(centres):
    return np.exp(-(((GRID - np.asarray(centres)[:, None]) / 0.06) ** 2))


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(autouse=True, scope="module")
def blank_plots():
    """Drawing takes longer than all the rest. The stored runs' test draws in earnest."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)
        yield


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("flowkit_examples.training.pictures.plot_history", lambda *_: None)
    monkeypatch.setattr("flowkit_examples.training.pictures.save_figure", lambda *_: None)
    monkeypatch.setattr("flowkit_examples.training.report.Report.picture", lambda *_: None)
    monkeypatch.setattr("flowkit_examples.align.report.plot_series", lambda *_: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on unlabelled pairs of channels: a bump somewhere, and its negative in other units."""
    path, series = tmp_path_factory.mktemp("align") / "run", bumps(np.linspace(0.3, 0.7, 24))
    align.train(np.stack([series, -100 * series], 1), out=path, steps=120)
    return path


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
    np.testing.assert_array_equal(read_series(tmp_path / "out.csv").values, aligned)
    np.testing.assert_array_equal(read_series(tmp_path / "out-warps.csv").values, warps[:, None])


def test_series_that_differ_in_timing_alone_share_one_template(folder):
    assert stored(folder, "metrics")["shapes"] == 1


@torch.no_grad()
def test_two_shapes_without_labels_each_get_a_template_and_line_up(tmp_path, no_report, capsys):
    peaks = bumps(np.linspace(0.4, 0.6, 10))
    series = np.concatenate([peaks, -peaks])
    with torch.enable_grad():
        model = align.train(series, out=tmp_path, steps=100)
    assert "finds 2 shapes" in capsys.readouterr().out
    between = stored(tmp_path, "metrics")["between"]
    assert between["after"] > between["before"]
    for shape in model(torch.from_numpy(series)[:, None])[0].abs().split(10):
        assert np.ptp(shape.argmax(2).numpy()) <= 1


def test_moved_data_is_scored_on_what_was_held_out(tmp_path, no_report):
    series = bumps(np.linspace(0.3, 0.7, 20))
    align.train(series, out=tmp_path / "run", steps=1, held_out=0.3)
    np.save(tmp_path / "moved.npy", series[::-1])
    run("evaluate", tmp_path / "run", "--data", tmp_path / "moved.npy", "--out", tmp_path / "new")
    first, again = stored(tmp_path / "run", "metrics"), stored(tmp_path / "new", "metrics")
    assert again["series"] == first["series"] < 20
    assert again["variance"] == pytest.approx(first["variance"])


def test_an_array_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (101_000, 1000))
    monkeypatch.delattr("flowkit_examples.align.data.read_series")
    with pytest.raises(ValueError, match="at most 100,000,000 values in all, got 101,000,000"):
        read(Train(data=str(tmp_path / "x.npy")))


def test_ragged_series_keep_their_lengths_unless_one_is_asked_for(folder, tmp_path):
    lengths, data = [8, 4000, 9], tmp_path / "ragged"
    data.mkdir()
    for index, length in enumerate(lengths):
        np.save(data / f"{index}.npy", np.linspace([0, 0], [1, -100], length))
    run("apply", folder, "--data", data, "--out", tmp_path / "own.npz")
    with np.load(tmp_path / "own.npz") as result:
        assert np.diff(result["offsets"]).tolist() == lengths
        last = np.repeat(lengths, lengths) - 1  # A ramp's value tells which step it was.
        expected = np.clip(result["warps"] / last, 0, 1)
        np.testing.assert_allclose(result["aligned"][0], expected, atol=1e-6)
    run("apply", folder, "--data", data, "--out", tmp_path / "own.csv")
    assert len((tmp_path / "own.csv").read_text().splitlines()) == 1 + sum(lengths)
    run("apply", folder, "--data", data, "--out", tmp_path / "one.npz", "--length", 12)
    with np.load(tmp_path / "one.npz") as result:
        assert result["aligned"].shape == (3, 2, 12)


def test_apply_keeps_the_times_and_matches_channels_by_name(tmp_path, no_report):
    values, days = bumps([0.4, 0.5, 0.6, 0.3]).reshape(2, 2, 40), np.datetime64("2024-03-01")
    rows = [
        [name, str(days + step), *pair]
        for name, series in zip("ab", values, strict=True)
        for step, pair in enumerate(series.T.tolist())
    ]
    rows = np.array([["who", "date", "flow", "level"], *rows])
    write_csv(tmp_path / "one.csv", rows.tolist())
    write_csv(tmp_path / "other.csv", rows[:, [0, 3, 1, 2]].tolist())
    align.train(tmp_path / "one.csv", out=tmp_path / "run", steps=3, id="who")
    for name, out in ("one", "a.npz"), ("other", "b.npz"), ("other", "b.csv"):
        flags = "--data", tmp_path / f"{name}.csv", "--id", "who", "--out", tmp_path / out
        run("apply", tmp_path / "run", *flags)
    with np.load(tmp_path / "a.npz") as one, np.load(tmp_path / "b.npz") as other:
        np.testing.assert_equal(dict(one), dict(other))
        assert other["channels"].tolist() == ["flow", "level"]
        assert other["times"].flatten().tolist() == rows[1:, 1].tolist()
    written = np.loadtxt(tmp_path / "b.csv", str, delimiter=",")
    assert written[0].tolist() == rows[0].tolist()
    assert written[:, :2].tolist() == rows[:, :2].tolist()


def test_evaluate_repeats_the_scores_of_training(folder, capsys):
    scores = stored(folder, "metrics")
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
    assert read_series(tmp_path / "out.csv").names == NAMES


@pytest.mark.parametrize("kind", [list, np.array])
def test_held_out_series_are_scored_and_never_learned(tmp_path, no_report, capsys, kind):
    series = [*bumps(np.linspace(0.3, 0.7, 4)), *np.full((3, 40), [[1e3], [2e3], [3e3]])]
    sides = ["train"] * 4 + ["validation", "test", "test"]
    options = {"labels": list("ababbab"), "split": sides, "preset": "paper", "steps": 2}
    model = align.train(kind(series), out=tmp_path, stiffness=0.5, **options)
    assert (model.misfit, model.jitter, model.stiffness) == ("variance", 0, 0.5)
    assert model.centre.item() == pytest.approx(np.mean(series[:4]))
    np.testing.assert_allclose(model.centroids[0, 1, 0], (series[1] + series[3]) / 2, atol=1e-6)
    assert "validation_loss" in (tmp_path / "history.csv").read_text()
    assert stored(tmp_path, "metrics")["series"] == 2
    capsys.readouterr()
    run("evaluate", tmp_path)
    assert "Read 2 series" in capsys.readouterr().out


def test_a_table_of_labels_names_an_arrays_rows_by_number(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 5)))
    (tmp_path / "y.csv").write_text("name,kind,who\n2,c,p\n0,a,q\n1,b,p\n")
    flags = Train(data=str(tmp_path / "x.npy"), labels=str(tmp_path / "y.csv"), label_column="kind")
    assert read(flags).classes == ["a", "b", "c"]


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path, monkeypatch, no_report):
    flags = "--steps", 4, "--held-out", 0.2
    run("train", "--out", tmp_path / "whole", *flags)
    loss = align.Aligner.loss

    def failing(self, *batch, progress, **context):
        if progress >= 0.5:
            raise KeyboardInterrupt
        return loss(self, *batch, progress=progress, **context)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(align.Aligner, "loss", failing)
        run("train", "--out", tmp_path / "broken", *flags, "--checkpoint-seconds", 0)
    run("train", "--out", tmp_path / "broken", "--resume")
    states = [align.load(tmp_path / name).state_dict() for name in ("whole", "broken")]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert stored(tmp_path / "broken", "metrics")["data"] == "beats (held out)"


def test_a_ucr_set_is_scored_on_its_test_split(real_data, tmp_path, no_report, capsys):
    align.train(real_data / "ucr/GunPoint", out=tmp_path, steps=1)
    assert "50 series of 150 steps, 1 channel, 2 classes" in capsys.readouterr().out
    assert stored(tmp_path, "metrics")["accuracy"]["before"] == pytest.approx(113 / 150)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data absent.csv", "found none"),
        ("train --data short.npy", "at least 4 values in each channel, got 3 in series 0"),
        ("train --data huge.npy", "values below 1e+30"),
        ("train --cells 1", "--cells to be at least 2"),
        ("train --stiffness nan", "--stiffness to be a finite number"),
        ("train --held-out 1", "--held-out to be less than 1"),
        ("train --data table.csv --label-column name", "two series of one class"),
        ("train --data table.csv --split sides.csv", "every class, got none of '-up'"),
        ("train --out RUN", "--resume"),
        ("evaluate absent", "expected a run folder"),
        ("evaluate RUN --data table.csv", "expected 2 channels"),
        ("apply RUN --data table.csv --out table.csv --overwrite", "one of the inputs"),
        ("train --preset cautious", "no labels with --preset cautious"),
        ("apply RUN --data table.csv --out x.png", "end in .csv or .npz"),
        ("apply RUN --length 1", "--length to be at least 4"),
        ("apply RUN --length 1000000000", "at most 100,000,000 values"),
    ],
)
def test_a_mistake_gets_one_line(folder, table, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(table.parent)
    np.save("short.npy", np.ones((2, 3)))
    np.save("huge.npy", np.full((2, 5), 1e35))
    sides = zip(NAMES, ["train", "train", "test", "test"], strict=True)
    write_csv(table.with_name("sides.csv"), [("name", "side"), *sides])
    with pytest.raises(SystemExit) as stop:
        run(*(folder if word == "RUN" else word for word in arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert message in line
