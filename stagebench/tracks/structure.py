"""Finds the columns of a table that tell whose a row is, and when it was taken.

Where the user has named none, it takes one that can mean nothing else, and otherwise asks.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from stagebench.tables.cells import MISSING_TEXT, is_number, numbers_the_rows
from stagebench.tables.located import Table, listed
from stagebench_kernels.errors import InputError

from .copies import row_hashes
from .dates import holds_dates, read_dates
from .selection import FEW_CATEGORIES, Selection

# These match a name's words, in lower case with a space between them.
_SUBJECTS = (
    "subject|subj|patient|participant|person|individual|volunteer|respondent|user|customer|client|speaker|"
    "writer|author|student|player|employee|donor|animal|mouse|rat|session|recording"
)
_SUBJECT = re.compile(rf"id|pid|{_SUBJECTS}|(.* )?({_SUBJECTS}) ?(id|nbr|no|nr|num|number|#|code|key|name)")
_IDENTIFIER = re.compile(r"(.* )?(id|uid|uuid|guid|identifier)|id .*|groups?|index|idx|row|no|nr|#")
_DATE = re.compile(r"(.* )?(date|date ?time|time ?stamp)")
_PERIOD = re.compile(r"(.* )?time|year|month|week|day")
_NO_TIME_OF_A_ROW = re.compile(r"birth|\b(born|dob)\b")
_FEWEST_SUBJECTS, _FEWEST_TIMES = 4, 5
_EARLIEST_DATE = 1000  # as a number; a smaller one is a day of the month, or a duration


def name_suggests_a_role(name: str) -> bool:
    return any(pattern.fullmatch(_words(name)) for pattern in (_SUBJECT, _IDENTIFIER, _DATE, _PERIOD))


def with_roles(table: Table, chosen: Selection) -> tuple[Selection, list[str]]:
    """Fills in `group` and `time`, and leaves the rows' own ids out of the features. Returns notes too.

    A column that is left out counts as well: without its id, a subject's other columns still give it away.
    """
    free = [name for name in table.columns if name not in chosen.named]
    ids = {name: count for name in free if (count := _count_of_ids(name, table[name]))}
    subjects = [name for name in ids if ids[name] < len(_known(table[name])) and chosen.group is None]
    dates = [name for name in free if chosen.time is None and _holds_times(table, name, chosen)]
    dates = [name for name in dates if name in chosen.features] or (
        [] if chosen.group or chosen.ordered else dates
    )
    notes = []
    if subjects:
        name = next((name for name in subjects if name in chosen.features), subjects[0])
        if name in chosen.features or len(subjects) > 1 or dates or chosen.time or chosen.ordered:
            raise _question_of_subjects(table.source, name, ids[name], len(table))
        chosen = replace(chosen, group=name)
        notes.append(
            f"rows with the same {name!r} share their split; if they are unrelated, pass group=False"
        )
    if len(dates) > 1 or (dates and chosen.group):
        raise InputError(
            f"{table.source} has times in {listed(dates)}. Pass time={dates[0]!r} to test on later rows than "
            f"those trained on, or else time=False; leave other dates out with ignore="
        )
    if dates:
        chosen = replace(chosen, time=dates[0], features=[n for n in chosen.features if n != dates[0]])
        notes.append(
            f"the rows are split by the time in {dates[0]!r}, the latest for the test; to shuffle them, pass "
            f"time=False"
        )
    for name, count in ids.items():
        if count == len(table) and name in chosen.features and len(chosen.features) > 1:
            chosen = replace(chosen, features=[other for other in chosen.features if other != name])
            notes.append(f"{name!r} only names the rows, and is left out; to keep it, name it in features=")
    return chosen.checked(), [f"{table.source}: {note}" for note in notes]


def role_values(table: Table, chosen: Selection) -> dict[str, np.ndarray]:
    """For the group and the time, each row's place among the column's different values, or NaN."""
    values = {}
    for name in filter(None, (chosen.group, chosen.time)):
        if name not in table.columns:
            raise InputError(f"{table.source}: {name!r} must have one value for each row")
        cells = _with_nulls(table[name])
        if cells.dtype == pl.String and cells.count():
            if is_number(cells.drop_nulls()).all():  # so that 007 is 7, and 10 comes after 9
                cells = pl.Series(table.numbers(name, gaps=True)[0], nan_to_null=True)
            elif name == chosen.time:
                cells = pl.Series(read_dates(table, name, cells), nan_to_null=True)
            else:
                cells = cells.str.to_lowercase()
        values[name] = cells.rank("dense").cast(pl.Float64).to_numpy()
    return values


def check_features(
    source: str,
    columns: Mapping[str, np.ndarray],
    texts: Collection[str],
    chosen: Selection,
    x: np.ndarray,
    y: np.ndarray,
) -> None:
    """Asks about a feature whose values, whatever its name, are those of an id. Texts come as numbers."""
    if y.size > len(y):
        return
    target = np.unique(y.ravel(), return_inverse=True)[1] if y.dtype.kind == "U" else y.ravel()
    distinct = None
    for name in chosen.features:
        column = columns[name]
        if name in chosen.named or column.ndim > 1 or column[0] % 1 or column[-1] % 1:
            continue
        if len(chosen.features) > 1 and column[0] in (0, 1) and numbers_the_rows(column) and _is_sorted(y):
            raise InputError(
                f"{source}: {name!r} numbers the rows, which are sorted by their target, and so gives it "
                f"away. Pass ignore=[{name!r}], or time={name!r} for a series; if it is a measurement, name "
                f"it in features="
            )
        if chosen.group is None and _acts_as_subjects(column, target, name in texts):
            if distinct is None:  # copies of rows make any column look so
                distinct = np.sort(np.unique(row_hashes(x), return_index=True)[1])
            if _acts_as_subjects(column[distinct], target[distinct], name in texts):
                raise _question_of_subjects(source, name, len(np.unique(column)), len(column))


def check_frame(columns: Mapping[str, np.ndarray]) -> None:
    """Asks about a data frame's column of subjects' ids."""
    for name, column in columns.items():
        if 0 < (count := _count_of_ids(name, pl.Series(column))) < len(column):
            raise InputError(
                f"{_looks_like_subjects(name, count, len(column))} Move it from x to groups=. "
                f"If it is a feature, pass groups=False"
            )


def _looks_like_subjects(name: str, count: int, rows: int) -> str:
    return (
        f"{name!r} looks like a subject's id, with {count:,} values in {rows:,} rows. A model that is tested "
        f"on the subjects that it trained on can score by recognising them."
    )


def _question_of_subjects(source: str, name: str, count: int, rows: int) -> InputError:
    return InputError(
        f"{source}: {_looks_like_subjects(name, count, rows)} Pass group={name!r} to keep each in one split. "
        f"If it is a feature, name it in features= or categories=, or pass group=False"
    )


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#", name)).lower()


def _with_nulls(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        return cells.set(cells.str.contains(MISSING_TEXT), None)
    return cells.fill_nan(None) if cells.dtype.is_float() else cells


def _known(cells: pl.Series) -> pl.Series:
    return _with_nulls(cells).drop_nulls()


def _count_of_ids(name: str, cells: pl.Series) -> int:
    """How many different ids a column holds, if it is named like one, and they are no few categories."""
    words = _words(name)
    if not (is_subject := _SUBJECT.fullmatch(words)) and not _IDENTIFIER.fullmatch(words):
        return 0
    values = _known(cells).unique().cast(pl.String)
    if values.str.contains(r"^-?\d*[.,]\d*[1-9]").any():  # measurements
        return 0
    # A school's subjects, or kinds of animal, are words.
    fewest = _FEWEST_SUBJECTS if is_subject and values.str.contains(r"\d").all() else FEW_CATEGORIES + 1
    return len(values) if len(values) >= fewest else 0


def _holds_times(table: Table, name: str, chosen: Selection) -> bool:
    """Dates, numbers under a date's name, or a period that rises from row to row."""
    cells, words = table[name], _words(name)
    if _NO_TIME_OF_A_ROW.search(words):
        return False
    if cells.dtype == pl.String and table.number_share[name] < 0.5:
        return holds_dates(cells) and cells.n_unique() >= _FEWEST_TIMES
    if not (_DATE.fullmatch(words) or _PERIOD.fullmatch(words)) or list(chosen.features) == [name]:
        return False
    numbers = cells.cast(pl.Float64, strict=False).drop_nulls().drop_nans().to_numpy()
    if len(np.unique(numbers)) < _FEWEST_TIMES:
        return False
    return bool((np.diff(numbers) > 0).all() or (_DATE.fullmatch(words) and numbers.min() >= _EARLIEST_DATE))


