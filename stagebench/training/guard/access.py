"""Reads and writes Python objects through the built-in types alone, so that none of their own code runs."""

import contextlib
import functools
import itertools
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

PLAIN = frozenset({int, float, bool, complex, str, bytes, type(None)})
ABSENT = object()
class_dict = vars(type)["__dict__"].__get__
bases_of = vars(type)["__mro__"].__get__

Contents = tuple[tuple[Any, ...], tuple[Any, ...]]  # keys, if there are any, and values


class Access(NamedTuple):
    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], None] | None = None  # None for what cannot change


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


def _read_names(target: Any) -> Contents:
    namespace, names = target
    return names, tuple(map(namespace.get, names, itertools.repeat(ABSENT)))


def _write_names(target: Any, contents: Contents) -> None:
    for name, value in zip(*contents, strict=True):
        target[0].pop(name, None) if value is ABSENT else target[0].update({name: value})


def _write_class(target: Any, contents: Contents) -> None:
    cls = target[0]
    for name, value in zip(*contents, strict=True):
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


def _slots(value: Any) -> list[tuple[str, Any, Any]]:
    cls: Any = type(value)
    return [(name, slot, value) for name, slot in slots_of(cls)]


def _cells(function: Any) -> list[tuple[str, Any, Any]]:
    pairs = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return [(name, vars(types.CellType)["cell_contents"], cell) for name, cell in pairs]


@functools.lru_cache(maxsize=4096)
def slots_of(cls: type) -> tuple[tuple[str, Any], ...]:
    tables = [table for table in map(class_dict, bases_of(cls)) if "__slots__" in table]
    return tuple(
        item for table in tables for item in table.items() if type(item[1]) is types.MemberDescriptorType
    )


MAPPING = _mapping(dict)
FIXED = _collection(tuple)
CONTAINERS = {  # subclasses before their bases
    OrderedDict: _mapping(OrderedDict),
    dict: MAPPING,
    list: _collection(list, list.extend),
    set: _collection(set, set.update),
    deque: _collection(deque, deque.extend),
    bytearray: _collection(bytearray, bytearray.extend),
    tuple: FIXED,
    frozenset: _collection(frozenset),
}
GLOBALS = Access(_read_names, _write_names)  # on (a module's dict, names)
CLASS = Access(lambda target: _read_names((class_dict(target[0]), target[1])), _write_class)  # (class, names)
CELLS = _through(_cells)
SLOTS = _through(_slots)


def namespace(module: Any) -> dict[str, Any]:
    """Some packages answer any attribute lookup, or import something to answer it."""
    return attributes_of(module) or {}


def attributes_of(value: Any) -> dict[str, Any] | None:
    cls: Any = type(value)
    getter = _dict_getter(cls)
    found = getter and getter(value)
    return found if type(found) is dict else None


@functools.lru_cache(maxsize=4096)
def _dict_getter(cls: type) -> Any:
    if issubclass(cls, threading.local):
        return lambda value: threading.local.__getattribute__(value, "__dict__")
    descriptors = (class_dict(base).get("__dict__") for base in bases_of(cls))
    built_in = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((each.__get__ for each in descriptors if type(each) in built_in), None)


def signed(value: Any) -> Any:
    """For comparing, since 0.0 equals -0.0."""
    return float.hex(value) if isinstance(value, float) else value
