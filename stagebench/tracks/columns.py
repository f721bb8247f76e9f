"""Turns the columns of a user's table, or the arrays of an NPZ file, into inputs and targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike

import numpy as np
import polars as pl

from stagebench.tables.cells import MISSING_TEXT, folded
from stagebench.tables.located import Table, frame_of
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

from .dates import holds_dates
from .missing import usable_rows
from .npz import npz_names, read_npz
from .selection import FEW_CATEGORIES, Selection
from .splitting import as_array
from .structure import check_features, name_suggests_a_role, role_values, with_roles

_MOST_CATEGORIES = 1000
_DATE_OR_AMOUNT = r"^([^\w\s]?\s?\d[\d.,]*\s?\D{0,8}|\d{1,4}(-\w{1,9}-|/\w{1,9}/|\.\w{1,9}\.| \w{1,9} )\d.*)$"

Arrays = dict[str, np.ndarray]  # by the name of a column


@dataclass(frozen=True)
class Encoded:
    """`names` has one for each column of x, and `categories` the one-hot columns of each feature of text."""

    x: np.ndarray
    y: np.ndarray
    names: list[str]
    categories: dict[str, slice]
    notes: list[str]
    groups: np.ndarray | None
    times: np.ndarray | None

    @property
    def one_hot(self) -> np.ndarray | None:
        return np.isin(range(len(self.names)), np.r_[*self.categories.values()]) if self.categories else None


def encode_table(
    path: str | PathLike[str],
    given: Selection,
    task: str | None,
    decimal: str | None,
    missing: str,
    header: Sequence[str] | None,
) -> Encoded:
    labels = set(map(folded, given.categories))
    table = read_table(path, given.targets, decimal, lambda name: folded(name) not in labels, header)
    chosen, notes = with_roles(table, given.among(table.columns, f"{path} has no column"))
    values, levels = _values(table, chosen, task)
    values |= role_values(table, chosen)
    needed, notes = [*chosen.targets, *chosen.roles], table.notes + notes
    values, remarks = usable_rows(table.source, values, needed, missing, partial(_gap, table, chosen))
    del table  # its text is larger than all that follows
    values |= {name: values[name].astype(float) for name in chosen.targets}
    return _encoded(str(path), values, levels, chosen, notes + remarks)


def encode_npz(path: str | PathLike[str], given: Selection, missing: str) -> Encoded:
    names = npz_names(path)
    chosen, values, levels = given.among(names, f"{path} has no array"), {}, {}
    used = {*chosen.features, *chosen.targets, *chosen.roles}
    is_open = None in (chosen.group, chosen.time)
    arrays = read_npz(
        path, [name for name in names if name in used or (is_open and name_suggests_a_role(name))]
    )
    table = _table_of(str(path), arrays, arrays[chosen.targets[0]].shape[:1])
    chosen, notes = with_roles(table, chosen)
    for name in (*chosen.features, *chosen.targets):
        values[name] = array = as_array(f"{path}: {name}", arrays[name], gaps=name not in chosen.categories)
        if name in chosen.categories or array.dtype.kind == "U":
            levels[name], values[name] = np.unique(np.asarray(array, str), return_inverse=True)
    if len(set(map(len, values.values()))) > 1:
        rows = ", ".join(f"{name} {len(array)}" for name, array in values.items())
        raise InputError(f"the arrays of {path} differ in their number of rows: {rows}")
    values, remarks = usable_rows(
        str(path),
        values | role_values(table, chosen),
        [*chosen.targets, *chosen.roles],
        missing,
        lambda row, name: f"{path}: {name}[{row}] has a NaN",
    )
    return _encoded(str(path), values, levels, chosen, notes + remarks)


def _table_of(source: str, arrays: Arrays, rows: tuple[int, ...]) -> Table:
    """Of the arrays that have one value for each row."""
    columns = {
        name: pl.Series(array.ravel() if array.dtype.kind in "iuf" else array.ravel().astype(str))
        for name, array in arrays.items()
        if array.shape in (rows, (*rows, 1)) and array.dtype.kind in "biufUSM"
    }
    return Table(source, frame_of(columns), np.arange(*rows or [0]))


def _values(table: Table, chosen: Selection, task: str | None) -> tuple[Arrays, Arrays]:
    """The targets and then the features as numbers, with NaN for a gap, and the levels of each category."""
    values, levels = {}, {}
    names = [*chosen.targets, *chosen.features]
    for name in names:
        role = task if name in chosen.targets else None
        if (cells := table[name]).dtype != pl.String:
            values[name] = (cells.shrink_dtype() if cells.dtype.is_integer() else cells).to_numpy()
        elif role != "regression" and name in chosen.categories:
            levels[name], values[name] = _coded(cells.set(cells == "", None))
        elif role != "regression" and table.number_share[name] < (1 if role == "classification" else 0.5):
            levels[name], values[name] = _coded(_likely_categories(table, name, role == "classification"))
    if numeric := [name for name in names if name not in values]:
        values.update(zip(numeric, table.numbers(*numeric, gaps=True), strict=True))
    return {name: values[name] for name in names}, levels


def _gap(table: Table, chosen: Selection, row: int, name: str) -> str:
    if name in chosen.roles:
        option = "group" if name == chosen.group else "time"
        return f"{table.where(row, name)}: the row's {option} is missing (to do without, pass {option}=False)"
    cell = table[name][row]
    marker = f"{cell!r} marks a missing value (if it is a category, pass categories=[{name!r}])"
    return f"{table.where(row, name)}: {marker if cell else 'the value is missing'}"


def _likely_categories(table: Table, name: str, certain: bool) -> pl.Series:
    """Refuses text that is unlikely to be a category, since one-hot columns of it would train silently."""
    cells = table[name]
    levels = cells.unique(maintain_order=True)
    if (marks := levels.str.contains(MISSING_TEXT)).any():
        cells, levels = cells.set(cells.is_in(levels.filter(marks).implode()), None), levels.filter(~marks)
    advice = f"if these are categories, pass categories=[{name!r}]"

    def refusal(cell: str, fault: str) -> InputError:
        return InputError(f"{table.where(cells.index_of(cell) or 0, name)}: {cell!r} {fault}; {advice}")

    spellings: dict[str, str] = {}
    for cell in levels if certain else levels.head(_MOST_CATEGORIES):
        if (other := spellings.setdefault(folded(cell), cell)) != cell and len(cell) > 1:
            raise refusal(cell, f"is also spelled {other!r}")
    if not certain:
        advice += f", or leave the column out with ignore=[{name!r}]"
        if 2 * len(amounts := levels.filter(levels.str.contains(_DATE_OR_AMOUNT))) > len(levels):
            advice += f"; to split by it, pass time={name!r}" * holds_dates(cells.drop_nulls())
            raise refusal(amounts[0], "is not a plain number")
        if len(levels) > min(_MOST_CATEGORIES, max(FEW_CATEGORIES, cells.count() // 2)):
            raise InputError(
                f"{table.source}, column {name!r}: {len(levels)} different texts in {len(cells)} rows, "
                f"such as {levels[0][:60]!r}, look like names; {advice}"
                + f"; if they are subjects, pass group={name!r}"
                * (len(levels) < cells.count())
            )
    return cells


def _coded(cells: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """The different texts in order, and each row's number among them, or NaN."""
    levels = cells.drop_nulls().unique().sort()
    return np.array(levels.to_list()), cells.cast(pl.Enum(levels)).to_physical().to_numpy()


