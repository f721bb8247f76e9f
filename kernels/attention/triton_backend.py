"""The backend that launches the Triton kernels. It saves two numbers for each query.

After a pattern's first call, nothing here uploads or waits for the device, so a CUDA graph can capture it.
"""

from itertools import chain
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import triton_kernels
from .call import Call, Gradients
from .operands import heads_layout, unit_stride
from .pattern import Pattern, cached_per_pattern
from .reference import kept_factor
from .triton_layout import Layout, Side, build_layout

# The sizes here keep every kernel from spilling registers. None is tuned by timing.
_TILE_BYTES = 8192  # of a block of q, k or v
_SPARSE_ELEMENTS = 1024  # likewise, without tiles
_REGISTERS = 255  # all of them, or ptxas spills a few to reach a rounder number


def saved_length(call: Call) -> int:
    return 2 * call.q.shape[2]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = map(unit_stride, call[:3])
    layout = _layout_for(call, most_rows=32 if _is_heavy(call) else 64)
    out = q.new_empty_strided(*heads_layout(q, v.shape[3]))
    stats = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
    _launch(triton_kernels.forward, call, layout, layout.by_query, (q, k, v, call.bias), (out, stats))
    return out, stats.flatten(2)


def backward(call: Call, out: Tensor, saved: Tensor, grad_out: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v, out, grad_out = map(unit_stride, (*call[:3], out, grad_out))
    layout, stats = _layout_for(call), saved.unflatten(2, (-1, 2))
    means = saved.new_empty(q.shape[:3])
    grad_bias = saved.new_empty((*q.shape[:2], call.pattern.pair_count)) if bias_needs_grad else None
    grad_q, grad_k, grad_v = (x.new_empty_strided(*heads_layout(x, x.shape[3])) for x in (q, k, v))
    operands = q, k, v, call.bias, out, stats, grad_out, means, grad_bias
    _launch(triton_kernels.backward_queries, call, layout, layout.by_query, operands, (grad_q,))
    of_keys = q, k, v, call.bias, stats, grad_out, means
    _launch(triton_kernels.backward_keys, call, layout, layout.by_key, of_keys, (grad_k, grad_v))
    return grad_q, grad_k, grad_v, grad_bias


def _launch(
    kernel: Any,
    call: Call,
    layout: Layout,
    side: Side,
    operands: tuple[Tensor | None, ...],
    results: tuple[Tensor, ...],
) -> None:
    """Gives the kernel each result with room for its divided blocks' parts, and then merges those."""
    (batch, heads, _, d), dv = call.q.shape, call.v.shape[3]
    parts, blocks = len(side.walk.parts), len(side.divided)
    narrowest = 1 if layout.tiles is None else 16  # what tl.dot takes
    warps = 8 if layout.tiles is not None and _is_heavy(call) else 4
    dropout = None
    if call.seeds is not None:
        dropout = *_matrix(call.seeds), layout.query_starts, call.dropout_p, kept_factor(call.dropout_p)
    written = [(_matrix(whole), _matrix(_partial(whole, side.places * layout.rows))) for whole in results]
    with torch.cuda.device_of(call.q):
        kernel[(batch * heads * parts,)](
            *map(_matrix, operands), *chain(*written), dropout, tuple(side.walk), layout.tiles,
            (heads, parts, *call.pattern.shape), call.scale,
            D=d, D_PADDED=_padded(d, narrowest), DV=dv, DV_PADDED=_padded(dv, narrowest), ROWS=layout.rows,
            num_warps=warps, num_stages=2, maxnreg=_REGISTERS,
        )  # fmt: skip
        if not blocks:
            return
        # The forward pass's stats weigh the parts of its result, so one launch merges both.
        stats = written.pop() if kernel is triton_kernels.forward else (None, None)
        for matrices, (*_, positions, dim) in zip(written, (x.shape for x in results), strict=False):
            triton_kernels.merge[(batch * heads * blocks,)](
                *matrices, *stats, side.divided, heads, blocks, positions,
                DIM=dim, PADDED=_padded(dim), ROWS=layout.rows, maxnreg=_REGISTERS,
            )  # fmt: skip


def _partial(whole: Tensor, rows: int) -> Tensor | None:
    return whole.new_empty((*whole.shape[:2], rows, whole.shape[3]), dtype=torch.float32) if rows else None


def _matrix(x: Tensor | None) -> Any:
    return None if x is None else (x, *x.stride()[:3])


def _padded(dim: int, least: int = 1) -> int:
    return max(triton.next_power_of_2(dim), least)


def _width(call: Call) -> int:
    """The elements of a row, counted twice where Triton has to load them one by one."""
    return _padded(max(call.q.shape[3], call.v.shape[3])) * (2 if _is_ragged(call) else 1)


def _is_ragged(call: Call) -> bool:
    return bool(call.q.shape[3] % 16 or call.v.shape[3] % 16)


def _is_heavy(call: Call) -> bool:
    """Whether its tiles need more registers than those of plain attention in half precision."""
    return call.q.dtype == torch.float32 or not call.is_plain or _is_ragged(call) or _width(call) > 64


def _layout_for(call: Call, most_rows: int = 32) -> Layout:
    width = _width(call)
    if call.q.dtype == torch.float32 and not call.is_plain:
        most_rows = 16
    tile_rows = min(_TILE_BYTES // (width * call.q.element_size()), most_rows)
    sparse_rows = max(1, min(_SPARSE_ELEMENTS // width, 32))
    return _uploaded(call.pattern, call.q.device, tile_rows if tile_rows >= 16 else 0, sparse_rows)


@cached_per_pattern
def _uploaded(pattern: Pattern, device: torch.device, *rows: int) -> Layout:
    return tree_map_only(np.ndarray, lambda x: torch.tensor(x, device=device), build_layout(pattern, *rows))
