"""Turns the columns of a user's table, or the arrays of an NPZ file, into inputs and targets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike

import numpy as np
import polars as pl

from stagebench.tables.cells import MISSING_TEXT, folded, numbers_the_rows
from stagebench.tables.located import Table, choose
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

from .missing import usable_rows
from .npz import npz_names, read_npz
from .splitting import as_array

_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_DATE_OR_AMOUNT = r"^([^\w\s]?\s?\d[\d.,]*\s?\D{0,8}|\d{1,4}(-\w{1,9}-|/\w{1,9}/|\.\w{1,9}\.| \w{1,9} )\d.*)$"

Arrays = dict[str, np.ndarray]  # by the name of a column


@dataclass(frozen=True)
class Selection:
    """Column names as the user gave them. Without `features`, every column that has no other role is one."""

    targets: Sequence[str]
    features: Sequence[str]
    ignore: Sequence[str]
    categories: Sequence[str]

    def among(self, names: Collection[str], complaint: str) -> "Selection":
        """With each name as the file spells it, and the features filled in."""
        targets, ignore, categories, features = (
            list(dict.fromkeys(choose(name, names, complaint) for name in given))
            for given in (self.targets, self.ignore, self.categories, self.features)
        )
        if leaked := [name for name in features if name in targets]:
            raise InputError(f"{leaked[0]!r} cannot be both a feature and a target")
        features = [name for name in features or names if name not in targets and name not in ignore]
        if not targets or not features:
            raise InputError("a track needs at least one target and one feature")
        return Selection(targets, features, ignore, categories)


@dataclass(frozen=True)
class Encoded:
    """`names` has one for each column of x, and `categories` the one-hot columns of each feature of text."""

    x: np.ndarray
    y: np.ndarray
    names: list[str]
    categories: dict[str, slice]
    notes: list[str]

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
    chosen = given.among(table.columns, f"{path} has no column")
    values, levels = _values(table, chosen, task)
    # In a file sorted by its target, a column that numbers the rows gives the target away.
    notes = table.notes + [
        f"the feature {name!r} only numbers the rows; leave it out with ignore=[{name!r}]"
        for name in chosen.features
        if not given.features and name not in levels and numbers_the_rows(values[name])
    ]
    values, remarks = usable_rows(table.source, values, chosen.targets, missing, partial(_gap, table))
    del table  # its text is larger than all that follows
    values |= {name: values[name].astype(float) for name in chosen.targets}
    return _encoded(values, levels, chosen, notes + remarks)


def encode_npz(path: str | PathLike[str], given: Selection, missing: str) -> Encoded:
    chosen, values, levels = given.among(npz_names(path), f"{path} has no array"), {}, {}
    for name, stored in read_npz(path, [*chosen.features, *chosen.targets]).items():
        values[name] = array = as_array(f"{path}: {name}", stored, gaps=name not in chosen.categories)
        if name in chosen.categories or array.dtype.kind == "U":
            levels[name], values[name] = np.unique(np.asarray(array, str), return_inverse=True)
    if len(set(map(len, values.values()))) > 1:
        rows = ", ".join(f"{name} {len(array)}" for name, array in values.items())
        raise InputError(f"the arrays of {path} differ in their number of rows: {rows}")
    values, notes = usable_rows(
        str(path), values, chosen.targets, missing, lambda row, name: f"{path}: {name}[{row}] has a NaN"
    )
    return _encoded(values, levels, chosen, notes)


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


def _gap(table: Table, row: int, name: str) -> str:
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
            raise refusal(amounts[0], "is not a plain number")
        if len(levels) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, cells.count() // 2)):
            raise InputError(
                f"{table.source}, column {name!r}: {len(levels)} different texts in {len(cells)} rows, "
                f"such as {levels[0][:60]!r}, look like names; {advice}"
            )
    return cells


def _coded(cells: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """The different texts in order, and each row's number among them, or NaN."""
    levels = cells.drop_nulls().unique().sort()
    return np.array(levels.to_list()), cells.cast(pl.Enum(levels)).to_physical().to_numpy()


def _encoded(values: Arrays, levels: Arrays, chosen: Selection, notes: list[str]) -> Encoded:
    """A category's values are places in its `levels`. One array of features alone keeps its shape."""
    y = _targets({n: levels[n][values[n].astype(int)] if n in levels else values[n] for n in chosen.targets})
    blocks, names, categories = [], list[str](), {}
    for name in chosen.features:
        block = values[name].reshape(len(y), -1)
        if name in levels:
            if block.shape[1] > 1:
                raise InputError(f"{name!r} holds categories, so it must have one value per row")
            gaps = np.isnan(block)
            used = np.unique(block[~gaps]).astype(int)  # a dropped row may have been a level's last
            block = np.where(gaps, np.float32("nan"), block == used) if gaps.any() else block == used
            categories[name] = slice(len(names), len(names) + len(used))
            names += [f"{name}={level}" for level in levels[name][used]]
        elif len(chosen.features) == 1 and values[name].ndim > 1:
            return Encoded(np.ascontiguousarray(values[name]), y, [name], {}, notes)
        else:
            names += [name] if block.shape[1] == 1 else [f"{name}[{i}]" for i in range(block.shape[1])]
        blocks.append(block)
    exact = np.result_type(np.float32, *{block.dtype for block in blocks})  # pixels need half the room
    return Encoded(np.hstack(blocks, dtype=exact), y, names, categories, notes)


def _targets(targets: Arrays) -> np.ndarray:
    if len(targets) == 1:
        return next(iter(targets.values()))
    for name, values in targets.items():
        if values.dtype.kind == "U":
            raise InputError(f"several targets must all be numbers, but {name!r} holds labels")
    return np.hstack([values.reshape(len(values), -1) for values in targets.values()], dtype=np.float64)
