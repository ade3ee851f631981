import os
import resource
import shutil
import signal
import time
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flowkit_examples.data import read_clips
from flowkit_examples.data.read import picture_arrays
from flowkit_examples.data.sets.mpi3d import ArmClips, find_mpi3d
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


def test_other_users_cannot_look_into_an_entry(data):
    read_clips(data)
    (entry,) = (data.parent / "cache").iterdir()
    assert entry.stat().st_mode & 0o077 == 0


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


def test_a_mapped_entry_is_never_replaced(data, monkeypatch):
    first = read_clips(data)
    (mapped,) = (data.parent / "cache").glob("*/frames*")

    def as_on_windows(function):
        def guarded(*paths, **options):
            if mapped in map(Path, paths):
                raise PermissionError(13, "the file is in use")
            return function(*paths, **options)

        return guarded

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, as_on_windows(getattr(os, name)))
        np.save(data / "a", noise(6, 64, 64, seed=9))
        assert_right(read_clips(data), data)
    assert mapped.exists()
    assert distance(first[0][:, 0], noise(3, 64, 64)) == 0
    (data / "b.npy").unlink()
    assert_right(read_clips(data), data)
    assert not mapped.exists()


def test_the_longest_unused_entries_make_room(data, decoded, monkeypatch):
    monkeypatch.setenv("FLOWKIT_CACHE_GB", "40e-6")  # The entries take 12, 16 and 20 kB.
    (kept := data.parent / "cache/mine/frames.txt").parent.mkdir(parents=True)
    kept.write_bytes(bytes(50_000))
    for name in "abacab":
        read_clips(data / f"{name}.npy")
        time.sleep(0.02)  # Longer than a tick of the file system's clock.
    assert decoded() == "abcb"
    monkeypatch.setenv("FLOWKIT_CACHE_GB", "0")
    assert_right(read_clips(data), data)
    assert len(list((data.parent / "cache").glob("*/frames0*"))) == 1
    assert kept.exists()


@pytest.mark.parametrize("text", ["20 GB", "-1", "nan"])
def test_a_limit_that_is_no_size(data, monkeypatch, text):
    monkeypatch.setenv("FLOWKIT_CACHE_GB", text)
    with pytest.raises(InputError, match="expected FLOWKIT_CACHE_GB to be a number"):
        read_clips(data)


def test_mpi3d_before_there_is_a_cache_folder(data, monkeypatch):
    monkeypatch.setenv("FLOWKIT_CACHE", str(data / "not/yet/there"))
    np.savez(data / "real.npz", images=np.full((1_036_800, 1, 1, 3), 51, np.uint8))
    clips = ArmClips(find_mpi3d(data / "real.npz"), count=2, frames=3, size=1)
    assert distance(clips.frames(torch.arange(6)), 0.2) < 1e-6
