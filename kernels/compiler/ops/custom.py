"""Values whose gradient comes from a custom autograd.Function, which only the recording builder knows."""

from collections.abc import Callable, Sequence

from .operators import Result, define
from .value import Call, Value

Backward = Callable[[list[Value | None]], list[Value | None]]


def with_custom_gradient(
    results: Sequence[Value], inputs: Sequence[Value | None], backward: Backward
) -> list[Value]:
    """Copies of the results. The instruction `custom` only routes their gradients, and is never run."""
    builder = results[0].builder
    builder.backwards.append(backward)
    shapes = tuple([x.shape for x in results])
    routes = builder.emit("custom", *inputs, number=len(builder.backwards) - 1, shapes=shapes)
    return [x.with_gradient_of(route) for x, route in zip(results, routes, strict=True)]


def _gradient(call: Call, *upstream: Value | None) -> list[Value | None]:
    backwards = call.outputs[0].builder.backwards
    if not backwards:
        raise NotImplementedError("no parameter gets a gradient")
    return backwards[call.attributes["number"]](list(upstream))


define("custom", results=lambda *_, number, shapes: list(map(Result, shapes)), gradient=_gradient)
