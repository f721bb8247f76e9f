"""Finds the header and the data among the rows of a text file or a worksheet."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .cells import cleaned, each_cell, folded, is_number
from .located import Table, with_names

_NO_VALUE = r"^(:?[-=]{3,}:?|:-+:?|-+:)?$"  # an empty cell, or the line under a Markdown header
_UNIT = re.compile(r"\(.*\)|\[.*\]|")
_SPREAD = r"std|sd|(std?|standard)[. _]*(dev|deviation|err|error)"
_SUMMARY = re.compile(rf"(grand )?(totals?|sum|mean|average|avg|median|{_SPREAD})\.?:?", re.IGNORECASE)
# Without one of those among them, these may be tasks or categories.
_BESIDE_A_SUMMARY = re.compile(r"((min|max)(imum)?|count|var|variance|sem)\.?:?", re.IGNORECASE)
_PERCENTILE = re.compile(r"[\d.]+%")  # below a summary, as in pandas' `describe`
_ROW_INDEX = ("", "Unnamed: 0")  # what pandas and R call their first column


class Header(NamedTuple):
    cells: tuple[str, ...]
    line: int  # 0 where the user gave the names


def header_rows(width: int) -> int:
    """How many rows are searched for the header."""
    return min(200, max(32, 500_000 // width))


def with_values(grid: Table) -> Table:
    """Cleans the cells, and leaves out the rows that have none."""
    grid = replace(grid, cells=cleaned(grid.cells))
    return grid.only(~_rows_of(grid.cells, _NO_VALUE, lambda cells: cells.str.contains(_NO_VALUE)))


def find_header(grid: Table, expected: Sequence[str], given: Sequence[str] | None = None) -> Header:
    """`grid` has the file's first rows with values, in columns that have no names yet.

    `given` names the columns of a file that has no header.
    """
    if not len(grid):
        raise InputError(f"{grid.source} has no rows with a value in them")
    if given is not None:
        used = np.flatnonzero(each_cell(lambda cells: cells != "", grid.cells).any(1))
        if not used[-1] < len(given) <= grid.cells.width:
            raise InputError(f"columns= has {len(given)} names, but {grid.source} has {used[-1] + 1} columns")
        return Header((*given, *[""] * (grid.cells.width - len(given))), 0)
    position = _header_position(grid, expected)
    return Header(grid.cells.row(position), grid.rows[position])


def table_below(header: Header, grid: Table) -> Table:
    body = _without_summaries(without_units(without_remarks(grid, header)), header)
    if not len(body):
        raise InputError(f"{grid.source} has no rows below its header (row {header.line})")
    return replace(body, cells=_named_columns(body, header))


def _rows_of(cells: pl.DataFrame, first: str, fits: Callable[[pl.Series], pl.Series]) -> np.ndarray:
    """Marks those with this pattern in the first cell, and only text that fits."""
    if set(map(type, cells.dtypes)) != {pl.String}:
        return np.zeros(len(cells), bool)
    found = cells.to_series().str.contains(first).to_numpy(writable=True)
    if found.any():
        found[found] = each_cell(fits, cells.filter(found)).all(0)
    return found


def _header_position(grid: Table, expected: Sequence[str]) -> int:
    """The row that has the expected names; else the first full row of names in the block above the data."""
    top = grid.cells.head(header_rows(grid.cells.width))
    sample, half = top.rows(), len(top) // 2
    numbers = each_cell(is_number, top)
    used = np.flatnonzero(each_cell(lambda cells: cells != "", top[half:]).mean(1) > 0.5).tolist()
    numeric = np.intersect1d(used, np.flatnonzero(numbers[:, half:].mean(1) >= 0.5)).astype(int).tolist()
    is_data = numbers[numeric].sum(0) == max(1, len(numeric))
    above = int(np.append(is_data, True).argmax())

    def is_full(row: int) -> bool:
        names = [sample[row][i] for i in used if i > 0 or sample[row][0]]
        return all(names) and len(set(names)) == len(names) and (len(names) > 1 or len(used) == 1)

    wanted = set(map(folded, expected))
    spellings = (set(map(str.casefold, column_names(row))) for row in sample)
    named = [i for i, names in enumerate(spellings) if wanted and wanted <= names]
    # Names that different rows have are values, as arms can be.
    named = [i for i in named if i == 0 or not is_data[i]] if len({sample[i] for i in named}) == 1 else []
    candidates = list(filter(is_full, named))[:1] or list(filter(is_full, range(above)))
    if not candidates and not above:
        raise InputError(f"{grid.source} needs a header row that names its columns, or for a track columns=")
    if above < len(sample):
        gaps = [i for i in candidates if i > 0 and grid.rows[i] > grid.rows[i - 1] + 1]
        candidates = [i for i in gaps if not numbers[:, i].any()][-1:] or candidates
    return (candidates or named or [above - 1 if numeric else 0])[0]


def column_names(header: Sequence[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    return [header[0].removeprefix("# "), *header[1:]]


def without_remarks(grid: Table, header: Header) -> Table:
    """The rows below the header that are neither comments nor repeats of it."""
    comments = _rows_of(grid.cells, "^# ", lambda cells: ~is_number(cells))
    repeats = grid.rows > header.line
    for name, column in zip(header.cells, grid.cells, strict=True):
        if not repeats.any():
            break
        repeats &= column.eq_missing(pl.Series([name]).cast(column.dtype, strict=False)).to_numpy()
    return grid.only(~comments & ~repeats & (grid.rows > header.line))


def without_units(body: Table) -> Table:
    if not len(body) or not all(map(_UNIT.fullmatch, map(str, body.cells.row(0)))):
        return body
    body.notes.append(f"{body.source}, row {body.rows[0]}: left out as a row of units")
    return body.only(body.rows > body.rows[0])


def _without_summaries(body: Table, header: Header) -> Table:
    closing: dict[int, str] = {}
    summed = False
    for row in range(len(body) - 1, 0, -1):
        filled = (column for column in body.cells if column[row] != "")
        column = next(filled)
        if header.cells[0] in _ROW_INDEX and str(column[row]).isdigit():
            column = next(filled, column)
        label = str(column[row])
        kinds = _SUMMARY, _BESIDE_A_SUMMARY, *[_PERCENTILE] * (not summed)
        if not any(kind.fullmatch(label) for kind in kinds) or label in column[:row]:
            break
        closing[body.rows[row]] = label
        summed |= bool(_SUMMARY.fullmatch(label))
    if not summed:
        return body
    body.notes.extend(
        f"{body.source}, row {row}: left out as a summary ({label})" for row, label in closing.items()
    )
    return body.only(body.rows < min(closing))


def _named_columns(body: Table, header: Header) -> pl.DataFrame:
    kept: dict[str, int] = {}
    names, place = column_names(header.cells), f"row {header.line}" if header.line else "columns="
    for position, name in enumerate(names):
        if name in kept:
            raise InputError(f"{body.source}, {place}: two columns are named {name!r}")
        if name and not (position == 0 and name in _ROW_INDEX):
            kept[name] = position
        elif position and len(filled := (body.cells.to_series(position) != "").arg_true()):
            raise InputError(
                f"{body.source}, row {body.rows[filled[0]]}: column {position + 1} has a value, but no "
                f"name in {place}; name it, or put quotation marks around a value with the separator in it"
            )
    if not kept:
        raise InputError(f"{body.source} needs a header row that names its columns")
    return with_names(body.cells if len(kept) == len(names) else body.cells[:, list(kept.values())], kept)
