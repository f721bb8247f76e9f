"""Which keys each query attends to."""

import functools
import math
import operator
import zlib
from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch

from .. import resources
from ..errors import InputError
from .pattern_table import LARGEST_COUNT, build_table, split_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# At the peak of building a pattern, its list of pairs included; the finished one keeps 16 and 4.
_BYTES_PER_PAIR, _BYTES_PER_POSITION = 96, 24
_NEVER_REFUSED = 1 << 26  # bytes; asking the system takes longer than building a small pattern

Result = TypeVar("Result")


class Pattern:
    """An immutable set of (query, key) pairs. Patterns with the same shape and pairs are equal.

    `pairs` is [2, pairs], queries above keys, in any order; duplicates merge. `shape` is (queries, keys).
    """

    __slots__ = ("__weakref__", "_array", "_first", "_hash", "_pair_count", "_pairs", "_shape", "_tensor")

    def __init__(self, pairs: Any, shape: tuple[int, int]) -> None:
        shape = (_count(shape[0], "the number of queries"), _count(shape[1], "the number of keys"))
        queries, keys = _index_rows(pairs, "pairs")
        _check_size(len(queries), shape, held=queries.nbytes + keys.nbytes)
        _check_range(queries, shape[0], "query")
        _check_range(keys, shape[1], "key")
        flat = np.sort(queries * shape[1] + keys)
        flat = flat[np.diff(flat, prepend=-1) > 0]
        self._shape = shape
        self._pair_count = len(flat)
        self._array = build_table(*np.divmod(flat, max(shape[1], 1)), shape)
        self._tensor = torch.from_numpy(self._array)
        self._pairs = torch.from_numpy(self._pair_array())
        self._array.flags.writeable = False
        self._hash = zlib.crc32(self._array.data)
        first = _firsts.setdefault(self, ref(self))()
        self._first = None if first is self else first  # which holds what is cached for both

    @classmethod
    def from_mask(cls, mask: Any) -> "Pattern":
        """From a [queries, keys] matrix in which True attends: dense, torch-sparse or SciPy-sparse."""
        if not isinstance(mask, torch.Tensor) and not hasattr(mask, "tocoo"):
            mask = np.asarray(mask)
        if len(mask.shape) != 2:
            raise InputError(f"a mask must have the shape [queries, keys], not {list(mask.shape)}")
        return cls(_attending_entries(mask), (mask.shape[0], mask.shape[1]))

    @classmethod
    def from_edge_index(cls, edge_index: Any, n: int) -> "Pattern":
        """From [2, edges] on n positions, as in PyTorch Geometric: row 0 holds keys, row 1 queries."""
        return cls(_index_rows(edge_index, "edge_index")[::-1], (n, n))

    @classmethod
    def band(cls, n: int, radius: int) -> "Pattern":
        """Each of n positions attends to those at most `radius` away, itself included."""
        n = _count(n, "the length")
        radius = min(_count(radius, "the radius"), n)
        _check_size(n * (2 * radius + 1) - radius * (radius + 1), (n, n))
        queries = np.arange(n)[:, None]
        keys = queries + np.arange(-radius, radius + 1)
        inside = (keys >= 0) & (keys < n)
        return cls(np.stack([inside.nonzero()[0], keys[inside]]), (n, n))

    @classmethod
    def causal(cls, n: int) -> "Pattern":
        """Each of n positions attends to itself and to all before it."""
        n = _count(n, "the length")
        _check_size(n * (n + 1) // 2, (n, n))
        return cls(np.stack(np.tril_indices(n)), (n, n))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of queries and keys."""
        return self._shape

    @property
    def pair_count(self) -> int:
        return self._pair_count

    @property
    def density(self) -> float:
        """The share of all possible pairs that attend."""
        return self._pair_count / max(self._shape[0] * self._shape[1], 1)

    @property
    def pairs(self) -> torch.Tensor:
        """[2, pairs], int64: queries and keys, sorted by query and then key. A bias follows this order."""
        return self._pairs.long()

    def to_mask(self) -> torch.Tensor:
        """The boolean [queries, keys] mask, as scaled_dot_product_attention takes it."""
        _check_memory(math.prod(self._shape), f"a mask of the shape {list(self._shape)}")
        mask = np.zeros(self._shape, dtype=bool)
        mask[tuple(self._pair_array())] = True
        return torch.from_numpy(mask)

    def to_causal(self) -> "Pattern":
        """This pattern without the pairs whose key comes after their query."""
        pairs = self._pair_array()
        return Pattern(pairs[:, pairs[1] <= pairs[0]], self._shape)

    def draw(self, path: str | PathLike[str] | None = None) -> "Figure":
        """A picture of the pattern as a matplotlib figure, which is also saved if a path is given."""
        from .picture import draw_pairs

        figure = draw_pairs(self._pair_array().astype(np.int64), self._shape)
        if path is not None:
            figure.savefig(path)
        return figure

    def __or__(self, other: "Pattern") -> "Pattern":
        """The pairs of both patterns."""
        if not isinstance(other, Pattern):
            return NotImplemented
        if other.shape != self.shape:
            raise InputError(f"patterns of the shapes {self.shape} and {other.shape} cannot be joined")
        _check_size(self._pair_count + other._pair_count, self._shape)
        return Pattern(np.concatenate([self._pair_array(), other._pair_array()], axis=1), self._shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern):
            return NotImplemented
        return self is other or (self._hash == other._hash and np.array_equal(self._array, other._array))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Pattern(queries={self._shape[0]}, keys={self._shape[1]}, pairs={self._pair_count})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pattern":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self._pair_array(), self._shape)

    def _pair_array(self) -> np.ndarray:
        return split_table(self._array).pairs


_firsts: "WeakKeyDictionary[Pattern, ref[Pattern]]" = WeakKeyDictionary()  # of equal patterns, the oldest


def table(pattern: Pattern) -> np.ndarray:
    """The read-only array that the C++ kernel takes; pattern_table.py describes it."""
    return pattern._array


def table_tensor(pattern: Pattern) -> torch.Tensor:
    """The same memory as `table`, as a tensor."""
    return pattern._tensor


def cached_per_pattern(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keeps the results of function(pattern, *arguments) for as long as an equal pattern lives.

    A CUDA graph may be reading them.
    """
    results: WeakKeyDictionary[Pattern, dict[Any, Result]] = WeakKeyDictionary()

    @functools.wraps(function)
    def cached(pattern: Pattern, *arguments: Any) -> Result:
        known = results.setdefault(pattern._first or pattern, {})
        if arguments not in known:
            known[arguments] = function(pattern, *arguments)
        return known[arguments]

    return cached


def _count(value: Any, name: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if not 0 <= count <= LARGEST_COUNT:
        raise InputError(f"{name} must be between 0 and {LARGEST_COUNT}, not {count}")
    return count


def _check_size(pairs: int, shape: tuple[int, int], held: int = 0) -> None:
    """`held` is the bytes that the pairs take already."""
    _count(pairs, "the number of pairs")
    needed = _BYTES_PER_PAIR * pairs + _BYTES_PER_POSITION * sum(shape) - held
    _check_memory(needed, f"building a pattern of {pairs:,} pairs and the shape {list(shape)}")


def _check_memory(needed: int, what: str) -> None:
    if needed > _NEVER_REFUSED and needed > (available := resources.available_memory()):
        raise InputError(
            f"{what} needs about {needed / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB is available"
        )


def _index_rows(indices: Any, name: str) -> np.ndarray:
    try:
        rows = indices.numpy(force=True) if isinstance(indices, torch.Tensor) else np.asarray(indices)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be two rows of integers of the same length") from error
    if rows.ndim != 2 or len(rows) != 2:
        raise InputError(f"{name} must have the shape [2, pairs], not {list(rows.shape)}")
    if rows.size and rows.dtype.kind not in "iu":
        raise InputError(f"{name} must hold integers, not {rows.dtype}")
    return rows.astype(np.int64, copy=False)


def _check_range(indices: np.ndarray, count: int, name: str) -> None:
    outside = np.flatnonzero((indices < 0) | (indices >= count))
    if len(outside):
        raise InputError(
            f"{name} index {indices[outside[0]]} (pair {outside[0]}) is out of range for {count} positions"
        )


def _attending_entries(mask: Any) -> np.ndarray:
    """[2, pairs] of a mask. A sparse matrix may hold weights: every positive entry attends."""
    if hasattr(mask, "tocoo"):
        entries = mask.tocoo()
        _check_entries(entries.data, entries.data >= 0)
        return np.stack([entries.row, entries.col])[:, entries.data > 0]
    if isinstance(mask, torch.Tensor):
        mask = mask.detach().cpu()
        if mask.layout != torch.strided:
            entries = mask.to_sparse_coo().coalesce()
            _check_entries(entries.values(), entries.values() >= 0)
            return entries.indices()[:, entries.values() > 0].numpy()
        mask = (mask.float() if mask.dtype == torch.bfloat16 else mask).numpy()
    if mask.dtype != bool:
        _check_entries(mask, (mask == 0) | (mask == 1))
    _check_size(int(np.count_nonzero(mask)), mask.shape)
    return np.stack(mask.nonzero())


def _check_entries(values: Any, allowed: Any) -> None:
    """An additive mask attends where it is zero, so reading one as a boolean mask would invert it."""
    if not allowed.all():
        raise InputError(
            f"a mask holds True and False, or 1 and 0, but this one holds {values[~allowed][0]}; "
            "for an additive mask pass `mask == 0`, and for weights `mask != 0`"
        )
