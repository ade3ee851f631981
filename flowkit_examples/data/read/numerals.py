"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable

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


def is_number(cell: str) -> bool:
    cell = cell.translate(_SIGNS)
    return any(grammar.fullmatch(cell) for grammar in _GRAMMARS.values())


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark of the first cell that can be read in only one way, if there is one."""
    for cell in cells:
        if ("." in cell or "," in cell) and len(values := readings(cell)) == 1:
            return next(iter(values))
    return None
