"""What the Triton kernels share: reading rows, and walking a program's part of a pattern (triton_layout.py).

A program owns a block of queries (or keys) of one head. It takes a step for each tile, with `tl.dot`, and
then visits the n-th pair of the rest of all its rows at once. In both kinds of step, values per pair are
[rows, columns]: the rest has one column.

A matrix comes as (tensor, batch stride, head stride, position stride), and is contiguous along its rows.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def own_entry(entries, count, heads, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """This program's (sample, head), its row of `entries`, and the positions of the block that starts it."""
    # One grid axis, since the others end at 65,535. A head's offset grows out of this 64-bit number.
    program = tl.program_id(0).to(tl.int64)
    entry = entries + program % count * WIDTH
    head = program // count
    return (head // heads, head % heads), entry, tl.load(entry) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def nestable(matrix):
    """A stride of 1 is compiled into a constant, which Triton 3.6 loses inside a nested tuple."""
    return matrix[0], tl.cast(matrix[1], tl.int64), tl.cast(matrix[2], tl.int64), tl.cast(matrix[3], tl.int64)


@triton.jit
def address(matrix, head, positions):
    return matrix[0] + head[0] * matrix[1] + head[1] * matrix[2] + positions.to(tl.int64) * matrix[3]


@triton.jit
def load_rows(matrix, head, positions, wanted, DIM: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(address(matrix, head, positions) + columns, mask=wanted & (columns < DIM), other=0.0)


@triton.jit
def store_rows(matrix, head, positions, wanted, values, DIM: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    addresses = address(matrix, head, positions) + columns
    tl.store(addresses, values.to(matrix[0].dtype.element_ty), mask=wanted & (columns < DIM))


@triton.jit
def store_result(whole, partial, head, part, rows, positions, values, DIM: tl.constexpr):
    """A part of a divided block leaves its result in `partial`, for the kernel `merge`."""
    place = tl.load(part + 5) + tl.zeros_like(rows)
    store_rows(whole, head, rows, (rows < positions) & (place < 0), values, DIM)
    if partial is not None:
        store_rows(partial, head, place * rows.shape[0] + rows % rows.shape[0], place >= 0, values, DIM)


@triton.jit
def dots(own, others, TILE: tl.constexpr):
    if TILE:
        return tl.dot(own, tl.trans(others), input_precision="ieee")
    else:
        return tl.sum(own.to(tl.float32) * others.to(tl.float32), 1, keep_dims=True)


@triton.jit
def add_weighted(sums, weights, others, TILE: tl.constexpr):
    if TILE:
        return tl.dot(weights.to(others.dtype), others, sums, input_precision="ieee")
    else:
        return sums + weights * others.to(tl.float32)


@triton.jit
def _count_bits(x):
    """The compiler makes one instruction of this; the interpreter has no libdevice."""
    x -= (x >> 1) & 0x5555555555555555
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    return (tl.mul(x, 0x0101010101010101, sanitize_overflow=False) >> 56).to(tl.int32)


@triton.jit
def _in_tile(tiles, number, rows, others, BY_KEY: tl.constexpr):
    """The queries, whether each pair attends, and its number. `others` is a row or a column."""
    if BY_KEY:
        queries, keys = others, rows
    else:
        queries, keys = rows, others
    line = number.to(tl.int64) * rows.shape[0] + queries % rows.shape[0]
    bits, place = tl.load(tiles[0] + line).to(tl.uint64), (keys % rows.shape[0]).to(tl.uint64)
    later = bits >> place
    return queries, (later & 1) != 0, tl.load(tiles[1] + line) + _count_bits(bits ^ (later << place))


@triton.jit
def _is_spoiled(state):
    zero = 0.0
    for index in tl.static_range(len(state)):
        zero += tl.sum(state[index] - state[index])
    return zero != 0


@triton.jit
def walk_part(
    STEP: tl.constexpr, start, operands, bias, grad_bias, dropout, walk, tiles, head, part, rows,
    own_count, other_count, D: tl.constexpr, DV: tl.constexpr, BY_KEY: tl.constexpr,
):  # fmt: skip
    """Folds STEP over the part. A step's `visit` is (head, others, wanted, queries, live, pairs), of which
    `others` are the rows that it loads where `wanted`, and the last three describe its pairs.
    """
    _, tile_others, tile_numbers, rest_starts, rest_others, rest_pairs = walk
    state = start
    if tiles is not None:
        first_entry, end_entry = tl.load(part + 1), tl.load(part + 2)
        for entry in range(first_entry, end_entry):
            span = tl.load(tile_others + entry) + tl.arange(0, rows.shape[0])
            queries, live, pairs = _in_tile(tiles, tl.load(tile_numbers + entry), rows, span[None, :], BY_KEY)
            visit = head, span[:, None], span[:, None] < other_count, queries, live, pairs
            state = STEP(state, operands, bias, grad_bias, dropout, visit, D, DV, True)
        # A product multiplies masked pairs by zero, which spreads a NaN. Single columns leave them out.
        if _is_spoiled(state):
            state = start
            for again in range(first_entry, end_entry):
                corner, number = (
                    tl.load(tile_others + again) + tl.zeros_like(rows),
                    tl.load(tile_numbers + again),
                )
                for column in range(rows.shape[0]):
                    query, attends, pair = _in_tile(tiles, number, rows, corner + column, BY_KEY)
                    single = head, corner + column, attends, query, attends, pair
                    state = STEP(state, operands, bias, grad_bias, dropout, single, D, DV, False)
    first = tl.load(rest_starts + rows, mask=rows < own_count, other=0)
    count = tl.load(rest_starts + rows + 1, mask=rows < own_count, other=0) - first
    for step in range(tl.load(part + 3), tl.load(part + 4)):
        left = step < count
        others = tl.load(rest_others + first + step, mask=left, other=0)
        numbers = tl.load(rest_pairs + first + step, mask=left, other=0)
        scattered = head, others, left, others if BY_KEY else rows, left, numbers
        state = STEP(state, operands, bias, grad_bias, dropout, scattered, D, DV, False)
    return state
