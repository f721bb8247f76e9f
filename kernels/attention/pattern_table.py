"""A pattern and its transpose in one int32 array, which every kernel reads.

The array holds the numbers of queries, keys and pairs, then the fields of `Sections` in their order.
csrc/cpu/sparse_attention.h reads the same layout.
"""

from typing import Any, NamedTuple

import numpy as np

HEADER = 3
LARGEST_COUNT = 2**31 - 2


class Sections(NamedTuple):
    """Views into a table. Pairs are numbered by query and then key; `by_key_*` lists them by key instead."""

    query_starts: Any  # [queries + 1]: query i owns the pairs from query_starts[i] to query_starts[i + 1]
    pair_queries: Any  # [pairs]
    pair_keys: Any  # [pairs]
    key_starts: Any  # [keys + 1]: each key's stretch of the two lists below
    by_key_queries: Any  # [pairs]
    by_key_pairs: Any  # [pairs]: the pair's number


def build_table(pair_queries: np.ndarray, pair_keys: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The table of pairs that are in range, distinct and sorted."""
    by_key = np.argsort(pair_keys, kind="stable")
    sections = Sections(
        _starts(pair_queries, shape[0]),
        pair_queries,
        pair_keys,
        _starts(pair_keys, shape[1]),
        pair_queries[by_key],
        by_key,
    )
    return np.concatenate([[*shape, len(pair_keys)], *sections], dtype=np.int32)


def split_table(table: Any, shape: tuple[int, int], pairs: int) -> Sections:
    """The sections of a table, which is an array or a tensor on any device."""
    views, start = [], HEADER
    for size in (shape[0] + 1, pairs, pairs, shape[1] + 1, pairs, pairs):
        views.append(table[start : start + size])
        start += size
    return Sections(*views)


def _starts(owners: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()])
