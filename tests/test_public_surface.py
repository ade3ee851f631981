"""A snapshot of what programs may rely on. Run this file as a module to record additions."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest
import tyro

import flowkit
from flowkit_examples.command.parsing import flags_of
from flowkit_examples.training.options import flag

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
COMMANDS = {"video": "cnf_video", "vitae": "vitae", "align": "align"}
PACKAGES = [
    *(f"flowkit.{found.name}" for found in pkgutil.iter_modules(flowkit.__path__) if found.ispkg),
    *(f"flowkit_examples.{name}" for name in (*COMMANDS.values(), "data")),
]
OPERATORS = ("__call__", "__matmul__", "__pow__", "__getitem__", "__len__")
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
    for command, kind in commands().items():
        hints = typing.get_type_hints(kind, include_extras=True)
        for field in dataclasses.fields(kind):
            hint = str(hints[field.name])
            if "Suppress" not in hint:
                shown = field.name.upper() if "Positional" in hint else flag(field.name)
                yield " ".join([command, shown, *choices(hints[field.name])])


def commands():
    return {
        f"flowkit-{program} {name}": flags_of(command)
        for program, package in COMMANDS.items()
        for name, command in importlib.import_module(
            f"flowkit_examples.{package}.cli"
        ).COMMANDS.items()
    }


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def name_of(line):
    return line.partition("(")[0] if "(" in line else " ".join(line.split()[:3])


def parameters(line):
    """The positional names in order, and each name's default, or None if it is required."""
    text = "(" + line.partition("(")[2] if "(" in line else "()"
    found = ast.parse(f"def f{text}: ...").body[0].args
    positional = [argument.arg for argument in found.posonlyargs + found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [argument.arg for argument in found.kwonlyargs]
    return positional, {n: d and ast.unparse(d) for n, d in zip(names, defaults, strict=True)}


def still_serves(new, old):
    """Tell whether every use of the old line still works, and means the same."""
    if old.startswith("flowkit-"):
        return len(new.split()) == 3 or set(old.split()) <= set(new.split())
    (order, before), (new_order, now) = parameters(old), parameters(new)
    kept = all(name in now and default in (None, now[name]) for name, default in before.items())
    optional = all(now[name] is not None for name in now.keys() - before.keys())
    return kept and optional and new_order[: len(order)] == order


def broken():
    present = {name_of(line): line for line in surface()}
    return [
        old
        for old in SNAPSHOT.read_text().splitlines()
        if name_of(old) not in present or not still_serves(present[name_of(old)], old)
    ]


@pytest.mark.parametrize(
    ("new", "serves"),
    [
        ("f(a, b=1, c=2, *, d=3)", True),
        ("f(a=0, b=1)", True),
        ("f(a, b=2)", False),
        ("f(a, b)", False),
        ("f(a, *, b=1)", False),
        ("f(a, b=1, *, c)", False),
    ],
)
def test_only_optional_arguments_may_be_added(new, serves):
    assert still_serves(new, "f(a, b=1)") == serves


def test_nothing_public_goes_or_changes():
    assert not broken(), "programs written against a release rely on these"


def test_additions_are_recorded():
    added = set(surface()) - set(SNAPSHOT.read_text().splitlines())
    assert not added, "record them: python -m tests.test_public_surface"


@pytest.mark.parametrize(("command", "kind"), commands().items(), ids=commands())
def test_every_recorded_flag_parses(command, kind):
    hints, words, expected = typing.get_type_hints(kind), [], {}
    for line in SNAPSHOT.read_text().splitlines():
        if line.startswith(command + " "):
            word, *among = line.split()[2:]
            name = word.lstrip("-").replace("-", "_").lower()
            value = among[-1] if among else "True" if "bool" in str(hints[name]) else "1"
            fixed = re.search(r"tuple\[[^.]*?\]", str(hints[name]))
            count = 0 if hints[name] is bool else fixed[0].count(",") + 1 if fixed else 1
            words = [value, *words] if word.isupper() else [*words, word, *[value] * count]
            expected[name] = value
    flags = tyro.cli(kind, args=words)
    for name, value in expected.items():
        assert value in str(getattr(flags, name)), name


@pytest.mark.parametrize(("name", "value"), dict(public()).items(), ids=dict(public()))
def test_every_public_name_has_an_example(name, value):
    assert ">>>" in (value.__doc__ or "")


if __name__ == "__main__":
    if lines := broken():
        raise SystemExit("these would no longer work:\n" + "\n".join(lines))
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
