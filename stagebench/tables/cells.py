"""What a cell's text says, in whole columns at a time: a name, or a number as people write it."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

_INVISIBLE = r"\x1b\[[0-9;]*m|[\x00\u200b\u2060\ufeff]"  # colour codes, NULs, zero-width marks
_NUMBER = r"^[+-]?([1-9][0-9]{0,2}([T '’][0-9]{3})+|[0-9]*)([D][0-9]*)?([eE][+-]?[0-9]+)? *%?$"
# Na is sodium, and None or a dash can be a category.
MISSING_TEXT = r"^(|NA|(?i:#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)|n/a|nan|null|<na>|\?))$"
_MISSING_NUMBER = rf"{MISSING_TEXT}|^(?i:none|na|n\.a\.|-nan|missing|[-–—.]+)$"
_BATCH = 250_000
SETTLED = 200  # a lead in votes after which no further cell is asked for its decimal mark


def each_cell(
    function: Callable[[pl.Series], pl.Series], columns: Iterable[pl.Series], kind: type = bool
) -> np.ndarray:
    """[columns, rows]. A call per column would be slow on a table that has thousands."""
    cells = pl.concat(columns := list(columns))
    results: np.ndarray = np.empty(len(cells), kind)
    for start in range(0, len(cells), _BATCH):
        results[start : start + _BATCH] = function(cells.slice(start, _BATCH).rechunk()).to_numpy()
    return results.reshape(len(columns), -1)


def text_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.select(pl.col(pl.String))


def _holding(texts: pl.DataFrame, pattern: str) -> pl.DataFrame:
    if not texts.width:
        return texts
    found = each_cell(lambda cells: cells.str.contains(pattern), texts).any(1)
    return texts[:, np.flatnonzero(found)]


def cleaned(frame: pl.DataFrame) -> pl.DataFrame:
    """Without the differences that a reader cannot see. Most columns have none, or only padding."""
    stripped = _holding(text_columns(frame), "[^!-~]").select(pl.all().str.strip_chars())
    visible = pl.all().str.replace_all(_INVISIBLE, "").str.normalize("NFC")
    spaced = visible.str.replace_all(r"[\s\x1c-\x1f]+", " ").str.strip_chars()
    odd = _holding(stripped, "[^ -~]|  ").select(spaced)
    return frame.with_columns(*stripped).with_columns(*odd) if stripped.width else frame


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub(_INVISIBLE, "", name)).split()).casefold()


def parse_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Null for anything but a finite number. Thousands may be marked, and 12% is 0.12."""
    thousands = "," if decimal == "." else "."
    plain = cells if decimal == "." else cells.str.replace_many([",", "."], [".", ","])
    numbers = plain.cast(pl.Float64, strict=False)
    if len(rest := numbers.is_null().arg_true()):
        # NFKC would read 2² as 22.
        text = cells[rest].str.replace(r"\p{No}", "?").str.normalize("NFKC").str.replace_all("−", "-")
        spelled = text.str.contains(_NUMBER.replace("T", thousands).replace("D", decimal))
        digits = text.str.replace_many({thousands: "", " ": "", "'": "", "’": "", "%": "", decimal: "."})
        values = digits.cast(pl.Float64, strict=False).to_numpy() / np.where(text.str.ends_with("%"), 100, 1)
        numbers.scatter(rest, np.where(spelled, values, np.nan))
    return numbers if numbers.is_finite().all() else numbers.set(~numbers.is_finite(), None)


def is_number(cells: pl.Series) -> pl.Series:
    """Under either decimal mark."""
    found = parse_numbers(cells, ".").is_not_null()
    rest = (~found).arg_true()
    return found.scatter(rest, parse_numbers(cells[rest], ",").is_not_null())


def is_missing(cells: pl.Series) -> pl.Series:
    """In a column of numbers."""
    return cells.str.contains(_MISSING_NUMBER)


def is_parsed(column: pl.Series) -> bool:
    """Whether it holds finite numbers throughout, so that no message will have to quote its text."""
    return column.dtype.is_numeric() and not column.has_nulls() and math.isfinite(column.sum())


def numbers_the_rows(values: np.ndarray) -> bool:
    return len(values) > 1 and float(values[1]) - float(values[0]) == 1 and bool((np.diff(values) == 1).all())


def decimal_mark(frame: pl.DataFrame, lead: int = 1) -> str | None:
    """The mark that most text cells need, by this lead. None if they leave it open, as 1,234 and 56 do."""
    votes, texts = 0, text_columns(frame)
    for rows in texts.iter_slices(1 + 50_000 // max(1, texts.width)):
        cells = pl.concat(rows.get_columns(), rechunk=True)
        cells = cells.filter(cells.str.contains_any([".", ","]))
        cells = cells.filter(~cells.str.contains("^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"))
        votes += parse_numbers(cells, ".").count() - parse_numbers(cells, ",").count()
        if abs(votes) >= SETTLED:
            break
    return None if abs(votes) < lead else "." if votes > 0 else ","
