"""Sparse attention in plain PyTorch: what the kernels are tested against, and differentiable to any order."""

import torch
from torch import Tensor

from .operands import working_dtype


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, pairs: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """q [..., queries, d], k [..., keys, d], v [..., keys, dv], pairs [2, pairs], bias [..., pairs]."""
    dtype = q.dtype
    q, k, v = (x.to(working_dtype(dtype)) for x in (q, k, v))
    pair_queries, pair_keys = pairs.to(q.device)
    scores = (q.index_select(-2, pair_queries) * k.index_select(-2, pair_keys)).sum(-1) * scale
    if bias is not None:
        scores = scores + bias
    weights = _softmax_by_query(scores, pair_queries, q.shape[-2])
    terms = weights.unsqueeze(-1) * v.index_select(-2, pair_keys)
    zeros = terms.new_zeros(*terms.shape[:-2], q.shape[-2], v.shape[-1])
    return zeros.index_add(-2, pair_queries, terms).to(dtype)


def _softmax_by_query(scores: Tensor, pair_queries: Tensor, queries: int) -> Tensor:
    """A query whose scores are all -inf gets zero weights, like one without keys."""
    zeros = scores.new_zeros(*scores.shape[:-1], queries)
    owners = pair_queries.expand(scores.shape)
    largest = (zeros - torch.inf).scatter_reduce(-1, owners, scores.detach(), "amax")
    shift = largest.masked_fill(largest == -torch.inf, 0)
    powers = (scores - shift.index_select(-1, pair_queries)).exp()
    totals = zeros.index_add(-1, pair_queries, powers)
    return powers / totals.masked_fill(totals == 0, 1).index_select(-1, pair_queries)
