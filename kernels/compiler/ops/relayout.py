"""The copy from a kernel's layout to PyTorch's. It is made only if a reader cannot do without it."""

from ..ir.strides import Shape
from .operators import Result, define
from .value import Call, Value


def relaid(x: Value, order: Shape) -> Value:
    """With its axes in that order in memory, the slowest first."""
    return x if x.permute(order).is_contiguous else x.emit("relaid", order=order)


def _gradient(call: Call, g: Value) -> list[Value]:
    return [g if g.view.repeated_axes else relaid(g, call.inputs[0].order)]


define("relaid", results=lambda x, order: [Result(x.shape, x.dtype, order)], gradient=_gradient)
