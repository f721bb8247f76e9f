"""A track from PyTorch datasets, each of which is read once into tensors."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from stagebench.command import print_note
from stagebench.training.process import Streams, borrowed, seed_all
from stagebench_kernels.errors import InputError

from .copies import find_copies
from .cut import SPLITS, TRAIN, Cut, Ties
from .memory_check import require_memory
from .pixels import pixels_of
from .splitting import (
    as_array,
    as_floats,
    as_groups,
    as_numpy,
    check_regression_targets,
    guess_task,
    numbered_labels,
)
from .supervised import check_metric, supervised_track
from .track import Splits, Track

_TARGET_KEYS = {"y", "label", "labels", "target", "targets"}
_MOST_WITHOUT_LENGTH = 1_000_000
_BYTES_PER_SAMPLE = 128  # of Python's objects, while the samples are in a list


def track_from_dataset(
    train: Any,
    validation: Any = None,
    test: Any = None,
    *,
    groups: Any = None,
    draw_once: bool = False,
    name: str | None = None,
    task: str | None = None,
    metric: str = "loss",
) -> Track:
    """A track from datasets whose samples are (x, y). A missing split is cut from `train`; nothing is scaled.

    groups: an id for each sample, such as its patient's, through all the datasets in their order.
    draw_once: accept a training dataset that draws random numbers, and keep one draw of each sample.
    task: "regression" or "classification". By default integers and text are labels.
    metric: "loss", or for classification "accuracy".
    """
    given = {split: each for split, each in enumerate((train, validation, test)) if each is not None}
    if train is None or len(set(map(id, given.values()))) < len(given):
        raise InputError("give a training dataset, and each other split a dataset of its own or None")
    samples = {split: _read(dataset, split, draw_once or split != TRAIN) for split, dataset in given.items()}
    splits = np.repeat(list(samples), list(map(len, samples.values())))

    def describe(row: int) -> str:
        return _sample_name(splits[row], row - int(np.searchsorted(splits, splits[row])))

    x, y = (
        _stacked(what, [s[i] for own in samples.values() for s in own], describe)
        for i, what in enumerate("xy")
    )
    del samples
    if x.dtype.kind == "U":
        raise InputError("the samples' x is text: turn it into token ids in the dataset")
    task = task or _guessed_task(x, y)
    check_metric(task, metric)
    y, classes, info = _targets(y, task, splits, describe)
    ties = Ties(as_groups(groups, len(x)), copies=find_copies(x, y))
    rows, row_groups, notes = Cut().parts(splits, y if classes and y.ndim == 1 else None, ties, describe)
    for text in notes:
        print_note(text)
    inputs = [x.reshape(len(x), -1)[own] if x.ndim == 1 else x[own] for own in rows]
    del x
    train, validation, test = (
        (part if part.dtype.kind == "i" else as_floats(part), y[own])
        for part, own in zip(inputs, rows, strict=True)
    )
    data = Splits(train, validation, test, classes=classes, info=info, **row_groups)
    return supervised_track(name or type(given[TRAIN]).__name__, data, task, metric)


def _sample_name(split: int, index: int) -> str:
    return f"sample {index} of the {SPLITS[split]} dataset"


def _read(dataset: Any, split: int, may_draw: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Random transforms draw the same each time, so that saved runs can be resumed."""
    what, cpu = f"the {SPLITS[split]} dataset", torch.device("cpu")
    if isinstance(dataset, DataLoader | str | Mapping) or not hasattr(dataset, "__getitem__"):
        advice = ": pass its .dataset" * isinstance(dataset, DataLoader)
        raise InputError(f"{what} must be a Dataset of (x, y), not a {type(dataset).__name__}{advice}")
    count = len(dataset) if isinstance(dataset, Sized) else None
    samples: list[tuple[np.ndarray, np.ndarray]] = []
    with borrowed(Streams(cpu), threads=1):
        seed_all(split, cpu)
        before = _random_states()

        def check_draws() -> None:
            if not may_draw and _random_states() != before:
                raise InputError(
                    f"{what} draws random numbers, but is read only once, so an augmentation in it would "
                    f"not act as one. Put that into the loss; or pass draw_once=True to train on one draw"
                )

        for index, sample in enumerate(_samples(dataset, count, split)):
            samples.append(_pair(sample, _sample_name(split, index)))
            if index & (index + 1) == 0:  # without a length, each time that the count has doubled
                check_draws()
                size = _BYTES_PER_SAMPLE + sum(max(part.nbytes, 4 * part.size) for part in samples[0])
                ahead = count - index if count else index + 1
                require_memory(f"{what} ({count or 2 * ahead:,} samples)", ahead * size, "use a Subset of it")
            if count is None and index == _MOST_WITHOUT_LENGTH:
                raise InputError(f"{what} has no length, and has not ended after {index:,} samples")
        check_draws()
    if not samples:
        raise InputError(f"{what} is empty")
    return samples


