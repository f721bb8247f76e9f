"""Matrix products."""

from math import prod

from ...precision import is_worth_rounding
from ..ir.graph import FLOAT
from ..ir.strides import broadcast_shape
from .operators import define
from .reductions import sum_over
from .rows import on_rows
from .value import Builder, Call, Value

# What a product's operands are. Its gradients take after it, and precision.py must round the same ones.
EXACT, ROUNDABLE, PAIRS = range(3)


def operands_for(builder: Builder, depth: int, columns: int) -> int:
    return ROUNDABLE if is_worth_rounding(depth, columns) and not builder.exact else EXACT


def product(a: Value, b: Value, bias: Value | None = None, operands: int | None = None) -> Value:
    """Of [batch, rows, columns] operands. The other two inputs and the ReLU are for the fusion pass."""
    if a.dtype != FLOAT or b.dtype != FLOAT:
        raise NotImplementedError("a product of integer matrices")
    if a.shape[2] != b.shape[1] or (bias and not a.shape[2]):
        raise ValueError(f"shapes {a.shape} and {b.shape} do not multiply")
    operands = operands_for(a.builder, *b.shape[1:]) if operands is None else operands
    return a.emit("gemm", b, bias, None, None, relu=False, operands=operands)


def right_gradient(a: Value, b: Value, g: Value, operands: int = EXACT) -> Value:
    """aᵀ g, laid out like b."""
    if b.view.strides[1] == 1:
        return product(g.transpose(), a, operands=operands).transpose()
    return product(a.transpose(), g, operands=operands)


def _gradient(call: Call, g: Value) -> list[Value | None]:
    (a, b, bias, _, _), operands = call.inputs, call.attributes["operands"]
    by_bias = sum_over(g, (0, 1)).reshape(*bias.shape) if bias and bias.tracked else None
    by_b = right_gradient(a, b, g, operands) if b.tracked else None
    return [product(g, b.transpose(), operands=operands) if a.tracked else None, by_b, by_bias]


define("gemm", gradient=_gradient, products=lambda a, b, *_: 2 * prod(a) * b[2])


def times_matrix(x: Value, matrix: Value, bias: Value | None = None) -> Value:
    """x @ matrix + bias. The rows of x are taken in the order in which they lie in memory."""
    bias = bias and bias.expand(matrix.shape[1:])
    return on_rows(x, -1, lambda rows: product(rows.unsqueeze(0), matrix.unsqueeze(0), bias))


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
            return stacked(x.transpose()).transpose()
        return x.expand(batch + x.shape[-2:]).reshape(prod(batch), *x.shape[-2:])

    return product(stacked(a), stacked(b)).reshape(*batch, a.shape[-2], b.shape[-1])
