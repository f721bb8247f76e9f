"""Lists the Python state that some code can reach: attributes, containers, closure cells, named globals."""

import contextlib
import dis
import enum
import functools
import logging
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from stagebench_kernels.attention.pattern import Pattern
from stagebench_kernels.source import LIBRARY, origin

PLAIN = frozenset({int, float, bool, complex, str, bytes, type(None)})
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_SCRIPTED = torch.jit.ScriptFunction | torch.jit.ScriptModule  # they run out of a recorder's sight
_ENDS = (Pattern, enum.Enum, logging.Logger, types.ModuleType, np.generic, torch.dtype, torch.device)
_MOST_HOLDERS = 50_000
ABSENT = object()


class Opaque:
    """Marks a class whose objects change during training in ways that cannot be put back."""


class Access(NamedTuple):
    """How to read one kind of holder as a dict, and to write such a dict back (None: it is immutable)."""

    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, dict[Any, Any]], None] | None


class Holder(NamedTuple):
    owner: Any  # the object that a message names
    target: Any  # what `access` works on
    access: Access
    contents: dict[Any, Any]


def _write_mapping(target: Any, contents: dict[Any, Any]) -> None:
    target.clear()
    for key, value in contents.items():
        target[key] = value


def _write_items(target: Any, contents: dict[Any, Any]) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(contents.values())


def _write_names(target: Any, contents: dict[Any, Any]) -> None:
    for name, value in contents.items():
        if value is ABSENT:
            target[0].pop(name, None)
        else:
            target[0][name] = value


def _read_attributes(target: Any) -> dict[Any, Any]:
    return {name: getattr(target[0], name, ABSENT) for name in target[1]}


def _write_attributes(target: Any, contents: dict[Any, Any]) -> None:
    for name, value in contents.items():
        if getattr(target[0], name, ABSENT) is not value:
            delattr(target[0], name) if value is ABSENT else setattr(target[0], name, value)


def _read_cells(function: Any) -> dict[Any, Any]:
    contents = dict.fromkeys(function.__code__.co_freevars, ABSENT)
    for name, cell in zip(contents, function.__closure__, strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            contents[name] = cell.cell_contents
    return contents


def _write_cells(function: Any, contents: dict[Any, Any]) -> None:
    for cell, value in zip(function.__closure__, contents.values(), strict=True):
        if value is not ABSENT:
            cell.cell_contents = value


def _read_class(cls: type) -> dict[Any, Any]:
    return {name: value for name, value in vars(cls).items() if name[:2] != "__" or callable(value)}


def _write_class(cls: type, contents: dict[Any, Any]) -> None:
    for name in _read_class(cls).keys() - contents.keys():
        delattr(cls, name)
    for name, value in contents.items():
        if vars(cls).get(name, ABSENT) is not value:
            setattr(cls, name, value)


MAPPING = Access(dict, _write_mapping)
ITEMS = Access(lambda target: dict(enumerate(target)), _write_items)
FIXED = Access(ITEMS.read, None)
GLOBALS = Access(lambda target: {name: target[0].get(name, ABSENT) for name in target[1]}, _write_names)
SLOTS = Access(_read_attributes, _write_attributes)
CELLS = Access(_read_cells, _write_cells)
CLASS = Access(_read_class, _write_class)


class _Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    every: tuple[str, ...]
    rebinds: bool  # whether it assigns to a global or a nonlocal


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    uses = [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)]
    named = {name for use, name in uses if use.endswith("_GLOBAL")}.union(*(n.globals for n in nested))
    imports = {name for use, name in uses if use == "IMPORT_NAME"}.union(*(n.imports for n in nested))
    every = set(code.co_names).union(*(names.every for names in nested))
    rebinds = any(
        use == "STORE_GLOBAL" or (use == "STORE_DEREF" and name in code.co_freevars) for use, name in uses
    )
    rebinds = rebinds or any(names.rebinds for names in nested)
    return _Names(tuple(sorted(named)), tuple(sorted(imports)), tuple(sorted(every)), rebinds)


def _is_library_module(module: Any) -> bool:
    file = vars(module).get("__file__")
    return origin(file) == LIBRARY if file else module.__name__.partition(".")[0] in _FILELESS


_FILELESS = frozenset({*sys.builtin_module_names, "torch", "numpy"})


@functools.lru_cache(maxsize=4096)
def is_library_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is not None and _is_library_module(module)


