"""The flags that every ``train`` command takes, and their stored form."""

import dataclasses
import json
import math
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tyro.conf import Suppress

from flowkit_examples.errors import InputError

T = TypeVar("T")

# These say where and how a run is carried out, not what it learns, so each call chooses them.
_PER_CALL = ("out", "resume", "device", "checkpoint_seconds", "typed")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Each application adds ``data``, ``steps`` and its own flags in a subclass."""

    built_in: ClassVar[tuple[str, ...]] = ()
    """The values of ``--data`` that are names, not paths."""
    changeable: ClassVar[tuple[str, ...]] = ("steps", "data", "bfloat16")
    """The flags that ``--resume`` may change. The data may move, but must hold the same."""

    out: Path | None = None
    """The run folder. By default a new one under runs/, or with --resume the latest there."""
    seed: int = 0
    """Decides the first weights, the batches and the noise."""
    device: str = "cpu"
    """A PyTorch device, such as cpu or cuda."""
    bfloat16: bool = False
    """Train under bfloat16 autocast."""
    resume: bool = False
    """Go on from the run's last checkpoint, with the flags that it began with."""
    checkpoint_seconds: float = 30.0
    """The time between checkpoints."""
    typed: Suppress[tuple[str, ...]] = ()
    """The flags on the command line, to tell a default from the same value asked for."""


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


def part_of(kind: type[T], options: Any) -> T:
    """Take from the flags the fields of one of their base classes."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: getattr(options, field.name) for field in fields})


def to_stored(options: TrainOptions) -> dict[str, Any]:
    """Give the flags as JSON values, with paths made absolute so that they hold from anywhere."""
    values = {k: v for k, v in dataclasses.asdict(options).items() if k not in _PER_CALL}
    data = values.get("data")
    if data is not None and data not in options.built_in and Path(data).exists():
        values["data"] = Path(data)
    return dict(json.loads(json.dumps(values, default=lambda path: str(path.absolute()))))


def from_stored(kind: type[T], values: dict[str, Any]) -> T:
    """Rebuild a dataclass from JSON values, restoring its tuples, paths and inner dataclasses."""
    hints = typing.get_type_hints(kind)
    return kind(**{name: _restore(hints[name], value) for name, value in values.items()})


def resumed(options: Options, stored: dict[str, Any]) -> Options:
    """Take each flag from the stored run, and refuse one that would make it another run."""
    given, defaults = to_stored(options), to_stored(type(options)())
    values = dict(stored)
    for name, value in given.items():
        left_out = value == defaults[name] and flag(name) not in options.typed
        if left_out or value == stored.get(name):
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


def _restore(hint: Any, value: Any) -> Any:
    kinds = (hint, *typing.get_args(hint))
    if isinstance(value, dict):
        inner = [kind for kind in kinds if dataclasses.is_dataclass(kind)]
        return from_stored(typing.cast(type, inner[0]), value) if inner else value
    if isinstance(value, list):
        return tuple(_restore(None, item) for item in value)
    return Path(value) if isinstance(value, str) and Path in kinds else value
