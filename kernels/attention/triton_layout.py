"""A pattern as the Triton kernels walk it: masked tiles, a sparse rest, and each program's part of both."""

from typing import Any, NamedTuple

import numpy as np

from .pattern import Pattern, table
from .pattern_table import listed, split_table

# A square becomes a tile if it saves about this many steps of one pair per row.
STEPS_SAVED = 6
# A block is divided among programs if it has more tiles or steps than this, and than twice the mean.
MOST_TILES, MOST_STEPS = 16, 64


class Walk(NamedTuple):
    """The pattern by query or by key. A block is as many positions as a program has rows."""

    # [parts, 6]: the block; its first and end entry in the three tile lists; its first and end step in the
    # rest; and its place among the partial results, or -1 if it is the whole block.
    parts: Any
    tile_others: Any  # the first position on the other side
    tile_numbers: Any
    tile_gaps: Any  # how many of the tile's pairs do not attend
    rest_starts: Any  # [positions + 1]: each position's stretch of the two lists below
    rest_others: Any
    rest_pairs: Any


class Side(NamedTuple):
    walk: Walk
    divided: Any  # [blocks with several parts, 3]: the block, and its parts' first and end place
    places: int


class Layout(NamedTuple):
    rows: int
    # Both [tiles, rows], for each query of a tile: a bit for each key, and the number of its first pair.
    tiles: tuple[Any, Any] | None
    query_starts: Any
    by_query: Side
    by_key: Side


def build_layout(pattern: Pattern, tile_rows: int, sparse_rows: int) -> Layout:
    """Blocks have `tile_rows` (at most 64; 0 rules tiles out), or `sparse_rows` if no tile is found."""
    _, query_starts, (queries, keys) = split_table(table(pattern))
    in_tile, corners, tiles = np.zeros(len(keys), bool), np.zeros((2, 0), int), None
    if tile_rows and len(keys):
        in_tile, corners, tiles = _find_tiles(queries, keys, pattern.shape[1], tile_rows)
    rows, tiles = (tile_rows, tiles) if in_tile.any() else (sparse_rows, None)
    rest = np.flatnonzero(~in_tile)
    gaps = rows**2 - np.bitwise_count(tiles[0].view(np.uint64)).sum(1, int) if tiles else corners[0]
    by_query = _side(pattern.shape[0], rows, corners, gaps, queries[rest], keys[rest], rest)
    by_key = _side(pattern.shape[1], rows, corners[::-1], gaps, keys[rest], queries[rest], rest)
    return Layout(rows, tiles, query_starts, by_query, by_key)


def _find_tiles(
    queries: np.ndarray, keys: np.ndarray, key_count: int, size: int
) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Whether each pair is in a tile; [2, tiles] of the tiles' first queries and keys; and `Layout.tiles`."""
    # A line is the pairs of one query in one square.
    firsts = np.flatnonzero(np.diff(queries, prepend=-1) | np.diff(keys // size, prepend=-1))
    lengths = np.diff(firsts, append=len(keys))
    bits = np.bitwise_or.reduceat(np.int64(1) << keys % size, firsts)
    across = -(-key_count // size)
    squares, square = np.unique(
        queries[firsts].astype(np.int64) // size * across + keys[firsts] // size, return_inverse=True
    )
    any_query = np.zeros(len(squares), np.int64)
    np.bitwise_or.at(any_query, square, bits)
    columns = sum(any_query >> key & 1 for key in range(size))
    chosen = np.bincount(square, lengths) >= STEPS_SAVED * np.minimum(np.bincount(square), columns)

    tiled = chosen[square]
    at = (chosen.cumsum() - 1)[square[tiled]], queries[firsts[tiled]] % size
    masks, pairs = (np.zeros((chosen.sum(), size), dtype) for dtype in (np.int64, np.int32))
    masks[at], pairs[at] = bits[tiled], firsts[tiled]
    return tiled.repeat(lengths), size * np.stack(np.divmod(squares[chosen], across)), (masks, pairs)


def _side(
    positions: int,
    rows: int,
    corners: np.ndarray,
    gaps: np.ndarray,
    owners: np.ndarray,
    others: np.ndarray,
    pairs: np.ndarray,
) -> Side:
    blocks = -(-positions // rows)
    tile_starts, *tile_lists = listed(corners[0] // rows, blocks, corners[1], np.arange(len(gaps)), gaps)
    rest = listed(owners, positions, others, pairs)
    tiles = np.diff(tile_starts)
    steps = np.maximum.reduceat(np.diff(rest[0]), np.arange(0, positions, rows))
    shares = np.maximum(tiles / max(MOST_TILES, 2 * tiles.mean()), steps / max(MOST_STEPS, 2 * steps.mean()))
    counts = np.ceil(shares).astype(int).clip(min=1)

    block = np.arange(blocks).repeat(counts)
    index = np.arange(len(block)) - (counts.cumsum() - counts)[block]
    ends = np.stack([index, index + 1])
    ends_of_tiles, ends_of_steps = (work[block] * ends // counts[block] for work in (tiles, steps))
    partial = counts[block] > 1
    places = np.where(partial, partial.cumsum() - 1, -1)
    parts = np.column_stack([block, *(tile_starts[block] + ends_of_tiles), *ends_of_steps, places])
    divided = np.column_stack([block, places, places + counts[block]])[partial & (index == 0)]
    walk = Walk(*(each.astype(np.int32) for each in (parts, *tile_lists, *rest)))
    return Side(walk, divided.astype(np.int32), int(partial.sum()))
