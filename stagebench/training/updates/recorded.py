"""A run's recorded update: a tape for each branch of its Python, and a table of numbers by step."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stagebench.training.guard.watch import Refused, Retry
from stagebench.training.run import BuiltinOptimizer, RunState
from stagebench.training.updates.fusion import Fusion, Unfusable
from stagebench.training.updates.numbers import Formula
from stagebench.training.updates.places import CLOCKS, Places
from stagebench.training.updates.record import Recording, record
from stagebench.training.updates.recorder import NeedsValues, Real
from stagebench.training.updates.tape import Tape
from stagebench_kernels.compiler.trace.measured import Reading

_TABLE_ENTRIES = 1 << 17
_ENTRIES_KEPT = 1 << 20  # in all tables
_MOST_RETRIES = 9


class Table(NamedTuple):
    """For the steps that some tape serves, from the first that was asked for."""

    choices: np.ndarray  # [steps]: which tape
    numbers: np.ndarray  # [steps, columns]
    cells: list[Any]  # after the last step
    last_taken: dict[int, list[Any]]  # by tape: the step, the lr factor and the cells, before its last step


tables: dict[Any, Table] = {}  # by all that went into them. A config's runs have the same


class RecordedUpdate:
    def __init__(self, state: RunState, trained: list[Tensor], reading: Reading) -> None:
        """`trained` are the parameters that get a gradient. `reading` comes from earlier recordings."""
        self.tapes: list[Tape] = []
        self.formulas: tuple[Formula, ...] = ()
        self.rebinds = False
        self.last_taken: dict[Formula, list[Any]] = {}
        self.bound: Any = None  # what an engine keeps for these tapes
        self.trained, self.fusion = trained, Fusion.of(state, trained)
        self.reading = reading
        self._lookups = False  # whether recordings have needed those stand-ins
        self._latest: Any = None, None  # a table, which holds until the user's code has run
        self._state, self._roots = state, _roots(state)
        self.places = Places(self._roots, state.hook and state.hook.handle, state.model)
        self.places.snapshot.computed = state.computed

    @property
    def fused(self) -> BuiltinOptimizer | None:
        return self.fusion.optimizer if self.fusion else None

    def change(self) -> str:
        """Names something that has changed, if the tapes no longer stand for the user's code."""
        roots, self._latest = _roots(self._state), (None, None)
        same = len(roots) == len(self._roots) and all(map(operator.is_, roots, self._roots))
        return self.places.change() if same else "the hook"

    def record(self, factor: float, loss_change: Callable[[], str], real: Callable[[], Real]) -> Recording:
        """Adds the branch that the next step takes, of which `real` gives the values. Raises Unsupported."""
        self.bound = None
        try:
            found = self._record(factor, loss_change, real, self._lookups)
        except Refused as refused:
            raise refused.refusal from None
        if found.pinned is not None and not self._lookups:
            cells, fusion = self.places.cells, self.fusion
            with suppress(Refused):
                found, self._lookups = self._record(factor, loss_change, real, lookups=True), True
            if not self._lookups and (self.places.cells is not cells or self.fusion is not fusion):
                return self.record(factor, loss_change, real)
        self.tapes.append(shared(found.tape))
        self.formulas += (shared(found.formula),)
        self.rebinds |= bool(found.rebinds)
        return found

    def forget_latest(self) -> None:
        self.tapes, self.formulas, self.bound = self.tapes[:-1], self.formulas[:-1], None

    def table(self, lr_factors: np.ndarray) -> Table:
        """From the run's next step on, as far as the recorded branches go."""
        key = self.formulas, self._state.step, np.asarray(lr_factors[:_TABLE_ENTRIES], np.float64).tobytes()
        if key != self._latest[0]:
            numbers = [number for _, number in self.places.read()[: len(self.places.cells)]]
            if (whole_key := (*key, repr(numbers))) not in tables:
                if sum(each.numbers.size + len(x[2]) // 8 for x, each in tables.items()) > _ENTRIES_KEPT:
                    tables.clear()
                tables[whole_key] = _tabulated(*key, numbers)
            self._latest = key, tables[whole_key]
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
        self.places.store_measured()
        self.last_taken |= {self.formulas[choice]: cells for choice, cells in table.last_taken.items()}

    @contextmanager
    def rewound(self, formula: Formula) -> Iterator[tuple[int, float]]:
        """Inside, the numbers are those of the last step on this branch. Gives the branch and the factor."""
        now, numbers = self._state.step, self.places.read()
        self._state.step, factor, *earlier = self.last_taken[formula]
        self.places.write(zip(self.places.cells, earlier, strict=False))  # a later branch may add cells
        try:
            yield self.formulas.index(formula), factor
        finally:
            self._state.step = now
            self.places.write(numbers)

    def _record(
        self, factor: float, loss_change: Callable[[], str], real: Callable[[], Real], lookups: bool
    ) -> Recording:
        for _ in range(_MOST_RETRIES):
            try:
                return record(
                    self._state,
                    self,
                    factor,
                    loss_change,
                    lookups,
                    real() if self.reading.has_begun else None,
                )
            except NeedsValues:
                continue
            except Retry as retry:
                self.fusion = None if isinstance(retry, Unfusable) else self.fusion
                self.tapes, self.formulas, self.last_taken = [], (), {}
        raise Refused("it keeps changing other numbers", "")


def _roots(state: RunState) -> list[Any]:
    hook = [] if state.hook is None else [state.hook.function, *state.hook.keywords.values()]
    schedulers = state.schedulers.members if state.schedulers else []
    hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return [state.model, state.clip, *state.own_optimizers, *schedulers, *hook, *hooks]


@functools.lru_cache(maxsize=64)
def shared(recording: Any) -> Any:
    """The first that was equal to it, so that runs compare theirs by identity."""
    return recording


def _tabulated(formulas: tuple[Formula, ...], first: int, lr_factors: bytes, numbers: list[Any]) -> Table:
    width = max([1, *(len(formula.columns) for formula in formulas)])
    factors = np.frombuffer(lr_factors)[: _TABLE_ENTRIES // width].tolist()
    cells, choices, rows, last_taken = [0, 0.0, *numbers], [], np.zeros((len(factors), width)), {}
    for elapsed, factor in enumerate(factors):
        cells[:CLOCKS] = first + elapsed, factor
        before = cells.copy()
        for choice, formula in enumerate(formulas):
            if (row := formula.apply(cells)) is not None:
                choices.append(choice)
                last_taken[choice], rows[elapsed, : len(row)] = before, row
                break
        else:
            break
    return Table(np.array(choices, np.int64), rows[: len(choices)].copy(), cells[CLOCKS:], last_taken)
