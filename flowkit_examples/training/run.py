"""Starting or resuming a run: its folder, flags, seed and device."""

import hashlib
import importlib.util
import itertools
import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Generic

import filelock
import torch

import flowkit
from flowkit_examples import files
from flowkit_examples.data.read.labels import read_classes
from flowkit_examples.data.split import Split, by_name, by_position, by_table
from flowkit_examples.errors import InputError
from flowkit_examples.training import migrate, processes
from flowkit_examples.training.folder import RunFolder, side_of
from flowkit_examples.training.options import Options, TrainOptions, resumed, to_stored

_LOCK = ".lock"


class Run(RunFolder, Generic[Options]):
    """A run folder in training. Only the process with ``is_writer`` may write to it."""

    def __init__(
        self, path: Path, application: str, options: Options, device: torch.device
    ) -> None:
        super().__init__(path, application)
        self.is_resumed = (path / "config.json").exists()
        if self.is_resumed:
            options = resumed(options, self.flags(type(options)))
        self.options, self.device, self.is_writer = options, device, processes.rank() == 0
        self.recipe: Any = None
        """A resumed run's from the start, and a new one's once its data has been read."""
        self.history: dict[str, list[dict[str, float]]] = {}
        """Each stage's logged rows: a step, and the mean of each term since the row before."""
        self._sides: dict[str, Any] = {}

    def split(
        self,
        names: Sequence[str],
        sources: Sequence[str] | None = None,
        *,
        test: float = 0.2,
        validation: float = 0.1,
        contents: Sequence[Hashable] | None = None,
        groups: Sequence[str] | None = None,
        lender: str | None = None,
    ) -> Split:
        """Split items as the run did before, or as ``--split`` says, or else by their sources.

        ``contents`` holds each item's checksum, by which the run knows it under any name. With
        ``groups``, whole ones are held out. Nothing is tested that the run ``lender`` has seen.
        """
        options, sources, contents = self.options, sources or names, contents or names
        known: dict[str, Any] = {"validation": validation, "groups": groups, "contents": contents}
        if self.is_resumed and (split := self.stored_split(names)):
            return split
        if self.is_resumed:  # It stored no split, so its items' order gave their sides.
            split, lender = by_position(sources, test=test, validation=validation), None
        elif options.split:
            remedy = "keep only the names and their sides"
            sides = read_classes(options.split, sources, remedy=remedy, flags=options)
            split = by_table(sides, sources, options.seed, **known)
        else:
            split = by_name(sources, options.seed, test=test, **known)
        lent: dict[str, Any] = {}
        if lender:
            lent = RunFolder(lender, self.application).sides()
            lent = lent or migrate.sides(by_position(sources).names(names))
            allowed = _as_in(lent, split, names, sources, contents)
            if options.split and not torch.isin(split.test, allowed.test).all():
                raise InputError(
                    f"expected --split to test only what {lender} has not seen; give the split "
                    "that it was trained with"
                )
            split = split if options.split else allowed
        kept = split.names(contents)  # type: ignore[arg-type]
        for side in ("train", "validation") if lent else ():  # A later run may borrow from this.
            kept[side] = list(dict.fromkeys(kept[side] + lent["contents"][side]))
        self._sides = split.names(names) | {"contents": kept}
        return split

    def write_config(self, *, model: dict[str, Any], data: dict[str, Any]) -> None:
        """Record what rebuilds the model, and facts by which a resumed run knows its data."""
        before = self.config()["data"] if self.is_resumed else {}
        for name, value in json.loads(json.dumps(data)).items():
            if value != before.get(name, value):
                raise InputError(
                    f"{self.path} began with data {name} {str(before[name])[:60]}, but now has "
                    f"{str(value)[:60]}; resume on the same data, or start a new run with another "
                    "--out"
                )
        if processes.world_size() > 1:
            torch.distributed.barrier()  # The others must have looked at the folder as it was.
        if self.is_writer:
            header = {
                "format_version": migrate.FORMAT_VERSION,
                "application": self.application,
                "flowkit_version": flowkit.__version__,
                "options": to_stored(self.options, self.path),
            }
            if self._sides:
                files.write_json(self.path / "split.json", self._sides)
            files.write_json(self.path / "config.json", header | {"model": model, "data": data})

    def seed_for(self, *purpose: object) -> int:
        """Derive a seed. Each step has its own, so a checkpoint needs no generator's state."""
        digest = hashlib.blake2b(repr((self.options.seed, *purpose)).encode(), digest_size=7)
        return int.from_bytes(digest.digest())

    def write_history(self) -> None:
        rows = [{"stage": name, **row} for name, stage in self.history.items() for row in stage]
        columns = list(dict.fromkeys(["stage", "step", *itertools.chain(*rows)]))
        table = [[row.get(column, "") for column in columns] for row in rows]
        files.write_csv(self.path / "history.csv", [columns, *table])


