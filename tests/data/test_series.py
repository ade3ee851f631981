import tracemalloc
from datetime import date, datetime, timedelta

import numpy as np
import pytest

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.series import has_test_split, read_series
from flowkit_examples.data.read.vectors import columns_beside, read_vectors
from flowkit_examples.errors import InputError
from flowkit_examples.files import write_csv

NAN = np.nan
A, B, C = [0.5, 2, 1, 4, 3], [1.5, 7, 2, 2, 0], [2.5, 0, 9, 1, 1]


def lines(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


STEPS = [f"t{step}" for step in range(5)]
DOWN = list(zip(A, B, C, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, name="series.csv", layout=None, length=None, channels=(), **flags):
        (path := tmp_path / name).write_text(content, "utf-8")
        return read_series(
            path, TableFlags(**flags), layout=layout, length=length, channels=channels
        )

    return read


@pytest.fixture
def vectors(tmp_path):
    def vectors(content, name="steps.csv", layout=None, stored=(), **flags):
        (path := tmp_path / name).write_text(content, "utf-8")
        return read_vectors(path, layout=layout, flags=TableFlags(**flags), columns=stored)

    return vectors


def same(got, expected):
    assert len(got) == len(expected)
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(one, float), np.array(other, float), strict=True)


def wide(header, before=("",) * 3, after=("",) * 3):
    rows = zip(before, (A, B, C), after, strict=True)
    return lines(header.split(","), *([*a, *row, *b] for a, row, b in rows))


def timed(name, times):
    return f"{name},v\n" + lines(*((time, value) for value, time in enumerate(times)))


def reordered(content, order):
    header, *rows = content.splitlines()
    return "\n".join([header, *(rows[i] for i in order)])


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
        (lines(*([i / 2, *row] for i, row in enumerate(DOWN))), {"layout": "columns"}, "123", None),
        (lines("abc", *DOWN), {"layout": "TD"}, "abc", None),
        (wide("day,h0,h1,h2,h3,h4", "789"), {"layout": "NT"}, "789", None),
        (lines("abc", *DOWN), {"length": 5}, "abc", None),
        *(
            (wide(f"{name},t0,t1,t2,t3,t4", "789"), {}, "789", None)
            for name in ("subject", "patient_id", "PatientID", "Participant No.")
        ),
        (wide("id,time_0,time_1,time_2,time_3,time_4", "789"), {}, "789", None),
        (wide("c0,c1,c2,c3,c4,c5", "121"), {"label_column": "c0"}, "012", "121"),
        (wide("wave,t0,t1,t2,t3,t4", "789"), {"id": "wave"}, "789", None),
        (wide("age,t0,t1,t2,t3,t4", "789"), {"columns": ("t0..t4",)}, "012", None),
        (wide("subject,t0,t1,t2,t3,t4", "787"), {}, "012", "787"),
        (wide("id,t0,t1,t2,t3,t4", "787"), {}, ["7", "8", "7[1]"], None),
        *(
            (wide(f"{name},{times}", "abc"), {}, "abc", None)
            for name in ("country", "land", "")
            for times in ("1990,1991,1992,1993,1994", "1990,1995,2000,2005,2010", "0,1,2,3,4")
        ),
        (wide("subject,0,0.5,1,1.5,2", "789"), {}, "789", None),
        (wide("t0,t1,t2,t3,t4,class", after="121"), {}, "012", "121"),
        (wide("t0,t1,t2,t3,t4,activity", after="xyx"), {}, "012", "xyx"),
        (wide("t0,t1,t2,t3,t4,y", after="121"), {"label_column": "y"}, "012", "121"),
        (lines([*A, "x"], [*B, "y"], [*C, "x"]), {}, "012", "xyx"),
        (wide("day,h0,h1,h2,h3,h4", "789"), {"layout": "rows"}, "789", None),
        (wide("day,h0,h1,h2,h3,h4", "789"), {"length": 5}, "789", None),
        (
            lines(
                ["country", *range(1994, 1989, -1)],
                ["a", *A[::-1]],
                ["b", *B[::-1]],
                ["c", *C[::-1]],
            ),
            {},
            "abc",
            None,
        ),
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
    assert series.classes == (labels and list(labels))


def test_named_rows_may_have_a_date(read):
    rows = ([name, day, *row] for name, day, row in zip("abcde", DAYS, DOWN, strict=True))
    same(read("name,date,v1,v2,v3\n" + lines(*rows)).values, [[row] for row in DOWN])


def test_padding_ends_a_series_and_a_gap_stays(read):
    series = read("1,0.5,NaN,2.5,NaN\n1,0,1,2,3\n2,0,1\n")
    same(series.values, [[[0.5, NAN, 2.5]], [[0, 1, 2, 3]], [[0, 1]]])


@pytest.mark.parametrize(
    "content",
    [
        "id,t0,t1,t2,t3\na,1,2,,4\n",
        "id,v0,v1,v2,v3\na,1,2,,4\n",
        "id,t3,t0,t1\na,4,1,2\n",
        "id,-2,-1,1\na,1,2,4\n",
    ],
)
def test_a_step_that_no_row_has_is_a_gap(read, content):
    same(read(content).values, [[[1, 2, NAN, 4]]])


@pytest.mark.parametrize("first", [np.arange(1, 9) / 10, np.arange(8) / 10, np.arange(8) + 0.5])
def test_a_ramp_is_no_header(read, caplog, first):
    rows = [first, *np.random.default_rng(0).random((2, 8))]
    same(read(lines(*rows)).values, [[row] for row in rows])
    assert "line 1 rises in even steps, and is read as data" in caplog.text


DAYS = [date(2024, 2, 27) + timedelta(day) for day in range(5)]
HOURS = [datetime(2023, 12, 31, 22) + timedelta(hours=hour) for hour in range(5)]
SPELLINGS = ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", '"%B %d, %Y"', "%Y%m%d")
CLOCKS = [
    *(("date", [day.strftime(spelling) for day in DAYS]) for spelling in SPELLINGS),
    ("", DAYS),
    ("when", HOURS),
    ("timestamp", [int(hour.timestamp()) for hour in HOURS]),
    ("date,time", [hour.strftime("%Y-%m-%d,%I:%M %p") for hour in HOURS]),
    ("hour,date", [hour.strftime("%H,%d.%m.%Y") for hour in HOURS]),
    ("year,month,day", [day.strftime("%Y,%m,%d") for day in DAYS]),
    ("year,month", ["2023,11", "2023,12", "2024,1", "2024,2", "2024,3"]),
    ("month", ["2023-11", "2023-12", "2024-01", "2024-02", "2024-03"]),
    ("date", [f"{month}/1/2024" for month in range(1, 6)]),
    ("time", ["0:58", "0:59", "1:00", "1:01", "1:02"]),
    ("time_s", [0.033, 0.067, 0.1, 0.133, 0.167]),
    ("time", [f"2024-03-31T0{h}:00+0{1 + (h > 1)}:00" for h in (0, 1, 3, 4, 5)]),
]


@pytest.mark.parametrize(("name", "times"), CLOCKS)
def test_rows_are_put_in_order_of_time_and_a_gap_shows(read, caplog, name, times):
    content = timed(name, times)
    for order in ([4, 3, 2, 1, 0], [2, 0, 4, 1, 3]):
        same(read(reordered(content, order)).values, [[[0, 1, 2, 3, 4]]])
    same(read(reordered(content, [0, 1, 2, 4])).values, [[[0, 1, 2, NAN, 4]]])
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("time", ["23:58", "23:59", "00:00", "00:01"]),
        ("month", [11, 12, 1, 2]),
        ("hour", [22, 23, 0, 1]),
    ],
)
def test_a_clock_may_go_round(read, name, times):
    same(read(timed(name, times)).values, [[[0, 1, 2, 3]]])


