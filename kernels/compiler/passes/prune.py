"""Drops the instructions that no result needs."""

from ..ir.graph import Graph
from ..ops import OPS


def prune(graph: Graph) -> Graph:
    needed, kept = graph.results, []
    for instruction in reversed(graph.instructions):
        if instruction.makes & needed or OPS[instruction.op].may_raise:
            needed |= instruction.needs
            kept.append(instruction)
    return graph._replace(instructions=tuple(reversed(kept)))
