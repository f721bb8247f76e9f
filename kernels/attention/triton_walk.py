"""What the Triton kernels share: reading rows, and walking a program's part of a pattern (triton_layout.py).

A program owns a block of queries (or keys) of one head. It takes a step for each tile, with `tl.dot`, and
then visits the n-th pair of the rest of all its rows at once. In both kinds of step, values per pair are
[rows, columns]: the rest has one column.

A matrix is (tensor, batch stride, head stride, position stride, width), and is contiguous along its rows.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ..triton_dot import dot

# Triton compiles a kernel anew for an integer that is 1, no multiple of 16, or wider than 32 bits, and inside
# a tuple it cannot be told not to. So a number n is passed as DISGUISE + 16 n.
DISGUISE = tl.constexpr(1 << 40)


@triton.jit
def number(disguised):
    return (disguised - DISGUISE) >> 4


@triton.jit
def count(disguised):
    return number(disguised).to(tl.int32)


@triton.jit
def matrix(x, UNIT: tl.constexpr):
    """Its numbers come in multiples of UNIT, which lets Triton load that many elements at once."""
    return x[0], number(x[1]) * UNIT, number(x[2]) * UNIT, number(x[3]) * UNIT, count(x[4]) * UNIT


@triton.jit
def own_entry(entries, length, heads, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """This program's (sample, head), its row of `entries`, and the positions of the block that starts it."""
    # One grid axis, since the others end at 65,535.
    entry, head = entries + tl.program_id(0) % length * WIDTH, tl.program_id(0) // length
    return (head // heads, head % heads), entry, tl.load(entry) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def address(x, head, positions):
    return x[0] + head[0] * x[1] + head[1] * x[2] + positions * x[3]


@triton.jit
def load_rows(x, head, positions, wanted, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(address(x, head, positions) + columns, mask=wanted & (columns < x[4]), other=0.0)


@triton.jit
def store_rows(x, head, positions, wanted, values):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(
        address(x, head, positions) + columns, values.to(x[0].dtype.element_ty), wanted & (columns < x[4])
    )


@triton.jit
def store_result(whole, partial, head, part, rows, positions, values, UNIT: tl.constexpr):
    """A part of a divided block leaves its result in `partial`, for the kernel `merge`."""
    place = tl.load(part + 5) + tl.zeros_like(rows)
    store_rows(matrix(whole, UNIT), head, rows, (rows < positions) & (place < 0), values)
    if partial is not None:
        store_rows(
            matrix(partial, UNIT), head, place * rows.shape[0] + rows % rows.shape[0], place >= 0, values
        )


@triton.jit
def dots(own, others, TILE: tl.constexpr):
    if TILE:
        return dot(own, tl.trans(others), tl.zeros([own.shape[0], others.shape[0]], tl.float32))
    else:
        return tl.sum(own.to(tl.float32) * others.to(tl.float32), 1, keep_dims=True)


@triton.jit
def add_weighted(sums, weights, others, TILE: tl.constexpr):
    if TILE:
        return dot(weights.to(others.dtype), others, sums)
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
def _in_tile(tiles, tile, rows, others, BY_KEY: tl.constexpr):
    """Whether each pair attends, and its number. `others` is a row or a column."""
    if BY_KEY:
        queries, keys = others, rows
    else:
        queries, keys = rows, others
    line = tile.to(tl.int64) * rows.shape[0] + queries % rows.shape[0]
    bits, place = tl.load(tiles[0] + line).to(tl.uint64), (keys % rows.shape[0]).to(tl.uint64)
    later = bits >> place
    return (later & 1) != 0, tl.load(tiles[1] + line) + _count_bits(bits ^ (later << place))


@triton.jit
def _offsets(bias, head, live, pairs):
    """What is added to the scores: the bias, or minus infinity for a pair that does not attend."""
    if bias is None:
        return tl.where(live, 0.0, -float("inf"))
    else:
        return tl.load(address(matrix(bias, 1), head, pairs), mask=live, other=-float("inf"))


@triton.jit
def _is_spoiled(state):
    zero = 0.0
    for index in tl.static_range(len(state)):
        zero += tl.sum(state[index] - state[index])
    return zero != 0


@triton.jit
def walk_part(
    STEP: tl.constexpr, start, operands, bias, grad_bias, dropout, walk, tiles, head, part, rows,
    own_count, other_count, BY_KEY: tl.constexpr,
):  # fmt: skip
    """Folds STEP over the part. A step's `visit` is (head, others, wanted, queries, live, pairs, offsets), of
    which `others` are the rows that it loads where `wanted`, and the last four describe its pairs.
    """
    _, tile_others, tile_numbers, tile_gaps, rest_starts, rest_others, rest_pairs = walk
    ROWS: tl.constexpr = rows.shape[0]
    state, first_entry, first_step = start, tl.load(part + 1), tl.load(part + 3)
    repeated = 0
    if tiles is not None:
        end_entry = tl.load(part + 2)
        for entry in range(first_entry, end_entry):
            span, tile = tl.load(tile_others + entry) + tl.arange(0, ROWS), tl.load(tile_numbers + entry)
            attends, numbers = _in_tile(tiles, tile, rows, span[None, :], BY_KEY)
            offsets = tl.zeros([ROWS, ROWS], tl.float32)
            if bias is not None or tl.load(tile_gaps + entry) > 0:
                offsets = _offsets(bias, head, _in_tile(tiles, tile, rows, span[None, :], BY_KEY)[0], numbers)
            queries = span[None, :] if BY_KEY else rows
            visit = head, span[:, None], span[:, None] < other_count, queries, attends, numbers, offsets
            state = STEP(state, operands, grad_bias, dropout, visit, True)
        # A product multiplies masked pairs by zero, which spreads a NaN. Single columns leave them out.
        if _is_spoiled(state):
            state, repeated = start, (end_entry - first_entry) * ROWS
    first = tl.load(rest_starts + rows, mask=rows < own_count, other=0)
    length = tl.load(rest_starts + rows + 1, mask=rows < own_count, other=0) - first
    for step in range(first_step - repeated, tl.load(part + 4)):
        live = (step + tl.zeros_like(rows) >= first_step) & (step < length)
        others = tl.load(rest_others + first + step, mask=live, other=0)
        pairs = tl.load(rest_pairs + first + step, mask=live, other=0)
        if tiles is not None:  # noqa: SIM102 (the first is settled at compile time)
            if step < first_step:
                column = step - first_step + repeated
                others += tl.load(tile_others + first_entry + column // ROWS) + column % ROWS
                live, pairs = _in_tile(
                    tiles, tl.load(tile_numbers + first_entry + column // ROWS), rows, others, BY_KEY
                )
        single = (
            head,
            others,
            live,
            others if BY_KEY else rows,
            live,
            pairs,
            _offsets(bias, head, live, pairs),
        )
        state = STEP(state, operands, grad_bias, dropout, single, False)
    return state