@functools.lru_cache(maxsize=4096)
def _slot_names(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


class Reach:
    """Everything reachable from the roots, in an order that is the same for equally built roots."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: list[Any] = []
        self.position: dict[int, int] = {}
        self.holders: list[Holder] = []
        self.empty: list[Any] = []  # empty containers, of which every module has a dozen
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.generators: list[Any] = []
        self.names: set[str] = set()  # every global and attribute name in the code
        self.rebinds = False
        self.opaque = ""  # names something that can be neither compared nor put back
        self._hold(None, tuple(roots), FIXED)
        for value in self.objects:  # grows as it goes
            self._visit(value)
            if len(self.holders) > _MOST_HOLDERS:
                self.opaque = "more Python objects than can be checked"
                break

    @property
    def writable(self) -> bool:
        """Whether the code has anywhere to keep state from one call to the next, classes aside."""
        containers = any(holder.access in (MAPPING, ITEMS, SLOTS) for holder in self.holders)
        stores = "__dict__" in self.names or "setattr" in self.names
        return containers or stores or self.rebinds or bool(self.empty or self.arrays or self.opaque)

    def name_of(self, value: Any) -> str:
        """A name under which the user knows a reached object."""
        for holder in self.holders:
            for key, item in holder.contents.items():
                if item is value and holder.owner is not None:
                    return self.name_in(holder, key)
        return f"a {type(value).__name__}"

    def name_in(self, holder: Holder, key: Any) -> str:
        if holder.access in (GLOBALS, CELLS):
            return str(key)
        if holder.access is CLASS:
            return f"{holder.owner.__name__}.{key}"
        if holder.access is FIXED and not isinstance(holder.owner, tuple):
            return f"an argument of {getattr(holder.owner, '__name__', 'a function')}"
        if holder.owner is holder.target:
            name = self.name_of(holder.owner)
            module, _, table = name.rpartition(".")
            return f"{module}.{key}" if table in ("_parameters", "_buffers", "_modules") else name
        return f"{getattr(holder.owner, '__name__', type(holder.owner).__name__)}.{key}"

    def _hold(self, owner: Any, target: Any, access: Access) -> dict[Any, Any]:
        contents = access.read(target)
        self.holders.append(Holder(owner, target, access, contents))
        position, objects = self.position, self.objects
        for value in contents.values():
            kind = type(value)
            if kind in _CONTAINERS and not value:
                self.empty.append(value)
            elif kind not in PLAIN and id(value) not in position:
                position[id(value)] = len(objects)
                objects.append(value)
        return contents

    def _visit(self, value: Any) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self.arrays.append(value)
            if isinstance(value, torch.Tensor):
                self._hold(value, vars(value), MAPPING)
        elif isinstance(value, dict | list | set | deque | bytearray):
            self._hold(value, value, MAPPING if isinstance(value, dict) else ITEMS)
            if type(value) not in _CONTAINERS:
                self._visit_object(value)
        elif isinstance(value, tuple | frozenset):
            self._hold(value, value, FIXED)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            if not is_library_class(value):
                self._hold(value, value, CLASS)
                self._hold(value, value.__bases__, FIXED)
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
        elif isinstance(value, Opaque | _SCRIPTED) or hasattr(type(value), "__next__"):
            self.opaque = f"{self.name_of(value)} ({type(value).__name__})"
        elif not isinstance(value, _ENDS):
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, functools.partial):
            self._hold(value, (value.func, value.args, *value.keywords, *value.keywords.values()), FIXED)
        elif isinstance(value, types.MethodType):
            self._hold(value, (value.__func__, value.__self__), FIXED)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            self._hold(value, (value.__self__,), FIXED)
        elif isinstance(value, staticmethod | classmethod):
            self._hold(value, (value.__func__,), FIXED)
        elif isinstance(value, weakref.ref):  # recurrent layers keep some
            self._hold(value, (value(),), FIXED)
        elif isinstance(value, property):
            self._hold(value, (value.fget, value.fset), FIXED)
        else:
            cls: type = type(value)
            if type(getattr(value, "__dict__", None)) is dict:
                self._hold(value, value.__dict__, MAPPING)
            if _slot_names(cls):
                self._hold(value, (value, _slot_names(cls)), SLOTS)
            if not is_library_class(cls):
                self._hold(value, (cls,), FIXED)

    def _visit_function(self, function: types.FunctionType) -> None:
        if origin(function.__code__.co_filename) == LIBRARY:
            if function.__closure__:  # a library's decorator may wrap the user's function
                self._hold(function, tuple(_read_cells(function).values()), FIXED)
            return
        names = _names_in(function.__code__)
        self.names.update(names.every)
        self.rebinds |= names.rebinds
        named = [*self._hold(function, (function.__globals__, names.globals), GLOBALS).values()]
        if function.__closure__:
            named += self._hold(function, function, CELLS).values()
        if function.__defaults__ or function.__kwdefaults__:
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            self._hold(function, defaults, FIXED)
        if function.__dict__:
            self._hold(function, function.__dict__, MAPPING)
        named += (sys.modules.get(name) for name in names.imports)
        seen = set()
        for module in named:  # grows with the submodules that the code names
            if isinstance(module, types.ModuleType) and module not in seen and not _is_library_module(module):
                seen.add(module)
                named += self._hold(module, (vars(module), names.every), GLOBALS).values()
