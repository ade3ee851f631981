import numpy as np
import pytest

from flowkit_examples.align.series import Series
from flowkit_examples.align.sources import Source
from flowkit_examples.errors import InputError

A, B, C = [0.5, 2, 1, 4, 3], [1.5, 7, 2, 2, 0], [2.5, 0, 9, 1, 1]


def lines(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


STEPS = [f"t{step}" for step in range(5)]
DOWN = list(zip(A, B, C, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, name="series.csv", length=None, **flags):
        (tmp_path / name).write_text(content)
        return Source(**flags).read(str(tmp_path / name), length=length)

    return read


@pytest.mark.parametrize(
    ("content", "flags", "names", "labels"),
    [
        (lines(A, B, C), {}, "012", None),
        (lines([1, *A], [2, *B], [1.0, *C]), {}, "012", "121"),
        (lines([1, *A], [2, *B], [1, *C]), {"label_column": "none"}, "012", None),
        (lines([1, *A], [1, *B], [1, *C]), {"name": "X_TEST.tsv"}, "012", "111"),
        (lines([1, *A], [1, *B], [1, *C]), {"length": 5}, "012", "111"),
        (lines([*A, 1], [*B, 2], [*C, 1]), {"label_column": "6"}, "012", "121"),
        (lines(["a", "x", *A], ["b", "y", *B], ["c", "x", *C]), {}, "abc", "xyx"),
        (lines(["ID", *STEPS, "Class"], [7, *A, 1], [8, *B, 2], [9, *C, 1]), {}, "789", "121"),
        (lines(["time", *"abc"], *([i, *row] for i, row in enumerate(DOWN))), {}, "abc", None),
        (lines(["t", *"abc"], *([i / 2, *row] for i, row in enumerate(DOWN))), {}, "abc", None),
        (lines("abc", *DOWN), {"layout": "columns"}, "abc", None),
        (lines("abc", *DOWN), {"length": 5}, "abc", None),
        (
            lines(
                ["id", "label", "time", "value"],
                *(
                    [n, k, i, DOWN[i][j]]
                    for i in (4, 0, 1, 2, 3)
                    for j, (n, k) in enumerate(["ax", "by", "cx"])
                ),
            ),
            {},
            "abc",
            "xyx",
        ),
    ],
)
def test_the_same_series_in_any_layout(read, content, flags, names, labels):
    series = read(content, **flags)
    assert [values.tolist() for values in series.values] == [[A], [B], [C]]
    assert series.names == list(names)
    assert series.labels == (labels and list(labels))


def test_padding_ends_a_series_and_a_gap_is_bridged(read):
    series = read("1,0.5,NaN,2.5,3.5,4.5,NaN\n1,0,1,2,3,4,0\n2,0,1,2,4\n")
    assert series.lengths.tolist() == [5, 6, 4]
    assert series.resampled(5)[0, 0].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert "4 to 6 steps" in series.summary()
    assert "1 missing" in series.summary()


def test_shortening_keeps_a_narrow_peak():
    spike = np.zeros((1, 1001))
    spike[0, 505] = 1
    assert Series(["a"], [spike]).resampled(101).max() > 0.05


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_an_array_of_several_channels(tmp_path, axes):
    values = np.random.default_rng(0).random((4, 2, 9), np.float32)
    np.save(tmp_path / "x.npy", values.transpose(axes))
    np.testing.assert_array_equal(Source().read(str(tmp_path / "x.npy")).values, values)


def test_a_folder_with_labels(tmp_path):
    (tmp_path / "a 10.csv").write_text(lines("xyz", *DOWN))
    (tmp_path / "a 2.CSV").write_text(lines("xyz", *DOWN[:4]))
    (tmp_path / "labels.csv").write_text("file,move,who\na 10,wave,1\na 2,clap,2\n")
    flags = {"labels": tmp_path / "labels.csv"}
    series = Source(**flags, label_column="move").read(str(tmp_path))
    assert (series.names, series.labels) == (["a 2.CSV", "a 10.csv"], ["clap", "wave"])
    assert series.values[1].tolist() == [A, B, C]
    with pytest.raises(InputError, match="choose among move, who"):
        Source(**flags).read(str(tmp_path))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (lines(*DOWN), {}, "5 series or 3; pass --layout"),
        (lines([1, *A], [1, *B]), {}, "line 1.*--label-column 1"),
        (lines(A, B), {"label_column": "kind"}, "a name in the header"),
        (lines(A, B[:2]), {}, "at least 4 values.*series 1"),
        (lines(A, [*B[:4], "oops"]), {}, "line 2, column 5.*'oops'"),
        (lines(A, [*B[:4], 1e35]), {}, "values below 1e"),
        ("id,label,time,x\na,1,0,5\na,2,1,6\n", {}, "line 3.*one class"),
    ],
)
def test_a_mistake_is_named(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)


def test_a_ucr_folder_has_two_splits(real_data):
    folder = str(real_data / "ucr/GunPoint")
    assert Source().read(folder).summary() == "50 series of 150 steps, 1 channel, 2 classes"
    assert len(Source().read(folder, test=True)) == 150
