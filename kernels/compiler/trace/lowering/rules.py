"""Which rule serves which PyTorch function.

A rule takes the function's arguments under their PyTorch names, with a Value for each tensor. Arguments that
it does not list rule the call out, as does NotImplementedError. It returns its own argument only where
PyTorch does too. The recorder handles in-place spellings and `inplace=`.

A rule that `composes` is written in PyTorch instead, so its views alias and its kinks are PyTorch's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ...ops.value import Value
from ..calls import functions

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    lower: Callable[..., Any]
    varies: bool = False  # the call cannot be worked out once, even from constants
    takes_builder: bool = False
    in_pytorch: bool = False  # it takes and returns tensors, and the recorder records its calls


class Updated(NamedTuple):
    """What a rule returns if the call also writes to some of its arguments."""

    result: Value
    writes: list[tuple[Value, Value]]  # (argument, new contents)


RULES: dict[Callable[..., Any], Rule] = {}


def _spellings(name: str) -> frozenset[Any]:
    if not (found := functions(f"{name} {name}_")):
        raise LookupError(f"PyTorch has no {name}")
    return found


def lowers(*targets: str | Callable[..., Any], **facts: bool) -> Callable[[Function], Function]:
    """A name stands for torch.name, Tensor.name and their in-place forms. `facts` are a Rule's fields."""

    def register(lower: Function) -> Function:
        for target in targets:
            for function in _spellings(target) if isinstance(target, str) else [target]:
                RULES[function] = Rule(lower, **facts)
        return lower

    return register


composes = partial(lowers, in_pytorch=True)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotImplementedError(otherwise)


def require_float32(dtype: torch.dtype | None) -> None:
    require((dtype or torch.get_default_dtype()) == torch.float32, f"a result in {dtype}")
