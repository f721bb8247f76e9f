"""Numbers as people write them: with a decimal point or comma, thousands marks, or a percent sign."""

import math
import re
import unicodedata
from collections.abc import Iterable

_SPELLINGS = {
    decimal: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{marks} '’]\d{{3}})+|\d*)(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?", re.ASCII
    )
    for decimal, marks in ((".", ","), (",", "."))
}
_TO_PYTHON = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def parse_number(cell: str, decimal: str) -> float | None:
    """None for anything but a finite number."""
    if not cell.isascii():
        if any(unicodedata.category(character) == "No" for character in cell):  # NFKC would read 2² as 22
            return None
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    percent = cell.endswith("%")
    cell = cell.removesuffix("%").rstrip()
    if not _SPELLINGS[decimal].fullmatch(cell):
        return None
    try:
        number = float(cell.translate(_TO_PYTHON[decimal]))
    except ValueError:  # no digits at all
        return None
    return (number / 100 if percent else number) if math.isfinite(number) else None


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most cells need. None if no cell settles it, as with 1,234 and 56."""
    votes = 0
    for cell in cells:
        if "." in cell or "," in cell:
            votes += (parse_number(cell, ".") is not None) - (parse_number(cell, ",") is not None)
            if abs(votes) >= 200:
                break
    return None if votes == 0 else "." if votes > 0 else ","
