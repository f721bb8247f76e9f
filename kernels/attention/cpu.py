"""The backend on the C++ kernel. It saves the weight of each pair. Half types are computed in fp32."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _native
from .call import Call, Gradients
from .layout import empty_heads, unit_stride
from .pattern import table

HALF_TYPES = (torch.float16, torch.bfloat16)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = _readable(call.q), _readable(call.k), _readable(call.v)
    out = empty_heads(q, v.shape[3])
    weights = q.new_empty((q.shape[0], q.shape[1], call.pattern.pair_count))
    _native.sparse_attention_forward(
        table(call.pattern),
        *map(to_dlpack, (q, k, v, weights)),
        call.scale,
        torch.get_num_threads(),
        None if call.bias is None else to_dlpack(_readable(call.bias)),
        to_dlpack(out),
    )
    return _like(out, call.q), weights


def backward(call: Call, out: Tensor, weights: Tensor, grad_out: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v = _readable(call.q), _readable(call.k), _readable(call.v)
    grad_q, grad_k, grad_v = (empty_heads(x, x.shape[3]) for x in (q, k, v))
    grad_bias = weights.new_zeros(weights.shape) if bias_needs_grad else None
    _native.sparse_attention_backward(
        table(call.pattern),
        *map(to_dlpack, (q, k, v, weights)),
        call.scale,
        torch.get_num_threads(),
        *map(to_dlpack, (_readable(grad_out), grad_q, grad_k, grad_v)),
        None if grad_bias is None else to_dlpack(grad_bias),
    )
    return _like(grad_q, call.q), _like(grad_k, call.q), _like(grad_v, call.q), grad_bias


def _readable(x: Tensor) -> Tensor:
    return unit_stride(x.float() if x.dtype in HALF_TYPES else x)


def _like(result: Tensor, operand: Tensor) -> Tensor:
    return result if result.dtype == operand.dtype else result.to(operand.dtype)
