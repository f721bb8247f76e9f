"""What every `TorchFunctionMode` needs in order to see a call whole, and to go through its arguments."""

import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

Leaf = TypeVar("Leaf")


def body_of(function: Any) -> Callable[..., Any]:
    """A copy of a Python function that does not hand itself to the active mode, which then sees its calls."""
    never = {name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_function")}
    body = FunctionType(function.__code__, function.__globals__ | never, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def keywords_of(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Of the call that a mode was handed. Every mode needs it: `F.l1_loss` does not hand over its weight."""
    if isinstance(function, FunctionType) and function.__name__ == "l1_loss":
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        arguments = next((frame.f_locals for frame in frames if frame.f_code is function.__code__), {})
        if arguments.get("weight") is not None:
            return {**(kwargs or {}), "weight": arguments["weight"]}
    return kwargs or {}


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """The same arguments, with the function applied to each that is no container."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind([mapped(function, each) for each in item])
    if kind is dict:
        return {name: mapped(function, each) for name, each in item.items()}
    if kind is slice:
        return slice(*mapped(function, (item.start, item.stop, item.step)))
    return function(item)


def leaves(item: Any, kind: type[Leaf] | tuple[type, ...]) -> list[Leaf]:
    if issubclass(own := type(item), kind):
        return [item]
    if issubclass(own, (tuple, list, dict)):
        return [leaf for each in (item.values() if own is dict else item) for leaf in leaves(each, kind)]
    return leaves((item.start, item.stop, item.step), kind) if own is slice else []
