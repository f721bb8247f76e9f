"""Sparse attention in plain PyTorch: what the kernels are tested against, and differentiable to any order."""

import torch
from torch import Tensor

from .call import Call
from .operands import working_dtype


def reference_attention(call: Call) -> Tensor:
    """The operands may be empty, and have any leading dimensions. `dropout_draws` decides what is dropped."""
    q, k, v, bias, seeds, pattern, scale, dropout_p = call
    q, k, v = (x.to(working_dtype(call.q.dtype)) for x in (q, k, v))
    pair_queries, pair_keys = pattern.pairs.to(q.device)
    scores = (q.index_select(-2, pair_queries) * k.index_select(-2, pair_keys)).sum(-1) * scale
    if bias is not None:
        scores = scores + bias
    weights = _softmax_by_query(scores, pair_queries, q.shape[-2])
    if seeds is not None:
        kept = dropout_draws(seeds, pair_queries) >= dropout_p
        weights = weights * kept * kept_factor(dropout_p)
    terms = weights.unsqueeze(-1) * v.index_select(-2, pair_keys)
    zeros = terms.new_zeros(*terms.shape[:-2], q.shape[-2], v.shape[-1])
    return zeros.index_add(-2, pair_queries, terms).to(call.q.dtype)


def dropout_draws(seeds: Tensor, pair_queries: Tensor) -> Tensor:
    """A number in [0, 1) for each pair: a hash of its query's seed and its place among that query's pairs.

    So the backward pass needs no mask, and a run draws the same whichever patterns are stacked with its own.
    """
    word = 2**32 - 1
    x = ((seeds * 2**24).long().index_select(-1, pair_queries) * 0x9E3779B1 + slots_of(pair_queries)) & word
    x = (x ^ (x >> 16)) * (0x85EBCA6B - 2**32) & word  # a signed factor, so that int64 does not overflow
    x = (x ^ (x >> 13)) * (0xC2B2AE35 - 2**32) & word
    return (x >> 8).float() * 2.0**-24


def slots_of(pair_queries: Tensor) -> Tensor:
    """Each pair's place among its query's pairs."""
    firsts = torch.searchsorted(pair_queries, pair_queries)
    return torch.arange(len(pair_queries), device=pair_queries.device) - firsts


def kept_factor(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def _softmax_by_query(scores: Tensor, pair_queries: Tensor, queries: int) -> Tensor:
    """A query whose scores are all -inf gets zero weights, like one without keys."""
    zeros = scores.new_zeros(*scores.shape[:-1], queries)
    owners = pair_queries.expand(scores.shape)
    largest = (zeros - torch.inf).scatter_reduce(-1, owners, scores.detach(), "amax")
    shift = largest.masked_fill(largest == -torch.inf, 0)
    powers = (scores - shift.index_select(-1, pair_queries)).exp()
    totals = zeros.index_add(-1, pair_queries, powers)
    return powers / totals.masked_fill(totals == 0, 1).index_select(-1, pair_queries)
