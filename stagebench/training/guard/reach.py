"""Lists the Python state that the code which ran can name: attributes, containers, cells and globals."""

import enum
import functools
import logging
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Set
from typing import Any

import numpy as np
import torch

from stagebench.training.guard.access import (
    ABSENT,
    CELLS,
    CLASS,
    CONTAINERS,
    FIXED,
    GLOBALS,
    MAPPING,
    PLAIN,
    SLOTS,
    Access,
    attributes_of,
    bases_of,
    class_dict,
    namespace,
    slots_of,
)
from stagebench.training.guard.code import Seen, names_in, nested_code
from stagebench.training.guard.sweep import Holder, Sweep
from stagebench.user_code import LIBRARY, PACKAGE, USER, origin
from stagebench_kernels.attention.pattern import Pattern

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_ENDS = (
    Pattern,
    enum.Enum,
    logging.Logger,
    np.generic,
    torch.nn.UninitializedParameter,
    torch.nn.UninitializedBuffer,
    torch.jit.ScriptFunction,
    torch.dtype,
    torch.device,
)
_MUTABLE = frozenset({dict, OrderedDict, list, set})
_FILELESS = frozenset({*sys.builtin_module_names, "torch", "numpy"})
_CACHED_FUNCTION = type(functools.cache(len))
_MOST_HOLDERS = 50_000
_MOST_FORESEEN = 500  # functions, the nearest first: a library in a checkout counts as the user's own
# What built-in objects hold beside any items.
_FIELDS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    deque: ("maxlen",),
    defaultdict: ("default_factory",),
    BaseException: ("args",),
}


class Opaque:
    """Marks a class whose objects change during training in ways that cannot be put back."""


def module_origin(module: Any) -> int:
    names = namespace(module)
    if type(file := names.get("__file__")) is str:
        return origin(file)
    return LIBRARY if str(names.get("__name__")).partition(".")[0] in _FILELESS else USER


@functools.lru_cache(maxsize=4096)
def is_library_class(cls: type) -> bool:
    name = class_dict(cls).get("__module__")
    module = sys.modules.get(name if type(name) is str else "builtins")
    return module is not None and module_origin(module) == LIBRARY


