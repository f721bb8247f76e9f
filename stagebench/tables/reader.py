"""From a file that a user names to its table, for `compare` and for tracks."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

from stagebench_kernels.errors import InputError

from .binary import read_parquet, read_workbook
from .cells import decimal_mark
from .delimited import read_delimited
from .layout import find_table
from .records import looks_like_json, read_records
from .source import as_text, read_bytes
from .table import Table


def read_table(path: str | PathLike[str], expected: Sequence[str] = (), decimal: str | None = None) -> Table:
    """`expected` names columns that tell the header from titles above it. `decimal` is "." or ","."""
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark is '.' or ',', not {decimal!r}")
    source, raw = str(path), read_bytes(path)
    if raw.startswith(b"PAR1\x15"):
        return read_parquet(raw, source, decimal)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return find_table(read_workbook(raw, source, expected, decimal), expected)
    text = as_text(raw, source)
    del raw  # a large file is not held in three forms at once
    if looks_like_json(text, source):
        return read_records(text, source)
    grid = read_delimited(text, source)
    del text
    table = find_table(grid, expected)
    return replace(table, decimal=decimal or decimal_mark(table.cells))
