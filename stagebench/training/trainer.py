"""Advances a run on the engine that was selected for it, and keeps account of what that costs."""

import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stagebench.training.checks.bad_rows import check_rows
from stagebench.training.checks.conditions import Departure, Departures, Following
from stagebench.training.checks.explosions import exploded
from stagebench.training.checks.inspection import StepProfile
from stagebench.training.checks.memory import Memory
from stagebench.training.engines import eager
from stagebench.training.engines.protocol import Unconfirmed
from stagebench.training.executor import Entangled, Executor
from stagebench.training.optimizers.needs import known_needs, take_first_step
from stagebench.training.optimizers.step import PlainStep
from stagebench.training.process import is_reseeded, torch_threads
from stagebench.training.recipe import Recipe
from stagebench.training.run import RunState, groups_of
from stagebench.training.select_engine import FASTEST_FIRST, FastEngine, Selection, Selector
from stagebench.training.updates.attempts import Attempts
from stagebench.user_code import definition_line
from stagebench_kernels.errors import InputError, Unsupported

_FLOPS_PER_CHUNK = {"cpu": 4e10, "cuda": 1e12}  # about a second between two reports of progress
_EAGER_STEPS_PER_CHUNK = 500
_FLOPS_WORTH_A_THREAD = 2e7  # below this, handing one step to the pool takes as long as the step
_BYTES_PER_STEP = 1 << 20  # that the guard compares in less time than a fast engine saves
_FREE_RESELECTIONS = 8  # beyond these, a run that needs a new plan every eighth step is faster on eager
_MOST_SETTLINGS = 2  # eager steps in which a cache may fill: one for the full batch, one for the short one


@dataclass(eq=False)
class Trainer:
    """What the runs of one call share."""

    recipe: Recipe
    selector: Selector
    executor: Executor
    memory: Memory
    announce: Callable[[str], None]
    lane_type: "type[Lane]"
    # For each data set, by its last column: the kinds of step for which `check_rows` has passed it.
    rows_tried: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)


@dataclass(eq=False)
class Usage:
    """What a run has used, together with its forks and the runs that it spawned."""

    engine: str  # the slowest so far
    distrust: str  # why a fast engine's attempt at this run was thrown away, if one was
    flops: float = 0.0
    largest_activations: int = 0


class Pace(enum.Enum):
    """Who takes a run's next step."""

    EAGER = "PyTorch"
    SETTLING = "PyTorch, until the step's Python state has settled and an engine is selected again"
    STEPWISE = "a fast engine computes the gradients, and Python makes the update"
    WHOLE = "a fast engine, for many steps at a time. An update of the user's is recorded"