def _samples(dataset: Any, count: int | None, split: int) -> Iterator[Any]:
    indices = None if count is None or isinstance(dataset, IterableDataset) else range(count)
    index = 0
    try:
        for sample in itertools.islice(dataset, count) if indices is None else (dataset[i] for i in indices):
            yield sample
            index += 1
    except Exception as error:
        raise InputError(
            f"cannot read {_sample_name(split, index)}: {type(error).__name__}: {error}"
        ) from error


def _random_states() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), numpy[1].tolist(), numpy[2:]


def _pair(sample: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(sample, Mapping) and len(sample) == 2 and len(_TARGET_KEYS & sample.keys()) == 1:
        sample = [sample[key] for key in sorted(sample, key=_TARGET_KEYS.__contains__)]
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        size = f" of {len(sample)}" if isinstance(sample, tuple | list | Mapping) else ""
        raise InputError(
            f"{where} is a {type(sample).__name__}{size}, not (x, y); for arrays see track_from_arrays, and "
            f"for other samples build a Track with its own loss"
        )
    return _array(sample[0], f"x of {where}"), _array(sample[1], f"y of {where}")


def _array(value: Any, what: str) -> np.ndarray:
    """A copy, since a dataset may reuse its buffer."""
    try:
        array = pixels_of(value) if isinstance(value, Image.Image) else as_numpy(value).copy()
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {what}: {error}") from None
    if array.dtype.kind not in "biufUS":
        raise InputError(f"{what} is a {type(value).__name__}, not a tensor, an image, a number or a label")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{what} is not finite")
    return array


def _stacked(what: str, values: list[np.ndarray], describe: Callable[[int], str]) -> np.ndarray:
    for row, value in enumerate(values):
        if value.shape != values[0].shape:
            raise InputError(
                f"{what} has the shape {list(value.shape)} in {describe(row)}, but {list(values[0].shape)} "
                f"in {describe(0)}: resize or pad the samples to one shape"
            )
    return as_array(what, np.array(values))


def _guessed_task(x: np.ndarray, y: np.ndarray) -> str:
    """PyTorch's datasets give labels as integers, and measurements as floats."""
    if y.dtype.kind not in "biuU":
        return guess_task(x, y)
    if y.size == len(y) and guess_task(x, y) == "regression":
        print_note(
            f'the {len(np.unique(y)):,} integers in y are taken for classes; if not, pass task="regression"'
        )
    return "classification"


def _targets(
    y: np.ndarray, task: str, splits: np.ndarray, describe: Callable[[int], str]
) -> tuple[Any, int | None, dict]:
    """With the number of classes, and the track's `info`."""
    if task == "regression":
        check_regression_targets(y)
        return (y[:, None] if y.ndim == 1 else y).astype(np.float64), None, {}
    if y.size == len(y):
        labels, y = numbered_labels(y.reshape(-1), splits, describe)
        return y, len(labels), {"labels": labels}
    if y.dtype.kind not in "iu" or y.min() < 0:  # they keep their numbers, which the tokens in x may share
        raise InputError("several labels for each sample must be class numbers from 0 up")
    return y, int(y.max()) + 1, {}
