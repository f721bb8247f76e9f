"""Parquet files and workbooks. Their cells become the text that a CSV of them would hold.

Only cells that are stored as text show a decimal mark, and the numbers are then spelled with it.
"""

import io
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
import polars.selectors as cs
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from stagebench_kernels.errors import InputError

from .cells import cleaned, decimal_mark, folded, is_parsed
from .decoding import check_size
from .located import Table, by_name, listed, with_names


def read_parquet(raw: bytes, source: str, decimal: str | None, may_parse: Callable[[str], bool]) -> Table:
    try:
        stored = pl.scan_parquet(raw).drop(cs.starts_with("__index_level_"))  # an unnamed index of pandas
        check_size(stored.select(pl.len()).collect().item() * len(stored.collect_schema()), source)
        frame = with_names(stored.collect(), stored.collect_schema())
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"cannot read {source} as Parquet: {error}".splitlines()[0]) from None
    cells = frame.drop(unread := cs.nested() | cs.binary() | cs.duration())
    if cells.is_empty():
        raise InputError(f"{source} has no rows with a value in them")
    left_out = by_name(frame.select(unread))
    notes = [f"{source}: left out, as neither numbers nor text: {listed(left_out)}"] if left_out else []
    decimal = decimal or decimal_mark(cells.select(cs.string(include_categorical=True).cast(pl.String)))
    # The digits of a 32-bit 0.1 make another 64-bit number than its bits do.
    exact = by_name(cells.select(cs.by_dtype(pl.Float64) | cs.integer() - cs.by_dtype(pl.Int128, pl.UInt128)))
    spelled = ~cs.by_name([own.name for name, own in exact.items() if may_parse(name) and is_parsed(own)])
    if decimal == ",":
        numbers = (spelled & cs.numeric()).cast(pl.String)
        cells = cells.with_columns(numbers.str.replace(".", ",", literal=True))
    cells = cells.with_columns(spelled.cast(pl.String).fill_null(""))
    return Table(source, cleaned(cells), np.arange(len(cells)) + 1, decimal, notes)


def read_workbook(raw: bytes, source: str, expected: Sequence[str], decimal: str | None) -> Table:
    """Every row of the first visible sheet that has the expected names, or else of the first with cells."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        sheets = [book.get_sheet_by_name(s.name) for s in book.sheets_metadata if (s.typ, s.visible) == shown]
    except CalamineError as error:
        raise InputError(f"{source} is an archive, but no readable Excel workbook: {error}") from None
    if not (sheets := [sheet for sheet in sheets if sheet.height]):
        raise InputError(f"{source} has no rows with a value in them")
    check_size(sum(sheet.height * sheet.width for sheet in sheets), source)
    wanted = set(map(folded, expected))
    sheet = max(
        sheets, key=lambda s: any(wanted <= {folded(str(c)) for c in r} for r in s.to_python(nrows=200))
    )
    others = [other.name for other in sheets if other is not sheet]
    notes = [f"{source}: read the sheet {sheet.name!r}, and left out {listed(others)}"] if others else []
    rows, (first, _) = sheet.to_python(), sheet.start or (0, 0)
    texts = [cell for row in rows for cell in row if isinstance(cell, str)]
    decimal = decimal or decimal_mark(cleaned(pl.DataFrame({"texts": texts}, {"texts": pl.String})))

    def text(cell: object) -> str:
        is_number = isinstance(cell, float)
        return str(cell).removesuffix(".0").replace(".", decimal or ".") if is_number else str(cell)

    cells = pl.DataFrame([list(map(text, column)) for column in zip(*rows, strict=True)], orient="col")
    return Table(source, cells, np.arange(len(rows)) + first + 1, decimal, notes)
