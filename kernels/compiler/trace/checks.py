"""Conditions that Python reads from tensors that vary, to raise an error or to choose a path.

The recorder answers each as a real step did, and the graph tests at every step that the answer holds. Where
one does not, the step ends in an index fault before it has changed anything.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import Unsupported
from ..ir.graph import Instruction
from ..ops.movement import take
from ..ops.value import Value
from .calls import functions
from .lowering.rules import require


def _equal(x: Tensor, other: Tensor) -> Tensor:
    return (x == other).all() if x.shape == other.shape else torch.tensor(False)


# Each call that gives Python a flag or an integer, and the same as a tensor.
_SPELLINGS: dict[str, Callable[..., Tensor]] = {
    "__bool__ is_nonzero": Tensor.bool,
    "item __int__ __index__": Tensor.long,
    "equal": _equal,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "__contains__": lambda x, element: (x == element).any(),
}
CONDITIONS = {function: same for names, same in _SPELLINGS.items() for function in functions(names)}
UNKNOWN = "Python reads a value that varies"


def is_condition(function: Any, args: Sequence[Any]) -> bool:
    if function is Tensor.item:
        return not (args[0].is_floating_point() or args[0].is_complex())
    return function in CONDITIONS


class Checked(NamedTuple):
    """What a graph with checks takes for granted."""

    answers: tuple[int, ...]
    drawn: bool  # a choice of path depends on a random draw


class _Check(NamedTuple):
    condition: Value
    answer: int
    where: str  # empty for a validation


class Checks:
    def __init__(self, answers: Iterable[int] | None = None) -> None:
        """`answers` are for all of the step's conditions in turn, those on constants too."""
        self._possible = answers is not None
        self._answers = tuple(answers or ())
        self._remaining = iter(self._answers)
        self._made: list[_Check] = []
        self.validations: set[int] = set()  # buffers of conditions that only ever lead to an error

    def next_answer(self) -> int | None:
        return next(self._remaining, None)

    @contextmanager
    def barred(self) -> Iterator[None]:
        """For code that a real step may have run in another order, so that its answers are not known."""
        remaining, self._remaining = self._remaining, iter(())
        try:
            yield
        finally:
            self._remaining = remaining

    def add(self, condition: Value, answer: int, where: str) -> None:
        require(self._possible, UNKNOWN)
        validates = condition.view.buffer in self.validations
        self._made.append(_Check(condition, answer, "" if validates else where or "the loss"))

    def guarding(self, loss: Value, parameters: Sequence[Value]) -> tuple[Value, Checked | None]:
        """The same loss, which now needs the checks. Raises Unsupported."""
        if not self._made:
            return loss, None
        builder = loss.builder
        drawn, learned = _dependents(builder.instructions, {each.view.buffer for each in parameters})
        random = [each for each in self._made if each.where and each.condition.view.buffer in drawn]
        for condition, _, where in random:
            if condition.view.buffer not in learned:  # a tossed coin is sure to fall the other way
                raise Unsupported("Python branches on a random draw", where)
        failed = builder.full((), False, torch.bool)
        for condition, answer, _ in self._made:
            failed = failed + condition.apply("ne", answer).reshape()
        with builder.grad_mode(True):
            zero = take(builder.constant(torch.zeros(1, dtype=loss.dtype)), 0, failed)
            return loss + zero, Checked(self._answers, bool(random))


def _dependents(instructions: Sequence[Instruction], parameters: set[int]) -> tuple[set[int], set[int]]:
    """The buffers that depend on a draw, as `rand() < 0` does not, and those that depend on a parameter."""
    learned, drawn, uniform = set(parameters), set[int](), set[int]()
    for each in instructions:
        read, made = each.needs, each.makes
        bounds = [x for x in each.inputs if isinstance(x, int | float)]
        certain = each.op in ("lt", "le") and read <= uniform and any(not 0 < x < 1 for x in bounds)
        if each.op == "uniform":
            uniform |= made
        if read & learned:
            learned |= made
        if "stream" in dict(each.attributes) or (read & drawn and not certain):
            drawn |= made
    return drawn, learned
