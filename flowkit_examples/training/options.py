"""The flags that every ``train`` command takes, and their stored form."""

import dataclasses
import json
import math
import os
import tomllib
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from tyro.conf import Suppress

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.errors import InputError

T = TypeVar("T")

# These say where and how a run is carried out, not what it learns, so each call chooses them.
_PER_CALL = ("out", "resume", "device", "checkpoint_seconds", "tensorboard", "config", "typed")


@dataclass(frozen=True, kw_only=True)
class _RunFlags:
    built_in: ClassVar[tuple[str, ...]] = ()
    """The values of ``--data`` that are names, not paths."""
    paths: ClassVar[tuple[str, ...]] = ("data", "labels", "split")
    """The flags that name a file, unless they hold a built-in name or the word folders."""
    changeable: ClassVar[tuple[str, ...]] = ("steps", "bfloat16", "data", "labels")
    """The flags that ``--resume`` may change. Files may move, but must hold the same."""

    data: str = ""
    """A file or a folder."""
    labels: str | None = None
    """A table of names and classes, or folders for each file's top folder."""
    split: str | None = None
    """A table of names and train, validation or test; by default a hash of each name decides."""
    skip_damaged: bool = False
    """Leave out damaged files, naming each, instead of stopping."""
    out: Path | None = None
    """The run folder. By default a new one under runs/, or with --resume the latest there."""
    seed: int = 0
    """Decides the split, the first weights, the batches and the noise."""
    device: str = "cpu"
    """A PyTorch device, such as cpu or cuda."""
    bfloat16: bool = False
    """Train under bfloat16 autocast."""
    resume: bool = False
    """Go on from the run's last checkpoint, with the flags that it began with."""
    checkpoint_seconds: float = 30.0
    """The time between checkpoints."""
    tensorboard: bool = False
    """Also log the loss's terms for TensorBoard, in the run folder."""
    config: Path | None = None
    """A TOML file of flags, such as steps = 500. Those given beside it override it."""
    typed: Suppress[tuple[str, ...]] = ()
    """The flags on the command line, to tell a default from the same value asked for."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(TableFlags, _RunFlags):
    """Each application adds ``preset``, ``steps`` and its own flags in a subclass."""

    def check(self) -> None:
        """Refuse flags that make no sense, before any work."""


Options = TypeVar("Options", bound=TrainOptions)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_positive(options: Any, *names: str, or_zero: bool = False) -> None:
    """Refuse a flag that is not a finite, positive number. None, for "choose for me", passes."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not (0 < value < math.inf or (or_zero and value == 0)):
            expected = "0 or more" if or_zero else "above 0"
            raise InputError(f"expected {flag(name)} to be {expected}, got {value}")


def require_at_most(options: Any, limits: dict[str, int]) -> None:
    for name, limit in limits.items():
        if (value := getattr(options, name) or 0) > limit:
            raise InputError(f"expected {flag(name)} to be at most {limit}, got {value}")


def overridden(recipe: T, options: Any) -> T:
    """A recipe, with the value of each flag of the same name that is not None."""
    names = (field.name for field in dataclasses.fields(recipe))  # type: ignore[arg-type]
    given = {name: value for name in names if (value := getattr(options, name, None)) is not None}
    return dataclasses.replace(recipe, **given)  # type: ignore[type-var]


def part_of(kind: type[T], options: Any) -> T:
    """Take from the flags the fields of one of their base classes."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: getattr(options, field.name) for field in fields})


def to_stored(options: TrainOptions) -> dict[str, Any]:
    """Give the flags as JSON values, with paths made absolute so that they hold from anywhere."""
    values = {k: v for k, v in dataclasses.asdict(options).items() if k not in _PER_CALL}
    for name in options.paths:
        words = options.built_in if name == "data" else ("folders",)
        if values[name] and values[name] not in words:
            values[name] = Path(values[name])
    return dict(json.loads(json.dumps(values, default=lambda path: str(path.absolute()))))


def from_stored(kind: type[T], values: dict[str, Any]) -> T:
    """Rebuild a dataclass from plain values, restoring its tuples, paths and inner dataclasses."""
    hints = typing.get_type_hints(kind)
    if unknown := values.keys() - hints.keys():
        raise InputError(f"expected the name of a flag, got {min(unknown)!r}; see --help")
    return kind(**{name: _restore(name, hints[name], value) for name, value in values.items()})


def configured(options: Options) -> Options:
    """Fill in, from ``--config``, the flags that were not given."""
    if options.config is None:
        return options
    try:
        table = tomllib.loads(options.config.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"expected --config to be a TOML file in UTF-8, but: {error}") from error
    values = {
        key.replace("-", "_"): v for key, v in table.items() if flag(key) not in options.typed
    }
    typed = (*options.typed, *map(flag, values))
    return from_stored(type(options), vars(options) | values | {"typed": typed})


def resumed(options: Options, stored: dict[str, Any]) -> Options:
    """Take each flag from the stored run, and refuse one that would make it another run."""
    given, defaults = to_stored(options), to_stored(type(options)())
    values = dict(stored)
    for name, value in given.items():
        left_out = value == defaults[name] and flag(name) not in options.typed
        if left_out or value == stored.get(name, defaults[name]):
            continue
        if name not in options.changeable:
            raise InputError(
                f"the run began with {flag(name)} {stored.get(name)}, but got {value}; "
                "leave the flag out to resume, or start a new run with another --out"
            )
        if name == "steps" and None not in (value, stored[name]) and value < stored[name]:
            raise InputError(
                f"the run was set for --steps {stored[name]}, but got {value}; "
                "it can be made longer, but not shorter"
            )
        values[name] = value
    per_call = {name: getattr(options, name) for name in _PER_CALL}
    return dataclasses.replace(from_stored(type(options), values), **per_call)


def _restore(name: str, hint: Any, value: Any) -> Any:
    """Give the value as the first of the hint's types that it can be."""
    if isinstance(value, np.generic):
        value = value.item()
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    for kind in typing.get_args(hint) if is_union else (hint,):
        origin, inner = typing.get_origin(kind), typing.get_args(kind)
        if origin is Literal:
            if value in inner:
                return value
        elif origin is tuple and value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(_restore(name, inner[0], item) for item in items)
        elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
            return from_stored(typing.cast(type, kind), value)
        elif kind in (str, Path) and isinstance(value, str | os.PathLike):
            return kind(os.fspath(value))
        elif isinstance(value, int | float if kind is float else origin or kind):
            return value
    expected = getattr(hint, "__name__", "") if isinstance(hint, type) else hint
    raise InputError(f"expected {name} to be {expected}, got {value!r}".replace("typing.", ""))
