"""The public function: it checks and shapes the operands, and sends them to a kernel."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..errors import InputError
from . import backends, handover
from .autograd import attend
from .call import Call
from .operands import working_dtype
from .pattern import Pattern, table_tensor
from .pattern_stack import RunPattern
from .reference import reference_attention

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    bias: Tensor | float | None = None,
    scale: float | None = None,
    *,
    dropout_p: float = 0.0,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * q kᵀ + bias) v over the pairs of `pattern` alone.

    q is [..., heads, queries, d], k [..., heads, keys, d] and v [..., heads, keys, dv]; the leading
    dimensions broadcast, and may be absent. `bias` is [heads, pairs], a number, or anything else that
    broadcasts to [..., heads, pairs], in the order of `pattern.pairs`. `scale` defaults to 1 / sqrt(d).
    `dropout_p` drops weights, in evaluation too. With `enable_gqa`, each head of k and v serves several
    adjacent heads of q. Returns [..., heads, queries, dv]. A query without keys gets a row of zeros.
    """
    if not (isinstance(dropout_p, (float, Real)) and 0 <= dropout_p <= 1):
        raise InputError(f"dropout_p must be a number from 0 to 1, not {dropout_p!r}")
    seeds = None
    if dropout_p:
        # Drawn out here, where an engine of `train` sees it like any other draw.
        _check_kinds((q, k, v), pattern)
        leading, _ = _leading_shape(q, k, v, pattern, enable_gqa)
        seeds = torch.rand((*leading, q.shape[-2]), dtype=torch.float32, device=q.device)
    return _sparse_attention(q, k, v, pattern, bias, scale, enable_gqa, seeds, float(dropout_p))


def _sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    bias: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    seeds: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Modes and subclasses see a call with dropout as one of this function, which draws nothing."""
    operands = (q, k, v) if bias is None else (q, k, v, bias)
    if has_torch_function(operands):
        named: dict[str, Any] = {"bias": bias, "scale": scale} | ({"enable_gqa": True} if enable_gqa else {})
        if seeds is None:
            return handle_torch_function(sparse_attention, operands, q, k, v, pattern, **named)
        named |= {"seeds": seeds, "dropout_p": dropout_p}
        return handle_torch_function(_sparse_attention, operands, q, k, v, pattern, **named)
    if bias is not None and isinstance(q, Tensor):
        bias = _scalar_beside(bias, q)
        operands = q, k, v, bias
    _check_kinds(operands, pattern)
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if q.dtype not in FLOAT_TYPES or not q.dtype == k.dtype == v.dtype:
        raise InputError(
            f"q, k and v must share one floating-point type, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    leading, differ = _leading_shape(q, k, v, pattern, enable_gqa)
    if isinstance(scale, Tensor):
        raise InputError("scale must be a Python number; for a learned scale, multiply q by it")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if bias is not None:
        bias = _full_bias(bias, (*leading, pattern.pair_count), working_dtype(q.dtype))
    if not differ and len(leading) == 2:
        return _route(Call(q, k, v, bias, seeds, pattern, scale, dropout_p))

    # To [samples, heads]. Each group of heads becomes a sample, whose k and v have a head stride of 0.
    grouped = enable_gqa and differ
    groups = math.lcm(k.shape[-3], v.shape[-3]) if grouped else 1
    samples, heads = math.prod(leading[:-1]) * groups, math.prod(leading[-1:]) // groups

    def folded(x: Tensor) -> Tensor:
        return x.expand(*leading, -1, -1).reshape(samples, heads, *x.shape[-2:])

    def by_group(x: Tensor) -> Tensor:
        own_heads, *own = x.shape[-3:]
        repeated = x.unsqueeze(-3).expand(*leading[:-1], own_heads, groups // own_heads, *own)
        return repeated.reshape(samples, 1, *own).expand(-1, heads, -1, -1)

    k, v = map(by_group if grouped else folded, (k, v))
    bias, seeds = (x if x is None else x.reshape(samples, heads, x.shape[-1]) for x in (bias, seeds))
    out = _route(Call(folded(q), k, v, bias, seeds, pattern, scale, dropout_p))
    return out.reshape(*leading, *out.shape[2:])


def _leading_shape(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, enable_gqa: bool
) -> tuple[torch.Size, bool]:
    """The result's [..., heads], and whether the operands differ in them. Checks that they fit together."""

    def misfit(cause: str) -> InputError:
        return InputError(f"{cause}; q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}")

    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = min(len(q_shape), len(k_shape), len(v_shape))
    if rank < 2:
        raise misfit("q, k and v must have the shape [..., positions, head size]")
    if q_shape[-1] != k_shape[-1] or q_shape[-1] == 0:
        raise misfit("q and k must have the same head size, of at least 1")
    if k_shape[-2] != v_shape[-2]:
        raise misfit("k and v must have the same length")
    if (q_shape[-2], k_shape[-2]) != pattern.shape:
        raise misfit(
            f"the pattern is for {pattern.shape[0]} queries and {pattern.shape[1]} keys, but q has length "
            f"{q_shape[-2]} and k length {k_shape[-2]}"
        )
    if enable_gqa and rank < 3:
        raise misfit("with enable_gqa, q, k and v need a dimension for the heads")
    leading = q_shape[:-2]
    if leading == k_shape[:-2] == v_shape[:-2]:
        return leading, False
    if enable_gqa and any(heads == 0 or leading[-1] % heads for heads in (k_shape[-3], v_shape[-3])):
        raise misfit("the number of heads of k and of v must divide that of q")
    # torch.broadcast_shapes would import sympy.
    shapes = [leading, *((*shape[:-3], 1) if enable_gqa else shape[:-2] for shape in (k_shape, v_shape))]
    try:
        return torch.broadcast_tensors(*(torch.empty((*shape, 0)) for shape in shapes))[0].shape[:-1], True
    except RuntimeError:
        hint = "" if enable_gqa else " (grouped queries need enable_gqa=True)"
        raise misfit(f"the batch and head dimensions do not broadcast{hint}") from None


