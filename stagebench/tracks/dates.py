"""Reads a column of dates, with or without a time of day, into numbers that sort as they do."""

import datetime
import re

import numpy as np
import polars as pl

from stagebench.tables.located import Table
from stagebench_kernels.errors import InputError

_CLOCK = (
    r"(?i)[T ,]+(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))? ?(?<half>[AP]M)?"
    r" ?(?:Z|UTC|GMT)?(?:(?<sign>[+-])(?<zone>\d\d):?(?<zone_minute>\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
# Of a date's numbers and its month's first three letters, with a space between them.
_FORMS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%Y %b", "%b %Y", "%b %y", "%Y q %m"),  # a quarter sorts as a month does
)
_SAMPLE = 50
_LONGEST_SPAN = 90 * 365  # days; with two digits for a year, 1968 is read as 2068
_DAY = 86_400 * 10**6  # microseconds


def holds_dates(cells: pl.Series) -> bool:
    sample = cells.gather_every(1 + len(cells) // _SAMPLE).str.replace(_CLOCK, "")
    dates = sum(any(_day(cell, form) for form in _FORMS) for cell in sample)
    return 2 * dates > len(sample)


def read_dates(table: Table, name: str, cells: pl.Series) -> np.ndarray:
    """Each row's place among the column's different times, or NaN where `cells` has a null."""
    days = cells.str.replace(_CLOCK, "")
    texts = days.drop_nulls().unique(maintain_order=True)
    readings, longest = [], 0
    for form in _FORMS:
        read: list[int] = []
        for text in texts:
            if not (day := _day(text, form)):
                break
            read.append(day)
        longest = max(longest, len(read))
        if len(read) == len(texts):
            readings.append((np.array(read), "%y" in form and max(read) - min(read) > _LONGEST_SPAN))
    advice = "write the dates as 2024-01-31, or pass time=False if the rows' times do not matter"
    if not readings:
        row = days.index_of(texts[longest]) or 0
        raise InputError(
            f"{table.where(row, name)}: {cells[row][:60]!r} is no date like the others; {advice}"
        )
    read_first = readings[0][0]
    for other, wraps in readings:
        if wraps or not np.array_equal(read_first.argsort(kind="stable"), other.argsort(kind="stable")):
            raise InputError(
                f"{table.source}, column {name!r}: dates such as {texts[0]!r} can be read in two ways, which "
                f"order the rows differently; {advice}"
            )
    moments = days.replace_strict(texts, read_first * _DAY, default=None) + _microseconds(cells)
    return moments.rank("dense").cast(pl.Float64).to_numpy()


def _day(text: str, form: str) -> int | None:
    """Days since the year 1."""
    if form == "%y %m %d" and "-" not in text:  # 24/01/31 is rare, and would make 31/01/24 ambiguous
        return None
    words = re.findall(r"\d+|[^\W\d]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", _WEEKDAY.sub("", text.lower())))
    if len(words) != 1 + form.count(" "):
        return None
    spelled = " ".join(word if word.isdigit() else word[:3] for word in words)
    try:
        return datetime.datetime.strptime(spelled, form).toordinal()
    except ValueError:
        return None


def _microseconds(cells: pl.Series) -> pl.Series:
    """Since midnight in UTC, where the cell names its zone."""
    hour, minute, second, zone, zone_minute = (
        pl.col(part).cast(pl.Float64).fill_null(0)
        for part in ("hour", "minute", "second", "zone", "zone_minute")
    )
    half = pl.col("half").str.to_uppercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "PM"))
    offset = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (60 * zone + zone_minute)
    seconds = 60 * (60 * hour + minute - offset) + second
    clock = cells.str.extract_groups(_CLOCK).struct.unnest()
    return clock.select((10**6 * seconds).round().cast(pl.Int64)).to_series()
