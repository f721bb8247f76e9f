"""Builds the C++ plan of a recording."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any

from ... import _native
from ..gradients import Gradients
from ..graph import Instruction
from ..layout import Shape
from ..recording import Recording
from ..value import Value
from .arena import Arena, lay_out
from .fusion import chain_elementwise, fuse_epilogues, without_dead_code
from .slicing import Access, Scheduled, slice_instructions, stages_of

# The activations that one slice may keep, in floats. It is not read from the machine, so that sums are
# split in the same places everywhere.
SLICE_BUDGET = 128 * 1024
_FLOPS_PER_FLOAT_MOVED = 20


@dataclass(eq=False)
class Plan:
    native: Any
    residents: list[int]  # the buffers to bind, in order
    has_gradient: list[bool]  # for each parameter
    instructions: list[Instruction]  # in the order of execution
    work: int  # a rough cost of one step, in floating-point operations
    checked: set[Hashable] = field(default_factory=set)  # the losses and models whose gradients it matched


def flops_of(instruction: Instruction) -> int:
    """Of its matrix products, without padding. Causal attention counts as dense."""
    op = instruction.op
    shapes: list[Shape] = [getattr(operand, "shape", ()) for operand in instruction.inputs]
    passes = 2 if op.endswith("attention_backward") else 1
    if op == "gemm":
        return 2 * prod(shapes[0]) * shapes[1][2]
    if op.startswith("attention"):
        return 2 * passes * prod(shapes[0][:3]) * shapes[1][2] * (shapes[0][3] + shapes[2][3])
    if op.startswith("sparse_attention"):
        pairs = shapes[3] if passes == 2 else instruction.writes[1].shape
        return 2 * passes * prod(pairs) * (shapes[0][3] + shapes[2][3])
    if op.startswith("recurrent"):
        return 2 * prod(shapes[0][:2]) * prod(shapes[1 if op == "recurrent" else 2])
    return 0


@dataclass(frozen=True)
class _Schedule:
    slices: int
    stages: list[list[Scheduled]]
    arena: Arena


def _schedule(
    recording: Recording, live: list[Instruction], inputs: set[int], results: set[int], slices: int
) -> _Schedule:
    sizes, batch = recording.graph.sizes, {column.view.buffer for column in recording.columns}
    products = slice_instructions(live, slices, sizes, batch)
    summed = {access.view.buffer for each in products for access in each.present() if access.sums_slices}
    fused = chain_elementwise(fuse_epilogues(live, results, summed), results)
    stages = stages_of(slice_instructions(fused, slices, sizes, batch))
    return _Schedule(slices, stages, lay_out(stages, slices, sizes, inputs, results))


def _best_schedule(
    recording: Recording, live: list[Instruction], inputs: set[int], results: set[int]
) -> _Schedule:
    """The fewest slices whose activations fit the budget, if slicing frees a good part of the arena."""
    batch = recording.batch_size
    whole = _schedule(recording, live, inputs, results, 1)
    if whole.arena.size <= SLICE_BUDGET or batch == 1:
        return whole
    finest = _schedule(recording, live, inputs, results, batch)
    activations = finest.arena.slice_floats * batch
    if activations < whole.arena.size / 4:
        return whole
    slices = next(
        n for n in range(1, batch + 1) if batch % n == 0 and (activations <= n * SLICE_BUDGET or n == batch)
    )
    return {1: whole, batch: finest}.get(slices) or _schedule(recording, live, inputs, results, slices)


def _encode(access: Access | None, arena: Arena) -> tuple[Any, ...] | None:
    if access is None:
        return None
    buffer, offset, shape, strides = access.view
    advance = 0 if buffer in arena.one_slice else access.advance
    return arena.offsets[buffer] + offset, advance, access.sums_slices, shape, strides


def build_plan(recording: Recording) -> Plan:
    """Appends the backward pass to the recording's graph. Raises NotImplementedError."""
    graph, gradients = recording.graph, Gradients(recording.loss)
    if any(gradients.of(value) for value in recording.foreign):
        raise NotImplementedError("a tensor outside the model takes a gradient")

    def delivered(value: Value | None) -> Value | None:
        """Contiguous, and in memory that the executor's own writes to residents cannot touch."""
        own = value and value.is_contiguous and value.view.buffer not in graph.residents
        return value and (value if own else value.clone())

    wanted = {parameter.view.buffer: delivered(gradients.of(parameter)) for parameter in recording.parameters}
    updates = {buffer: delivered(value) for buffer, value in recording.updates.items()}
    loss = delivered(recording.loss)
    results = {value.view.buffer for value in (loss, *wanted.values(), *updates.values()) if value}
    live = without_dead_code(graph.instructions, results)
    read = {view.buffer for instruction in live for view in instruction.reads}
    residents = [buffer for buffer in graph.residents if buffer in read or buffer not in graph.constants]
    inputs = {*residents, *(value.view.buffer for value in (*recording.columns, recording.progress))}
    schedule = _best_schedule(recording, live, inputs, results)
    arena = schedule.arena

    def place(value: Value | None) -> int | None:
        return arena.offsets[value.view.buffer] + value.view.offset if value else None

    def encoded(each: Scheduled) -> tuple[Any, ...]:
        op, _, _, ints, reals = each.instruction
        return (
            op,
            [_encode(access, arena) for access in each.accesses],
            [int(n) for n in ints],
            [float(x) for x in reals],
        )

    fields = (
        arena.size,
        recording.batch_size,
        [(schedule.slices if stage[0].sliced else 1, list(map(encoded, stage))) for stage in schedule.stages],
        [(place(column), column.size) for column in recording.columns],
        [(arena.offsets[b], graph.sizes[b], place(wanted.get(b)), place(updates.get(b))) for b in residents],
        place(recording.progress),
        place(loss),
    )
    instructions = [each.instruction for stage in schedule.stages for each in stage]
    has_gradient = [gradient is not None for gradient in wanted.values()]
    moved = sum(prod(view.shape) for instruction in instructions for view in instruction.writes)
    work = sum(map(flops_of, instructions)) + _FLOPS_PER_FLOAT_MOVED * moved
    return Plan(_native.Plan(fields), residents, has_gradient, instructions, work)
