"""A run's recorded update: a tape for each branch of its Python, and a table of numbers by step."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stagebench.training.state import RunState
from stagebench.training.updates.attempt import Attempt, attempt
from stagebench.training.updates.numbers import Formula
from stagebench.training.updates.places import CLOCKS, Layout, Places, Relearn
from stagebench.training.updates.tape import Tape, Unrecordable

_TABLE_ENTRIES = 1 << 18
_TABLES_KEPT = 256
_RECORDINGS_KEPT = 64
_MOST_RELEARNINGS = 6


class Table(NamedTuple):
    """For the steps that some tape serves, from the first that was asked for."""

    choices: np.ndarray  # [steps]: which tape
    numbers: np.ndarray  # [steps, columns]
    cells: list[Any]  # after the last step
    last_taken: dict[int, list[Any]]  # by tape: the step, the lr factor and the cells, before its last step


class _Recorded(NamedTuple):
    """A run's update, just after one of its recordings."""

    found: Attempt
    tapes: list[Tape]
    formulas: tuple[Formula, ...]
    layout: Layout


# By all that was known before a recording: the code that it ran, and its result by what that code can name.
Recordings = dict[Hashable, tuple[list[Any], dict[Hashable, _Recorded]]]


class RecordedUpdate:
    def __init__(self, state: RunState, trained: list[Tensor]) -> None:
        """`trained` are the parameters that get a gradient."""
        self.tapes: list[Tape] = []
        self.rebinds = False
        self.trained = trained
        self.formulas: tuple[Formula, ...] = ()
        self.last_taken: dict[Formula, list[Any]] = {}
        self.bound: Any = None  # what an engine keeps for these tapes
        self._latest: Any = None, None  # a table, which holds until the user's code has run
        self._state, self._roots = state, _roots(state)
        self.places = Places(self._roots, state.hook and state.hook.handle, state.model)

    def change(self) -> str:
        """Names something that has changed, if the tapes no longer stand for the user's code."""
        roots, self._latest = _roots(self._state), (None, None)
        same = len(roots) == len(self._roots) and all(map(operator.is_, roots, self._roots))
        return self.places.change() if same else "the hook"

    def record(
        self, factor: float, loss_change: Callable[[], str], loss: Hashable, known: Recordings
    ) -> Attempt:
        """Adds the branch that the next step takes. Raises Unsupported.

        A recording reads no tensor's values, so it serves every run whose Python state is alike, as is its
        `loss`'s outline.
        """
        self.bound = None
        places, reach, key = self.places, self.places.reach, (loss, factor, *self._circumstances())
        codes, results = known.get(key, ([], {}))
        for code, module in codes[len(reach.entered) :]:
            reach.enter(code, module)
        recorded = results.get(self._outline()) if codes and not reach.has_cache else None
        if recorded and places.adopt(recorded.layout):
            found, self.tapes, self.formulas = recorded.found, [*recorded.tapes], recorded.formulas
        else:
            found = self._record(factor, loss_change)
            if len(known) + len(results) >= _RECORDINGS_KEPT:
                known.clear()
                results.clear()
            results[self._outline()] = _Recorded(found, [*self.tapes], self.formulas, places.layout())
            known[key] = [*reach.entered], results
        self.rebinds |= found.rebinds
        return found

    def _outline(self) -> Hashable:
        """A hook can read the seed from its handle, where no holder shows it."""
        return self.places.outline(), "seed" in self.places.reach.seen.names and self._state.seed

    def _circumstances(self) -> tuple[Hashable, ...]:
        """What a recording can depend on, before any of its code has been seen."""
        state, places, trained = self._state, self.places, set(map(id, self.trained))
        timetable = (state.schedulers and state.schedulers.timetable) or {}
        return (
            places.outline(),
            *(state.step, state.steps, state.needs, state.schedulers and state.schedulers.interval),
            tuple([(at, repr(column)) for at, column in timetable.items()]),
            tuple([id(each) in trained for each in places.tensors[: places.parameters]]),
            tuple([number for _, number in places.read()]),
            *(self.formulas, *self.tapes),
        )

    def _record(self, factor: float, loss_change: Callable[[], str]) -> Attempt:
        try:
            for _ in range(_MOST_RELEARNINGS):
                try:
                    found = attempt(self._state, self.places, self.trained, factor, loss_change)
                except Relearn:
                    self.tapes, self.formulas, self.last_taken = [], (), {}
                    continue
                self.tapes.append(shared(found.tape))
                self.formulas += (shared(found.formula),)
                return found
            raise Unrecordable("it keeps changing other numbers", "")
        except Unrecordable as unrecordable:
            raise unrecordable.refusal from None

    def forget_latest(self) -> None:
        self.tapes, self.formulas, self.bound = self.tapes[:-1], self.formulas[:-1], None

    def table(self, lr_factors: np.ndarray) -> Table:
        """From the run's next step on, as far as the recorded branches go."""
        key = self.formulas, self._state.step, np.asarray(lr_factors, np.float64).tobytes()
        if key != self._latest[0]:
            self._latest = key, tabulated(*key, *[number for _, number in self.places.read()])
        return self._latest[1]

    @property
    def latest(self) -> Table | None:
        """The table that was last asked for, if it still holds and serves any step."""
        key, table = self._latest
        return table if key and key[0] == self.formulas and len(table.choices) else None

    def advance(self, lr_factors: np.ndarray, losses: np.ndarray) -> None:
        """Brings the user's numbers up to date, after an engine has taken steps with these losses."""
        table = self.table(lr_factors[: np.isfinite(losses).sum()])
        self.places.write(zip(self.places.cells, table.cells, strict=True))
        self.last_taken |= {self.formulas[choice]: cells for choice, cells in table.last_taken.items()}

    def rewind(self, formula: Formula) -> float:
        """Sets the numbers back to the last step that took this branch. Returns that step's lr factor."""
        self._state.step, factor, *numbers = self.last_taken[formula]
        self.places.write(zip(self.places.cells, numbers, strict=False))  # a later branch may add cells
        return factor


def _roots(state: RunState) -> list[Any]:
    hook = [] if state.hook is None else [state.hook.function, *state.hook.keywords.values()]
    hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    schedulers = state.schedulers.members if state.schedulers and state.schedulers.timetable is None else []
    return [state.model, state.clip, *state.own_optimizers, *schedulers, *hook, *hooks]


@functools.lru_cache(maxsize=64)
def shared(recording: Any) -> Any:
    """The first that was equal to it, so that runs compare theirs by identity."""
    return recording


@functools.lru_cache(maxsize=_TABLES_KEPT, typed=True)
def tabulated(formulas: tuple[Formula, ...], first: int, lr_factors: bytes, *numbers: Any) -> Table:
    """The numbers do not depend on the seed, so a config's runs share the work."""
    width = max([1, *(len(formula.columns) for formula in formulas)])
    cells, choices, rows, last_taken = [0, 0.0, *numbers], [], [], {}
    for step, factor in enumerate(np.frombuffer(lr_factors)[: _TABLE_ENTRIES // width].tolist(), first):
        cells[:CLOCKS] = step, factor
        before = cells.copy()
        for choice, formula in enumerate(formulas):
            if (row := formula.apply(cells)) is not None:
                choices.append(choice)
                last_taken[choice] = before
                rows.append(row + [0.0] * (width - len(row)))
                break
        else:
            break
    by_step = np.array(rows, np.float64).reshape(-1, width)
    return Table(np.array(choices, np.int64), by_step, cells[CLOCKS:], last_taken)
