"""Dense patterns on a GPU go to scaled_dot_product_attention (SDPA).

SDPA multiplies masked pairs by zero and rebuilds weights from a log-sum-exp, so it gets only operands that
are finite and moderate. Finding that out waits for the device, which a stacked or captured step must not do.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import backends, dense
from .autograd import gradients
from .call import Call
from .pattern import Pattern, table
from .pattern_table import split_table

FEWEST_KEYS = 128  # per query. Not tuned on hardware.


def is_dense(pattern: Pattern) -> bool:
    """Half full, like a causal pattern. SDPA's kernels disagree about a query without keys."""
    queries, keys = pattern.shape
    if pattern.pair_count < queries * max(keys // 2, FEWEST_KEYS):
        return False
    return bool(np.diff(split_table(table(pattern)).query_starts).all())


def accepts(call: Call) -> bool:
    if not call.is_plain or not _may_wait(call.q) or not is_dense(call.pattern):
        return False
    q, k, v = map(_longest_row, call[:3])
    return bool((q * k * abs(call.scale) <= dense.LARGEST_LOG_TOTAL) & v.isfinite())


def attend(call: Call) -> Tensor:
    masking = dense.masking(call.pattern, call.q.dtype, call.q.device)
    return _Guard.apply(scaled_dot_product_attention(*call[:3], scale=call.scale, **masking), *call)


class _Guard(torch.autograd.Function):
    """Passes SDPA's result on, and takes over a backward pass that SDPA cannot do."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *call: Any) -> Tensor:
        ctx.save_for_backward(*call[:3])
        ctx.constants = call[3:]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        nothing = [None] * len(ctx.constants)
        if not torch.is_grad_enabled() and _may_wait(grad_out) and _longest_row(grad_out).isfinite():
            return grad_out, None, None, None, *nothing
        call = Call(*ctx.saved_tensors, *ctx.constants)
        with torch.no_grad():
            out, saved = backends.choose_backend(call).forward(call)
        return None, *gradients(call, out, saved, grad_out)[:3], *nothing


def _may_wait(x: Tensor) -> bool:
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing and not torch._C._are_functorch_transforms_active()


def _longest_row(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach(), dim=3, dtype=torch.float32).max()