def test_gaps_in_vectors_are_filled_and_counted(vectors, tmp_path, caplog):
    content = "frame,x,y\n0,,0\n1,1,10\n2,NaN,20\n5,5,50\n6,6,\n"
    clips = vectors(content)
    same([clips[0].T], [[[1, 1, 2, 3, 4, 5, 6], [0, 10, 20, 30, 40, 50, 50]]])
    assert "7 missing values interpolated" in caplog.text
    beside = columns_beside(tmp_path, "steps.csv", TableFlags(), clips.columns)
    assert beside == [["frame", *"0123456"]]
    assert vectors(content, time="none").lengths == [5]
    with pytest.raises(InputError, match=r"column 'y' of \[b\] has no value"):
        vectors("id,x,y\na,1,2\na,2,3\nb,3,\nb,4,\n")
    with pytest.raises(InputError, match="--layout NT"):
        vectors(lines(A, B[:3], C[:4]))


@pytest.mark.parametrize(("jitter", "digits"), [(0.005, 6), (0, 2)])
def test_a_clock_that_jitters_shows_dropped_frames(vectors, jitter, digits):
    frames = np.delete(np.arange(40), range(20, 25))
    times = frames / 30 + np.random.default_rng(0).uniform(-jitter, jitter, 35)
    same(
        vectors("time,x\n" + lines(*zip(times.round(digits), frames, strict=True))),
        [np.arange(40)[:, None]],
    )


