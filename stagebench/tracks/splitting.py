"""Turns inputs and targets into the three splits, and scales them by the training split alone."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stagebench.command import print_note
from stagebench_kernels.errors import InputError

from .copies import find_copies
from .cut import TRAIN, Cut, Ties
from .memory_check import require_memory
from .supervised import check_task
from .track import Splits

_FEW_LABELS = 20
_SPLIT_NAMES = (r"train(ing)?", r"val|valid|validation|dev", r"test(ing)?")


def split_named(name: str) -> int | None:
    """The split that a name such as `valid`, `x_test` or `TrainingSet` stands for."""
    for split, pattern in enumerate(_SPLIT_NAMES):
        if re.search(rf"(?<![a-z])({pattern})(set|data|images)?(?![a-z])", name.lower()):
            return split
    return None


def is_name_of_split(name: str) -> bool:
    """Whether it says nothing else, as `test_images` does, but not `test_tube`."""
    return bool(re.fullmatch(rf"({'|'.join(_SPLIT_NAMES)})[\W_]*(set|data|images)?\d*", name.lower()))


def numbered_labels(
    y: np.ndarray, splits: np.ndarray, describe: Callable[[int], str]
) -> tuple[list[Any], np.ndarray]:
    """The classes in order, and each row's number among them. The training rows must have every class."""
    if TRAIN not in splits:
        raise InputError("there is nothing to train on")
    labels, numbers = _labels(y)
    if len(unseen := np.flatnonzero(~np.isin(numbers, numbers[splits == TRAIN]))):
        raise InputError(
            f"{describe(unseen[0])} is of the class {labels[numbers[unseen[0]]]!r}, which the training split "
            f"does not have"
        )
    return labels, numbers


def as_groups(groups: Any, rows: int) -> np.ndarray | None:
    if groups is None or groups is False:
        return None
    ids = as_array("groups", groups)
    if ids.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"groups needs one id for each of the {rows:,} rows, not the shape {list(ids.shape)}"
        )
    return ids.ravel()


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):  # NumPy has no bfloat16
        values = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(
            force=True
        )
    return np.asarray(values)


def as_floats(array: np.ndarray) -> torch.Tensor:
    """Without the copy that `Splits` would take."""
    return torch.from_numpy(array).to(torch.get_default_dtype())


def check_regression_targets(y: np.ndarray) -> None:
    if y.dtype.kind == "U":
        raise InputError(f"regression needs numbers as targets, not text such as {str(y.flat[0])!r}")


def as_array(name: str, values: Any, gaps: bool = False) -> np.ndarray:
    """From a tensor, an array, a data frame or nested lists. `gaps` lets NaN through."""
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries: fill them in, or drop their rows")
    try:
        array = as_numpy(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array with rows of one shape: {error}") from None
    if array.dtype.kind == "O" and array.ndim:
        array = _from_objects(name, array)
    if array.ndim == 0 or array.size == 0 or array.dtype.kind not in "biufUS":
        raise InputError(f"{name} must hold one row of numbers or labels per sample")
    if array.dtype.kind == "f" and (bad := np.isinf(array) if gaps else ~np.isfinite(array)).any():
        where = np.argwhere(bad)[0].tolist()
        raise InputError(f"{name}{where} is {array[tuple(where)]}: every value must be finite")
    return array.astype(str) if array.dtype.kind == "S" else array


def guess_task(x: np.ndarray, y: np.ndarray) -> str:
    """Labels are text, or one column of whole numbers that are few or run from 0 or 1 without a gap."""
    if y.dtype.kind == "U" or (y.shape == x.shape and y.ndim > 1 and {x.dtype.kind, y.dtype.kind} <= {"i"}):
        return "classification"
    if y.size > len(y) or (y != np.round(y.astype(np.float64))).any():
        return "regression"
    values = np.unique(y).astype(np.float64)
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    is_label = (len(values) <= _FEW_LABELS or numbered) and len(values) <= len(y) / 2
    return "classification" if is_label else "regression"


def split(
    x: np.ndarray,
    y: np.ndarray,
    task: str,
    cut: Cut,
    *,
    groups: Any = None,
    times: np.ndarray | None = None,
    unscaled: np.ndarray | None = None,
    impute: Callable[[np.ndarray], Any] | None = None,
    note: Callable[[str], None] = print_note,
    **info: Any,
) -> Splits:
    """Signed integers in x are token ids, and stay so. `unscaled` marks the one-hot columns of a table.

    `impute(training rows)` fills the gaps of x in place, and returns what it put there.
    """
    check_task(task)
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows, but y has {len(y)}")
    if x.dtype.kind == "U":
        raise InputError("x holds text: encode it, or read a table with categories through track_from_file")
    require_memory(f"x of the shape {list(x.shape)}", 4 * x.size, "use fewer rows or features")
    classes = None
    if task == "classification":
        labels, y = _labels(y)
        classes, info["labels"] = len(labels), labels
    else:
        check_regression_targets(y)
    ties = Ties(as_groups(groups, len(x)), times, find_copies(x, y))
    labelled = y if classes and y.ndim == 1 else None
    rows, row_groups, notes = cut.parts(np.full(len(x), TRAIN, np.int8), labelled, ties)
    for text in notes:
        note(text)
    if impute:
        info["imputed"] = impute(rows[TRAIN])

    def parts(name: str, values: np.ndarray, unscaled: np.ndarray | None = None) -> Iterator[torch.Tensor]:
        """As floats, one at a time, so that a large table is not held again in 64 bits."""
        values, mean, std = values[:, None] if values.ndim == 1 else values, f"{name}_mean", f"{name}_std"
        for own in rows:
            part = values.take(own, axis=0).astype(np.float64, copy=False)
            if cut.standardize:
                if own is rows[0]:
                    info[mean], info[std] = _mean_and_std(part, unscaled)
                part -= info[mean]
                part /= info[std]
            yield as_floats(part)

    xs = [x[own] for own in rows] if x.dtype.kind == "i" else parts("x", x, unscaled)
    ys = [y[own] for own in rows] if classes else parts("y", y)
    train, validation, test = zip(xs, ys, strict=True)
    return Splits(train, validation, test, classes=classes, info=info, **row_groups)


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Data frames hand over text, and numbers of mixed types, as objects."""
    kinds = (
        str if isinstance(array.flat[0] if array.size else None, str) else (int, float, np.number, np.bool_)
    )
    for where, value in np.ndenumerate(array):
        if not isinstance(value, kinds):
            raise InputError(f"{name}{list(where)} is {value!r}: the values must be all numbers or all text")
    return array.astype(str if kinds is str else np.float64)


def _labels(y: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct labels in order, and each row's number among them."""
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.dtype.kind == "f" and (y != np.round(y)).any():
        raise InputError(f"classification needs labels as targets, not {y[y != np.round(y)][0]}")
    labels = np.unique(y)
    if len(labels) < 2:
        raise InputError(f"every row has the label {labels.tolist()[0]!r}, so there is nothing to learn")
    return labels.tolist(), np.searchsorted(labels, y)


def _mean_and_std(seen: np.ndarray, unscaled: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Per feature: the last axis, or the channels of [n, channels, height, width]."""
    features = 1 if seen.ndim > 3 else seen.ndim - 1
    axes = tuple(axis for axis in range(seen.ndim) if axis != features)
    mean, std = seen.mean(axes, keepdims=True)[0], seen.std(axes, keepdims=True)[0]
    std[np.ptp(seen, axes, keepdims=True)[0] == 0] = 1
    if unscaled is not None:
        mean[unscaled], std[unscaled] = 0, 1
    return mean, std
