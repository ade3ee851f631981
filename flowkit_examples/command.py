"""What the command lines share: parsing, ``--version``, and one line for a user's mistake.

A subcommand is a frozen dataclass with a ``run()`` method. Its docstring and its fields' docstrings
become its ``--help``.
"""

import contextlib
import dataclasses
import errno
import io
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import tyro

import flowkit
from flowkit_examples.errors import InputError, NotFiniteError
from flowkit_examples.training.options import TrainOptions


def run_command(
    program: str, description: str, commands: Mapping[str, type], argv: Sequence[str] | None
) -> None:
    """Parse ``argv``, by default the process's own, and run the subcommand that it names."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if "--version" in arguments:
        print(f"{program} {flowkit.__version__}")
        return
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview(program, description, commands))
        sys.exit(0 if arguments else 2)
    try:
        if arguments[0] not in commands:
            raise InputError(f"expected one of {', '.join(commands)}, got {arguments[0]!r}")
        command = _parse(f"{program} {arguments[0]}", commands[arguments[0]], arguments[1:])
        if isinstance(command, TrainOptions):
            typed = tuple(word.partition("=")[0].replace("_", "-") for word in arguments)
            command = dataclasses.replace(command, typed=typed)
        with _warnings_once():
            command.run()
    except InputError as error:
        _fail(f"{program}: error: {error}", 2)
    except NotFiniteError as error:
        _fail(f"{program}: error: {error}", 1)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "; free some space and run it again (train goes on with --resume)" if full else ""
        _fail(f"{program}: error: {error}{remedy}", 1)
    except KeyboardInterrupt as stop:
        _fail(f"{program}: {str(stop) or 'stopped'}", 130)


@contextlib.contextmanager
def _warnings_once() -> Iterator[None]:
    """Print each of the readers' warnings once, though a command may open its data twice."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    logger, handler = logging.getLogger(__package__), logging.StreamHandler()
    handler.addFilter(is_new)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _overview(program: str, description: str, commands: Mapping[str, type]) -> str:
    lines = [
        f"  {name:<14}{(kind.__doc__ or '').splitlines()[0]}" for name, kind in commands.items()
    ]
    return "\n\n".join(
        [
            f"usage: {program} [--version] COMMAND ...",
            description,
            "\n".join(lines),
            f"For a command's flags, their defaults and an example: {program} train --help",
        ]
    )


def _parse(program: str, kind: type, arguments: list[str]) -> Any:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.FlagCreatePairsOff,)
            return tyro.cli(kind, prog=program, args=arguments, config=config)
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro draws its complaint in a box of several lines.
    text = re.sub(r"\x1b\[[\d;]*m|[─-╿]", " ", complaint.getvalue()).split("For full helptext")[0]
    _, _, details = text.strip().partition("\n")
    raise InputError(f"{' '.join((details or text).split())}; see {program} --help")


def _fail(message: str, status: int) -> NoReturn:
    print(" ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)
