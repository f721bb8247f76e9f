"""The patterns that are profiled: random ones, and the user's."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch

from stagebench_kernels.attention import Pattern
from stagebench_kernels.errors import InputError

MOST_PAIRS = 20_000_000  # building a pattern takes some 100 bytes a pair

_READERS = {
    ".npy": lambda file: np.load(file, allow_pickle=False),
    ".npz": scipy.sparse.load_npz,
    ".mtx": scipy.io.mmread,
    ".pt": lambda file: torch.load(file, map_location="cpu", weights_only=True),
}


def random_pattern(shape: tuple[int, int], keys_per_query: int) -> Pattern:
    """Keys from anywhere, the worst case for the caches, and as many for each query, the best for gather."""
    generator = np.random.default_rng(0)
    keys = [generator.choice(shape[1], keys_per_query, replace=False) for _ in range(shape[0])]
    return Pattern(np.stack([np.arange(shape[0]).repeat(keys_per_query), np.concatenate(keys)]), shape)


def sweep(lengths: Sequence[int], densities: Sequence[float]) -> list[Pattern]:
    """Densities are rounded to a whole number of keys for each query, at least one."""
    sizes = sorted({(length, max(round(density * length), 1)) for length in lengths for density in densities})
    if math.prod(sizes[-1]) > MOST_PAIRS:
        raise InputError(
            f"length {max(lengths)} at density {max(densities)} has more than {MOST_PAIRS:,} pairs: "
            "lower --densities or --lengths"
        )
    return [random_pattern((length, length), keys_per_query) for length, keys_per_query in sizes]


def read_pattern(path: Path) -> Pattern:
    """A mask, or an integer array [2, edges] as an edge index. No code in the file is run."""
    if path.suffix not in _READERS:
        raise InputError(f"{path}: a pattern file ends in one of {', '.join(_READERS)}")
    try:
        with path.open("rb") as file:
            content = _READERS[path.suffix](file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception:  # each reader has its own ways to fail on a file of another kind
        content = None
    if not hasattr(content, "shape"):
        raise InputError(f"{path} does not hold one matrix, as numpy.save, scipy or torch.save writes it")
    try:
        pattern = _as_pattern(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not pattern.pair_count:
        raise InputError(f"{path}: the pattern has no pairs")
    return pattern


def _as_pattern(matrix: Any) -> Pattern:
    if isinstance(matrix, torch.Tensor) and matrix.layout == torch.strided and not matrix.is_floating_point():
        matrix = matrix.numpy()
    if isinstance(matrix, np.ndarray) and matrix.dtype.kind in "iu" and matrix.shape[:-1] == (2,):
        return Pattern.from_edge_index(matrix, int(matrix.max(initial=0)) + 1)
    return Pattern.from_mask(matrix)
