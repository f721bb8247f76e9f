"""A table that can say where each cell came from. Its columns hold text, unless the reader may parse them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .cells import each_cell, folded, is_missing, is_number, parse_numbers, text_columns

_MARK = ":"  # before each name in a frame, since Polars reads names such as `*` and `^a$` as patterns


@dataclass(frozen=True)
class Table:
    """`rows` has each row's number in the file: its line, or for JSON and Parquet its place, from 1.

    `decimal` is None if no cell shows which mark the file uses. `files` has each row's file, where there
    are several. `notes` say what was left out or assumed, and a table shares them with those made from it.
    """

    source: str
    cells: pl.DataFrame
    rows: np.ndarray
    decimal: str | None = "."
    notes: list[str] = field(default_factory=list)
    files: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> pl.Series:
        return self.cells[_MARK + name]

    @cached_property
    def columns(self) -> dict[str, pl.Series]:
        return by_name(self.cells)

    def having(self, columns: Mapping[str, pl.Series]) -> "Table":
        """With these columns in place of its own."""
        return replace(self, cells=frame_of(columns))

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
        sample = text_columns(self.cells).gather_every(1 + len(self) // 1000)
        numbers, filled = (each_cell(test, sample).sum(1) for test in (is_number, lambda c: ~is_missing(c)))
        return dict(zip(by_name(sample), numbers / filled.clip(1), strict=True))

    def labels(self, column: str) -> pl.Series:
        """The cells as text, none of which may be empty."""
        if (empty := self[column] == "").any():
            raise InputError(f"{self.where(empty.arg_true()[0], column)}: the value is missing")
        return self[column]

    def numbers(self, *columns: str, gaps: bool = False) -> np.ndarray:
        """[columns, rows], from text columns. With `gaps`, a missing value is NaN."""
        numbers = each_cell(self._parse, (self[name] for name in columns), float)
        for name, bad in zip(columns, np.isnan(numbers), strict=True):
            if gaps and bad.any():
                bad[bad] = ~is_missing(self[name].filter(bad)).to_numpy()
            if bad.any():
                cell = self[name][index := int(bad.argmax())]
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


def frame_of(columns: Mapping[str, Sequence[str] | pl.Series]) -> pl.DataFrame:
    """The cells of a table with these columns."""
    return pl.DataFrame({_MARK + name: cells for name, cells in columns.items()})


def with_names(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """The same from a frame, and quicker where it has thousands of columns."""
    frame = frame.clone()
    frame.columns = [_MARK + name for name in names]
    return frame


def by_name(frame: pl.DataFrame) -> dict[str, pl.Series]:
    return {name.removeprefix(_MARK): cells for name, cells in frame.to_dict().items()}


def choose(name: str, names: Collection[str], complaint: str) -> str:
    """`name` among `names`: as spelled, or else in any letter case."""
    matches = [n for n in names if n == name] or [n for n in names if folded(n) == folded(str(name))]
    if len(matches) != 1:
        raise InputError(f"{complaint} {name!r}; choose from {listed(names)}")
    return matches[0]


def listed(names: Collection[str] | pl.Series) -> str:
    shown = ", ".join(repr(name[:60]) for name in islice(names, 20))
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20} more"