def _as_in(
    lent: dict[str, Any],
    split: Split,
    names: Sequence[str],
    sources: Sequence[str],
    contents: Sequence[Hashable],
) -> Split:
    """Give the items that another run knew their sides there. Its recordings may be cut anew."""
    had = {name.rpartition("[")[0]: "train" for name in lent["train"] if ":" in name}
    had |= side_of(lent)
    moved = {
        content: side
        for name, source, content in zip(names, sources, contents, strict=True)
        if (side := had.get(name) or had.get(source))
    }
    moved |= side_of(lent["contents"])
    own = side_of({side: rows.tolist() for side, rows in split._asdict().items()})
    return Split.of([moved.get(content, own[row]) for row, content in enumerate(contents)])


@contextmanager
def training_run(
    options: Options, application: str, *, alone: bool = False
) -> Iterator[Run[Options]]:
    """Claim a run folder and seed PyTorch. From here on, read the flags from ``run.options``.

    With ``alone``, this process does not wait for the others that ``torchrun`` started.
    """
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs one more package; run: pip install tensorboard")
    device = processes.choose_device(options.device)
    with ExitStack() as stack:
        if not alone:
            stack.enter_context(processes.process_group(device))
        path = processes.decided_by_first(
            lambda: str(stack.enter_context(_claim(options, application)))
        )
        run = Run(Path(path), application, options, device)
        torch.manual_seed(run.seed_for("weights"))
        # Adam's moments decay into denormal numbers, on which a CPU is many times slower.
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        yield run


@contextmanager
def _claim(options: TrainOptions, application: str) -> Iterator[Path]:
    resume = options.resume or processes.restarts() > 0
    path = options.out or _default_path(application, resume)
    existed = path.exists()
    # Until its data is read, a run has stored nothing, and so cannot know what it was to learn.
    says_what = "--data" in options.typed or not options.typed or processes.restarts()
    # These two are written before the config, and are all that a kill just then leaves.
    begun = _holds_files(path, "split.json", "data-") if resume else _holds_files(path)
    if resume and not begun and not says_what:
        raise InputError(
            f"there is no run at {path}, so nothing to resume; check --out, or give --data and the "
            "other flags to begin one there"
        )
    if existed and not path.is_dir():
        raise InputError(f"expected --out to be a folder, but {path} is a file")
    if resume and begun:
        RunFolder(path, application).config()
    elif begun:
        raise InputError(
            f"{path} is not empty; choose another --out, or pass --resume to go on with its run"
        )
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another process is training in {path}; choose another --out") from None
    try:
        with lock:
            for leftover in path.glob(files.PARTIAL + "*"):
                leftover.unlink()
            yield path
    except InputError:
        if not existed and not _holds_files(path):
            (path / _LOCK).unlink(missing_ok=True)
            path.rmdir()
        raise


def _holds_files(path: Path, *apart_from: str) -> bool:
    names = (entry.name for entry in path.iterdir()) if path.is_dir() else ()
    return any(not name.startswith((".", *apart_from)) for name in names)


def _default_path(application: str, resume: bool) -> Path:
    suffixes = (path.name.removeprefix(f"{application}-") for path in Path("runs").glob("*-*"))
    latest = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    return Path("runs", f"{application}-{max(latest, 1) if resume else latest + 1}")
