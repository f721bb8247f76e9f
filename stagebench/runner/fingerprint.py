"""Digests of a study's code and data, which decide whether saved runs still belong to it.

A study from a notebook has no file, and one from a file may lean on others. So the digest follows what the
study's functions can reach: their bytecode, defaults, closures and globals, and the user's files behind them.
"""

import dis
import functools
import hashlib
import importlib.util
import logging
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import stagebench
import stagebench_kernels
from stagebench.runner.mistakes import is_user_file
from stagebench.study import Study
from stagebench.tracks.track import Splits
from stagebench_kernels.attention import Pattern

_ATOMS = (bool, int, float, complex, str, bytes, range, slice, type(None), type(...), Path, torch.dtype)
# Caches that Python keeps on a class; they fill as the class is used.
_CLASS_CACHES = ("__dict__", "__weakref__", "__slotnames__", "__annotations__", "_abc_impl")


def code_digests(study: Study) -> dict[str, str]:
    """`code` covers the instructions and `values` what they refer to, which settings and data also reach."""
    walk = _Walk()
    track = study.track
    walk.visit((track.loss, track.metric, study.metric, study.signature and study.signature.measure))
    walk.visit(track.data if callable(track.data) else None)
    for arm in study.arms:
        walk.visit([value for name, value in vars(arm).items() if name not in ("grid", "source")])
        walk.visit(arm.source and arm.source.name)
    walk.code.add(_own_code())
    code = hashlib.sha256(b"".join(sorted(walk.code))).hexdigest()
    return {"code": code, "values": walk.values.hexdigest()}


def data_digest(splits: Splits) -> str:
    walk = _Walk()
    walk.visit(vars(splits))
    return walk.values.hexdigest()


@functools.cache
def _own_code() -> bytes:
    digest = hashlib.sha256(f"{torch.__version__} {np.__version__}".encode())
    for package in (stagebench, stagebench_kernels):
        folder = Path(package.__path__[0])
        for path in sorted([*folder.rglob("*.py"), *folder.glob("*.so")]):
            digest.update(path.read_bytes())
    return digest.digest()


class _Walk:
    def __init__(self) -> None:
        self.code: set[bytes] = set()
        self.values = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that no id is used twice

    def visit(self, value: Any) -> None:
        pending = [value]  # a stack of our own, since a linked structure can be deeper than Python's
        while pending:
            pending.extend(self._parts(pending.pop()))

    def _note(self, *facts: Any) -> None:
        self.values.update(repr(facts).encode())

    def _parts(self, value: Any) -> list[Any]:
        """Digests what `value` is by itself, and returns what it refers to."""
        if isinstance(value, _ATOMS):
            self._note(value)
            return []
        if type(value) is tuple:  # whether equal tuples are one object is up to the compiler
            self._note("tuple", len(value))
            return list(value)
        if id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
            return []
        self._seen[id(value)] = len(self._seen), value
        self._note(type(value).__qualname__)
        match value:
            case Splits() | logging.Logger():  # data has its own digest; a logger leads to every other one
                return []
            case Pattern():  # without the forms that it caches as it is used
                return [value.shape, value.pairs]
            case torch.Tensor():
                flat = value.detach().to_dense().cpu().resolve_conj().flatten()
                raw = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
                return [value.dtype, tuple(value.shape), raw.numpy()]
            case np.ndarray() if not value.dtype.hasobject:
                self._note(value.dtype.str, value.shape)
                self.values.update(value.tobytes())
                return []
            case list():
                return [tuple(value)]
            case set() | frozenset():
                return [tuple(sorted(value, key=repr))]
            case Mapping():
                return [tuple(value.items())]
            case types.FunctionType():
                return self._function_parts(value)
            case types.MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case types.ModuleType():
                return self._module_parts(value)
            case type():
                return self._class_parts(value)
        return _state(value)

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        self._note(function.__qualname__)
        parts = [function.__defaults__, function.__kwdefaults__, *_cell_values(function)]
        if not is_user_file(function.__code__.co_filename):
            return [*parts, sys.modules.get(function.__module__)]
        self._add_file(function.__globals__.get("__file__"))
        for code in _nested(function.__code__):
            constants = [c for c in code.co_consts if not isinstance(c, types.CodeType)]
            constants = [sorted(c, key=repr) if isinstance(c, frozenset) else c for c in constants]
            self.code.add(hashlib.sha256(code.co_code + repr((code.co_names, constants)).encode()).digest())
            self._note(code.co_code, code.co_names, constants)  # also in order: two arms may swap functions
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    parts.append(function.__globals__.get(instruction.argval))
                elif instruction.opname == "IMPORT_NAME" and instruction.argval:
                    self._add_unimported(instruction.argval.partition(".")[0])
        return parts

    def _module_parts(self, module: types.ModuleType) -> list[Any]:
        file = vars(module).get("__file__")
        if file is None or not Path(file).is_absolute() or not is_user_file(file):
            package = sys.modules.get(module.__name__.partition(".")[0])
            return [module.__name__, str(getattr(package, "__version__", ""))]
        self._add_file(file)
        return [value for name, value in vars(module).items() if not name.startswith("__")]

    def _class_parts(self, cls: type) -> list[Any]:
        self._note(cls.__qualname__)
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if (
            cls.__module__ != "__main__"
            and cls.__module__ in sys.modules
            and not (file and is_user_file(file))
        ):
            return [sys.modules[cls.__module__]]
        self._add_file(file)
        return [cls.__bases__, *(item for item in vars(cls).items() if item[0] not in _CLASS_CACHES)]

    def _add_file(self, file: str | None) -> None:
        if file is not None and Path(file).is_file():
            self.code.add(hashlib.sha256(Path(file).read_bytes()).digest())

    def _add_unimported(self, name: str) -> None:
        """The files of a user's module that a function imports only when it runs."""
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:
            return
        if spec is not None and spec.has_location and spec.origin and is_user_file(spec.origin):
            self._add_file(spec.origin)
            for folder in spec.submodule_search_locations or ():
                for path in Path(folder).rglob("*.py"):
                    self._add_file(str(path))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _cell_values(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None


def _state(value: Any) -> list[Any]:
    """What would rebuild any other object. An open file or a lock has nothing of the kind."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(recipe, str):  # known by name, as a built-in or a function behind a cache is
        return [recipe, getattr(value, "__wrapped__", None)]
    return [tuple(part) if isinstance(part, Iterator) else part for part in recipe]
