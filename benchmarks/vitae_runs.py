"""What the VITAE benchmarks share: runs that resume, each with its figures in one small file."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks import pages
from flowkit_examples.errors import NotFiniteError
from flowkit_examples.vitae.data import ImageSet
from flowkit_examples.vitae.models.base import Autoencoder
from flowkit_examples.vitae.training import VITAE

PAGE = "vitae-results.md"
RUNS = Path("runs", "vitae-benchmarks")

Scores = dict[str, Any]


def stored(name: str) -> Scores:
    return pages.stored(f"vitae/{name}")


def finished(names: Iterable[str]) -> list[Scores]:
    """The figures of those runs that have any."""
    return [stored(name) for name in names if pages.is_stored(f"vitae/{name}")]


def missing(names: Iterable[str], description: str | None) -> Iterator[str]:
    """The runs that the command line's patterns choose, and that have no figures yet."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help=", ".join(names := list(names)))
    for pattern in parser.parse_args().patterns:
        if not (chosen := [name for name in names if fnmatch(name, pattern)]):
            parser.error(f"no run matches {pattern!r}")
        yield from (name for name in chosen if not pages.is_stored(f"vitae/{name}"))


def measure(name: str, flags: Scores, score: Callable[[Autoencoder, ImageSet], Scores]) -> None:
    """Train one model as the command does, and store its figures. A broken run goes on."""
    print(name, flush=True)
    out, start, settings = RUNS / name, time.process_time(), dict(flags)
    resume = (out / "config.json").exists()

    def scored(run: Any, model: Autoencoder, data: ImageSet) -> Scores:
        seconds = None if resume else round(time.process_time() - start)
        settings.update(dataclasses.asdict(run.recipe))
        figures = {"cpu_seconds": seconds, "parameters": model.count_parameters()}
        pages.store(f"vitae/{name}", settings, figures | score(model, data))
        return {}

    quiet = dataclasses.replace(VITAE, score=scored, tables=list, report=lambda *_: None)
    try:
        quiet.train(flags["data"], out, flags | {"resume": resume, "checkpoint_seconds": 120})
    except NotFiniteError as error:
        pages.store(f"vitae/{name}", settings, {"diverged": str(error)})


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The mean of several seeds, and their range."""
    text = f"{mean(values):.{digits}f}"
    return text + f" ({min(values):.{digits}f} to {max(values):.{digits}f})" * (len(values) > 1)
