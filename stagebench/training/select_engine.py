"""Picks the fastest engine that is right for a run's step, and says why a faster one is not."""

import itertools
import operator
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.nn.modules import module as torch_module

from stagebench.training.checks.audit import Audit
from stagebench.training.checks.conditions import Departure
from stagebench.training.checks.inspection import StepProfile
from stagebench.training.checks.trial_step import Trials, TriedStep, Unsettled
from stagebench.training.engines.native.engine import Native
from stagebench.training.engines.protocol import Engine, Mismatch
from stagebench.training.engines.vmap.engine import Vmap
from stagebench.training.executor import Executor
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.optimizers.build import as_builtin, scheduled_rates
from stagebench.training.optimizers.state import show_state
from stagebench.training.process import full_precision, modes
from stagebench.training.recipe import Recipe
from stagebench.training.run import RunState, groups_of
from stagebench.user_code import definition_line, is_users_line
from stagebench_kernels.errors import InputError, Unsupported

FASTEST_FIRST = ("native", "vmap", "eager")


@dataclass(eq=False)
class Findings:
    """What the runs of one recipe have shown. Jobs that share it inspect and audit each kind of step once."""

    trials: Trials = field(default_factory=Trials)
    rates: set[float] = field(default_factory=set)  # the learning rates that its jobs have had
    mismatch: str = ""  # once an audit has failed late, no fast engine is trusted


@dataclass(frozen=True)
class FastEngine:
    """An engine that has taken a run on, and the state that its step stands for."""

    engine: Engine
    audit: Audit
    step: TriedStep
    parts: tuple[Any, ...]  # the run's model, loss and optimiser
    modes: dict[str, object]
    data_writes: int  # an engine may hold a copy of the data

    @property
    def snapshot(self) -> Snapshot:
        return self.step.snapshot

    def change(self, state: RunState) -> str:
        """Names what has changed, if the engine's step no longer stands for the user's code."""
        if not all(map(operator.is_, self.parts, (state.model, state.loss, state.optimizer))):
            return "the model"
        if state.data_writes != self.data_writes:
            return "the data"
        return f"`{name}`" if (name := self.snapshot.change()) else _changed_mode(self.modes)

    def sees(self, values: list[Any]) -> bool:
        return not self.snapshot.objects.keys().isdisjoint(map(id, values))


@dataclass(frozen=True)
class Selection:
    fast: FastEngine | None = None  # without one, the run is on eager
    reasons: tuple[str, ...] = ()  # why the faster engines are not right
    until: int | None = None  # the step before which it is on eager only for its Python state to settle

    @property
    def engine(self) -> str:
        return self.fast.engine.name if self.fast else "eager"

    @property
    def note(self) -> str:
        while_settling = " until the short batch has been taken" * (self.until is not None)
        return f"training on {self.engine}{while_settling}: {'; '.join(self.reasons)}"


