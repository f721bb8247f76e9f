"""Matrix products."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from ..layout import broadcast_shape, inverse
from ..value import FLOAT, Value, empty
from .reductions import sum_over

if TYPE_CHECKING:
    from ..gradients import Gradients

_VECTOR = 16  # the widest; a plan does not depend on the instruction set
_TRANSPOSE_COST = 0.5  # multiply-adds of whole vectors per element moved


def packed(matrix: Value) -> Value:
    """As the right operand of a product must be. The copy records no gradient."""
    copies = matrix.graph.copies
    if matrix.view not in copies:
        copies[matrix.view] = matrix.detach().with_adjacent_columns()
    return copies[matrix.view]


def _product(a: Value, b: Value, bias: Value | None = None) -> Value:
    result = empty(a.graph, (*a.shape[:2], b.shape[2]))
    a.graph.emit("gemm", (a, packed(b), bias, None, None), (result,), (False,))
    return result


def _cost(a: Value, b: Value, transposed_afterwards: bool) -> float:
    (m, k), n = a.shape[1:], b.shape[2]
    moved = m * n * transposed_afterwards + k * n * (n > 1 and b.view.strides[2] != 1)
    return m * k * -(-n // _VECTOR) + _TRANSPOSE_COST * moved


def right_gradient(a: Value, b: Value, g: Value) -> Value:
    """aᵀ g for [batch, rows, columns] operands, computed as it stands or transposed, whichever is cheaper."""
    by_columns = b.view.strides[1] == 1
    if _cost(g.transpose(), a, not by_columns) < _cost(a.transpose(), g, by_columns):
        return _product(g.transpose(), a).transpose()
    return _product(a.transpose(), g)


def _batched(a: Value, b: Value, bias: Value | None = None) -> Value:
    if a.dtype != FLOAT or b.dtype != FLOAT:
        raise NotImplementedError("a product of integer matrices")
    if a.shape[2] != b.shape[1]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not multiply")
    result = _product(a, b, bias)

    def backward(gradients: Gradients, g: Value) -> None:
        if bias and bias.tracked:
            gradients.add(bias, sum_over(g, (0, 1)).reshape(-1))
        if b.tracked:
            gradients.add(b, right_gradient(a, b, g))
        if a.tracked:
            gradients.add(a, _product(g, b.transpose()))

    a.graph.differentiate_with(backward, (a, b, bias), (result,), b.view)
    return result


def times_matrix(x: Value, matrix: Value, bias: Value | None = None) -> Value:
    """x @ matrix + bias. The rows of x are taken in the order in which they lie in memory."""
    order = (*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1)
    stored = x.permute(order)
    bias = bias and bias.expand(matrix.shape[1:]).with_adjacent_columns()
    result = _batched(stored.reshape(1, -1, x.shape[-1]), matrix.unsqueeze(0), bias)
    return result.reshape(*stored.shape[:-1], -1).permute(inverse(order))


def matmul(a: Value, b: Value) -> Value:
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).select(-1, 0)
    if b.rank == 2:
        return times_matrix(a, b)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).select(-2, 0)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])

    def stacked(x: Value) -> Value:
        if x.view.strides[-2] == 1 != x.view.strides[-1]:  # any copy then moves whole rows
            return stacked_as_is(x.transpose()).transpose()
        return stacked_as_is(x)

    def stacked_as_is(x: Value) -> Value:
        return x.expand(batch + x.shape[-2:]).reshape(prod(batch), *x.shape[-2:])

    return _batched(stacked(a), stacked(b)).reshape(*batch, a.shape[-2], b.shape[-1])
