"""Hands a CSV or TSV file to Polars, and gets back its lines as rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stagebench_kernels.errors import InputError

from .cells import is_parsed
from .located import Table

_SEPARATORS = "\t;|,"  # a tie goes to the earlier: 1,5;2,5 has two cells
_SEPARATOR_LINE = re.compile(r'\A\s*"?sep=(.)"?[^\w\n]*$', re.IGNORECASE | re.MULTILINE)
_FENCED = re.compile(r"^```[^\n]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_QUOTED_WORDS = re.compile(r'(?<!\S)"[^"]*"(?!\S)')
_SPACED_CELLS = re.compile(r"\S  +\S|\d\.\d* -?\d+\.")  # what no single cell between tabs holds
# Many cells that are quoted as RFC 4180 asks, then one that may not be. S is the separator.
_CELLS = r'((?:(?:"[^"\n]*(?:""[^"\n]*)*"|[^"S\n]*)[S\n]){0,999}) *(?:"((?:[^"]+|"")*)("?))?([^S\n]*)'
# At a cell's start: one in double quotes, a run of plain ones in single quotes, or any other in those. That
# may hold an apostrophe, but none at its line's next cell, so that 't Hooft swallows nothing.
_SINGLY_QUOTED = (
    r"""(?<![^S\n])( *)(?:"(?:[^"]++|"")*+"|((?:'[^'"\\\n]*+'[S\n]){1,999})"""
    r"""|'((?:[^'\nS]|S(?! *'[^S\n])|''|(?<=\\)'|(?<=\w)'(?=\w))*)'(?= *(?:[S\n]|\Z)))"""
)


@dataclass(frozen=True)
class Lines:
    """`data` has a line per row. `numbers` has its place in the file, and `filled` if it has text."""

    source: str
    data: bytes
    separator: str
    width: int
    numbers: np.ndarray
    filled: np.ndarray

    def read(
        self, below: int = 0, rows: int | None = None, types: Mapping[int, type[pl.DataType]] = {}
    ) -> Table:
        """Cells are text, but for the columns in `types` that prove to hold nothing but that type."""
        start = int(self.numbers.searchsorted(below, side="right"))
        kept = self.filled[start:][:rows]
        cells = pl.read_csv(
            self.data,
            has_header=False,
            separator=self.separator,
            skip_lines=start,
            n_rows=rows,
            schema={str(i): types.get(i, pl.String) for i in range(self.width)},
            ignore_errors=True,
            empty_string_is_null=False,
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
        table = Table(self.source, cells, self.numbers[start:][:rows]).only(kept)
        proven = {i: kind for i, kind in types.items() if is_parsed(table.cells.to_series(i))}
        if len(proven) == len(types):
            return table
        del table, cells
        return self.read(below, rows, proven)

    def wordy(self) -> "Lines":
        """Those in which no cell starts like a number."""
        number = rf'(^|{pl.escape_regex(self.separator)})[ "]*[-+.]*\d'
        found = pl.scan_lines(self.data, row_index_name="index").filter(~pl.nth(1).str.contains(number))
        places, texts = found.collect()
        data = "".join(f"{text}\n" for text in texts).encode()
        return replace(self, data=data, numbers=self.numbers[places], filled=self.filled[places])

    def without(self, numbers: np.ndarray) -> "Lines":
        return replace(self, filled=self.filled & ~np.isin(self.numbers, numbers))


def split_lines(text: str, source: str) -> Lines:
    if "```" in text and (fenced := _FENCED.search(text)):
        text = "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]
    if declared := _SEPARATOR_LINE.match(text):
        text = "\n" * declared[0].count("\n") + text[declared.end() :]
    separator = declared[1] if declared else _separator(text)
    if not separator.isascii():  # Polars takes one byte
        text, separator = text.replace(separator, "\x1f"), "\x1f"
    text = text.replace("\t", " ") if separator == " " else text
    while separator == " " and (aligned := text.replace("  ", " ").replace("\n ", "\n").lstrip(" ")) != text:
        text = aligned
    text = _doubly_quoted(text, separator)
    # Line 0 keeps Polars from taking a header such as x^2 for the start of a compressed file.
    data = b"\n" + (_strictly_quoted(text, separator, source) if '"' in text else text).encode()
    line = pl.first().str
    counts = (line.count_matches(mark, literal=True).alias(mark) + 1 for mark in (separator, "\r"))
    sizes = pl.scan_lines(data).select(*counts, line.len_bytes()).collect()
    widths, spans, lengths = (column.to_numpy() for column in sizes)
    # Every row gets as many cells as the widest, but one long title must not widen a million rows.
    usual = int(widths.sum() / max(1, np.count_nonzero(widths > 1)))
    width = min(widths.max(), max(2 * usual, 10**7 // len(widths)))
    return Lines(
        source, data, separator, width, np.cumsum(spans, dtype=spans.dtype) - spans, lengths >= widths
    )


def _separator(text: str) -> str:
    """The one that gives the most rows of one width. Spaces do where nothing else does, or beside tabs."""
    lines = [
        _QUOTED_WORDS.sub('""', line) for line in [*filter(str.strip, text[:2_000_000].split("\n"))][:200]
    ]

    def agreeing_rows(separator: str) -> int:
        rows = [" ".join(line.split()) for line in lines] if separator == " " else lines
        rows = [_doubly_quoted(row, separator) for row in rows]
        try:
            widths = Counter(map(len, csv.reader(rows, delimiter=separator, skipinitialspace=True)))
        except csv.Error:
            return 0
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=agreeing_rows)
    aligned = best == "\t" and 2 * sum(bool(_SPACED_CELLS.search(line)) for line in lines) > len(lines)
    to_beat = agreeing_rows(best) - 1 if aligned else 3 * agreeing_rows(best)
    return " " if agreeing_rows(" ") > max(0, to_beat) else best


def _doubly_quoted(text: str, separator: str) -> str:
    """Turns the cells that begin and end with a single quote into cells in double quotes."""

    def requoted(found: re.Match[str]) -> str:
        spaces, run, cell = found.groups()
        if run:
            return spaces + run.replace("'", '"')
        if cell is None:
            return found[0]
        return spaces + '"' + re.sub(r"[\\']'", "'", cell).replace('"', '""') + '"'

    return re.sub(_SINGLY_QUOTED.replace("S", re.escape(separator)), requoted, text) if "'" in text else text


def _strictly_quoted(text: str, separator: str, source: str) -> str:
    """Polars allows no space beside a quoted cell, and no 5" nail. A line break in a cell becomes a CR."""

    def requoted(found: re.Match[str]) -> str:
        strict, quoted, closed, rest = found.groups("")
        if "\n" in quoted and (not closed or len(quoted) > csv.field_size_limit()):
            line = 1 + text.count("\n", 0, found.end(1))
            raise InputError(f"{source}, row {line}: a quotation mark is never closed")
        cell = quoted.replace("\n", "\r") + rest.replace('"', '""')
        return f'{strict}"{cell}"' if cell else strict

    return re.sub(_CELLS.replace("S", re.escape(separator)), requoted, text)
