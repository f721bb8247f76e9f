"""Runs the passes for a GPU, and groups the instructions into as few launches as pays."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch

from ...precision import Precision
from ..ir.graph import Graph, Instruction
from ..ops import OPS
from ..ops.value import Builder
from ..passes.chain import chain_elementwise
from ..passes.differentiate import differentiate
from ..passes.fuse import fuse_epilogues
from ..passes.layout import choose_layouts
from ..passes.prune import prune
from .operands import ATTENTION, for_gpu_kernels
from .tiling import Tiled, tiled

_FEW_TILES = 2  # one program computes that many in less time than a launch takes
_LONGEST_SEQUENCE = 32  # instructions in one kernel, whose compile time grows faster than their number
_LARGEST_BUFFER = 2**31 - 2**16  # within a run, positions are 32-bit numbers


class Kernel(NamedTuple):
    """Its source names buffers by their place among its arguments, so equal layers share it."""

    source: str
    buffers: tuple[int, ...]
    programs: int  # for each run


class Batches(NamedTuple):
    """The buffers from which a step gathers its batch."""

    cursor: int  # which step is next
    rows: int  # [steps, the full batch's size]: the rows of the data that each step takes
    data: tuple[int, ...]  # for each column, all its rows


class Plan(NamedTuple):
    graph: Graph  # each gradient has a whole buffer to itself
    batches: Batches
    launches: tuple[Kernel | Instruction, ...]  # attention has kernels of its own


def build_plan(recorded: Graph, full_batch: int, precision: Precision = "fp32") -> Plan:
    """Raises NotImplementedError."""
    if any(each.update for each in recorded.residents):
        raise NotImplementedError("a step that writes to a buffer")
    if any(OPS[each.op].may_raise for each in recorded.instructions):
        raise NotImplementedError("a call into Python")
    if any(buffer.size > _LARGEST_BUFFER for buffer in recorded.buffers):
        raise NotImplementedError("a tensor of 2**31 elements")
    graph = prune(choose_layouts(prune(differentiate(recorded)), any_strides=True))
    graph = for_gpu_kernels(chain_elementwise(fuse_epilogues(_with_own_gradients(graph), set())))
    graph, batches = _gathering(graph, full_batch)
    launches: list[Kernel | Instruction] = []
    for is_attention, stretch in groupby(graph.instructions, lambda each: each.op in ATTENTION):
        instructions = list(stretch)
        launches += (
            instructions if is_attention else _kernels([tiled(graph, x, precision) for x in instructions])
        )
    return Plan(graph, batches, tuple(launches))


def _with_own_gradients(graph: Graph) -> Graph:
    """So that the kernels can write each one straight to where the optimiser reads it."""
    builder, residents = Builder(graph.buffers, graph.instructions), []
    taken = {view.buffer for view in (*graph.columns, graph.progress, graph.loss)}
    for resident in graph.residents:
        if (view := resident.gradient) is not None:
            if view.buffer in taken or view.size != graph.buffers[view.buffer].size:
                view, shared = builder.new(view.shape).view, view
                builder.instructions.append(Instruction("copy", (shared,), (view,)))
            taken.add(view.buffer)
        residents.append(resident._replace(gradient=view))
    return builder.into(graph._replace(residents=tuple(residents)))


def _gathering(graph: Graph, full_batch: int) -> tuple[Graph, Batches]:
    builder = Builder(graph.buffers)
    cursor, rows = builder.new((1,), torch.int64).view, builder.new((1, full_batch), torch.int64).view
    data = [builder.new((1, *x.shape[1:]), graph.buffers[x.buffer].dtype).view for x in graph.columns]
    gathers = [
        Instruction("gather", (cursor, rows, x), (batch,))
        for x, batch in zip(data, graph.columns, strict=True)
    ]
    builder.instructions += *gathers, *graph.instructions
    return prune(builder.into(graph)), Batches(cursor.buffer, rows.buffer, tuple(x.buffer for x in data))


def _kernels(instructions: list[Tiled]) -> Iterator[Kernel]:
    """Small instructions follow each other in one program. Large, independent ones go side by side."""
    group: list[Tiled] = []
    for each in instructions:
        if group and not _joins(each, group):
            yield _kernel(group)
            group = []
        group.append(each)
    yield _kernel(group)


def _is_small(group: list[Tiled]) -> bool:
    return all(each.tiles <= _FEW_TILES for each in group)


def _waits_for(each: Tiled, others: list[Tiled]) -> bool:
    """The parts of one buffer do not overlap, but they may be written over the zeros that filled it."""
    needs, makes = each.instruction.needs, each.instruction.makes
    return any(needs & other.instruction.makes or makes & other.fills for other in others)


def _joins(each: Tiled, group: list[Tiled]) -> bool:
    if len(group) >= _LONGEST_SEQUENCE:
        return False
    if _is_small([*group, each]):
        return True
    # A product's registers would leave a kernel that only moves memory too few threads.
    alike = all(other.multiplies == each.multiplies for other in group)
    return alike and _are_independent([*group, each])


def _are_independent(group: list[Tiled]) -> bool:
    return not any(_waits_for(each, group[:place]) for place, each in enumerate(group))


def _kernel(group: list[Tiled]) -> Kernel:
    body, programs = _side_by_side(group) if _are_independent(group) else _in_sequence(group)
    buffers = list(dict.fromkeys(view.buffer for each in group for view in each.instruction.views))
    names = [f"p{place}" for place in range(len(buffers))]
    lines = [
        f"run, own = (tl.program_id(0) // {programs}).to(tl.int64), tl.program_id(0) % {programs}",
        *(f"{name} += run * STRIDES[{place}]" for place, name in enumerate(names)),
        *(re.sub(r"\bb(\d+)\b", lambda found: names[buffers.index(int(found[1]))], line) for line in body),
    ]
    name = "_".join(dict.fromkeys(each.instruction.op for each in group))
    source = "\n".join([f"def {name}({', '.join(names)}, STRIDES: tl.constexpr):", *_indented(lines), ""])
    return Kernel(source, tuple(buffers), programs)


def _side_by_side(group: list[Tiled]) -> tuple[list[str], int]:
    lines, first = [], 0
    for each in group:
        lines += [f"if own >= {first} and own < {first + each.tiles}:"]
        lines += _indented([f"tile = own - {first}", *each.code])
        first += each.tiles
    return lines, first


def _in_sequence(group: list[Tiled]) -> tuple[list[str], int]:
    """A program's threads pass results on through global memory, behind a barrier."""
    lines, since_barrier = [], list[Tiled]()
    for each in group:
        if _waits_for(each, since_barrier):
            lines.append("tl.debug_barrier()")
            since_barrier.clear()
        lines += [f"for tile in range({each.tiles}):", *_indented(each.code)]
        since_barrier.append(each)
    return lines, 1


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
