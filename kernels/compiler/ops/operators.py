"""What the compiler knows of an operator."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ... import _native
from ..ir.graph import FLOAT, Instruction
from ..ir.strides import Shape


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype = FLOAT
    order: Shape | None = None  # of its axes in memory, the slowest first


class Op(NamedTuple):
    # (*inputs, **attributes), with a Value for each view.
    results: Callable[..., Sequence[Result | None]]
    # (call, the gradient of each output or None) -> the gradient of each input, as far as any has one.
    # One of a broadcast input may have the broadcast shape. A string says why there is none.
    gradient: Callable[..., Sequence[Any]] | str = "an operator without a gradient"
    # Of its matrix products, without padding, from the shapes of its inputs and outputs.
    products: Callable[..., int] | None = None
    writes_anywhere: bool = False  # its kernel takes outputs with gaps between their rows
    may_raise: bool = False  # as the Python would, so it runs even if nothing reads its results
    axes: Sequence[str] = ()  # a letter for each axis of each operand. Empty if it is elementwise
    # For each way to split the work, the axis of each operand that is split, or -1.
    separable: Sequence[Sequence[int]] = ()


@lru_cache(4096)
def _signed_results(
    signature: str, shapes: tuple[Shape, ...], dtype: torch.dtype, size: Shape
) -> list[Result]:
    """Equal letters have equal lengths. `size` has those of the outputs' axes that no input has."""
    inputs, outputs = (side.lower().split(",") for side in signature.split("->"))
    pairs = zip(inputs, shapes, strict=False)
    lengths = {letter: n for term, shape in pairs for letter, n in zip(term, shape, strict=False)}
    lengths.update(zip([c for c in outputs[0] if c.isalpha() and c not in lengths], size, strict=False))
    types = {"#": torch.int64, "~": dtype}
    return [
        Result(tuple([lengths[c] for c in term if c.isalpha()]), types.get(term[-1], FLOAT))
        for term in outputs
    ]


def _results(signature: str, *inputs: Any, size: Shape = (), **_: Any) -> list[Result]:
    shapes = tuple([x.shape if x else () for x in inputs])
    return _signed_results(signature, shapes, inputs[0].dtype if inputs else FLOAT, size)


def _of_kernel(signature: str, separable: str) -> Op:
    """As kernel_table.h describes the two."""
    terms = [] if "*" in signature else signature.replace("->", ",").split(",")
    axes = [term.rstrip("#~?") for term in terms if term]
    ways = [[term.lower().find(letter) for term in axes] for letter in separable]
    return Op(partial(_results, signature), axes=axes, separable=ways)


OPS = {name: _of_kernel(*facts) for name, facts in _native.operators.items()}


def define(name: str, **facts: Any) -> None:
    """What a kernel's signature does not say. An operator without a kernel needs its `results`."""
    OPS[name] = OPS[name]._replace(**facts) if name in OPS else Op(**facts)


def flops(instruction: Instruction) -> int:
    products, operands = OPS[instruction.op].products, (*instruction.inputs, *instruction.outputs)
    return products(*[getattr(each, "shape", ()) for each in operands]) if products else 0