class Reach:
    """What the code in `seen` can name from the roots, in an order that is the same for equally built roots.

    A function that never ran is not entered, and an attribute that no code names is not followed.
    """

    def __init__(self, roots: Iterable[Any], seen: Seen) -> None:
        self.seen = seen
        self.objects: list[Any] = []
        self.position: dict[int, int] = {}
        self.holders: list[Holder] = []
        self.empty: list[Any] = []  # empty containers, of which every module has a dozen
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.generators: list[Any] = []
        self.opaque = ""  # names something that can be neither compared nor put back
        self._visited = 0
        self._sweep = Sweep(())
        self._instances: list[Holder] = []  # more of their attributes are followed as more code runs
        self._scopes: list[Any] = []  # likewise for classes and modules
        self._unrun: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._hold(None, tuple(roots), FIXED)
        for module, names in list(seen.globals.values()):
            self._hold_globals(module, names)
        self._follow(map(sys.modules.get, sorted(seen.imports)))
        self._walk()

    @property
    def has_cache(self) -> bool:
        """What an `lru_cache` holds is out of sight, so it may differ between runs that look alike."""
        return any(type(each) is _CACHED_FUNCTION for each in self.objects)

    def has_any(self, values: Iterable[Any]) -> bool:
        return not self.position.keys().isdisjoint(map(id, values))

    def enter(self, code: types.CodeType, module: dict[str, Any]) -> None:
        """Takes in what this code adds. It has not run yet, so its state is still as it was."""
        self._admit(code, module)
        self._walk()

    def touched(self) -> list[int]:
        """The holders whose contents are other objects than when they were reached."""
        if self._sweep.size != len(self.holders):
            self._sweep = Sweep(self.holders)
        return self._sweep.touched()

    def restore(self) -> None:
        """Puts back each object's contents. What was noted twice gets its earlier ones."""
        for holder in reversed(self.holders) if self.touched() else ():
            if holder.access.write and not holder.is_unchanged():
                holder.access.write(holder.target, (holder.keys, holder.values))
        for container in self.empty:
            container.clear()

    def name_of(self, value: Any) -> str:
        """A name under which the user knows a reached object."""
        for holder in self.holders:
            for index, item in enumerate(holder.values):
                if item is value and holder.owner is not None:
                    return self.name_in(holder, holder.keys[index] if holder.keys else index)
        return _title(value)

    def name_in(self, holder: Holder, key: Any) -> str:
        if holder.access in (GLOBALS, CELLS):
            return str(key)
        if holder.access in (CLASS, SLOTS) or (
            holder.access is MAPPING and holder.owner is not holder.target
        ):
            return f"{_title(holder.owner)}.{key}"
        name = self.name_of(holder.owner)
        module, _, table = name.rpartition(".")
        return f"{module}.{key}" if table in ("_parameters", "_buffers", "_modules") else name

    def _admit(self, code: types.CodeType, module: dict[str, Any]) -> None:
        seen, names, computed = self.seen, names_in(code), self.seen.computes_names
        new, stored = names.every - seen.names, names.stored - seen.stored
        seen.add(code, module)
        self._hold_globals(module, names.globals)
        self._follow(map(sys.modules.get, sorted(names.imports)))
        for function in self._unrun.pop(id(code), ()):
            self._hold_closure(function)
        for holder in self._instances:
            if seen.computes_names != computed or not new.isdisjoint(holder.keys):
                self._follow_named(holder)
        for scope in self._scopes if new or stored else ():
            self._hold_named(scope, new, stored)

    def _walk(self) -> None:
        while self._visited < len(self.objects):
            if len(self.holders) > _MOST_HOLDERS:
                self.opaque = (
                    f"over {_MOST_HOLDERS:,} Python objects, `{self.name_of(self.objects[-1])}` among them"
                )
                self._visited = len(self.objects)
                return
            value: Any = self.objects[self._visited]
            self._visited += 1
            kinds: Any = type(self), type(value)
            _visitor(*kinds)(self, value)

    def _note(self, owner: Any, target: Any, access: Access) -> Holder:
        self.holders.append(holder := Holder(owner, target, access, *access.read(target)))
        return holder

    def _hold(self, owner: Any, target: Any, access: Access) -> None:
        self._follow(self._note(owner, target, access).values)

    def _follow(self, values: Iterable[Any]) -> None:
        position, objects = self.position, self.objects
        for value in values:
            kind = type(value)
            if kind in _MUTABLE and not value:
                self.empty.append(value)
            elif kind not in PLAIN and id(value) not in position and value is not ABSENT:
                position[id(value)] = len(objects)
                objects.append(value)

    def _follow_named(self, holder: Holder) -> None:
        names, every = self.seen.names, self.seen.computes_names
        pairs = zip(holder.keys, holder.values, strict=True)
        self._follow([value for key, value in pairs if every or key in names])

    def _hold_globals(self, module: dict[str, Any], names: Set[str]) -> None:
        if names:
            self._hold(module, (module, tuple(sorted(names))), GLOBALS)

    def _hold_named(self, scope: Any, names: Set[str], stored: Set[str]) -> None:
        is_class = issubclass(type(scope), type)
        table = class_dict(scope) if is_class else namespace(scope)
        if held := (table.keys() & names).union(stored):
            target = (scope if is_class else table, tuple(sorted(held)))
            self._hold(scope, target, CLASS if is_class else GLOBALS)

    def _hold_closure(self, function: types.FunctionType) -> None:
        if function.__closure__:
            self._hold(function, function, CELLS)
        if function.__defaults__ or function.__kwdefaults__:
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            self._hold(function, defaults, FIXED)

    def _visit_function(self, function: types.FunctionType) -> None:
        if id(function.__code__) in self.seen.codes:
            self._hold_closure(function)
        else:
            self._unrun[id(function.__code__)].append(function)
        if function.__dict__:
            self._visit_object(function)

    def _visit_class(self, cls: type) -> None:
        if not is_library_class(cls):
            self._visit_scope(cls)
            # Python calls these without naming them.
            self._follow(
                [value for name, value in class_dict(cls).items() if name[:2] == "__" and callable(value)]
            )
            self._follow(bases_of(cls))

    def _visit_module(self, module: types.ModuleType) -> None:
        if module_origin(module) != LIBRARY:
            self._visit_scope(module)

    def _visit_scope(self, scope: Any) -> None:
        self._scopes.append(scope)
        self._hold_named(scope, self.seen.names, self.seen.stored)

    def _visit_object(self, value: Any) -> None:
        cls: type = type(value)
        for target, access in ((attributes_of(value), MAPPING), (value if slots_of(cls) else None, SLOTS)):
            if target is not None:
                self._instances.append(holder := self._note(value, target, access))
                self._follow_named(holder)
        if not is_library_class(cls):
            self._follow((cls,))

    def _visit_builtin(self, value: Any, items: Access | None, fields: list[Any]) -> None:
        if items:
            self._hold(value, value, items)
        if fields:
            self._hold(value, tuple([field.__get__(value) for field in fields]), FIXED)
        if type(value) not in CONTAINERS and type(value) not in _FIELDS:
            self._visit_object(value)

    def _visit_reference(self, reference: Any) -> None:  # recurrent layers keep some
        self._hold(reference, (weakref.ref.__call__(reference),), FIXED)

    def _visit_array(self, array: Any) -> None:
        self.arrays.append(array)
        self._visit_object(array)

    def _visit_generator(self, generator: Any) -> None:
        # Each run has its own stream of the global ones.
        shared = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
        if not any(generator is each for each in shared):
            self.generators.append(generator)

    def _visit_opaque(self, value: Any) -> None:
        self.opaque = f"`{self.name_of(value)}` ({type(value).__name__})"


