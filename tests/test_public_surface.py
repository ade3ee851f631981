"""A snapshot of what programs may rely on. Run this file as a module to record additions."""

import dataclasses
import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import pytest

import flowkit
from flowkit_examples.training.options import flag

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
COMMANDS = {"video": "cnf_video", "vitae": "vitae", "align": "align"}
PACKAGES = [
    *(f"flowkit.{found.name}" for found in pkgutil.iter_modules(flowkit.__path__) if found.ispkg),
    *(f"flowkit_examples.{name}" for name in (*COMMANDS.values(), "data")),
]
OPERATORS = ("__call__", "__matmul__", "__getitem__", "__len__")
# Programs are given these, and never build them.
RETURNED = ("Affine", "Clips", "Diffeomorphism", "Images", "VideoModel")


def public():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            yield f"{package.__name__}.{name}", getattr(package, name)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("flowkit")]
    names = {name for base in ours for name in vars(base)} - {"extra_repr", "title"}
    return sorted(name for name in names if name in OPERATORS or not name.startswith("_"))


def surface():
    for name, value in public():
        yield name if value.__name__ in RETURNED else f"{name}{signature(value)}"
        for member in members(value) if inspect.isclass(value) else ():
            attribute = getattr(value, member)
            yield f"{name}.{member}{signature(attribute) if inspect.isfunction(attribute) else ''}"
    for program, package in COMMANDS.items():
        for name, kind in importlib.import_module(
            f"flowkit_examples.{package}.cli"
        ).COMMANDS.items():
            hints = typing.get_type_hints(kind, include_extras=True)
            for field in dataclasses.fields(kind):
                hint = str(hints[field.name])
                if "Suppress" not in hint:
                    shown = field.name.upper() if "Positional" in hint else flag(field.name)
                    yield " ".join([f"flowkit-{program}", name, shown, *choices(hints[field.name])])


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def test_nothing_public_goes_or_changes():
    recorded, present = set(SNAPSHOT.read_text().splitlines()), set(surface())
    assert not recorded - present, "programs written against a release rely on these"
    assert not present - recorded, "record additions: python -m tests.test_public_surface"


@pytest.mark.parametrize(("name", "value"), dict(public()).items(), ids=dict(public()))
def test_every_public_name_has_an_example(name, value):
    assert ">>>" in (value.__doc__ or "")


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
