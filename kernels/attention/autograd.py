"""The backends under autograd and torch.func.

The functions for torch.func take `run` first and the fields of a `Call` last. With a PatternStack in place of
the pattern, `run` says which of its patterns; otherwise it is None.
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

_CONSTANTS = 3  # the last fields of a Call, which are no tensors
_NO_GRADIENTS = (None,) * 4  # of its fields after the bias


def attend(call: Call) -> Tensor:
    """The call's pattern may be a RunPattern."""
    if isinstance(call.pattern, RunPattern):
        stack: Any = call.pattern.stack
        return _Transformable.apply(call.pattern.run, *call._replace(pattern=stack))[0]
    if torch._C._are_functorch_transforms_active():
        return _Transformable.apply(None, *call)[0]
    return attend_on(backends.choose_backend(call), call)


def attend_on(backend: ModuleType, call: Call) -> Tensor:
    """Under plain autograd alone."""
    return _Plain.apply(*call[:4], call, backend)


def gradients(
    call: Call, out: Tensor, saved: Tensor, grad_out: Tensor, run: Tensor | None = None
) -> Gradients:
    """A backend's backward pass, in a form that can be batched and differentiated."""
    return _Gradients.apply(run, out.detach(), saved, grad_out, *call)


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
    def forward(run: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
        call = _of_run(run, Call(*fields))
        return backends.choose_backend(call).forward(call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:-_CONSTANTS])
        ctx.constants = inputs[-_CONSTANTS:]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_saved: None) -> Any:
        out, saved, run, *tensors = ctx.saved_tensors
        if grad_out is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *gradients(Call(*tensors, *ctx.constants), out, saved, grad_out, run), *_NO_GRADIENTS

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *operands: Any) -> Any:
        return _as_one_call(_Transformable.apply, info.batch_size, in_dims, *operands), 0


class _Gradients(torch.autograd.Function):
    """The backward pass on the kernels. Its own gradients come from the reference."""

    @staticmethod
    def forward(run: Tensor | None, out: Tensor, saved: Tensor, grad_out: Tensor, *fields: Any) -> Gradients:
        call = _of_run(run, Call(*fields))
        backend = backends.choose_backend(call)
        saved = saved[..., : backend.saved_length(call)].contiguous()
        return backend.backward(call, out, saved, grad_out, call.bias is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[0], *inputs[3:-_CONSTANTS])
        ctx.constants = inputs[-_CONSTANTS:]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        run, grad_out, q, k, v, bias, seeds = ctx.saved_tensors
        pattern, scale, dropout_p = ctx.constants
        pattern = pattern if run is None else pattern.select(run)

        def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            return reference_attention(Call(q, k, v, bias, seeds, pattern, scale, dropout_p))

        def first(grad_out: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
            return torch.func.vjp(reference, *operands)[1](grad_out)

        operands = (q, k, v) if bias is None else (q, k, v, bias)
        second = None, None, None, *torch.func.vjp(first, grad_out, *operands)[1](cotangents[: len(operands)])
        return *second, *[None] * (len(ctx.needs_input_grad) - len(second))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *operands: Any) -> Any:
        return _as_one_call(_Gradients.apply, info.batch_size, in_dims, *operands), 0


def _of_run(run: Tensor | None, call: Any) -> Call:
    return call if run is None else call._replace(pattern=call.pattern.patterns[int(run)])


def _as_one_call(
    function: Callable[..., Any], size: int, in_dims: tuple[int | None, ...], run: Any, *operands: Any
) -> tuple[Any, ...]:
    """Folds vmap's dimension into the batch, or into the positions if each run has a pattern of its own."""
    *tensors, pattern, scale, dropout_p = operands
    axis = 0
    if in_dims[0] is not None:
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

    folded = [x if x is None else fold(x, dim) for x, dim in zip(tensors, in_dims[1:], strict=False)]
    return tuple(x if x is None else unfold(x) for x in function(run, *folded, pattern, scale, dropout_p))
