import gc
import os
import resource
import shutil
import signal
import time
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import pytest

from flowkit_examples.data import read_clips
from flowkit_examples.data.read import picture_arrays
from flowkit_examples.errors import InputError
from tests.data.recordings import distance, noise


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWKIT_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "data").mkdir()
    for seed, name in enumerate("abc"):
        np.save(folder / name, noise(3 + seed, 64, 64, seed=seed))
    return folder


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """Returns the files decoded since it was last called, by this process or its children."""
    log, decode = tmp_path / "log", picture_arrays.decode

    def logged(path, *arguments):
        with log.open("a") as file:
            file.write(path.stem)
        time.sleep(0.02)  # Long enough for another process to arrive.
        decode(path, *arguments)

    def since():
        text = log.read_text()
        log.write_text("")
        return text

    log.touch()
    monkeypatch.setattr(picture_arrays, "decode", logged)
    return since


def assert_right(clips, folder):
    assert clips.names == sorted(path.name for path in folder.iterdir())
    for name, clip in zip(clips.names, clips, strict=True):
        assert distance(clip[:, 0], np.load(folder / name)) == 0


def in_processes(count, job):
    gc.collect()  # A child that frees an earlier test's FFmpeg objects waits for their threads.
    processes = [get_context("fork").Process(target=job, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_only_what_changed_is_decoded_again(data, decoded):
    first = read_clips(data)
    assert decoded() == "abc"
    read_clips(data, frames=2)
    assert decoded() == ""
    before = (data / "b.npy").stat()
    np.save(data / "b", noise(4, 64, 64, seed=9))
    os.utime(data / "b.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.save(data / "d", noise(2, 64, 64))
    (data / "a.npy").unlink()
    assert_right(read_clips(data), data)
    assert decoded() == "bd"
    assert distance(first[1][:, 0], noise(4, 64, 64, seed=1)) == 0
    assert len(list((data.parent / "cache").glob("*/frames*"))) == 1


def test_other_options_get_their_own_frames(data, decoded):
    assert [read_clips(data, size=size).shape[1] for size in (8, 16, 8)] == [8, 16, 8]
    assert decoded() == "abcabc"


def test_damage_found_late_does_not_cost_the_work_done(data, decoded):
    np.savez(data / "d.npz", noise(300, 64, 64))
    content = (data / "d.npz").read_bytes()
    (data / "d.npz").write_bytes(content[:-999] + bytes(9) + content[-990:])
    with pytest.raises(InputError, match=r"d\.npz"):
        read_clips(data)
    assert decoded() == "abcd"
    assert len(read_clips(data, skip_damaged=True)) == 3
    assert decoded() == ""


@pytest.mark.parametrize("kept", [slice(0), slice(5000), slice(-1), slice(1, None)])
def test_a_damaged_entry_is_made_anew(data, kept):
    read_clips(data)
    (entry,) = (data.parent / "cache").glob("*/frames*")
    entry.write_bytes(entry.read_bytes()[kept])
    assert_right(read_clips(data), data)


def test_processes_that_read_at_once_decode_once(data, decoded):
    assert in_processes(3, lambda: assert_right(read_clips(data), data)) == [0, 0, 0]
    assert decoded() == "abc"


def test_a_killed_reader_leaves_nothing_behind(data):
    def killed():
        picture_arrays.decode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        read_clips(data)

    assert in_processes(1, killed) == [-signal.SIGKILL]
    assert_right(read_clips(data), data)
    assert {path.name[:6] for path in (data.parent / "cache").glob("*/*")} <= {"frames", "lock"}


def test_an_unwritable_cache_gets_a_remedy(data, monkeypatch):
    monkeypatch.setenv("FLOWKIT_CACHE", str(data / "a.npy" / "cache"))
    with pytest.raises(InputError, match=r"^cannot write to the cache folder .*FLOWKIT_CACHE.*$"):
        read_clips(data)


@pytest.mark.parametrize("packed", [False, True])
def test_a_disk_that_fills_up_is_not_blamed_on_the_data(data, packed):
    if packed:
        np.savez(data / "0.npz", noise(9, 64, 64))

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(InputError, match="FLOWKIT_CACHE"):
            read_clips(data, skip_damaged=True)

    assert in_processes(1, limited) == [0]
    assert {path.name for path in (data.parent / "cache").glob("*/*")} <= {"lock"}
    assert len(read_clips(data)) == 3 + packed


def test_too_little_space_is_refused_before_decoding(data, decoded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40_000))
    with pytest.raises(InputError, match=r"is free.*FLOWKIT_CACHE"):
        read_clips(data)
    assert decoded() == ""
