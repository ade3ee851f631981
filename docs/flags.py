"""The reference of every flag, written from the commands as the manual is built."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import textwrap
import typing
from collections.abc import Iterator

from flowkit_examples.command.parsing import flags_of
from flowkit_examples.training.options import flag

PROGRAMS = {"flowkit-video": "cnf_video", "flowkit-vitae": "vitae", "flowkit-align": "align"}


def reference() -> str:
    """A section of Markdown for each command."""
    lines = []
    for program, package in PROGRAMS.items():
        lines += ["", f"## {program}"]
        commands = importlib.import_module(f"flowkit_examples.{package}.cli").COMMANDS
        for name, command in commands.items():
            kind = flags_of(command)
            summary, _, example = inspect.getdoc(kind).partition("Example")
            lines += ["", f"### {program} {name}", "", summary]
            if example:
                lines += ["```sh", textwrap.dedent(example.partition(":")[2]).strip(), "```"]
            lines += ["", "| flag | default | means |", "|---|---|---|", *_rows(kind)]
    return "\n".join(lines) + "\n"


def _rows(kind: type) -> Iterator[str]:
    hints, meanings = typing.get_type_hints(kind, include_extras=True), _meanings(kind)
    for field in dataclasses.fields(kind):
        hint, default = hints[field.name], field.default
        if "Suppress" in str(hint):
            continue
        shown = field.name.upper() if "Positional" in str(hint) else flag(field.name)
        if default is True:
            shown += f"`, `--no-{shown[2:]}"
        empty = any(default is nothing for nothing in (None, False, dataclasses.MISSING))
        value = "" if empty or default in ("", ()) else f"`{default}`"
        choices = ", ".join(f"`{choice}`" for choice in _choices(hint))
        # Sphinx would read -- as a dash.
        meaning = " ".join(
            f"`{word.rstrip('.,;:')}`{word[len(word.rstrip('.,;:')) :]}"
            if word.startswith("--")
            else word.replace("|", "\\|")
            for word in meanings[field.name].split()
        )
        yield f"| `{shown}` | {value} | {meaning}{f' One of {choices}.' * bool(choices)} |"


def _meanings(kind: type) -> dict[str, str]:
    """The string under each field. A subclass's replaces its base's."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for field, text in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = text.value.value
    return found


def _choices(hint: object) -> list[object]:
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for inner in typing.get_args(hint) for choice in _choices(inner)]
