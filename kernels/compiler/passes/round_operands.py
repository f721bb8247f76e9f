"""Gives the products that may take bf16 their operands in it. After differentiation, and before layout.

Where the machine multiplies pairs of bf16, neighbouring terms of each sum share the bits of one float, so the
product looks half as deep to every later pass. Elsewhere, and at an odd depth, rounded operands stay floats.
"""

from ..ir.graph import Graph, Instruction
from ..ir.strides import View, merged_shape
from ..ops.products import PAIRS, ROUNDABLE
from ..ops.value import Builder

# The axis of each of the first two inputs that the product sums over.
_SUMMED = {"gemm": (2, 1), "convolution": (3, 0), "convolution_weights": (0, 0)}


class _Rounder(Builder):
    def __init__(self, graph: Graph, in_pairs: bool) -> None:
        super().__init__(graph.buffers)
        self._in_pairs = in_pairs
        self._made: dict[tuple[View, int | None], View] = {}

    def rewrite(self, instruction: Instruction) -> None:
        attributes = dict(instruction.attributes)
        if attributes.get("operands") != ROUNDABLE or any(0 in view.shape for view in instruction.reads):
            return self.instructions.append(instruction)
        operands = list(zip(instruction.reads, _SUMMED[instruction.op], strict=False))
        paired = self._in_pairs and all(view.shape[axis] % 2 == 0 for view, axis in operands)
        rounded = [self._rounded(view, axis if paired else None) for view, axis in operands]
        attributes["operands"] = PAIRS if paired else ROUNDABLE
        inputs = (*rounded, *instruction.inputs[2:])
        self.instructions.append(instruction._replace(inputs=inputs, attributes=(*attributes.items(),)))

    def _rounded(self, view: View, axis: int | None) -> View:
        """Once, however often it is used or broadcast."""
        once = view.unrepeated(axis)
        if (once, axis) not in self._made:
            made = self.value(once).apply("bfloat16").view if axis is None else self._paired(once, axis)
            self._made[once, axis] = made
        shape = [n // 2 if a == axis else n for a, n in enumerate(view.shape)]
        return self._made[once, axis].expanded(tuple(shape))

    def _paired(self, view: View, axis: int) -> View:
        shape, strides = list(view.shape), list(view.strides)
        shape[axis] //= 2
        strides[axis] *= 2
        firsts = view._replace(shape=tuple(shape), strides=tuple(strides))
        pairs = self.new(firsts.shape, order=view.order).view
        firsts, written = firsts.permuted(view.order), pairs.permuted(view.order)
        merged = merged_shape(firsts, written)
        source, target = (each.reshaped((1, 1, *merged)[-3:]) for each in (firsts, written))
        if source is None:  # too many axes for the kernel
            return self._paired(self.value(view).clone().view, axis)
        seconds = source._replace(offset=source.offset + view.strides[axis])
        self.instructions.append(Instruction("pair", (source, seconds), (target,)))
        return pairs


def round_operands(graph: Graph, in_pairs: bool) -> Graph:
    rounder = _Rounder(graph, in_pairs)
    for instruction in graph.instructions:
        rounder.rewrite(instruction)
    return rounder.into(graph)
