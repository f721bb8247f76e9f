"""The backends under autograd and torch.func.

Operands come as in `Call`. With a PatternStack in place of the pattern, `run` says which of its patterns.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import backends
from .call import Call, Gradients
from .pattern import Pattern
from .pattern_stack import PatternStack
from .reference import reference_attention


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, run: Tensor | None, pattern: Any, scale: float
) -> Tensor:
    if run is not None or torch._C._are_functorch_transforms_active():
        return _Transformable.apply(q, k, v, bias, run, pattern, scale)
    return attend_on(*_prepare(q, k, v, bias, run, pattern, scale))


def attend_on(backend: ModuleType, call: Call) -> Tensor:
    """Under plain autograd alone."""
    return _Plain.apply(*call, backend)


class _Plain(torch.autograd.Function):
    """The usual case. It has no setup_context, which would add the time of a small kernel to each call."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        q, k, v, bias, pattern, scale, backend = operands
        out, saved = backend.forward(Call(q, k, v, bias, pattern, scale))
        ctx.save_for_backward(q, k, v, bias, out, saved)
        ctx.constants = backend, pattern, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        q, k, v, bias, out, saved = ctx.saved_tensors
        backend, pattern, scale = ctx.constants
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            grads = _Gradients.apply(grad_out, q, k, v, bias, None, pattern, scale)
        else:
            grads = backend.backward(
                Call(q, k, v, bias, pattern, scale), out, saved, grad_out, ctx.needs_input_grad[3]
            )
        return *grads, None, None, None


class _Transformable(torch.autograd.Function):
    """Attention for torch.func. It saves only its operands, so no backend's state has to be batched."""

    @staticmethod
    def forward(*operands: Any) -> Tensor:
        backend, call = _prepare(*operands)
        return backend.forward(call)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:-2])
        ctx.constants = inputs[-2:]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        return *_Gradients.apply(grad_out, *ctx.saved_tensors, *ctx.constants), None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *operands: Any) -> Any:
        (out,) = _as_one_call(lambda *folded: (attend(*folded),), info.batch_size, in_dims, operands)
        return out, 0


class _Gradients(torch.autograd.Function):
    """(grad_out, *operands) -> Gradients on the kernels. Its own gradients come from the reference."""

    @staticmethod
    def forward(grad_out: Tensor, *operands: Any) -> Gradients:
        backend, call = _prepare(*operands)
        return backend.backward(call, *backend.forward(call), grad_out, call.bias is not None)

    setup_context = staticmethod(_Transformable.setup_context)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        grad_out, q, k, v, bias, run = ctx.saved_tensors
        pattern, scale = ctx.constants
        pairs = (pattern if run is None else pattern.select(run)).pairs

        def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            return reference_attention(q, k, v, pairs, bias, scale)

        def gradients(grad_out: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
            return torch.func.vjp(reference, *operands)[1](grad_out)

        operands = (q, k, v) if bias is None else (q, k, v, bias)
        second = torch.func.vjp(gradients, grad_out, *operands)[1](cotangents[: len(operands)])
        return *second, *[None] * (len(ctx.needs_input_grad) - len(second))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *operands: Any) -> Any:
        grads = _as_one_call(_Gradients.apply, info.batch_size, in_dims, operands)
        return grads, tuple(None if grad is None else 0 for grad in grads)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    run: Tensor | None,
    pattern: Pattern | PatternStack,
    scale: float,
) -> tuple[ModuleType, Call]:
    if isinstance(pattern, PatternStack):
        assert run is not None
        pattern = pattern.patterns[int(run)]
    return backends.choose_backend(q, v, bias, pattern.pair_count), Call(q, k, v, bias, pattern, scale)


def _as_one_call(
    function: Callable[..., tuple[Any, ...]],
    size: int,
    in_dims: tuple[int | None, ...],
    operands: tuple[Any, ...],
) -> tuple[Any, ...]:
    """Folds vmap's dimension into the batch, or into the positions if each run has a pattern of its own."""
    run: Any
    *tensors, run, pattern, scale = operands
    axis = 0
    if in_dims[-3] is not None:
        axis, run, pattern = 2, None, pattern.block_diagonal(tuple(run.tolist()))

    def fold(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            x, dim = x.expand(size, *x.shape), 0
        return x.movedim(dim, axis).flatten(axis, axis + 1)

    folded = [x if x is None else fold(x, dim) for x, dim in zip(tensors, in_dims[:-3], strict=True)]
    results = function(*folded, run, pattern, scale)
    return tuple(x if x is None else x.unflatten(axis, (size, -1)).movedim(axis, 0) for x in results)
