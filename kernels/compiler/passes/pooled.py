"""Moves work on a max pooling's gradient to its pooled side, which is smaller. Before layout.

That gradient is zero but where a maximum came from. So a ReLU before the pooling can gate it by the maxima,
and its sum over the pixels, a bias's gradient, is that of the pooled gradient.
"""

from ..ir.graph import Graph, Instruction, uses
from ..ir.strides import View
from ..ops.value import Builder
from .prune import prune


def _are_alike(view: View | float | None, whole: View) -> bool:
    """Whether it lists the same elements as that contiguous view, in the same order."""
    return isinstance(view, View) and view[:2] == whole[:2] and view.size == whole.size and view.is_contiguous


def _gated_first(builder: Builder, gate: Instruction, spread: Instruction, pool: Instruction) -> Instruction:
    (pooled, taps), (source,), (result,) = spread.reads, pool.reads, gate.writes
    if not (result.is_contiguous and source.is_contiguous and _are_alike(gate.inputs[1], source)):
        return gate
    gated = builder.value(pooled).apply("gate", builder.value(pool.writes[0])).view
    return spread._replace(inputs=(gated, taps), outputs=(spread.writes[0]._replace(buffer=result.buffer),))


def shrink_to_pooled(graph: Graph) -> Graph:
    pools = {each.writes[1]: each for each in graph.instructions if each.op == "max_pool"}
    if not pools:
        return graph
    builder, readers = Builder(graph.buffers), uses(graph.instructions)[0]
    spreads: dict[int, Instruction] = {}  # the poolings' gradients, by their results' buffers
    for each in graph.instructions:
        first = each.inputs[0] if each.op in ("gate", "sum_columns") else None
        spread = spreads.get(first.buffer) if isinstance(first, View) else None
        if spread and not each.has_empty_operand and _are_alike(first, spread.writes[0]):
            (pooled, taps), channels = spread.reads, spread.writes[0].shape[3]
            if each.op == "gate" and len(readers[spread.writes[0].buffer]) == 1 and taps in pools:
                each = _gated_first(builder, each, spread, pools[taps])
            elif each.op == "sum_columns" and each.reads[0].shape[::2] == (1, channels):
                each = each._replace(inputs=(builder.value(pooled).reshape(1, -1, channels).view,))
        if each.op == "max_pool_backward":
            spreads[each.writes[0].buffer] = each
        builder.instructions.append(each)
    return prune(builder.into(graph))
