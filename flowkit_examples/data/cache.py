"""Decoding files once, into one memory-mapped file for each path and choice of options.

An entry holds all frames back to back, then its index as JSON, then the index's length. When some
files change, a new entry takes the frames of the others from the old one. It gets a new name, since
a process may have the old one mapped and Windows cannot replace that.
"""

import hashlib
import json
import math
import os
import shutil
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from tqdm import tqdm

from flowkit_examples.data.damage import Damaged, Findings, reason
from flowkit_examples.data.limits import FRAMES
from flowkit_examples.errors import InputError
from flowkit_examples.files import PARTIAL, atomic

# Raise this whenever the same file and options would decode to other frames.
_VERSION = 8
_BLOCK_BYTES = 2**22

Plan = dict[str, Any]
"""The ``shape`` and ``dtype`` of a frame, and what else a reader settles for all its files."""


class Header(NamedTuple):
    """What a quick look at a file shows."""

    shape: tuple[int, ...]
    frames: int = 0
    """About how many will be stored, or 0 if the file does not say."""
    details: tuple[Any, ...] = ()
    """For the reader's plan: the levels of deep pictures, or the names of a table's columns."""
    note: str = ""


@dataclass
class Writer:
    """Where a reader puts the frames of one file, and notes that the user gets at each read."""

    file: IO[bytes]
    plan: Plan
    path: Path
    notes: list[str]
    recordings: list[tuple[str, int, float | None]] = field(default_factory=list)
    length: int = 0

    def write(self, frames: np.ndarray) -> None:
        """Add frames, stacked along the first axis, to the current recording."""
        self.length += len(frames)
        FRAMES.check(self.path, self.length)
        with writing():
            for block in blocks(frames):
                self.file.write(np.ascontiguousarray(block, self.plan["dtype"]).data)

    def end(self, suffix: str = "", rate: float | None = None) -> None:
        """Close the current recording, whose name is the file's with ``suffix`` added."""
        if self.length:
            self.recordings.append((suffix, self.length, rate))
        self.length = 0


@dataclass
class Reader(ABC):
    """How to decode one kind of data. Files are known by their names under ``root``."""

    root: Path
    names: list[str]

    def stamp(self, name: str) -> object:
        """What changes whenever the file does, even if a copy kept its size and date."""
        with suppress(OSError):
            status = (self.root / name).stat()
            return name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    @abstractmethod
    def probe(self, name: str) -> Header:
        """Look at a file quickly, and refuse it if it is past a limit."""

    @abstractmethod
    def plan(self, headers: dict[str, Header]) -> Plan:
        """Settle what the frames of all files become."""

    @abstractmethod
    def decode(self, name: str, out: Writer) -> None:
        """Write the file's recordings."""


class Recording(NamedTuple):
    file: str
    suffix: str
    rate: float | None
    rows: slice


class Entry(NamedTuple):
    frames: np.ndarray
    recordings: list[Recording]
    findings: Findings
    plan: Plan
    stamps: dict[str, str]
    checksum: int


