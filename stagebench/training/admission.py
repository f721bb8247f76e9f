"""Picks the fastest engine that is right for a run's step, and says why a faster one is not."""

import itertools
import operator
import traceback
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.nn.modules import module as torch_module

from stagebench.training.engines.eager import Eager
from stagebench.training.engines.forward import Known
from stagebench.training.engines.protocol import Engine, Examined
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.trial import Unwatchable
from stagebench.training.inspection import StepProfile
from stagebench.training.needs import Learned
from stagebench.training.optimizers import as_builtin
from stagebench.training.process import full_precision, modes
from stagebench.training.recipe import Recipe
from stagebench.training.replay import Audits, Replay
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import RunState, groups_of
from stagebench.training.trial_step import Trials, Unsettled
from stagebench.training.updates.recorded import Recordings
from stagebench.user_code import definition_line, is_users_line
from stagebench_kernels.compiler.trace.recording import changed
from stagebench_kernels.errors import InputError, Unsupported

FASTEST_FIRST = ("native", "vmap", "eager")


@dataclass(eq=False)
class Findings:
    """What trials and audits have shown about one recipe. Jobs that share it try each kind of step once."""

    trials: Trials = field(default_factory=Trials)
    audits: Audits = field(default_factory=dict)
    needs: Learned = field(default_factory=dict)
    updates: Recordings = field(default_factory=dict)
    forward: Known = field(default_factory=Known)
    rates: set[float] = field(default_factory=set)  # the learning rates that its jobs have had
    mismatch: str = ""  # once an audit has failed late, no fast engine is trusted


@dataclass(frozen=True)
class Admitted:
    engine: Engine = field(default_factory=Eager)
    reasons: tuple[str, ...] = ()  # why the faster engines are not right
    until: int | None = None  # the step before which the run is admitted again
    replay: Replay | None = None
    snapshot: Snapshot | None = None  # the Python state that the engine's step stands for
    parts: tuple[Any, ...] = ()  # the run's model, loss and optimiser at that time
    modes: dict[str, object] = field(default_factory=dict)
    outline: Hashable = None  # of the snapshot

    @property
    def note(self) -> str:
        while_settling = " until the short batch has been taken" * (self.until is not None)
        return f"training on {self.engine.name}{while_settling}: {'; '.join(self.reasons)}"

    def change(self, state: RunState, thorough: bool = False) -> str:
        """Names what has changed, if a fast engine's step no longer stands for the user's code.

        Unless it is `thorough`, a large constant from outside the model is judged by its version.
        """
        if self.snapshot is None:
            return ""
        if not all(map(operator.is_, self.parts, _parts(state))):
            return "the model"
        if name := self.snapshot.change():
            return f"`{name}`"
        stale = changed(state.sources if thorough else self.snapshot.unwatched(state.sources))
        if stale or _parameter_hook(self.snapshot.parameters.values()):
            return "a tensor"
        return _changed_mode(self.modes)

    def sees_rates(self, state: RunState) -> bool:
        """Whether the engine's step may have taken an optimiser's learning rate for a constant."""
        return self.snapshot is not None and self.snapshot.reach.has_any(groups_of(*state.own_optimizers))


