"""Sparse attention in Triton, on the walk of triton_walk.py.

No two programs add to one place, so there are no atomics and results repeat bit for bit. Sums are in fp32.
`stats` has two columns: each query's largest score, and its total of exp(score - largest).
`sizes` is (heads, parts, queries, keys), and `dropout` is the seeds' matrix, then query_starts, chance
and factor.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .triton_walk import (
    add_weighted,
    address,
    dots,
    load_rows,
    nestable,
    own_entry,
    store_result,
    store_rows,
    walk_part,
)


@triton.jit
def _scores(own, others, scale, bias, visit, TILE: tl.constexpr):
    head, _, _, _, live, pairs = visit
    scores = dots(own, others, TILE) * scale
    if bias is not None:
        scores += tl.load(address(bias, head, pairs), mask=live, other=0.0)
    return tl.where(live, scores, -float("inf"))


@triton.jit
def _of_queries(matrix, visit, query_count, COLUMN: tl.constexpr):
    return tl.load(address(matrix, visit[0], visit[3]) + COLUMN, mask=visit[3] < query_count, other=1.0)


@triton.jit
def _dropout_factors(dropout, visit, query_count):
    """As `dropout_draws` in reference.py."""
    if dropout is None:
        return 1.0
    else:
        query_starts, chance, factor = dropout[4], dropout[5], dropout[6]
        _, _, _, queries, _, pairs = visit
        slots = pairs - tl.load(query_starts + queries, mask=queries < query_count, other=0)
        x = (_of_queries(dropout, visit, query_count, 0) * 16777216.0).to(tl.uint32)
        x = tl.add(
            tl.mul(x, 0x9E3779B1, sanitize_overflow=False), slots.to(tl.uint32), sanitize_overflow=False
        )
        x = tl.mul(x ^ (x >> 16), 0x85EBCA6B, sanitize_overflow=False)
        x = tl.mul(x ^ (x >> 13), 0xC2B2AE35, sanitize_overflow=False)
        return tl.where((x >> 8).to(tl.float32) * (1.0 / 16777216.0) < chance, 0.0, factor)


@triton.jit
def _softmax_start(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    # The lowest finite number rather than -inf, so that scores of -inf give zeros and not NaN.
    largest = tl.full([ROWS, 1], -3.4028234e38, tl.float32)
    return largest, tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def _nonzero(total):
    return tl.where(total == 0, 1.0, total)


@triton.jit
def _as_stats(largest, total):
    return tl.where(tl.arange(0, 2)[None, :] == 0, largest, total)


@triton.jit
def _forward_step(
    state, operands, bias, grad_bias, dropout, visit, D: tl.constexpr, DV: tl.constexpr, TILE: tl.constexpr
):
    largest, total, mixed = state
    q_rows, k, v, scale, query_count = operands
    head, keys, wanted, _, _, _ = visit
    scores = _scores(q_rows, load_rows(k, head, keys, wanted, D, q_rows.shape[1]), scale, bias, visit, TILE)
    larger = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    decay, terms = tl.exp(largest - larger), tl.exp(scores - larger)
    v_rows = load_rows(v, head, keys, wanted, DV, mixed.shape[1])
    mixed = add_weighted(mixed * decay, terms * _dropout_factors(dropout, visit, query_count), v_rows, TILE)
    return larger, total * decay + tl.sum(terms, 1, keep_dims=True), mixed


@triton.jit
def forward(
    q, k, v, bias, out, partial_out, stats, partial_stats, dropout, walk, tiles, sizes, scale,
    D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    heads, parts, queries, keys = sizes
    head, part, rows = own_entry(walk[0], parts, heads, 6, ROWS)
    operands = load_rows(q, head, rows, rows < queries, D, D_PADDED), nestable(k), nestable(v), scale, queries
    largest, total, mixed = walk_part(
        _forward_step, _softmax_start(ROWS, DV_PADDED), operands, bias, None, dropout,
        walk, tiles, head, part, rows, queries, keys, D, DV, False,
    )  # fmt: skip
    store_result(out, partial_out, head, part, rows, queries, mixed / _nonzero(total), DV)
    store_result(stats, partial_stats, head, part, rows, queries, _as_stats(largest, total), 2)


@triton.jit
def _through_softmax(scores, grad_weights, largest, total, mean, dropout, visit, query_count):
    """The weights after dropout, and the scores' gradients."""
    weights = tl.exp(scores - largest) * (1 / _nonzero(total))
    factors = _dropout_factors(dropout, visit, query_count)
    grad_scores = weights * (grad_weights * factors - mean)
    return tl.where(visit[4], weights * factors, 0.0), tl.where(visit[4], grad_scores, 0.0)


@triton.jit
def _queries_step(
    state, operands, bias, grad_bias, dropout, visit, D: tl.constexpr, DV: tl.constexpr, TILE: tl.constexpr
):
    q_rows, grad_rows, largest, total, mean, k, v, scale, query_count = operands
    head, keys, wanted, _, live, pairs = visit
    k_rows = load_rows(k, head, keys, wanted, D, q_rows.shape[1])
    scores = _scores(q_rows, k_rows, scale, bias, visit, TILE)
    grad_weights = dots(grad_rows, load_rows(v, head, keys, wanted, DV, grad_rows.shape[1]), TILE)
    grad_scores = _through_softmax(scores, grad_weights, largest, total, mean, dropout, visit, query_count)[1]
    if grad_bias is not None:
        tl.store(address(grad_bias, head, pairs), grad_scores, mask=live)
    return (add_weighted(state[0], grad_scores, k_rows, TILE),)


