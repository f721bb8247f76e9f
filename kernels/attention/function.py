"""The public function: it checks and shapes the operands, and sends them to a kernel."""

import math

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..errors import InputError
from . import backends
from .autograd import attend
from .operands import working_dtype
from .pattern import Pattern, table_tensor
from .pattern_stack import RunPattern
from .reference import reference_attention

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """softmax(scale * q kᵀ + bias) v over the pairs of `pattern` alone.

    q is [..., heads, queries, d], k [..., heads, keys, d] and v [..., heads, keys, dv]; the leading
    dimensions broadcast, and may be absent. `bias` is [heads, pairs], or anything else that broadcasts to
    [..., heads, pairs], in the order of `pattern.pairs`. `scale` defaults to 1 / sqrt(d).
    Returns [..., heads, queries, dv]. A query without keys gets a row of zeros.
    """
    operands = (q, k, v) if bias is None else (q, k, v, bias)
    if has_torch_function(operands):
        return handle_torch_function(sparse_attention, operands, q, k, v, pattern, bias=bias, scale=scale)
    _check_kinds(operands, pattern)
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    leading, broadcasts = _leading_shape(q, k, v, pattern, bias)
    scale = q.shape[-1] ** -0.5 if scale is None else _checked_scale(scale)
    if bias is not None:
        bias = _two_leading(bias.to(working_dtype(q.dtype)), leading, 1)
    if broadcasts or len(leading) != 2:
        q, k, v = _two_leading(q, leading), _two_leading(k, leading), _two_leading(v, leading)
    out = _route(q, k, v, bias, pattern, scale)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])


def _leading_shape(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, bias: Tensor | None
) -> tuple[torch.Size, bool]:
    """The result's [..., heads], and whether the operands differ in them. Checks that they fit together."""
    if q.dtype not in FLOAT_TYPES or not q.dtype == k.dtype == v.dtype:
        raise InputError(
            f"q, k and v must share one floating-point type, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if min(len(q_shape), len(k_shape), len(v_shape)) < 2:
        raise InputError(f"q, k and v must have the shape [..., positions, head size]; {_shapes(q, k, v)}")
    if q_shape[-1] != k_shape[-1] or q_shape[-1] == 0:
        raise InputError(f"q and k must have the same head size, of at least 1; {_shapes(q, k, v)}")
    if k_shape[-2] != v_shape[-2]:
        raise InputError(f"k and v must have the same length; {_shapes(q, k, v)}")
    if (q_shape[-2], k_shape[-2]) != pattern.shape:
        raise InputError(
            f"the pattern is for {pattern.shape[0]} queries and {pattern.shape[1]} keys, but q has length "
            f"{q_shape[-2]} and k length {k_shape[-2]}; {_shapes(q, k, v)}"
        )
    leading = q_shape[:-2]
    broadcasts = not leading == k_shape[:-2] == v_shape[:-2]
    if broadcasts:
        try:
            leading = torch.broadcast_tensors(q[..., :0, :0], k[..., :0, :0], v[..., :0, :0])[0].shape[:-2]
        except RuntimeError:
            raise InputError(f"the batch and head dimensions do not broadcast; {_shapes(q, k, v)}") from None
    if bias is not None:
        _check_bias(bias, (*leading, pattern.pair_count))
    return leading, broadcasts


def _route(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, pattern: Pattern | RunPattern, scale: float
) -> Tensor:
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    if backends.has_kernel(q) and q.numel() and v.numel() and not forward_mode:
        if isinstance(pattern, RunPattern):
            return attend(q, k, v, bias, pattern.run, pattern.stack, scale)
        if not torch.compiler.is_compiling():
            return attend(q, k, v, bias, None, pattern, scale)
        if not torch._C._are_functorch_transforms_active():
            from . import compiled

            return compiled.forward(q, k, v, bias, table_tensor(pattern), pattern.pair_count, scale)[0]
    return reference_attention(q, k, v, pattern.pairs, bias, scale)


def _two_leading(x: Tensor, leading: torch.Size, trailing: int = 2) -> Tensor:
    """x broadcast to `leading`, which is then brought to [batch, heads]."""
    if len(leading) == 2 and x.shape[:-trailing] == leading:
        return x
    own = x.shape[-trailing:]
    return x.expand(*leading, *own).reshape(math.prod(leading[:-1]), math.prod(leading[-1:]), *own)


def _autocast(x: Tensor) -> Tensor:
    """As scaled_dot_product_attention does under torch.autocast."""
    if x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _check_kinds(operands: tuple[Tensor, ...], pattern: Pattern) -> None:
    if not isinstance(pattern, (Pattern, RunPattern)):
        raise InputError(
            f"pattern must be a Pattern, not {type(pattern).__name__}: "
            "use Pattern.from_mask, Pattern.from_edge_index or a gain graph's pattern()"
        )
    for name, x in zip(("q", "k", "v", "bias"), operands, strict=False):
        if not isinstance(x, Tensor):
            raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
        if not (x.is_cpu and operands[0].is_cpu) and x.device != operands[0].device:
            raise InputError(f"q is on {operands[0].device}, but {name} is on {x.device}")


def _check_bias(bias: Tensor, full: tuple[int, ...]) -> None:
    if not bias.is_floating_point():
        raise InputError(f"bias is added to the scores, so it must be floating-point, not {bias.dtype}")
    sizes = zip(reversed(bias.shape), reversed(full), strict=False)
    if (
        not 1 <= bias.dim() <= len(full)
        or bias.shape[-1] != full[-1]
        or any(a != 1 and a != b for a, b in sizes)
    ):
        raise InputError(
            f"bias must have one value for each of the pattern's {full[-1]} pairs and broadcast to "
            f"{list(full)}, but has the shape {list(bias.shape)}"
        )


def _checked_scale(scale: float) -> float:
    if isinstance(scale, Tensor):
        raise InputError("scale must be a Python number; for a learned scale, multiply q by it")
    return float(scale)


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
