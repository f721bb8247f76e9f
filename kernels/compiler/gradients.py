"""Reverse-mode differentiation of a graph. A gradient is laid out like the buffer that it belongs to."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .graph import Instruction
from .layout import View, inverse
from .operators.reductions import sum_over
from .value import Value, empty, full, write


@dataclass
class _Mosaic:
    """A buffer's gradient, put together from those of views that do not overlap."""

    gradient: Value
    covered: np.ndarray
    zeroing: int  # the position of the instruction that zeroes it

    def claim(self, view: View) -> bool:
        part = np.lib.stride_tricks.as_strided(self.covered[view.offset :], view.shape, view.strides)
        if part.any():
            return False
        before = np.count_nonzero(self.covered)
        part[...] = True
        if np.count_nonzero(self.covered) - before != part.size:
            raise NotImplementedError("the gradient of a view that overlaps itself")
        return True


class Gradients:
    def __init__(self, loss: Value) -> None:
        """Appends the backward pass of a scalar to its graph."""
        self._graph = graph = loss.graph
        self._terms: dict[int, list[Value]] = defaultdict(list)  # each in the order of the buffer's elements
        self._mosaics: dict[int, list[_Mosaic]] = defaultdict(list)
        graph.tracking = False
        self.add(loss, full(graph, loss.shape, 1.0))
        for outputs, rule in reversed(graph.tape):
            upstream = [self.of(output) for output in outputs]
            if any(upstream):
                rule(self, *upstream)

    def add(self, value: Value | None, gradient: Value) -> None:
        if value is None or not value.tracked:
            return
        repeated = [
            axis for axis in range(value.rank) if value.view.strides[axis] == 0 and value.shape[axis] > 1
        ]
        gradient = sum_over(gradient, repeated)
        value = value.restrided(gradient.shape, value.view.strides)
        if value.is_whole:
            self._terms[value.view.buffer].append(gradient.permute(value.order))
        else:
            write(self.destination(value), gradient)

    def destination(self, value: Value) -> Value:
        """Memory with the strides of `value`, none of them 0, for an operator to write its gradient to."""
        graph, buffer = self._graph, value.view.buffer
        if not value.tracked:
            return empty(graph, value.shape)
        mosaic = next((mosaic for mosaic in self._mosaics[buffer] if mosaic.claim(value.view)), None)
        if mosaic is None:
            size = graph.sizes[buffer]
            mosaic = _Mosaic(empty(graph, (size,)), np.zeros(size, bool), len(graph.instructions))
            write(mosaic.gradient, 0.0)
            mosaic.claim(value.view)
            self._mosaics[buffer].append(mosaic)
            self._terms[buffer].append(mosaic.gradient)
        if mosaic.covered.all():
            graph.instructions[mosaic.zeroing] = Instruction("copy", (0.0,), ())  # dead, so planning drops it
        return mosaic.gradient.restrided(value.shape, value.view.strides, value.view.offset)

    def of(self, value: Value) -> Value | None:
        """A whole buffer's gradient, once all its uses are differentiated; None if the loss ignores it."""
        terms = self._terms.get(value.view.buffer)
        if not terms:
            return None
        shape = value.permute(value.order).shape
        total = terms[0].reshape(*shape)
        for term in terms[1:]:
            total = total + term.reshape(*shape)
        return total.permute(inverse(value.order))
