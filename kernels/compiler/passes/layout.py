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
from ..ir.strides import View, merged, merged_shape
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


def _destinations(graph: Graph, any_strides: bool) -> dict[View, View]:
    """The outputs that their kernels can write straight into the buffer that is assembled from them."""
    reads = Counter(view.buffer for each in graph.instructions for view in each.reads)
    writers = [
        x for x in graph.instructions if OPS[x.op].writes_anywhere or (any_strides and x.op in FUNCTIONS)
    ]
    movable = {view for each in writers for view in each.writes}
    movable = {view for view in movable if reads[view.buffer] == 1 and view.buffer not in graph.results}
    return {
        part: place
        for each in graph.instructions
        if each.op == "assemble" and _is_covered(each)
        for part, place in _placed_parts(each)
        if part in movable and part.shape == place.shape and place.has_adjacent_columns
    }


class _Rewriter(Builder):
    def __init__(self, graph: Graph, any_strides: bool) -> None:
        super().__init__(graph.buffers)
        self._any_strides = any_strides
        self._destinations = _destinations(graph, any_strides)
        self._numbers: dict[int, float] = {}  # buffers that hold one known float throughout
        self._packed: dict[View, View] = {}  # so that a weight is packed once, however often it is used

    def rewrite(self, instruction: Instruction) -> None:
        op, inputs = instruction[:2]
        if op == "assemble":
            self._assemble(instruction)
        elif instruction.has_empty_operand:
            for view in instruction.writes:  # whatever is left is a sum of nothing
                self._elementwise("copy", [0], view)
        elif op in COPIES or op == "relaid":
            self._fold("copy", inputs[:1], *instruction.writes)
        elif op in FUNCTIONS:
            self._fold(op, inputs, *instruction.writes)
        elif op == "gemm" and not self._any_strides:
            self._product(instruction)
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

    def _pack(self, view: View) -> View:
        """With adjacent columns. What is broadcast along other axes is copied once."""
        if view.has_adjacent_columns or self._any_strides:
            return view
        once = view.unrepeated(len(view.shape) - 1)
        if once not in self._packed:
            self._packed[once] = self.copy_of(once)
        return self._packed[once].expanded(view.shape)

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
            self._elementwise("copy", [instruction.inputs[0] or 0], *instruction.writes)
        for part, place in _placed_parts(instruction):
            if part not in self._destinations:
                self._elementwise("copy", [part], place)

    def _number(self, x: Any) -> Any:
        return self._numbers.get(x.buffer, x) if isinstance(x, View) else float(x)

    def _fold(self, function: str, inputs: Sequence[Any], output: View) -> None:
        known = list(map(self._number, inputs))
        if function in _FOLDED and self._dtype(output) == FLOAT and all(isinstance(x, float) for x in known):
            self._numbers[output.buffer] = number = _FOLDED[function](*known)
            function, inputs = "copy", [number]
        self._elementwise(function, inputs, output)

    def _elementwise(self, function: str, inputs: Sequence[Any], output: View) -> None:
        if 0 in output.shape:
            return
        dtype, types = self._dtype(output), {self._dtype(x) for x in inputs if isinstance(x, View)}
        only_moves = function == "where" or (function == "copy" and types <= {dtype})
        on_integers = any(map(is_wide, {dtype, *types})) or (is_integer(dtype) and not only_moves)
        order, inputs = output.order, inputs if on_integers else list(map(self._number, inputs))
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
