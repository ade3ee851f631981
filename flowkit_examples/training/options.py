"""The flags that every ``train`` command takes, and how flags become a model's settings."""

import dataclasses
import functools
import os
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import pydantic
from tyro.conf import Suppress

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.errors import InputError

T = TypeVar("T")

Count = Annotated[int, pydantic.Field(gt=0)]
Whole = Annotated[int, pydantic.Field(ge=0)]
Rate = Annotated[float, pydantic.Field(gt=0)]
Weight = Annotated[float, pydantic.Field(ge=0)]

_STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
_WORDING = {
    "Input should be ": "",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
}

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
    seed: Whole = 0
    """Decides the split, the first weights, the batches and the noise."""
    device: str = "cpu"
    """A PyTorch device, such as cpu or cuda."""
    bfloat16: bool = False
    """Train under bfloat16 autocast."""
    resume: bool = False
    """Go on from the run's last checkpoint, with the flags that it began with."""
    checkpoint_seconds: Weight = 30.0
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
        """Refuse flags that make no sense together, before any work. Their types say the rest."""


Options = TypeVar("Options", bound=TrainOptions)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def at_most(limit: float) -> Any:
    """A flag's upper limit, as in ``Annotated[Count, at_most(64)]``."""
    return pydantic.Field(le=limit)


@functools.cache
def _checker(kind: Any) -> pydantic.TypeAdapter:
    """For a list, since a dataclass takes its configuration from what holds it."""
    return pydantic.TypeAdapter(list[kind], config=_STRICT)


def from_stored(kind: type[T], values: dict[str, Any]) -> T:
    """Make a dataclass from plain values, each checked against its field's type and limits."""
    try:
        return _checker(kind).validate_python([values])[0]  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    name, expected = [part for part in first["loc"] if isinstance(part, str)][-1], first["msg"]
    if first["type"] == "unexpected_keyword_argument":
        raise InputError(f"expected the name of a flag, got {name!r}; see --help")
    for theirs, ours in _WORDING.items():
        expected = expected.replace(theirs, ours)
    raise InputError(f"expected {flag(name)} to be {expected}, got {first['input']!r}")


def with_flags(options: T, values: dict[str, Any]) -> T:
    """Add flags as a program or a TOML file gives them, and check them all."""
    plain, fields = dict(vars(options)), options.__dataclass_fields__  # type: ignore[attr-defined]
    for name, value in values.items():
        value = value.item() if isinstance(value, np.generic) else value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        several = name in fields and "tuple[" in str(fields[name].type)
        plain[name] = [value] if several and not isinstance(value, list | tuple) else value
    if "typed" in plain:
        plain["typed"] = (*plain["typed"], *map(flag, values))
    return from_stored(type(options), plain)


def given(options: Any) -> dict[str, Any]:
    """The flags that the user gave."""
    return {
        field.name: value
        for field in dataclasses.fields(options)
        if (value := getattr(options, field.name)) is not None
        and (value != field.default or flag(field.name) in getattr(options, "typed", ()))
    }


def overridden(settings: T, options: Any) -> T:
    """A dataclass of settings, with the value of each given flag of the same name."""
    return replace(settings, **{k: v for k, v in given(options).items() if k in vars(settings)})  # type: ignore[type-var]


def refuse_unused(options: Any, flags: type, *settings: Any, whose: str) -> None:
    """Refuse a given flag that is a field of the class ``flags``, and of none of the settings."""
    own = [name for part in settings for name in vars(part)]
    names = [field.name for field in dataclasses.fields(flags)]
    if unused := [name for name in names if name in given(options) and name not in own]:
        known = ", ".join(flag(name) for name in names if name in own) or "none"
        raise InputError(
            f"expected a flag of {whose} ({known}), got {flag(unused[0])}; leave it out, or choose "
            "another --preset"
        )


def configured(options: Options) -> Options:
    """Fill in, from ``--config``, the flags that were not given."""
    try:
        table = tomllib.loads(options.config.read_text("utf-8-sig")) if options.config else {}
    except (OSError, ValueError) as error:
        raise InputError(f"expected --config to be a TOML file in UTF-8, but: {error}") from error
    values = {k.replace("-", "_"): v for k, v in table.items() if flag(k) not in options.typed}
    return with_flags(options, values)


def paths_of(options: TrainOptions) -> dict[str, str]:
    """The flags that name a file."""
    return {
        name: value
        for name in options.paths
        if (value := getattr(options, name))
        and value not in (options.built_in if name == "data" else ("folders",))
    }


def seen_from(folder: Path, options: Options) -> Options:
    """Make the paths absolute, taking those that are not to start at ``folder``."""
    paths = {k: os.path.normpath(folder.resolve() / v) for k, v in paths_of(options).items()}
    return replace(options, **paths)  # type: ignore[arg-type]


def to_stored(options: TrainOptions, folder: Path) -> dict[str, Any]:
    """The flags for ``config.json``. Paths start at the run folder, which may be shared."""
    values = {name: value for name, value in vars(options).items() if name not in _PER_CALL}
    for name, value in paths_of(options).items():
        path, start = Path(value).absolute(), folder.resolve()
        relative = os.path.relpath(path, start) if path.drive == start.drive else path.name
        values[name] = Path(relative).as_posix()
    return values


def resumed(options: Options, stored: Options) -> Options:
    """Take each flag from the stored run, and refuse one that would make it another run."""
    changes = {name: getattr(options, name) for name in _PER_CALL}
    for name, value in given(seen_from(Path(), options)).items():
        if name not in (*_PER_CALL, *options.changeable) and value != getattr(stored, name):
            raise InputError(
                f"the run began with {flag(name)} {getattr(stored, name)}, but got {value}; "
                "leave the flag out to resume, or start a new run with another --out"
            )
        changes[name] = value
    return replace(stored, **changes)
