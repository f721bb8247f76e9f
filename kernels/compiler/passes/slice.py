"""Splits the batch into slices, so that a slice's activations are still in cache for its backward pass.

An instruction runs slice by slice if it is separable along an axis that divides its buffers evenly. Whatever
needs all slices of a result waits for a later stage. So any graph is scheduled correctly, BatchNorm included,
and nothing has to know which axis is the batch.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from typing import NamedTuple

from ..ir.graph import Buffer, Graph, Instruction
from ..ir.strides import View
from ..ops import OPS


class Access(NamedTuple):
    """An operand as one slice sees it."""

    view: View
    written: bool
    advance: int = 0  # from one slice to the next
    local: bool = False  # slice i touches only the i-th part of the buffer
    sums_slices: bool = False


class Scheduled(NamedTuple):
    instruction: Instruction
    accesses: list[Access | None]
    sliced: bool

    def present(self) -> list[Access]:
        return [each for each in self.accesses if each]

    @property
    def summed(self) -> list[int]:
        """The buffers to which each slice adds."""
        return [each.view.buffer for each in self.present() if each.sums_slices]


def _operands(instruction: Instruction) -> list[tuple[View | None, bool]]:
    inputs = [(x if isinstance(x, View) else None, False) for x in instruction.inputs]
    return inputs + [(view, True) for view in instruction.outputs]


def _split(view: View, written: bool, axis: int, slices: int, size: int) -> Access | None:
    if axis < 0:
        return Access(view, written, sums_slices=written)
    if not view.shape or view.shape[axis] % slices:
        return None
    length = view.shape[axis] // slices
    part = view.resized(axis, length)
    advance = length * view.strides[axis]
    last = part.offset + sum((n - 1) * stride for n, stride in zip(part.shape, part.strides, strict=True))
    local = advance * slices == size and last < advance
    return Access(part, written, advance, local) if local or not written else None


def _sliced(
    instruction: Instruction, slices: int, buffers: Sequence[Buffer], per_sample: Set[int]
) -> Scheduled | None:
    operands = _operands(instruction)
    has_epilogue = instruction.op == "gemm" and (any(instruction.inputs[2:]) or instruction.attribute("relu"))
    op = OPS[instruction.op]
    if op.may_raise:
        return None
    for axes in op.separable if op.axes else [[0] * len(operands)]:
        accesses = [
            view and _split(view, written, axis, slices, buffers[view.buffer].size)
            for (view, written), axis in zip(operands, axes, strict=True)
        ]
        if any(view and not access for (view, _), access in zip(operands, accesses, strict=True)):
            continue
        scheduled = Scheduled(instruction, accesses, sliced=True)
        if has_epilogue and scheduled.summed:
            continue
        if any(each.local and each.view.buffer in per_sample for each in scheduled.present()):
            return scheduled
    return None


def _whole(instruction: Instruction) -> Scheduled:
    accesses = [view and Access(view, written) for view, written in _operands(instruction)]
    return Scheduled(instruction, accesses, sliced=False)


def slice_instructions(graph: Graph, slices: int) -> list[Scheduled]:
    """Spreads out from the buffers of the batch, forwards and backwards, as far as slicing goes."""
    instructions, per_sample = graph.instructions, {view.buffer for view in graph.columns}
    found: dict[int, Scheduled] = {}
    order = list(range(len(instructions))) if slices > 1 else []
    while order:
        before = len(found)
        for position in order:
            if scheduled := _sliced(instructions[position], slices, graph.buffers, per_sample):
                found[position] = scheduled
                per_sample.update(each.view.buffer for each in scheduled.present() if each.local)
        order = [position for position in reversed(order) if position not in found and len(found) > before]
    return [found.get(position) or _whole(instruction) for position, instruction in enumerate(instructions)]


def _hoist_cheap_totals(program: list[Scheduled]) -> list[Scheduled]:
    """A count of labels, say, is done first and whole, or the backward pass would wait for the last slice."""
    costly: set[int] = set()  # the buffers with a matrix product before them
    for instruction, _, _ in program:
        if OPS[instruction.op].products or instruction.needs & costly:
            costly |= instruction.makes
    hoisted: list[Scheduled] = []
    needed: set[int] = set()
    for each in reversed(program):
        made = each.instruction.makes
        totals = each.summed or (each.instruction.op == "cumsum" and not each.sliced)
        if (totals and not made & costly) or made & needed:
            needed |= each.instruction.needs
            each = _whole(each.instruction)
        hoisted.append(each)
    return hoisted[::-1]


def stages_of(program: list[Scheduled]) -> list[list[Scheduled]]:
    """Each instruction goes to the earliest stage that it can. Stages run whole and sliced by turns."""
    stages: dict[int, list[Scheduled]] = defaultdict(list)
    # By buffer, the stages of its last local write and of its last other one.
    writes: dict[int, dict[bool, int]] = defaultdict(dict)
    for each in _hoist_cheap_totals(program):
        stage = 0
        for access in each.present():
            for local, written_in in writes[access.view.buffer].items():
                waits = written_in % 2 == 1 and not (local and access.local)
                stage = max(stage, written_in + waits)
        stage += stage % 2 != each.sliced
        stages[stage].append(each)
        for access in each.present():
            if access.written:
                writes[access.view.buffer][access.local] = stage
    return [stages[stage] for stage in sorted(stages)]
