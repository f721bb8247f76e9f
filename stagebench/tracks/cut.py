"""Decides which rows go to which split, so that no group, no copy and no later time reaches training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from stagebench_kernels.errors import InputError

SPLITS = ("training", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
_STRETCHES = 20  # into which the test split of a text or a series is divided


class Ties(NamedTuple):
    """What relates the rows. Each has a value for every row, or is None. `copies` is from `find_copies`."""

    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    copies: np.ndarray | None = None


class Parts(NamedTuple):
    rows: list[np.ndarray]  # of each split
    groups: dict[str, torch.Tensor | None]  # as keywords of `Splits`
    notes: list[str]


@dataclass(frozen=True)
class Cut:
    """`test` and `validation` are shares of the rows. `ordered` keeps their order, the test rows last."""

    test: float = 0.2
    validation: float = 0.2
    ordered: bool = False
    standardize: bool = True

    def __post_init__(self) -> None:
        shares = (self.test, self.validation)
        if not all(isinstance(share, float) and share > 0 for share in shares) or sum(shares) >= 1:
            raise InputError(
                f"test and validation are shares of the rows above 0 that sum to less than 1, not "
                f"{self.test!r} and {self.validation!r}"
            )

    def parts(
        self,
        given: np.ndarray,
        labels: np.ndarray | None,
        ties: Ties,
        describe: Callable[[int], str] = "row {}".format,
    ) -> Parts:
        """`given` has each row's split. One that has no rows takes its share of the training rows.

        The result depends on no seed of a study.
        """
        groups = None if ties.groups is None else np.unique(ties.groups, return_inverse=True)[1]
        times = np.arange(len(given)) if self.ordered and ties.times is None else ties.times
        copies = ties.copies if times is None else None  # in a series, the future may repeat the past
        together = copies if groups is None else groups
        rows, notes = [np.flatnonzero(given == split) for split in range(len(SPLITS))], list[str]()
        pool = rows[TRAIN]
        if sizes := self._sizes(rows):
            if together is not None:
                what = "different rows" if groups is None else "groups"
                pieces = _cut_at(pool, _group_order(pool, together, labels, times, sizes), sizes, what)
            elif times is not None:
                pieces = _cut_at(pool, times[pool], sizes, "different times")
            else:
                pieces = np.split(_shuffled(pool, labels), np.cumsum([*sizes.values()])[:-1])
            if together is not None and times is not None:
                pieces = _also_in_time(pieces, times, notes)
            for split, piece in zip(sizes, pieces, strict=True):
                rows[split] = piece
            if groups is None and copies is not None and (count := len(pool) - len(np.unique(copies[pool]))):
                notes.append(f"{count:,} of {len(pool):,} rows are copies of others, and share their split")
        for key, relation in ((groups, "is in the group of"), (copies, "equals")):
            if key is not None:
                _keep_in_latest_split(rows, key, relation, describe, notes)
        if together is None:
            return Parts(
                rows, {"test_groups": None if times is None else stretches(times[rows[TEST]])}, notes
            )
        held_out = {"validation_groups": rows[VALIDATION], "test_groups": rows[TEST]}
        return Parts(rows, {name: _numbered(together[own]) for name, own in held_out.items()}, notes)

    def _sizes(self, rows: list[np.ndarray]) -> dict[int, int]:
        """Of the splits that are cut from the training rows, and of what remains of those."""
        shares, count = {VALIDATION: self.validation, TEST: self.test}, len(rows[TRAIN])
        if sizes := {split: round(shares[split] * count) for split in shares if not len(rows[split])}:
            sizes = {TRAIN: count - sum(sizes.values()), **sizes}
            if min(sizes.values()) < 1:
                raise InputError(f"{count} rows are too few for a training, a validation and a test split")
        return sizes


def _numbered(groups: np.ndarray) -> torch.Tensor | None:
    """None where each row is a group of its own."""
    distinct, numbers = np.unique(groups, return_inverse=True)
    return torch.from_numpy(numbers) if len(distinct) < len(groups) else None


def stretches(times: np.ndarray) -> torch.Tensor:
    """Numbers contiguous stretches of about equal length in sorted times. Equal times share one."""
    return torch.from_numpy(times.searchsorted(times) * _STRETCHES // len(times)).unique(return_inverse=True)[
        1
    ]


def _cut_at(pool: np.ndarray, keys: np.ndarray, sizes: dict[int, int], what: str) -> list[np.ndarray]:
    """Sorts the rows by their keys, and cuts between two keys, as near to the sizes as can be."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    gaps = 1 + np.flatnonzero(keys[1:] != keys[:-1])
    if len(gaps) + 1 < len(sizes):
        raise InputError(
            f"the {what} number only {len(gaps) + 1}, too few for a training, a validation and a test split"
        )
    cuts = []
    for later, wanted in zip(range(len(sizes) - 2, -1, -1), np.cumsum([*sizes.values()]), strict=False):
        nearest = np.abs(gaps[: len(gaps) - later] - wanted).argmin()  # each later cut needs a gap too
        cuts.append(gaps[nearest])
        gaps = gaps[nearest + 1 :]
    return np.split(pool[order], cuts)


