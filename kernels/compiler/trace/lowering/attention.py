"""scaled_dot_product_attention, nn.MultiheadAttention and sparse_attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ....attention.function import _sparse_attention, sparse_attention
from ...ir.graph import FLOAT
from ...ir.strides import Shape, broadcast_shape
from ...ops import attention
from ...ops.draws import draw
from ...ops.products import matmul
from ...ops.reductions import mean_over, sum_over
from ...ops.rows import softmax
from ...ops.value import Value
from .layers import linear
from .rules import lowers, require


def _in_heads(q: Value, k: Value, v: Value, enable_gqa: bool) -> tuple[Shape, list[Value]]:
    """The shape that their leading axes broadcast to, and each as [batch, head, position, dim]."""
    if enable_gqa:
        k, v = (_for_each_query_head(x, q.shape[-3]) for x in (k, v))
    leading = broadcast_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    heads = leading[-1] if len(leading) > 1 else 1
    batch = math.prod(leading) // heads
    return leading, [x.expand(leading + x.shape[-2:]).reshape(batch, heads, *x.shape[-2:]) for x in (q, k, v)]


def _scale(q: Value, given: float | None) -> float:
    return q.shape[-1] ** -0.5 if given is None else float(given)


def _for_each_query_head(x: Value, heads: int) -> Value:
    leading, (groups, *rest) = x.shape[:-3], x.shape[-3:]
    return x.unsqueeze(-3).expand((*leading, groups, heads // groups, *rest)).reshape(*leading, heads, *rest)


def _future(queries: int, keys: int) -> torch.Tensor:
    return torch.full((queries, keys), -math.inf).triu(1)


def _is_causal(mask: Value, allowed: bool) -> bool:
    """`allowed` is the flag that lets a pair attend, should the mask be boolean."""
    known = mask.known() if mask.rank >= 2 and mask.size == math.prod(mask.shape[-2:]) else None
    if known is None or min(mask.shape[-2:]) == 1:
        return False
    if known.dtype == torch.bool:
        known = torch.where(known == allowed, 0.0, -math.inf)
    return torch.equal(known.reshape(mask.shape[-2:]), _future(*mask.shape[-2:]))


def _additive(mask: Value, allowed: bool) -> Value:
    if mask.dtype != torch.bool:
        return mask
    return mask.where(0.0, -math.inf) if allowed else mask.where(-math.inf, 0.0)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    scale: float,
    mask: Value | None,
    causal: bool,
    drop: float,
    need_weights: bool,
) -> tuple[Value, Value | None]:
    """The output, and the weights from plain operators, which planning drops if nothing uses them."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    dropout = weights = None
    if drop:
        dropout = draw(q.builder, "dropout_mask", (batch, heads, keys, queries), p=float(drop)).transpose()
    if need_weights or (mask and mask.tracked):
        with q.builder.exactly():
            scores = matmul(q, k.transpose()) * scale
        if causal:
            scores = scores + q.builder.constant(_future(queries, keys))
        scores = scores + mask if mask else scores
        weights = softmax(scores, -1) if need_weights else _softmax_or_zeros(scores)
        weights = weights * dropout if dropout else weights
        if mask and mask.tracked:
            with q.builder.exactly():
                return matmul(weights, v), weights
    # PyTorch gives a query with no keys zeros, but NaN where it returns the weights.
    settings = {"causal": bool(causal), "empty_is_zero": not need_weights}
    return attention.dense_attention(q, k, v, scale, mask, dropout, **settings), weights


def _softmax_or_zeros(scores: Value) -> Value:
    attends = sum_over(scores.apply("ne", -math.inf).to(FLOAT), (-1,)) > 0.0
    return attends.where(softmax(attends.where(scores, 0.0), -1), 0.0)


