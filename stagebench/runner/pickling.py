"""Pickles the user's code by value, so that it does in another process what it does in this one.

cloudpickle alone would part a function from its module: after `train.LR = 0.1`, `train.main()` would still
see the old rate. Here each of the user's modules gets one stand-in, whose namespace its functions share.
"""

import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import io
import marshal
import mmap
import os
import pickle
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from stagebench.runner.saving.inputs import user_modules
from stagebench.training.interface import namespace, nested_code

_LOOKUPS = {"globals", "eval", "exec"}  # by which code reaches globals that it does not name
_CACHED = type(functools.cache(print))
_SMALL_BYTES = 1 << 16

_stand_ins: dict[tuple[str, str | None], types.ModuleType] = {}  # by name and file


class Pickled(NamedTuple):
    """Arrays and tensors stay outside the stream, so that they are not copied, and can be mapped."""

    stream: Any
    buffers: list[Any]


def pickled(value: Any, shares_files: bool = False) -> Pickled:
    """With `shares_files`, the reader is on this machine. A global that no code names need not pickle."""
    modules, left_out = own_modules(), dict[tuple[str, str], Exception]()
    with _by_value(modules):
        while True:
            pickler = _Pickler(modules, shares_files)
            pickler.dump(value)
            while pickler.wanted:
                if (wanted := pickler.wanted.popleft()) in left_out:
                    continue
                module, name = modules[wanted[0]], wanted[1]
                try:
                    pickler.dump((_Namespace(module), name, vars(module)[name]))
                except Exception as error:  # it leaves the stream unusable
                    left_out[wanted] = error
                    break
            else:
                break
    for (_, name), failure in left_out.items():
        if name in pickler.names:
            raise failure
    return Pickled(pickler.file.getvalue(), [buffer.raw() for buffer in pickler.buffers])


def unpickled(data: Pickled, apart: bool = False) -> Any:
    """Arrays and tensors use the buffers' memory. What is `apart` shares no globals with earlier values."""
    if apart:
        _stand_ins.clear()
    file = io.BytesIO(data.stream)
    unpickler = pickle.Unpickler(file, buffers=data.buffers)
    value = unpickler.load()
    with contextlib.suppress(EOFError):
        while True:
            scope, name, global_value = unpickler.load()
            scope[name] = global_value
    return value


def own_modules() -> dict[str, types.ModuleType]:
    modules = [sys.modules[name] for name in (*user_modules(), "__main__") if name in sys.modules]
    return {each.__name__: each for each in modules if sys.modules.get(each.__name__) is each}


@contextlib.contextmanager
def _by_value(modules: dict[str, types.ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


class _Namespace(dict[str, Any]):
    """It is unpickled as the globals of the module's stand-in."""

    def __init__(self, module: types.ModuleType) -> None:
        self.module = module


class _Pickler(cloudpickle.Pickler):
    """A function brings the globals that it names. A module that is used as an object brings all."""

    def __init__(self, modules: dict[str, types.ModuleType], shares_files: bool) -> None:
        self.file, self.buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        super().__init__(self.file, buffer_callback=self.buffers.append)
        self.globals_ref.update({id(vars(each)): _Namespace(each) for each in modules.values()})
        self.wanted: deque[tuple[str, str]] = deque()  # the globals to send afterwards, by module and name
        self.names: set[str] = set()  # that the code uses
        self._modules, self._shares_files, self._whole = modules, shares_files, set[str]()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which messages give
            return marshal.loads, (marshal.dumps(value),)
        if kind is _Namespace:
            return _scope_of, (_lineage(value.module),)
        if kind is types.ModuleType and value in self._modules.values():
            self._want_all(value.__name__)
            return _stand_in, (_lineage(value),)
        if kind is torch.storage.TypedStorage and value._untyped_storage.device.type == "cpu":
            return _typed_storage, (value._untyped_storage, value.dtype)
        if kind is torch.UntypedStorage and value.device.type == "cpu":  # views go on sharing it
            return _storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy(),)
        if kind is np.memmap and self._shares_files and type(value.base) is mmap.mmap and value.mode == "r":
            order = "F" if np.isfortran(value) else "C"
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        if kind is types.FunctionType and id(value.__globals__) in self.globals_ref:
            self._follow(value)
        if (kind in (types.FunctionType, _CACHED) or issubclass(kind, type)) and (
            module := self._modules.get(value.__module__)
        ):
            if value is vars(module).get(value.__name__, ...):  # the user's own pickles look it up there
                self.wanted.append((module.__name__, value.__name__))
            if kind is _CACHED:
                return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _follow(self, function: types.FunctionType) -> None:
        names = {name for code in nested_code(function.__code__) for name in code.co_names}
        self.names |= names
        own = function.__globals__.get("__name__")
        # `eval` is also a model's method, so only the built-in counts.
        if own in self._modules and names & _LOOKUPS and _loaded_globals(function) & _LOOKUPS:
            self._want_all(own)
        for name in names & self._modules.keys():  # it imports that, perhaps
            self._want_all(name)

    def _want_all(self, module: str) -> None:
        if module not in self._whole:
            self._whole.add(module)
            self.wanted += [(module, name) for name in vars(self._modules[module]) if name[:2] != "__"]


def _loaded_globals(function: types.FunctionType) -> set[str]:
    steps = (step for code in nested_code(function.__code__) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


class _Identity(NamedTuple):
    name: str
    file: str | None
    folders: list[str] | None  # of a package
    is_importable: bool  # unlike a script, a notebook or a study's file


def _lineage(module: types.ModuleType) -> list[_Identity]:
    """The packages above the module, from the top, and the module."""
    parts, lineage = module.__name__.split("."), []
    for name in (".".join(parts[: depth + 1]) for depth in range(len(parts))):
        scope = namespace(sys.modules.get(name))
        folders = list(scope["__path__"]) if "__path__" in scope else None
        is_importable = bool(scope.get("__spec__")) and name != "__main__"
        lineage.append(_Identity(name, scope.get("__file__"), folders, is_importable))
    return lineage


def _stand_in(lineage: list[_Identity]) -> types.ModuleType:
    parent = None
    for name, file, folders, is_importable in lineage:
        if (module := _stand_ins.get((name, file))) is None:
            module = _stand_ins[name, file] = types.ModuleType(name)
            if file is not None:
                module.__file__ = file
            if folders is not None:
                module.__path__ = folders
            if is_importable:
                module.__spec__ = importlib.machinery.ModuleSpec(name, None, origin=file)
                module.__spec__.submodule_search_locations = folders
                module.__package__ = module.__spec__.parent
            if is_importable and file is not None:
                vars(module)["__getattr__"] = functools.partial(_from_file, name, file)
        sys.modules[name] = module
        if parent is not None:
            vars(parent).setdefault(name.rpartition(".")[2], module)
        parent = module
    assert parent is not None
    return parent


def _scope_of(lineage: list[_Identity]) -> dict[str, Any]:
    return vars(_stand_in(lineage))


def _from_file(module: str, file: str, name: str) -> Any:
    """A module that is imported only later may ask a stand-in for what did not travel."""
    if name.startswith("__") or not os.path.isfile(file):
        raise AttributeError(name)
    return getattr(_imported_afresh(module, file), name)


@functools.cache
def _imported_afresh(name: str, file: str) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _storage(values: np.ndarray) -> torch.UntypedStorage:
    """A small one gets memory of its own, which can be resized."""
    storage = torch.from_numpy(values).untyped_storage()
    return storage.clone() if len(values) < _SMALL_BYTES else storage


def _typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
