"""Finds the few holders that may have changed, in a few passes of C over all of them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagebench.training.guard.access import ABSENT, CLASS, GLOBALS, MAPPING, Access, class_dict

_flat = itertools.chain.from_iterable


class Holder(NamedTuple):
    """One object's contents when it was reached."""

    owner: Any  # the object that a message names
    target: Any  # what `access` works on
    access: Access
    keys: tuple[Any, ...]
    values: tuple[Any, ...]

    def is_unchanged(self) -> bool:
        """Whether it holds the very same objects."""
        keys, values = self.access.read(self.target)
        return len(values) == len(self.values) and all(
            map(operator.is_, keys + values, self.keys + self.values)
        )


class Sweep:
    def __init__(self, holders: Sequence[Holder]) -> None:
        self.size = len(holders)
        self._writable = [(index, each) for index, each in enumerate(holders) if each.access.write]
        dicts = [(index, each) for index, each in self._writable if each.access is MAPPING]
        named = [(index, each) for index, each in self._writable if each.access in (GLOBALS, CLASS)]
        self._others = [pair for pair in self._writable if pair[1].access not in (MAPPING, GLOBALS, CLASS)]
        self._dicts = [each.target for _, each in dicts]
        self._lengths = [len(each.keys) for _, each in dicts]
        self._lookups = [
            (class_dict(each.target[0]) if each.access is CLASS else each.target[0]).get
            for _, each in named
            for _ in each.keys
        ]
        self._names = [name for _, each in named for name in each.keys]
        # The keys of the dicts, their values, and the values that are looked up by name.
        self._noted = [
            *_flat(each.keys for _, each in dicts),
            *_flat(each.values for _, each in dicts + named),
        ]
        self._owners = [index for index, each in dicts + dicts + named for _ in each.keys]

    def touched(self) -> list[int]:
        """The holders that no longer hold the very same objects, in order."""
        if list(map(dict.__len__, self._dicts)) != self._lengths:
            return [index for index, each in self._writable if not each.is_unchanged()]
        now = itertools.chain(
            _flat(map(dict.keys, self._dicts)),
            _flat(map(dict.values, self._dicts)),
            map(operator.call, self._lookups, self._names, itertools.repeat(ABSENT)),
        )
        found = set(itertools.compress(self._owners, map(operator.is_not, now, self._noted)))
        return sorted(found.union([index for index, each in self._others if not each.is_unchanged()]))
