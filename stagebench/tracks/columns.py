"""Turns the columns of a user's table, or the arrays of an NPZ file, into inputs and targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
import polars as pl

from stagebench.tables.cells import folded
from stagebench.tables.located import Table, choose
from stagebench.tables.reader import read_table
from stagebench_kernels.errors import InputError

from .npz import read_npz
from .splitting import as_array

_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_BROKEN_CELL = r"(?i)^(#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)|n/a|nan|null|\?)$"
_DATE_OR_AMOUNT = r"^([^\w\s]?\s?\d[\d.,]*\s?\D{0,8}|\d{1,4}(-\w{1,9}-|/\w{1,9}/|\.\w{1,9}\.| \w{1,9} )\d.*)$"


@dataclass(frozen=True)
class Selection:
    """Column names as the user gave them. Without `features`, every column that has no other role is one."""

    targets: Sequence[str]
    features: Sequence[str] | None
    ignore: Sequence[str]
    categories: Sequence[str]

    def among(self, names: Sequence[str], complaint: str) -> "Selection":
        """With each name as the file spells it, and the features filled in."""
        targets, ignore, categories, features = (
            list(dict.fromkeys(choose(name, names, complaint) for name in given or ()))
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
    """`names` has one for each column of x, and `one_hot` marks those that stand for a category."""

    x: np.ndarray
    y: np.ndarray
    names: list[str]
    one_hot: np.ndarray | None = None
    notes: tuple[str, ...] = ()


def encode_table(
    path: str | PathLike[str], given: Selection, task: str | None, decimal: str | None
) -> Encoded:
    labels = set(map(folded, given.categories))
    table = read_table(path, given.targets, decimal, may_parse=lambda name: folded(name) not in labels)
    chosen = given.among(table.cells.columns, f"{path} has no column")
    values: dict[str, np.ndarray | pl.Series] = {}
    names = [*chosen.targets, *(chosen.features or ())]
    for name in names:
        role = task if name in chosen.targets else None
        if (cells := table.cells[name]).dtype != pl.String:
            values[name] = (cells.shrink_dtype() if cells.dtype.is_integer() else cells).to_numpy()
        elif role != "regression" and name in chosen.categories:
            values[name] = table.labels(name)
        elif role != "regression" and table.number_share[name] < (1 if role == "classification" else 0.5):
            values[name] = _likely_categories(table, name, certain=role == "classification")
    if numeric := [name for name in names if name not in values]:
        values.update(zip(numeric, table.numbers(*numeric), strict=True))
    notes = table.notes
    del table, cells  # its text is larger than all that follows
    targets = {name: values.pop(name) for name in chosen.targets}
    ys = {n: np.take(*_coded(y)) if isinstance(y, pl.Series) else y.astype(float) for n, y in targets.items()}
    encoded = _join({name: values[name] for name in chosen.features or ()}, ys)
    return replace(encoded, notes=(*notes, *(() if given.features else _row_counter_notes(encoded))))


def encode_npz(path: str | PathLike[str], given: Selection) -> Encoded:
    """Nothing is unpickled. One array of features keeps its shape; several are joined as columns."""
    chosen = given

    def wanted(names: list[str]) -> list[str]:
        nonlocal chosen
        chosen = given.among(names, f"{path} has no array")
        return [*(chosen.features or ()), *chosen.targets]

    stored = read_npz(path, wanted)
    arrays = {name: as_array(f"{path}: {name}", values) for name, values in stored.items()}
    if len({len(values) for values in arrays.values()}) > 1:
        rows = ", ".join(f"{name} {len(values)}" for name, values in arrays.items())
        raise InputError(f"the arrays of {path} differ in their number of rows: {rows}")
    arrays = {name: a.astype(str) if name in chosen.categories else a for name, a in arrays.items()}
    targets = {name: arrays.pop(name) for name in chosen.targets}
    first = next(iter(arrays.values()))
    if len(arrays) == 1 and first.ndim > 1 and first.dtype.kind != "U":
        return Encoded(first, _targets(targets), list(arrays))
    return _join(arrays, targets)


def _row_counter_notes(encoded: Encoded) -> list[str]:
    """In a file sorted by its target, a column that numbers the rows gives the target away."""
    x = encoded.x
    rising = np.flatnonzero((np.diff(x[:2], axis=0) == 1).all(0))
    names = [encoded.names[i] for i in rising if (np.diff(x[:, i]) == 1).all()]
    return [
        f"the feature {name!r} only numbers the rows; leave it out with ignore=[{name!r}]" for name in names
    ]


def _likely_categories(table: Table, name: str, certain: bool) -> pl.Series:
    """Refuses text that is unlikely to be a category, since one-hot columns of it would train silently."""
    cells = table.labels(name)
    levels = cells.unique(maintain_order=True)
    advice = f"if these are categories, pass categories=[{name!r}]"

    def refusal(cell: str, fault: str) -> InputError:
        return InputError(f"{table.where(cells.index_of(cell) or 0, name)}: {cell!r} {fault}; {advice}")

    if len(broken := levels.filter(levels.str.contains(_BROKEN_CELL))):
        raise refusal(broken[0], "marks a missing value")
    spellings: dict[str, str] = {}
    for cell in levels if certain else levels.head(_MOST_CATEGORIES):
        if (other := spellings.setdefault(folded(cell), cell)) != cell and len(cell) > 1:
            raise refusal(cell, f"is also spelled {other!r}")
    if not certain:
        advice += f", or leave the column out with ignore=[{name!r}]"
        if 2 * len(amounts := levels.filter(levels.str.contains(_DATE_OR_AMOUNT))) > len(levels):
            raise refusal(amounts[0], "is not a plain number")
        if len(levels) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, len(cells) // 2)):
            raise InputError(
                f"{table.source}, column {name!r}: {len(levels)} different texts in {len(cells)} rows, "
                f"such as {cells[0][:60]!r}, look like names; {advice}"
            )
    return cells


def _coded(cells: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """The different texts in order, and each row's number among them."""
    levels = cells.unique().sort()
    return np.array(levels.to_list()), cells.cast(pl.Enum(levels)).to_physical().to_numpy()


