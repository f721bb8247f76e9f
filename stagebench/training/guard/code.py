"""The code that steps were seen to run, and the names in it."""

import dis
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stagebench.user_code import LIBRARY, is_ours, origin

_COMPUTED_LOOKUPS = frozenset(
    {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}
)


class Names(NamedTuple):
    every: frozenset[str]  # string constants too, which may be the names of attributes
    globals: frozenset[str]
    imports: frozenset[str]
    stored: frozenset[str]  # the attributes that it assigns to
    rebinds: bool  # whether it assigns to a global or a nonlocal
    catches_all: bool  # with a bare `except`, or BaseException


@functools.lru_cache(maxsize=8192)
def names_in(code: types.CodeType) -> Names:
    """A library's globals are none of an idea's state, so only its attribute names count."""
    every = frozenset([*code.co_names, code.co_name, *(c for c in code.co_consts if type(c) is str)])
    instructions = () if origin(code.co_filename) == LIBRARY else dis.get_instructions(code)
    uses = [(instruction.opname, instruction.argval) for instruction in instructions]

    def used(*operations: str) -> frozenset[str]:
        return frozenset(name for operation, name in uses if operation in operations)

    rebinds = bool(used("STORE_GLOBAL") or used("STORE_DEREF").intersection(code.co_freevars))
    named = used("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
    bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(operation for operation, _ in uses)
    catches_all = bare or "BaseException" in named
    return Names(every, named, used("IMPORT_NAME"), used("STORE_ATTR"), rebinds, catches_all)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@dataclass(eq=False)
class Seen:
    codes: dict[int, types.CodeType] = field(default_factory=dict)  # by id: two modules may hold equal code
    names: set[str] = field(default_factory=lambda: {"_modules", "_parameters", "_buffers"})
    stored: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    globals: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)  # by the module's dict
    computes_names: bool = False  # so any attribute of an object may be read
    rebinds: bool = False

    def add(self, code: types.CodeType, module: dict[str, Any]) -> None:
        names = names_in(code)
        self.codes[id(code)] = code
        self.names |= names.every
        self.stored |= names.stored
        self.imports |= names.imports
        self.rebinds |= names.rebinds
        if names.globals:
            self.globals.setdefault(id(module), (module, set()))[1].update(names.globals)
        if origin(code.co_filename) != LIBRARY and not _COMPUTED_LOOKUPS.isdisjoint(code.co_names):
            self.computes_names = True


@contextmanager
def watching(seen: Seen, entered: Callable[[types.CodeType, dict[str, Any]], None]) -> Iterator[None]:
    """Calls `entered` with each new code and its globals, before its first line runs."""
    ours: set[str] = set()
    importing: list[types.FrameType] = []  # what an import does, it does once

    def profile(frame: types.FrameType, event: str, argument: Any) -> None:
        if importing:
            if event == "return" and frame is importing[0]:
                importing.clear()
        elif (
            event == "call" and (code := frame.f_code).co_filename not in ours and id(code) not in seen.codes
        ):
            if code.co_filename == "<frozen importlib._bootstrap>":
                importing.append(frame)
            elif is_ours(code.co_filename):
                ours.add(code.co_filename)
            else:
                entered(code, frame.f_globals)

    previous: Any = sys.getprofile()
    collects = gc.isenabled()
    gc.disable()  # finalisers and the collector's callbacks are no part of a step
    sys.setprofile(profile)
    try:
        yield
    finally:
        if collects:
            gc.enable()
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile's is no function
            previous.enable()