class Foreseen(Reach):
    """For code that is yet to run: all that the functions from these origins name."""

    def __init__(self, root: Any, origins: tuple[int, ...] = (USER,)) -> None:
        self._origins = origins
        super().__init__([root], Seen(computes_names=True))

    def may_name(self, names: Set[str]) -> bool:
        return len(self.seen.codes) >= _MOST_FORESEEN or not names.isdisjoint(self.seen.names)

    @property
    def keeps_state(self) -> bool:
        """Whether the code has anywhere to keep state from one call to the next, classes aside."""
        containers = any(
            each.access.write and each.access not in (GLOBALS, CLASS, CELLS) for each in self.holders
        )
        stores = not self.seen.names.isdisjoint(("__dict__", "setattr"))
        return containers or stores or self.seen.rebinds or bool(self.empty or self.arrays or self.opaque)

    def _visit_function(self, function: types.FunctionType) -> None:
        entered = (
            origin(function.__code__.co_filename) in self._origins and len(self.seen.codes) < _MOST_FORESEEN
        )
        for code in nested_code(function.__code__) if entered else ():
            if id(code) not in self.seen.codes:
                self._admit(code, function.__globals__)
        self._hold_closure(function)  # a package's decorator may wrap the user's function
        if entered and function.__dict__:
            self._visit_object(function)


@functools.lru_cache(maxsize=4096)
def _visitor(reach: Any, cls: type) -> Callable[[Reach, Any], None]:
    """The method of that kind of reach. Chosen by the class alone: even `isinstance` would ask the object."""
    items = next((access for base, access in CONTAINERS.items() if issubclass(cls, base)), None)
    fields = [vars(base)[name] for base, names in _FIELDS.items() if issubclass(cls, base) for name in names]
    if items or fields:
        return functools.partial(reach._visit_builtin, items=items, fields=fields)
    methods = {name for base in bases_of(cls) if base is not torch.Tensor for name in class_dict(base)}
    visitors: dict[Any, Callable[[Reach, Any], None]] = {
        _ENDS: lambda reach, value: None,
        # A tensor that only wraps others has no memory of its own.
        (torch.Tensor, np.ndarray): reach._visit_object
        if "__torch_dispatch__" in methods
        else reach._visit_array,
        types.FunctionType: reach._visit_function,
        type: reach._visit_class,
        types.ModuleType: reach._visit_module,
        weakref.ref: reach._visit_reference,
        _GENERATORS: reach._visit_generator,
        Opaque: reach._visit_opaque,
    }
    default = reach._visit_opaque if "__next__" in methods else reach._visit_object
    return next((visit for kinds, visit in visitors.items() if issubclass(cls, kinds)), default)


def _title(value: Any) -> str:
    named = value if issubclass(type(value), type | types.FunctionType) else type(value)
    package = str(named.__module__).partition(".")[0]
    installed = package in sys.modules and module_origin(sys.modules[package]) == PACKAGE
    return f"{package}.{named.__name__}" if installed else named.__name__
