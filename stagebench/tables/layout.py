"""Finds the header and the data among the rows of a text file or a worksheet."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .cells import cleaned, each_cell, folded, is_number
from .table import Table

_NO_VALUES = r"^((:?[-=]{3,}:?|:-+:?|-+:)?(\n|$))+$"  # empty cells, or the line under a Markdown header
_UNIT = re.compile(r"\(.*\)|\[.*\]|")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|avg|median|std|stdev|sd):?", re.IGNORECASE)
_ROW_INDEX = ("", "Unnamed: 0")  # what pandas and R call their first column


def find_table(grid: Table, expected: Sequence[str]) -> Table:
    """`grid` has every row of the file, in columns that have no names yet."""
    grid = replace(grid, cells=cleaned(grid.cells))
    grid = grid.only(
        ~grid.cells.select(pl.concat_str(pl.all(), separator="\n").str.contains(_NO_VALUES))
        .to_series()
        .to_numpy()
    )
    if not len(grid.rows):
        raise InputError(f"{grid.source} has no rows with a value in them")
    start = _header_position(grid, expected)
    body = _data_rows(grid, start)
    if not len(body.rows):
        raise InputError(f"{grid.source} has no rows below its header (row {grid.rows[start]})")
    return replace(body, cells=_named_columns(body, _names(grid.cells.row(start)), grid.rows[start]))


def _header_position(grid: Table, expected: Sequence[str]) -> int:
    """The row that has the expected names; else the first full row of names in the block above the data."""
    top = grid.cells.head(200)
    sample, half = top.rows(), len(top) // 2
    numbers = each_cell(is_number, top)
    used = np.flatnonzero(each_cell(lambda cells: cells != "", top[half:]).mean(1) > 0.5).tolist()
    numeric = [i for i in used if numbers[i, half:].mean() >= 0.5]
    is_data = numbers[numeric].sum(0) == max(1, len(numeric))
    above = int(np.append(is_data, True).argmax())

    def is_full(row: int) -> bool:
        names = [sample[row][i] for i in used if i > 0 or sample[row][0]]
        return all(names) and len(set(names)) == len(names) and (len(names) > 1 or len(used) == 1)

    wanted = set(map(folded, expected))
    named = [i for i, row in enumerate(sample) if wanted and wanted <= set(map(str.casefold, _names(row)))]
    # Names that different rows have are values, as arms can be.
    named = [i for i in named if i == 0 or not is_data[i]] if len({sample[i] for i in named}) == 1 else []
    candidates = list(filter(is_full, named))[:1] or list(filter(is_full, range(above)))
    if not candidates and not above:
        raise InputError(f"{grid.source} needs a header row that names its columns")
    if above < len(sample):
        gaps = [i for i in candidates if i > 0 and grid.rows[i] > grid.rows[i - 1] + 1]
        candidates = [i for i in gaps if not numbers[:, i].any()][-1:] or candidates
    return (candidates or named or [above - 1 if numeric else 0])[0]


def _names(header: Sequence[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    return [header[0].removeprefix("# "), *header[1:]]


def _data_rows(grid: Table, start: int) -> Table:
    """Leaves out comments, repeats of the header, a row of units and closing summaries."""
    cells, notes = grid.cells, list(grid.notes)
    comments = cells.to_series().str.starts_with("# ").to_numpy(writable=True)
    comments[comments] = ~each_cell(is_number, cells.filter(comments)).any(0)
    repeats = np.all([column == name for column, name in zip(cells, cells.row(start), strict=True)], axis=0)
    kept = ~comments & ~repeats & (grid.rows > grid.rows[start])
    if kept.any() and all(map(_UNIT.fullmatch, cells.row(first := int(kept.argmax())))):
        kept[first] = False
        notes.append(f"{grid.source}, row {grid.rows[first]}: left out as a row of units")
    for last in map(int, np.flatnonzero(kept)[:0:-1]):
        column, label = next(pair for pair in zip(cells, cells.row(last), strict=True) if pair[1])
        if not _SUMMARY.fullmatch(label) or (column.filter(kept) == label).sum() > 1:
            break
        kept[last] = False
        notes.append(f"{grid.source}, row {grid.rows[last]}: left out as a summary ({label})")
    return replace(grid.only(kept), notes=tuple(notes))


def _named_columns(body: Table, names: list[str], line: int) -> pl.DataFrame:
    columns: dict[str, pl.Series] = {}
    for position, (name, cells) in enumerate(zip(names, body.cells, strict=True)):
        if name in columns:
            raise InputError(f"{body.source}, row {line}: two columns are named {name!r}")
        if name and not (position == 0 and name in _ROW_INDEX):
            columns[name] = cells
        elif position and len(filled := (cells != "").arg_true()):
            raise InputError(
                f"{body.source}, row {body.rows[filled[0]]}: column {position + 1} has a value, but no "
                f"name in row {line}; name it, or put quotation marks around a value with the separator in it"
            )
    if not columns:
        raise InputError(f"{body.source} needs a header row that names its columns")
    return pl.DataFrame(columns)
