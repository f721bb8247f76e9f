"""Cuts a test split that the seeds share into blocks, so that the luck of its rows can be measured."""

import contextlib
import heapq
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stagebench.options import FIRST_STRETCH, FIRST_TUNING_SEED, STRETCH
from stagebench.runner.seeding import DataOf
from stagebench.statistics.summary import finite_or_none
from stagebench.tracks.track import Splits

BLOCKS = 20
MOST_SEEDS = 64  # that are scored in blocks
SCRIPT_BLOCKS, SCRIPT_SEEDS = 10, 4  # for each of which a script is called again
_FEATURES = 16  # of each tensor, by which a row is known again


@dataclass(frozen=True)
class Blocks:
    """With `resplit`, each seed cuts the same table anew, and a row is in the same block for all of them."""

    count: int
    resplit: bool = False

    def of(self, splits: Splits) -> list[torch.Tensor]:
        """A mask over the test rows for each block."""
        rows = len(splits.test[0])
        if self.resplit:
            places = _places(splits)[-rows:]
            return [torch.from_numpy(places % self.count == block) for block in range(self.count)]
        groups = splits.test_groups
        block = _stretches(splits, self.count) if groups is None else _packed(groups, self.count)
        return [block == each for each in block.unique()]


def place_of(seed: int) -> int:
    """Among the seeds of its comparison, of which only the first are scored in blocks."""
    return (seed - FIRST_STRETCH) % STRETCH if FIRST_STRETCH <= seed < FIRST_TUNING_SEED else seed


def shared_blocks(data: DataOf, count: int) -> Blocks | None:
    """None where each seed has test rows of its own, or where there is but one row to score."""
    first, second = data(0), data(1)
    if len(first.test[0]) < 2:
        return None
    if _same_test(first, second):
        return Blocks(count)
    return Blocks(count, resplit=True) if _same_table(first, second) else None


def has_own_test(data: DataOf) -> bool:
    return not _same_test(data(0), data(1)) and not _same_table(data(0), data(1))


def _same_test(first: Splits, second: Splits) -> bool:
    return all(map(torch.equal, first.test, second.test))


def leave_outs(
    score: Callable[[torch.Tensor], float], masks: Sequence[torch.Tensor], whole: float
) -> list[float | None]:
    """The metric without each block. `score` takes a mask of the rows, and `whole` is the metric on all.

    None marks a block that the metric cannot do without. A metric that takes no part at all gives nothing.
    """
    if len(masks) == 1:
        return [None]

    def attempt(mask: torch.Tensor) -> float | None:
        # An AUC, say, is undefined on a few rows of one class, and libraries raise or warn.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return finite_or_none(score(mask))
        return None

    # A mean over rows needs only one more pass: the rest follows from each block's own value.
    shares, parts = [float(mask.double().mean()) for mask in masks], []
    for mask, share in zip(masks, shares, strict=True):
        if share == 1 or (part := attempt(mask) if share else 0.0) is None:
            break
        parts.append(share * part)
    if len(parts) == len(masks) and math.isclose(total := math.fsum(parts), whole, rel_tol=1e-5):
        return [(total - part) / (1 - share) for part, share in zip(parts, shares, strict=True)]
    return defined([attempt(~mask) for mask in masks])


def defined(values: list[float | None]) -> list[float | None]:
    return values if len(values) == 1 or any(value is not None for value in values) else []


def _stretches(splits: Splits, count: int) -> torch.Tensor:
    """Neighbours stay together, as rows of a series must. Rows that are sorted by label are dealt out."""
    rows = torch.arange(len(splits.test[0]))
    labels = splits.test[1] if splits.has_labels else rows[:0]
    if labels.ndim == 1 and len(labels) and bool((labels.long().diff() >= 0).all()):
        return rows % count
    return rows * count // len(rows)


def _packed(groups: torch.Tensor, count: int) -> torch.Tensor:
    """Whole groups, the largest first, each into the block that has the fewest rows."""
    _, group_of, sizes = groups.unique(return_inverse=True, return_counts=True)
    filled, block_of = [(0, block) for block in range(count)], [0] * len(sizes)
    for group, size in sorted(enumerate(sizes.tolist()), key=lambda each: -each[1]):
        rows, block_of[group] = filled[0]
        heapq.heapreplace(filled, (rows + size, block_of[group]))
    return torch.tensor(block_of)[group_of]


def _features(splits: Splits) -> np.ndarray:
    """[all rows, a few features], standardised, so that scaling by each seed's training rows is undone."""
    parts = []
    for column in zip(splits.train, splits.validation, splits.test, strict=False):
        flat = [part.reshape(len(part), -1) for part in column]
        if len({part.shape[1] for part in flat}) == 1:
            stride = max(1, flat[0].shape[1] // _FEATURES)
            parts.append(torch.cat([part[:, ::stride].double() for part in flat]).numpy(force=True))
    table = np.hstack(parts) if parts else np.zeros((0, 0))
    return (table - table.mean(axis=0)) / (table.std(axis=0) + 1e-12) if table.size else table


def _places(splits: Splits) -> np.ndarray:
    """Each row's rank among the distinct rows, mixed, so that a block holds rows of all kinds."""
    ranks = np.unique(_features(splits), axis=0, return_inverse=True)[1].ravel()
    return np.random.RandomState(0).permutation(len(ranks))[ranks]


def _same_table(first: Splits, second: Splits) -> bool:
    tables = [_features(splits) for splits in (first, second)]
    if tables[0].shape != tables[1].shape or not tables[0].size:
        return False
    return np.allclose(np.sort(tables[0], axis=0), np.sort(tables[1], axis=0), atol=1e-4)
