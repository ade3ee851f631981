"""Putting a benchmark's tables in the manual, so that each figure stands in one place."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from flowkit_examples import files

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
IMAGES = DOCS / "images"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    table = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    return re.sub(r" -(?=\d)", " −", table)


def publish(page: str, name: str, table: str) -> None:
    """Print a table, and put it on a page in place of the one under ``<!-- name -->``."""
    print(f"\n{name}\n{table}", flush=True)
    marker = f"<!-- {name} -->\n\n"
    before, found, after = (DOCS / page).read_text().partition(marker)
    if not found:
        raise SystemExit(f"expected {marker.strip()} and an empty line in docs/{page}")
    after = re.sub(r"\A(\|.*\n)*", "", after)
    files.write_bytes(DOCS / page, (before + marker + table + after).encode())
