"""The flags that mean the same to every reader, in every application."""

from dataclasses import dataclass
from typing import Literal

Crop = Literal["center", "pad", "stretch", "none"]

NONE = "none"
"""In place of a column, tells a flag to use none."""


@dataclass(frozen=True, kw_only=True)
class TableFlags:
    """What a table may leave open. A column is given by its name, or by its number from 1."""

    id: str | None = None
    """The column that names each series or file; several, as in subject,trial; or none."""
    time: str | None = None
    """The column that orders the rows of a series, or none to take them as they stand."""
    columns: tuple[str, ...] = ()
    """The columns of values, as a b or a,b or t0..t99; by default every other column of numbers."""
    label_column: str | None = None
    """The column of classes, or none."""
    encoding: str = "utf-8"
    """The encoding of tables, such as cp1252 or utf-16."""


NO_FLAGS = TableFlags()
