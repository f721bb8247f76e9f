"""A tensor in a graph: its views, and elementwise arithmetic on it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .derivatives import DERIVATIVES
from .graph import Graph
from .layout import Shape, View, broadcast_shape, contiguous_strides, inverse, is_contiguous, memory_order

if TYPE_CHECKING:
    from .gradients import Gradients

FLOAT = torch.float32
_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_CAN_OVERFLOW = frozenset({"add", "sub", "mul", "neg", "abs"})
_KEEP_INTEGERS = _CAN_OVERFLOW | {"copy", "exact", "sign", "floor", "round", "relu", "minimum", "maximum"}
_FOLDED: dict[str, Callable[..., float]] = {"mul": operator.mul, "neg": operator.neg, "add": operator.add}


class Value:
    """Every element is stored as a float32; `dtype` is what PyTorch would say. `tracked` is requires_grad."""

    __slots__ = ("dtype", "graph", "origin", "shape", "tracked", "view")

    def __init__(self, graph: Graph, view: View, dtype: torch.dtype = FLOAT, tracked: bool = False) -> None:
        self.graph = graph
        self.view = view
        self.shape = view.shape
        self.dtype = dtype
        self.tracked = tracked
        self.origin: Tensor | None = None  # the argument of the recorded call that this stands for

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def order(self) -> Shape:
        return memory_order(self.shape, self.view.strides)

    @property
    def is_contiguous(self) -> bool:
        return is_contiguous(self.shape, self.view.strides)

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its buffer once."""
        covers = self.size == self.graph.sizes[self.view.buffer]
        return covers and (self.is_contiguous or self.permute(self.order).is_contiguous)

    def restrided(self, shape: Shape, strides: Shape, shift: int = 0) -> Value:
        view = View(self.view.buffer, self.view.offset + shift, shape, strides)
        return Value(self.graph, view, self.dtype, self.tracked)

    def detach(self) -> Value:
        return Value(self.graph, self.view, self.dtype)

    def retyped(self, dtype: torch.dtype) -> Value:
        """The same numbers, which the caller knows to be valid in that type."""
        return Value(self.graph, self.view, dtype, self.tracked and dtype.is_floating_point)

    def permute(self, order: Sequence[int]) -> Value:
        shape, strides = self.shape, self.view.strides
        return self.restrided(tuple([shape[a] for a in order]), tuple([strides[a] for a in order]))

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def move(self, source: int, destination: int) -> Value:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(order)

    def narrow(self, axis: int, start: int, length: int) -> Value:
        shape = list(self.shape)
        shape[axis] = length
        return self.restrided(tuple(shape), self.view.strides, start * self.view.strides[axis])

    def select(self, axis: int, index: int) -> Value:
        shape, strides = list(self.shape), list(self.view.strides)
        shift = index % shape.pop(axis) * strides.pop(axis)
        return self.restrided(tuple(shape), tuple(strides), shift)

    def unsqueeze(self, axis: int) -> Value:
        axis %= self.rank + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def expand(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        if broadcast_shape(shape, self.shape) != shape:
            raise ValueError(f"shape {self.shape} does not expand to {shape}")
        kept = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.view.strides, strict=True)]
        return self.restrided(shape, (0,) * (len(shape) - self.rank) + tuple(kept))

    def reshape(self, *shape: int) -> Value:
        """A view if strides allow it, and otherwise a copy. One length may be -1."""
        if -1 in shape:
            shape = tuple([self.size // -prod(shape) if n == -1 else n for n in shape])
        if prod(shape) != self.size:
            raise ValueError(f"shape {self.shape} does not reshape to {shape}")
        view = self.view.reshaped(shape)
        return self.clone().reshape(*shape) if view is None else self.restrided(shape, view.strides)

    def clone(self) -> Value:
        """A contiguous copy."""
        result = empty(self.graph, self.shape, self.dtype)
        write(result, self)
        self.graph.differentiate_with(lambda gradients, g: gradients.add(self, g), (self,), (result,))
        return result

    def contiguous(self) -> Value:
        return self if self.is_contiguous else self.clone()

    def with_adjacent_columns(self) -> Value:
        """What the C++ operators need of most operands: stride 1 along the last axis."""
        return self if self.shape[-1] == 1 or self.view.strides[-1] == 1 else self.clone()

    def apply(self, function: str, *others: Operand) -> Value:
        return apply(function, self, *others)

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        return apply("where", self, chosen, otherwise)

    def zeros(self) -> Value:
        return full(self.graph, self.shape, 0.0)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | float


def empty(graph: Graph, shape: Shape, dtype: torch.dtype = FLOAT) -> Value:
    return Value(graph, View(graph.new_buffer(prod(shape)), 0, shape, contiguous_strides(shape)), dtype)


def full(graph: Graph, shape: Shape, number: float, dtype: torch.dtype = FLOAT) -> Value:
    scalar = empty(graph, (), dtype)
    write(scalar, number)
    graph.scalars[scalar.view.buffer] = float(number)
    return scalar.expand(shape)


def resident(graph: Graph, tensor: Tensor) -> Value:
    """A tensor whose values each run supplies when it executes the plan."""
    value = empty(graph, tuple(tensor.shape), tensor.dtype)
    graph.residents[value.view.buffer] = tensor
    return value


def constant(graph: Graph, tensor: Tensor) -> Value:
    value = resident(graph, tensor)
    graph.constants.add(value.view.buffer)
    return value


def consult(value: Value) -> Tensor | None:
    """The tensor behind an argument of the recorded call, if it is the same at every step."""
    if value.origin is None or value.view.buffer not in value.graph.constants:
        return None
    value.graph.consulted.append(value.origin)
    return value.origin


@contextmanager
def untracked(graph: Graph) -> Iterator[None]:
    before, graph.tracking = graph.tracking, False
    try:
        yield
    finally:
        graph.tracking = before


def write(target: Value, source: Operand) -> None:
    """Copies into part of a buffer that nothing has read yet. It records no gradient."""
    graph = target.graph
    if isinstance(source, Value) and source.view.buffer not in graph.scalars:
        source = source.expand(target.shape)
        if not _write_transposed(target, source):
            graph.emit("copy", (source.permute(target.order),), (target.permute(target.order),))
    else:
        graph.emit("copy", (_input(source),), (target.permute(target.order),))


def _write_transposed(target: Value, source: Value) -> bool:
    """Uses the tiled operator where a plain copy would have to read across the rows."""
    if target.rank < 2 or min(target.shape[-2:]) == 1:
        return False
    if source.view.strides[-2] != 1 or target.view.strides[-1] != 1 or source.view.strides[-1] == 0:
        return False
    matrices = (prod(target.shape[:-2]), *target.shape[-2:])
    if source.view.reshaped(matrices) is None or target.view.reshaped(matrices) is None:
        return False
    target.graph.emit("transpose", (source.reshape(*matrices).transpose(),), (target.reshape(*matrices),))
    return True


def _input(operand: Operand) -> Operand:
    return (
        operand.graph.scalars.get(operand.view.buffer, operand)
        if isinstance(operand, Value)
        else float(operand)
    )


def result_type(operands: Sequence[Operand]) -> torch.dtype:
    if any(x.dtype.is_floating_point if isinstance(x, Value) else isinstance(x, float) for x in operands):
        return FLOAT
    widest = torch.bool
    for x in operands:
        if isinstance(x, Value) and (x.rank or not any(isinstance(y, Value) and y.rank for y in operands)):
            widest = torch.promote_types(widest, x.dtype)
    all_flags = all(x.dtype == torch.bool if isinstance(x, Value) else isinstance(x, bool) for x in operands)
    return torch.int64 if widest == torch.bool and not all_flags else widest


def _type_of(function: str, operands: Sequence[Operand]) -> torch.dtype:
    if function in _COMPARISONS:
        return torch.bool
    if function == "where":
        return result_type(operands[1:])
    return result_type(operands) if function in _KEEP_INTEGERS else FLOAT


def apply(function: str, *operands: Operand) -> Value:
    """One of the C++ elementwise functions, with broadcasting."""
    values = [x for x in operands if isinstance(x, Value)]
    graph, dtype = values[0].graph, _type_of(function, operands)
    shape = broadcast_shape(*[x.shape for x in values])
    operands = tuple([x.expand(shape) if isinstance(x, Value) else x for x in operands])
    inputs = [_input(x) for x in operands]
    if dtype == torch.bool and function == "add":
        function = "maximum"
    if dtype == FLOAT and function in _FOLDED and all(isinstance(x, float) for x in inputs):
        return full(graph, shape, _FOLDED[function](*inputs))

    # The result follows its largest input through memory, so a transposed batch stays batch-major.
    order = max(values, key=lambda x: x.size).expand(shape).order
    stored = empty(graph, tuple([shape[axis] for axis in order]), dtype)
    graph.emit(function, tuple([x if isinstance(x, float) else x.permute(order) for x in inputs]), (stored,))
    result = stored.permute(inverse(order))

    def backward(gradients: Gradients, g: Value) -> None:
        for operand, derivative in zip(operands, DERIVATIVES[function], strict=True):
            if isinstance(operand, Value) and operand.tracked and derivative:
                gradients.add(operand, derivative(g, result, *operands))

    if dtype == FLOAT:
        graph.differentiate_with(backward, operands, (result,))
    elif function in _CAN_OVERFLOW and dtype != torch.bool:
        if dtype.itemsize < 4:
            raise NotImplementedError(f"arithmetic in {dtype}")
        return apply("exact", result)
    return result
