"""Works out equal elementwise steps and sums once, such as the sigmoid in SiLU and in its slope."""

from typing import Any

from ..ir.graph import FLOAT, Graph, Instruction
from ..ir.strides import View
from ..ops.elementwise import FUNCTIONS
from ..ops.value import Builder, Value


def _silu_slope(x: Value) -> Value:
    sigmoid = x.apply("sigmoid")
    return sigmoid * (x * (1.0 - sigmoid) + 1.0)


_SHARED = FUNCTIONS | {"sum_rows", "sum_columns"}
# An activation and its slope have their costly part in common.
_SPELT_OUT = {
    "silu": lambda x: x * x.apply("sigmoid"),
    "silu_slope": _silu_slope,
    "gelu": lambda x: x * x.apply("normal_cdf"),
    "gelu_slope": lambda x: x.apply("normal_cdf") + x * x.apply("normal_density"),
}


def _spelt_out(graph: Graph) -> Graph:
    builder = Builder(graph.buffers)
    for each in graph.instructions:
        if each.op in _SPELT_OUT:
            _SPELT_OUT[each.op](builder.value(each.reads[0]))
            each = builder.instructions.pop()._replace(outputs=each.outputs)
        elif each.op == "mul" and each.inputs[1] == 1 and builder.value(each.reads[0]).dtype == FLOAT:
            each = Instruction("copy", each.inputs[:1], each.outputs)
        builder.instructions.append(each)
    return builder.into(graph)


def simplify(graph: Graph) -> Graph:
    graph = _spelt_out(graph)
    results, instructions = graph.results, []
    made: dict[Any, int] = {}  # buffers, by what they hold
    twins: dict[int, int] = {}

    def redirected(x: Any) -> Any:
        return x._replace(buffer=twins[x.buffer]) if isinstance(x, View) and x.buffer in twins else x

    for each in graph.instructions:
        if not twins.keys().isdisjoint(each.needs):
            each = each._replace(inputs=tuple(map(redirected, each.inputs)))
        if each.op in _SHARED:
            (view,) = each.writes
            first = made.setdefault(_contents(graph, each), view.buffer)
            if first != view.buffer and view.buffer not in results:
                twins[view.buffer] = first
                continue
            if first != view.buffer:
                each = Instruction("copy", (view._replace(buffer=first),), (view,))
        instructions.append(each)
    return graph._replace(instructions=tuple(instructions))


def _contents(graph: Graph, step: Instruction) -> Any:
    """Numbers go by their text, which tells 0.0 from -0.0."""
    (result,) = step.writes
    inputs = [x if isinstance(x, View) else repr(x) for x in step.inputs]
    return step.op, *inputs, result[1:], graph.buffers[result.buffer]
