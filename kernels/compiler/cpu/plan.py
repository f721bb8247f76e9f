"""Runs the passes, and encodes their result as a C++ plan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ... import _native
from ...precision import Precision, bf16_is_faster
from ..ir.graph import Graph, Instruction, is_integer, is_wide
from ..ir.strides import View
from ..ops import OPS
from ..ops.operators import flops
from ..ops.products import PAIRS
from ..passes.absorb import absorb_neighbours
from ..passes.defer import defer_copies
from ..passes.differentiate import differentiate
from ..passes.layout import choose_layouts
from ..passes.messages import fuse_messages
from ..passes.pooled import shrink_to_pooled
from ..passes.prune import prune
from ..passes.round_operands import round_operands
from ..passes.schedule import Schedule, best_schedule, in_slices
from ..passes.simplify import simplify
from ..passes.slice import Access, Scheduled
from .chains import encoded_chain, in_blocks
from .foreign import ForeignCalls

_FLOPS_PER_FLOAT_MOVED = 10
_WORK_PER_FOREIGN_CALL = 10**6
_WORK_PER_PART = 1e6  # some 10 µs: less is not worth another thread's while


@dataclass(eq=False)
class Plan:
    native: Any
    source: Graph  # with its gradients, before any choice of kernels
    graph: Graph  # as it runs
    residents: list[int]  # which of the graph's to bind, in order
    has_gradient: list[bool]  # for each parameter
    work: int  # a rough cost of one step, in floating-point operations

    @cached_property
    def may_raise(self) -> bool:
        """Whether it may meet an error that only PyTorch can put in the user's terms."""
        return any(OPS[each.op].may_raise for each in self.graph.instructions)

    @cached_property
    def useful_threads(self) -> int:
        """The most threads that one run gains from."""
        return self.native.useful_threads


def flops_of(instruction: Instruction) -> int:
    return flops(instruction) * (2 if ("operands", PAIRS) in instruction.attributes else 1)


def _work_of(instruction: Instruction) -> int:
    moving = _FLOPS_PER_FLOAT_MOVED * sum(view.size for view in instruction.views)
    return flops(instruction) or moving + _WORK_PER_FOREIGN_CALL * (instruction.op == "foreign")


def _settings(graph: Graph, instruction: Instruction) -> tuple[list[int], list[float]]:
    """The ints and reals that the kernel's file describes. Attributes that are shapes are left out."""
    op, inputs, _, attributes, _ = instruction
    if op == "elementwise":
        return encoded_chain(instruction)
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
        return place(view), view.size * graph.buffers[view.buffer].floats_each

    def operand(access: Access) -> tuple[Any, ...]:
        view, buffer = access.view, graph.buffers[access.view.buffer]
        one_slice = view.buffer in arena.one_slice
        advance = 0 if one_slice else access.advance * buffer.floats_each
        strides = [stride * buffer.floats_each for stride in view.strides]
        return place(view), advance, access.sums_slices, view.shape, strides, is_wide(buffer.dtype), one_slice

    foreign_calls = itertools.count()

    def encoded(each: Scheduled) -> tuple[Any, ...]:
        work = _work_of(each.instruction) / (slices if each.sliced else 1) / _WORK_PER_PART
        if each.instruction.op == "foreign":
            return "foreign", [], [next(foreign_calls)], [], work
        accesses: Sequence[Access | None] = each.accesses if OPS[each.instruction.op].axes else each.present()
        if each.instruction.op == "elementwise":
            accesses = in_blocks(each.present())
        operands = [x and operand(x) for x in accesses]
        return each.instruction.op, operands, *_settings(graph, each.instruction), work

    bound = [graph.residents[number] for number in residents]
    return (
        arena.size,
        graph.batch_size,
        [(slices if stage[0].sliced else 1, list(map(encoded, stage))) for stage in stages],
        list(map(region, graph.columns)),
        [(*region(each.view), place(each.gradient), place(each.update)) for each in bound],
        place(graph.progress),
        region(graph.loss),
    )


def build_plan(
    recorded: Graph, slices: int | None = None, *, precision: Precision = "fp32", gradients: bool = True
) -> Plan:
    """Raises NotImplementedError. `slices` overrides the choice of how to split the batch.

    Without gradients, the graph's loss may have any shape and type.
    """
    return plan_of(prune(differentiate(recorded) if gradients else defer_copies(recorded)), slices, precision)


def plan_of(source: Graph, slices: int | None = None, precision: Precision = "fp32") -> Plan:
    """The same, for a graph that needs no more gradients."""
    graph = absorb_neighbours(simplify(shrink_to_pooled(fuse_messages(source))))
    if precision == "bf16":
        graph = round_operands(graph, in_pairs=bf16_is_faster())
    graph = prune(choose_layouts(graph))
    schedule = in_slices(graph, slices) if slices else best_schedule(graph)
    graph = schedule.graph
    residents = [n for n, each in enumerate(graph.residents) if each.view.buffer in schedule.arena.offsets]
    has_gradient = [each.gradient is not None for each in graph.residents if each.role == "parameter"]
    work = max(sum(map(_work_of, graph.instructions)), 1)
    is_foreign = any(each.op == "foreign" for each in graph.instructions)
    foreign = [ForeignCalls(graph, schedule.arena.offsets)] if is_foreign else []
    native = _native.Plan(_fields(schedule, residents), *foreign)
    return Plan(native, source, graph, residents, has_gradient, work)