@pytest.mark.parametrize(
    ("shape", "stem"), [((1000, 100), None), *(((50, 10), stem) for stem in (None, "t", ""))]
)
def test_many_short_series_are_still_rows(read, shape, stem):
    values = np.random.default_rng(0).random(shape).round(3)
    header = [] if stem is None else [[f"{stem}{t}" for t in range(shape[1])]]
    same(read(lines(*header, *values), "x_train.csv").values, values[:, None])


def test_a_few_long_columns_are_not_taken_for_short_series(read):
    with pytest.raises(InputError, match="200 series or 8; pass --layout"):
        read(lines(*np.random.default_rng(0).normal(size=(200, 8)).cumsum(0)))


@pytest.mark.parametrize("last", ["Average", "TOTAL", "Std. dev.", "median:"])
def test_a_summary_row_is_no_series(read, last):
    series = read(wide("name,t0,t1,t2,t3,t4", [["Ann"], ["Min"], ["Al"]]) + lines([last, *A]))
    assert series.names == ["Ann", "Min", "Al"]


def test_a_series_may_be_named_like_a_summary(read):
    content = wide("name,t0,t1,t2,t3,t4", [["Ann"], ["Ben"], ["Max"]])
    assert read(content + lines(["Total", *A])).names == ["Ann", "Ben", "Max"]
    series = read(long("id,time,x,y,z", ["a", "total"]))
    same(series.values, [[A, B, C], [C, B, A]])


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (timed("time", [0, 1, 1.4, 3.1]), "steps unevenly on line 4"),
        (timed("time", ["dawn", "noon", "dusk", "night"]), "no known time"),
    ],
)
def test_a_doubtful_clock_is_named(read, caplog, content, note):
    same(read(content).values, [[[0, 1, 2, 3]]])
    assert note in caplog.text


def test_a_coarse_clock_keeps_the_order_of_the_rows(vectors, caplog):
    same(vectors("time,x\n0,0.5\n0,1.5\n1,2.5\n1,3.5\n"), [[[0.5], [1.5], [2.5], [3.5]]])
    assert "repeats a time on line 3" in caplog.text


def long(header, keys):
    rows = ([keys[0], i / 50, *row] for i, row in enumerate(DOWN))
    others = ([keys[1], i / 50, *row[::-1]] for i, row in enumerate(DOWN))
    return lines([header], *rows, *others)


@pytest.mark.parametrize(
    ("header", "keys", "flags", "names"),
    [
        ("id,time_s", "12", {}, "12"),
        ("subjectId,t", "12", {}, "12"),
        ("walker,Elapsed (s)", "ab", {}, "ab"),
        ("subject,trial,time", ["1,1", "1,2"], {}, ["1-1", "1-2"]),
        ("store,zeit", "12", {"id": "store", "time": "2"}, "12"),
    ],
)
def test_a_long_table(read, vectors, header, keys, flags, names):
    content = reordered(long(f"{header},x,y,z", keys), [3, 9, 0, 5, 7, 1, 8, 2, 6, 4])
    series, clips = read(content, **flags), vectors(content, **flags)
    same(series.values, [[A, B, C], [C, B, A]])
    same([clip.T for clip in clips], series.values)
    assert (series.names, series.channels) == (list(names), ("x", "y", "z"))
    assert (clips.names, clips.columns) == ([f"steps.csv[{n}]" for n in names], ["x", "y", "z"])


