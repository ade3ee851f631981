"""From a benchmark to its result file, and from there to the one table of the manual that shows it.

A benchmark measures, calls `store`, and ends with ``publish_all(tables())``. Its ``tables()`` reads
result files alone and imports no peer, so that a test can compare every page with its results.
"""

import json
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flowkit_examples import files

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
DOCS = ROOT / "docs"
IMAGES = DOCS / "images"

Tables = Mapping[tuple[str, str], str]
"""Markdown, by the page's file name and the name in the ``<!-- name -->`` above the table."""


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


# Read on import, since the checkout may move on while a long benchmark runs.
_EDITED = _git("status", "--porcelain", "flowkit", "flowkit_examples")
_COMMIT = _git("rev-parse", "--short", "HEAD").strip() + " with edits" * bool(_EDITED)


def store(name: str, settings: Mapping[str, Any], figures: Any) -> None:
    """Write ``results/NAME.json``: the figures, with the commit and settings that gave them."""
    result = {"commit": _COMMIT, "settings": settings, "figures": figures}
    files.write_json(RESULTS / f"{name}.json", result)


def is_stored(name: str) -> bool:
    return (RESULTS / f"{name}.json").is_file()


def stored_whole(name: str) -> dict[str, Any]:
    """What `store` wrote: the commit, the settings and the figures."""
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def stored(name: str) -> Any:
    return stored_whole(name)["figures"]


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    table = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    return re.sub(r" -(?=\d)", " −", table)


def with_table(page: str, name: str, table: str) -> str:
    """A page's text, with ``table`` in place of the one under ``<!-- name -->``."""
    marker = f"<!-- {name} -->\n\n"
    before, found, after = (DOCS / page).read_text(encoding="utf-8").partition(marker)
    if not found:
        raise SystemExit(f"expected {marker.strip()} and an empty line in docs/{page}")
    rest = re.sub(r"\A(\|.*\n)*\n*", "", after)
    return before + marker + table + "\n" * bool(rest) + rest


def publish(page: str, name: str, table: str) -> None:
    print(f"\n{name}\n{table}", flush=True)
    files.write_bytes(DOCS / page, with_table(page, name, table).encode())


def publish_all(tables: Tables) -> None:
    for (page, name), table in tables.items():
        publish(page, name, table)
