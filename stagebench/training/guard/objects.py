"""Reads and writes Python objects through the built-in types alone, so that none of their own code runs."""

import contextlib
import functools
import gc
import itertools
import pickle
import random
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

PLAIN = frozenset({int, float, bool, complex, str, bytes, type(None)})
ABSENT = object()
class_dict = vars(type)["__dict__"].__get__
bases_of = vars(type)["__mro__"].__get__

Contents = tuple[tuple[Any, ...], tuple[Any, ...]]  # keys, if there are any, and values


class Access(NamedTuple):
    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], Any] | None = None  # None for what cannot change


def _mapping(kind: Any) -> Access:
    def write(target: Any, contents: Contents) -> None:
        kind.clear(target)
        for key, value in zip(*contents, strict=True):
            kind.__setitem__(target, key, value)

    return Access(lambda target: (tuple(kind.keys(target)), tuple(kind.values(target))), write)


def _collection(kind: Any, fill: Any = None) -> Access:
    def write(target: Any, contents: Contents) -> None:
        kind.clear(target)
        fill(target, contents[1])

    return Access(lambda target: ((), tuple(kind.__iter__(target))), write if fill else None)


def _write_names(target: Any, contents: Contents) -> None:
    for name, value in zip(*contents, strict=True):
        target[0].pop(name, None) if value is ABSENT else target[0].update({name: value})


def _write_class(cls: Any, contents: Contents) -> None:
    for name, value in (dict.fromkeys(class_dict(cls), ABSENT) | dict(zip(*contents, strict=True))).items():
        if class_dict(cls).get(name, ABSENT) is not value:
            type.__delattr__(cls, name) if value is ABSENT else type.__setattr__(cls, name, value)


def _through(descriptors: Callable[[Any], list[tuple[str, Any, Any]]]) -> Access:
    """For values that may be unset, each given as its name, its descriptor and what that applies to."""

    def read(target: Any) -> Contents:
        found = {}
        for name, descriptor, subject in descriptors(target):
            found[name] = ABSENT
            with contextlib.suppress(AttributeError, ValueError):
                found[name] = descriptor.__get__(subject)
        return tuple(found), tuple(found.values())

    def write(target: Any, contents: Contents) -> None:
        saved = dict(zip(*contents, strict=True))
        for name, descriptor, subject in descriptors(target):
            descriptor.__set__(subject, saved[name])
            if saved[name] is ABSENT:
                descriptor.__delete__(subject)

    return Access(read, write)


@functools.lru_cache(maxsize=4096)
def slots_of(cls: type) -> tuple[tuple[str, Any], ...]:
    tables = [table for table in map(class_dict, bases_of(cls)) if "__slots__" in table]
    return tuple(
        item for table in tables for item in table.items() if type(item[1]) is types.MemberDescriptorType
    )


def _slots(value: Any) -> list[tuple[str, Any, Any]]:
    cls: Any = type(value)
    return [(name, slot, value) for name, slot in slots_of(cls)]


def _cells(function: Any) -> list[tuple[str, Any, Any]]:
    pairs = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return [(name, vars(types.CellType)["cell_contents"], cell) for name, cell in pairs]


def _pickled(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Access:
    return Access(lambda x: ((), (pickle.dumps(get(x)),)), lambda x, saved: put(x, pickle.loads(saved[1][0])))


def results_in(cache: Any) -> list[Any]:
    """Of an `lru_cache`. The collector lists a bounded one's as key, result, link; another has a dict."""
    parts = gc.get_referents(cache)
    links = [at for at, each in enumerate(parts) if type(each) is type and each.__name__ == "_lru_list_elem"]
    return [parts[at - 1] for at in links[:-1]] if len(links) > 1 else [*dict.values(parts[1])]


def _read_cache(target: Any) -> Contents:
    """A cache may fill. It has changed once it has lost a result, since a new one could differ."""
    held = set(map(id, results_in(target[0])))
    return (), tuple([each if id(each) in held else ABSENT for each in target[1]])


def _read_context(variable: Any) -> Contents:
    with contextlib.suppress(LookupError):
        return (), (variable.get(),)
    return (), (ABSENT,)


MAPPING = _mapping(dict)
FIXED = _collection(tuple)
PARTS = Access(lambda x: ((), tuple([y for y in gc.get_referents(x) if type(y) is not types.ModuleType])))
CONTAINERS = {
    OrderedDict: _mapping(OrderedDict),
    dict: MAPPING,
    list: _collection(list, list.extend),
    set: _collection(set, set.update),
    deque: _collection(deque, deque.extend),
    bytearray: _collection(bytearray, bytearray.extend),
    tuple: FIXED,
    frozenset: _collection(frozenset),
}
GENERATORS = {
    random.Random: _pickled(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _pickled(lambda x: x.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: _pickled(
        lambda x: x.bit_generator.state, lambda x, state: setattr(x.bit_generator, "state", state)
    ),
    torch.Generator: _pickled(
        lambda x: x.get_state().numpy(), lambda x, state: x.set_state(torch.tensor(state))
    ),
}
# The target of GLOBALS is a module's dict with some of its names, and that of CACHE a cache with its results.
GLOBALS = Access(lambda x: (x[1], tuple(map(x[0].get, x[1], itertools.repeat(ABSENT)))), _write_names)
CACHE = Access(_read_cache, lambda *_: None)
CLASS = Access(lambda cls: (tuple(class_dict(cls)), tuple(class_dict(cls).values())), _write_class)
CONTEXT = Access(_read_context, lambda x, saved: saved[1][0] is ABSENT or x.set(saved[1][0]))
ITEMS = Access(
    lambda x: ((), tuple(x.flat)), lambda x, saved: [*map(x.flat.__setitem__, range(x.size), saved[1])]
)
CELLS = _through(_cells)
SLOTS = _through(_slots)


def has_fields_in_c(cls: Any) -> bool:
    """Whether its objects hold more than their slots, their `__dict__` and their weak references."""
    pointers = len(slots_of(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return bool(cls.__itemsize__) or cls.__basicsize__ > object.__basicsize__ + 8 * pointers


def namespace(module: Any) -> dict[str, Any]:
    """Some packages answer any attribute lookup, or import something to answer it."""
    return attributes_of(module) or {}


def attributes_of(value: Any) -> dict[str, Any] | None:
    cls: Any = type(value)
    getter = _dict_getter(cls)
    found = getter and getter(value)
    return found if isinstance(found, dict) else None


@functools.lru_cache(maxsize=4096)
def _dict_getter(cls: type) -> Any:
    if issubclass(cls, threading.local):
        return lambda value: threading.local.__getattribute__(value, "__dict__")
    descriptors = (class_dict(base).get("__dict__") for base in bases_of(cls))
    built_in = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((each.__get__ for each in descriptors if type(each) in built_in), None)


def table_of(cls: type) -> dict[str, Any]:
    """The dict behind a class's read-only view, for reading alone."""
    return gc.get_referents(class_dict(cls))[0]
