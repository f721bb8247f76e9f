"""The one walker of Python state: it lists all that some code can get hold of, with what each part holds.

Code gets an object from its arguments, its closure, its globals or another object. So the walk starts from
the arguments, and takes in a function's closure and globals when the function is about to run.
"""

import builtins
import contextvars
import datetime
import decimal
import dis
import functools
import io
import logging
import operator
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.training.guard import objects
from stagebench.training.guard.objects import ABSENT, PLAIN, Access, attributes_of, bases_of
from stagebench.training.guard.values import is_comparable
from stagebench.user_code import LIBRARY, PACKAGE, USER, origin
from stagebench_kernels.attention.pattern import Pattern

_MOST_HOLDERS = 50_000
_MOST_FORESEEN = 500  # functions, the nearest first: a library in a checkout counts as the user's own
_MUTABLE = frozenset({dict, OrderedDict, list, set})
_MODULE_TABLES = frozenset(vars(nn.Module()))
_FILELESS = frozenset({*sys.builtin_module_names, "torch", "numpy"})
_SEEDED_FOR_EACH_RUN = (random._inst, np.random.mtrand._rand, torch.default_generator)
# What Python itself notes on a class, some of it on first use.
BOOKKEEPING = {"__annotations__", "__annotations_cache__", "__dataclass_fields__", "__slotnames__"}
BOOKKEEPING |= {"__orig_bases__", "__parameters__", "__type_params__", "_abc_impl"}
# The walk ends at these types: nothing in them changes, or nothing that a step computes with.
_ENDS: Any = (
    *(Pattern, logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.jit.ScriptFunction),
    *(nn.UninitializedParameter, nn.UninitializedBuffer, torch.nn.attention.SDPBackend),
    *(np.dtype, np.ufunc, type(np.sum), range, re.Pattern, decimal.Decimal),
    *(datetime.date, datetime.timedelta, datetime.timezone),
    *(types.CodeType, types.GenericAlias, types.UnionType, TypeVar, types.MethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
)
# Written in C, but all that they hold is other objects, and always the same.
_WRAPPERS: Any = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, staticmethod),
    *(classmethod, property, slice, types.MappingProxyType, operator.attrgetter, operator.itemgetter),
    *(operator.methodcaller, type(Access.read), BaseException),  # the second is a field of a named tuple
    *(type({}.keys()), type({}.values()), type({}.items())),
)


class Opaque:
    """Marks a class whose objects change during training in ways that cannot be put back."""


class Holder(NamedTuple):
    """One object's contents when it was reached."""

    owner: Any  # the object that a message names
    target: Any  # what `access` works on
    access: Access
    keys: tuple[Any, ...]
    values: tuple[Any, ...]


