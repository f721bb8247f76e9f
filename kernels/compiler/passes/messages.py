"""Finds sparse products: rows that are looked up, perhaps scaled, and summed by another index.

That is how a graph layer passes messages, and its gradient has the same form. The product lists no messages.
"""

from ..ir.graph import Graph, Instruction
from ..ir.strides import View


def _in_order(*views: View) -> bool:
    """Whether they list the same places of their buffers in the same order."""
    places = {(view.offset, view.size) for view in views}
    return len(places) == 1 and all(view.is_contiguous for view in views)


def _as_product(total: Instruction, makers: dict[int, Instruction]) -> Instruction | None:
    messages, targets = total.reads
    maker = makers.get(messages.buffer)
    candidates: list[tuple[View, View | None]] = [(messages, None)]
    if maker and maker.op == "mul" and len(maker.reads) == 2 and _in_order(*maker.writes, messages):
        shape = maker.writes[0].shape
        for rows, scale in (maker.reads, maker.reads[::-1]):
            weights = scale.expanded(shape).reshaped(messages.shape)
            if weights and (weights.shape[2] == 1 or weights.strides[2] == 0):
                candidates.append((rows, View(*weights[:2], weights.shape[:2], weights.strides[:2])))
    for rows, weights in candidates:
        lookup = makers.get(rows.buffer)
        if not lookup or lookup.op != "lookup" or lookup.writes[0].shape != messages.shape:
            continue
        if _in_order(*lookup.writes, rows, messages):
            return Instruction("sparse_product", (*lookup.inputs, weights, targets), total.outputs)
    return None


def fuse_messages(graph: Graph) -> Graph:
    """After differentiation, and before the layout pass."""
    makers = {view.buffer: each for each in graph.instructions for view in each.writes}
    fused = [
        (each.op == "lookup_backward" and _as_product(each, makers)) or each for each in graph.instructions
    ]
    return graph._replace(instructions=tuple(fused))
