"""``report.html``: one page that needs no other file. Everything passed in is shown as text."""

import base64
import mimetypes
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files as package_files
from pathlib import Path

from PIL import Image

from flowkit_examples import files

_PAGE_WIDTH = 900


class Report:
    """Collects sections in order, then writes the page."""

    def __init__(self, title: str, summary: str) -> None:
        self.title = title
        self.parts = [f"<h1>{escape(title)}</h1>", f"<p>{escape(summary)}</p>"]

    def table(self, heading: str, caption: str, rows: Sequence[Iterable[object]]) -> None:
        """Add a table whose first row is its header."""
        lines = [_row(row, "td" if index else "th") for index, row in enumerate(rows)]
        self._section(heading, caption, f"<table>{''.join(lines)}</table>")

    def picture(self, heading: str, caption: str, path: Path) -> None:
        """Embed a picture. Pixels are enlarged, and a plot stays wide enough to read."""
        with Image.open(path) as image:
            is_plot = "Matplotlib" in image.info.get("Software", "")
            zoom = 1 if is_plot else max(min(_PAGE_WIDTH / max(image.size), 4), 1)
            kind = "plot" if is_plot else "pixels" if zoom > 1 else "photo"
            look = f'class="{kind}" width="{round(image.width * zoom)}" alt="{escape(heading)}"'
        content = base64.b64encode(path.read_bytes()).decode()
        source = f"data:{mimetypes.guess_type(path)[0]};base64,{content}"
        self._section(heading, caption, f'<img {look} src="{source}">')

    def write(self, path: Path) -> None:
        style = package_files(__package__).joinpath("report.css").read_text()
        head = (
            '<meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(self.title)}</title><style>{style}</style>"
        )
        body = "\n".join(self.parts)
        page = f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>'
        files.write_bytes(path, page.encode(errors="backslashreplace"))

    def _section(self, heading: str, caption: str, content: str) -> None:
        self.parts.append(f"<h2>{escape(heading)}</h2><p>{escape(caption)}</p>")
        self.parts.append(f'<div class="wide">{content}</div>')


def format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.4g}"
    return "" if cell is None else str(cell)


def format_table(rows: Sequence[Iterable[object]]) -> str:
    """Align a table for the terminal."""
    cells = [[format_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _row(cells: Iterable[object], tag: str) -> str:
    texts = [escape(format_cell(cell)) for cell in cells]
    # A browser would break a number such as 2e-06 at its hyphen.
    marked = [f"<{tag}{'' if ' ' in text else ' class=word'}>{text}</{tag}>" for text in texts]
    return f"<tr>{''.join(marked)}</tr>"