def cache_folder() -> Path:
    """``FLOWKIT_CACHE`` if it is set, or else ``flowkit`` in the user's cache folder."""
    chosen = os.environ.get("FLOWKIT_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("flowkit", appauthor=False)


@contextmanager
def writing() -> Iterator[None]:
    """Report a failure as the cache folder's, so that no data file is blamed for it."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to the cache folder {cache_folder()} ({reason(error)}); "
            "free some space there, or set FLOWKIT_CACHE to another folder"
        ) from error


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Slices of a few megabytes along the first axis, so that no array is ever loaded whole."""
    rows = max(1, _BLOCK_BYTES // max(1, array[:1].size * max(array.itemsize, 4)))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def load(path: Path, options: object, reader: Reader, skip_damaged: bool) -> Entry:
    """The frames of the reader's files, decoded now only if the cache lacks them."""
    folder = cache_folder() / _digest((_VERSION, path.resolve(), options))
    stamps = {name: _digest(reader.stamp(name)) for name in reader.names}

    def serves(entry: Entry) -> bool:
        # Before damage stops a run, the file gets another try: a network drive may be back.
        return entry.stamps == stamps and (skip_damaged or not entry.findings.damage)

    limit, entry = _limit(), _newest(folder)
    if entry is None or not serves(entry):
        with writing():
            folder.mkdir(0o700, parents=True, exist_ok=True)  # The data may be private.
            with FileLock(folder / "lock"):
                entry = _newest(folder)  # Another process may have done the work.
                if entry is None or not serves(entry):
                    outdated = list(folder.glob("frames*"))
                    _remove(folder.glob(f"{PARTIAL}*"))
                    entry = _open(_build(folder, reader, stamps, entry, skip_damaged))
                    _remove(outdated)
                    _trim(folder, limit)
    entry.findings.report(reader.root, reader.names, skip_damaged)
    return entry


def _build(
    folder: Path, reader: Reader, stamps: dict[str, str], old: Entry | None, skip_damaged: bool
) -> Path:
    findings = Findings()
    headers = findings.gather(_progress(reader.names, "checking"), reader.probe)
    findings.check(reader.root, reader.names, skip_damaged)
    plan = reader.plan(headers)
    frame_bytes = math.prod(plan["shape"]) * np.dtype(plan["dtype"]).itemsize
    needed = frame_bytes * sum(header.frames for header in headers.values())
    _trim(folder, _limit() - needed)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"the frames take {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free")
    path, end = folder / f"frames{time.time_ns():020}", 0
    earlier: dict[str, list[Recording]] = {}
    for recording in old.recordings if old and old.plan == plan else ():
        earlier.setdefault(recording.file, []).append(recording)

    def store(name: str) -> list[tuple[str, int, float | None]]:
        nonlocal end
        file.seek(end)  # Over what a damaged file left.
        out = Writer(file, plan, reader.root / name, [headers[name].note])
        if old and name in earlier and old.stamps[name] == stamps[name]:
            out.notes = old.findings.notes.get(name, [])
            for _, suffix, rate, rows in earlier[name]:
                out.write(old.frames[rows])
                out.end(suffix, rate)
        else:
            reader.decode(name, out)
        if not out.recordings:
            raise Damaged("it holds no frames")
        if any(out.notes):
            findings.notes[name] = out.notes
        end = file.tell()
        return out.recordings

    with atomic(path) as partial, partial.open("w+b") as file:
        files = findings.gather(_progress(list(headers), "reading"), store)
        findings.check(reader.root, reader.names, skip_damaged=True)
        file.truncate(file.seek(end))
        index = [files, vars(findings), plan, stamps, zlib.crc32(np.memmap(file, mode="r").data)]
        file.write(file.write(json.dumps(index).encode()).to_bytes(8))
    return path


def _open(path: Path) -> Entry:
    content = np.asarray(np.memmap(path, mode="r"))
    end = len(content) - 8 - int.from_bytes(content[-8:].data)
    files, findings, plan, stamps, checksum = json.loads(content[end:-8].tobytes())
    recordings, row = [], 0
    for file, own in files.items():
        for suffix, length, rate in own:
            recordings.append(Recording(file, suffix, rate, slice(row, row := row + length)))
    frames = content[:end].view(plan["dtype"]).reshape(row, *plan["shape"])
    return Entry(frames, recordings, Findings(**findings), plan, stamps, checksum)


def _newest(folder: Path) -> Entry | None:
    """The folder's entry, marked as used, or None if there is none or it is not whole."""
    with suppress(OSError, TypeError, ValueError):
        path = max(folder.glob("frames*"))
        with suppress(OSError):  # A cache that is read-only still serves.
            os.utime(path)
        return _open(path)
    return None


def _limit() -> float:
    """The most bytes that the cache keeps."""
    text = os.environ.get("FLOWKIT_CACHE_GB") or "20"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"expected FLOWKIT_CACHE_GB to be a number such as 0.5 or 20, got {text!r}")


def _trim(own: Path, limit: float) -> None:
    """Remove other entries, the longest unused first, until the cache is within ``limit`` bytes."""
    found = {}
    # The user may keep other files in this folder, so only the cache's own names count.
    for path in own.parent.glob(f"{'[0-9a-f]' * 16}/*"):
        if path.name.startswith(("frames", PARTIAL)):
            with suppress(OSError):
                found[path] = path.stat()
    excess = sum(status.st_size for status in found.values()) - limit
    for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
        if excess > 0 and path.parent != own:
            # One that is locked is being built.
            with suppress(OSError), FileLock(path.with_name("lock"), timeout=0):
                path.unlink()
                excess -= found[path].st_size


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # On Windows, it is still mapped. A later build removes it.
            path.unlink()


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def _progress(names: list[str], verb: str) -> Iterable[str]:
    return tqdm(names, verb, unit="file", delay=2, leave=False, disable=None)
