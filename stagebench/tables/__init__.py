"""Reads tables as people save them: CSV, TSV or JSON, for `compare` and for users' data."""

from collections.abc import Sequence
from os import PathLike

from .delimited import read_delimited
from .records import looks_like_json, read_records
from .source import read_text
from .table import Table

__all__ = ["Table", "read_table"]


def read_table(path: str | PathLike[str], expected: Sequence[str] = (), decimal: str | None = None) -> Table:
    """`expected` names columns that tell the header from titles above it. `decimal` is "." or ","."""
    text = read_text(path)
    if looks_like_json(text, str(path)):
        return read_records(text, str(path))
    return read_delimited(text, str(path), expected, decimal)
