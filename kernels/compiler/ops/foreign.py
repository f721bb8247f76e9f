"""A call that no kernel serves. PyTorch makes it, on views of the arena, and autograd gives its gradient.

Its operands and results are as the arena holds them: a complex number is a pair of floats, and a double is
the bits of an integer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...modes import leaves, mapped
from .operators import Result, define
from .value import Call, Value

_ENGINE: Any = torch.autograd.Variable._execution_engine


class Slot(int):
    """Stands for the operand of that number, among a call's arguments."""

    def __repr__(self) -> str:
        return f"_{int(self)}"


def as_stored(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.complex64:
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.int64) if tensor.dtype is torch.float64 else tensor


def from_stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    if dtype is torch.complex64:
        return torch.view_as_complex(tensor)
    return tensor.view(dtype) if dtype is torch.float64 else tensor.to(dtype)


@dataclass(frozen=True, repr=False)
class Bound:
    """A function of PyTorch's own that changes nothing, with all its arguments but the tensors."""

    function: Callable[..., Any]
    text: str  # of the arguments, since 1 equals 1.0, and a list has no hash
    dtypes: tuple[torch.dtype, ...]  # of the operands, as the function takes them
    arguments: tuple[Any, dict[str, Any]] = field(compare=False)

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.text}"

    def returned(self, operands: Sequence[Tensor]) -> Any:
        tensors = [from_stored(x.contiguous(), dtype) for x, dtype in zip(operands, self.dtypes, strict=True)]
        args, kwargs = mapped(lambda x: tensors[x] if type(x) is Slot else x, self.arguments)
        return self.function(*args, **kwargs)

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [as_stored(each) for each in leaves(self.returned(operands), Tensor)]


@dataclass(frozen=True)
class Pullback:
    """Its operands are those of `forward`, then the gradients of the results that have one."""

    forward: "Bound | Pullback"
    wanted: tuple[bool, ...]  # for each operand of `forward`
    given: tuple[bool, ...]  # for each of its results

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each gets a node of its own, or one that is also a gradient would gather both shares.
            inputs = [
                (x.view_as(x) if x.requires_grad else x.detach().requires_grad_()) if wanted else x
                for x, wanted in zip(operands, self.wanted, strict=False)
            ]
            return self.through(inputs, self.forward(inputs), operands[len(inputs) :], again)

    def through(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], again: bool
    ) -> list[Tensor]:
        """For results that still have their graph."""
        pairs = [
            pair
            for pair in zip(compress(results, self.given), gradients, strict=True)
            if pair[0].requires_grad
        ]
        inputs, found = tuple(compress(inputs, self.wanted)), [None] * sum(self.wanted)
        if pairs:  # as torch.autograd.grad, whose checks take longer than a small call does
            found = _ENGINE.run_backward(
                *zip(*pairs, strict=True), again, again, inputs, allow_unreachable=True, accumulate_grad=False
            )
        return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def foreign(function: Bound | Pullback, operands: Sequence[Value], results: Sequence[Result]) -> list[Value]:
    return operands[0].builder.emit("foreign", *operands, function=function, results=tuple(results))


def _gradient(call: Call, *upstream: Value | None) -> list[Value | None]:
    wanted = tuple([x.tracked for x in call.inputs])
    pullback = Pullback(call.attributes["function"], wanted, tuple([g is not None for g in upstream]))
    results = [Result(x.shape) for x in compress(call.inputs, wanted)]
    found = iter(foreign(pullback, [*call.inputs, *filter(None, upstream)], results))
    return [next(found) if each else None for each in wanted]


define("foreign", results=lambda *_, function, results: results, gradient=_gradient, may_raise=True)
