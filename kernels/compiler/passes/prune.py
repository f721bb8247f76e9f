"""Drops the instructions that no result needs."""

from ..ir.graph import Graph


def prune(graph: Graph) -> Graph:
    needed, kept = graph.results, []
    for instruction in reversed(graph.instructions):
        if instruction.makes & needed:
            needed |= instruction.needs
            kept.append(instruction)
    return graph._replace(instructions=tuple(reversed(kept)))