@lowers(F.scaled_dot_product_attention, varies=True)
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    leading, (q, k, v) = _in_heads(query, key, value, enable_gqa)
    if attn_mask and _is_causal(attn_mask, allowed=True):
        attn_mask, is_causal = None, True
    mask = attn_mask and _additive(attn_mask, allowed=True)
    if mask and mask.rank > 2 and len(leading) != 2:
        mask = mask.expand(leading + mask.shape[-2:]).reshape(*q.shape[:2], *mask.shape[-2:])
    output, _ = _attend(q, k, v, _scale(q, scale), mask, is_causal, dropout_p, need_weights=False)
    return output.reshape(*leading, *output.shape[2:])


def _project(
    inputs: list[Value], weight: Value | None, separate: list[Any], bias: Value | None
) -> list[Value]:
    def thirds(x: Value, axis: int) -> list[Value]:
        width = inputs[0].shape[-1]
        return [x.narrow(axis, part * width, width) for part in range(3)]

    if weight and len({(x.view, x.tracked) for x in inputs}) == 1:
        return thirds(linear(inputs[0], weight, bias), -1)
    weights, biases = thirds(weight, 0) if weight else separate, thirds(bias, 0) if bias else [None] * 3
    return list(map(linear, inputs, weights, biases))


@lowers(F.multi_head_attention_forward, varies=True)
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Value | None,
    in_proj_bias: Value | None,
    bias_k: Value | None,
    bias_v: Value | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Value,
    out_proj_bias: Value | None,
    training: bool = True,
    key_padding_mask: Value | None = None,
    need_weights: bool = True,
    attn_mask: Value | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Value | None = None,
    k_proj_weight: Value | None = None,
    v_proj_weight: Value | None = None,
    static_k: Value | None = None,
    static_v: Value | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Value, Value | None]:
    require(not (bias_k or bias_v or add_zero_attn or static_k or static_v), "add_bias_kv or add_zero_attn")
    require(query.rank == 3, "attention without a batch")
    queries, batch, width = query.shape
    inputs = [x.transpose(0, 1) for x in (query, key, value)]
    packed_weight = None if use_separate_proj_weight else in_proj_weight
    projected = _project(inputs, packed_weight, [q_proj_weight, k_proj_weight, v_proj_weight], in_proj_bias)
    q, k, v = (x.reshape(batch, -1, num_heads, width // num_heads).transpose(1, 2) for x in projected)

    # PyTorch takes the hint's word for the mask only on this path.
    causal = is_causal and not key_padding_mask and not need_weights
    causal = causal or bool(attn_mask and _is_causal(attn_mask, allowed=False))
    mask = None if causal else attn_mask and _additive(attn_mask, allowed=False)
    if mask and mask.rank == 3:
        mask = mask.reshape(batch, num_heads, queries, -1)
    if key_padding_mask:
        padding = _additive(key_padding_mask, allowed=False).reshape(batch, 1, 1, -1)
        mask = mask + padding if mask else padding

    drop = dropout_p if training else 0.0
    heads, weights = _attend(q, k, v, _scale(q, None), mask, causal, drop, need_weights)
    output = linear(heads.transpose(1, 2).reshape(batch, queries, width), out_proj_weight, out_proj_bias)
    if weights and average_attn_weights:
        weights = mean_over(weights, (1,)).select(1, 0)
    return output.transpose(0, 1), weights if need_weights else None


@lowers(sparse_attention, _sparse_attention)
def sparse(
    q: Value,
    k: Value,
    v: Value,
    pattern: Any,
    bias: Value | float | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    seeds: Value | None = None,
    dropout_p: float = 0.0,
) -> Value:
    if not (bias is None or isinstance(bias, Value)):
        bias = q.builder.full((1,), float(bias))
    one_rank, shared = q.rank == k.rank == v.rank, bias is None or bias.rank <= 1
    require(one_rank and (q.rank == 4 or shared), "a bias without batch and heads")
    require(bias is None or bias.rank <= 2, "a bias that differs between samples")
    leading, (q, k, v) = _in_heads(q, k, v, enable_gqa)
    seeds = seeds and seeds.reshape(*q.shape[:3])
    output = attention.sparse_attention(q, k, v, pattern, bias, seeds, _scale(q, scale), dropout_p)
    return output.reshape(*leading, *output.shape[2:])
