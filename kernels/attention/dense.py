"""The backend for dense patterns on the CPU: the kernel behind masked scaled_dot_product_attention.

That kernel multiplies masked pairs by zero, so a NaN or an overflow in one of them would spread. A pass
that meets anything not finite is therefore done again by the sparse kernel. Half types are computed in fp32.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import cpu
from .call import Call, Gradients
from .operands import narrowed, widened
from .pattern import Pattern, cached_per_pattern

# The dense backward pass rebuilds weights from an fp32 log-sum-exp. Beyond this they are off by over 1e-5.
LARGEST_LOG_TOTAL = 256


def accepts(call: Call) -> bool:
    return call.is_plain and call.q.is_cpu and call.q.shape[3] == call.v.shape[3]


def saved_length(call: Call) -> int:
    return call.q.shape[2]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """Saves each query's log-sum-exp, or NaN to say that the sparse kernel took over."""
    q, k, v = map(widened, call[:3])
    out, log_totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, scale=call.scale, **masking(call.pattern, q.dtype, q.device)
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
            **masking(call.pattern, log_totals.dtype, log_totals.device),
        )
        if _all_finite(grad_q):  # q and k are finite, so whatever spoils the others spoils this too
            return narrowed(grad_q, call.q), narrowed(grad_k, call.q), narrowed(grad_v, call.q), None
    return cpu.backward(call, *cpu.forward(call), grad_out, bias_needs_grad)


@cached_per_pattern
def masking(pattern: Pattern, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """SDPA's arguments for the pattern."""
    with torch.inference_mode(False):
        attends = pattern.to_mask()
        causal = torch.equal(attends, torch.ones_like(attends).tril_())
        if causal or pattern.density == 1:
            return {"is_causal": causal}
        return {"attn_mask": additive_mask(attends.to(device), dtype), "is_causal": False}


def additive_mask(attends: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(attends, -math.inf, dtype=dtype).masked_fill_(attends, 0)


def _all_finite(*tensors: Tensor) -> bool:
    """A sum is the cheapest test, and one that overflows only costs time."""
    return all(math.isfinite(x.sum().item()) for x in tensors)