@triton.jit
def backward_queries(
    q, k, v, bias, out, stats, grad_out, means, grad_bias, grad_q, partial_q,
    dropout, walk, tiles, sizes, scale,
    D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradients of q and the bias. It leaves each query's grad_out . out in `means`."""
    heads, parts, queries, keys = sizes
    head, part, rows = own_entry(walk[0], parts, heads, 6, ROWS)
    inside = rows < queries
    grad_rows = load_rows(grad_out, head, rows, inside, DV, DV_PADDED)
    mean = dots(grad_rows, load_rows(out, head, rows, inside, DV, DV_PADDED), False)
    store_rows(means, head, rows, inside, mean, 1)  # the parts of a divided block all write the same
    largest = tl.load(address(stats, head, rows), mask=inside, other=0.0)
    total = tl.load(address(stats, head, rows) + 1, mask=inside, other=1.0)
    q_rows = load_rows(q, head, rows, inside, D, D_PADDED)
    sums = walk_part(
        _queries_step, (tl.zeros([ROWS, D_PADDED], tl.float32),),
        (q_rows, grad_rows, largest, total, mean, nestable(k), nestable(v), scale, queries),
        bias, grad_bias, dropout, walk, tiles, head, part, rows, queries, keys, D, DV, False,
    )[0]  # fmt: skip
    store_result(grad_q, partial_q, head, part, rows, queries, sums * scale, D)


@triton.jit
def _keys_step(
    state, operands, bias, grad_bias, dropout, visit, D: tl.constexpr, DV: tl.constexpr, TILE: tl.constexpr
):
    k_rows, v_rows, q, grad_out, stats, means, scale, query_count = operands
    head, queries, wanted, _, _, _ = visit
    q_rows = load_rows(q, head, queries, wanted, D, k_rows.shape[1])
    grad_rows = load_rows(grad_out, head, queries, wanted, DV, v_rows.shape[1])
    weights, grad_scores = _through_softmax(
        _scores(k_rows, q_rows, scale, bias, visit, TILE), dots(v_rows, grad_rows, TILE),
        _of_queries(stats, visit, query_count, 0), _of_queries(stats, visit, query_count, 1),
        _of_queries(means, visit, query_count, 0), dropout, visit, query_count,
    )  # fmt: skip
    return add_weighted(state[0], grad_scores, q_rows, TILE), add_weighted(state[1], weights, grad_rows, TILE)


@triton.jit
def backward_keys(
    q, k, v, bias, stats, grad_out, means, grad_k, partial_k, grad_v, partial_v,
    dropout, walk, tiles, sizes, scale,
    D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradients of k and v, over the transposed pattern."""
    heads, parts, queries, keys = sizes
    head, part, rows = own_entry(walk[0], parts, heads, 6, ROWS)
    k_rows = load_rows(k, head, rows, rows < keys, D, D_PADDED)
    v_rows = load_rows(v, head, rows, rows < keys, DV, DV_PADDED)
    k_sums, v_sums = walk_part(
        _keys_step, (tl.zeros([ROWS, D_PADDED], tl.float32), tl.zeros([ROWS, DV_PADDED], tl.float32)),
        (k_rows, v_rows, nestable(q), nestable(grad_out), nestable(stats), nestable(means), scale, queries),
        bias, None, dropout, walk, tiles, head, part, rows, keys, queries, D, DV, True,
    )  # fmt: skip
    store_result(grad_k, partial_k, head, part, rows, keys, k_sums * scale, D)
    store_result(grad_v, partial_v, head, part, rows, keys, v_sums, DV)


@triton.jit
def merge(
    whole, partial, stats, partial_stats, divided, heads, blocks, positions,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Adds up the parts of each divided block, in order. With `stats`, each is weighed by its total."""
    head, entry, rows = own_entry(divided, blocks, heads, 3, ROWS)
    inside = rows < positions
    largest, total, sums = _softmax_start(ROWS, PADDED)
    for place in range(tl.load(entry + 1), tl.load(entry + 2)):
        kept = place * ROWS + rows % ROWS
        values = load_rows(partial, head, kept, inside, DIM, PADDED)
        if stats is None:
            sums += values
        else:
            own_largest = tl.load(address(partial_stats, head, kept))
            larger = tl.maximum(largest, own_largest)
            decay = tl.exp(largest - larger)
            share = tl.exp(own_largest - larger) * tl.load(address(partial_stats, head, kept) + 1)
            largest, total, sums = larger, total * decay + share, sums * decay + values * share
    if stats is not None:
        sums /= _nonzero(total)
        store_rows(stats, head, rows, inside, _as_stats(largest, total), 2)
    store_rows(whole, head, rows, inside, sums, DIM)
