"""The run folder's files: writing them, and opening them without trusting them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from flowkit_examples import files
from flowkit_examples.data.split import Split
from flowkit_examples.errors import InputError
from flowkit_examples.training import migrate
from flowkit_examples.training.migrate import FORMAT_VERSION
from flowkit_examples.training.options import Options, T, from_stored, seen_from

Model = TypeVar("Model", bound=nn.Module, covariant=True)


class Recipe(Protocol[Model]):
    """A dataclass of all that a run settles of its model and its training."""

    def build(self) -> Model: ...


class DamagedRun(InputError):
    """A file of a run folder cannot be read."""


class RunFolder:
    """One application's run on disk."""

    def __init__(self, path: str | Path, application: str) -> None:
        self.path = Path(path)
        self.application = application

    def config(self) -> dict[str, Any]:
        """Read ``config.json``, whose ``model``, ``data`` and ``options`` describe the run."""
        path = self.path / "config.json"
        if not path.is_file():
            raise InputError(
                f"expected a run folder, but {path} does not exist; give the --out of train"
            )
        with self.reading(path.name):
            config = json.loads(path.read_bytes())
            is_newer, application = config["format_version"] > FORMAT_VERSION, config["application"]
        if is_newer:
            raise InputError(
                f"{self.path} has format {config['format_version']}, and this flowkit reads "
                f"up to format {FORMAT_VERSION}; upgrade flowkit"
            )
        if application != self.application:
            raise InputError(
                f"expected a {self.application} run, but {self.path} is a {application} run; use "
                "that application's command"
            )
        with self.reading(path.name):
            config |= {name: dict(config[name]) for name in ("model", "data", "options")}
            return migrate.settings(config, self._stored_weights)

    def flags(self, kind: type[Options]) -> Options:
        """The flags of the run's ``train``."""
        stored = self.config()["options"]
        with self.reading("config.json"):
            return seen_from(self.path, from_stored(kind, stored))

    def load_model(self, kind: type[Recipe[Model]]) -> Model:
        """Build the model from the run's recipe, and fill in its weights, for the CPU."""
        recipe = self.stored_recipe(kind)
        if not self.has_tensors("model"):
            raise InputError(
                f"{self.path} has no model.safetensors, so its training has not ended; "
                f"finish it with train --resume --out {self.path}"
            )
        with self.reading("config.json"), torch.random.fork_rng(devices=[]):
            model = recipe.build()
            model.load_state_dict(self.read_tensors("model")[0])
        return model.eval()

    def stored_recipe(self, kind: type[T]) -> T:
        stored = self.config()["model"]
        with self.reading("config.json"):
            return from_stored(kind, stored)

    def stored_split(self, names: Sequence[str]) -> Split | None:
        """Put the items of the run's own data on the sides that it stored, if it stored any."""
        if not (sides := self.sides()):
            return None
        if not len((split := Split.among(names, sides)).test):
            raise InputError(
                f"expected the items that {self.path / 'split.json'} names, but the data has none "
                "of its test items; restore their names, or give other data with --data"
            )
        return split

    def unseen_split(self, names: Sequence[str], contents: Sequence[int]) -> Split:
        """Split data from anywhere: what training saw keeps its side, and the rest is the test."""
        known = side_of(self.sides().get("contents", {}))
        items = zip(names, contents, strict=True)
        return Split.of([known.get(content) or known.get(name, "test") for name, content in items])

    def sides(self) -> dict[str, Any]:
        """Read ``split.json``: each side's names, and in ``contents`` its checksums."""
        if not (path := self.path / "split.json").is_file():
            return {}
        with self.reading(path.name):
            stored = migrate.sides(json.loads(path.read_bytes()))
            return {name: stored[name] for name in (*Split._fields, "contents")}

    def has_tensors(self, name: str) -> bool:
        return (self.path / f"{name}.safetensors").is_file()

    def write_tensors(self, name: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Write tensors with JSON notes, and a checksum of both."""
        tensors = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        text = json.dumps(notes)
        metadata = {"notes": text, "crc32": _checksum(tensors, text)}
        content = safetensors.torch.save(tensors, metadata)
        files.write_bytes(self.path / f"{name}.safetensors", content)

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, notes = self._as_stored(name)
        return migrate.weights(tensors), notes

    def _stored_weights(self) -> dict[str, Tensor]:
        names = (path.stem for path in self.path.glob("[!.]*.safetensors"))
        return {key: value for name in names for key, value in self._as_stored(name)[0].items()}

    def _as_stored(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        path = self.path / f"{name}.safetensors"
        with self.reading(path.name), safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
            if metadata["crc32"] != _checksum(tensors, metadata["notes"]):
                raise ValueError("its checksum does not match")
            return tensors, json.loads(metadata["notes"])

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turn whatever a damaged file makes go wrong into one line that names the file."""
        try:
            yield
        except (DamagedRun, MemoryError, OSError):
            raise
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:160]
            raise DamagedRun(
                f"{self.path / name} is damaged or belongs to another run ({cause}); "
                "restore it from a copy, or train again"
            ) from error


def side_of(sides: dict[str, Any]) -> dict[Any, str]:
    """Each item's side. One that is on several, as when nothing is held out, was trained on."""
    return {item: side for side in Split._fields[::-1] for item in sides.get(side, ())}


def _checksum(tensors: dict[str, Tensor], notes: str) -> str:
    """safetensors notices a file that is cut short, but not a changed byte."""
    contents = (tensors[key].reshape(-1).view(torch.uint8) for key in sorted(tensors))
    return f"{files.checksum(notes.encode(), *contents):08x}"
