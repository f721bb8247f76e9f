"""Rewrites a graph into what the kernels take. Every copy that only serves a kernel is chosen here.

It packs operands, turns products round, writes the parts of a buffer in place, gives the operands of an
elementwise function one shape and one kernel, and folds known numbers and empty tensors away.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from ..ir.graph import FLOAT, Graph, Instruction, is_integer, is_wide
from ..ir.strides import Shape, View, merged, merged_shape, through
from ..ops import OPS
from ..ops.elementwise import COPIES, FUNCTIONS
from ..ops.value import Builder

_VECTOR = 16  # the widest; a plan does not depend on the instruction set
_TRANSPOSE_COST = 0.5  # multiply-adds of whole vectors per element moved
_FOLDED: dict[str, Any] = {"copy": float, "mul": operator.mul, "neg": operator.neg, "add": operator.add}


def _transposed(view: View) -> View:
    return view.permuted((0, 2, 1))


def _product_cost(a: View, b: View, result: View) -> float:
    (m, k), n = a.shape[1:], b.shape[2]
    moved = m * n * (not result.has_adjacent_columns) + k * n * (not b.has_adjacent_columns)
    return m * k * -(-n // _VECTOR) + _TRANSPOSE_COST * moved


def _placed_parts(instruction: Instruction) -> list[tuple[Any, View]]:
    buffer, places = instruction.writes[0].buffer, instruction.attribute("places")
    parts = zip(instruction.inputs[1:], places, strict=True)
    return [(part, View(buffer, *place)) for part, place in parts if 0 not in place[1]]


def _is_covered(instruction: Instruction) -> bool:
    return sum(place.size for _, place in _placed_parts(instruction)) == instruction.attribute("size")


def _destinations(graph: Graph, any_strides: bool) -> dict[View, tuple[View, View]]:
    """The parts that kernels can write straight into the buffer that is assembled from them: for each, the
    kernel's output, and where that then lies.
    """
    reads = Counter(view.buffer for each in graph.instructions for view in each.reads)
    movable = {
        view.buffer: view
        for each in graph.instructions
        if OPS[each.op].writes_anywhere or (any_strides and each.op in FUNCTIONS)
        for view in each.writes
        if not (any_strides and each.op == "normalize_backward")
    }
    found, results = {}, graph.results
    for each in graph.instructions:
        for part, place in _placed_parts(each) if each.op == "assemble" and _is_covered(each) else ():
            made = movable.get(part.buffer) if isinstance(part, View) else None
            if not made or reads[made.buffer] > 1 or made.buffer in results or part.shape != place.shape:
                continue
            target = place if made == part else None if any_strides else _moved(made, part, place)
            if target and target.has_adjacent_columns:
                found[part] = made, target
    return found


def _moved(whole: View, part: View, place: View) -> View | None:
    """Where the elements of a whole buffer end up, if `part` is another view of them all."""
    if part.size != whole.size or not part.permuted(part.order).is_contiguous:
        return None
    return through(whole, *merged(part.permuted(part.order), place.permuted(part.order)))


class _Rewriter(Builder):
    def __init__(self, graph: Graph, any_strides: bool) -> None:
        super().__init__(graph.buffers)
        self._any_strides = any_strides
        self._placed = _destinations(graph, any_strides)
        self._destinations = dict(self._placed.values())
        self._computed = {each.writes[0].buffer for each in graph.instructions if each.op in FUNCTIONS}
        self._numbers: dict[int, float] = {}  # buffers that hold one known float throughout
        self._packed: dict[View, View] = {}  # so that a weight is packed once, however often it is used

    def rewrite(self, instruction: Instruction) -> None:
        op, inputs = instruction[:2]
        if op == "assemble":
            self._assemble(instruction)
        elif op == "foreign":
            self.instructions.append(instruction._replace(flows=()))
        elif instruction.has_empty_operand:
            for view in instruction.writes:  # whatever is left is a sum of nothing
                self._elementwise("copy", [0], view)
        elif op in COPIES or op == "relaid":
            self._fold("copy", inputs[:1], *instruction.writes)
        elif op in FUNCTIONS:
            self._fold(op, inputs, *instruction.writes)
        elif op == "gemm" and not self._any_strides:
            self._product(instruction)
        elif op in ("normalize", "normalize_backward") and self._any_strides:
            self._on_one_matrix(instruction)
        else:
            self._kernel(instruction)

    def copy_of(self, view: View) -> View:
        copy = self.new(view.shape, self._dtype(view)).view
        self._elementwise("copy", [view], copy)
        return copy

    def _dtype(self, view: View) -> torch.dtype:
        return self.buffers[view.buffer].dtype

    def _kernel(self, instruction: Instruction) -> None:
        inputs = [
            self._pack(x) if isinstance(x, View) and axes[-1].isupper() else x
            for x, axes in zip(instruction.inputs, OPS[instruction.op].axes, strict=False)
        ]
        outputs = [view and self._destinations.get(view, view) for view in instruction.outputs]
        self.instructions.append(instruction._replace(inputs=tuple(inputs), outputs=tuple(outputs), flows=()))

    def _on_one_matrix(self, instruction: Instruction) -> None:
        """A GPU's norms take all their rows along one axis."""
        swapped = instruction.writes[0].order[:2] == (1, 0)

        def as_matrix(view: Any) -> Any:
            if view is None or len(view.shape) == 1:
                return view
            view = view.permuted((1, 0, 2)[: len(view.shape)]) if swapped else view
            shape = (view.shape[0] * view.shape[1], *view.shape[2:])
            return view.reshaped(shape) or self._copied_once(view).reshaped(shape)

        inputs, outputs = (tuple(map(as_matrix, side)) for side in (instruction.inputs, instruction.outputs))
        self._kernel(instruction._replace(inputs=inputs, outputs=outputs))

    def _copied_once(self, view: View) -> View:
        if view not in self._packed:
            self._packed[view] = self.copy_of(view)
        return self._packed[view]

    def _pack(self, view: View) -> View:
        """With adjacent columns. What is broadcast along other axes is copied once."""
        if view.has_adjacent_columns or self._any_strides:
            return view
        return self._copied_once(view.unrepeated(len(view.shape) - 1)).expanded(view.shape)

    def _product(self, instruction: Instruction) -> None:
        """A sum over the rows of both operands, as for a weight's gradient, may be cheaper transposed."""
        (a, b, *bias), (result,) = instruction.reads, instruction.writes
        left, right, turned = map(_transposed, (b, a, result))
        if bias or a.strides[1] != 1 or _product_cost(a, b, result) <= _product_cost(left, right, turned):
            return self._kernel(instruction)
        made = turned if turned.has_adjacent_columns else self.new(turned.shape).view
        self._kernel(instruction._replace(inputs=(left, right, None, None, None), outputs=(made,)))
        if made is not turned:
            self._elementwise("copy", [_transposed(made)], result)

    def _assemble(self, instruction: Instruction) -> None:
        if not _is_covered(instruction):
            self._elementwise("copy", [instruction.inputs[0] or 0], instruction.writes[0])
        for part, place in _placed_parts(instruction):
            if part not in self._placed:
                # In the order in which the part is computed, the copy joins that chain.
                follows = isinstance(part, View) and part.buffer in self._computed and not self._any_strides
                self._elementwise(
                    "copy", [part], place, part.expanded(place.shape).order if follows else None
                )

    def _number(self, x: Any) -> Any:
        return self._numbers.get(x.buffer, x) if isinstance(x, View) else float(x)

    def _fold(self, function: str, inputs: Sequence[Any], output: View) -> None:
        known = list(map(self._number, inputs))
        if function in _FOLDED and self._dtype(output) == FLOAT and all(isinstance(x, float) for x in known):
            self._numbers[output.buffer] = number = _FOLDED[function](*known)
            function, inputs = "copy", [number]
        self._elementwise(function, inputs, output)

    def _elementwise(
        self, function: str, inputs: Sequence[Any], output: View, order: Shape | None = None
    ) -> None:
        if 0 in output.shape:
            return
        dtype, types = self._dtype(output), {self._dtype(x) for x in inputs if isinstance(x, View)}
        only_moves = function == "where" or (function == "copy" and types <= {dtype})
        on_integers = any(map(is_wide, {dtype, *types})) or (is_integer(dtype) and not only_moves)
        order, inputs = order or output.order, inputs if on_integers else list(map(self._number, inputs))
        output = self._destinations.get(output, output)  # in its own order still, so that it joins its chain
        operands = [
            x.expanded(output.shape).permuted(order) if isinstance(x, View) else x for x in (*inputs, output)
        ]
        if on_integers:
            shape = merged_shape(*[x for x in operands if isinstance(x, View)])
            operands = [x.reshaped(shape) if isinstance(x, View) else int(x) for x in operands]
            made = Instruction("integer", tuple(operands[:-1]), (operands[-1],), (("function", function),))
        else:
            made = Instruction(function, tuple(operands[:-1]), (operands[-1],))
        self.instructions.append(made if self._any_strides else _as_transposition(made) or made)