class Lane:
    """A run, or a fork, on its way through the engines. Its `pace` follows from its `selection`."""

    def __init__(self, trainer: Trainer, state: RunState, usage: Usage) -> None:
        self.trainer, self.state, self.usage = trainer, state, usage
        self.selection = Selection()
        self.profile: StepProfile | None = None  # on eager, the first step gives it
        self._selector, self._executor = trainer.selector, trainer.executor
        # Each of these counts setbacks of one kind, to end what does not pay.
        self._attempts = Attempts(state, trainer.executor)
        self._departures = Departures()
        self._reselections = 0
        self._settlings = 0  # in a row

    @property
    def pace(self) -> Pace:
        if self.selection.fast is None:
            return Pace.EAGER if self.selection.until is None else Pace.SETTLING
        return Pace.STEPWISE if self.state.has_own_update and self._attempts.given_up else Pace.WHOLE

    @property
    def engine(self) -> str:
        return self.selection.engine

    @property
    def chunk_size(self) -> int:
        if self.selection.fast is None or self.profile is None:
            return min(self.state.order.steps_per_epoch * 10, _EAGER_STEPS_PER_CHUNK)
        return max(int(_FLOPS_PER_CHUNK[self.state.device.type] / max(self.profile.flops, 1e5)), 1)

    @property
    def uses_pool(self) -> bool:
        """Whether other runs train on other cores beside this one."""
        if self.engine != "native" or self.profile is None or self._executor.alone:
            return False
        is_large = self._executor.threads > 1 and self.profile.flops >= _FLOPS_WORTH_A_THREAD
        return is_large or self.pace is Pace.WHOLE

    def begin_stage(self) -> None:
        """After a procedure's own code, which may have changed anything."""
        if self.trainer.recipe.procedure is not None:
            self._attempts.begin_stage()
        if (fast := self.selection.fast) and not fast.change(self.state):
            fast.audit.forget_checkpoint()
        else:
            self._select()

    def advance(self, factors: np.ndarray) -> None:
        """One step for each lr factor, or fewer if the run diverges."""
        state, end = self.state, self.state.step + len(factors)
        while state.step < end and not state.diverged:
            remaining, fast, until = factors[state.step - end :], self.selection.fast, self.selection.until
            if until is not None and state.step >= until:
                self._select()
            elif fast is None:
                self._plain_steps(remaining if until is None else remaining[: until - state.step])
            elif self._is_off_path:
                self._follow_path()
            elif (remaining != 1).any() and fast.sees(groups_of(*state.own_optimizers)):
                self._refuse("the step can read the learning rate, which changes by step", state.loss.where)
            elif self.pace is Pace.STEPWISE:
                self._plain_steps(remaining)
            else:
                self._whole_steps(fast, remaining)

    def recheck(self) -> None:
        """After the user's code has run between two steps."""
        if change := self._change():
            self._reselect(change)

    def end_stage(self) -> None:
        state, until = self.state, self.selection.until
        if until is not None and state.step >= until and not state.diverged:
            self._select()
        if self.pace is Pace.SETTLING and not state.diverged:
            self.usage.engine = "eager"
        if (fast := self.selection.fast) is not None:
            self._commit()  # even if no stack has had a step to take
            if not state.diverged and not fast.change(state):
                fast.audit.after_stage()

    def _select(self) -> None:
        state, self.profile = self.state, None
        if self.selection.fast and self.selection.fast.data_writes != state.data_writes:
            self._executor.go_alone("run.data")
        self.trainer.memory.require_before_first_step(state)
        if state.needs_unknown:
            state.needs = known_needs(state.own_optimizers)
        if self.usage.distrust:
            self._refuse(self.usage.distrust, state.loss.where)
            return
        try:
            selection = self._selector.select(state, self._check, self._settlings < _MOST_SETTLINGS)
        except InputError:
            if not state.step or not exploded(state.model, lambda: state.compute_loss(state.batch())):
                raise
            selection = Selection(until=state.step + 1)
        self._settlings = 0 if selection.fast else self._settlings + (selection.until is not None)
        self._enter(selection)

    def _reselect(self, change: str) -> None:
        self._reselections += 1
        if self._selector.picks and self._reselections > _FREE_RESELECTIONS + self.state.step // 8:
            self._refuse(f"{change} changes between most steps", self.trainer.recipe.update_line)
        else:
            self._select()

    def _refuse(self, reason: str, where: str) -> None:
        self._enter(self._selector.refuse(Unsupported(reason, where)))

    def _fall_back(self, refusal: Unsupported) -> None:
        self._enter(self._selector.fall_back(self.selection.reasons, self.engine, refusal))

    def _enter(self, selection: Selection) -> None:
        self.selection, self.state.update = selection, None
        if self.engine != "vmap":  # vmap may still decline, once it knows how many runs its stack has
            self._commit()

    def _commit(self) -> None:
        """Announces the selection, and counts its engine as used."""
        selection, announce = self.selection, self.trainer.announce
        if selection.reasons:
            announce(selection.note)
        if selection.until is None:
            self.usage.engine = max(self.usage.engine, self.engine, key=FASTEST_FIRST.index)
            if self.state.loss.precision == "bf16":
                fast = selection.fast
                if cause := fast.engine.bf16_obstacle(self.state) if fast else "eager computes in fp32":
                    announce(f"bf16 gains no speed, as {cause}; the operands are rounded all the same")

    def _check(self, profile: StepProfile) -> None:
        state, task, self.profile = self.state, self._executor.task, profile
        self.usage.largest_activations = max(self.usage.largest_activations, profile.activation_bytes)
        task.bytes = max(task.bytes, self.trainer.memory.require(state, profile.activation_bytes))
        tried = self.trainer.rows_tried.setdefault(state.data[-1], set())
        if state.step == 0 and (kind := replace(profile, obstacle=None)) not in tried:
            tried.add(kind)
            check_rows(state, profile)

    def _change(self) -> str:
        return self.selection.fast.change(self.state) if self.selection.fast else ""

    @property
    def _is_off_path(self) -> bool:
        gives_up = self._departures.frequent and self._selector.picks
        return self.engine == "native" and (gives_up or self._departures.lasting)

    def _follow_path(self) -> None:
        """Python's conditions keep leaving the plan's path: plans the new path, or gives up on plans."""
        if self._departures.frequent and self._selector.picks:
            self._refuse("Python's path changes from step to step", self._departures.where)
        else:
            self._departures.switch()
            self._select()

    def _whole_steps(self, fast: FastEngine, factors: np.ndarray) -> None:
        """As many as the engine can take, or else one plain step."""
        state = self.state
        try:
            steps = self._attempts.steps_recorded(fast, factors) if state.has_own_update else len(factors)
        except Unsupported as refusal:
            self._go_stepwise(fast, refusal)
            return
        if not steps:
            self._plain_steps(factors[:1])
            return
        tapes = state.update.table(factors[:steps]).choices.tolist() if state.update else []
        try:
            with self._undisturbed(fast):
                losses = fast.audit.train(factors[:steps])
        except Unsupported as refusal:
            self._fall_back(refusal)
        except Departure:
            of_the_loss = self._departures.count
            self._plain_steps(factors[:1])
            if state.update and self._departures.count == of_the_loss:
                self._attempts.leave_path()
        else:
            self._commit()
            self._bill([len(state.update.tapes[x].parts) for x in tapes[: len(losses)]] or [1] * len(losses))
            self._record(losses.tolist())

    def _go_stepwise(self, fast: FastEngine, refusal: Unsupported) -> None:
        """The update cannot be recorded. Eager is faster if each step would need a stack or a long check."""
        refusal = Unsupported(refusal.reason, refusal.where or self.trainer.recipe.update_line)
        is_slow = fast.snapshot.value_bytes > _BYTES_PER_STEP + fast.step.kind.profile.flops / 10
        if self._selector.picks and (self.engine == "vmap" or is_slow):
            self._fall_back(refusal)
        else:
            self.trainer.announce(f"Python runs between the steps: {refusal}")

    def _plain_steps(self, factors: np.ndarray) -> None:
        """Python makes their updates. Returns early if the step has changed."""
        state, change = self.state, ""
        if self.selection.fast:
            self.selection.fast.audit.forget_checkpoint()
        threads = self._executor.torch_threads if self.pace is Pace.EAGER else None
        with torch_threads(threads), PlainStep(state, self._backward) as step:
            for factor in factors.tolist():
                self._record([self._first_step(factor) if state.needs_unknown else step(factor)])
                if state.diverged:
                    break
                seed = torch.initial_seed()
                state.after_update()
                # A fast engine's draws follow from the run's seed and step alone.
                if (fast := self.selection.fast) and fast.step.draws and state.hook and is_reseeded(seed):
                    self._refuse("the hook seeds the step's draws", self.trainer.recipe.update_line)
                    break
                if (change := self._change()) or self._is_off_path:
                    break
        if change:
            self._reselect(change)

    def _first_step(self, factor: float) -> float:
        """Of an optimiser from outside `torch.optim`. It may be taken back, and tried again.

        It gets PyTorch's own gradients: SOAP, say, takes a basis from them that rounding would change.
        """
        flops, step = self.usage.flops, PlainStep(self.state, functools.partial(self._backward, exact=True))

        def attempt() -> float:
            self.usage.flops = flops
            return step(factor)

        return take_first_step(self.state, attempt)

    def _backward(self, draw: int, exact: bool = False) -> Tensor:
        state, optimizer = self.state, self.trainer.recipe.optimizer
        if draw and (change := self._change()):
            self._refuse(f"the optimiser changes {change} before its closure", definition_line(optimizer))
        if state.needs_graph and self.selection.fast:
            self._refuse("the optimiser differentiates the gradients", definition_line(optimizer))
        if state.needs and state.needs.rewinds and self.selection.fast and self.selection.fast.step.draws:
            self._refuse("the optimiser sets the generator of the step's draws", definition_line(optimizer))
        fast = self.selection.fast
        if fast is None or exact or (self.engine == "vmap" and self.pace is Pace.WHOLE):
            loss = eager.backward(state, draw, inspected=None if self.profile else self._check)
        else:
            loss = self._fast_backward(fast, draw)
        self._bill([1])
        return loss

    def _fast_backward(self, fast: FastEngine, draw: int) -> Tensor:
        self._commit()
        waits = self.pace is Pace.STEPWISE and (self.engine == "vmap" or self.uses_pool)
        try:
            with self._undisturbed(fast) if waits else self._executor.without_waiting():
                return fast.audit.backward(draw)
        except Unsupported as refusal:
            self._fall_back(refusal)
            return eager.backward(self.state, draw)
        except Departure as departure:
            return self._hand_over(fast, draw, departure)

    def _hand_over(self, fast: FastEngine, draw: int, departure: Departure) -> Tensor:
        """PyTorch takes the pass that the plan could not."""
        state = self.state
        path = Following(fast.step.answers[len(state.order.indices(state.step))], stop=False)
        loss = eager.backward(state, draw, lambda: path)
        if loss.isfinite():
            # With draws of its own, PyTorch would hardly ever take a path that is rare.
            if departure.drawn and path.left_at is None:
                raise Unconfirmed("Python branches on a value that depends on random draws")
            where = path.left_at or state.loss.where
            self._departures.note(state.step, where)
            change = Unsupported("a condition has another answer than when the step was planned", where)
            self.trainer.announce(f"PyTorch takes some steps: {change}")
        return loss

    @contextmanager
    def _undisturbed(self, fast: FastEngine) -> Iterator[None]:
        """For a block that waits. Raises Entangled if another run meanwhile changes what this one reads."""

        def check() -> None:
            update = self.state.update
            if waits and (name := fast.snapshot.change() or (update and update.places.change())):
                raise Entangled(name)

        waits = self._executor.takes_turns
        try:
            yield
        except (Departure, Unsupported):
            check()
            raise
        check()

    def _bill(self, passes: list[int]) -> None:
        """For the next steps, each with that many forward and backward passes."""
        if self.profile is not None:
            steps = np.arange(len(passes) + 1) + self.state.step
            rows = int(np.diff(self.state.order.rows_before(steps)) @ np.array(passes))
            self.usage.flops += self.profile.flops * rows / self.profile.rows

    def _record(self, losses: Sequence[float]) -> None:
        self.state.losses += losses
        self.state.step += len(losses)
        self.state.diverged = not math.isfinite(sum(losses[-1:]))
