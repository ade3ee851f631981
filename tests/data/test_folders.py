import os
import re
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flowkit_examples.data import listing, read_clips, read_frames, read_images
from flowkit_examples.data.listing import natural_key
from flowkit_examples.data.read.kinds import kind_of
from flowkit_examples.errors import InputError
from tests.data.recordings import counting, numbers, read_picture, write_video


def write_frames(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in zip(names, counting(len(names)), strict=True):
        Image.fromarray(frame).save(folder / name)
    return folder


@pytest.mark.parametrize("stems", [("img_1", "img_2", "img_10"), ("0001", "0002", "00010")])
def test_frames_are_counted_as_numbers(tmp_path, monkeypatch, stems):
    names = [f"{stem}.png" for stem in stems]
    clips = read_clips(folder := write_frames(tmp_path / "walk", names))
    assert (clips.names, numbers(clips[0]), clips.fps) == (["walk"], [0, 1, 2], None)
    assert read_images(folder).names == names
    monkeypatch.chdir(folder)
    assert read_clips(".").names == ["walk"]


@pytest.mark.parametrize("name", ["walk.npy", "walk.mp4", "walk.png"])
def test_a_folder_of_frames_may_be_named_like_a_file(tmp_path, name):
    folder = write_frames(tmp_path / name, ["1.png", "2.png", "3.png"])
    assert numbers(read_clips(folder)[0]) == numbers(read_clips(tmp_path)[0]) == [0, 1, 2]


def test_deep_frames_find_their_white_after_a_first_one_of_bytes(tmp_path):
    """A PNG optimiser stores a black frame with fewer bits."""
    Image.new("L", (8, 8)).save(tmp_path / "0.png")
    Image.new("I;16", (8, 8), 4095).save(tmp_path / "1.png")
    assert read_clips(tmp_path)[0].flatten(1).amin(1).tolist() == [0, 255]
    assert [frame.min() for *_, frame in read_frames(tmp_path)] == [0, 255]


@given(st.lists(st.tuples(st.integers(0, 10**30), st.integers(0, 99)), unique=True, max_size=8))
def test_natural_order_is_the_order_of_the_numbers(pairs):
    names = {f"s{a}/take {b:0{1 + b % 3}}.mp4": (a, b) for a, b in pairs}
    assert [names[name] for name in sorted(names, key=natural_key)] == sorted(pairs)


def test_nested_folders_of_frames(tmp_path):
    takes = ["s/2/anger/take0", "s/2/anger/take1", "s/10/fear/take0"]
    for count, take in enumerate(takes, 2):
        write_frames(tmp_path / take, [f"img_{i:04}.jpg" for i in range(count)])
    write_frames(tmp_path / takes[0], ["cover.jpg"])
    write_frames(tmp_path / "s", ["portrait.png"])
    clips = read_clips(tmp_path)
    assert clips.names == takes
    assert [numbers(clip) for clip in clips] == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]


@pytest.mark.parametrize("read", [read_clips, read_picture])
@pytest.mark.parametrize(
    ("stems", "named"),
    [
        ([*range(10), *range(30, 40)], "9.png and .*30.png"),
        ([f"f{i:04}_cam2" for i in (5, 10, 15, 25, 30)], "f0015_cam2.png and .*f0025"),
        ([f"{take}_{i}" for take in ("run", "walk") for i in range(3)], "run_2.png and .*walk_0"),
    ],
)
def test_a_gap_among_frames_is_named(tmp_path, read, stems, named):
    with pytest.raises(InputError, match=f"a gap between .*{named}"):
        read(write_frames(tmp_path, [f"{stem}.png" for stem in stems]))


@pytest.mark.parametrize(
    "stems",
    [
        (0, 33, 67, 100, 133),
        ("0m57", "0m58", "0m59", "1m00"),
        (20240130, 20240131, 20240201, 20240202),
    ],
)
def test_frames_named_by_a_clock_have_no_gap(tmp_path, stems):
    folder = write_frames(tmp_path, [f"{stem}.png" for stem in stems])
    assert read_clips(folder).lengths == [len(stems)]


