"""The backend on the C++ kernel. It saves the weight of each pair. Half types are computed in fp32."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _native
from . import recycling
from .call import Call, Gradients
from .layout import heads_layout, narrowed, widened
from .pattern import table


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = widened(call.q), widened(call.k), widened(call.v)
    out = recycling.empty(q, *heads_layout(q, v.shape[3]))
    batch, heads, pairs = *q.shape[:2], call.pattern.pair_count
    weights = recycling.empty(q, (batch, heads, pairs), (heads * pairs, pairs, 1))
    _native.sparse_attention_forward(
        table(call.pattern),
        to_dlpack(q),
        to_dlpack(k),
        to_dlpack(v),
        to_dlpack(weights),
        call.scale,
        torch.get_num_threads(),
        None if call.bias is None else to_dlpack(widened(call.bias)),
        to_dlpack(out),
    )
    return narrowed(out, call.q), weights


def backward(call: Call, out: Tensor, weights: Tensor, grad_out: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v = widened(call.q), widened(call.k), widened(call.v)
    grad_q, grad_k, grad_v = (recycling.empty(x, *heads_layout(x, x.shape[3])) for x in (q, k, v))
    grad_bias = weights.new_zeros(weights.shape) if bias_needs_grad else None
    _native.sparse_attention_backward(
        table(call.pattern),
        to_dlpack(q),
        to_dlpack(k),
        to_dlpack(v),
        to_dlpack(weights),
        call.scale,
        torch.get_num_threads(),
        to_dlpack(widened(grad_out)),
        to_dlpack(grad_q),
        to_dlpack(grad_k),
        to_dlpack(grad_v),
        None if grad_bias is None else to_dlpack(grad_bias),
    )
    return narrowed(grad_q, call.q), narrowed(grad_k, call.q), narrowed(grad_v, call.q), grad_bias