def _acts_as_subjects(column: np.ndarray, target: np.ndarray, is_text: bool) -> bool:
    """Many values that repeat, and are either counted up block by block, or each have one target."""
    if not is_text and column[0] in (0, 1) and FEW_CATEGORIES < column[-1] <= len(column) / 2:
        steps = np.diff(column.astype(float))
        if ((steps == 0) | (steps == 1)).all():
            return True
    if np.ptp(target[column == column[0]].astype(float)):  # a quick way out for most columns
        return False
    _, firsts, own, counts = np.unique(column, return_index=True, return_inverse=True, return_counts=True)
    if not FEW_CATEGORIES < len(firsts) <= len(column) / 2 or (target != target[firsts][own]).any():
        return False
    # A target that is a function of a measurement rises and falls with it. One of an id jumps about.
    jumps = np.diff(target[firsts[counts > 1]].astype(float))
    turns = np.count_nonzero(np.diff(np.sign(jumps[jumps != 0])))
    return bool(jumps.any() if is_text else turns >= len(firsts) / 8)


def _is_sorted(y: np.ndarray) -> bool:
    """By size, or class after class."""
    y = y.ravel()
    values, places = np.unique(y, return_inverse=True)
    steps = np.diff(places)
    in_blocks = np.count_nonzero(steps) == len(values) - 1 and len(values) <= len(y) / 2
    return bool(in_blocks or (steps >= 0).all() or (steps <= 0).all())