class Selector:
    def __init__(
        self,
        recipe: Recipe,
        engine: str,
        executor: Executor,
        findings: Findings,
        announce: Callable[[str], None],
        runs: int | None,
    ) -> None:
        """`runs` is the size of the job, if it is known."""
        self.findings = findings
        self.picks = engine == "compiled"  # as against an engine that was asked for by name
        on_cpu = executor.streams.device.type == "cpu"
        self._engines: list[Engine] = []  # the fastest first
        if engine == "native" or (self.picks and on_cpu):
            self._engines.append(Native(executor))
        if engine == "vmap" or self.picks:
            self._engines.append(Vmap(executor, announce, must_pay=self.picks and on_cpu, runs=runs))
        self.fastest = self._engines[0].name if self._engines else "eager"
        self._recipe, self._executor = recipe, executor
        with full_precision(executor.streams.device):  # as when the runs train
            self._modes = modes()

    def select(self, state: RunState, check: Callable[[StepProfile], None], settles: bool) -> Selection:
        """`check` sees the step's profile before a fast engine spends any work on it.

        With `settles`, a step that changes Python state is taken once on eager, as the state may then stay.
        """
        if not self._engines:
            return Selection()
        try:
            step = self._try_step(state)
            check(step.kind.profile)
        except Unsettled as unsettled:
            reasons = (str(self._at_users_line(unsettled)),) * (unsettled.until > state.step + 1)
            return Selection(None, reasons, unsettled.until) if settles else self.refuse(unsettled)
        except Unsupported as refusal:
            return self.refuse(refusal)
        if step.kind.profile.obstacle is not None:
            return self.refuse(step.kind.profile.obstacle)
        own: Any = state.optimizer
        if isinstance(own, list) and not (self._recipe.intervenes or state.schedulers or _is_seen(step, own)):
            # No code looks at the optimiser during training, so the built-in one can take its steps.
            state.optimizer = as_builtin(own, state.model) or own
        selection = self._offer(state, step)
        if selection.fast is None:
            state.optimizer = own
        elif state.optimizer is not own:
            show_state(state.optimizer, own)
        return selection

    def refuse(self, refusal: Unsupported) -> Selection:
        """For a step that neither fast engine can take."""
        return self.fall_back((), "native or vmap", self._at_users_line(refusal))

    def fall_back(self, reasons: tuple[str, ...], engine: str, refusal: Unsupported) -> Selection:
        if not self.picks:
            message = f"the {self.fastest} engine cannot run this: {refusal}; 'compiled' picks one that can"
            raise InputError(message) from refusal
        return Selection(reasons=(*reasons, f"not {engine}: {refusal}"))

    def _try_step(self, state: RunState) -> TriedStep:
        where = state.loss.where
        if self.findings.mismatch:
            raise Unsupported(self.findings.mismatch, where)
        if mode := _changed_mode(self._modes):
            raise Unsupported(f"the run changes {mode}", where)
        if state.needs_graph:
            raise Unsupported("the optimiser differentiates the gradients", where)
        if hook := _backward_hook(state):
            raise Unsupported("the model has a backward hook", definition_line(hook))
        with self._executor.checking(state.model):
            return self.findings.trials.try_step(state)

    def _offer(self, state: RunState, step: TriedStep) -> Selection:
        selection = Selection()
        for engine in self._engines:
            try:
                audit = self._audited(engine, state, step)
            except Unsupported as refusal:
                _release_frames(refusal)
                selection = self.fall_back(selection.reasons, engine.name, self._at_users_line(refusal))
            else:
                parts = state.model, state.loss, state.optimizer
                fast = FastEngine(engine, audit, step, parts, self._modes, state.data_writes)
                return Selection(fast, selection.reasons)
        return selection

    def _audited(self, engine: Engine, state: RunState, step: TriedStep) -> Audit:
        if step.only_native and engine.name != "native":
            raise step.only_native
        state.computed = step.snapshot.computed
        audit = Audit(engine, state, self._executor, engine.admit(state, step), step.kind.audits)
        try:
            audit.before_steps()
        except Mismatch as mismatch:  # no run has used the plan yet
            raise Unsupported(str(mismatch), state.loss.where) from None
        except Departure:
            raise Unsupported(
                "Python's path changes between two calls on the same batch", state.loss.where
            ) from None
        return audit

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


def _changed_mode(before: dict[str, object]) -> str:
    return next((name for name, now in modes().items() if now != before[name]), "")


def _is_seen(step: TriedStep, optimizers: list[Any]) -> bool:
    """Whether the step or a scheduler sees the optimiser, which would stand still behind a built-in one."""
    parts = [*optimizers, *(getattr(each, "state", each) for each in optimizers), *groups_of(*optimizers)]
    return bool(scheduled_rates(optimizers)) or not step.snapshot.objects.keys().isdisjoint(map(id, parts))


def _backward_hook(state: RunState) -> Any:
    tables = itertools.chain(
        (torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks),
        *((each._backward_hooks, each._backward_pre_hooks) for each in state.model.modules()),
        *((each._backward_hooks, each._post_accumulate_grad_hooks) for each in state.model.parameters()),
    )
    return next((hook for table in tables if table for hook in table.values()), None)
