import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowkit_examples.data import limits
from flowkit_examples.data.read.columns import Request
from flowkit_examples.data.read.delimited import read_table
from flowkit_examples.data.read.forms import series_in
from flowkit_examples.errors import InputError

CLEAN = "é,y\n0.5,-1\n1234.5,2\n"
VALUES = [[0.5, -1], [1234.5, 2]]


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, encoding)

    return read


def matrix(table):
    return series_in(table, Request(form="long", vectors=True)).values[0].T


@pytest.mark.parametrize(
    "content",
    [
        *(("\ufeff" + CLEAN).encode(f"utf-{form}") for form in ("8", "16-le", "16-be", "32-le")),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        *(CLEAN + last for last in ("Average,1\n", "Mean:,1,\nSD,2\nN,2", "Min,1\nMax,2\nSum,3\n")),
        CLEAN + "Total,1\n\nSource: a sensor\nAverage,2\n",
        "Position,\nPosition,Position\n" + CLEAN,
        *(CLEAN.replace(",", other) for other in (";", "\t", "|", "   ", ", ", " ; ")),
        *(CLEAN.replace("\n", other) for other in ("\r\n", "\r", "\n\n", ",,\n", "\n,\n")),
        "é;y\n0,5;−1\n1.234,5;2\n",
        "é y\n0,5 -1\n1234,5 2\n",
        "é\ty\n,5\t-1\n1\xa0234,5\t+2",
        '"é","y"\n"0.5","-1"\n"1,234.5",="2"\n',
        "sep=;\né;y\n5e-1;-1.\n1234.5;2\n",
        "A title\n" + CLEAN,
        "A title, with a comma\n\n" + CLEAN,
        "A title,\nExported today,\n,\n" + CLEAN + "\nSource: a sensor\n",
        "# é,y\n0.5,-1\n# a comment\n1234.5,2\nTotal,1\n",
        "é,y\n-,-\n0.5,-1\n1234.5,2\n",
        "é,y\nm,s\n0.5,-1\né,y\n1234.5,2\n",
        ",é,y\n0,0.5,-1\n1,1234.5,2\n",
        "é\ty\n1\t0.5\t-1\n2\t1234.5\t2\n",
        ",é,,y\n,0.5,,-1\n,1234.5,,2\n",
    ],
)
def test_the_same_table_however_it_was_saved(read, content):
    table = read(content)
    assert table.header == ("é", "y")
    assert matrix(table).tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("0.5,-1\n1234.5,2\n", VALUES),
        ("Speeds, in metres\n0,5;-1\n1234,5;2\n", VALUES),
        ("day,x,y,note\n02.01.2024,0.5,-1,calm\n03.01.2024,1234.5,2,\n", VALUES),
        ("Time (s),x,y\n0,0.5,-1\n1,1234.5,2\n", VALUES),
        ("Heart rate\n1,5\n2\n", [[1.5], [2]]),
        ("pulse\n-\n1.5\n2\n", [[1.5], [2]]),
        ('A title\n""\npulse\n1.5\n2\n', [[1.5], [2]]),
        ("1,05\n2,5\n", [[1.05], [2.5]]),
        ('rate\n1.5\n""\n2.5\n', [[1.5], [np.nan], [2.5]]),
        ("x,y\nNaN,NaN\n1.5,2\n", [[np.nan, np.nan], [1.5, 2]]),
        ("x,y\n1,5\n2,5\n", [[1, 5], [2, 5]]),
        ("1,234;0,5\n", [[1.234, 0.5]]),
        ("1,234\t0.5\n", [[1234, 0.5]]),
        ("1.234;0,5\n", [[1234, 0.5]]),
        ("1.234,2.345\n", [[1.234, 2.345]]),
        ("0,1,2\n0.5,3,1\n", [[0.5, 3, 1]]),
        ("0,1,2\n5,3,1\n", [[0, 1, 2], [5, 3, 1]]),
        ("class,10,20,30\n1,5,3,1\n", [[5, 3, 1]]),
        ("2\n0.5 1 7\n2.5 3 4\n", [[0.5, 1, 7], [2.5, 3, 4]]),
        ("Made,today\n\nx,y\nm,s\n0.5,-1\n1234.5,2\n", VALUES),
        ("Rate,50\n1,5,3,1,0\n1,5,3,1,2\n", [[1, 5, 3, 1, 0], [1, 5, 3, 1, 2]]),
    ],
)
def test_headers_and_decimal_marks(read, content, values):
    np.testing.assert_array_equal(matrix(read(content)), np.array(values, float), strict=True)


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
)
def test_what_the_csv_module_writes_comes_back_exactly(read, values, separator, mark):
    text = io.StringIO()
    rows = [[f"{value:.17e}".replace(".", mark) for value in row] for row in values]
    csv.writer(text, delimiter=separator).writerows([["a", "b", "c"], *rows])
    assert matrix(read(text.getvalue())).tolist() == values


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "shift-jis"])
def test_another_encoding_needs_its_flag(read, encoding):
    content = CLEAN.replace("é", "шаг").encode(encoding)
    table = read(content, encoding)
    assert (table.header, matrix(table).tolist()) == (("шаг", "y"), VALUES)
    with pytest.raises(InputError, match="--encoding"):
        read(content)
    with pytest.raises(InputError, match=r"--encoding .* got 'russian'"):
        read(content, "russian")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,5\n2,5\n", "line 1: '1,5' is one number .* add a header"),
        ("x\ty\n\n1,234\t2\n", r"line 3, column 'x': cannot tell 1\.234 from 1234.*1,2340"),
        ("x;y\n1.234;2\n", r"line 2, column 'x': cannot tell 1\.234 from 1234"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "line 2: expected 2 cells .* got 4"),
        ("x y\n1\n2 3\n", "line 2, column 'y'.*write NaN"),
        ("x,y,z\n1,2,3\n4,5.", "line 3, column 'z'.*cut short"),
        ('x,y,note\n1,2,"a\nb"\n\n3,oops,c\n', "line 5, column 'y'.*'oops'"),
        ("1,2.5,3\n1,oops,3\n", "line 2, column 2.*'oops'"),
        ("x,y\n1,5 kg\n2,6 kg\n", "line 2, column 'y'.*'5 kg'"),
        ("x,y\n1,1e999\n", "finite number, got '1e999'"),
        ("x,y\n1,2\n3,1_0\n", "'1_0'"),
        ('x,y\n1,"2\n3,4\n', "line 2: a quote is never closed"),
        ("x,y\n", "expected numbers"),
        ("country,1990,1991,1992\n", "got none"),
        ("rate\n#DIV/0!\n1.5\n2.5\n", "line 2.*'#DIV/0!'"),
        ("\n\n", "got none"),
        (b"PK\x03\x04...", "save it as CSV"),
        (b"RIFF\x01\0\0\0WAVE", "binary data"),
    ],
)
def test_a_mistake_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        matrix(read(content))


@pytest.mark.parametrize("unit", ["rows", "columns", "cells"])
def test_a_table_past_a_limit_is_refused(read, monkeypatch, unit):
    monkeypatch.setattr(getattr(limits, unit.upper()), "most", 3)
    with pytest.raises(InputError, match=f"at most 3 {unit}"):
        read("0.5,1,2,3\n" * 4)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.BYTES.most + 1)
    with pytest.raises(InputError, match=r"at most .* bytes"):
        read_table(tmp_path / "huge.csv")
