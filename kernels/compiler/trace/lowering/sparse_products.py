"""Products with a constant sparse matrix: PyTorch's own kind, or a dense one that is mostly zeros."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.graph import FLOAT
from ...ops.movement import take
from ...ops.value import Value
from .arithmetic import added
from .bags import reduce_bags
from .rules import Rule, require

_SMALLEST_WORTH_LISTING = 1 << 16
_DENSEST_WORTH_LISTING = 0.03  # a listed entry costs as much as 10 to 20 dense ones


def as_sparse(matrix: Value) -> Tensor | None:
    """A large constant with few entries, such as word counts or an adjacency matrix."""
    constant = matrix.view.buffer in matrix.builder.constants and not matrix.tracked
    large = matrix.rank == 2 and matrix.size >= _SMALLEST_WORTH_LISTING
    if matrix.origin is None or not (constant and large and matrix.dtype == FLOAT):
        return None
    values = matrix.origin.numpy(force=True)
    present = values != 0  # NumPy finds them several times faster than `to_sparse`
    if np.count_nonzero(present) > _DENSEST_WORTH_LISTING * matrix.size or not present.any():
        return None
    matrix.known()  # the plan now depends on its values
    places = np.stack(np.divmod(np.flatnonzero(present), matrix.shape[1]))
    entries = torch.from_numpy(values[tuple(places)])
    return torch.sparse_coo_tensor(torch.from_numpy(places), entries, matrix.shape, check_invariants=False)


def _times(matrix: Tensor, dense: Value, reduce: str = "sum", transposed: bool = False) -> Value:
    """Along the first axis of `dense`."""
    plain = matrix.ndim == 2 and not matrix.dense_dim() and matrix.dtype == FLOAT
    require(plain and not matrix.requires_grad and isinstance(dense, Value), "a sparse tensor")
    listed = matrix.to_sparse_coo()  # an entry that is listed twice counts twice
    sides = listed._indices().flip(0) if transposed else listed._indices()
    targets, sources, weights = (dense.builder.constant(each.clone()) for each in (*sides, listed._values()))
    rows = take(dense.reshape(dense.shape[0], -1), 0, sources) * weights.unsqueeze(1)
    count = matrix.shape[transposed]
    return reduce_bags(rows, targets, count, reduce.removeprefix("a")).reshape(count, *dense.shape[1:])


def sparse_matmul(a: Any, other: Any, reduce: str = "sum") -> Value:
    if isinstance(a, Tensor):
        axis = max(other.rank - 2, 0)
        return _times(a, other.move(axis, 0), reduce).move(0, axis)
    return _times(other, a.move(-1, 0), transposed=True).move(0, -1)


def _linear(input: Any, weight: Any, bias: Value | None = None) -> Value:
    product = sparse_matmul(input, weight.t() if isinstance(weight, Tensor) else weight.transpose())
    return product + bias if bias else product


_CALLS: dict[Callable[..., Value], list[Any]] = {
    sparse_matmul: [torch.sparse.mm, torch.mm, Tensor.mm, torch.matmul, Tensor.matmul, torch.mv, Tensor.mv],
    _linear: [F.linear],
    partial(added, sparse_matmul): [torch.sparse.addmm, torch.addmm, Tensor.addmm],
}
SPARSE_RULES = {call: Rule(rule) for rule, calls in _CALLS.items() for call in calls}
