"""The run folder's files: writing them, and opening them without trusting them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from flowkit_examples import files
from flowkit_examples.data.split import Split
from flowkit_examples.errors import InputError

FORMAT_VERSION = 2

Model = TypeVar("Model", bound=nn.Module)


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
            return config | {name: dict(config[name]) for name in ("model", "data", "options")}

    def save_weights(self, module: nn.Module, name: str = "model") -> None:
        self.write_tensors(name, module.state_dict(), {})

    def load_model(self, build: Callable[[dict[str, Any]], Model], name: str = "model") -> Model:
        """Call ``build`` on the config's ``model`` entry and fill in the weights, for the CPU."""
        config = self.config()
        if not self.has_tensors(name):
            raise InputError(
                f"{self.path} has no {name}.safetensors, so its training has not ended; "
                f"finish it with train --resume --out {self.path}"
            )
        weights, _ = self.read_tensors(name)
        with self.reading("config.json"), torch.random.fork_rng(devices=[]):
            model = build(config["model"])
            model.load_state_dict(weights)
        return model.eval()

    def stored_split(self, names: Sequence[str]) -> Split | None:
        """Put items on the sides that they had in training. Runs of format 1 did not store them."""
        if not (path := self.path / "split.json").is_file():
            return None
        with self.reading(path.name):
            split = Split.among(names, json.loads(path.read_bytes()))
        if not len(split.test):
            raise InputError(
                f"expected the items that {path} names, but the data has none of its test items; "
                "restore their names, or give other data with --data"
            )
        return split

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
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
            safetensors.SafetensorError,
        ) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:160]
            raise InputError(
                f"{self.path / name} is damaged or belongs to another run ({cause}); "
                "restore it from a copy, or train again"
            ) from error


def _checksum(tensors: dict[str, Tensor], notes: str) -> str:
    """safetensors notices a file that is cut short, but not a changed byte."""
    contents = (tensors[key].reshape(-1).view(torch.uint8) for key in sorted(tensors))
    return f"{files.checksum(notes.encode(), *contents):08x}"
