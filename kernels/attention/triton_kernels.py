"""Sparse attention in Triton, on the walk of triton_walk.py.

No two programs add to one place, so there are no atomics and results repeat bit for bit. Sums are in fp32.
`stats` has two columns: each query's largest score, and its total of exp(score - largest).
`sizes` is (heads, parts, queries, keys), and `dropout` is the seeds' matrix, then query_starts, chance
and factor. UNIT is that of the matrices whose rows are heads, which are padded to WIDTH.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .triton_walk import (
    add_weighted,
    address,
    count,
    dots,
    load_rows,
    matrix,
    own_entry,
    store_result,
    store_rows,
    walk_part,
)


@triton.jit
def _counts(sizes):
    return count(sizes[0]), count(sizes[1]), count(sizes[2]), count(sizes[3])


@triton.jit
def _live_only(values, visit, otherwise, TILE: tl.constexpr):
    """A tile needs none of this: where a masked pair is not finite, the walk repeats it by columns."""
    if TILE:
        return values
    else:
        return tl.where(visit[4], values, otherwise)


@triton.jit
def _scores(own, others, scale, visit, TILE: tl.constexpr):
    return _live_only(dots(own, others, TILE) * scale + visit[6], visit, -float("inf"), TILE)


@triton.jit
def _of_queries(first, visit, query_count):
    return tl.load(first + visit[3], mask=visit[3] < query_count, other=0.0)


@triton.jit
def _dropout_factors(dropout, visit, query_count):
    """As `dropout_draws` in reference.py."""
    if dropout is None:
        return 1.0
    else:
        query_starts, chance, factor = dropout[5], dropout[6], dropout[7]
        head, _, _, queries, _, pairs, _ = visit
        slots = pairs - tl.load(query_starts + queries, mask=queries < query_count, other=0)
        seeds = tl.load(address(matrix(dropout, 1), head, queries), mask=queries < query_count, other=0.0)
        x = tl.mul((seeds * 16777216.0).to(tl.uint32), 0x9E3779B1, sanitize_overflow=False)
        x = tl.add(x, slots.to(tl.uint32), sanitize_overflow=False)
        x = tl.mul(x ^ (x >> 16), 0x85EBCA6B, sanitize_overflow=False)
        x = tl.mul(x ^ (x >> 13), 0xC2B2AE35, sanitize_overflow=False)
        return tl.where((x >> 8).to(tl.float32) * (1.0 / 16777216.0) < chance, 0.0, factor)


@triton.jit
def _softmax_start(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    # The lowest finite number rather than -inf, so that scores of -inf give zeros and not NaN.
    largest = tl.full([ROWS, 1], -3.4028234e38, tl.float32)
    return largest, tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def _inverse(total):
    return 1 / tl.where(total == 0, 1.0, total)


@triton.jit
def _as_stats(largest, total):
    return tl.where(tl.arange(0, 2)[None, :] == 0, largest, total)


@triton.jit
def _forward_step(state, operands, grad_bias, dropout, visit, TILE: tl.constexpr):
    largest, total, mixed = state
    q_rows, k, v, scale, query_count = operands
    head, keys, wanted = visit[0], visit[1], visit[2]
    scores = _scores(q_rows, load_rows(k, head, keys, wanted, q_rows.shape[1]), scale, visit, TILE)
    larger = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    decay, terms = tl.exp(largest - larger), tl.exp(scores - larger)
    v_rows = load_rows(v, head, keys, wanted, q_rows.shape[1])
    mixed = add_weighted(mixed * decay, terms * _dropout_factors(dropout, visit, query_count), v_rows, TILE)
    return larger, total * decay + tl.sum(terms, 1, keep_dims=True), mixed


@triton.jit
def forward(
    q, k, v, out, partial_out, bias, stats, partial_stats, dropout, walk, tiles, sizes, scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    heads, parts, queries, keys = _counts(sizes)
    head, part, rows = own_entry(walk[0], parts, heads, 6, ROWS)
    q_rows = load_rows(matrix(q, UNIT), head, rows, rows < queries, WIDTH)
    operands = q_rows, matrix(k, UNIT), matrix(v, UNIT), scale, queries
    largest, total, mixed = walk_part(
        _forward_step, _softmax_start(ROWS, WIDTH), operands,
        bias, None, dropout, walk, tiles, head, part, rows, queries, keys, False,
    )  # fmt: skip
    store_result(out, partial_out, head, part, rows, queries, mixed * _inverse(total), UNIT)
    store_result(stats, partial_stats, head, part, rows, queries, _as_stats(largest, total), 1)


@triton.jit
def _through_softmax(
    scores, grad_weights, largest, inverse, mean, dropout, visit, query_count, TILE: tl.constexpr
):
    """The weights after dropout, and the scores' gradients."""
    weights = tl.exp(scores - largest) * inverse
    factors = _dropout_factors(dropout, visit, query_count)
    grad_scores = weights * (grad_weights * factors - mean)
    return _live_only(weights * factors, visit, 0.0, TILE), _live_only(grad_scores, visit, 0.0, TILE)


