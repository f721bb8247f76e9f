"""Stops a trial of an update before it does what could not be taken back, such as printing."""

import functools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stagebench.training.guard.code import names_in, watching
from stagebench.training.guard.reach import Reach
from stagebench.training.updates.tape import Unrecordable
from stagebench.user_code import is_ours

_HARMLESS_MODULES = frozenset(
    {
        "builtins",
        "math",
        "_operator",
        "_functools",
        "_abc",
        "_bisect",
        "_thread",
        "_weakref",
        "itertools",
        "torch",
        "numpy",
    }
)
_HARMFUL = frozenset({"print", "input", "breakpoint", "open", "start_new_thread", "tofile", "dump"})
_HARMLESS_TYPES = (dict, list, set, frozenset, tuple, str, int, float, deque, OrderedDict, type, np.generic)


def _is_harmless(function: Any) -> bool:
    """For a function written in C."""
    owner, name = function.__self__, function.__name__
    if owner is None or type(owner) is types.ModuleType:
        module = (function.__module__ or "torch").partition(".")[0]
        return (module in _HARMLESS_MODULES and name not in _HARMFUL) or name in ("_getframe", "exc_info")
    cls = type(owner)
    if cls.__module__.startswith(("torch", "pybind11")):
        return cls is not torch.Generator
    return (
        issubclass(cls, (*_HARMLESS_TYPES, torch.Tensor, types.MappingProxyType, types.GeneratorType))
        or name[:2] == "__"
    )


def _acts_unseen(value: Any) -> bool:
    """An array's elements are no places, and a call from C to C has no event."""
    if type(value) is functools.partial:
        return type(value.func) is types.BuiltinFunctionType and not _is_harmless(value.func)
    return issubclass(type(value), np.ndarray)


@contextmanager
def harmless(reach: Reach) -> Iterator[None]:
    """Takes in the state of each function that runs in the block. Raises Unrecordable."""
    checked = 0

    def check() -> None:
        nonlocal checked
        unwatched = [*reach.generators, *filter(_acts_unseen, reach.objects[checked:])]
        checked = len(reach.objects)
        if reach.opaque or unwatched:
            name = reach.opaque or f"`{reach.name_of(unwatched[0])}` ({type(unwatched[0]).__name__})"
            raise Unrecordable(f"it uses {name}", "")

    def entered(code: types.CodeType, module: dict[str, Any]) -> None:
        if names_in(code).catches_all:  # it would catch the refusal too, and go on unwatched
            raise Unrecordable("it catches every exception")
        with torch._C.DisableTorchFunction():
            reach.enter(code, module)
        check()

    check()
    with watching(reach.seen, entered):
        guard: Any = sys.getprofile()

        def profile(frame: types.FrameType, event: str, function: Any) -> None:
            if event != "c_call":
                guard(frame, event, function)
            elif not is_ours(frame.f_code.co_filename) and not _is_harmless(function):
                raise Unrecordable(f"it calls `{function.__name__}`")

        sys.setprofile(profile)
        yield
        if sys.getprofile() is not profile:  # Python drops a profiler that has raised
            raise Unrecordable("it catches every exception", "")
