"""The backend that launches the Triton kernels. It saves the score of each pair."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor

from . import triton_kernels
from .call import Call, Gradients
from .operands import heads_layout, unit_stride
from .pattern import Pattern, table_tensor
from .pattern_table import Sections, split_table

# Elements in a program's tile: eight for each thread of four warps. Not tuned on hardware.
TILE = 1024

_uploaded: WeakKeyDictionary[Pattern, dict[torch.device, Sections]] = WeakKeyDictionary()


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = map(unit_stride, call[:3])
    bias = None if call.bias is None else unit_stride(call.bias)
    sections = _sections_on(q.device, call.pattern)
    out = q.new_empty_strided(*heads_layout(q, v.shape[3]))
    scores = q.new_empty((*q.shape[:2], call.pattern.pair_count), dtype=torch.float32)
    buffers = scores, sections.query_starts, sections.pair_keys
    _launch(triton_kernels.forward, call, q.shape[2], (q, k, v, bias, out), buffers)
    return out, scores


def backward(call: Call, out: Tensor, scores: Tensor, grad_out: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v, grad_out = map(unit_stride, (*call[:3], grad_out))
    sections = _sections_on(q.device, call.pattern)
    grad_q, grad_k, grad_v = (x.new_empty_strided(*heads_layout(x, x.shape[3])) for x in (q, k, v))
    weights, grad_scores = torch.empty_like(scores), torch.empty_like(scores)
    by_query = scores, weights, grad_scores, sections.query_starts, sections.pair_keys
    _launch(triton_kernels.backward_queries, call, q.shape[2], (k, v, grad_out, grad_q), by_query)
    by_key = weights, grad_scores, sections.key_starts, sections.by_key_queries, sections.by_key_pairs
    _launch(triton_kernels.backward_keys, call, k.shape[2], (q, grad_out, grad_k, grad_v), by_key)
    return grad_q, grad_k, grad_v, grad_scores if bias_needs_grad else None


def _launch(
    kernel: Any,
    call: Call,
    positions: int,
    strided: tuple[Tensor | None, ...],
    contiguous: tuple[Tensor, ...],
) -> None:
    batch, heads, _, d = call.q.shape
    dv = call.v.shape[3]
    d_padded, dv_padded = triton.next_power_of_2(d), triton.next_power_of_2(dv)
    rows = max(1, min(32, TILE // max(d_padded, dv_padded)))
    strides = [None if x is None else x.stride()[:3] for x in strided]
    with torch.cuda.device_of(call.q):
        kernel[(batch * heads * triton.cdiv(positions, rows),)](
            *strided, *contiguous, *strides, heads, positions, call.pattern.pair_count, call.scale,
            D=d, D_PADDED=d_padded, DV=dv, DV_PADDED=dv_padded, ROWS=rows,
        )  # fmt: skip


def _sections_on(device: torch.device, pattern: Pattern) -> Sections:
    copies = _uploaded.setdefault(pattern, {})
    if device not in copies:
        copies[device] = split_table(table_tensor(pattern).to(device), pattern.shape, pattern.pair_count)
    return copies[device]