class Admission:
    def __init__(
        self, recipe: Recipe, engine: str, engines: list[Engine], scheduler: Scheduler, findings: Findings
    ) -> None:
        """`engines` are the fast ones to try, the fastest first."""
        self.engines = engines
        self.scheduler = scheduler
        self.findings = findings
        self.picks = engine == "compiled"  # as against an engine that was asked for by name
        self.fastest = engines[0].name if engines else "eager"
        self._recipe = recipe
        with full_precision(scheduler.streams.device):  # as when the runs train
            self._modes = modes()

    def admit(self, state: RunState, check: Callable[[StepProfile], None], settles: bool) -> Admitted:
        """`check` sees the step's profile before a fast engine spends any work on it.

        With `settles`, a step that changes Python state is taken once on eager, as the state may then stay.
        """
        if not self.engines:
            return Admitted()
        try:
            step = self._examine(state)
            check(step.profile)
            if isinstance(step.profile.obstacle, Unsettled) and settles:
                return self._settling(state, step.profile.obstacle)
            if step.profile.obstacle is not None:
                raise step.profile.obstacle
        except Unsupported as refusal:
            return self.refuse(refusal)
        own = state.optimizer
        if isinstance(own, list) and not (
            self._recipe.intervenes or state.schedulers or _reads(step.snapshot, own)
        ):
            state.optimizer = as_builtin(own, state.model) or own
        admitted = self._offer(state, step)
        if admitted.snapshot is None:
            state.optimizer = own
        return admitted

    def refuse(self, refusal: Unsupported) -> Admitted:
        """For a step that neither fast engine can take."""
        refusal = self._at_users_line(refusal)
        if not self.picks:
            message = f"the {self.fastest} engine cannot run this: {refusal}; 'compiled' picks one that can"
            raise InputError(message) from refusal
        return Admitted(reasons=(f"not native or vmap: {refusal}",))

    def _examine(self, state: RunState) -> Examined:
        findings, where = self.findings, state.loss.where
        if findings.mismatch:
            raise Unsupported(findings.mismatch, where)
        if mode := _changed_mode(self._modes):
            raise Unsupported(f"the run changes {mode}", where)
        if state.needs_graph:
            raise Unsupported("the optimiser differentiates the gradients", where)
        if hook := _module_hook(state) or _parameter_hook(state.model.parameters()):
            raise Unsupported("the model has a backward hook", definition_line(hook))
        try:
            with self.scheduler.checking(state.model):
                step = findings.trials.examine(state)
        except Unwatchable as opaque:
            raise Unsupported(f"the step uses {opaque}, whose state cannot be checked", where) from None
        if name := step.snapshot.array_on_weights():
            raise Unsupported(f"the NumPy array `{name}` shares a weight's memory", where)
        return step

    def _settling(self, state: RunState, obstacle: Unsettled) -> Admitted:
        if not obstacle.on_short_batch:
            return Admitted(until=state.step + 1)
        until = state.order.one_of_each_size(state.step)[-1] + 1
        return Admitted(reasons=(str(self._at_users_line(obstacle)),), until=until)

    def _offer(self, state: RunState, step: Examined) -> Admitted:
        refusals: dict[str, Unsupported] = {}
        for engine in self.engines:
            try:
                state.sources = []
                plan = engine.admit(state, step)
                replay = Replay(engine, plan, state, step.snapshot, self.scheduler, self.findings.audits)
                replay.at_start()
            except Unsupported as refusal:
                _release_frames(refusal)
                refusals[engine.name] = self._at_users_line(refusal)
            else:
                stands_for = step.snapshot, _parts(state), self._modes, step.outline
                return Admitted(engine, _reasons(refusals), None, replay, *stands_for)
        if not self.picks:
            return self.refuse(refusals[self.fastest])
        return Admitted(reasons=_reasons(refusals))

    def _at_users_line(self, refusal: Unsupported) -> Unsupported:
        """A stock model under a ready-made loss runs no line of the user's, so its definition stands in."""
        where = definition_line(self._recipe.make_model)
        if is_users_line(refusal.where) or not is_users_line(where):
            return refusal
        return Unsupported(refusal.reason, where)


def _release_frames(error: BaseException | None) -> None:
    """They may keep a context open, as `checkpoint` in torch 2.11 does with its saved-tensor hooks."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _reasons(refusals: dict[str, Unsupported]) -> tuple[str, ...]:
    return tuple(f"not {name}: {refusal}" for name, refusal in refusals.items())


def _parts(state: RunState) -> tuple[Any, ...]:
    return state.model, state.loss, state.optimizer


def _changed_mode(before: dict[str, object]) -> str:
    return next((name for name, now in modes().items() if now != before[name]), "")


def _reads(snapshot: Snapshot, optimizers: list[Any]) -> bool:
    """Whether the step can see the optimiser's state, which would stand still behind a built-in one."""
    states = [getattr(each, "state", each) for each in optimizers]
    return snapshot.reach.has_any([*optimizers, *states, *groups_of(*optimizers)])


def _module_hook(state: RunState) -> Any:
    shared = torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks
    own = ((each._backward_hooks, each._backward_pre_hooks) for each in state.model.modules())
    return _first(itertools.chain(shared, *own))


def _parameter_hook(parameters: Iterable[Any]) -> Any:
    return _first(table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))


def _first(tables: Iterable[Any]) -> Any:
    return next((hook for table in tables if table for hook in table.values()), None)
