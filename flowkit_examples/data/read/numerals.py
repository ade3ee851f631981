"""Numbers as people and spreadsheets write them."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd

_MISSING = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "<na>"})
_SIGNS = str.maketrans("−–’\u2009\u202f\xa0－＋．０１２３４５６７８９", "--'   -+.0123456789")


def _grammar(decimal: str, separators: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
    digits = rf"(?:\d+|{grouped})(?:[{decimal}]\d+|\.)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:{digits})(?:[eE][+-]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ", '"), ",": _grammar(",", ". '")}


def readings(cell: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark that makes it a number.

    >>> readings("1,234"), readings("0,5"), readings("red")
    ({'.': 1234.0, ',': 1.234}, {',': 0.5}, {})
    """
    cell = cell.translate(_SIGNS)
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, grammar in _GRAMMARS.items()
        if grammar.fullmatch(cell)
    }


@lru_cache(4096)  # The search for a header asks about each cell several times.
def is_number(cell: str) -> bool:
    cell = cell.translate(_SIGNS)
    return any(grammar.fullmatch(cell) for grammar in _GRAMMARS.values())


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def parse(cells: np.ndarray, columns: np.ndarray, separator: str) -> np.ndarray:
    """Return each cell's number, or NaN if it has none or nothing settles its decimal mark.

    A cell such as 1,234 follows the first cell that can be read in only one way: in its column, or
    else in the table. With none, a point is a decimal one, unless semicolons part the cells.
    """
    values = np.fromiter(map(_plain, cells), float, len(cells))
    if separator == ";" or any(map(is_number, pd.unique(cells[np.isnan(values)]))):
        codes, distinct = pd.factorize(cells)
        both = [[ways.get(mark, np.nan) for mark in ".,"] for ways in map(readings, distinct)]
        point, comma = np.array(both)[codes].T
        shown = pd.Series(np.isnan(point), dtype=float).where(np.isnan(point) != np.isnan(comma))
        commas = shown.fillna(shown.groupby(columns).transform("first")).fillna(shown.bfill()[0])
        plain = (point == comma) | ((abs(point) < abs(comma)) & (separator != ";"))
        values = np.select([commas == 1, (commas == 0) | plain], [comma, point], np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def _plain(cell: str) -> float:
    try:
        return np.nan if "_" in cell else float(cell)
    except ValueError:
        return np.nan