def test_strays_make_no_difference(tmp_path):
    for name in ("b 10.mp4", "B 9.MOV", "deep/é.webm"):
        write_video(tmp_path / name, counting(3))
    write_frames(tmp_path, ["b 10.jpg", "B 9.jpg", "poster.png"])
    np.save(tmp_path / "labels.npy", np.arange(3))
    for name in (
        *("._x.mp4", ".DS_Store", "Thumbs.db", "labels.csv", "x.mp4.part", "mp4"),
        *("__MACOSX/y.mp4", ".git/z.gif", "run/config.json", "run/history.csv", "run/swap.gif"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("stray")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.mp4")
    assert read_clips(tmp_path).names == ["B 9.MOV", "b 10.mp4", "deep/é.webm"]
    assert kind_of(tmp_path) == "video"


def test_a_name_that_is_not_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9.mp4")
    write_video(tmp_path / "a.mp4", counting(2)).rename(tmp_path / name)
    assert read_clips(tmp_path).names == [name]


def test_cutting_into_clips(tmp_path):
    for name, count in [("a.mp4", 11), ("b.mp4", 3), ("c.mp4", 4)]:
        write_video(tmp_path / name, counting(count, 16 + 2 * count))
    clips = read_clips(tmp_path, size=(8, 12), frames=4)
    assert clips.names == ["a.mp4[0:4]", "a.mp4[4:8]", "b.mp4", "c.mp4"]
    assert clips.sources == ["a.mp4", "a.mp4", "b.mp4", "c.mp4"]
    assert (clips.starts, clips.lengths) == ([0, 4, 0, 0], [4, 4, 3, 4])
    assert [numbers(clip) for clip in clips[1:3]] == [[4, 5, 6, 7], [0, 1, 2]]
    assert (clips[-1].shape, clips[-1].dtype) == ((4, 3, 8, 12), torch.uint8)
    order = torch.randperm(15)
    assert torch.equal(clips.frames(order), torch.cat(list(clips))[order])
    for outside in (-1, 15):
        with pytest.raises(IndexError):
            clips.frames([outside])
    clips[0].zero_()
    assert numbers(clips[0]) == [0, 1, 2, 3]


def test_damaged_files_stop_the_read_or_are_skipped_by_name(tmp_path, caplog):
    write_video(tmp_path / "good.mp4", counting(3))
    (tmp_path / "bad.mp4").write_text("not a video")
    (tmp_path / "gone.mp4").symlink_to(tmp_path / "nowhere")
    frame = write_frames(tmp_path / "frames", ["1.png", "2.png", "3.png"]) / "3.png"
    frame.write_bytes(frame.read_bytes()[:60])
    with pytest.raises(InputError, match=r"^.*bad\.mp4.*gone\.mp4.*--skip-damaged.*$"):
        read_clips(tmp_path)
    for _ in ("decoded", "cached"):
        caplog.clear()
        clips = read_clips(tmp_path, skip_damaged=True)
        assert (clips.names, numbers(clips[0])) == (["good.mp4"], [0, 1, 2])
        assert sorted(clips.skipped) == ["bad.mp4", "frames", "gone.mp4"]
        assert all(name in caplog.text for name in ("bad.mp4", "frames/3.png", "gone.mp4"))
    with pytest.raises(InputError, match=r"bad\.mp4"):
        read_clips(tmp_path)
    with pytest.raises(InputError, match=r"bad\.mp4.*; replace it$"):
        read_clips(tmp_path / "bad.mp4", skip_damaged=True)


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("size", [0, -3, 10**6, 2.5, (8, 0), (1, 2, 3)]),
        ("frames", [0, -1, 1.5]),
        ("fps", [0, -1, float("nan"), float("inf")]),
        ("crop", ["middle"]),
        ("layout", ["", "TTHW", "XHW", "NT"]),
    ],
)
def test_a_bad_option_is_named(tmp_path, option, values):
    for value in values:
        with pytest.raises(InputError, match=f"^expected --{option}"):
            read_clips(tmp_path, **{option: value})


