"""Tracks from a user's own data: arrays, a function of the seed, or a file."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stagebench.command import print_note
from stagebench_kernels.errors import InputError

from .cut import Cut
from .forks import fork_safe
from .missing import check_remedy, impute
from .splitting import as_array, guess_task, split
from .supervised import supervised_track
from .track import Splits, Track


def track_from_arrays(
    x: Any,
    y: Any,
    *,
    groups: Any = None,
    name: str = "arrays",
    task: str | None = None,
    metric: str = "loss",
    test: float = 0.2,
    validation: float = 0.2,
    ordered: bool = False,
    standardize: bool = True,
) -> Track:
    """A track from tensors or arrays with one row per sample. The splits are cut once, for all seeds.

    groups: an id for each row, such as its patient's. Rows with one id share their split, as copies do.
        False says that no column of a data frame is such an id.
    task: "regression" (MSE) or "classification" (cross-entropy). By default text and whole numbers that look
        like labels mean classification.
    metric: "loss", or for classification "accuracy".
    test, validation: shares of the rows.
    ordered: keep the rows' order, as a series needs: training first, then validation, then test.
    standardize: scale inputs and regression targets by the training split's mean and deviation.
        Signed integers in x are token ids, and are never scaled.
    """
    header, x, y = getattr(x, "columns", None), as_array("x", x), as_array("y", y)
    if groups is None and header is not None:
        from .structure import check_frame, name_suggests_a_role  # plain arrays need not wait for Polars

        if named := {str(n): x[:, i] for i, n in enumerate(header) if name_suggests_a_role(str(n))}:
            fork_safe(functools.partial(check_frame, named))
    task = task or _announced_guess(x, y)
    data = split(x, y, task, Cut(test, validation, ordered, standardize), groups=groups)
    return supervised_track(name, data, task, metric)


def track_from_function(
    make: Callable[..., tuple[Any, ...]],
    *,
    task: str,
    name: str | None = None,
    metric: str = "loss",
    test: float = 0.2,
    validation: float = 0.2,
    ordered: bool = False,
    standardize: bool = True,
) -> Track:
    """A track whose data `make(seed)` returns as (x, y) or (x, y, groups), new for each seed.

    Further keywords of `make`, which need defaults, are settings that `--set` can change. The other
    arguments are those of `track_from_arrays`.
    """
    if not callable(make):
        raise InputError(f"track_from_function needs a function of the seed, not a {type(make).__name__}")
    cut, name = Cut(test, validation, ordered, standardize), name or getattr(make, "__name__", "<>")

    @functools.wraps(make)
    def data(*seed: int, **settings: Any) -> Splits:
        made = make(*seed, **settings)
        if not isinstance(made, tuple | list) or len(made) not in (2, 3):
            raise InputError(f"the function of track {name!r} must return (x, y) or (x, y, groups)")
        x, y, groups = as_array("x", made[0]), as_array("y", made[1]), made[2] if len(made) > 2 else None
        return split(x, y, task, cut, groups=groups, note=lambda text: None)  # every seed would repeat it

    return supervised_track("generated" if name.startswith("<") else name, data, task, metric)


def track_from_file(
    path: str | PathLike[str],
    target: str | Sequence[str],
    *,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    group: str | Literal[False] | None = None,
    time: str | Literal[False] | None = None,
    decimal: str | None = None,
    missing: str = "error",
    columns: Sequence[str] | None = None,
    name: str | None = None,
    task: str | None = None,
    metric: str = "loss",
    test: float = 0.2,
    validation: float = 0.2,
    ordered: bool = False,
    standardize: bool = True,
) -> Track:
    """A track from a CSV, TSV, Parquet, Excel or NPZ file. `target` names the column to predict, or several.

    features: the input columns, in order. The default is all but the targets and those in `ignore`.
    categories: columns to encode one-hot even though they hold numbers or many values. Other text columns
        are encoded without being named.
    group: the column of subjects' ids. Each subject stays in one split. False says that there is none.
    time: the column of dates or times, by which the latest rows are held out. The default is the table's
        column of dates, if it has one; False shuffles the rows. Neither this nor `group` is a feature.
    decimal: "." or ",", for a file whose numbers leave that open.
    missing: "error", "drop" for the rows that lack a value, or "impute" for the training split's median or
        commonest category. A target is never imputed: its row is dropped.
    columns: the names of all columns, for a file that has no header.

    The other arguments are those of `track_from_arrays`.
    """
    if not isinstance(path, str | PathLike):
        raise InputError(f"track_from_file needs a path, not a {type(path).__name__}: see track_from_arrays")
    from .columns import encode_npz, encode_table  # other tracks need not wait for Polars
    from .selection import Selection

    cut = Cut(test, validation, ordered, standardize)
    for option, role in (("group", group), ("time", time)):
        if not (role is None or role is False or (isinstance(role, str) and role)):
            raise InputError(f"{option} is the name of one column, or False, not a {type(role).__name__}")
    chosen = Selection(
        _names(target), _names(features or ()), _names(ignore), _names(categories), group, time, ordered
    )
    check_remedy(missing)
    if Path(path).suffix.lower() != ".npz":
        header = None if columns is None else _names(columns)
        encode = functools.partial(encode_table, os.fspath(path), chosen, task, decimal, missing, header)
        encoded = fork_safe(encode)
    elif columns is None:
        encoded = encode_npz(path, chosen, missing)
    else:
        raise InputError(f"{path} names its own arrays: leave out columns=")
    for text in encoded.notes:
        print_note(text)
    task = task or _announced_guess(encoded.x, encoded.y)
    if task == "classification" and len(chosen.targets) > 1:
        raise InputError(f"classification takes one target, not {len(chosen.targets)}")
    fill = functools.partial(impute, encoded.x, encoded.names, encoded.categories)
    data = split(
        encoded.x,
        encoded.y,
        task,
        cut,
        groups=encoded.groups,
        times=encoded.times,
        unscaled=encoded.one_hot,
        impute=fill if missing == "impute" else None,
        features=encoded.names,
    )
    return supervised_track(name or Path(path).stem, data, task, metric)


def _announced_guess(x: np.ndarray, y: np.ndarray) -> str:
    """Whole numbers can be classes as well as counts, ages or ratings."""
    task = guess_task(x, y)
    if y.dtype.kind in "iuf" and y.size == len(y) and not (y % 1).any() and (n := len(np.unique(y))) > 2:
        other = "regression" if task == "classification" else "classification"
        print_note(
            f'the target has {n:,} different whole numbers, and {task} is guessed; else pass task="{other}"'
        )
    return task


def _names(given: str | Sequence[str]) -> list[str]:
    return (
        [str(name) for name in given]
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [str(given)]
    )