def _as_transposition(instruction: Instruction) -> Instruction | None:
    """The tiled kernel, where a plain copy would have to read across the rows."""
    if instruction.op != "copy" or not instruction.reads:
        return None
    source, target = merged(*instruction.views)
    if len(target.shape) < 2 or min(target.shape[-2:]) == 1:
        return None
    if source.strides[-2] != 1 or target.strides[-1] != 1 or source.strides[-1] == 0:
        return None
    shape = (prod(target.shape[:-2]), *target.shape[-2:])
    matrices, results = source.reshaped(shape), target.reshaped(shape)
    return Instruction("transpose", (_transposed(matrices),), (results,)) if matrices and results else None


def choose_layouts(graph: Graph, any_strides: bool = False) -> Graph:
    """With `any_strides`, it is for kernels that need no operand packed or turned, as a GPU's."""
    rewriter = _Rewriter(graph, any_strides)
    for instruction in graph.instructions:
        rewriter.rewrite(instruction)
    kept = {each.view.buffer for each in graph.residents}

    def delivered(view: Any) -> Any:
        """Contiguous, and in memory that the executor's own writes to residents cannot touch."""
        if view is None or (view.is_contiguous and view.buffer not in kept):
            return view
        return rewriter.copy_of(view)

    residents = [
        r._replace(update=delivered(r.update), gradient=delivered(r.gradient)) for r in graph.residents
    ]
    return rewriter.into(graph._replace(residents=tuple(residents), loss=delivered(graph.loss)))