def _encoded(source: str, values: Arrays, levels: Arrays, chosen: Selection, notes: list[str]) -> Encoded:
    """A category's values are places in its `levels`."""
    y = _targets({n: levels[n][values[n].astype(int)] if n in levels else values[n] for n in chosen.targets})
    x, names, categories = _features(values, levels, chosen)
    check_features(source, values, levels, chosen, x, y)
    groups, times = (values[role] if role else None for role in (chosen.group, chosen.time))
    return Encoded(x, y, names, categories, notes, groups, times)


def _features(
    values: Arrays, levels: Arrays, chosen: Selection
) -> tuple[np.ndarray, list[str], dict[str, slice]]:
    """One array of features alone keeps its shape."""
    blocks, names, categories = [], list[str](), {}
    for name in chosen.features:
        block = values[name].reshape(len(values[name]), -1)
        if name in levels:
            if block.shape[1] > 1:
                raise InputError(f"{name!r} holds categories, so it must have one value per row")
            gaps = np.isnan(block)
            used = np.unique(block[~gaps]).astype(int)  # a dropped row may have been a level's last
            block = np.where(gaps, np.float32("nan"), block == used) if gaps.any() else block == used
            categories[name] = slice(len(names), len(names) + len(used))
            names += [f"{name}={level}" for level in levels[name][used]]
        elif len(chosen.features) == 1 and values[name].ndim > 1:
            return np.ascontiguousarray(values[name]), [name], {}
        else:
            names += [name] if block.shape[1] == 1 else [f"{name}[{i}]" for i in range(block.shape[1])]
        blocks.append(block)
    exact = np.result_type(np.float32, *{block.dtype for block in blocks})  # pixels need half the room
    return np.hstack(blocks, dtype=exact), names, categories


def _targets(targets: Arrays) -> np.ndarray:
    if len(targets) == 1:
        return next(iter(targets.values()))
    for name, values in targets.items():
        if values.dtype.kind == "U":
            raise InputError(f"several targets must all be numbers, but {name!r} holds labels")
    return np.hstack([values.reshape(len(values), -1) for values in targets.values()], dtype=np.float64)