def _route(call: Call) -> Tensor:
    q, k, v, bias, seeds, pattern, scale, dropout_p = call
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    if backends.has_kernel(q) and q.numel() and v.numel() and not forward_mode:
        if isinstance(pattern, RunPattern):
            return attend(call)
        if not torch.compiler.is_compiling():
            return handover.attend(call) if q.is_cuda and handover.accepts(call) else attend(call)
        if not torch._C._are_functorch_transforms_active():
            from . import compiled

            table = table_tensor(pattern)
            return compiled.forward(q, k, v, bias, seeds, table, pattern.pair_count, scale, dropout_p)[0]
    return reference_attention(call)


def _scalar_beside(bias: Any, q: Tensor) -> Any:
    """A number, or a CPU tensor without dimensions, as a tensor on q's device."""
    if isinstance(bias, Real) and not isinstance(bias, bool):
        return torch.full((), float(bias), dtype=working_dtype(q.dtype), device=q.device)
    return bias.to(q.device) if isinstance(bias, Tensor) and bias.is_cpu and bias.dim() == 0 else bias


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
            kinds = "a tensor or a number" if name == "bias" else "a tensor"
            raise InputError(f"{name} must be {kinds}, not {type(x).__name__}")
        if not (x.is_cpu and operands[0].is_cpu) and x.device != operands[0].device:
            raise InputError(f"q is on {operands[0].device}, but {name} is on {x.device}")


def _full_bias(bias: Tensor, full: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Checked, and broadcast to `full`. Only along the pairs is it copied."""
    if not bias.is_floating_point():
        raise InputError(f"bias is added to the scores, so it must be floating-point, not {bias.dtype}")
    sizes = zip(reversed(bias.shape), reversed(full), strict=False)
    if bias.dim() > len(full) or any(a != 1 and a != b for a, b in sizes):
        raise InputError(
            f"bias must have one value, or one for each of the pattern's {full[-1]} pairs, and broadcast to "
            f"{list(full)}, but has the shape {list(bias.shape)}"
        )
    bias = bias.to(dtype)
    if bias.shape[-1:] != full[-1:]:
        bias = bias.expand(*bias.shape[:-1], full[-1]).contiguous()
    return bias.expand(full)
