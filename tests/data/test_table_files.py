import gzip
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from flowkit_examples.data import limits
from flowkit_examples.data.flags import TableFlags
from flowkit_examples.data.read.kinds import kind_of
from flowkit_examples.data.read.labels import read_classes
from flowkit_examples.data.read.series import read_series
from flowkit_examples.data.read.vectors import read_vectors
from flowkit_examples.errors import InputError

VALUES = np.arange(30.0).reshape(5, 6) ** 2 / 8 + 0.0625
FRAME = pd.DataFrame(VALUES, pd.date_range("2024-01-30", periods=5, name="date"), [*"abcdeé"])
JOINED = [f"{part}_{axis}" for part in ("nose", "tail") for axis in "xyz"]

# Each has the text above the data, and what comes before a row's six values.
CAPTURES = {
    "deeplabcut.csv": (
        "scorer,n,n,n,n,n,n\nbodyparts,nose,nose,nose,tail,tail,tail\ncoords,x,y,z,x,y,z\n",
        "{},",
    ),
    "deeplabcut of animals.csv": (
        "scorer,n,n,n,n,n,n\nindividuals,m,m,m,m,m,m\n"
        "bodyparts,nose,nose,nose,tail,tail,tail\ncoords,x,y,z,x,y,z\n",
        "{},",
    ),
    "pandas.csv": (",nose,nose,nose,tail,tail,tail\n,x,y,z,x,y,z\nframe,,,,,,\n", "{},"),
    "pandas with levels.csv": ("joint,nose,nose,nose,tail,tail,tail\naxis,x,y,z,x,y,z\n", "{},"),
    "merged cells.csv": ("A title\n\n,nose,,,tail,,\ntime,x,y,z,x,y,z\ns,m,m,m,m,m,m\n", "{},"),
    "vicon.csv": (
        "Trajectories\n100\n,,nose,,,tail,,,\nFrame,Sub Frame,X,Y,Z,X,Y,Z\n,,mm,mm,mm,mm,mm,mm\n",
        "{},0,",
    ),
    "motive.csv": (
        "Format Version,1.23,Take Name,a,Capture Frame Rate,100.000000,Length Units,Meters\n\n"
        ",Type,Marker,Marker,Marker,Marker,Marker,Marker\n,Name,nose,nose,nose,tail,tail,tail\n"
        ",ID,1,1,1,2,2,2\n,,Position,Position,Position,Position,Position,Position\n"
        "Frame,Time (Seconds),X,Y,Z,X,Y,Z\n",
        "{0},0.0{0},",
    ),
    "opensim.trc": (
        "PathFileType,4,(X/Y/Z),a.trc\nDataRate,CameraRate,NumFrames,NumMarkers,Units,"
        "OrigDataRate,OrigDataStartFrame,OrigNumFrames\n100,100,5,2,mm,100,1,5\n"
        "Frame#,Time,nose,,,tail,,\n,,X1,Y1,Z1,X2,Y2,Z2\n\n",
        "{0},0.0{0},",
    ),
    "opensim.mot": (
        f"Coordinates\nversion=1\nnRows=5\nendheader\ntime,{','.join(JOINED)}\n",
        "{},",
    ),
    "qualisys.tsv": (
        "NO_OF_FRAMES,5\nFREQUENCY,100\nDESCRIPTION,--\nTIME_STAMP,2024-04-15 10:39:38,406.6\n"
        f"MARKER_NAMES,nose,tail\nTRAJECTORY_TYPES,Measured,Measured\nFrame,Time,{','.join(JOINED)}\n",
        "{0},0.0{0},",
    ),
}


def capture(folder, name, frames=range(5)):
    head, start = CAPTURES[name]
    text = head + "".join(start.format(t) + ",".join(map(str, VALUES[t])) + "\n" for t in frames)
    (folder / name).write_text(text if name.endswith(".csv") else text.replace(",", "\t"))
    return folder / name


@pytest.mark.parametrize("name", CAPTURES)
def test_motion_capture(tmp_path, caplog, name):
    clips = read_vectors(path := capture(tmp_path, name))
    assert (kind_of(path), kind_of(tmp_path)) == ("vectors", "vectors")
    assert [column.lower() for column in clips.columns] == JOINED
    assert [clip.tolist() for clip in clips] == [VALUES.tolist()]
    assert not caplog.text
    expected = VALUES.copy()
    expected[3] = (VALUES[2] + VALUES[4]) / 2
    assert read_vectors(capture(tmp_path, name, [0, 1, 2, 4]))[0].tolist() == expected.tolist()


def test_joined_names_match_between_programs_and_their_parts_still_do(tmp_path):
    for name in CAPTURES:
        capture(tmp_path, name).rename(tmp_path / f"{name}.csv")
    assert [clip.tolist() for clip in read_vectors(tmp_path)] == [VALUES.tolist()] * len(CAPTURES)
    path = tmp_path / "merged cells.csv.csv"
    assert read_vectors(path, columns=tuple("xyzxyz"))[0].tolist() == VALUES.tolist()


