"""Encodes a chain for csrc/cpu/operators/chain.cpp, in as few loops as give the same bits."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ... import _native
from ..ir.graph import Instruction
from ..ir.strides import merged
from ..passes.slice import Access

_ARITHMETIC = ("add", "sub", "mul", "div")  # as simd/chain.h numbers them
_ALONE = -1
_WORTH_A_BLOCK = 256  # elements


@dataclass(eq=False)
class _Node:
    function: str = ""  # none for an input or a number
    arguments: tuple["_Node", ...] = ()
    place: int | None = None


def _applied(function: str, *arguments: _Node) -> _Node:
    """Copies vanish, and signs move outwards until an addition takes them up."""
    if function == "copy":
        return arguments[0]
    for side, each in enumerate(arguments):
        if each.function == "neg" and each.place is None:
            bare, other = each.arguments[0], arguments[-1 - side]
            if function == "mul":
                return _applied("neg", _applied("mul", bare, other))
            if function == "add" or (function == "sub" and side == 1):
                return _applied("sub" if function == "add" else "add", other, bare)
    return _Node(function, arguments)


def _in_order(results: list[_Node]) -> list[_Node]:
    """The steps that these need, each after its arguments."""
    order: dict[_Node, None] = {}

    def visit(node: _Node) -> None:
        if node.function and node not in order:
            for each in node.arguments:
                visit(each)
            order[node] = None

    for each in results:
        visit(each)
    return list(order)


def _loops(steps: list[_Node]) -> dict[_Node, tuple[list[int], list[_Node]]]:
    """For each step with a loop of its own: its function and those of its two sides, and four arguments."""
    uses = Counter(argument for step in steps for argument in step.arguments)
    loops: dict[_Node, tuple[list[int], list[_Node]]] = {}
    for step in steps:
        sides, arguments = [_ALONE, _ALONE], list(step.arguments * 4)[:4]
        for side, each in enumerate(step.arguments if step.function in _ARITHMETIC else ()):
            is_spare = each.function in _ARITHMETIC and uses[each] == 1 and each.place is None
            if is_spare and loops[each][0][1:] == [_ALONE, _ALONE]:
                del loops[each]
                sides[side] = _ARITHMETIC.index(each.function)
            arguments[2 * side : 2 * side + 2] = (each, each) if sides[side] == _ALONE else each.arguments
        loops[step] = [_native.elementwise_functions.index(step.function), *sides], arguments
    return loops


@lru_cache(1024)
def _program(inputs: int, outputs: int, reals: int, steps: tuple[Any, ...]) -> list[int]:
    first_temporary = inputs + outputs + reals
    values = [_Node(place=n) for n in (*range(inputs), *range(inputs + outputs, first_temporary))]
    results = []
    for function, arguments, output in steps:
        values.append(node := _applied(function, *[values[n] for n in arguments]))
        if output is not None:
            results.append(node if node.place is None else _Node("copy", (node,)))
            results[-1].place = inputs + output

    loops = _loops(_in_order(results))
    last_reader = {argument: step for step, (_, arguments) in loops.items() for argument in arguments}
    places, free, ints = first_temporary, list[Any](), list[Any]()
    for step, (functions, arguments) in loops.items():
        ended = [each.place or 0 for each in dict.fromkeys(arguments) if last_reader[each] is step]
        free += [place for place in ended if place >= first_temporary]
        if step.place is None:
            step.place = free.pop() if free else places
            places = max(places, step.place + 1)
        ints += *functions, *[each.place for each in arguments], step.place
    return [inputs, places, *ints]


def encoded_chain(chain: Instruction) -> tuple[list[int], list[float]]:
    """Its ints and reals."""
    reals = [x for x in chain.inputs if isinstance(x, float)]
    return _program(len(chain.reads), len(chain.writes), len(reals), chain.attribute("steps")), reals


def in_blocks(accesses: list[Access]) -> list[Access]:
    """With the axes in an order whose last two make large blocks."""
    views = merged(*[each.view for each in accesses])
    shape = views[0].shape
    order = list(range(len(shape)))
    if len(shape) > 1 and shape[-1] < 4:  # a vector would be nearly empty
        order.append(order.pop(max(order, key=lambda axis: (shape[axis], axis))))
    if len(shape) > 2 and shape[order[-2]] * shape[order[-1]] < _WORTH_A_BLOCK:
        order.insert(-1, order.pop(max(range(len(shape) - 1), key=lambda n: (shape[order[n]], n))))
    return [each._replace(view=view.permuted(order)) for each, view in zip(accesses, views, strict=True)]
