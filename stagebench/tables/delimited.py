"""Finds the separator, the header and the data rows of a CSV or TSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from stagebench_kernels.errors import InputError

from .numbers import decimal_mark, is_number
from .table import Table, clean, folded

_SEPARATORS = "\t;|, "  # a tie goes to the earlier: 1,5;2,5 has two cells
_SAMPLED_ROWS = 200
_SEPARATOR_LINE = re.compile(r'\A\s*"?sep=(.)"?[^\w\n]*$', re.IGNORECASE | re.MULTILINE)
_FENCED = re.compile(r"^```[^\n]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_RULE = re.compile(r":?[-=]{3,}:?|:-+:?|-+:|")  # a cell of the line under a Markdown header
_UNIT = re.compile(r"\(.*\)|\[.*\]|")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|avg|median|std|stdev|sd):?", re.IGNORECASE)
_ROW_INDEX = ("", "Unnamed: 0")  # what pandas and R call their first column


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""


def read_delimited(text: str, source: str, expected: Sequence[str], decimal: str | None) -> Table:
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark is '.' or ',', not {decimal!r}")
    if fenced := _FENCED.search(text):
        text = "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]
    if declared := _SEPARATOR_LINE.match(text):
        text = "\n" * declared[0].count("\n") + text[declared.end() :]
    rows = list(_rows(text, declared[1] if declared else _separator(text), source))
    if not rows:
        raise InputError(f"{source} has no rows with a value in them")
    start = _header_position(rows, expected, source)
    header = rows[start]
    body, notes = _data_rows(header, rows[start + 1 :], source)
    if not body:
        raise InputError(f"{source} has no rows below its header (row {header.line})")
    columns = _columns(header, body, source)
    decimal = decimal or decimal_mark(cell for cells in zip(*columns.values(), strict=True) for cell in cells)
    return Table(source, columns, [row.line for row in body], decimal, tuple(notes))


def _rows(text: str, separator: str, source: str) -> Iterator[_Row]:
    """Those that hold something."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = [clean(cell) for cell in raw]
            if reader.line_num > line and raw and raw[-1].count("\n") and text.endswith(raw[-1]):
                raise csv.Error("a quotation mark is never closed")
            if not all(map(_RULE.fullmatch, cells)):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, row {line}: {error}") from None


def _separator(text: str) -> str:
    """The one that gives the most rows of one width. Spaces separate only where nothing else does."""
    lines = list(islice(filter(str.strip, io.StringIO(text)), _SAMPLED_ROWS))

    def agreeing_rows(separator: str) -> int:
        try:
            widths = Counter(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        except csv.Error:
            return 0
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS[:-1], key=agreeing_rows)
    return " " if agreeing_rows(" ") > 3 * agreeing_rows(best) else best


def _header_position(rows: list[_Row], expected: Sequence[str], source: str) -> int:
    """The row that has the expected names; else the first full row of names in the block above the data."""
    sample = rows[:_SAMPLED_ROWS]
    lower = sample[len(sample) // 2 :]
    width = max((len(row.cells) for row in lower), default=0)
    used = [i for i in range(width) if 2 * sum(bool(row.cell(i)) for row in lower) > len(lower)]
    numeric = [i for i in used if 2 * sum(is_number(row.cell(i)) for row in lower) >= len(lower)]

    def is_data(row: _Row) -> bool:
        return bool(numeric) and all(is_number(row.cell(i)) for i in numeric)

    def is_full(row: _Row) -> bool:
        names = [row.cell(i) for i in used if i > 0 or row.cell(0)]
        return all(names) and len(set(names)) == len(names) and (len(names) > 1 or len(used) == 1)

    named = [i for i in _rows_with_names(sample, expected) if i == 0 or not is_data(sample[i])]
    above = sample[: next((i for i, row in enumerate(sample) if is_data(row)), len(sample))]
    candidates = [i for i in named if is_full(sample[i])][:1]
    candidates = candidates or [i for i, row in enumerate(above) if is_full(row)]
    if not candidates and not above:
        raise InputError(f"{source} needs a header row that names its columns")
    if len(above) < len(sample):
        gaps = [i for i in candidates if i > 0 and rows[i].line > rows[i - 1].line + 1]
        candidates = [i for i in gaps if not any(map(is_number, rows[i].cells))][-1:] or candidates
    return candidates[0] if candidates else named[0] if named else len(above) - 1 if numeric else 0


def _rows_with_names(rows: list[_Row], names: Sequence[str]) -> list[int]:
    """Their positions. None at all if different rows have them: they are then values, as arms can be."""
    wanted = set(map(folded, names))
    found = [i for i, row in enumerate(rows) if wanted and wanted <= set(map(folded, _names(row)))]
    return found if len({tuple(rows[i].cells) for i in found}) == 1 else []


def _names(header: _Row) -> list[str]:
    """NumPy writes its header as a comment."""
    return [header.cells[0].removeprefix("# "), *header.cells[1:]]


def _data_rows(header: _Row, rows: list[_Row], source: str) -> tuple[list[_Row], list[str]]:
    """Leaves out comments, repeats of the header, a row of units and closing summaries."""
    rows = [
        row
        for row in rows
        if row.cells != header.cells
        and not (row.cells[0].startswith("# ") and not any(map(is_number, row.cells)))
    ]
    notes = []
    if rows and all(map(_UNIT.fullmatch, rows[0].cells)):
        notes.append(f"{source}, row {rows.pop(0).line}: left out as a row of units")
    while len(rows) > 1:
        position, label = next((i, cell) for i, cell in enumerate(rows[-1].cells) if cell)
        if not _SUMMARY.fullmatch(label) or any(row.cell(position) == label for row in rows[:-1]):
            break
        notes.append(f"{source}, row {rows.pop().line}: left out as a summary ({label})")
    return rows, notes


def _columns(header: _Row, body: list[_Row], source: str) -> dict[str, list[str]]:
    names = _names(header)
    for row in body:
        if any(row.cells[len(names) :]):
            raise InputError(
                f"{source}, row {row.line}: {len(row.cells)} cells, but the header (row {header.line}) has "
                f"{len(names)}; a value with the separator in it needs quotation marks"
            )
    columns: dict[str, list[str]] = {}
    for position, name in enumerate(names):
        cells = [row.cell(position) for row in body]
        if (position == 0 and name in _ROW_INDEX) or not (name or any(cells)):
            continue
        if not name:
            raise InputError(f"{source}, row {header.line}: column {position + 1} has values but no name")
        if name in columns:
            raise InputError(f"{source}, row {header.line}: two columns are named {name!r}")
        columns[name] = cells
    return columns