def test_a_marker_that_is_never_seen_is_left_out(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("x,y,z\nm,m,m\n1,2,\n3,5,\n")
    assert read_vectors(path)[0].tolist() == [[1, 2], [3, 5]]
    assert "left out the empty columns z" in caplog.text


def test_joints_may_be_named_by_numbers(tmp_path):
    frame = pd.DataFrame(VALUES, columns=pd.MultiIndex.from_product([range(3), [*"xy"]]))
    clips = read_vectors(save(frame, tmp_path / "a.csv"))
    assert (clips.columns[:3], clips[0].tolist()) == (["0_x", "0_y", "1_x"], VALUES.tolist())


def test_a_class_beside_groups_is_no_feature(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,,b,,\nx,y,x,y,label\n1,2,3,4,0\n5,6,7,9,0\n")
    assert read_vectors(path).columns == ["a_x", "a_y", "b_x", "b_y"]


def save(frame, path):
    frame.to_excel(path) if path.suffix == ".xlsx" else frame.to_csv(path)
    return path


@pytest.mark.parametrize(
    "ending", [".txt", ".DAT", ".own", "", ".csv.gz", ".txt.bz2", ".tsv.xz", ".csv.zip", ".xlsx"]
)
def test_the_extension_makes_no_difference(tmp_path, ending):
    (folder := tmp_path / "data").mkdir()
    (folder / "README.txt").write_text("Recorded in 2024\nby Ann, Ben and Cy\n")
    (folder / "about.log").write_text("started\nstopped\n")
    path = save(FRAME, folder / f"a{ending}")
    for data in (path, folder):
        assert kind_of(data) == "vectors"
        assert [clip.tolist() for clip in read_vectors(data)] == [VALUES.tolist()]
    plain = read_series(save(FRAME, tmp_path / "a.csv"))
    assert [*read_series(path).rows()] == [*plain.rows()]
    labels = save(pd.Series({f"a{ending}": "walk"}).rename_axis("file"), tmp_path / f"y{ending}")
    assert read_classes(labels, [path.name]) == ["walk"]


def test_other_files_join_a_folder_if_their_columns_are_the_same(tmp_path, caplog):
    for name in ("1.csv", "1.xlsx", "2.txt", "3.xlsx", "10.csv.gz"):
        save(FRAME, tmp_path / name)
    save(pd.DataFrame({"age": [30, 41], "height": [1.7, 1.8]}), tmp_path / "people.xlsx")
    assert read_vectors(tmp_path).names == ["1.csv", "2.txt", "3.xlsx", "10.csv.gz"]
    assert "left out 2 .xlsx" in caplog.text


def test_a_folder_of_text_in_another_encoding(tmp_path):
    FRAME.to_csv(tmp_path / "a.txt", encoding="cp1252")
    assert kind_of(tmp_path) == "vectors"
    assert read_vectors(tmp_path, flags=TableFlags(encoding="cp1252")).columns == [*FRAME]


def test_a_binary_file_is_no_table(tmp_path):
    for name in ("a.dat", "a.ts"):
        (tmp_path / name).write_bytes(b"G@\x11\x10\x00B\xf0%\x00\x01")
        assert kind_of(tmp_path / name) == "video"


def test_the_sheets_of_a_workbook(tmp_path):
    notes = pd.DataFrame({"made": [datetime(2024, 1, 1)]})
    for second, path in ((notes, tmp_path / "a.xlsx"), (FRAME[:1], tmp_path / "b.xlsx")):
        with pd.ExcelWriter(path) as book:
            second.to_excel(book, sheet_name="first")
            FRAME.to_excel(book, sheet_name="second")
    assert read_vectors(tmp_path / "a.xlsx")[0].tolist() == VALUES.tolist()
    with pytest.raises(InputError, match="sheets 'second' and 'first'"):
        read_vectors(tmp_path / "b.xlsx")


@pytest.mark.parametrize("ending", [".csv.gz", ".csv.bz2", ".csv.xz", ".csv.zip", ".xlsx"])
def test_a_cut_archive_is_named(tmp_path, ending):
    path = save(FRAME, tmp_path / f"a{ending}")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cannot read the table"):
        read_series(path)


def test_a_zip_holds_one_table_beside_what_macos_adds(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", b"\0\5")
        archive.writestr("a.csv", FRAME.to_csv())
    assert read_vectors(path)[0].tolist() == VALUES.tolist()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", FRAME.to_csv())
    with pytest.raises(InputError, match="expected one file in it, got 2"):
        read_vectors(path)


def test_the_limit_is_on_the_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.BYTES, "most", 10_000)
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1.5\n" * 10_000))
    for packed in (path, save(FRAME, tmp_path / "a.xlsx")):
        with pytest.raises(InputError, match="at most 10,000 bytes once unpacked"):
            read_series(packed)
