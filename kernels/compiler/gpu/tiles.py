"""Triton functions that each compute one tile of one instruction, for one run.

An operand is (pointer, *strides), with the axes of its operator's signature in csrc/cpu/operators.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ...triton_dot import dot


@triton.jit
def _span(block, LENGTH: tl.constexpr):
    return block * LENGTH + tl.arange(0, LENGTH)


@triton.jit
def _below(positions, END: tl.constexpr):
    """A constant where the tiles divide the axis, so that no mask is left in the code."""
    if END // positions.numel * positions.numel == END:
        return tl.full(positions.shape, True, tl.int1)
    else:
        return positions < END


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def _at(matrix, rows, columns):
    return matrix[0] + rows * matrix[1] + columns * matrix[2]


@triton.jit
def _of(matrices, outer, rows, columns):
    return matrices[0] + outer * matrices[1] + rows * matrices[2] + columns * matrices[3]


@triton.jit
def _place(tile, M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The matrix, the rows and the columns of a tile among [matrices, M, N]."""
    DOWN: tl.constexpr = (M + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    rows, columns = _span(tile // ACROSS % DOWN, ROWS), _span(tile % ACROSS, COLUMNS)
    return tile // (DOWN * ACROSS), rows[:, None], columns[None, :]


@triton.jit
def gather(
    tile, cursor, rows, data, batch,
    FULL: tl.constexpr, WIDTH: tl.constexpr, ELEMENTS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Copies this step's rows of one column of the data. Its operands are plain pointers."""
    element = _span(tile, SIZE)
    inside = _below(element, ELEMENTS)
    row = tl.load(rows + tl.load(cursor) * FULL + element // WIDTH, inside)
    tl.store(batch + element, tl.load(data + row * WIDTH + element % WIDTH, inside), inside)


@triton.jit
def gemm(
    tile, a, b, bias, addend, gate, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RELU: tl.constexpr, BF16: tl.constexpr,
):  # fmt: skip
    outer, rows, columns = _place(tile, M, N, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range((K + DEPTH - 1) // DEPTH):
        terms = _span(block, DEPTH)
        left = _load(_of(a, outer, rows, terms[None, :]), _below(rows, M) & _below(terms[None, :], K))
        right = _load(_of(b, outer, terms[:, None], columns), _below(terms[:, None], K) & _below(columns, N))
        if BF16:
            left, right = left.to(tl.bfloat16), right.to(tl.bfloat16)
        total = dot(left, right, total)
    inside = _below(rows, M) & _below(columns, N)
    if bias is not None:
        total += _load(bias[0] + columns * bias[1], _below(columns, N))
    if addend is not None:
        total += _load(_of(addend, outer, rows, columns), inside)
    if RELU:
        total = tl.where(total < 0, 0.0, total)
    if gate is not None:
        total = tl.where(_load(_of(gate, outer, rows, columns), inside) <= 0, 0.0, total)
    tl.store(_of(out, outer, rows, columns), total, inside)


@triton.jit
def sum_columns(
    tile, x, out, OUTER: tl.constexpr, TERMS: tl.constexpr, INNER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sums = _span(tile, COLUMNS)[None, :]
    inside, total = _below(sums, OUTER * INNER), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range((TERMS + ROWS - 1) // ROWS):
        terms = _span(block, ROWS)[:, None]
        total += _load(_of(x, sums // INNER, terms, sums % INNER), _below(terms, TERMS) & inside)
    tl.store(_at(out, sums // INNER, sums % INNER), tl.sum(total, 0, keep_dims=True), inside)


@triton.jit
def _whole_rows(tile, R: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = _span(tile, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return rows, columns, _below(rows, R) & _below(columns, C)


@triton.jit
def _row_sums(x):
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _normalized(x, inside, C: tl.constexpr, CENTRE: tl.constexpr, EPS: tl.constexpr):
    """And each row's scale."""
    if CENTRE:
        x = tl.where(inside, x - _row_sums(x) / C, 0.0)
    scale = 1.0 / tl.sqrt(_row_sums(x * x) / C + EPS)
    return tl.where(inside, x * scale, 0.0), scale


@triton.jit
def normalize(
    tile, x, weight, bias, y, R: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CENTRE: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = _whole_rows(tile, R, C, ROWS, COLUMNS)
    result = _normalized(_load(_at(x, rows, columns), inside), inside, C, CENTRE, EPS)[0]
    if weight is not None:
        result *= _load(weight[0] + columns * weight[1], _below(columns, C))
    if bias is not None:
        result += _load(bias[0] + columns * bias[1], _below(columns, C))
    tl.store(_at(y, rows, columns), result, inside)


@triton.jit
def normalize_backward(
    tile, dy, x, weight, dx, weight_parts, bias_parts, R: tl.constexpr, C: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CENTRE: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """The weight's and the bias's gradients get a row for each tile, which a later instruction sums."""
    rows, columns, inside = _whole_rows(tile, R, C, ROWS, COLUMNS)
    normal, scale = _normalized(_load(_at(x, rows, columns), inside), inside, C, CENTRE, EPS)
    g = _load(_at(dy, rows, columns), inside)
    if weight_parts is not None:
        tl.store(_at(weight_parts, tile, columns), tl.sum(g * normal, 0, keep_dims=True), _below(columns, C))
    if bias_parts is not None:
        tl.store(_at(bias_parts, tile, columns), tl.sum(g, 0, keep_dims=True), _below(columns, C))
    if weight is not None:
        g *= _load(weight[0] + columns * weight[1], _below(columns, C))
    along = g - normal * (_row_sums(g * normal) / C)
    if CENTRE:
        along -= _row_sums(g) / C
    if dx is not None:
        tl.store(_at(dx, rows, columns), along * scale, inside)


@triton.jit
def softmax(
    tile, x, y, R: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LOGARITHM: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = _whole_rows(tile, R, C, ROWS, COLUMNS)
    scores = tl.where(_below(columns, C), _load(_at(x, rows, columns), inside), -float("inf"))
    scores -= tl.max(scores, 1, keep_dims=True)
    total = _row_sums(tl.exp(scores))
    tl.store(_at(y, rows, columns), scores - tl.log(total) if LOGARITHM else tl.exp(scores) / total, inside)


@triton.jit
def softmax_backward(
    tile, dy, y, dx, R: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LOGARITHM: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = _whole_rows(tile, R, C, ROWS, COLUMNS)
    g, result = _load(_at(dy, rows, columns), inside), _load(_at(y, rows, columns), inside)
    if LOGARITHM:
        g -= tl.exp(result) * _row_sums(g)
    else:
        g = result * (g - _row_sums(g * result))
    tl.store(_at(dx, rows, columns), g, inside)


@triton.jit
def lookup(
    tile, table, index, out, OUTER: tl.constexpr, N: tl.constexpr, J: tl.constexpr, C: tl.constexpr,
    SIZE: tl.constexpr,
):  # fmt: skip
    """An index out of range gives NaN. PyTorch then repeats the step, and reports it."""
    element = _span(tile, SIZE)
    outer, entry, column = element // (J * C), element // C % J, element % C
    inside = _below(element, OUTER * J * C)
    row = tl.load(_at(index, outer, entry), inside, 0)
    valid = (row >= 0) & (row < N)
    found = tl.where(valid, _load(_of(table, outer, row, column), inside & valid), float("nan"))
    tl.store(_of(out, outer, entry, column), found, inside)


@triton.jit
def short_lookup_backward(
    tile, g, index, out, OUTER: tl.constexpr, N: tl.constexpr, J: tl.constexpr, C: tl.constexpr,
    SIZE: tl.constexpr,
):  # fmt: skip
    """Each element goes through its table's few entries."""
    element = _span(tile, SIZE)
    outer, row, column = element // (N * C), element // C % N, element % C
    inside, total = _below(element, OUTER * N * C), tl.zeros((SIZE,), tl.float32)
    for entry in range(J):
        named = tl.load(_at(index, outer, entry), inside, -1) == row
        total += _load(_of(g, outer, entry, column), inside & named)
    tl.store(_of(out, outer, row, column), total, inside)


@triton.jit
def lookup_backward(
    tile, g, index, out, N: tl.constexpr, J: tl.constexpr, C: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A product with the one-hot matrix of the index. Unlike atomics, it gives the same bits every time."""
    outer, rows, columns = _place(tile, N, C, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range((J + DEPTH - 1) // DEPTH):
        entries = _span(block, DEPTH)
        named = tl.load(_at(index, outer, entries), _below(entries, J), -1)[None, :] == rows
        terms = _load(
            _of(g, outer, entries[:, None], columns), _below(entries[:, None], J) & _below(columns, C)
        )
        total = dot(named.to(tl.float32), terms, total)
    tl.store(_of(out, outer, rows, columns), total, _below(rows, N) & _below(columns, C))