class Reach:
    """Objects are followed whole, with two exceptions that a `Watch` makes safe.

    A Python module's attributes are taken in as they are read. And a layer's attributes that no code has
    named stay `hidden`, since a model often carries what its step never uses, such as a scheduler or a log.
    """

    def __init__(self, roots: Iterable[Any], foresees: bool = False) -> None:
        """By default a function's globals and closure are taken in when a `Watch` sees it called.

        With `foresees` there is no watch: all that the user's functions name is taken in at once.
        """
        self.objects: dict[int, Any] = {}  # by id
        self.holders: list[Holder] = []
        self.empty: list[Any] = []  # empty containers, of which every layer has a dozen
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.modules: list[types.ModuleType] = []
        self.codes: dict[tuple[int, int], types.CodeType] = {}  # taken in, by their id and their globals'
        self.files: set[str] = set()  # of that code, but for the libraries'
        self.called_from_c: list[Any] = []  # the built-in functions that partial functions hold
        self.cached: set[int] = set()  # the ids of code whose results go into an `lru_cache`
        self.hidden: dict[str, list[tuple[dict[str, Any], Any]]] = {}  # by name: a layer's dict and the value
        self.opaque = ""  # names something that can be neither compared nor put back
        self.iterator = ""  # names one of those that each use advances, such as a generator
        self._foresees = self._hides_nothing = foresees
        self._names = {*_MODULE_TABLES}  # that occur in the code so far; no attribute so named is hidden
        self._globals: set[tuple[int, str]] = set()
        self._pending: list[Any] = []
        # By the id of their code: functions whose closures are taken in only if that code runs.
        self._unrun: dict[int, list[types.FunctionType]] = defaultdict(list)
        self.add(roots)

    def add(self, values: Iterable[Any]) -> None:
        self._follow(values)
        while self._pending and len(self.holders) <= _MOST_HOLDERS:
            pending, self._pending = self._pending, []
            for value in pending:
                kind: Any = type(value)
                _visitor(kind)(self, value)
            for module in self.modules if self._foresees else ():
                if module_origin(module) == USER:
                    self._hold_globals(scope := objects.namespace(module), sorted(scope.keys() & self._names))
        if self._pending:
            name, self._pending = self.name_of(self._pending[0]), []
            self.opaque = f"over {_MOST_HOLDERS:,} Python objects, `{name}` among them"

    def enter(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Takes in what this code adds. It has not run yet, so its state is still as it was."""
        self._hold_named(code, scope)
        self.add(())

    def add_global(self, scope: dict[str, Any], name: str) -> None:
        self._hold_globals(scope, [name])
        self.add(())

    def add_all_globals(self, scope: dict[str, Any]) -> None:
        """For code that can look any of them up. The built-in names are not among them."""
        self.holders.append(Holder(scope, scope, objects.MAPPING, *objects.MAPPING.read(scope)))
        self.add([value for name, value in scope.items() if name[:2] != "__"])

    def add_attributes(self, holder: Holder, table: dict[str, Any]) -> None:
        """Follows those that some code has named, and hides the others."""
        self.holders.append(holder)
        names, followed = self._names, []
        for name, value in zip(holder.keys, holder.values, strict=True):
            if name in names or self._hides_nothing:
                followed.append(value)
            elif type(value) not in PLAIN:
                self.hidden.setdefault(name, []).append((table, value))
        self._follow(followed)

    def add_cached_results(self) -> None:
        """Those that have come since the caches were reached."""
        for cache in {each.owner for each in self.holders if each.access is objects.CACHE}:
            self._visit_cache(cache)
        self.add(())

    def reveal(self) -> None:
        hidden, self.hidden, self._hides_nothing = self.hidden, {}, True
        self.add([value for entries in hidden.values() for _, value in entries])

    def name_of(self, value: Any) -> str:
        """A name under which the user knows a reached object."""
        for holder in self.holders:
            for index, item in enumerate(holder.values):
                if item is value:
                    return self.name_in(holder, holder.keys[index] if holder.keys else index)
        return _title(value)

    def name_in(self, holder: Holder, key: Any) -> str:
        if holder.access in (objects.GLOBALS, objects.CELLS) or "__builtins__" in holder.keys:
            return str(key)
        if holder.access in (objects.CLASS, objects.SLOTS) or (
            holder.keys and holder.owner is not holder.target
        ):
            return f"{_title(holder.owner)}.{key}"
        name = self.name_of(holder.owner)
        module, _, table = name.rpartition(".")
        return f"{module}.{key}" if table in ("_parameters", "_buffers", "_modules") else name

    def _hold(self, owner: Any, target: Any, access: Access) -> None:
        self.holders.append(holder := Holder(owner, target, access, *access.read(target)))
        self._follow(holder.keys + holder.values)

    def _follow(self, values: Iterable[Any]) -> None:
        known = self.objects
        for value in values:
            kind = type(value)
            if kind in _MUTABLE and not value:
                self.empty.append(value)
            elif kind not in PLAIN and id(value) not in known and value is not ABSENT:
                known[id(value)] = value
                self._pending.append(value)

    def _hold_named(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.codes[id(code), id(scope)] = code
        names, named_globals, imports = _names_in(code, code.co_filename)
        self._names |= names
        if origin(code.co_filename) != LIBRARY:
            self.files.add(code.co_filename)
        for function in self._unrun.pop(id(code), ()):
            self._hold_closure(function)
        for name in sorted(self.hidden.keys() & names):
            self._follow([value for _, value in self.hidden.pop(name)])
        self._hold_globals(scope, named_globals)
        added = [x for x in named_globals if x not in scope and not callable(vars(builtins).get(x, len))]
        self._hold_globals(vars(builtins), added)
        self._follow(map(sys.modules.get, imports))
        if origin(code.co_filename) == USER and not names.isdisjoint(("environ", "getenv")):
            self._follow(
                [vars(os.environ)["_data"]]
            )  # the one state in a library that ideas use as their own

    def _hold_globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        if new := tuple([name for name in names if (id(scope), name) not in self._globals]):
            self._globals.update([(id(scope), name) for name in new])
            self._hold(scope, (scope, new), objects.GLOBALS)

    def _hold_closure(self, function: types.FunctionType) -> None:
        if function.__closure__:
            self._hold(function, function, objects.CELLS)
        if function.__defaults__ or function.__kwdefaults__:
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            self._hold(function, defaults, objects.FIXED)

    def _visit_object(self, value: Any) -> None:
        cls: Any = type(value)
        table = attributes_of(value)
        if table is not None and issubclass(cls, nn.Module):
            self.add_attributes(Holder(value, table, objects.MAPPING, *objects.MAPPING.read(table)), table)
        elif table is not None:
            self._hold(value, table, objects.MAPPING)
        if objects.slots_of(cls):
            self._hold(value, value, objects.SLOTS)
        self._follow((cls,))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if self._foresees and origin(code.co_filename) == USER and len(self.codes) < _MOST_FORESEEN:
            for each in nested_code(code):
                self._hold_named(each, scope)
        if self._foresees or (id(code), id(scope)) in self.codes:
            self._hold_closure(function)
        else:
            self._unrun[id(code)].append(function)
        if function.__dict__:
            self._hold(function, function.__dict__, objects.MAPPING)

    def _visit_class(self, cls: Any) -> None:
        if not cls.__flags__ & 1 << 8:  # Py_TPFLAGS_IMMUTABLETYPE
            self.holders.append(holder := Holder(cls, cls, objects.CLASS, *objects.CLASS.read(cls)))
            self._follow(_members(cls, holder))

    def _visit_cache(self, cache: Any) -> None:
        self.cached.add(id(getattr(cache.__wrapped__, "__code__", None)))
        self._hold(cache, (cache, objects.results_in(cache)), objects.CACHE)
        self._follow([cache.__wrapped__])

    def _visit_defaults(self, table: Any) -> None:
        self._hold(table, table, objects.MAPPING)
        self._follow([vars(defaultdict)["default_factory"].__get__(table)])

    def _visit_tensor(self, tensor: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if is_comparable(tensor):
                self.tensors.append(tensor)
            else:
                self._visit_opaque(tensor)

    def _visit_array(self, array: Any) -> None:
        if array.dtype == object:
            self._hold(array, array, objects.ITEMS)
        elif array.dtype.hasobject:
            self._visit_opaque(array)
        elif type(array) is not np.memmap or array.mode != "r":
            self.arrays.append(np.asarray(array))

    def _visit_partial(self, partial: Any) -> None:
        self._hold(partial, partial, objects.PARTS)
        function = vars(functools.partial)["func"].__get__(partial)
        self.called_from_c += [function] * (type(function) is types.BuiltinFunctionType)

    def _visit_generator(self, generator: Any, access: Access) -> None:
        if not any(generator is each for each in _SEEDED_FOR_EACH_RUN):
            self._hold(generator, generator, access)

    def _visit_opaque(self, value: Any) -> None:
        self.opaque = f"`{self.name_of(value)}` ({type(value).__name__})"
        if issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase):
            self.iterator = self.opaque


@functools.lru_cache(maxsize=4096)
def _visitor(cls: Any) -> Callable[[Reach, Any], None]:
    """Chosen by the class alone, since even `isinstance` would ask the object."""

    def holding(access: Access) -> Callable[[Reach, Any], None]:
        return lambda reach, value: reach._hold(value, value, access)

    visitors: list[tuple[Any, Callable[[Reach, Any], None]]] = [
        (_ENDS, lambda reach, value: None),
        ((Opaque, random.SystemRandom, torch.jit.ScriptModule), Reach._visit_opaque),
        (types.FunctionType, Reach._visit_function),
        (type, Reach._visit_class),
        (types.ModuleType, lambda reach, module: reach.modules.append(module)),
        (type(functools.cache(len)), Reach._visit_cache),
        (contextvars.ContextVar, holding(objects.CONTEXT)),
        (weakref.ref, lambda reach, reference: reach._follow([weakref.ref.__call__(reference)])),
        *(
            (kind, functools.partial(Reach._visit_generator, access=x))
            for kind, x in objects.GENERATORS.items()
        ),
    ]
    for kinds, visit in visitors:
        if issubclass(cls, kinds):
            return visit
    with_attributes_too: list[tuple[Any, Callable[[Reach, Any], None]]] = [
        (Tensor, Reach._visit_tensor),
        ((np.ndarray, np.void), Reach._visit_array),
        (functools.partial, Reach._visit_partial),
        (defaultdict, Reach._visit_defaults),
        *((kind, holding(access)) for kind, access in objects.CONTAINERS.items()),
        (_WRAPPERS, holding(objects.PARTS)),
        ((*PLAIN, np.generic, threading.local), lambda reach, value: None),
    ]
    own = next((visit for kinds, visit in with_attributes_too if issubclass(cls, kinds)), None)
    if own is None:
        return Reach._visit_opaque if objects.has_fields_in_c(cls) else Reach._visit_object

    def with_attributes(reach: Reach, value: Any) -> None:
        own(reach, value)
        reach._visit_object(value)

    return own if cls in objects.CONTAINERS else with_attributes


def _members(cls: Any, holder: Holder) -> list[Any]:
    """What is worth following from a class. Of a library's class, only what the user may have put on it."""
    members = [
        value for name, value in zip(holder.keys, holder.values, strict=True) if name not in BOOKKEEPING
    ]
    return [*bases_of(cls), *(filter(_is_foreign, members) if _is_librarys(cls) else members)]


def _is_foreign(value: Any) -> bool:
    kind: Any = type(value)
    if kind is types.FunctionType:
        return origin(value.__code__.co_filename) != LIBRARY
    return kind in _MUTABLE or issubclass(kind, (Tensor, functools.partial)) or not _is_librarys(kind)


@functools.lru_cache(maxsize=4096)
def _is_librarys(cls: Any) -> bool:
    name = vars(type)["__module__"].__get__(cls)
    return name in sys.modules and module_origin(sys.modules[name]) == LIBRARY


@functools.lru_cache(maxsize=8192)
def _names_in(code: types.CodeType, filename: str) -> tuple[frozenset[str], list[str], list[str]]:
    """Every name, the globals and the imports. What a library's code keeps in its globals are caches."""
    names = frozenset([*code.co_names, *(each for each in code.co_consts if type(each) is str)])
    uses = [] if origin(filename) == LIBRARY else [(x.opname, x.argval) for x in dis.get_instructions(code)]
    named = {name for use, name in uses if use.endswith(("_GLOBAL", "_NAME")) and use != "IMPORT_NAME"}
    imports = {part for use, name in uses if use == "IMPORT_NAME" for part in (name, name.partition(".")[0])}
    return names, sorted(named), sorted(imports)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def module_origin(module: Any) -> int:
    names = objects.namespace(module)
    if type(file := names.get("__file__")) is str:
        return origin(file)
    return LIBRARY if str(names.get("__name__")).partition(".")[0] in _FILELESS else USER


def _title(value: Any) -> str:
    named = value if issubclass(type(value), type | types.FunctionType) else type(value)
    package = str(named.__module__).partition(".")[0]
    installed = package in sys.modules and module_origin(sys.modules[package]) == PACKAGE
    return f"{package}.{named.__name__}" if installed else named.__name__
