"""The backend for dense patterns on the CPU: the kernel behind masked scaled_dot_product_attention.

That kernel multiplies masked pairs by zero, so a NaN or an overflow in one of them would spread. A pass
that meets anything not finite is therefore done again by the sparse kernel. Half types are computed in fp32.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from . import cpu
from .call import Call, Gradients
from .operands import narrowed, widened
from .pattern import Pattern

# The dense backward pass rebuilds weights from an fp32 log-sum-exp. Beyond this they are off by over 1e-5.
LARGEST_LOG_TOTAL = 256

_maskings: WeakKeyDictionary[Pattern, dict[Any, dict[str, Any]]] = WeakKeyDictionary()


def accepts(q: Tensor, v: Tensor) -> bool:
    return q.is_cpu and q.shape[3] == v.shape[3]


def saved_length(queries: int, pairs: int) -> int:
    return queries


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """Saves each query's log-sum-exp, or NaN to say that the sparse kernel took over."""
    q, k, v = map(widened, call[:3])
    out, log_totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, scale=call.scale, **masking(call.pattern, q)
    )
    if _all_finite(q, k, out):
        return narrowed(out, call.q), log_totals
    return cpu.forward(call)[0], log_totals.fill_(math.nan)


def backward(
    call: Call, out: Tensor, log_totals: Tensor, grad_out: Tensor, bias_needs_grad: bool
) -> Gradients:
    if log_totals.abs().max().item() <= LARGEST_LOG_TOTAL:
        grad_q, grad_k, grad_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(widened, (grad_out, *call[:3], out)),
            log_totals,
            dropout_p=0.0,
            scale=call.scale,
            **masking(call.pattern, log_totals),
        )
        if _all_finite(grad_q):  # q and k are finite, so whatever spoils the others spoils this too
            return narrowed(grad_q, call.q), narrowed(grad_k, call.q), narrowed(grad_v, call.q), None
    return cpu.backward(call, *cpu.forward(call), grad_out, bias_needs_grad)


def masking(pattern: Pattern, like: Tensor) -> dict[str, Any]:
    """SDPA's arguments for the pattern, beside operands of this type and device."""
    known, kind = _maskings.setdefault(pattern, {}), (like.dtype, like.device)
    if kind not in known:
        with torch.inference_mode(False):
            attends, mask = pattern.to_mask(), None
            causal = torch.equal(attends, torch.ones_like(attends).tril_())
            if not causal and pattern.density < 1:
                mask = like.new_full(pattern.shape, -math.inf).masked_fill_(attends.to(like.device), 0)
        known[kind] = {"attn_mask": mask, "is_causal": causal}
    return known[kind]


def _all_finite(*tensors: Tensor) -> bool:
    """A sum is the cheapest test, and one that overflows only costs time."""
    return all(math.isfinite(x.sum().item()) for x in tensors)
