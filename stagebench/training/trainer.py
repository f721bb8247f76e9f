"""Advances a run on the engine that admitted it, and keeps account of what that costs."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stagebench.training.admission import FASTEST_FIRST, Admission, Admitted
from stagebench.training.bad_rows import check_rows
from stagebench.training.checkpoint import Checkpoint
from stagebench.training.conditions import Departure, Departures, Following
from stagebench.training.engines.eager import Eager
from stagebench.training.explosions import exploded
from stagebench.training.guard.reach import Foreseen
from stagebench.training.inspection import StepProfile
from stagebench.training.memory import Memory
from stagebench.training.needs import known_needs, take_first_step
from stagebench.training.plain_step import PlainStep
from stagebench.training.process import torch_threads
from stagebench.training.recipe import Recipe
from stagebench.training.replay import Unconfirmed
from stagebench.training.scheduler import Entangled, Scheduler
from stagebench.training.state import RunState
from stagebench.training.update_recorder import Attempts, UpdateRecorder
from stagebench_kernels.errors import InputError, Unsupported
from stagebench_kernels.precision import bf16_is_faster
from stagebench_kernels.source import definition_line

_FLOPS_PER_CHUNK = 4e10  # a fraction of a second between two reports of progress
_EAGER_STEPS_PER_CHUNK = 500
_FLOPS_WORTH_A_THREAD = 2e7  # below this, handing one step to the pool takes as long as the step
_FREE_READMISSIONS = 8
_MOST_SETTLINGS = 2  # for the full batch, and for the short one
_STEPS_BETWEEN_CHECKPOINTS = 1000  # at least; a divergence is confirmed from the latest


@dataclass(eq=False)
class Ledger:
    """What a run has used, together with its forks and the runs that it spawned."""

    engine: str = FASTEST_FIRST[0]  # the slowest so far
    flops: float = 0.0
    largest_activations: int = 0
    distrust: str = ""  # why it is trained again, on eager


@dataclass(eq=False)
class Lane:
    """A run, or a fork, as the trainer sees it."""

    state: RunState
    ledger: Ledger
    admitted: Admitted = field(default_factory=Admitted)
    profile: StepProfile | None = None
    readmissions: int = 0
    settlings: int = 0  # in a row
    attempts: Attempts = field(default_factory=Attempts)  # to record its update
    departures: Departures = field(default_factory=Departures)
    checkpoint: Checkpoint | None = None
    lr_factors: list[np.ndarray] = field(default_factory=list)  # of the steps since the checkpoint

    @property
    def stepwise(self) -> bool:
        """Whether Python has to run between the steps."""
        return self.state.has_own_update and self.state.update is None

    @property
    def engine(self) -> str:
        return self.admitted.engine.name


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        admission: Admission,
        scheduler: Scheduler,
        memory: Memory,
        announce: Callable[[str], None],
    ) -> None:
        self.admission = admission
        self.scheduler = scheduler
        self.memory = memory
        self.announce = announce
        self._hook_line = definition_line(recipe.after_step)
        self._optimizer_line = definition_line(recipe.optimizer)
        # A hook or a procedure may hold on to a stock optimiser, say through a scheduler.
        self._fuses = recipe.after_step is None and recipe.procedure is None
        self._needs = admission.findings.needs
        self._recorder = admission.engines and UpdateRecorder(recipe, scheduler, admission.findings.updates)
        self._rows_tried = WeakIdKeyDictionary()  # by data, the profiles of the steps
        # A hook with state of its own may count on seeing one run after another.
        scheduler.alone |= bool(admission.engines) and Foreseen(recipe.after_step).keeps_state

    def admit(self, lane: Lane) -> None:
        """Needed whenever the user's code may have changed the step."""
        state = lane.state
        lane.checkpoint = None
        # The user may have kept a tensor that the Python replaces, and a tape would write to.
        if not state.step or (state.update is not None and state.update.rebinds):
            lane.attempts.earliest = state.step + 1
        if lane.admitted.snapshot is not None and not lane.admitted.change(state, thorough=True):
            return
        self.memory.require_before_first_step(state)
        if isinstance(state.optimizer, list) and state.needs is None:
            state.needs = known_needs(state.optimizer, self._needs)
        lane.profile = None
        if lane.ledger.distrust:
            self._refuse(lane, lane.ledger.distrust, definition_line(state.loss.function))
            return
        try:
            admitted = self.admission.admit(
                state,
                lambda found: self._check(lane, found),
                self._fuses,
                lane.settlings < _MOST_SETTLINGS,
            )
        except InputError:
            if not state.step or not exploded(state.model, lambda: state.compute_loss(state.batch())):
                raise
            admitted = Admitted(until=state.step + 1)
        lane.settlings += admitted.until is not None
        self._enter(lane, admitted)

    def chunk_size(self, lane: Lane) -> int:
        if lane.engine == "eager" or lane.profile is None:
            return min(lane.state.order.steps_per_epoch * 10, _EAGER_STEPS_PER_CHUNK)
        return max(int(_FLOPS_PER_CHUNK / max(lane.profile.flops, 1e5)), 1)

    def advance(self, lane: Lane, factors: np.ndarray) -> None:
        """One step for each lr factor, or fewer if the run diverges."""
        state, end = lane.state, lane.state.step + len(factors)
        while state.step < end and not state.diverged:
            remaining, until = factors[state.step - end :], lane.admitted.until
            if until is not None:
                self._plain_steps(lane, remaining[: until - state.step])
                if state.step == until and not state.diverged:
                    self.admit(lane)
            elif self._is_off_path(lane):
                self._follow_path(lane)
            elif lane.admitted.sees_rates(state) and (remaining != 1).any():
                where = definition_line(state.loss.function)
                self._refuse(lane, "the step can read the learning rate, which changes by step", where)
            elif lane.engine == "eager" or (state.has_own_update and lane.attempts.ended):
                self._plain_steps(lane, remaining)
            elif state.has_own_update:
                self._recorded_steps(lane, remaining)
            else:
                self._fused_steps(lane, remaining)

    def recheck(self, lane: Lane) -> None:
        """After the user's code has run between two steps."""
        if lane.admitted.snapshot is not None and (change := lane.admitted.change(lane.state)):
            self._readmit(lane, change)

    def finish_stage(self, lane: Lane) -> None:
        if lane.admitted.until is not None and not lane.state.diverged:
            lane.ledger.engine = "eager"
        if lane.engine == "vmap":  # even if no stack has had a step to take
            self._commit(lane)
        if lane.admitted.replay is not None and not lane.state.diverged:
            lane.admitted.replay.at_end()
        lane.checkpoint = None

    def uses_pool(self, lane: Lane) -> bool:
        """Whether other runs train on other cores beside this one."""
        if lane.engine != "native" or lane.profile is None or self.scheduler.alone:
            return False
        return not lane.stepwise or (
            self.scheduler.threads > 1 and lane.profile.flops >= _FLOPS_WORTH_A_THREAD
        )

    def _enter(self, lane: Lane, admitted: Admitted) -> None:
        lane.admitted, lane.checkpoint, lane.state.update = admitted, None, None
        if admitted.snapshot is not None:
            lane.settlings = 0
        if admitted.engine.name != "vmap":  # a stack may yet turn out too small
            self._commit(lane)

    def _commit(self, lane: Lane) -> None:
        if lane.admitted.reasons:
            self.announce(lane.admitted.note)
        if lane.admitted.until is None:
            lane.ledger.engine = max(lane.ledger.engine, lane.engine, key=FASTEST_FIRST.index)
            if lane.state.loss.precision == "bf16" and not (lane.engine == "native" and bf16_is_faster()):
                cause = (
                    "this CPU lacks AVX512-BF16"
                    if lane.engine == "native"
                    else f"{lane.engine} computes in fp32"
                )
                self.announce(f"bf16 gains no speed, as {cause}; the operands are rounded all the same")

    def _refuse(self, lane: Lane, reason: str, where: str) -> None:
        self._enter(lane, self.admission.refuse(Unsupported(reason, where)))

    def _readmit(self, lane: Lane, change: str) -> None:
        lane.readmissions += 1
        if (
            lane.readmissions <= _FREE_READMISSIONS + lane.state.step // 8
            or self.admission.engine != "compiled"
        ):
            self.admit(lane)
        else:
            self._refuse(
                lane, f"{change} changes between most steps", self._hook_line or self._optimizer_line
            )

    def _is_off_path(self, lane: Lane) -> bool:
        gives_up = lane.departures.frequent and self.admission.engine == "compiled"
        return lane.engine == "native" and (gives_up or lane.departures.lasting)

    def _follow_path(self, lane: Lane) -> None:
        departures = lane.departures
        if departures.frequent and self.admission.engine == "compiled":
            self._refuse(lane, "Python's path changes from step to step", departures.where)
        else:
            departures.switch()
            lane.admitted = Admitted()
            self.admit(lane)

    def _check(self, lane: Lane, profile: StepProfile) -> None:
        lane.profile = profile
        lane.ledger.largest_activations = max(lane.ledger.largest_activations, profile.activation_bytes)
        task = self.scheduler.task
        task.bytes = max(task.bytes, self.memory.require(lane.state, profile.activation_bytes))
        tried = self._rows_tried.setdefault(lane.state.data[-1], set())
        if lane.state.step == 0 and (kind := replace(profile, obstacle=None)) not in tried:
            tried.add(kind)
            check_rows(lane.state, profile)

    def _recorded_steps(self, lane: Lane, factors: np.ndarray) -> None:
        """As far as the tapes go, and else one plain step."""
        assert self._recorder
        state, attempts = lane.state, lane.attempts
        known = state.update and state.update.formulas
        try:
            steps = self._recorder.steps_recorded(state, lane.admitted, attempts, factors)
        except Unsupported as refusal:
            state.update, attempts.ended = None, True
            if self._stacks_whole_steps(lane):
                self._enter(lane, Admitted(reasons=(*lane.admitted.reasons, f"not vmap: {refusal}")))
            else:
                self.announce(f"Python runs between the steps: {refusal}")
            return
        if not steps or state.update.formulas is not known:
            lane.checkpoint = None
        self._fused_steps(lane, factors[:steps]) if steps else self._plain_steps(lane, factors[:1])

    def _stacks_whole_steps(self, lane: Lane) -> bool:
        """With Python between the steps, building a stack for each costs more than it saves."""
        return lane.engine == "vmap" and self.admission.engine == "compiled"

    def _fused_steps(self, lane: Lane, factors: np.ndarray) -> None:
        state, replay = lane.state, lane.admitted.replay
        assert replay is not None
        if lane.checkpoint is None or state.step - lane.checkpoint.step >= _STEPS_BETWEEN_CHECKPOINTS:
            lane.checkpoint, lane.lr_factors = replay.checkpoint(), []
        try:
            losses = lane.admitted.engine.train(state, factors)
        except Unsupported as refusal:
            self._enter(lane, Admitted(reasons=(*lane.admitted.reasons, f"not {lane.engine}: {refusal}")))
            return
        except Departure:
            since, lane.checkpoint = lane.checkpoint, None
            self._plain_steps(lane, factors[:1])
            if state.diverged:
                replay.confirm_divergence(since, np.concatenate([*lane.lr_factors, factors[:1]]))
            return
        self._commit(lane)
        self._require_undisturbed(lane)
        tapes = state.update.table(factors).choices[: len(losses)].tolist() if state.update else []
        self._bill(lane, [len(state.update.tapes[tape].parts) for tape in tapes] or [1] * len(losses))
        _record(state, losses.tolist())
        lane.lr_factors.append(factors[: len(losses)])
        if state.diverged:
            replay.confirm_divergence(lane.checkpoint, np.concatenate(lane.lr_factors))

    def _plain_steps(self, lane: Lane, factors: np.ndarray) -> None:
        """Returns early if the step has changed."""
        state, change = lane.state, ""
        threads = self.scheduler.threads if lane.engine == "eager" and lane.admitted.until is None else None
        with torch_threads(threads), PlainStep(state, lambda draw: self._backward(lane, draw)) as step:
            for factor in factors.tolist():
                untried = isinstance(state.optimizer, list) and state.needs is None
                _record(state, [self._first_step(lane, step, factor) if untried else step(factor)])
                if state.diverged:
                    break
                state.after_update()
                if lane.admitted.snapshot is not None and (change := lane.admitted.change(state)):
                    break
                if self._is_off_path(lane):
                    break
        if change:
            self._readmit(lane, change)

    def _first_step(self, lane: Lane, step: PlainStep, factor: float) -> float:
        flops = lane.ledger.flops

        def attempt() -> float:
            lane.ledger.flops = flops
            return step(factor)

        with self.scheduler.without_waiting():  # it is watched, and may be taken back
            return take_first_step(lane.state, attempt, self._needs)

    def _backward(self, lane: Lane, draw: int) -> Tensor:
        state = lane.state
        if draw and lane.admitted.snapshot is not None and (change := lane.admitted.change(state)):
            self._refuse(lane, f"the optimiser changes {change} before its closure", self._optimizer_line)
        if state.needs is not None and state.needs.graph and lane.engine != "eager":
            self._refuse(lane, "the optimiser differentiates the gradients", self._optimizer_line)
        if lane.profile is None:
            loss = Eager(inspected=lambda profile: self._check(lane, profile)).backward(state, draw)
        elif lane.admitted.replay is None:
            loss = lane.admitted.engine.backward(state, draw)
        elif self._stacks_whole_steps(lane) or (not state.step and state.needs and state.needs.exact):
            loss = Eager().backward(state, draw)
        else:
            self._commit(lane)
            waits = lane.engine != "native" or self.uses_pool(lane)
            try:
                with nullcontext() if waits else self.scheduler.without_waiting():
                    loss = lane.admitted.replay.confirmed_backward(draw)
                self._require_undisturbed(lane)
            except Departure as departure:
                self._require_undisturbed(lane)
                loss = self._hand_over(lane, draw, departure)
        self._bill(lane, [1])
        return loss

    def _hand_over(self, lane: Lane, draw: int, departure: Departure) -> Tensor:
        """PyTorch takes the pass that the plan could not."""
        assert lane.profile is not None
        state = lane.state
        path = Following(lane.profile.answers[len(state.order.indices(state.step))], stop=False)
        loss = Eager(lambda: path).backward(state, draw)
        if loss.isfinite():
            # With draws of its own, PyTorch would hardly ever take a path that is rare.
            if departure.drawn and path.left_at is None:
                raise Unconfirmed("Python branches on a value that depends on random draws")
            where = path.left_at or definition_line(state.loss.function)
            lane.departures.note(state.step, where)
            change = Unsupported("a condition has another answer than when the step was planned", where)
            self.announce(f"PyTorch takes some steps: {change}")
        return loss

    def _require_undisturbed(self, lane: Lane) -> None:
        """Other runs may have changed what this one's step reads while it waited."""
        assert lane.admitted.snapshot is not None
        waited = self.uses_pool(lane) or (lane.engine == "vmap" and self.scheduler.takes_turns)
        if waited and (name := lane.admitted.snapshot.change()):
            raise Entangled(name)

    def _bill(self, lane: Lane, passes: list[int]) -> None:
        """For the next steps, each with that many forward and backward passes."""
        if lane.profile is not None:
            steps = np.arange(len(passes) + 1) + lane.state.step
            rows = int(np.diff(lane.state.order.rows_before(steps)) @ passes)
            lane.ledger.flops += lane.profile.flops * rows / lane.profile.rows


def _record(state: RunState, losses: Sequence[float]) -> None:
    state.losses += losses
    state.step += len(losses)
    state.diverged = not math.isfinite(losses[-1])
