"""From the files that trackers export to one table of results, with the rows that a filter keeps."""

import ast
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

import numpy as np
import polars as pl

from stagebench.tables.cells import folded, parse_numbers
from stagebench.tables.located import Table, frame_of, listed
from stagebench.tables.records import record_columns
from stagebench_kernels.errors import InputError

from .names import column

FILE = "file"
_NOT_FINITE = re.compile(r"(?<=[ \[])(-?inf|nan)(?=[,}\]])")


@dataclass(frozen=True)
class Condition:
    column: str
    equal: bool
    value: str

    @staticmethod
    def parse(text: str) -> "Condition":
        if not (found := re.fullmatch(r"(.+?)(!=|==?)(.*)", text, re.DOTALL)):
            raise InputError(f"--where takes COLUMN=VALUE or COLUMN!=VALUE, not {text!r}")
        value = found[3].strip().encode(errors="replace").decode()
        return Condition(found[1].strip(), found[2] != "!=", value)


def joined(tables: Sequence[Table]) -> Table:
    """One below the other. Of several, each row gets a column `file`, unless they have one."""
    tables = list(map(_unpacked, tables))
    if len(tables) == 1:
        return tables[0]
    files = [table.source for table in tables]
    if len(set(map(os.path.realpath, files))) < len(files):
        raise InputError("a file is given twice, and its runs would count twice")
    cells = pl.concat(map(_with_points, tables), how="diagonal", rechunk=True).fill_null("")
    origins = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    if not any(FILE in table.columns for table in tables):
        cells = cells.hstack(frame_of({FILE: _short_names(files)})[origins])
    return Table(
        f"{files[0]} with {len(files) - 1} more",
        cells,
        np.concatenate([table.rows for table in tables]),
        "." if all(table.decimal for table in tables) else None,
        [note for table in tables for note in table.notes],
        np.array(files, dtype=object)[origins],
    )


def matching(table: Table, conditions: Sequence[Condition]) -> np.ndarray:
    """Marks the rows that meet all the conditions. Several values for one column are alternatives."""
    values, kept = defaultdict(list), np.ones(len(table), bool)
    for condition in conditions:
        values[column(table, condition.column), condition.equal].append(condition.value)
    for (name, equal), given in values.items():
        matches = [kept & _equal(table, name, value) for value in given]
        before, kept = kept, kept & (np.any(matches, axis=0) == equal)
        absent = [value for value, match in zip(given, matches, strict=True) if equal and not match.any()]
        if absent or not kept.any():
            present = table[name].filter(before).unique(maintain_order=True)
            raise InputError(
                f"--where leaves no row of {table.source} in which {name!r} is {'' if equal else 'not '}"
                f"{listed(absent or given)}; it has {listed(present)}"
            )
    return kept


def _equal(table: Table, name: str, value: str) -> np.ndarray:
    """1e-3 is 0.001, and True is true where no cell is spelled so."""
    cells = table[name]
    same = cells == value
    if (number := parse_numbers(pl.Series([value]), ".").item()) is not None and abs(number) < 2**53:
        same |= parse_numbers(cells, table.decimal or ".").eq_missing(number)
    return (same if same.any() else cells.str.to_lowercase() == folded(value)).to_numpy()


def _short_names(files: Sequence[str]) -> list[str]:
    """Each path without its extension, and without the parts that all of them start or end with."""
    paths = [PurePath(os.path.abspath(file)).with_suffix("").parts for file in files]
    start = _shared(paths)
    end = _shared([path[start:][::-1] for path in paths])
    names = ("/".join(path[start : len(path) - end] or path[-1:]) for path in paths)
    return [name.encode(errors="backslashreplace").decode() for name in names]


def _shared(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _with_points(table: Table) -> pl.DataFrame:
    """Files may differ in their decimal mark."""
    if table.decimal != ",":
        return table.cells
    return pl.DataFrame(
        cells.zip_with(parse_numbers(cells, ",").is_null(), cells.str.replace_many({".": "", ",": "."}))
        for cells in table.cells
    )


def _unpacked(table: Table) -> Table:
    """pandas writes a run's whole config or summary into one cell, as a Python dict."""
    columns = dict(table.columns)
    for name, packed in table.columns.items():
        if packed[0].startswith("{") and packed.str.contains(r"^(\{.*\})?$").all():
            try:
                members = record_columns([{name: _literal(cell or "{}")} for cell in packed], table.source)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue  # it is only text
            columns |= {name: cells for name, cells in members.items() if name not in columns}
    return table.having(columns)


def _literal(text: str) -> object:
    return json.loads(text) if text.startswith('{"') else ast.literal_eval(_NOT_FINITE.sub(r"'\1'", text))
