"""A pattern in one int32 array, as the C++ kernel reads it (csrc/cpu/sparse_attention.h).

Pairs are numbered by query and then key. A tile is an aligned square of TILE queries and keys that all
attend, and the rest is the pairs outside the tiles. The array holds:

- the numbers of queries, keys, pairs and tiles;
- `query_starts` and `pairs`, as in `Sections`;
- the rest by key: each key's start, then each entry's query and pair;
- only if there are tiles: the rest by query, likewise; then the tiles by query and by key, each as the
  starts, the first positions on the other side, and the first pair of each of a tile's queries.
"""

from typing import Any, NamedTuple

import numpy as np

HEADER = 4
LARGEST_COUNT = 2**31 - 2
TILE = 4

# With fewer pairs in tiles, the rest would lose more by its extra pass and indices than the tiles gain.
LEAST_TILED_SHARE, LEAST_TILED_PER_QUERY = 0.25, 20


class Sections(NamedTuple):
    """The head of a table. The arrays are views into it."""

    shape: tuple[int, int]
    query_starts: np.ndarray  # [queries + 1]: where each query's pairs start, and where the last one's end
    pairs: np.ndarray  # [2, pairs]: queries above keys


def build_table(queries: np.ndarray, keys: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The table of pairs that are in range, distinct and sorted."""
    least = max(LEAST_TILED_SHARE * len(keys), LEAST_TILED_PER_QUERY * shape[0], 1)
    tiles = _find_tiles(queries, keys, shape[1]) if len(keys) >= least else keys[:0]
    count = len(tiles) if TILE * tiles.size >= least else 0
    parts: list[Any] = [[*shape, len(keys), count], starts(queries, shape[0]), queries, keys]
    if count:
        in_rest = np.ones(len(keys), dtype=bool)
        in_rest[tiles[..., None] + np.arange(TILE)] = False
        rest, first_queries, first_keys = np.flatnonzero(in_rest), queries[tiles[:, 0]], keys[tiles[:, 0]]
        parts += listed(keys[rest], shape[1], queries[rest], rest)
        parts += listed(queries[rest], shape[0], keys[rest], rest)
        parts += listed(first_queries // TILE, shape[0] // TILE, first_keys, tiles)
        parts += listed(first_keys // TILE, shape[1] // TILE, first_queries, tiles)
    else:
        parts += listed(keys, shape[1], queries, np.arange(len(keys)))
    return np.concatenate(parts, axis=None, dtype=np.int32)


def split_table(table: np.ndarray) -> Sections:
    queries, keys, pairs, _ = table[:HEADER].tolist()
    first = HEADER + queries + 1
    return Sections((queries, keys), table[HEADER:first], table[first : first + 2 * pairs].reshape(2, pairs))


def listed(owners: np.ndarray, count: int, *columns: np.ndarray) -> list[np.ndarray]:
    """Where each of `count` owners' entries start, then the columns sorted by owner."""
    order = np.argsort(owners, kind="stable")
    return [starts(owners, count), *(column[order] for column in columns)]


def starts(owners: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()])


def _find_tiles(queries: np.ndarray, keys: np.ndarray, key_count: int) -> np.ndarray:
    """[tiles, TILE]: the number of the first pair of each query of each tile."""
    near, far = slice(None, 1 - TILE), slice(TILE - 1, None)
    rows = np.flatnonzero((keys[far] == keys[near] + TILE - 1) & (queries[far] == queries[near]))
    rows = rows[keys[rows] % TILE == 0]
    squares = queries[rows] // TILE * key_count + keys[rows]
    order = np.argsort(squares, kind="stable")
    full = np.flatnonzero(squares[order[far]] == squares[order[near]])
    return rows[order[full[:, None] + np.arange(TILE)]]
