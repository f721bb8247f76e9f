"""The backends as custom operators, for torch.compile alone: their first call imports dynamo (2 s)."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from . import backends
from .call import Call
from .operands import working_dtype
from .pattern import Pattern
from .pattern_table import split_table

# An operator takes tensors only, so a pattern arrives as its table.
_patterns = WeakTensorKeyDictionary()


@torch.library.custom_op("stagebench::sparse_attention", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seeds: Tensor | None,
    table: Tensor,
    pairs: int,
    scale: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    call = Call(q, k, v, bias, seeds, _pattern_of(table), scale, dropout_p)
    out, saved = backends.choose_backend(call).forward(call)
    return out.contiguous(), saved.contiguous()


@torch.library.custom_op("stagebench::sparse_attention_backward", mutates_args=())
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seeds: Tensor | None,
    table: Tensor,
    out: Tensor,
    saved: Tensor,
    grad_out: Tensor,
    scale: float,
    dropout_p: float,
) -> list[Tensor]:
    call = Call(q, k, v, bias, seeds, _pattern_of(table), scale, dropout_p)
    grads = backends.choose_backend(call).backward(call, out, saved, grad_out, bias is not None)
    return [grad.contiguous() for grad in grads if grad is not None]


@forward.register_fake
def _forward_shapes(*operands: Any) -> tuple[Tensor, Tensor]:
    q, k, v, bias, seeds, _, pairs, scale, dropout_p = operands
    counted: Any = SimpleNamespace(pair_count=pairs)  # a fake table has no values, and the count is enough
    call = Call(q, k, v, bias, seeds, counted, scale, dropout_p)
    saved = *q.shape[:2], backends.choose_backend(call).saved_length(call)
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(saved, dtype=working_dtype(q.dtype))


@backward.register_fake
def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, bias) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.constants = inputs[-2:]


def _differentiate(ctx: Any, grad_out: Tensor, grad_saved: Tensor) -> Any:
    grads = backward(*ctx.saved_tensors, grad_out, *ctx.constants)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


forward.register_autograd(_differentiate, setup_context=_save)


def _pattern_of(table: Tensor) -> Pattern:
    if table not in _patterns:
        sections = split_table(table.numpy(force=True))
        _patterns[table] = Pattern(sections.pairs, sections.shape)
    return _patterns[table]
