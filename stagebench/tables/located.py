"""A table that can say where each cell came from. Its columns hold text, unless the reader may parse them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .cells import each_cell, folded, is_missing, is_number, parse_numbers, text_columns


@dataclass(frozen=True)
class Table:
    """`rows` has each row's number in the file: its line, or for JSON and Parquet its place, from 1.

    `decimal` is None if no cell shows which mark the file uses. `notes` say what the reader left out.
    `files` has each row's file, where there are several.
    """

    source: str
    cells: pl.DataFrame
    rows: np.ndarray
    decimal: str | None = "."
    notes: tuple[str, ...] = ()
    files: np.ndarray | None = None

    def place(self, index: int) -> str:
        return f"{self.source if self.files is None else self.files[index]}, row {self.rows[index]}"

    def where(self, index: int, column: str) -> str:
        return f"{self.place(index)}, column {column!r}"

    def only(self, kept: np.ndarray) -> "Table":
        """`kept` is a mask or indices. A mask that drops few rows copies little."""
        if kept.dtype == bool and kept.all():
            return self
        cells = self.cells.filter(kept) if kept.dtype == bool else self.cells[kept]
        files = None if self.files is None else self.files[kept]
        return replace(self, cells=cells, rows=self.rows[kept], files=files)

    @cached_property
    def number_share(self) -> dict[str, float]:
        """By text column, of the cells that are not missing."""
        sample = text_columns(self.cells).gather_every(1 + len(self.rows) // 1000)
        numbers, filled = (each_cell(test, sample).sum(1) for test in (is_number, lambda c: ~is_missing(c)))
        return dict(zip(sample.columns, numbers / filled.clip(1), strict=True))

    def labels(self, column: str) -> pl.Series:
        """The cells as text, none of which may be empty."""
        if (empty := self.cells[column] == "").any():
            raise InputError(f"{self.where(empty.arg_true()[0], column)}: the value is missing")
        return self.cells[column]

    def numbers(self, *columns: str, gaps: bool = False) -> np.ndarray:
        """[columns, rows], from text columns. With `gaps`, a missing value is NaN."""
        numbers = each_cell(self._parse, map(self.cells.get_column, columns), float)
        for name, bad in zip(columns, np.isnan(numbers), strict=True):
            if gaps and bad.any():
                bad[bad] = ~is_missing(self.cells[name].filter(bad)).to_numpy()
            if bad.any():
                cell = self.cells[name][index := int(bad.argmax())]
                fault = f"{cell[:60]!r} {self._fault(cell, index)}" if cell else "the value is missing"
                raise InputError(f"{self.where(index, name)}: {fault}")
        return numbers

    def _parse(self, cells: pl.Series) -> pl.Series:
        numbers = parse_numbers(cells, self.decimal or ".")
        return numbers if self.decimal else numbers.set(cells.str.contains(","), None)

    def _fault(self, cell: str, index: int) -> str:
        if index == 0 and not is_number(pl.Series(map(str, self.cells.row(0)))).any():
            return "is not a finite number; if this row holds units or more names, delete it"
        if not is_number(pl.Series([cell])).item():
            return "is not a finite number"
        if self.decimal is None:
            return "may have a decimal comma or a thousands comma; set the `decimal` option to ',' or '.'"
        return f"does not have the decimal mark {self.decimal!r} of the other numbers"


def choose(name: str, names: Sequence[str], complaint: str) -> str:
    """`name` among `names`: as spelled, or else in any letter case."""
    matches = [n for n in names if n == name] or [n for n in names if folded(n) == folded(str(name))]
    if len(matches) != 1:
        raise InputError(f"{complaint} {name!r}; choose from {listed(names)}")
    return matches[0]


def listed(names: Sequence[str] | pl.Series) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:20])
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20} more"
