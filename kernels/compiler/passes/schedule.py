"""Chooses into how many slices the batch is split, and so the final order and place of everything."""

from typing import NamedTuple

from ..ir.graph import Graph
from ..ops.operators import flops
from .arena import Arena, lay_out
from .fuse import chain_elementwise, fuse_epilogues
from .slice import Scheduled, slice_instructions, stages_of

# The activations that one slice may keep, in floats. It is not read from the machine, so that sums are
# split in the same places everywhere.
SLICE_BUDGET = 128 * 1024
# Weights too large to stay in the cache beside them come back for each slice, which this many rows repay.
_ROWS_PER_FETCH = 192


class Schedule(NamedTuple):
    graph: Graph  # fused, and in the order of execution
    slices: int
    stages: list[list[Scheduled]]
    arena: Arena


def in_slices(graph: Graph, slices: int) -> Schedule:
    summed = {buffer for each in slice_instructions(graph, slices) for buffer in each.summed}
    graph = chain_elementwise(fuse_epilogues(graph, summed))
    stages = stages_of(slice_instructions(graph, slices))
    graph = graph._replace(instructions=tuple([each.instruction for stage in stages for each in stage]))
    return Schedule(graph, slices, stages, lay_out(graph, stages, slices))


def _most_slices(schedule: Schedule) -> float:
    """Beyond that, fetching the weights again costs more than slicing saves."""
    sliced = [each for stage in schedule.stages for each in stage if each.sliced]
    shared = {access.view.buffer for each in sliced for access in each.present() if not access.advance}
    floats = sum(schedule.graph.buffers[buffer].size for buffer in shared)
    work = sum(flops(each.instruction) for each in sliced)
    return work / (2 * floats * _ROWS_PER_FETCH) if floats > 2 * SLICE_BUDGET else schedule.slices


def best_schedule(graph: Graph) -> Schedule:
    """The fewest slices whose activations fit the budget, if slicing frees a good part of the arena."""
    batch = graph.batch_size
    if batch % 2 == 0 and any(each.op == "pair" for each in graph.instructions):
        batch //= 2  # a weight's gradient may pair two samples
    whole = in_slices(graph, 1)
    if whole.arena.size <= SLICE_BUDGET or batch == 1:
        return whole
    finest = in_slices(graph, batch)
    activations = finest.arena.slice_floats * batch
    if activations < whole.arena.size / 4:
        return whole
    most = max(_most_slices(finest), 1)
    choices = [n for n in range(1, batch + 1) if batch % n == 0 and n <= most]
    slices = next((n for n in choices if activations <= n * SLICE_BUDGET), choices[-1])
    return {1: whole, batch: finest}.get(slices) or in_slices(graph, slices)