@pytest.mark.parametrize("path", ["", "file:///a.mp4", "x" * 5000, "~nobody at all/a.mp4"])
def test_a_path_that_names_no_local_file(path):
    with pytest.raises(InputError, match=r"found none|cannot open"):
        read_clips(path)


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["1.png", "2.png", "3.png", "sound.wav", "labels.csv"], "video"),
        (["a.gif"], "video"),
        (["a.mp4", "a.wav", "b.wav"], "video"),
        (["a.WAV", "a.csv", "labels.csv", "cover.jpg"], "audio"),
        (["a.csv", "b.tsv", "plot.png"], "vectors"),
    ],
)
def test_the_kind_of_a_folder(tmp_path, names, kind):
    for name in names:
        (tmp_path / name).touch()
    assert kind_of(tmp_path) == kind


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((9, 5, 8, 8), "f4", "video"),
        ((9, 8, 12), "u1", "video"),
        ((9, 32, 32), "f4", "video"),
        ((9, 40, 60), "f4", "vectors"),
        ((9, 20, 3), "f8", "vectors"),
        ((9, 6), "i8", "vectors"),
    ],
)
def test_the_kind_of_an_array(tmp_path, shape, dtype, kind):
    np.save(path := tmp_path / "a.npy", np.zeros(shape, dtype))
    assert kind_of(path) == kind
    assert (kind_of(path, layout="thw"), kind_of(path, layout="NTD")) == ("video", "vectors")


HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


@pytest.mark.parametrize("read", [read_images, read_clips])
def test_unsupported_files_are_counted_and_named(tmp_path, caplog, read):
    for name in ("4.HEIC", "5.heic", "6.cr2"):
        (tmp_path / name).write_bytes(HEIC)
    named = "2 .heic (4.HEIC, ...), 1 .cr2 (6.cr2)"
    with pytest.raises(InputError, match=re.escape(f"found only {named}")):
        read(tmp_path)
    with pytest.raises(InputError, match="HEIC is not supported"):
        read(tmp_path / "5.heic")
    write_frames(tmp_path, ["1.jpg", "2.jpg", "3.jpg"])
    for _ in ("decoded", "cached"):
        caplog.clear()
        assert read(tmp_path).skipped == []
        assert f"left out {named}" in caplog.text
        assert "damaged" not in caplog.text


def test_pictures_that_are_no_frames_are_named(tmp_path, caplog):
    write_video(tmp_path / "a.mp4", counting(3))
    write_frames(tmp_path, ["poster.png"])
    np.save(tmp_path / "labels.npy", np.arange(3))
    assert read_clips(tmp_path).names == ["a.mp4"]
    assert "1 .png (poster.png)" in caplog.text
    assert "1 .npy (labels.npy)" in caplog.text


def test_a_listed_folder_is_not_walked_again(tmp_path, monkeypatch):
    found = listing.listed(write_frames(tmp_path / "walk", ["1.png", "2.png"]))
    monkeypatch.delattr(listing, "_walk")
    assert (kind_of(found), read_clips(found).names) == ("video", ["walk"])
    assert read_images(found).names == ["1.png", "2.png"]


def test_cutting_later_is_the_same(tmp_path):
    write_video(tmp_path / "a.mp4", counting(7))
    later, at_once = read_clips(tmp_path, frames=2).cut(3), read_clips(tmp_path, frames=3)
    assert (later.names, later.checksum) == (at_once.names, at_once.checksum)
    assert [numbers(clip) for clip in later] == [[0, 1, 2], [3, 4, 5]]


@given(st.lists(st.text("aBé019 _-./", min_size=1, max_size=6), max_size=8))
def test_the_order_that_stored_splits_rest_on(names):
    def stored_key(name):
        text = unicodedata.normalize("NFD", name).casefold().replace("/", "\1").replace(".", "\2")
        return re.sub("[0-9]+", lambda number: number[0].zfill(9), text), name

    assert sorted(names, key=natural_key) == sorted(names, key=stored_key)
