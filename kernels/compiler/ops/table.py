"""What the compiler knows of an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ... import _native
from ..ir.graph import FLOAT, Instruction
from ..ir.strides import Shape


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype = FLOAT
    order: Shape | None = None  # of its axes in memory, the slowest first


@dataclass(frozen=True)
class Op:
    name: str
    # (*inputs, **attributes), with a Value for each view. Kernels that only passes emit need none.
    results: Callable[..., Sequence[Result | None]] = lambda: ()
    # (call, the gradient of each output or None) -> the gradient of each input, as far as any has one.
    # One of a broadcast input may have the broadcast shape. A string says why there is none.
    gradient: Callable[..., Sequence[Any]] | str = "an operator without a gradient"
    # Of its matrix products, without padding, from the shapes of its inputs and outputs.
    products: Callable[..., int] | None = None
    writes_anywhere: bool = False  # its kernel takes outputs with gaps between their rows

    def flops(self, instruction: Instruction) -> int:
        shapes = [getattr(each, "shape", ()) for each in (*instruction.inputs, *instruction.outputs)]
        return self.products(*shapes) if self.products else 0

    @cached_property
    def axes(self) -> list[str]:
        """A letter for each axis of each operand, from its kernel's signature. Empty if it is elementwise."""
        signature, _ = _native.operators.get(self.name, ("*", ""))
        terms = [term.rstrip("#~?") for term in signature.replace("->", ",").split(",") if term]
        return [] if terms == ["*"] else terms

    def separable(self, operands: int) -> list[list[int]]:
        """For each way to split the work, the axis of each operand that is split, or -1."""
        if not self.axes:
            return [[0] * operands]
        return [
            [term.lower().find(letter) for term in self.axes] for letter in _native.operators[self.name][1]
        ]


OPS: dict[str, Op] = {}


def define(name: str, *facts: Any, **named: Any) -> None:
    OPS[name] = Op(name, *facts, **named)


def like(x: Any) -> Result:
    """Of that value's shape, and laid out like it."""
    return Result(x.shape, FLOAT, x.order)
