"""Decides when a run's update is recorded, whether an engine may take the result, and when to give up."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from stagebench.training.checks.checkpoint import Checkpoint
from stagebench.training.checks.conditions import Departure
from stagebench.training.engines import eager
from stagebench.training.engines.protocol import Mismatch
from stagebench.training.executor import Executor
from stagebench.training.guard import objects
from stagebench.training.guard.values import storage_of
from stagebench.training.run import RunState
from stagebench.training.select_engine import FastEngine
from stagebench.training.updates.places import CLOCKS
from stagebench.training.updates.record import Recording
from stagebench.training.updates.recorded import RecordedUpdate
from stagebench.training.updates.recorder import Real
from stagebench_kernels.compiler.trace.measured import Reading
from stagebench_kernels.errors import InputError, Unsupported

_FAILURES_IN_A_ROW = 3
_FREE_ATTEMPTS = 12
_STEPS_PER_ATTEMPT = 16  # beyond the free ones; an attempt takes about as long as that many plain steps
_MOST_TAPES = 12  # at a time


class Attempts:
    """Of one run. Nothing here depends on another run, or the same step could be plain or not by chance."""

    def __init__(self, state: RunState, executor: Executor) -> None:
        self.given_up = False
        self._state, self._executor = state, executor
        self._count = 0
        self._failures = 0  # in a row
        self._cause: Unsupported | None = None  # why a step last needed Python, or another tape
        self._reading = Reading()
        self._reads_at = ""  # the line at which it first reads a tensor's value
        self._renewed: set[Any] | None = None  # the places that a plain step of this stage gives new tensors

    def begin_stage(self) -> None:
        """A procedure may have kept a tensor that the update replaces, and that a tape would write to."""
        self._renewed = set()
        if self._state.update and self._state.update.rebinds:
            self._state.update = None

    def leave_path(self) -> None:
        """The update has met an error, or a condition with another answer. It is recorded again."""
        self._state.update = None
        self._cause = Unsupported("its path depends on a tensor's value, and keeps changing", self._reads_at)

    def steps_recorded(self, fast: FastEngine, factors: np.ndarray) -> int:
        """How many of the next steps `state.update` serves; with none, the next one is plain.

        Raises Unsupported where further attempts would not pay.
        """
        state = self._state
        if not state.step or state.needs_unknown:  # the first step creates the optimiser's state
            return 0
        if state.update is not None and (name := state.update.change()):
            state.update, self._cause = None, self._cause or Unsupported(f"`{name}` keeps changing")
        if state.update is not None and (steps := len(state.update.table(factors).choices)):
            return steps
        self._count += 1
        if self._count > _FREE_ATTEMPTS + state.step // _STEPS_PER_ATTEMPT:
            raise self._give_up(self._cause or Unsupported("it takes another branch at most steps"))
        if state.update is not None and len(state.update.tapes) >= _MOST_TAPES:
            state.update = None
        try:
            self._record(fast, float(factors[0]))
        except Unsupported as refusal:
            self._failures, self._cause = self._failures + 1, Unsupported(*refusal.args)
            if self._failures >= _FAILURES_IN_A_ROW:
                raise self._give_up(refusal) from None
        else:
            self._failures = 0
        fast.audit.forget_checkpoint()
        if state.update is None or not state.update.tapes:
            state.update = None
            return 0
        return len(state.update.table(factors).choices)

    def _record(self, fast: FastEngine, factor: float) -> None:
        state = self._state
        update = state.update = state.update or RecordedUpdate(
            state, fast.engine.differentiated(state), self._reading
        )
        found = update.record(factor, fast.snapshot.change, functools.cache(lambda: self._real(fast)))
        self._reads_at = found.reads.where if found.reads else ""
        if found.pinned is not None:
            self._cause = Unsupported("Python needs the value of a number that changes by step", found.pinned)
        if self._renewed is not None and not found.rebinds <= self._renewed:
            self._renewed |= found.rebinds
            update.forget_latest()
            return
        try:
            if found.reads and fast.engine.name != "native":
                raise found.reads
            self._check_writes(update, found, fast)
            fast.engine.admit_tape(state, update.tapes[-1])
            fast.audit.before_update(factor)
        except Departure:
            update.forget_latest()
            raise Unsupported("its audit met a step that leaves the plan's path") from None
        except (Unsupported, Mismatch, InputError) as error:
            update.forget_latest()
            raise error if isinstance(error, Unsupported) else Unsupported(str(error)) from None

    def _real(self, fast: FastEngine) -> Real:
        state = self._state
        try:
            with Checkpoint(state), self._executor.without_waiting():
                state.model.zero_grad()
                loss = (fast.engine.backward if fast.engine.name == "native" else eager.backward)(state, 0)
                return Real(loss, {id(each): each.grad for each in state.model.parameters()})
        except (Departure, InputError):
            raise Unsupported("it met a step that leaves the plan's path") from None
        finally:
            state.model.zero_grad()

    def _check_writes(self, update: RecordedUpdate, found: Recording, fast: FastEngine) -> None:
        """A tape's writes must reach neither the loss's constants nor a NumPy array, nor another run."""
        places, snapshot, shared = update.places, update.places.snapshot, self._executor.shared
        cells = [places.cells[cell - CLOCKS] for cell, _ in found.formula.writes]
        written = [places.tensors[at] for at in found.tape.written] + [
            x for x in cells if isinstance(x, Tensor)
        ]
        written += update.fusion.state if update.fusion else []
        constants = set(map(storage_of, (*fast.snapshot.constants(), *self._state.data)))
        for tensor in written:
            if storage_of(tensor) in constants:
                raise Unsupported(
                    f"it changes `{snapshot.name_of(tensor)}`, which the loss takes for a constant"
                )
            if storage_of(tensor) in shared.storages:
                self._executor.go_alone(snapshot.name_of(tensor))
        if name := snapshot.array_on(written) or fast.snapshot.array_on(written):
            raise Unsupported(f"the NumPy array `{name}` shares the memory of a tensor that it changes")
        for at in places.changing:
            holder = snapshot.holders[at.holder]
            if holder.access in (objects.GLOBALS, objects.CLASS) or id(holder.owner) in shared.objects:
                self._executor.go_alone(places.name_of(at))

    def _give_up(self, cause: Unsupported) -> Unsupported:
        self._state.update, self.given_up = None, True
        return Unsupported(f"the update cannot be recorded, as {cause.reason}", cause.where)
