"""Digests of a study's data, and of what its functions refer to: all that a notebook's study consists of.

The walk follows the user's code through its defaults, closures and named globals. An installed package's
functions, classes and modules count by name, and its objects by their attributes. None of its code is run.
"""

import contextlib
import dis
import gc
import hashlib
import logging
import os
import random
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from stagebench.runner.saving.inputs import is_study_code
from stagebench.tracks.track import Splits
from stagebench.training.interface import attributes_of, bases_of, class_dict, namespace, nested_code
from stagebench_kernels.attention import Pattern

# Types and objects go by their id here, since a class may define what equals it.
_ATOMS = set(map(id, (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)))
_SEEDED_FOR_EACH_RUN = set(map(id, (random._inst, np.random.mtrand._rand, torch.default_generator)))
_SURROUNDINGS = (logging.Logger, type(os.environ))  # they lead to the whole process
_PYTHONS_SLOTS = ("__dict__", "__weakref__", "__module__")
_IMPORTERS = {"import_module", "__import__"}
_SORTING_STEPS = 50  # how far to look into a set's members to put them in order


def data_digest(splits: Splits, with_groups: bool = False) -> str:
    """Format 2 knew no groups of test rows."""
    groups = [splits.test_groups] if with_groups and splits.test_groups is not None else []
    return References(
        splits.train, splits.validation, splits.test, splits.classes, splits.info, *groups
    ).digest