@triton.jit
def _queries_step(state, operands, grad_bias, dropout, visit, TILE: tl.constexpr):
    q_rows, grad_rows, largest, inverse, mean, k, v, scale, query_count = operands
    head, keys, wanted, _, live, pairs, _ = visit
    k_rows = load_rows(k, head, keys, wanted, q_rows.shape[1])
    grad_weights = dots(grad_rows, load_rows(v, head, keys, wanted, q_rows.shape[1]), TILE)
    grad_scores = _through_softmax(
        _scores(q_rows, k_rows, scale, visit, TILE), grad_weights, largest, inverse, mean,
        dropout, visit, query_count, TILE,
    )[1]  # fmt: skip
    if grad_bias is not None:
        tl.store(address(matrix(grad_bias, 1), head, pairs), grad_scores, mask=live)
    return (add_weighted(state[0], grad_scores, k_rows, TILE),)


@triton.jit
def backward_queries(
    q, k, v, out, grad_out, grad_q, partial_q, bias, stats, per_query, grad_bias,
    dropout, walk, tiles, sizes, scale, UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradients of q and the bias.

    It fills the three rows of `per_query`: the largest score, 1 / total, and grad_out . out.
    """
    heads, parts, queries, keys = _counts(sizes)
    head, part, rows = own_entry(walk[0], parts, heads, 6, ROWS)
    inside = rows < queries
    grad_rows = load_rows(matrix(grad_out, UNIT), head, rows, inside, WIDTH)
    mean = dots(grad_rows, load_rows(matrix(out, UNIT), head, rows, inside, WIDTH), False)
    own_stats = address(matrix(stats, 1), head, rows)
    largest, inverse = tl.load(own_stats, inside, 0.0), _inverse(tl.load(own_stats + 1, inside, 0.0))
    figures = largest, inverse, mean
    for index in tl.static_range(3):  # the parts of a divided block all write the same
        tl.store(address(matrix(per_query, 1), head, index) + rows, figures[index], inside)
    q_rows = load_rows(matrix(q, UNIT), head, rows, inside, WIDTH)
    sums = walk_part(
        _queries_step, (tl.zeros([ROWS, WIDTH], tl.float32),),
        (q_rows, grad_rows, largest, inverse, mean, matrix(k, UNIT), matrix(v, UNIT), scale, queries),
        bias, grad_bias, dropout, walk, tiles, head, part, rows, queries, keys, False,
    )[0]  # fmt: skip
    store_result(grad_q, partial_q, head, part, rows, queries, sums * scale, UNIT)


@triton.jit
def _keys_step(state, operands, grad_bias, dropout, visit, TILE: tl.constexpr):
    k_rows, v_rows, q, grad_out, per_query, scale, query_count = operands
    head, queries, wanted = visit[0], visit[1], visit[2]
    q_rows = load_rows(q, head, queries, wanted, k_rows.shape[1])
    grad_rows = load_rows(grad_out, head, queries, wanted, k_rows.shape[1])
    weights, grad_scores = _through_softmax(
        _scores(k_rows, q_rows, scale, visit, TILE), dots(v_rows, grad_rows, TILE),
        _of_queries(address(per_query, head, 0), visit, query_count),
        _of_queries(address(per_query, head, 1), visit, query_count),
        _of_queries(address(per_query, head, 2), visit, query_count),
        dropout, visit, query_count, TILE,
    )  # fmt: skip
    return add_weighted(state[0], grad_scores, q_rows, TILE), add_weighted(state[1], weights, grad_rows, TILE)


@triton.jit
def backward_keys(
    q, k, v, grad_out, grad_k, partial_k, grad_v, partial_v, bias, per_query,
    dropout, walk, tiles, sizes, scale, UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradients of k and v, over the transposed pattern."""
    heads, parts, queries, keys = _counts(sizes)
    head, part, rows = own_entry(walk[0], parts, heads, 6, ROWS)
    k_rows = load_rows(matrix(k, UNIT), head, rows, rows < keys, WIDTH)
    v_rows = load_rows(matrix(v, UNIT), head, rows, rows < keys, WIDTH)
    k_sums, v_sums = walk_part(
        _keys_step, (tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)),
        (k_rows, v_rows, matrix(q, UNIT), matrix(grad_out, UNIT), matrix(per_query, 1), scale, queries),
        bias, None, dropout, walk, tiles, head, part, rows, keys, queries, True,
    )  # fmt: skip
    store_result(grad_k, partial_k, head, part, rows, keys, k_sums * scale, UNIT)
    store_result(grad_v, partial_v, head, part, rows, keys, v_sums, UNIT)


@triton.jit
def merge(
    whole, partial, stats, partial_stats, divided, sizes,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Adds up the parts of each divided block, in order. With `stats`, each is weighed by its total.

    Its `sizes` are (heads, blocks, positions).
    """
    head, entry, rows = own_entry(divided, count(sizes[1]), count(sizes[0]), 3, ROWS)
    inside = rows < count(sizes[2])
    largest, total, sums = _softmax_start(ROWS, WIDTH)
    for place in range(tl.load(entry + 1), tl.load(entry + 2)):
        kept = place * ROWS + rows % ROWS
        values = load_rows(matrix(partial, UNIT), head, kept, inside, WIDTH)
        if stats is None:
            sums += values
        else:
            own_stats = address(matrix(partial_stats, 1), head, kept)
            own_largest = tl.load(own_stats)
            larger = tl.maximum(largest, own_largest)
            decay, share = tl.exp(largest - larger), tl.exp(own_largest - larger) * tl.load(own_stats + 1)
            largest, total, sums = larger, total * decay + share, sums * decay + values * share
    if stats is not None:
        sums *= _inverse(total)
        store_rows(matrix(stats, 1), head, rows, inside, _as_stats(largest, total))
    store_rows(matrix(whole, UNIT), head, rows, inside, sums)
