"""Chooses into how many slices the batch is split, and so the final order and place of everything."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from ..ir.graph import Graph
from ..ops.operators import flops
from .arena import Arena, lay_out
from .chain import chain_elementwise
from .fuse import fuse_epilogues
from .slice import Scheduled, slice_instructions, stages_of

# The activations that one slice may keep, in floats. It is not read from the machine, so that sums are
# split in the same places everywhere. Taller products repay a slice that spills into the third-level cache.
SLICE_BUDGET = 256 * 1024
# More floats of weights than this do not stay in the cache. They come back for each slice, which this many
# rows repay.
_CACHED_WEIGHTS = 256 * 1024
_ROWS_PER_FETCH = 192


class Schedule(NamedTuple):
    graph: Graph  # fused, and in the order of execution
    slices: int
    stages: list[list[Scheduled]]
    arena: Arena


def _chained(graph: Graph) -> Graph:
    return chain_elementwise(graph, share_reads=True)


def in_slices(graph: Graph, slices: int, chained: Callable[[Graph], Graph] = _chained) -> Schedule:
    summed = {buffer for each in slice_instructions(graph, slices) for buffer in each.summed}
    graph = chained(fuse_epilogues(graph, summed))
    stages = stages_of(slice_instructions(graph, slices))
    graph = graph._replace(instructions=tuple([each.instruction for stage in stages for each in stage]))
    return Schedule(graph, slices, stages, lay_out(graph, stages, slices))


def _most_slices(schedule: Schedule) -> float:
    """Beyond that, fetching the weights again costs more than slicing saves."""
    sliced = [each for stage in schedule.stages for each in stage if each.sliced]
    shared = {access.view.buffer for each in sliced for access in each.present() if not access.advance}
    floats = sum(schedule.graph.buffers[buffer].size for buffer in shared)
    work = sum(flops(each.instruction) for each in sliced)
    return work / (2 * floats * _ROWS_PER_FETCH) if floats > _CACHED_WEIGHTS else schedule.slices


def best_schedule(graph: Graph) -> Schedule:
    """The fewest slices whose activations fit the budget, if slicing frees a good part of the arena."""
    batch = graph.batch_size
    if batch % 2 == 0 and any(each.op == "pair" for each in graph.instructions):
        batch //= 2  # a weight's gradient may pair two samples
    sliced = partial(in_slices, graph, chained=cache(_chained))  # its chains seldom depend on the slices
    whole = sliced(1)
    if whole.arena.size <= SLICE_BUDGET or batch == 1:
        return whole
    finest = sliced(batch)
    activations = finest.arena.slice_floats * batch
    if activations < whole.arena.size / 4:
        return whole
    most = max(_most_slices(finest), 1)
    choices = [n for n in range(1, batch + 1) if batch % n == 0 and n <= most]
    slices = next((n for n in choices if activations <= n * SLICE_BUDGET), choices[-1])
    return {1: whole, batch: finest}.get(slices) or sliced(slices)
