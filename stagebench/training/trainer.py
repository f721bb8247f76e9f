"""Advances a run on the engine that admitted it, and keeps account of what that costs."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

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
from stagebench.training.scheduler import Entangled
from stagebench.training.state import RunState
from stagebench.training.update_recorder import Attempts, UpdateRecorder
from stagebench.user_code import definition_line
from stagebench_kernels.errors import InputError, Unsupported

_FLOPS_PER_CHUNK = {"cpu": 4e10, "cuda": 1e12}  # about a second between two reports of progress
_EAGER_STEPS_PER_CHUNK = 500
_FLOPS_WORTH_A_THREAD = 2e7  # below this, handing one step to the pool takes as long as the step
_FREE_READMISSIONS = 8
_MOST_SETTLINGS = 2  # for the full batch, and for the short one
_STEPS_BETWEEN_CHECKPOINTS = 1000  # at least; a divergence is confirmed from the latest


class Trainer:
    """What the runs of one call share."""

    def __init__(
        self,
        recipe: Recipe,
        admission: Admission,
        memory: Memory,
        announce: Callable[[str], None],
        lane_type: "type[Lane]",
    ) -> None:
        self.recipe = recipe
        self.admission = admission
        self.memory = memory
        self.announce = announce
        self.lane_type = lane_type
        self.scheduler, self.findings = admission.scheduler, admission.findings
        self.rows_tried = WeakIdKeyDictionary()  # by data, the profiles of the steps
        if admission.engines:
            self.recorder = UpdateRecorder(recipe, self.scheduler, self.findings.updates)
            # A hook with state of its own may count on seeing one run after another.
            self.scheduler.alone |= Foreseen(recipe.after_step).keeps_state


@dataclass(eq=False)
class Usage:
    """What a run has used, together with its forks and the runs that it spawned."""

    engine: str  # the slowest so far
    distrust: str  # why it is trained again, on eager
    flops: float = 0.0
    largest_activations: int = 0


class Lane:
    """A run, or a fork, on its way through the engines."""

    def __init__(self, trainer: Trainer, state: RunState, usage: Usage) -> None:
        self.trainer, self.state, self.usage = trainer, state, usage
        self.admitted = Admitted()
        self.profile: StepProfile | None = None
        self._admission, self._scheduler = trainer.admission, trainer.scheduler
        self._readmissions = 0
        self._settlings = 0  # in a row
        self._attempts = Attempts()  # to record its update
        self._departures = Departures()
        self._checkpoint: Checkpoint | None = None
        self._factors: list[np.ndarray] = []  # of the steps since the checkpoint

    @property
    def engine(self) -> str:
        return self.admitted.engine.name

    @property
    def chunk_size(self) -> int:
        if self.engine == "eager" or self.profile is None:
            return min(self.state.order.steps_per_epoch * 10, _EAGER_STEPS_PER_CHUNK)
        return max(int(_FLOPS_PER_CHUNK[self.state.device.type] / max(self.profile.flops, 1e5)), 1)

    @property
    def uses_pool(self) -> bool:
        """Whether other runs train on other cores beside this one."""
        if self.engine != "native" or self.profile is None or self._scheduler.alone:
            return False
        stepwise = self.state.has_own_update and self.state.update is None
        return not stepwise or (self._scheduler.threads > 1 and self.profile.flops >= _FLOPS_WORTH_A_THREAD)

    def admit(self) -> None:
        """Needed whenever the user's code may have changed the step."""
        state, self._checkpoint = self.state, None
        # The user may have kept a tensor that the Python replaces, and a tape would write to.
        if not state.step or (state.update and state.update.rebinds):
            self._attempts.earliest = state.step + 1
        if self.admitted.snapshot and not self.admitted.change(state, thorough=True):
            return
        self.trainer.memory.require_before_first_step(state)
        if state.needs_unknown:
            state.needs = known_needs(state.own_optimizers, self.trainer.findings.needs)
        self.profile = None
        if self.usage.distrust:
            self._refuse(self.usage.distrust, state.loss.where)
            return
        try:
            admitted = self._admission.admit(state, self._check, self._settlings < _MOST_SETTLINGS)
        except InputError:
            if not state.step or not exploded(state.model, lambda: state.compute_loss(state.batch())):
                raise
            admitted = Admitted(until=state.step + 1)
        self._settlings = 0 if admitted.snapshot else self._settlings + (admitted.until is not None)
        self._enter(admitted)

    def advance(self, factors: np.ndarray) -> None:
        """One step for each lr factor, or fewer if the run diverges."""
        state, end = self.state, self.state.step + len(factors)
        while state.step < end and not state.diverged:
            remaining, until = factors[state.step - end :], self.admitted.until
            if until is not None:
                self._plain_steps(remaining[: until - state.step])
                if state.step == until and not state.diverged:
                    self.admit()
            elif self._is_off_path:
                self._follow_path()
            elif self.admitted.sees_rates(state) and (remaining != 1).any():
                self._refuse("the step can read the learning rate, which changes by step", state.loss.where)
            elif self.engine == "eager" or (state.has_own_update and self._attempts.ended):
                self._plain_steps(remaining)
            elif state.has_own_update:
                self._recorded_steps(remaining)
            else:
                self._fused_steps(remaining)

    def recheck(self) -> None:
        """After the user's code has run between two steps."""
        if change := self.admitted.change(self.state):
            self._readmit(change)

    def finish_stage(self) -> None:
        if self.admitted.until is not None and not self.state.diverged:
            self.usage.engine = "eager"
        if self.engine == "vmap":  # even if no stack has had a step to take
            self._commit()
        if self.admitted.replay and not self.state.diverged:
            self.admitted.replay.at_end()
        self._checkpoint = None

    @property
    def _is_off_path(self) -> bool:
        gives_up = self._departures.frequent and self._admission.picks
        return self.engine == "native" and (gives_up or self._departures.lasting)

    @property
    def _stacks_whole_steps(self) -> bool:
        """With Python between the steps, building a stack for each costs more than it saves."""
        return self.engine == "vmap" and self._admission.picks

    def _enter(self, admitted: Admitted) -> None:
        self.admitted, self._checkpoint, self.state.update = admitted, None, None
        if self.engine != "vmap":  # a stack may yet turn out too small
            self._commit()

    def _commit(self) -> None:
        engine, announce = self.engine, self.trainer.announce
        if self.admitted.reasons:
            announce(self.admitted.note)
        if self.admitted.until is None:
            self.usage.engine = max(self.usage.engine, engine, key=FASTEST_FIRST.index)
            if self.state.loss.precision == "bf16" and (
                cause := self.admitted.engine.bf16_obstacle(self.state)
            ):
                announce(f"bf16 gains no speed, as {cause}; the operands are rounded all the same")

    def _refuse(self, reason: str, where: str) -> None:
        self._enter(self._admission.refuse(Unsupported(reason, where)))

    def _fall_back(self, refusal: Unsupported) -> None:
        self._enter(Admitted(reasons=(*self.admitted.reasons, f"not {self.engine}: {refusal}")))

    def _readmit(self, change: str) -> None:
        self._readmissions += 1
        if self._admission.picks and self._readmissions > _FREE_READMISSIONS + self.state.step // 8:
            self._refuse(f"{change} changes between most steps", self.trainer.recipe.update_line)
        else:
            self.admit()

    def _follow_path(self) -> None:
        if self._departures.frequent and self._admission.picks:
            self._refuse("Python's path changes from step to step", self._departures.where)
        else:
            self._departures.switch()
            self.admitted = Admitted()
            self.admit()

    def _check(self, profile: StepProfile) -> None:
        state, task, self.profile = self.state, self._scheduler.task, profile
        self.usage.largest_activations = max(self.usage.largest_activations, profile.activation_bytes)
        task.bytes = max(task.bytes, self.trainer.memory.require(state, profile.activation_bytes))
        tried = self.trainer.rows_tried.setdefault(state.data[-1], set())
        if state.step == 0 and (kind := replace(profile, obstacle=None)) not in tried:
            tried.add(kind)
            check_rows(state, profile)

    def _recorded_steps(self, factors: np.ndarray) -> None:
        """As far as the tapes go, and else one plain step."""
        state = self.state
        known = state.update and state.update.formulas
        try:
            steps = self.trainer.recorder.steps_recorded(state, self.admitted, self._attempts, factors)
        except Unsupported as refusal:
            state.update, self._attempts.ended = None, True
            if self._stacks_whole_steps:
                self._fall_back(refusal)
            else:
                self.trainer.announce(f"Python runs between the steps: {refusal}")
            return
        if not steps or state.update.formulas is not known:
            self._checkpoint = None
        self._fused_steps(factors[:steps]) if steps else self._plain_steps(factors[:1])

    def _fused_steps(self, factors: np.ndarray) -> None:
        state, replay = self.state, self.admitted.replay
        assert replay is not None
        if self._checkpoint is None or state.step - self._checkpoint.step >= _STEPS_BETWEEN_CHECKPOINTS:
            self._checkpoint, self._factors = replay.checkpoint(), []
        since, first = self._checkpoint, state.step
        try:
            losses = self.admitted.engine.train(state, factors)
        except Unsupported as refusal:
            self._fall_back(refusal)
            return
        except Departure:
            self._checkpoint = None
            self._plain_steps(factors[:1])
        else:
            self._commit()
            self._require_undisturbed()
            tapes = state.update.table(factors).choices[: len(losses)].tolist() if state.update else []
            self._bill([len(state.update.tapes[tape].parts) for tape in tapes] or [1] * len(losses))
            self._record(losses.tolist())
        self._factors.append(factors[: state.step - first])
        if state.diverged:
            replay.confirm_divergence(since, np.concatenate(self._factors))

    def _plain_steps(self, factors: np.ndarray) -> None:
        """Returns early if the step has changed."""
        state, change = self.state, ""
        threads = self._scheduler.threads if self.engine == "eager" and self.admitted.until is None else None
        with torch_threads(threads), PlainStep(state, self._backward) as step:
            for factor in factors.tolist():
                self._record([self._first_step(step, factor) if state.needs_unknown else step(factor)])
                if state.diverged:
                    break
                state.after_update()
                if (change := self.admitted.change(state)) or self._is_off_path:
                    break
        if change:
            self._readmit(change)

    def _first_step(self, step: PlainStep, factor: float) -> float:
        flops = self.usage.flops

        def attempt() -> float:
            self.usage.flops = flops
            return step(factor)

        with self._scheduler.without_waiting():  # it is watched, and may be taken back
            return take_first_step(self.state, attempt, self.trainer.findings.needs)

    def _backward(self, draw: int) -> Tensor:
        state, optimizer = self.state, self.trainer.recipe.optimizer
        if draw and (change := self.admitted.change(state)):
            self._refuse(f"the optimiser changes {change} before its closure", definition_line(optimizer))
        if state.needs_graph and self.engine != "eager":
            self._refuse("the optimiser differentiates the gradients", definition_line(optimizer))
        exact = not state.step and state.needs and state.needs.exact
        if self.profile is None:
            loss = Eager(inspected=self._check).backward(state, draw)
        elif self.admitted.replay is None or self._stacks_whole_steps or exact:
            loss = Eager().backward(state, draw)
        else:
            self._commit()
            waits = self.engine != "native" or self.uses_pool
            try:
                with nullcontext() if waits else self._scheduler.without_waiting():
                    loss = self.admitted.replay.confirmed_backward(draw)
                self._require_undisturbed()
            except Departure as departure:
                self._require_undisturbed()
                loss = self._hand_over(draw, departure)
        self._bill([1])
        return loss

    def _hand_over(self, draw: int, departure: Departure) -> Tensor:
        """PyTorch takes the pass that the plan could not."""
        assert self.profile is not None
        state = self.state
        path = Following(self.profile.answers[len(state.order.indices(state.step))], stop=False)
        loss = Eager(lambda: path).backward(state, draw)
        if loss.isfinite():
            # With draws of its own, PyTorch would hardly ever take a path that is rare.
            if departure.drawn and path.left_at is None:
                raise Unconfirmed("Python branches on a value that depends on random draws")
            where = path.left_at or state.loss.where
            self._departures.note(state.step, where)
            change = Unsupported("a condition has another answer than when the step was planned", where)
            self.trainer.announce(f"PyTorch takes some steps: {change}")
        return loss

    def _require_undisturbed(self) -> None:
        """Other runs may have changed what this one's step reads while it waited."""
        assert self.admitted.snapshot is not None
        waited = self.uses_pool or (self.engine == "vmap" and self._scheduler.takes_turns)
        if waited and (name := self.admitted.snapshot.change()):
            raise Entangled(name)

    def _bill(self, passes: list[int]) -> None:
        """For the next steps, each with that many forward and backward passes."""
        if self.profile is not None:
            steps = np.arange(len(passes) + 1) + self.state.step
            rows = int(np.diff(self.state.order.rows_before(steps)) @ passes)
            self.usage.flops += self.profile.flops * rows / self.profile.rows

    def _record(self, losses: Sequence[float]) -> None:
        self.state.losses += losses
        self.state.step += len(losses)
        self.state.diverged = not math.isfinite(losses[-1])
