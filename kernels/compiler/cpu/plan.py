"""Runs the passes, and encodes their result as a C++ plan."""

from dataclasses import dataclass
from math import prod
from typing import Any

from ... import _native
from ..ir.graph import Graph, Instruction, is_integer, is_wide
from ..ir.strides import View
from ..ops import OPS
from ..passes.differentiate import differentiate
from ..passes.layout import choose_layouts
from ..passes.messages import fuse_messages
from ..passes.prune import prune
from ..passes.schedule import Schedule, best_schedule, in_slices
from ..passes.slice import Access, Scheduled

_FLOPS_PER_FLOAT_MOVED = 20


@dataclass(eq=False)
class Plan:
    native: Any
    source: Graph  # with its gradients, before any choice of kernels
    graph: Graph  # as it runs
    residents: list[int]  # which of the graph's to bind, in order
    has_gradient: list[bool]  # for each parameter
    work: int  # a rough cost of one step, in floating-point operations


def flops_of(instruction: Instruction) -> int:
    return OPS[instruction.op].flops(instruction)


def _settings(graph: Graph, instruction: Instruction) -> tuple[list[int], list[float]]:
    """The ints and reals that the kernel's file describes. Attributes that are shapes are left out."""
    op, inputs, _, attributes, _ = instruction
    if op == "elementwise":
        ints = [len(instruction.reads)]
        for function, arguments, output in instruction.attribute("steps"):
            destination = -1 if output is None else ints[0] + output
            ints += [_native.elementwise_functions.index(function), *(arguments * 3)[:3], destination]
        return ints, [x for x in inputs if isinstance(x, float)]
    if op == "integer":
        dtype, numbers = graph.buffers[instruction.writes[0].buffer].dtype, iter(range(len(inputs)))
        ints = [_native.integer_functions.index(instruction.attribute("function"))]
        ints += [8 * dtype.itemsize, int(dtype.is_signed)] if is_integer(dtype) else [64, 1]
        for x in (*inputs, 0, 0)[:3]:
            ints += [next(numbers), 0] if isinstance(x, View) else [-1, int(x or 0)]
        return ints, []
    values = [value for _, value in attributes]
    return [int(x) for x in values if isinstance(x, int)], [x for x in values if isinstance(x, float)]


def _fields(schedule: Schedule, residents: list[int]) -> tuple[Any, ...]:
    """As csrc/bindings/fields.h names them. Everything is counted in floats."""
    graph, slices, stages, arena = schedule

    def place(view: View | None) -> int | None:
        return view and arena.offsets[view.buffer] + view.offset * graph.buffers[view.buffer].floats_each

    def region(view: View) -> tuple[int | None, int]:
        return place(view), prod(view.shape) * graph.buffers[view.buffer].floats_each

    def operand(access: Access) -> tuple[Any, ...]:
        view, buffer = access.view, graph.buffers[access.view.buffer]
        advance = 0 if view.buffer in arena.one_slice else access.advance * buffer.floats_each
        strides = [stride * buffer.floats_each for stride in view.strides]
        return place(view), advance, access.sums_slices, view.shape, strides, is_wide(buffer.dtype)

    def encoded(each: Scheduled) -> tuple[Any, ...]:
        accesses = each.accesses if OPS[each.instruction.op].axes else each.present()
        return each.instruction.op, [x and operand(x) for x in accesses], *_settings(graph, each.instruction)

    bound = [graph.residents[number] for number in residents]
    return (
        arena.size,
        graph.batch_size,
        [(slices if stage[0].sliced else 1, list(map(encoded, stage))) for stage in stages],
        list(map(region, graph.columns)),
        [(*region(each.view), place(each.gradient), place(each.update)) for each in bound],
        place(graph.progress),
        place(graph.loss),
    )


def build_plan(recorded: Graph, slices: int | None = None) -> Plan:
    """Raises NotImplementedError. `slices` overrides the choice of how to split the batch."""
    return plan_of(prune(differentiate(recorded)), slices)


def plan_of(source: Graph, slices: int | None = None) -> Plan:
    """The same, for a graph that needs no more gradients."""
    graph = prune(choose_layouts(fuse_messages(source)))
    schedule = in_slices(graph, slices) if slices else best_schedule(graph)
    graph = schedule.graph
    residents = [n for n, each in enumerate(graph.residents) if each.view.buffer in schedule.arena.offsets]
    has_gradient = [each.gradient is not None for each in graph.residents if each.role == "parameter"]
    moved = sum(prod(view.shape) for instruction in graph.instructions for view in instruction.writes)
    work = sum(map(flops_of, graph.instructions)) + _FLOPS_PER_FLOAT_MOVED * moved
    return Plan(
        _native.Plan(_fields(schedule, residents)), source, graph, residents, has_gradient, max(work, 1)
    )
