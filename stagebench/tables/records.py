"""Tables in JSON: records, JSON Lines, columns as lists or keyed by seed, or rows below a header."""

import json
import re
from typing import Any

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .cells import cleaned
from .decoding import check_size
from .json_text import json_values
from .located import Table, by_name, frame_of

_OPENS_A_LINE = re.compile(r'^[ \t]*(?:\{\s*"|\[\s*[\[{])', re.MULTILINE)


def looks_like_json(text: str, source: str) -> bool:
    return source.lower().endswith((".json", ".jsonl", ".ndjson")) or bool(_OPENS_A_LINE.search(text[:4000]))


def read_records(text: str, source: str) -> Table:
    values = json_values(text, source)
    cells = _cells(_columns(values[0] if len(values) == 1 else values, source), source)
    if cells.is_empty():
        raise InputError(
            f'{source} holds no table: write {{"baseline": [...], "idea": [...]}} or a list of records'
        )
    return Table(source, cells, np.arange(len(cells)) + 1)


def record_columns(records: list[Any], source: str) -> dict[str, pl.Series]:
    return by_name(_cells(_from_rows(records, source), source))


def _cells(columns: dict[str, list[Any]], source: str) -> pl.DataFrame:
    length = max(map(len, columns.values()), default=0)
    if length == 0:
        return pl.DataFrame()
    names = cleaned(pl.DataFrame([list(map(_cell, columns))])).to_series()
    if names.is_duplicated().any():
        raise InputError(f"{source} has columns whose names differ only in their spaces")
    cells = ([*map(_cell, column), *[""] * (length - len(column))] for column in columns.values())
    return cleaned(frame_of(dict(zip(names, cells, strict=True))))


def _columns(value: Any, source: str) -> dict[str, list[Any]]:
    if isinstance(value, list):
        return _from_rows(value, source)
    if value.keys() & {"bench_report", "bench_version", "suite_version"}:
        raise InputError(f"{source} is a report, not a table; `stagebench audit` checks its comparison")
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _from_rows([value["columns"], *value["data"]], source)
    parts: dict[str, Any] = {name: part for name, part in value.items() if isinstance(part, dict | list)}
    records = [
        part for part in parts.values() if isinstance(part, list) and part and isinstance(part[0], dict)
    ]
    if not records and _is_one_run(value):
        return _from_rows([value], source)
    if len(parts) == 1 or len(records) == 1:  # a wrapper, as in {"results": [...]}
        return _columns((records or list(parts.values()))[0], source)
    if not all(isinstance(part, dict) for part in parts.values()):
        return {name: part for name, part in parts.items() if isinstance(part, list)}
    if all(name.isdigit() for name in parts):  # {seed: {arm: value}}
        return _from_rows([{"seed": name, **part} for name, part in parts.items()], source)
    keys = list(dict.fromkeys(key for part in parts.values() for key in part))  # {arm: {seed: value}}
    return _from_rows(
        [{"seed": key, **{arm: part.get(key) for arm, part in parts.items()}} for key in keys], source
    )


def _is_one_run(value: dict[str, Any]) -> bool:
    """Whether an object is a row, such as {"config": {...}, "metrics": {...}}, rather than a table."""
    flat = _flat(value)
    lists = [item for item in flat.values() if isinstance(item, list)]
    if any(re.search(r"(^|\.)\d+(\.|$)", name) for name in flat) or any(
        isinstance(item, dict | list) for items in lists for item in items[:1]
    ):
        return False
    if any(name.endswith("seed") and not isinstance(item, list) for name, item in flat.items()):
        return sum(isinstance(item, list) for item in value.values()) < 2 and len(flat) > len(lists) + 1
    # Arms have the same keys, and the parts of a run do not.
    return not lists and len({name.rpartition(".")[2] for name in flat}) == len(flat)


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"metrics": {"acc": 1}} becomes {"metrics.acc": 1}."""
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat.update(_flat(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _from_rows(rows: list[Any], source: str) -> dict[str, list[Any]]:
    if rows and isinstance(rows[0], list) and all(isinstance(name, str) for name in rows[0]):
        header, *rows = rows
        if len(set(header)) < len(header):
            raise InputError(f"{source}: the header names a column twice")
        fits = [isinstance(row, list) and len(row) == len(header) for row in rows]
        rows = [
            dict(zip(header, row, strict=True)) if ok else None for row, ok in zip(rows, fits, strict=True)
        ]
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, dict):
            raise InputError(f"{source}, row {number}: expected a record with a value for each column")
    rows = list(map(_flat, rows))
    names = dict.fromkeys(name for row in rows for name in row)
    check_size(len(names) * len(rows), source)
    return {name: [row.get(name) for row in rows] for name in names}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # JSON allows half a surrogate pair
    return "" if value is None else json.dumps(value)
