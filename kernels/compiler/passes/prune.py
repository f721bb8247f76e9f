"""Drops the instructions that no result needs."""

from ..ir.graph import Graph


def prune(graph: Graph) -> Graph:
    needed, kept = graph.results, []
    for instruction in reversed(graph.instructions):
        if any(view.buffer in needed for view in instruction.writes):
            needed.update(view.buffer for view in instruction.reads)
            kept.append(instruction)
    return graph._replace(instructions=tuple(reversed(kept)))