def _join(features: Mapping[str, np.ndarray | pl.Series], targets: dict[str, np.ndarray]) -> Encoded:
    """A series holds categories, since in an array of text each row takes the room of the longest."""
    blocks, names, one_hot = [], [], []
    for name, values in features.items():
        if is_text := isinstance(values, pl.Series) or values.dtype.kind == "U":
            if math.prod(values.shape) > len(values):
                raise InputError(f"{name!r} holds categories, so it must have one value per row")
            levels, codes = (
                _coded(values) if isinstance(values, pl.Series) else np.unique(values, return_inverse=True)
            )
            block = codes.reshape(-1, 1) == np.arange(len(levels))
            names += [f"{name}={level}" for level in levels]
        else:
            block = values.reshape(len(values), -1)
            names += [name] if block.shape[1] == 1 else [f"{name}[{i}]" for i in range(block.shape[1])]
        blocks.append(block)
        one_hot += [is_text] * block.shape[1]
    exact = np.result_type(np.float32, *{block.dtype for block in blocks})  # pixels need half the room
    return Encoded(np.hstack(blocks, dtype=exact), _targets(targets), names, np.array(one_hot))


def _targets(targets: dict[str, np.ndarray]) -> np.ndarray:
    if len(targets) == 1:
        return next(iter(targets.values()))
    for name, values in targets.items():
        if values.dtype.kind == "U":
            raise InputError(f"several targets must all be numbers, but {name!r} holds labels")
    return np.hstack([values.reshape(len(values), -1) for values in targets.values()], dtype=np.float64)
