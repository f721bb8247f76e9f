"""Keeps channels last from one layer to the next, though the recording has PyTorch's layouts.

A rule whose kernel writes another layout than PyTorch's ends with a `relaid` copy. Here its readers turn to
the copy's source wherever strides allow it. An elementwise reader takes on that layout, and so passes the
copy further down. The copies that nobody reads any more are left for pruning.
"""

from typing import Any, NamedTuple

from ..ir.graph import Graph, Instruction
from ..ir.strides import Shape, View, inverse, merged, through
from ..ops import OPS
from ..ops.elementwise import FUNCTIONS
from ..ops.value import Builder

_ELEMENTWISE = FUNCTIONS | {"cast"}


class _Copy(NamedTuple):
    place: View
    source: View
    flows: bool


def _flows(instruction: Instruction) -> list[bool]:
    return list(instruction.flows or [False] * len(instruction.inputs))


def _is_full(x: Any, shape: Shape) -> bool:
    return isinstance(x, View) and x.shape == shape and not x.repeated_axes


class _Deferrer(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.buffers)
        self._copies: dict[int, _Copy] = {}

    def rewrite(self, original: Instruction) -> None:
        if original.has_empty_operand:
            return self.instructions.append(original)
        turned = self._turned(original)
        changed = turned.inputs != original.inputs
        if original.op == "relaid" or (original.op == "contiguous" and changed):
            self._copy(turned.reads[0], original.writes[0], any(turned.flows))
        elif original.op in _ELEMENTWISE and changed:
            self._elementwise(original, turned)
        elif not (original.op == "sum_rows" and self._sum_of_pixels(original)):
            self.instructions.append(turned)

    def _source_of(self, view: Any) -> View | None:
        copy = self._copies.get(view.buffer) if isinstance(view, View) else None
        return copy and through(view, copy.place, copy.source)

    def _turned(self, instruction: Instruction) -> Instruction:
        """Reading the sources of copies, unless a kernel would then need another copy."""
        inputs, flows = list(instruction.inputs), _flows(instruction)
        for position, x in enumerate(inputs):
            source = self._source_of(x)
            if not source or not isinstance(x, View):
                continue
            if not OPS[instruction.op].axes or source.has_adjacent_columns or not x.has_adjacent_columns:
                inputs[position] = source
                flows[position] &= self._copies[x.buffer].flows
        return instruction._replace(inputs=tuple(inputs), flows=tuple(flows) if any(flows) else ())

    def _append_copy(self, source: View, place: View, flows: bool) -> None:
        attributes = (("order", place.order),)
        self.instructions.append(Instruction("relaid", (source,), (place,), attributes, (True,) * flows))

    def _copy(self, source: View, place: View, flows: bool) -> None:
        self._append_copy(source, place, flows)
        if self.value(source).is_whole:
            place, source = merged(place.permuted(place.order), source.permuted(place.order))
            self._copies[place.buffer] = _Copy(place, source, flows)

    def _like(self, view: View, order: Shape) -> View:
        return self.new(view.shape, self.buffers[view.buffer].dtype, order).view

    def _elementwise(self, original: Instruction, turned: Instruction) -> None:
        (place,), flows = original.writes, _flows(turned)
        pairs = zip(turned.inputs, original.inputs, strict=True)
        leaders = [x for x, old in pairs if isinstance(x, View) and x != old and _is_full(x, place.shape)]
        if not leaders:
            return self.instructions.append(turned)
        order, inputs = leaders[0].order, []
        for x, flow in zip(turned.inputs, flows, strict=True):
            if isinstance(x, View):
                if _is_full(x, place.shape) and x.order != order:
                    self._append_copy(x, copy := self._like(x, order), flow)
                    x = copy
                # With the axes in their order in memory, a broadcast gradient leads to that order too.
                x = x.expanded((1,) * (len(order) - len(x.shape)) + x.shape).permuted(order)
            inputs.append(x)
        result = self._like(place, order).permuted(order)
        self.instructions.append(turned._replace(inputs=tuple(inputs), outputs=(result,)))
        self._copy(result.permuted(inverse(order)), place, any(flows))

    def _sum_of_pixels(self, instruction: Instruction) -> bool:
        """Rows that run through samples and channels become the columns of each sample."""
        (x,), (sums,) = instruction.reads, instruction.writes
        copy = self._copies.get(x.buffer)
        if not copy or len(copy.place.shape) != 3 or (x.shape[0] % copy.place.shape[0]):
            return False
        shape = (copy.place.shape[0], x.shape[0] // copy.place.shape[0])
        source = self._source_of(x.reshaped((*shape, x.shape[1])))
        if not source or source.strides[1] != 1:
            return False
        flows = instruction.flows if copy.flows else ()
        inputs, outputs = (source.permuted((0, 2, 1)),), (sums.reshaped(shape),)
        self.instructions.append(Instruction("sum_columns", inputs, outputs, (), flows))
        return True


def defer_copies(graph: Graph) -> Graph:
    if all(instruction.op != "relaid" for instruction in graph.instructions):
        return graph
    deferrer = _Deferrer(graph)
    for instruction in graph.instructions:
        deferrer.rewrite(instruction)
    return deferrer.into(graph)
