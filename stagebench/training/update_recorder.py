"""Decides when a run's update is recorded, whether an engine may take the result, and when to give up."""

from dataclasses import dataclass

import numpy as np

from stagebench.training.admission import Admitted
from stagebench.training.conditions import Departure
from stagebench.training.recipe import Recipe
from stagebench.training.replay import Mismatch
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import RunState
from stagebench.training.updates.recorded import RecordedUpdate, Recordings
from stagebench.training.updates.sharing import Common, require_unread
from stagebench_kernels.errors import InputError, Unsupported

_FAILURES_IN_A_ROW = 3
_FREE_ATTEMPTS = 12
_STEPS_PER_ATTEMPT = 16  # beyond the free ones; an attempt takes about as long as that many plain steps
_MOST_TAPES = 12


@dataclass(eq=False)
class Attempts:
    """Of one run. Nothing here depends on another run, or the same step could be plain or not by chance."""

    earliest: int = 0  # the steps before are plain: the first creates the optimiser's state
    count: int = 0
    failures: int = 0  # in a row
    latest: Unsupported | None = None  # why a step needed Python, or another tape
    ended: bool = False


class UpdateRecorder:
    def __init__(self, recipe: Recipe, scheduler: Scheduler, known: Recordings) -> None:
        self._known = known
        self._scheduler = scheduler
        self._common = Common(recipe.optimizer, recipe.after_step, recipe.procedure)
        self._line = recipe.update_line

    def steps_recorded(
        self, state: RunState, admitted: Admitted, attempts: Attempts, factors: np.ndarray
    ) -> int:
        """How many of the next steps `state.update` serves; with none, the next one is plain.

        Raises Unsupported where further attempts would not pay.
        """
        if state.step < attempts.earliest:
            return 0
        if state.update is not None and (name := state.update.change()):
            state.update, attempts.latest = None, attempts.latest or Unsupported(f"`{name}` keeps changing")
        if state.update is not None and (steps := len(state.update.table(factors).choices)):
            return steps
        attempts.count += 1
        tapes = len(state.update.tapes) if state.update else 0
        if attempts.count > _FREE_ATTEMPTS + state.step // _STEPS_PER_ATTEMPT or tapes >= _MOST_TAPES:
            raise self._refusal(attempts.latest or Unsupported("it takes another branch at most steps"))
        try:
            self._record(state, admitted, attempts, float(factors[0]))
        except Unsupported as refusal:
            attempts.failures, attempts.latest = attempts.failures + 1, refusal
            if attempts.failures >= _FAILURES_IN_A_ROW:
                raise self._refusal(refusal) from None
            state.update = state.update if state.update and state.update.tapes else None
            return 0
        attempts.failures = 0
        return len(state.update.table(factors).choices)

    def _record(self, state: RunState, admitted: Admitted, attempts: Attempts, factor: float) -> None:
        assert admitted.snapshot is not None and admitted.replay is not None
        update = state.update = state.update or RecordedUpdate(state, admitted.engine.differentiated(state))
        found = update.record(factor, admitted.snapshot.change, admitted.outline, self._known)
        if found.pinned is not None:
            attempts.latest = Unsupported(
                "Python needs the value of a number that changes by step", found.pinned
            )
        try:
            require_unread(update.places, found, admitted.snapshot)
            if not self._scheduler.alone:
                self._common.require_unchanged(update.places, found)
            admitted.engine.admit_tape(state, update.tapes[-1])
            admitted.replay.audit_update(factor)
        except Departure:
            update.forget_latest()
            raise Unsupported("its audit met a step that leaves the plan's path") from None
        except (Unsupported, Mismatch, InputError) as error:
            update.forget_latest()
            raise error if isinstance(error, Unsupported) else Unsupported(str(error)) from None

    def _refusal(self, cause: Unsupported) -> Unsupported:
        return Unsupported(f"the update cannot be recorded, as {cause.reason}", cause.where or self._line)