def _group_order(
    pool: np.ndarray,
    groups: np.ndarray,
    labels: np.ndarray | None,
    times: np.ndarray | None,
    sizes: dict[int, int],
) -> np.ndarray:
    """For each row, its group's place: in time if there is one, and else in a shuffle."""
    _, firsts, own, counts = np.unique(
        groups[pool], return_index=True, return_inverse=True, return_counts=True
    )
    order = _shuffled(np.argsort(firsts), None if labels is None else labels[pool[firsts]])
    key: np.ndarray
    if times is None:  # a group that would fill most of a held-out split goes to training
        key = counts <= max(min(sizes.values()) / 2, 2 * np.median(counts))
    else:
        key = np.bincount(own, np.unique(times[pool], return_inverse=True)[1]) / counts
    return np.argsort(order[np.argsort(key[order], kind="stable")])[own]


def _also_in_time(by_group: list[np.ndarray], times: np.ndarray, notes: list[str]) -> list[np.ndarray]:
    """Each split keeps those rows of its groups that also lie in its period."""
    pool = np.concatenate(by_group)
    periods = _cut_at(pool, times[pool], dict(enumerate(map(len, by_group))), "different times")
    pieces = [period[np.isin(period, own)] for period, own in zip(periods, by_group, strict=True)]
    if not all(map(len, pieces)):
        raise InputError("the rows cannot be split both by their groups and in time: choose one")
    if lost := len(pool) - sum(map(len, pieces)):
        notes.append(
            f"{lost:,} of {len(pool):,} rows are left out, so that held-out rows are both later and of "
            f"other groups"
        )
    return pieces


def _keep_in_latest_split(
    rows: list[np.ndarray], key: np.ndarray, relation: str, describe: Callable[[int], str], notes: list[str]
) -> None:
    """Where a key crosses the splits, the earlier one loses its rows, so the test split stays as given."""
    for split in (VALIDATION, TRAIN):
        own, later = rows[split], np.concatenate(rows[split + 1 :])
        if (crossing := np.isin(key[own], key[later])).any():
            row = own[crossing][0]
            example = f"{describe(row)} {relation} {describe(later[key[later] == key[row]][0])}"
            if crossing.all():
                raise InputError(f"every {SPLITS[split]} sample recurs in a later split: {example}")
            notes.append(
                f"{crossing.sum():,} of the {len(own):,} {SPLITS[split]} samples are left out, as they "
                f"recur in a later split: {example}"
            )
            rows[split] = own[~crossing]


def _shuffled(rows: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    order = np.random.RandomState(0).permutation(rows)  # its stream is frozen, so no new NumPy moves a split
    return order if labels is None else order[np.argsort(_place_in_class(labels[order]), kind="stable")]


def _place_in_class(labels: np.ndarray) -> np.ndarray:
    """From 0 to 1 within each class. Any stretch of the rows sorted by it has the classes' own shares."""
    counts = np.bincount(labels)
    ranks = np.empty(len(labels))
    ranks[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(
        counts.cumsum() - counts, counts
    )
    return (ranks + 0.5) / counts[labels]
