"""The backend of the Triton kernels. It saves two numbers for each query.

After a pattern's first call, nothing here uploads or waits for the device, so a CUDA graph can capture it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import triton_kernels
from .call import Call, Gradients
from .operands import heads_layout, unit_stride
from .pattern import Pattern, cached_per_pattern
from .reference import kept_factor
from .triton_launch import Variant, disguised, launch, matrix
from .triton_layout import Layout, Side, build_layout

_TILE_BYTES = 8192  # of a block of q, k or v
_SPARSE_ELEMENTS = 1024  # likewise, without tiles


def saved_length(call: Call) -> int:
    return 2 * call.q.shape[2]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q = call.q
    out = q.new_empty_strided(*heads_layout(q, call.v.shape[3]))
    stats = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
    forward_into(call, out, stats)
    return out, stats.flatten(2)


def backward(call: Call, out: Tensor, saved: Tensor, grad_out: Tensor, bias_needs_grad: bool) -> Gradients:
    grad_q, grad_k, grad_v = (x.new_empty_strided(*heads_layout(x, x.shape[3])) for x in call[:3])
    grad_bias = saved.new_empty((*call.q.shape[:2], call.pattern.pair_count)) if bias_needs_grad else None
    gradients = grad_q, grad_k, grad_v, grad_bias
    backward_into(call, out, saved.view(*call.q.shape[:3], 2), grad_out, gradients)
    return gradients


def forward_into(call: Call, out: Tensor, stats: Tensor) -> None:
    layout, variant = _prepared(call)
    side = layout.by_query
    results, statistics = _with_parts(out, side, layout), _with_parts(stats, side, layout)
    heads, others = (*map(unit_stride, call[:3]), *results), (call.bias, *statistics)
    _walk(triton_kernels.forward, call, layout, side, variant, heads, others)
    _merge(side, variant, results, statistics)


def backward_into(call: Call, out: Tensor, stats: Tensor, grad_out: Tensor, gradients: Gradients) -> None:
    q, k, v, out, grad_out = map(unit_stride, (*call[:3], out, grad_out))
    layout, variant = _prepared(call)
    by_query, by_key = layout.by_query, layout.by_key
    per_query = stats.new_empty((*q.shape[:2], 3, q.shape[2]))
    of_q = _with_parts(gradients[0], by_query, layout)
    heads, others = (q, k, v, out, grad_out, *of_q), (call.bias, stats, per_query, gradients[3])
    _walk(triton_kernels.backward_queries, call, layout, by_query, variant, heads, others)
    of_k, of_v = (_with_parts(each, by_key, layout) for each in gradients[1:3])
    heads_of_keys = q, k, v, grad_out, *of_k, *of_v
    _walk(triton_kernels.backward_keys, call, layout, by_key, variant, heads_of_keys, (call.bias, per_query))
    for side, results in ((by_query, of_q), (by_key, of_k), (by_key, of_v)):
        _merge(side, variant, results)


def _with_parts(whole: Tensor, side: Side, layout: Layout) -> tuple[Tensor, Tensor | None]:
    """A result, and room for the parts of its divided blocks."""
    rows = side.places * layout.rows
    return whole, whole.new_empty(
        (*whole.shape[:2], rows, whole.shape[3]), dtype=torch.float32
    ) if rows else None


def _walk(kernel: Any, call: Call, layout: Layout, side: Side, variant: Variant, *matrices: Any) -> None:
    (batch, heads, _, _), parts, dropout = call.q.shape, len(side.walk.parts), None
    if call.seeds is not None:
        dropout = (
            *matrix(call.seeds),
            layout.query_starts,
            float(call.dropout_p),
            float(kept_factor(call.dropout_p)),
        )
    rest = dropout, tuple(side.walk), layout.tiles, disguised(heads, parts, *call.pattern.shape), call.scale
    launch(kernel, batch * heads * parts, variant, matrices[0], matrices[1], *rest)


def _merge(side: Side, variant: Variant, results: tuple[Any, Any], statistics: Any = (None, None)) -> None:
    if side.places:
        (batch, heads, positions, _), blocks = results[0].shape, len(side.divided)
        sizes = disguised(heads, blocks, positions)
        launch(
            triton_kernels.merge, batch * heads * blocks, variant, results, statistics, side.divided, sizes
        )


def _prepared(call: Call) -> tuple[Layout, Variant]:
    width = max(1 << (max(call.q.shape[3], call.v.shape[3]) - 1).bit_length(), 16)  # what tl.dot takes
    tile_rows, warps, stages = _tiling(width, call.q.dtype, call.is_plain)
    sparse_rows = max(1, min(_SPARSE_ELEMENTS // width, 32))
    layout = _uploaded(call.pattern, call.q.device, tile_rows if tile_rows >= 16 else 0, sparse_rows)
    has_tiles = layout.tiles is not None
    return layout, Variant(
        width, layout.rows, warps if has_tiles else 4, stages, has_tiles, call.seeds is not None
    )


def _tiling(width: int, dtype: torch.dtype, is_plain: bool) -> tuple[int, int, int]:
    """The rows of a tile, the warps and the pipeline's stages. Timed on an H100."""
    if dtype == torch.float32 and width <= 32:
        return width, width // 16, 1
    return min(_TILE_BYTES // (width * dtype.itemsize), 64 if is_plain else 32), 4, 2


@cached_per_pattern
def _uploaded(pattern: Pattern, device: torch.device, *rows: int) -> Layout:
    return tree_map_only(np.ndarray, lambda x: torch.tensor(x, device=device), build_layout(pattern, *rows))
