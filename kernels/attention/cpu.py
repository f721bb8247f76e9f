"""The backend on the C++ kernel. It saves the weight of each pair. Half types are computed in fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _native
from . import recycling
from .call import Call, Gradients
from .operands import heads_layout, narrowed, unit_stride, widened
from .pattern import table


def saved_length(call: Call) -> int:
    return call.pattern.pair_count


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = widened(call.q), widened(call.k), widened(call.v)
    out = _empty_heads(q, v.shape[3])
    (batch, heads, _, _), pairs = q.shape, call.pattern.pair_count
    weights = recycling.empty(q, (batch, heads, pairs), (heads * pairs, pairs, 1))
    bias = None if call.bias is None else widened(call.bias)
    _run(_native.sparse_attention_forward, call, (q, k, v, weights), (bias, out))
    return narrowed(out, call.q), weights


def backward(call: Call, out: Tensor, weights: Tensor, grad_out: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v = widened(call.q), widened(call.k), widened(call.v)
    grad_q, grad_k, grad_v = _empty_heads(q), _empty_heads(k), _empty_heads(v)
    grad_bias = weights.new_zeros(weights.shape) if bias_needs_grad else None
    gradients = widened(grad_out), grad_q, grad_k, grad_v, grad_bias
    _run(_native.sparse_attention_backward, call, (q, k, v, weights), gradients)
    return narrowed(grad_q, call.q), narrowed(grad_k, call.q), narrowed(grad_v, call.q), grad_bias


def _run(kernel: Any, call: Call, shared: tuple[Tensor, ...], own: tuple[Tensor | None, ...]) -> None:
    kernel(
        table(call.pattern),
        *map(to_dlpack, shared),
        call.scale,
        None if call.seeds is None else to_dlpack(unit_stride(call.seeds)),
        call.dropout_p,
        torch.get_num_threads(),
        *[None if x is None else to_dlpack(x) for x in own],
    )


def _empty_heads(like: Tensor, dim: int | None = None) -> Tensor:
    # At the smallest sizes a call spends as long in Python as in the kernel, hence this short cut.
    if (
        like.nbytes < recycling.SMALLEST_BYTES
        and like.is_contiguous()
        and (dim is None or dim == like.shape[3])
    ):
        return torch.empty_like(like)
    return recycling.empty(like, *heads_layout(like, dim or like.shape[3]))
