"""Stand-ins for what would take a changing number's value: `float`, `int`, and a table that it indexes."""

import copy
import functools
import hashlib
import operator
import pickle
import types
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stagebench.training.guard import objects
from stagebench.training.guard.watch import Refused
from stagebench.training.updates.numbers import LOGGED, Number, is_number, logging
from stagebench.training.updates.places import Places, Position

_TABLES = (list, tuple, dict, Counter, set, frozenset)


class _Conversion(type):
    """For a class that takes the place of `float` or `int`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return logging(cls.__mro__[1])(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__mro__[1])


_CONVERSIONS = {kind.__name__: _Conversion(kind.__name__, (kind,), {}) for kind in (float, int)}


class _Frozen:
    """A copy of a table. A formula knows it by its `repr`."""

    def __init__(self, table: Any) -> None:
        self.table, self._digest = copy.copy(table), hashlib.sha1(pickle.dumps(table)).hexdigest()

    def __repr__(self) -> str:
        return self._digest

    def __getitem__(self, key: Any) -> Any:
        return self.table[key]

    def __contains__(self, key: Any) -> bool:
        return key in self.table


@contextmanager
def with_lookups(places: Places) -> Iterator[None]:
    """Puts stand-ins in the objects that the update has been seen to reach."""
    holders, swaps = places.snapshot.holders, list[tuple[Position, Any, Any]]()
    changing = {id(holders[at.holder].target) for at in places.changing}
    rows = {at._replace(item=-1) for at in places.changing}
    for number, holder in enumerate(holders):
        for offset, value in enumerate(places.values_of(number) if holder.access.write else ()):
            at, name = Position(number, offset), holder.keys[offset] if holder.keys else None
            if holder.access is objects.GLOBALS and value is objects.ABSENT and name in _CONVERSIONS:
                swaps.append((at, value, _CONVERSIONS[name]))
            elif type(value) is type(len) and value in LOGGED:  # imported from `math` by name
                swaps.append((at, value, LOGGED[value]))
            elif at not in rows and id(table := _table_in(value)) not in changing and _has_numbers(table):
                logged = _logged_table(table)
                swaps.append((at, value, logged if table is value else logged.__getitem__))
    places.write([(at, stand_in) for at, _, stand_in in swaps])
    try:
        yield
    finally:
        kept = [
            (at, value, new) for at, value, new in swaps if any(x is new for x in places.values_of(at.holder))
        ]
        places.write([(at, value) for at, value, _ in kept])
    if any(type(old) in (list, dict, Counter, set) and old != new for _, old, new in swaps):
        raise Refused("it changes a table of numbers")


def _table_in(value: Any) -> Any:
    """A table's own `__getitem__` may serve as a function."""
    is_method = type(value) in (types.MethodWrapperType, types.BuiltinMethodType)
    return value.__self__ if is_method and value.__name__ == "__getitem__" else value


def _has_numbers(table: Any) -> bool:
    """A dict has them as its keys."""
    if type(table) is np.ndarray:
        return table.ndim == 1 and table.size > 0 and is_number(table[0])
    if type(table) in (dict, Counter) and not objects.PLAIN.issuperset(map(type, table.values())):
        return False
    return type(table) in _TABLES and len(table) > 0 and all(map(is_number, table))


def _logged_table(table: Any) -> Any:
    frozen, base = functools.cache(lambda: _Frozen(table)), type(table)

    def lookup(function: Any) -> Any:
        def method(self: Any, key: Any) -> Any:
            if type(key) is Number:
                return key._log.result(function, frozen(), key)
            return function(table, key)

        return method

    kind = type(
        base.__name__,
        (base,),
        {"__getitem__": lookup(operator.getitem), "__contains__": lookup(operator.contains)},
    )
    return table.view(kind) if base is np.ndarray else kind(table)