class References:
    """`digest` covers all that the roots lead to. `code` and `tensors` have a digest for each of those."""

    def __init__(self, *roots: Any, steps: int = sys.maxsize) -> None:
        self.code: set[str] = set()
        self.tensors: set[str] = set()
        self.files: set[str] = set()  # of the user's modules, without the running script
        self.packages: set[str] = set()
        self.imports_late = False  # whether a function imports something when it runs
        self._sorting = steps == _SORTING_STEPS
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that no id is used twice
        pending = list(roots)  # a stack of our own, since a linked structure can be deeper than Python's
        while pending and (steps := steps - 1):
            pending.extend(self._parts(pending.pop()))
        self.digest = self._hash.hexdigest()

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())

    def _parts(self, value: Any) -> list[Any]:
        """Digests what `value` is by itself, and returns what it refers to.

        It goes by `type`, since `isinstance` would ask the object for its class.
        """
        kind = type(value)
        if _is_atom(value):
            self._note(os.path.normpath(value) if kind is str and os.path.isabs(value) else value)
            return []
        if kind is tuple:  # whether equal tuples are one object is up to the compiler
            self._note("tuple", len(value))
            return list(value)
        if issubclass(kind, type):
            return self._class_parts(value)
        if not self._is_new(value):
            return []
        if kind is types.FunctionType:
            return self._function_parts(value)
        if issubclass(kind, types.ModuleType):
            names = namespace(value)
            if not self._is_users(names):
                return [self._installed(names.get("__name__"))]
            return [tuple(item for item in names.items() if not item[0].startswith("__"))]
        return [kind, tuple(self._contents(value, kind))]

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
            return False
        self._seen[id(value)] = len(self._seen), value
        return True

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        parts = [function.__closure__]  # a package's decorator keeps the user's function there
        if not is_study_code(function.__code__.co_filename):
            return [*parts, self._installed(function.__globals__.get("__name__")), function.__qualname__]
        self._is_users(function.__globals__)
        for code in nested_code(function.__code__):
            constants = [c for c in code.co_consts if not isinstance(c, types.CodeType)]
            constants = [sorted(c, key=repr) if isinstance(c, frozenset) else c for c in constants]
            listing = (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants)
            self.code.add(hashlib.sha256(repr(listing).encode()).hexdigest())
            self._note(listing)  # also in order: two arms may swap functions
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval != "__name__":
                    parts.append(function.__globals__.get(instruction.argval))
                self.imports_late |= instruction.opname == "IMPORT_NAME"
            self.imports_late |= not _IMPORTERS.isdisjoint(code.co_names)
        return [*parts, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _class_parts(self, cls: type) -> list[Any]:
        home = _of_class(cls, "__module__")
        if home in sys.modules and not self._is_users(namespace(sys.modules[home])):
            return [self._installed(home), _of_class(cls, "__qualname__")]
        if not self._is_new(cls):
            return []
        # Python keeps caches and line numbers under names with two underscores.
        members = class_dict(cls).items()
        own = [item for item in members if not item[0].startswith("__") or callable(item[1])]
        return [_of_class(cls, "__bases__"), *own]

    def _is_users(self, module: dict[str, Any]) -> bool:
        """Takes a module's namespace, and notes its file if it is the user's."""
        if module.get("__name__") == "__main__":
            return True
        file = module.get("__file__")
        users = type(file) is str and os.path.isabs(file) and is_study_code(file)
        self.files.update([str(file)] * users)
        return users

    def _installed(self, module: Any) -> str:
        """Ours go by the package's name alone, so that a later release is free to move them."""
        name = module if type(module) is str else ""
        package = name.partition(".")[0]
        self.packages.add(package)
        return "stagebench" if package in ("stagebench", "stagebench_kernels") else name

    def _contents(self, value: Any, kind: type) -> Iterator[Any]:
        if id(value) in _SEEDED_FOR_EACH_RUN or any(type.__subclasscheck__(s, kind) for s in _SURROUNDINGS):
            return
        if kind is Pattern:  # without the forms that it caches as it is used
            yield value.shape, value.pairs
        elif issubclass(kind, torch.Tensor):
            yield _tensor_contents(value)
        elif issubclass(kind, np.ndarray):
            array = np.asarray(value)
            yield array.tolist() if array.dtype.hasobject else self._array_digest(array)
        elif kind is types.CellType:
            with contextlib.suppress(ValueError):  # not assigned yet
                yield value.cell_contents
        elif kind is torch.Generator:
            yield value.get_state()
        elif issubclass(kind, PurePath):
            yield os.path.normpath(PurePath.__str__(value))
        elif (container := _container_of(kind)) is not None:
            items = list(dict.items(value) if container is dict else container.__iter__(value))
            yield from self._ordered(items) if container in (set, frozenset) else items
            yield from _attributes(value)
        else:
            yield from _rebuilt_from(value) or _attributes(value)

    def _array_digest(self, array: np.ndarray) -> str:
        digest = hashlib.sha256(repr((array.dtype.str, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.tensors.add(digest.hexdigest())
        return digest.hexdigest()

    def _ordered(self, members: list[Any]) -> list[Any]:
        """A set's own order differs from one process to the next."""
        if self._sorting:
            return []
        return sorted(
            members, key=lambda m: repr(m) if _is_atom(m) else References(m, steps=_SORTING_STEPS).digest
        )


def _is_atom(value: Any) -> bool:
    return id(type(value)) in _ATOMS


def _of_class(cls: type, name: str) -> Any:
    """Past whatever its metaclass would answer."""
    return vars(type)[name].__get__(cls)


def _container_of(kind: type) -> Any:
    return next((base for base in (dict, list, tuple, set, frozenset) if issubclass(kind, base)), None)


def _tensor_contents(tensor: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):  # it wraps other tensors
            return _attributes(tensor)
        tensor = torch.Tensor.detach(tensor)
    if tensor.is_nested:
        return tensor.unbind()
    form = tensor.dtype, tuple(tensor.shape)
    if tensor.is_meta:
        return form
    if tensor.layout is not torch.strided and not tensor.is_mkldnn:
        entries = tensor.to_sparse_coo().coalesce()
        return form, entries.indices(), entries.values()
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = dense.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return form, flat.view(torch.uint8).numpy()


def _rebuilt_from(value: Any) -> list[Any]:
    """Python's and NumPy's own types, such as a generator of random numbers, keep their state in C."""
    kind: Any = type(value)
    package = str(_of_class(kind, "__module__")).partition(".")[0]
    if package != "numpy" and package not in sys.stdlib_module_names:
        return []
    if kind in (types.MethodType, types.MappingProxyType):  # they would ask what they wrap
        return gc.get_referents(value)
    try:
        recipe = kind.__reduce_ex__(value, 4)
    except Exception:  # a lock has nothing of the kind
        return []
    if isinstance(recipe, str):  # known by name, as a built-in or a function behind a cache is
        return [recipe, *_attributes(value)]
    return [recipe[1:3], *(tuple(items or ()) for items in recipe[3:5])]


def _attributes(value: Any) -> list[Any]:
    """From its slots, those of built-in types too, and from its dict."""
    found: dict[Any, Any] = {}
    for base in bases_of(type(value)):
        for name, member in class_dict(base).items():
            if type(member) is types.MemberDescriptorType and name not in _PYTHONS_SLOTS:
                with contextlib.suppress(AttributeError):  # not assigned yet
                    found[name] = member.__get__(value)
    found |= attributes_of(value) or {}
    return [(name, item) for name, item in found.items() if not _is_bookkeeping(name, item)]


def _is_bookkeeping(name: Any, value: Any) -> bool:
    """An upgrade often adds empty attributes, and a cached `hash()` differs from one process to the next."""
    if type(value) is int and type(name) is str:
        return name.startswith("_") and name.endswith("hash")
    container = _container_of(type(value))
    return value is None or (container is not None and container.__len__(value) == 0)