def test_a_series_may_take_three_columns_to_name(read):
    keys = ["1,1,1", "1,1,2", "1,2,1", "2,1,1"]
    rows = ([key, time, A[time] + i] for time in range(3) for i, key in enumerate(keys))
    series = read("subject,session,trial,time,x\n" + lines(*rows))
    assert series.names == [key.replace(",", "-") for key in keys]
    same(series.values, [[np.add(A[:3], i)] for i in range(4)])


def test_the_length_of_a_run_settles_a_last_column(read):
    content = lines(*([0.5, 1.5, 2.7, c] for c in "121"))
    assert read(content, length=3).classes == list("121")
    assert read(content, length=4).values[1].tolist() == [[0.5, 1.5, 2.7, 2]]


def test_the_names_and_times_of_a_sequence_can_be_written_again(vectors, tmp_path):
    clips = vectors("id,time,x\nb,0.2,5\na,0.1,6\nb,0.1,7\na,0.2,8\n")
    for path in (tmp_path, tmp_path / "steps.csv"):
        beside = columns_beside(path, clips.sources[0], TableFlags(), clips.columns)
        assert beside == [["id", "b", "b"], ["time", "0.1", "0.2"]]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("frame,elapsed_ms", ["0,0", "1,31", "2,70", "3,98", "4,170"]),
        ("Time (ms),frame_id", ["0,0", "31,1", "70,2", "98,3", "170,4"]),
        ("t", [0, 0.31, 0.7, 0.98, 1.4]),
        ("id", [1, 2, 3, 4, 5]),
        ("index,subject,label", [f"{i},7,{i % 2}" for i in range(5)]),
    ],
)
def test_clocks_names_and_classes_are_no_features(vectors, header, cells):
    clips = vectors(lines([header, "x", "y"], *zip(cells, A, B, strict=True)))
    assert (clips.names, clips.columns) == (["steps.csv"], ["x", "y"])
    same([clips[0].T], [[A, B]])


@pytest.mark.parametrize("name", ["t", "reaction_time", "target", "minutes"])
def test_a_measurement_may_be_named_like_a_clock(vectors, name):
    assert vectors(lines([name, "x", "y"], *DOWN)).columns == [name, "x", "y"]


def test_a_sequence_in_each_row(vectors):
    for content, layout in [
        (wide("subject,t0,t1,t2,t3,t4", "789"), None),
        (wide("day,h0,h1,h2,h3,h4", "789"), "NT"),
    ]:
        same([clip[:, 0] for clip in vectors(content, layout=layout)], [A, B, C])
    with pytest.raises(InputError, match="--layout NT"):
        vectors(content)
    same(vectors(content, layout="TD"), [[A, B, C]])
    content = wide("subject,v1,v2,v3,v4,v5", "789")
    with pytest.raises(InputError, match="--layout NT"):
        vectors(content)
    same([clip[:, 0] for clip in vectors(content, id="subject")], [A, B, C])


def test_columns_are_matched_to_those_of_a_run(read, vectors):
    xyz = ("x", "y", "z")
    content = lines(["Z", "x", "w", "y"], *zip(C, A, A, B, strict=True))
    same(vectors(content, stored=xyz), [DOWN])
    same(read(content, channels=xyz).values, [[A, B, C]])
    same(read(content, channels=["y"]).values, [[B]])
    same(vectors(lines("abc", *DOWN), stored=xyz, columns=("a,b", "c")), [DOWN])
    with pytest.raises(InputError, match="expected a column 'y'"):
        vectors(lines("xwz", *DOWN), stored=xyz)
    with pytest.raises(InputError, match="expected a column 'y'"):
        read(lines("xwz", *DOWN), channels=xyz)


