"""Records a custom autograd.Function: its `forward` where it is applied, and its `backward` where a gradient
reaches it. So both become instructions, and neither runs again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction
from torch.distributions.dirichlet import _Dirichlet
from torch.overrides import _get_current_function_mode_stack

from ..ir.graph import FLOAT
from ..ops.custom import with_custom_gradient
from ..ops.value import Value
from .lowering.rules import require
from .recorder import Recorder


class _Context(FunctionCtx):
    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]


@contextmanager
def recording_functions(recorder: Recorder) -> Iterator[None]:
    """No mode sees `apply`, and users keep it under other names. So this replaces what it calls."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is _Dirichlet or recorder not in _get_current_function_mode_stack():
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)
        try:
            require(not kwargs, "arguments by name")
            return _apply(recorder, function, args)
        except NotImplementedError as error:
            raise recorder.refuse(function.__name__, str(error)) from error

    base: Any = _SingleLevelFunction
    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


def _apply(recorder: Recorder, function: Any, args: tuple[Any, ...]) -> Any:
    stand_ins, context, tracking = recorder.stand_ins, _Context(), torch.is_grad_enabled()
    with recorder.outside(tracking):
        inputs = [_tracked(recorder, x) for x in args]
    context.needs_input_grad = tuple([x is not None for x in inputs])
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            returned = function.forward(context, *args)
        else:
            function.setup_context(context, args, returned := function.forward(*args))
    require(not context.dirty_tensors, "`mark_dirty`")
    made = returned if isinstance(returned, tuple) else (returned,)
    results = [x.detach() if isinstance(x, Tensor) else x for x in made]
    with recorder.outside(tracking):
        places = [
            place
            for place, x in enumerate(made)
            if tracking and any(inputs) and isinstance(x, Tensor) and _is_differentiable(x, context)
        ]
        if places:
            backward = partial(_backward, recorder, function, context, results, places)
            values = [stand_ins.value_of(results[place]) for place in places]
            for place, value in zip(places, with_custom_gradient(values, inputs, backward), strict=True):
                results[place] = stand_ins.stand_in(value)
                stand_ins.note_copy(results[place], made[place])
    # A saved result carries the gradient, as a second derivative needs.
    successors = {id(x): result for x, result in zip(made, results, strict=True)} | {id(x): x for x in args}
    context.saved_tensors = tuple([successors.get(id(x), x) for x in context.to_save])
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _tracked(recorder: Recorder, argument: Any) -> Value | None:
    if not isinstance(argument, Tensor):
        return None
    recorder.stand_ins.adopt(argument)
    if not (argument.requires_grad or recorder.stand_ins.varies(argument)):
        return None
    value = recorder.stand_ins.value_of(argument)
    return value if value.tracked else None


def _is_differentiable(result: Tensor, context: _Context) -> bool:
    if any(result is each for each in context.non_differentiable):
        return False
    inexact = result.is_floating_point() or result.is_complex()
    require(not inexact or result.dtype is FLOAT, f"a result in {result.dtype}")
    return inexact


def _backward(
    recorder: Recorder,
    function: Any,
    context: _Context,
    results: list[Any],
    places: list[int],
    upstream: list[Value | None],
) -> list[Value | None]:
    """The gradient of each argument, from those of the results at `places`."""
    stand_ins, again = recorder.stand_ins, recorder.builder.tracking
    given = {place: stand_ins.stand_in(g.clone()) for place, g in zip(places, upstream, strict=True) if g}
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    with recorder.builder.grad_mode(again), recorder.checks.barred(), torch.set_grad_enabled(again), recorder:
        gradients = [
            torch.zeros_like(x)
            if place not in given and isinstance(x, Tensor) and context.materialize_grads
            else given.get(place)
            for place, x in enumerate(results)
        ]
        boxed = getattr(function, "boxed_grads_call", False)
        found = backward(context, *[gradients] if boxed else gradients)
    pairs = zip(found if isinstance(found, tuple) else (found,), context.needs_input_grad, strict=False)
    wanted = [g if needed else None for g, needed in pairs]
    require(all(g is None or g.dtype is FLOAT for g in wanted), "a custom gradient that is not in float32")
    return [None if g is None else stand_ins.value_of(g) for g in wanted]
