"""A table of text cells that can say where each came from."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stagebench_kernels.errors import InputError

from .numbers import is_number, parse_number

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00\u200b\u2060\ufeff]")  # colour codes, NULs, zero-width marks


@dataclass(frozen=True)
class Table:
    """`rows` has each row's number in the file: its line, or for JSON its place, from 1.

    `decimal` is None if no cell shows which mark the file uses. `notes` say what the reader left out.
    """

    source: str
    columns: dict[str, list[str]]
    rows: list[int]
    decimal: str | None = "."
    notes: tuple[str, ...] = ()

    def where(self, index: int, column: str) -> str:
        return f"{self.source}, row {self.rows[index]}, column {column!r}"

    def column(self, name: str) -> str:
        """The column's name as the file spells it."""
        return choose(name, list(self.columns), f"{self.source} has no column")

    def only(self, indices: Sequence[int]) -> "Table":
        columns = {name: [cells[index] for index in indices] for name, cells in self.columns.items()}
        return replace(self, columns=columns, rows=[self.rows[index] for index in indices])

    def number_share(self, column: str) -> float:
        """Of the cells that are not empty."""
        cells = [cell for cell in self.columns[column][:: 1 + len(self.rows) // 1000] if cell]
        return sum(map(is_number, cells)) / len(cells) if cells else 0.0

    def labels(self, column: str) -> list[str]:
        """The cells as text, none of which may be empty."""
        cells = self.columns[column]
        if "" in cells:
            raise InputError(f"{self.where(cells.index(''), column)}: the value is missing")
        return cells

    def numbers(self, column: str) -> list[float]:
        numbers = []
        for index, cell in enumerate(self.labels(column)):
            number = parse_number(cell, self.decimal or ".")
            if number is None or (self.decimal is None and "," in cell):
                raise InputError(f"{self.where(index, column)}: {cell[:60]!r} {self._fault(cell, index)}")
            numbers.append(number)
        return numbers

    def _fault(self, cell: str, index: int) -> str:
        if index == 0 and not any(is_number(cells[0]) for cells in self.columns.values()):
            return "is not a finite number; if this row holds units or more names, delete it"
        if not is_number(cell):
            return "is not a finite number"
        if self.decimal is None:
            return "may have a decimal comma or a thousands comma; set the `decimal` option to ',' or '.'"
        return f"does not have the decimal mark {self.decimal!r} of the other numbers"


def clean(cell: str) -> str:
    """Without the differences that a reader cannot see."""
    if not (cell.isascii() and cell.isprintable()):
        cell = unicodedata.normalize("NFC", _INVISIBLE.sub("", cell))
    return " ".join(cell.split())


def folded(name: str) -> str:
    return clean(name).casefold()


def choose(name: str, names: Sequence[str], complaint: str) -> str:
    """`name` among `names`: as spelled, or else in any letter case."""
    matches = [n for n in names if n == name] or [n for n in names if folded(n) == folded(str(name))]
    if len(matches) != 1:
        raise InputError(f"{complaint} {name!r}; choose from {listed(names)}")
    return matches[0]


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:20])
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20} more"
