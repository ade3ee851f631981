"""Which files are tables, whatever their extensions, and which of a folder's belong together."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from flowkit_examples.data import listing
from flowkit_examples.data.listing import TABLES, Listing, PathLike, suffix
from flowkit_examples.data.read.delimited import read_table
from flowkit_examples.data.read.tables import folded
from flowkit_examples.errors import InputError

_OTHERS = (*listing.VIDEOS, *listing.IMAGES, *listing.SOUNDS, *listing.ARRAYS, *listing.NOTES)
_PACKED = re.compile(r"(?i)\.(gz|bz2|xz)$|(?<=\.csv|\.tsv|\.txt)\.zip$")


def unpacked(name: PathLike) -> Path:
    """The name that a file has without its compression."""
    return Path(_PACKED.sub("", str(name)))


def describes(name: str) -> bool:
    """Whether a file in a folder is named as one that tells of the data."""
    return unpacked(name).stem.lower() in ("labels", "groups", "split", "readme", "license")


def may_be_table(path: Path) -> bool:
    """Whether a file is text or a workbook, and not of a kind that another reader takes."""
    if (kind := suffix(plain := unpacked(path))) in _OTHERS or not path.is_file():
        return False
    if plain != path or kind in (".csv", ".tsv", ".xlsx", ".xlsm", ".xls"):
        return True
    with path.open("rb") as file:
        return not re.match(rb"(?s)(?!\xff\xfe|\xfe\xff).*[\0-\x08]", file.read(512))


def table_files(found: Listing, encoding: str) -> list[str]:
    """The tables of a folder's commonest kind, and any others that have the same columns."""

    def columns(name: str) -> object:
        try:
            table = may_be_table(found.root / name) and read_table(found.root / name, encoding)
        except (InputError, OSError):
            return None
        if table and 4 * np.isfinite(table.cells.value).sum() >= sum(map(len, table.rows)):
            return sorted(map(folded, table.header)) or table.width
        return None

    kinds = defaultdict(list)
    for name in found.names:
        if suffix(name) not in _OTHERS and not describes(name):
            kinds[".csv" if suffix(name) in TABLES else suffix(name)].append(name)
    # Logs and notes are text too, so other kinds count for less, and must show numbers.
    ranked = sorted(kinds, key=lambda kind: -len(kinds[kind]) * (4 if kind == ".csv" else 1))
    main = next((k for k in ranked if k == ".csv" or any(map(columns, kinds[k][:3]))), None)
    names = [] if main is None else kinds.pop(main)
    if names and kinds and (usual := columns(names[0])):
        stems = {unpacked(name).with_suffix("") for name in names}  # a.xlsx is a copy of a.csv.
        others = [n for k in kinds.values() for n in k if unpacked(n).with_suffix("") not in stems]
        names += [name for name in others if columns(name) == usual]
    return sorted(names, key=listing.natural_key)