@pytest.mark.parametrize("reader", [read_series, read_vectors])
def test_the_tables_of_a_folder_are_matched_by_name(tmp_path, caplog, reader):
    (tmp_path / "a.csv").write_text(lines("xyz", *DOWN))
    (tmp_path / "b.csv").write_text(lines("zyx", *(row[::-1] for row in DOWN)))
    (tmp_path / "c.csv").write_text(lines("xyw", *DOWN))
    (tmp_path / "d.csv").write_text(lines("abc", *DOWN))
    with pytest.raises(InputError, match=r"c\.csv.*a column 'z'.*--skip-damaged"):
        reader(tmp_path)
    found = reader(tmp_path, skip_damaged=True)
    same([v.T for v in found.values] if reader is read_series else found, [DOWN] * 3)
    assert "d.csv: the columns are named unlike" in caplog.text


ARFF = "% A set\n@relation r\n{}@attribute 'the class' {{é,'b c'}}\n@DATA\n"
ATTRIBUTES = "".join(f"@attribute att{i} numeric\n" for i in (1, 2, 3))
TS = "# A set\n@problemName r\n@timeStamps {}\n@classLabel true é b\n@data\n"


@pytest.mark.parametrize(
    ("name", "content", "channels"),
    [
        ("r_TRAIN.tsv", "é\t0.5\tNaN\t2\nb\t3\t4\tNaN\né\t5\t6\t7\n", 1),
        ("r.ts", TS.format("false") + "0.5,?,2:é\n3,4:b\n5,6,7:é\n", 1),
        ("r.ts", TS.format("false") + "0.5,?,2:0.5,NaN,2:é\n3,4:3,4:b\n5,6,7:5,6,7:é\n", 2),
        (
            "r.ts",
            TS.format("True")
            + "(0:00,0.5),(0:02,2),(0:01,?):é\n(0:00,3),(0:01,4):b\n(1:00,5),(1:01,6),(1:02,7):é",
            1,
        ),
        ("r.arff", ARFF.format(ATTRIBUTES) + "0.5,?,2,é\n3, 4, ?, 'b'\n5,6,7,é\n", 1),
        (
            "r.arff",
            ARFF.format(f"@attribute all relational\n{ATTRIBUTES}@end all\n")
            + "'0.5,?,2\\n0.5,?,2',é\n\"3,4,?\\n3,4,?\",b\n'5,6,7\\n5,6,7',é\n",
            2,
        ),
    ],
)
def test_the_formats_of_the_archives(read, name, content, channels):
    series = read(content, name)
    same(series.values, [[row] * channels for row in ([0.5, NAN, 2], [3, 4], [5, 6, 7])])
    assert (series.names, series.classes) == (list("012"), list("ébé"))


@pytest.mark.parametrize(
    "content",
    [
        "country,group,1990,1991,1992\na,x,0.5,1.0,2.0\nb,y,3.0,4.0\n",
        "id,t0,t1,t3\na,0.5,1.0,2.0\n",
        "id,time,x\na,0,0.5\na,1,1.0\na,3,2.0\n",
        "date,a,b\n2024-01-01,0.5,1.0\n2024-01-02,2.0,3.0\n2024-01-03,4.0\n",
        "subject,class,time_s,x,y\n7,a,0.10,0.5,1.0\n7,a,0.20,2.0,3.0\n8,b,0.10,4.0,5.0\n",
    ],
)
def test_a_table_is_written_as_it_came(read, tmp_path, content):
    write_csv(tmp_path / "out.csv", read(content).rows())
    assert (tmp_path / "out.csv").read_text() == content


@pytest.mark.parametrize("form", ["rows", "long", "ts"])
def test_ragged_series_cost_what_they_hold(read, tmp_path, form):
    peaks = []
    for count in (6, 60):
        rows = [[0.5, 2, 1, 4]] * count + [[0.5, 2] * 10 * count]
        content = {
            "rows": lines(*rows),
            "long": "id,t,v\n"
            + lines(*((i, *x) for i, r in enumerate(rows) for x in enumerate(r))),
            "ts": "@data\n" + lines(*rows),
        }[form]
        tracemalloc.start()
        series = read(content, "a.ts" if form == "ts" else "a.csv")
        write_csv(tmp_path / "out.csv", series.rows())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert [values.shape[1] for values in series.values] == list(map(len, rows))
        assert (tmp_path / "out.csv").stat().st_size < 4 * len(content)
    assert peaks[1] < 10 * peaks[0]


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_an_array_of_several_channels(tmp_path, axes):
    values = np.random.default_rng(0).random((4, 2, 9), np.float32)
    np.save(tmp_path / "x.npy", values.transpose(axes))
    np.testing.assert_array_equal(read_series(tmp_path / "x.npy").values, values)


