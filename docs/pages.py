"""Run the Python blocks of the manual's pages. As a script, it redraws the guides' pictures."""

import contextlib
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent


def code_of(page: Path) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run(page: Path, folder: Path) -> dict:
    """Run a page's blocks in order, in ``folder``, and return the names that they define."""
    names = {"__name__": page.stem}
    with contextlib.chdir(folder):
        for block in code_of(page):
            exec(compile(block, str(page), "exec"), names)
    return names


if __name__ == "__main__":
    for page in sorted(DOCS.glob("*.md")):
        if any("savefig" in block for block in code_of(page)):
            run(page, DOCS / "images")
