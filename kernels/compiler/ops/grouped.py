"""Products whose rows come in groups, each with a matrix of its own. `ends` says where each group ends."""

from math import prod

from .operators import define
from .value import Call, Value


def grouped_product(rows: Value, matrices: Value, ends: Value) -> Value:
    return rows.emit("grouped_gemm", matrices, ends)


def _product_gradient(call: Call, g: Value) -> list[Value | None]:
    rows, matrices, ends = call.inputs
    by_rows = grouped_product(g, matrices.transpose(), ends) if rows.tracked else None
    if not matrices.tracked:
        return [by_rows]
    if matrices.view.strides[1] == 1:  # laid out like them
        return [by_rows, g.emit("grouped_outer", rows, ends).transpose()]
    return [by_rows, rows.emit("grouped_outer", g, ends)]


def _outer_gradient(call: Call, g: Value) -> list[Value | None]:
    a, b, ends = call.inputs
    by_a = grouped_product(b, g.transpose(), ends) if a.tracked else None
    return [by_a, grouped_product(a, g, ends) if b.tracked else None]


define("grouped_gemm", gradient=_product_gradient, products=lambda a, b, *_: 2 * prod(a) * b[2])
define("grouped_outer", gradient=_outer_gradient, products=lambda a, b, *_: 2 * prod(a) * b[1])
