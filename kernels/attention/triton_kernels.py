"""Sparse attention in Triton.

A program owns ROWS queries (or keys) of one head, and visits the n-th pair of all of them at once. Nothing
is written by two programs, so there are no atomics and results repeat bit for bit. Values are cast to fp32
as they are loaded. Strides are (batch, head, position); the last dimension is contiguous.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _own_rows(starts, positions, ROWS: tl.constexpr):
    """This program's head (counted over the batch), rows, and their first pairs and numbers of pairs."""
    # One grid axis, since the others end at 65,535. Every offset below grows out of this 64-bit number.
    program = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(positions, ROWS)
    rows = program % blocks * ROWS + tl.arange(0, ROWS)
    first = tl.load(starts + rows, mask=rows < positions, other=0)
    count = tl.load(starts + rows + 1, mask=rows < positions, other=0) - first
    return program // blocks, rows, first.to(tl.int64), count


@triton.jit
def _head(tensor, strides, head, heads):
    return tensor + head // heads * strides[0] + head % heads * strides[1]


@triton.jit
def _load_rows(matrix, strides, rows, wanted, DIM: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    addresses = matrix + rows.to(tl.int64)[:, None] * strides[2] + columns
    return tl.load(addresses, mask=wanted[:, None] & (columns < DIM), other=0.0).to(tl.float32)


@triton.jit
def _store_rows(matrix, strides, rows, wanted, values, DIM: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    addresses = matrix + rows[:, None] * strides[2] + columns
    tl.store(addresses, values.to(matrix.dtype.element_ty), mask=wanted[:, None] & (columns < DIM))


@triton.jit
def _softmax_step(largest, total, score):
    """One more score: the new maximum and total, the factor for earlier terms, and this score's term."""
    larger = tl.where(score > largest, score, largest)
    decay, term = tl.exp(largest - larger), tl.exp(score - larger)
    return larger, total * decay + term, decay, term


@triton.jit
def _softmax_start(ROWS: tl.constexpr):
    # The lowest finite number rather than -inf, so that scores of -inf give zeros and not NaN.
    return tl.full([ROWS], -3.4028234e38, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def forward(
    q, k, v, bias, out, scores, query_starts, pair_keys,
    q_strides, k_strides, v_strides, bias_strides, out_strides,
    heads, queries, pairs, scale,
    D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Scores, softmax and the weighted sum in one pass. It keeps the scores, [batch, heads, pairs]."""
    head, rows, first, count = _own_rows(query_starts, queries, ROWS)
    k, v = _head(k, k_strides, head, heads), _head(v, v_strides, head, heads)
    q_rows = _load_rows(_head(q, q_strides, head, heads), q_strides, rows, count > 0, D, D_PADDED)
    largest, total = _softmax_start(ROWS)
    mixed = tl.zeros([ROWS, DV_PADDED], tl.float32)
    for slot in range(tl.max(count)):
        live, pair = slot < count, first + slot
        keys = tl.load(pair_keys + pair, mask=live, other=0)
        score = tl.sum(q_rows * _load_rows(k, k_strides, keys, live, D, D_PADDED), axis=1) * scale
        if bias is not None:
            score += tl.load(_head(bias, bias_strides, head, heads) + pair, mask=live, other=0.0)
        tl.store(scores + head * pairs + pair, score, mask=live)
        largest, total, decay, term = _softmax_step(largest, total, tl.where(live, score, -float("inf")))
        mixed = mixed * decay[:, None] + term[:, None] * _load_rows(v, v_strides, keys, live, DV, DV_PADDED)
    mixed /= tl.where(total == 0, 1.0, total)[:, None]
    _store_rows(_head(out, out_strides, head, heads), out_strides, rows, rows < queries, mixed, DV, DV_PADDED)


@triton.jit
def backward_queries(
    k, v, grad_out, grad_q, scores, weights, grad_scores, query_starts, pair_keys,
    k_strides, v_strides, grad_out_strides, grad_q_strides,
    heads, queries, pairs, scale,
    D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradient of q. It leaves each pair's weight and its score's gradient for `backward_keys`."""
    head, rows, first, count = _own_rows(query_starts, queries, ROWS)
    k, v = _head(k, k_strides, head, heads), _head(v, v_strides, head, heads)
    grad_out = _head(grad_out, grad_out_strides, head, heads)
    grad_rows = _load_rows(grad_out, grad_out_strides, rows, count > 0, DV, DV_PADDED)

    # The weighted mean of the weights' gradients equals grad_out . out, but a half-precision out is too
    # coarse for the difference below.
    largest, total = _softmax_start(ROWS)
    mean = tl.zeros([ROWS], tl.float32)
    for slot in range(tl.max(count)):
        live, pair = slot < count, first + slot
        keys = tl.load(pair_keys + pair, mask=live, other=0)
        score = tl.load(scores + head * pairs + pair, mask=live, other=-float("inf"))
        grad_weight = tl.sum(grad_rows * _load_rows(v, v_strides, keys, live, DV, DV_PADDED), axis=1)
        largest, total, decay, term = _softmax_step(largest, total, score)
        mean = mean * decay + term * grad_weight
    total = tl.where(total == 0, 1.0, total)
    mean /= total

    mixed = tl.zeros([ROWS, D_PADDED], tl.float32)
    for slot in range(tl.max(count)):
        live, pair = slot < count, first + slot
        keys = tl.load(pair_keys + pair, mask=live, other=0)
        score = tl.load(scores + head * pairs + pair, mask=live, other=-float("inf"))
        grad_weight = tl.sum(grad_rows * _load_rows(v, v_strides, keys, live, DV, DV_PADDED), axis=1)
        weight = tl.exp(score - largest) / total
        grad_score = weight * (grad_weight - mean)
        tl.store(weights + head * pairs + pair, weight, mask=live)
        tl.store(grad_scores + head * pairs + pair, grad_score, mask=live)
        mixed += grad_score[:, None] * _load_rows(k, k_strides, keys, live, D, D_PADDED)
    grad_q = _head(grad_q, grad_q_strides, head, heads)
    _store_rows(grad_q, grad_q_strides, rows, rows < queries, mixed * scale, D, D_PADDED)


@triton.jit
def backward_keys(
    q, grad_out, grad_k, grad_v, weights, grad_scores, key_starts, by_key_queries, by_key_pairs,
    q_strides, grad_out_strides, grad_k_strides, grad_v_strides,
    heads, keys, pairs, scale,
    D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradients of k and v, over the transposed pattern."""
    head, rows, first, count = _own_rows(key_starts, keys, ROWS)
    q, grad_out = _head(q, q_strides, head, heads), _head(grad_out, grad_out_strides, head, heads)
    k_sums = tl.zeros([ROWS, D_PADDED], tl.float32)
    v_sums = tl.zeros([ROWS, DV_PADDED], tl.float32)
    for slot in range(tl.max(count)):
        live = slot < count
        queries = tl.load(by_key_queries + first + slot, mask=live, other=0)
        pair = head * pairs + tl.load(by_key_pairs + first + slot, mask=live, other=0)
        grad_score = tl.load(grad_scores + pair, mask=live, other=0.0)
        weight = tl.load(weights + pair, mask=live, other=0.0)
        k_sums += grad_score[:, None] * _load_rows(q, q_strides, queries, live, D, D_PADDED)
        v_sums += weight[:, None] * _load_rows(grad_out, grad_out_strides, queries, live, DV, DV_PADDED)
    grad_k, grad_v = _head(grad_k, grad_k_strides, head, heads), _head(grad_v, grad_v_strides, head, heads)
    _store_rows(grad_k, grad_k_strides, rows, rows < keys, k_sums * scale, D, D_PADDED)
    _store_rows(grad_v, grad_v_strides, rows, rows < keys, v_sums, DV, DV_PADDED)
