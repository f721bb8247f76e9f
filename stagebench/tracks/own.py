"""Tracks from a user's own data: arrays, a function of the seed, or a file."""

import functools
import os
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from stagebench_kernels.errors import InputError

from .forks import fork_safe
from .notices import note
from .splitting import Cut, as_array, guess_task, split
from .supervised import supervised_track
from .track import Splits, Track


def track_from_arrays(
    x: Any,
    y: Any,
    *,
    name: str = "arrays",
    task: str | None = None,
    metric: str = "loss",
    test: float = 0.2,
    validation: float = 0.2,
    ordered: bool = False,
    standardize: bool = True,
) -> Track:
    """A track from tensors or arrays with one row per sample. The splits are cut once, for all seeds.

    task: "regression" (MSE) or "classification" (cross-entropy). By default text and whole numbers that look
        like labels mean classification.
    metric: "loss", or for classification "accuracy".
    test, validation: shares of the rows.
    ordered: keep the rows' order, as a series needs: training first, then validation, then test.
    standardize: scale inputs and regression targets by the training split's mean and deviation.
        Signed integers in x are token ids, and are never scaled.
    """
    x, y = as_array("x", x), as_array("y", y)
    task = task or guess_task(x, y)
    data = split(x, y, task, Cut(test, validation, ordered, standardize))
    return supervised_track(name, data, task, metric)


def track_from_function(
    make: Callable[..., tuple[Any, Any]],
    *,
    task: str,
    name: str | None = None,
    metric: str = "loss",
    test: float = 0.2,
    validation: float = 0.2,
    ordered: bool = False,
    standardize: bool = True,
) -> Track:
    """A track whose data `make(seed)` returns as (x, y), new for each seed.

    Further keywords of `make`, which need defaults, are settings that `--set` can change. The other
    arguments are those of `track_from_arrays`.
    """
    if not callable(make):
        raise InputError(f"track_from_function needs a function of the seed, not a {type(make).__name__}")
    cut, name = Cut(test, validation, ordered, standardize), name or getattr(make, "__name__", "<>")

    @functools.wraps(make)
    def data(*seed: int, **settings: Any) -> Splits:
        made = make(*seed, **settings)
        if not isinstance(made, tuple | list) or len(made) != 2:
            raise InputError(f"the function of track {name!r} must return (x, y)")
        return split(as_array("x", made[0]), as_array("y", made[1]), task, cut)

    return supervised_track("generated" if name.startswith("<") else name, data, task, metric)


def track_from_file(
    path: str | PathLike[str],
    target: str | Sequence[str],
    *,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    decimal: str | None = None,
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
    decimal: "." or ",", for a file whose numbers leave that open.

    The other arguments are those of `track_from_arrays`.
    """
    if not isinstance(path, str | PathLike):
        raise InputError(f"track_from_file needs a path, not a {type(path).__name__}: see track_from_arrays")
    from .columns import Selection, encode_npz, encode_table  # other tracks need not wait for Polars

    cut = Cut(test, validation, ordered, standardize)
    chosen = Selection(_names(target), _names(features or ()), _names(ignore), _names(categories))
    if Path(path).suffix.lower() == ".npz":
        encoded = encode_npz(path, chosen)
    else:
        encoded = fork_safe(functools.partial(encode_table, os.fspath(path), chosen, task, decimal))
    for text in encoded.notes:
        note(text)
    task = task or guess_task(encoded.x, encoded.y)
    if task == "classification" and len(chosen.targets) > 1:
        raise InputError(f"classification takes one target, not {len(chosen.targets)}")
    data = split(encoded.x, encoded.y, task, cut, encoded.one_hot, features=encoded.names)
    return supervised_track(name or Path(path).stem, data, task, metric)


def _names(given: str | Sequence[str]) -> list[str]:
    return [str(name) for name in given] if isinstance(given, list | tuple) else [str(given)]
