"""Works a scheduler's rates out before training, where nothing that training does can change or see them."""

import hashlib
import warnings
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from stagebench.training import streams
from stagebench.training.guard.access import CELLS, bases_of, class_dict
from stagebench.training.guard.outline import outline_of
from stagebench.training.guard.reach import Foreseen, is_library_class
from stagebench.training.guard.snapshot import holds, is_same
from stagebench.training.needs import is_stock
from stagebench.training.optimizers import as_builtin
from stagebench.training.rates import Column, Schedulers, Setting, Timetable
from stagebench.training.recipe import Recipe
from stagebench.training.state import RunState
from stagebench.training.succession import is_plain
from stagebench.training.updates.numbers import is_number
from stagebench.user_code import PACKAGE, USER
from stagebench_kernels.errors import InputError

_TIMETABLES_KEPT = 64


class _Course(Foreseen):
    """All that the schedulers keep and name, short of their optimisers."""

    def __init__(self, schedulers: Schedulers) -> None:
        self._ends = set(map(id, schedulers.optimizers))
        super().__init__(schedulers.members, (USER, PACKAGE))
        # What the user's code brings along, as against the schedulers' own attributes.
        self.outside = [each for each in self.holders if not _is_scheduler(type(each.owner))]

    @property
    def names_optimizer(self) -> bool:
        """Whether the user's code can read an optimiser, whose contents are left out."""
        held = (id(value) for each in self.outside for value in each.values)
        items = (item for each in self.holders for item in zip(each.keys, each.values, strict=False))
        attributes = {key for key, value in items if id(value) in self._ends}
        return self.may_name(attributes) or not self._ends.isdisjoint(held)

    def _follow(self, values: Iterable[Any]) -> None:
        super()._follow([value for value in values if id(value) not in self._ends])

    def _visit_class(self, cls: type) -> None:
        super()._visit_class(cls)
        # The trainer and PyTorch call a scheduler's methods, so no code in sight need name them.
        for base in bases_of(cls) if _is_scheduler(cls) else ():
            self._follow(() if is_library_class(base) else class_dict(base).values())


def _is_scheduler(cls: type) -> bool:
    return any("step" in class_dict(base) for base in bases_of(cls))


class Lookahead:
    """Runs whose schedulers are alike share a timetable, so a config's are stepped only once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Timetable | None] = {}

    def apply(self, recipe: Recipe, state: RunState) -> None:
        """A stock optimiser whose rates keep their proportions becomes the built-in one, with factors."""
        schedulers: Schedulers = state.schedulers
        course = _Course(schedulers)
        if not _is_fixed(course, schedulers) or _is_exposed(course, recipe, state):
            return
        settings = [repr(_settings(group)) for group in schedulers.groups]
        arrays = [hashlib.sha1(each.tobytes()).digest() for each in course.arrays]
        key = outline_of(course), *arrays, *settings, schedulers.interval, state.steps
        if key not in self._known:
            if len(self._known) >= _TIMETABLES_KEPT:
                self._known.clear()
            self._known[key] = _timetable(course, schedulers, state)
        timetable = schedulers.timetable = self._known[key]
        if timetable is not None and not recipe.intervenes:
            _fuse(timetable, state)


def _is_fixed(course: _Course, schedulers: Schedulers) -> bool:
    """Whether the rates depend on the step alone."""
    tensors = any(isinstance(each, Tensor) for each in course.arrays)
    if course.opaque or course.generators or course.seen.rebinds or tensors:
        return False
    return not course.names_optimizer or (
        is_stock(schedulers.optimizers)
        and not course.may_name({"state", "params"})
        # A tensor or a list could be changed in place.
        and all(is_plain(value) for group in schedulers.groups for value in _settings(group).values())
    )


def _is_exposed(course: _Course, recipe: Recipe, state: RunState) -> bool:
    """Whether the user's other code can see the schedulers, or change what they read."""
    parts = [*state.schedulers.members, *state.own_optimizers, *state.schedulers.groups]
    kept = Foreseen((state.model, recipe.optimizer))
    # Only code of the user's own can tie a scheduler to the model, an optimiser or a grid's value.
    calls = [each.forward for each in state.model.modules()] + [each.step for each in state.own_optimizers]
    roots = recipe.loss, recipe.after_step, recipe.procedure, state.loss.keywords
    others = Foreseen((*roots, *(calls if course.seen.codes else ())))
    writable = [each for each in others.holders if each.access.write and each.access is not CELLS]
    mutable = [each.owner for each in writable] + others.arrays
    return (
        kept.has_any(parts)
        or course.has_any(mutable)
        or not others.seen.stored.isdisjoint(
            name for _, names in course.seen.globals.values() for name in names
        )
        or not set(map(id, others.empty)).isdisjoint(map(id, course.empty))
        or others.seen.rebinds
    )


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _timetable(course: _Course, schedulers: Schedulers, state: RunState) -> Timetable | None:
    """Steps the schedulers to the budget's end, and takes that back."""
    groups, generators = schedulers.groups, streams.capture(state.device)
    rows, arrays = [list(map(dict, groups))], [(each, each.copy()) for each in course.arrays]
    try:
        with warnings.catch_warnings(action="ignore"):
            for step in range(state.steps):
                schedulers.step(step + 1)
                rows.append(list(map(dict, groups)))
        kept = all(each.is_unchanged() for each in course.outside) and all(holds(*each) for each in arrays)
        if generators.moved_on() or any(course.empty) or not kept:  # such as a log of the rates
            return None
    except InputError:  # it comes again if the run gets that far
        return None
    finally:
        generators.restore()
        course.restore()
        for array, values in arrays:
            if not holds(array, values):
                array[...] = values
        for group, settings in zip(groups, rows[0], strict=True):
            group.clear()
            group.update(settings)
    timetable = {}
    for index, group in enumerate(groups):
        if any(row[index].keys() != group.keys() for row in rows):
            return None
        for key, first in _settings(group).items():
            for item in range(len(first)) if type(first) is tuple else [None]:
                values = [(at := Setting(index, key, item)).get(row) for row in rows]
                if not all(is_same(each, values[0]) for each in values):
                    if not all(map(is_number, values)):
                        return None
                    timetable[at] = Column(values)
    return timetable


def _fuse(timetable: Timetable, state: RunState) -> None:
    groups = state.schedulers.groups
    if any(at.key != "lr" for at in timetable):
        return
    rates = np.array([np.full(state.steps + 1, group["lr"], np.float64) for group in groups])
    for at, column in timetable.items():
        rates[at.group] = column.values
    peaks = rates.max(axis=1)
    factors = rates[peaks.argmax()] / (peaks.max() or 1)
    if not np.allclose(rates, np.outer(peaks, factors), rtol=1e-9, atol=0) or factors.min() < 0:
        return
    if (builtin := as_builtin(state.own_optimizers, state.model, scheduled=True)) is not None:
        peak_of = {id(p): peak for group, peak in zip(groups, peaks, strict=True) for p in group["params"]}
        for slot in builtin.slots.values():
            slot.lr = float(peak_of[id(slot.parameter)])
        state.optimizer, state.schedulers, state.lr_factors = builtin, None, factors
