"""Turns the columns of a user's table, or the arrays of an NPZ file, into inputs and targets."""

import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np

from stagebench.tables import Table
from stagebench.tables.table import choose, folded
from stagebench_kernels.errors import InputError

from .splitting import as_array

_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_BROKEN_CELL = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)|n/a|nan|null|\?", re.IGNORECASE)
_DATE_OR_AMOUNT = re.compile(r"[^\w\s]?\s?\d[\d.,]*\s?(\D{1,8})?|\d{1,4}([-/. ])\w{1,9}\2\d{1,4}.*")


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


def encode_table(table: Table, given: Selection, task: str | None) -> Encoded:
    chosen = given.among(list(table.columns), f"{table.source} has no column")

    def read(name: str, is_label: bool = False) -> np.ndarray:
        if name in chosen.categories:
            return np.array(table.labels(name))
        if table.number_share(name) >= (1 if is_label else 0.5):
            return np.array(table.numbers(name))
        return _categories(table, name, certain=is_label)

    targets = {
        name: np.array(table.numbers(name)) if task == "regression" else read(name, task == "classification")
        for name in chosen.targets
    }
    return _join({name: read(name) for name in chosen.features or ()}, targets)


def encode_npz(path: str | PathLike[str], given: Selection) -> Encoded:
    """Nothing is unpickled. One array of features keeps its shape; several are joined as columns."""
    try:
        with open(os.path.expanduser(path), "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            chosen = given.among(archive.files, f"{path} has no array")
            stored = {name: archive[name] for name in (*(chosen.features or ()), *chosen.targets)}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as an NPZ file of numbers and text: {error}") from None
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


def row_counter_notes(encoded: Encoded) -> list[str]:
    """In a file sorted by its target, a column that numbers the rows gives the target away."""
    counts_rows = (np.diff(encoded.x, axis=0) == 1).all(axis=0)
    return [
        f"the feature {name!r} only numbers the rows; leave it out with ignore=[{name!r}]"
        for name, counts in zip(encoded.names, counts_rows, strict=True)
        if counts
    ]


def _categories(table: Table, name: str, certain: bool) -> np.ndarray:
    """Refuses text that is unlikely to be a category, since one-hot columns of it would train silently."""
    cells = table.labels(name)
    advice = f"if these are categories, pass categories=[{name!r}]"
    first_rows = {cell: index for index, cell in reversed(list(enumerate(cells)))}
    spellings: dict[str, str] = {}
    for cell, index in sorted(first_rows.items(), key=lambda item: item[1]):
        if _BROKEN_CELL.fullmatch(cell):
            raise InputError(f"{table.where(index, name)}: {cell!r} marks a missing value; {advice}")
        if (other := spellings.setdefault(folded(cell), cell)) != cell and len(cell) > 1:
            raise InputError(f"{table.where(index, name)}: {cell!r} is also spelled {other!r}; {advice}")
    if not certain:
        advice += f", or leave the column out with ignore=[{name!r}]"
        amounts = [index for cell, index in first_rows.items() if _DATE_OR_AMOUNT.fullmatch(cell)]
        if 2 * len(amounts) > len(first_rows):
            index = min(amounts)
            raise InputError(f"{table.where(index, name)}: {cells[index]!r} is not a plain number; {advice}")
        if len(first_rows) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, len(cells) // 2)):
            raise InputError(
                f"{table.source}, column {name!r}: {len(first_rows)} different texts in {len(cells)} rows, "
                f"such as {cells[0][:60]!r}, look like names; {advice}"
            )
    return np.array(cells)


def _join(features: dict[str, np.ndarray], targets: dict[str, np.ndarray]) -> Encoded:
    blocks, names, one_hot = [], [], []
    for name, values in features.items():
        block = values.reshape(len(values), -1)
        is_category = values.dtype.kind == "U"
        if is_category and block.shape[1] > 1:
            raise InputError(f"{name!r} holds categories, so it must have one value per row")
        if is_category:
            levels, numbers = np.unique(block, return_inverse=True)
            block = numbers.reshape(-1, 1) == np.arange(len(levels))
            names += [f"{name}={level}" for level in levels]
        else:
            names += [name] if block.shape[1] == 1 else [f"{name}[{i}]" for i in range(block.shape[1])]
        blocks.append(block)
        one_hot += [is_category] * block.shape[1]
    return Encoded(np.hstack(blocks, dtype=np.float64), _targets(targets), names, np.array(one_hot))


def _targets(targets: dict[str, np.ndarray]) -> np.ndarray:
    if len(targets) == 1:
        return next(iter(targets.values()))
    for name, values in targets.items():
        if values.dtype.kind == "U":
            raise InputError(f"several targets must all be numbers, but {name!r} holds labels")
    return np.hstack([values.reshape(len(values), -1) for values in targets.values()], dtype=np.float64)
