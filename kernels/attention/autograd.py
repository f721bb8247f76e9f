"""The backends under autograd and torch.func.

Operands are q, k, v, bias, seeds, run, pattern, scale and dropout_p, as in `Call`. With a PatternStack in
place of the pattern, `run` says which of its patterns.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import backends
from .call import Call, Gradients
from .pattern_stack import RunPattern
from .reference import reference_attention

_CONSTANTS = 3  # the last operands, which are no tensors


def attend(call: Call) -> Tensor:
    """The call's pattern may be a RunPattern."""
    q, k, v, bias, pattern, scale, seeds, dropout_p = call
    if isinstance(pattern, RunPattern):
        return _Transformable.apply(q, k, v, bias, seeds, pattern.run, pattern.stack, scale, dropout_p)[0]
    if torch._C._are_functorch_transforms_active():
        return _Transformable.apply(q, k, v, bias, seeds, None, pattern, scale, dropout_p)[0]
    return _Plain.apply(q, k, v, bias, call, backends.choose_backend(q, v, pattern.pair_count, call.is_plain))


def attend_on(backend: ModuleType, call: Call) -> Tensor:
    """Under plain autograd alone."""
    return _Plain.apply(*call[:4], call, backend)


def gradients(call: Call, out: Tensor, saved: Tensor, grad_out: Tensor) -> Gradients:
    """A backend's backward pass, in a form that can be batched and differentiated."""
    constants = call.pattern, call.scale, call.dropout_p
    return _Gradients.apply(out.detach(), saved, grad_out, *call[:4], call.seeds, None, *constants)


class _Plain(torch.autograd.Function):
    """The usual case. It has no setup_context, which would add the time of a small kernel to each call."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        q, k, v, bias, call, backend = operands
        out, saved = backend.forward(call)
        ctx.save_for_backward(q, k, v, bias, out, saved)
        ctx.constants = backend, call[4:]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        q, k, v, bias, out, saved = ctx.saved_tensors
        backend, others = ctx.constants
        call = Call(q, k, v, bias, *others)
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            grads = gradients(call, out, saved, grad_out)
        else:
            grads = backend.backward(call, out, saved, grad_out, ctx.needs_input_grad[3])
        return *grads, None, None


class _Transformable(torch.autograd.Function):
    """Attention for torch.func. What the backend saves is a second result, so that vmap can batch it."""

    @staticmethod
    def forward(*operands: Any) -> tuple[Tensor, Tensor]:
        backend, call = _prepare(*operands)
        return backend.forward(call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:-_CONSTANTS])
        ctx.constants = inputs[-_CONSTANTS:]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_saved: None) -> Any:
        out, saved, *tensors = ctx.saved_tensors
        grads = (
            ()
            if grad_out is None
            else _Gradients.apply(out.detach(), saved, grad_out, *tensors, *ctx.constants)
        )
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *operands: Any) -> Any:
        return _as_one_call(_Transformable.apply, info.batch_size, in_dims, operands), (0, 0)


class _Gradients(torch.autograd.Function):
    """(out, saved, grad_out, *operands) -> Gradients on the kernels. Its own come from the reference."""

    @staticmethod
    def forward(out: Tensor, saved: Tensor, grad_out: Tensor, *operands: Any) -> Gradients:
        backend, call = _prepare(*operands)
        saved = saved[..., : backend.saved_length(call.q.shape[2], call.pattern.pair_count)].contiguous()
        return backend.backward(call, out, saved, grad_out, call.bias is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[2:-_CONSTANTS])
        ctx.constants = inputs[-_CONSTANTS:]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        grad_out, q, k, v, bias, seeds, run = ctx.saved_tensors
        pattern, scale, dropout_p = ctx.constants
        pairs = (pattern if run is None else pattern.select(run)).pairs

        def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            return reference_attention(q, k, v, pairs, bias, scale, seeds, dropout_p)

        def first(grad_out: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
            return torch.func.vjp(reference, *operands)[1](grad_out)

        operands = (q, k, v) if bias is None else (q, k, v, bias)
        second = None, None, *torch.func.vjp(first, grad_out, *operands)[1](cotangents[: len(operands)])
        return *second, *[None] * (len(ctx.needs_input_grad) - len(second))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *operands: Any) -> Any:
        grads = _as_one_call(_Gradients.apply, info.batch_size, in_dims, operands)
        return grads, tuple(None if grad is None else 0 for grad in grads)


def _prepare(*operands: Any) -> tuple[ModuleType, Call]:
    q, k, v, bias, seeds, run, pattern, scale, dropout_p = operands
    call = Call(
        q, k, v, bias, pattern if run is None else pattern.patterns[int(run)], scale, seeds, dropout_p
    )
    return backends.choose_backend(q, v, call.pattern.pair_count, call.is_plain), call


def _as_one_call(
    function: Callable[..., tuple[Any, ...]],
    size: int,
    in_dims: tuple[int | None, ...],
    operands: tuple[Any, ...],
) -> tuple[Any, ...]:
    """Folds vmap's dimension into the batch, or into the positions if each run has a pattern of its own."""
    run: Any
    *tensors, run, pattern, scale, dropout_p = operands
    axis = 0
    if in_dims[len(tensors)] is not None:
        axis, run, pattern = 2, None, pattern.block_diagonal(tuple(run.tolist()))

    def fold(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            x, dim = x.expand(size, *x.shape), 0
        return x.movedim(dim, axis).flatten(axis, axis + 1)

    def unfold(x: Tensor) -> Tensor:
        # What is saved per pair may not divide evenly. It is read only after the same fold has rejoined it.
        if missing := -x.shape[axis] % size:
            x = pad(x, (0, missing))
        return x.unflatten(axis, (size, -1)).movedim(axis, 0)

    folded = [x if x is None else fold(x, dim) for x, dim in zip(tensors, in_dims, strict=False)]
    return tuple(x if x is None else unfold(x) for x in function(*folded, run, pattern, scale, dropout_p))
