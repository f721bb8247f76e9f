"""Builds a graph from arithmetic on values. Lowering rules and gradient rules are written with these."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.graph import FLOAT, Buffer, Graph, Instruction, is_integer, is_wide
from ..ir.strides import Shape, View, dense_strides
from .operators import OPS, Result

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
# With integers in, they give integers. All other elementwise functions give floats.
ON_INTEGERS = COMPARISONS.union(
    ("copy", "neg", "abs", "sign", "floor", "round", "relu"),
    ("add", "sub", "mul", "pow", "minimum", "maximum", "floor_divide", "trunc_divide"),
    ("bitwise_and", "bitwise_or", "bitwise_xor", "where"),
)


class Builder:
    """The buffers and instructions of a graph in the making."""

    def __init__(self, buffers: Sequence[Buffer] = (), instructions: Sequence[Instruction] = ()) -> None:
        self.buffers = list(buffers)
        self.instructions = list(instructions)
        self.device = torch.device("cpu")  # of the tensors that stand for its values
        self.tracking = True  # as torch.is_grad_enabled()
        self.exact = False  # whether new products keep fp32 operands at every precision
        # What each run brings, and the graph does not hold.
        self.tensors: dict[int, Tensor] = {}  # by buffer
        self.constants: dict[int, Value] = {}  # those of them that no step changes
        self.consulted: list[Tensor] = []  # constants whose values have shaped the instructions
        self.patterns: list[Any] = []
        self.draws = 0
        self.backwards: list[Any] = []  # of custom autograd.Functions, while a step is recorded

    def new(self, shape: Shape, dtype: torch.dtype = FLOAT, order: Shape | None = None) -> Value:
        self.buffers.append(Buffer(prod(shape), dtype))
        return Value(self, View(len(self.buffers) - 1, 0, shape, dense_strides(shape, order)), dtype)

    def value(self, view: View, tracked: bool = False) -> Value:
        return Value(self, view, self.buffers[view.buffer].dtype, tracked)

    def emit(self, op: str, *inputs: Operand | None, **attributes: Any) -> list[Any]:
        """Appends an instruction, and returns a Value or None for each of its outputs."""
        results: Sequence[Result | None] = OPS[op].results(*inputs, **attributes)
        outputs = [result and self.new(*result) for result in results]
        flows = tuple([isinstance(x, Value) and x.tracked for x in inputs]) if self.tracking else ()
        floats = [x for x in outputs if x and x.dtype is FLOAT] if True in flows else []
        for output in floats:
            output.tracked = True
        views = tuple([x.view if isinstance(x, Value) else x for x in inputs])
        made = tuple([x.view if x else None for x in outputs])
        self.instructions.append(
            Instruction(op, views, made, tuple(attributes.items()), flows if floats else ())
        )
        return outputs

    def full(self, shape: Shape, number: float, dtype: torch.dtype = FLOAT) -> Value:
        return self.emit("full", number, dtype=dtype)[0].expand(shape)

    def resident(self, tensor: Tensor) -> Value:
        """A tensor whose values each run supplies when it executes the plan."""
        value = self.new(tuple(tensor.shape), tensor.dtype)
        self.tensors[value.view.buffer] = tensor
        return value

    def constant(self, tensor: Tensor) -> Value:
        value = self.resident(tensor)
        self.constants[value.view.buffer] = value
        return value

    def into(self, graph: Graph) -> Graph:
        """That graph, with these buffers and instructions."""
        return graph._replace(buffers=tuple(self.buffers), instructions=tuple(self.instructions))

    @contextmanager
    def grad_mode(self, tracking: bool) -> Iterator[None]:
        before, self.tracking = self.tracking, tracking
        try:
            yield
        finally:
            self.tracking = before

    @contextmanager
    def exactly(self, exact: bool = True) -> Iterator[None]:
        before, self.exact = self.exact, self.exact or exact
        try:
            yield
        finally:
            self.exact = before


class Call(NamedTuple):
    """An instruction as its gradient rule sees it."""

    inputs: list[Any]
    outputs: list[Any]
    attributes: dict[str, Any]


def _operator(function: str) -> Callable[[Value, Operand], Value]:
    return lambda x, other: apply(function, x, other)


def _reflected(function: str) -> Callable[[Value, Operand], Value]:
    return lambda x, other: apply(function, other, x)


class Value:
    """A view with its type. `tracked` is requires_grad."""

    __slots__ = ("builder", "dtype", "origin", "shape", "tracked", "view")

    def __init__(self, builder: Builder, view: View, dtype: torch.dtype, tracked: bool = False) -> None:
        self.builder = builder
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
        return self.view.order

    @property
    def is_contiguous(self) -> bool:
        return self.view.is_contiguous

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its buffer once."""
        covers = self.size == self.builder.buffers[self.view.buffer].size
        return covers and (self.is_contiguous or self.permute(self.order).is_contiguous)

    def viewing(self, view: View) -> Value:
        return Value(self.builder, view, self.dtype, self.tracked)

    def restrided(self, shape: Shape, strides: Shape, shift: int = 0) -> Value:
        return self.viewing(View(self.view.buffer, self.view.offset + shift, shape, strides))

    def emptied(self) -> Value:
        """None of its elements. A gradient that comes through it is zero rather than None."""
        return self.restrided((0,), (1,))

    def detach(self) -> Value:
        return Value(self.builder, self.view, self.dtype)

    def known(self) -> Tensor | None:
        """The tensor behind an argument of the recorded call, if it is the same at every step."""
        if self.origin is None or self.view.buffer not in self.builder.constants:
            return None
        self.builder.consulted.append(self.origin)
        return self.origin

    def is_known_zero(self) -> bool:
        known = None if self.tracked else self.known()
        return known is not None and not known.any()

    def emit(self, op: str, *others: Operand | None, **attributes: Any) -> Value:
        """The first result of that operator, with this as its first input."""
        return self.builder.emit(op, self, *others, **attributes)[0]

    def widened(self) -> Value:
        """In a type that kernels do arithmetic in: floats, or else 64-bit integers."""
        return self if self.dtype == FLOAT else self.to(torch.int64)

    def to(self, dtype: torch.dtype) -> Value:
        """A float must lie in the range of an integer type, and be 0 or 1 to become a flag."""
        return self if dtype == self.dtype else self.emit("cast", dtype=dtype)

    def permute(self, order: Sequence[int]) -> Value:
        return self.viewing(self.view.permuted(order))

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def move(self, source: int, destination: int) -> Value:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(order)

    def narrow(self, axis: int, start: int, length: int) -> Value:
        _, _, shape, strides = self.view.resized(axis, length)
        return self.restrided(shape, strides, start * strides[axis])

    def select(self, axis: int, index: int) -> Value:
        shape, strides = list(self.shape), list(self.view.strides)
        shift = index % shape.pop(axis) * strides.pop(axis)
        return self.restrided(tuple(shape), tuple(strides), shift)

    def unsqueeze(self, axis: int) -> Value:
        axis %= self.rank + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def expand(self, shape: Shape) -> Value:
        return self if shape == self.shape else self.viewing(self.view.expanded(shape))

    def reshape(self, *shape: int) -> Value:
        """A view if strides allow it, and otherwise a copy. One length may be -1."""
        if -1 in shape:
            shape = tuple([self.size // -prod(shape) if n == -1 else n for n in shape])
        if prod(shape) != self.size:
            raise ValueError(f"shape {self.shape} does not reshape to {shape}")
        view = self.view.reshaped(shape)
        return self.clone().reshape(*shape) if view is None else self.viewing(view)

    def flatten(self) -> Value:
        return self.reshape(self.size)

    def atleast_1d(self) -> Value:
        return self if self.shape else self.reshape(1)

    def as_rows(self) -> Value:
        return self.reshape(prod(self.shape[:-1]), self.shape[-1])

    def along(self, axis: int, rank: int) -> Value:
        """Its elements, to be broadcast along that axis of a tensor of that rank."""
        return self.reshape(self.size, *[1] * (rank - 1 - axis % rank))

    def clone(self) -> Value:
        """A contiguous copy."""
        return self.emit("contiguous")

    def contiguous(self) -> Value:
        return self if self.is_contiguous else self.clone()

    def apply(self, function: str, *others: Operand) -> Value:
        return apply(function, self, *others)

    def is_nan(self) -> Value:
        return apply("ne", self, self)

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        return apply("where", self, chosen, otherwise)

    def with_gradient_of(self, other: Value) -> Value:
        """These numbers, whose gradient goes to the other value instead."""
        return apply("through", self.detach(), other) if other.tracked else self.detach()

    def with_flat_gradient(self, *inputs: Operand) -> Value:
        """These numbers, through which each input gets a gradient of zero rather than none."""
        flat = [x.apply("floor") for x in inputs if isinstance(x, Value) and x.tracked]
        return self.with_gradient_of(total(flat)) if flat else self.detach()

    def zeros(self) -> Value:
        return self.builder.full(self.shape, 0, self.dtype)

    def __neg__(self) -> Value:
        return apply("neg", self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")


Operand = Value | float


def result_type(operands: Sequence[Operand]) -> torch.dtype:
    if any(x.dtype.is_floating_point if isinstance(x, Value) else isinstance(x, float) for x in operands):
        return FLOAT
    widest = torch.bool
    for x in operands:
        if isinstance(x, Value) and (x.rank or not any(isinstance(y, Value) and y.rank for y in operands)):
            widest = torch.promote_types(widest, x.dtype)
    all_flags = all(x.dtype == torch.bool if isinstance(x, Value) else isinstance(x, bool) for x in operands)
    return torch.int64 if widest == torch.bool and not all_flags else widest


def computing_type(function: str, operands: Sequence[Operand]) -> torch.dtype:
    return result_type(operands[function == "where" :]) if function in ON_INTEGERS else FLOAT


def total(terms: Sequence[Value]) -> Value:
    return sum(terms[1:], terms[0])


def _wrapped(x: Operand, dtype: torch.dtype) -> Operand:
    """A number or a tensor without axes first takes the other's integer type: -1 equals a byte's 255."""
    if isinstance(x, Value):
        return x if torch.promote_types(x.dtype, dtype) == dtype else x.to(dtype)
    limits = torch.iinfo(dtype)
    return (x - limits.min) % 2**limits.bits + limits.min


def apply(function: str, *operands: Operand) -> Value:
    """An elementwise function, with PyTorch's broadcasting and promotion of types."""
    values = [x for x in operands if isinstance(x, Value)]
    if {x.dtype for x in values} != {FLOAT}:
        dtype = computing_type(function, operands)
        if dtype == torch.bool and function == "add":
            function = "maximum"
        if not is_integer(dtype):
            operands = tuple(
                [x.to(FLOAT) if isinstance(x, Value) and is_wide(x.dtype) else x for x in operands]
            )
        elif dtype != torch.int64:
            operands = tuple([_wrapped(x, dtype) for x in operands])
    return values[0].builder.emit(function, *operands)[0]