def test_a_folder_with_labels(tmp_path):
    (tmp_path / "a 10.csv").write_text(lines("xyz", *DOWN))
    (tmp_path / "a 2.CSV").write_text(lines("xyz", *DOWN[:4]))
    (tmp_path / "labels.csv").write_text("file,move,who\na 10,wave,1\na 2,clap,2\n")
    labels = tmp_path / "labels.csv"
    series = read_series(tmp_path, TableFlags(label_column="move"), labels=labels)
    assert (series.names, series.classes) == (["a 2.CSV", "a 10.csv"], ["clap", "wave"])
    assert series.values[1].tolist() == [A, B, C]
    with pytest.raises(InputError, match="choose among move, who"):
        read_series(tmp_path, labels=labels)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (lines(*DOWN), {}, "5 series or 3; pass --layout"),
        (lines([1, *A], [1, *B]), {}, "line 1.*--label-column 1"),
        (lines(A, B), {"label_column": "kind"}, "a name in the header"),
        (lines(A, [*B[:4], "oops"]), {}, "line 2, column 5.*'oops'"),
        (wide("age,t0,t1,t2,t3,t4", "789"), {}, r"column 'age'.*--id.*--columns t0\.\.t4"),
        (wide("t0,t1,t2,t3,t4,y", after="121"), {}, "column 'y'.*--label-column"),
        (lines(*([0.5, 1.5, 2.7, c] for c in "121")), {}, "last value.*--label-column 4"),
        (wide("date,h0,h1,h2,h3,h4", [[day] for day in DAYS[:3]]), {}, "--layout rows"),
        (wide("year,Jan,Feb,March,Apr,May", "789"), {}, "--layout rows"),
        (
            lines(["id", "x", "y", "z"], *([1 + i // 3, *r] for i, r in enumerate(DOWN))),
            {},
            "--layout",
        ),
        (long("store,time,x,y,z", "12"), {}, "pass --id store"),
        ("time,v\n0,0.5\n1,1.5\n0,2.5\n1,3.5\n", {}, "line 4.*each time once.*--id"),
        (timed("date", ["01/02/2024", "02/01/2024"]), {}, "day from month"),
        (timed("date", [*DAYS[:3], "soon"]), {}, "line 5.*expected a time, got 'soon'"),
        (timed("time", [0, 1, 2, 10**9]), {}, "no gap in time"),
        ("id,time,x\nanna,0,1\nAnna,1,2\nanna,2,3\n", {}, "line 3.*spell them alike"),
        ("id,time,x\na,0,1\n,1,2\na,2,3\n", {}, "line 3.*an empty cell"),
        (
            TS.format("false") + "1,2:3,4:b\n1,2:b\n",
            {"name": "a.ts"},
            "line 7: expected 2 channels",
        ),
        (TS.format("false") + "1,2:3,4\n", {"name": "a.ts"}, "line 6.*a class of @classLabel"),
        (TS.format("false") + "1,two:b\n", {"name": "a.ts"}, "line 6.*'two'"),
        (ARFF.format(ATTRIBUTES) + "1,2,é\n", {"name": "a.arff"}, "line 8.*4 attributes, got 3"),
        ("1,2,3\n", {"name": "a.ts"}, "@data"),
        ("id,label,time,x\na,1,0,5\na,2,1,6\n", {}, "line 3.*one class"),
    ],
)
def test_a_mistake_is_named(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)


def test_a_ucr_folder_has_two_splits(real_data):
    folder = real_data / "ucr/GunPoint"
    assert has_test_split(folder)
    for test, part in enumerate(("TRAIN", "TEST")):
        series, table = (
            read_series(folder, test=bool(test)),
            np.loadtxt(folder / f"GunPoint_{part}.tsv"),
        )
        same(series.values, table[:, None, 1:])
        assert series.classes == [f"{label:.0f}" for label in table[:, 0]]
