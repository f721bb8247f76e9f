"""From a file that a user names to its table, for `compare` and for tracks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .binary import read_parquet, read_workbook
from .cells import SETTLED, decimal_mark, each_cell
from .decoding import as_text, read_bytes
from .delimited import Lines, split_lines
from .headers import (
    Header,
    column_names,
    find_header,
    header_rows,
    table_below,
    with_values,
    without_remarks,
    without_units,
)
from .located import Table
from .records import looks_like_json, read_records


def read_table(
    path: str | PathLike[str],
    expected: Sequence[str] = (),
    decimal: str | None = None,
    may_parse: Callable[[str], bool] = lambda name: False,
    names: Sequence[str] | None = None,
    check_lines: Callable[[str, int], None] | None = None,
) -> Table:
    """`expected` names columns that tell the header from titles above it. `decimal` is "." or ",".

    A column whose name passes `may_parse` may come as numbers, which is several times quicker than text.
    `names` are those of the columns of a file that has no header. `check_lines` gets a text file's name and
    about its number of rows, before the work of reading them.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark is '.' or ',', not {decimal!r}")
    source, raw = str(path), read_bytes(path)
    if raw.startswith(b"PAR1\x15"):
        _refuse_names(names, source)
        return read_parquet(raw, source, decimal, may_parse)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        grid = with_values(read_workbook(raw, source, expected, decimal))
        return table_below(find_header(grid, expected, names), grid)
    if check_lines:
        check_lines(source, raw.count(b"\n") - raw.count(b"\n "))  # JSON indents the lines of one row
    text = as_text(raw, source)
    del raw  # a large file is not held in three forms at once
    if looks_like_json(text, source):
        _refuse_names(names, source)
        return read_records(text, source)
    lines = split_lines(text, source)
    del text
    top = _top(lines)
    return _read_lines(lines, top, find_header(top, expected, names), decimal, may_parse)


def _refuse_names(names: Sequence[str] | None, source: str) -> None:
    if names is not None:
        raise InputError(f"{source} names its own columns: leave out columns=")


def _read_lines(
    lines: Lines, top: Table, header: Header, decimal: str | None, may_parse: Callable[[str], bool]
) -> Table:
    """The first rows, read as text, show the columns that Polars can parse."""
    body = without_units(without_remarks(top, header))
    sample = body.cells
    wanted = np.array([bool(name) and may_parse(name) for name in column_names(header.cells)])
    # 1.250 is a number to Polars whatever the file's mark is. A whole number is the same under both.
    has_points = (decimal or decimal_mark(sample, SETTLED)) == "."
    types = {}
    for kind in (pl.Float64, pl.Int32) if has_points else (pl.Int32,):
        numbers = each_cell(partial(pl.Series.cast, dtype=kind, strict=False), sample, float)
        types.update(dict.fromkeys(np.flatnonzero(wanted & np.isfinite(numbers).all(1)).tolist(), kind))
    if types:  # one comment would turn every column into text
        wordy = lines.wordy().read(header.line)
        remarks = np.setdiff1d(wordy.rows, without_remarks(with_values(wordy), header).rows)
        lines = lines.without(np.union1d(remarks, np.setdiff1d(top.rows, body.rows)))
    grid = with_values(lines.read(header.line, types=types))
    table = table_below(header, replace(grid, notes=body.notes if types else []))
    return replace(table, decimal=decimal or ("." if has_points else decimal_mark(table.cells)))


def _top(lines: Lines) -> Table:
    """Enough rows with values to find the header, and in a narrow table to settle the decimal mark."""
    wanted = header_rows(lines.width)
    rows = max(wanted + wanted // 4, 50_000 // lines.width)
    while len(top := with_values(lines.read(rows=rows))) < wanted and rows < len(lines.numbers):
        rows *= 4
    return top
