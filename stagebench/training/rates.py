"""Steps the learning-rate schedulers that the optimiser function returns."""

import hashlib
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagebench.training.mistakes import reported
from stagebench.training.state import groups_of
from stagebench.training.updates.numbers import Number
from stagebench.training.updates.tape import Unrecordable


class Column:
    """One setting before each step, and after the last. A formula knows it by its `repr`."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self._digest = hashlib.sha1(np.array(values, np.float64).tobytes()).hexdigest()

    def __repr__(self) -> str:
        return self._digest

    def __deepcopy__(self, memo: Any) -> "Column":
        return self

    def __getitem__(self, step: Any) -> Any:
        return step.log.apply(operator.getitem, self, step) if type(step) is Number else self.values[step]


class Setting(NamedTuple):
    group: int
    key: str
    item: int | None  # within a tuple, such as `betas`

    def get(self, groups: list[dict[str, Any]]) -> Any:
        value = groups[self.group][self.key]
        return value if self.item is None else value[self.item]

    def put(self, groups: list[dict[str, Any]], value: Any) -> None:
        old, item = groups[self.group][self.key], self.item
        groups[self.group][self.key] = value if item is None else (*old[:item], value, *old[item + 1 :])


Timetable = dict[Setting, Column]  # the settings that change


@dataclass(eq=False)
class Schedulers:
    members: list[Any]
    optimizers: list[Any]
    interval: int  # the steps from one call of theirs to the next
    timetable: Timetable | None = None  # stands in for the members, which then stay at step 0

    @property
    def groups(self) -> list[dict[str, Any]]:
        return groups_of(*self.optimizers)

    def step(self, taken: Any) -> None:
        """Sets the rates that follow so many steps."""
        if self.timetable is None:
            for each in self.members if taken % self.interval == 0 else ():
                with reported(each.step):
                    each.step()
            return
        groups, columns = self.groups, self.timetable.items()
        if all(taken < len(column.values) and at.get(groups) == column[taken - 1] for at, column in columns):
            for at, column in columns:
                at.put(groups, column[taken])
            return
        # The run goes past its budget, or something else sets a rate, which a scheduler may build on.
        if type(taken) is Number:
            raise Unrecordable("it leaves its scheduler's course", "")
        now = [dict(group) for group in groups]
        for at, column in columns:
            at.put(groups, column[0])
        self.timetable = None
        self.catch_up(taken - 1)
        for group, settings in zip(groups, now, strict=True):
            group.update(settings)
        self.catch_up(taken, start=taken - 1)

    def catch_up(self, taken: int, start: int = 0) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped in between
            for step in range(start, taken):
                self.step(step + 1)
