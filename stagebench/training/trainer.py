"""Advances a run on the engine that admitted it, and keeps account of what that costs."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from stagebench.training.admission import FASTEST_FIRST, Admission, Admitted, engine_module
from stagebench.training.data import check_rows
from stagebench.training.inspection import StepProfile, inspect_forward
from stagebench.training.memory import Memory
from stagebench.training.mistakes import reported
from stagebench.training.process import torch_threads
from stagebench.training.reach import Reach
from stagebench.training.recipe import Recipe
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench.training.stepping import PlainStep
from stagebench.training.streams import Streams
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.source import definition_line

_FLOPS_PER_CHUNK = 4e10  # a fraction of a second between two reports of progress
_EAGER_STEPS_PER_CHUNK = 500
_FLOPS_WORTH_A_THREAD = 2e7  # below this, handing one step to the pool takes as long as the step
_FREE_READMISSIONS = 8


class Entangled(BaseException):
    """Another run changed Python state that this one reads, so runs cannot take turns."""


@dataclass(eq=False)
class Ledger:
    """What a run has used, together with its forks and the runs that it spawned."""

    engine: str = FASTEST_FIRST[0]  # the slowest so far
    flops: float = 0.0
    largest_activations: int = 0


@dataclass(eq=False)
class Lane:
    """A run, or a fork, as the trainer sees it."""

    state: RunState
    ledger: Ledger
    hook: Callable[[], None] | None = None
    admitted: Admitted = field(default_factory=lambda: Admitted("eager"))
    profile: StepProfile | None = None
    readmissions: int = 0
    shows_gradients: bool = False  # its hook might read them, which a fused step would not let it

    @property
    def stepwise(self) -> bool:
        """Whether Python has to run between the steps."""
        return self.hook is not None or not isinstance(self.state.optimizer, BuiltinOptimizer)


class Trainer:
    def __init__(
        self, recipe: Recipe, admission: Admission, memory: Memory, streams: Streams, threads: int
    ) -> None:
        self.admission = admission
        self.memory = memory
        self.streams = streams
        self.threads = threads
        self.scheduler = Scheduler(threads, streams, memory.available)
        self._hook_line = definition_line(recipe.after_step)
        self._optimizer_line = definition_line(recipe.optimizer)
        hook = Reach([recipe.after_step])
        # A hook with state of its own may count on seeing one run after another.
        self.scheduler.alone = hook.writable
        self._hook_reads_gradients = _names_gradients(hook) or _names_gradients(Reach([recipe.procedure]))

    def admit(self, lane: Lane) -> None:
        """Needed whenever the user's code may have changed the step."""
        if lane.admitted.stands_for(lane.state):
            return
        self.memory.require_before_first_step(lane.state)
        lane.profile = None
        self._enter(
            lane, self.admission.admit(lane.state, lane.stepwise, lambda found: self._check(lane, found))
        )

    def chunk_size(self, lane: Lane) -> int:
        if lane.admitted.engine == "eager" or lane.profile is None:
            return min(lane.state.order.steps_per_epoch * 10, _EAGER_STEPS_PER_CHUNK)
        return max(int(_FLOPS_PER_CHUNK / max(lane.profile.flops, 1e5)), 1)

    def advance(self, lane: Lane, factors: np.ndarray) -> None:
        """One step for each lr factor, or fewer if the run diverges."""
        end = lane.state.step + len(factors)
        while lane.state.step < end and not lane.state.diverged:
            remaining = factors[lane.state.step - end :]
            fused = isinstance(lane.state.optimizer, BuiltinOptimizer) and not lane.shows_gradients
            if lane.admitted.engine == "eager" or not fused:
                self._plain_steps(lane, remaining)
            elif lane.hook is None:
                self._fused_steps(lane, remaining)
            else:
                self._fused_steps(lane, remaining[:1])
                if self._after_step(lane):
                    self._readmit(lane)

    def uses_pool(self, lane: Lane) -> bool:
        """Whether other runs train on other cores beside this one."""
        if lane.admitted.engine != "native" or lane.profile is None or self.scheduler.alone:
            return False
        return not lane.stepwise or (self.threads > 1 and lane.profile.flops >= _FLOPS_WORTH_A_THREAD)

    def _enter(self, lane: Lane, admitted: Admitted) -> None:
        lane.admitted = admitted
        if lane.hook is not None and admitted.snapshot is not None:
            lane.shows_gradients = self._hook_reads_gradients or _names_gradients(admitted.snapshot.reach)
        lane.ledger.engine = max(lane.ledger.engine, admitted.engine, key=FASTEST_FIRST.index)

    def _check(self, lane: Lane, profile: StepProfile) -> None:
        lane.profile = profile
        lane.ledger.largest_activations = max(lane.ledger.largest_activations, profile.activation_bytes)
        task = self.scheduler.task
        task.bytes = max(task.bytes, self.memory.require(lane.state, profile.activation_bytes))
        if lane.state.step == 0:
            check_rows(lane.state, profile)

    def _fused_steps(self, lane: Lane, factors: np.ndarray) -> None:
        state = lane.state
        if lane.admitted.engine == "vmap":
            losses = self._stacked(lane, factors)
        else:
            losses = self._native(lane, "train_steps", factors, self.scheduler.stop)
        self._bill(lane, len(losses))
        _record(state, losses.tolist())

    def _plain_steps(self, lane: Lane, factors: np.ndarray) -> None:
        """Returns early if the hook changed the step."""
        state, changed = lane.state, False
        with torch_threads(self.threads if lane.admitted.engine == "eager" else None):
            step = PlainStep(state)
            for factor in factors.tolist():
                _record(state, [step(factor, lambda draw: self._backward(lane, draw))])
                changed = self._after_step(lane)
                if changed or state.diverged:
                    break
            step.finish()
        if changed:
            self._readmit(lane)

    def _backward(self, lane: Lane, draw: int) -> Tensor:
        if draw and lane.admitted.snapshot is not None and not lane.admitted.stands_for(lane.state):
            reason = (
                f"the optimiser changes `{lane.admitted.snapshot.change() or 'a tensor'}` before its closure"
            )
            self._enter(lane, self.admission.refuse(Unsupported(reason, self._optimizer_line)))
        return (
            self._eager_backward(lane)
            if lane.admitted.engine == "eager"
            else self._engine_backward(lane, draw)
        )

    def _eager_backward(self, lane: Lane) -> Tensor:
        state, profile = lane.state, None
        if lane.profile is None:
            loss, profile = inspect_forward(state, state.batch())
        else:
            with reported(state.loss.function):
                loss = state.compute_loss(state.batch())
        with reported(state.loss.function):
            loss.backward()
        if profile is not None:
            self._check(lane, profile)
        self._bill(lane, 1)
        return loss.detach()

    def _engine_backward(self, lane: Lane, draw: int) -> Tensor:
        self._bill(lane, 1)
        if lane.admitted.engine == "vmap":
            return self._stacked(lane, draw)
        return self._native(lane, "backward", draw)

    def _native(self, lane: Lane, name: str, *arguments: object) -> Any:
        function = getattr(engine_module("native"), name)
        if lane.stepwise and not self.uses_pool(lane):
            return function(lane.state, *arguments)
        return self._undisturbed(lane, self.scheduler.offload(function, lane.state, *arguments))

    def _stacked(self, lane: Lane, work: np.ndarray | int) -> Any:
        vmap = engine_module("vmap")
        request = vmap.Request(lane.state, work)
        return self._undisturbed(
            lane, self.scheduler.stack(self._serve, request.stack_key(), (lane, request))
        )

    def _serve(self, members: list[tuple[Lane, Any]]) -> list[Any]:
        for lane, _ in members:
            self._undisturbed(lane, None)
        with torch_threads(self.threads):
            return engine_module("vmap").serve([request for _, request in members])

    def _undisturbed(self, lane: Lane, result: Any) -> Any:
        """Passes the result on, unless other runs changed what this one's step reads while it waited."""
        assert lane.admitted.snapshot is not None
        if not self.scheduler.alone and (name := lane.admitted.snapshot.change()):
            raise Entangled(name)
        return result

    def _after_step(self, lane: Lane) -> bool:
        """Calls the hook, and tells whether the admitted step no longer stands for the real one."""
        if lane.state.diverged or not lane.stepwise:
            return False
        if lane.hook is not None:
            lane.hook()
        return lane.admitted.engine != "eager" and not lane.admitted.stands_for(lane.state)

    def _readmit(self, lane: Lane) -> None:
        lane.readmissions += 1
        if (
            lane.readmissions <= _FREE_READMISSIONS + lane.state.step // 8
            or self.admission.engine != "compiled"
        ):
            self.admit(lane)
            return
        assert lane.admitted.snapshot is not None
        reason = f"`{lane.admitted.snapshot.change() or 'a tensor'}` changes between most steps"
        self._enter(lane, self.admission.refuse(Unsupported(reason, self._hook_line)))

    def _bill(self, lane: Lane, steps: int) -> None:
        assert lane.profile is not None
        order, step = lane.state.order, lane.state.step
        rows = order.rows_before(step + steps) - order.rows_before(step)
        lane.ledger.flops += lane.profile.flops * rows / lane.profile.rows


def _names_gradients(reach: Reach) -> bool:
    return any(re.search("(?<!no_)(?<!requires_)grad", name) for name in reach.names)


def _record(state: RunState, losses: Sequence[float]) -> None:
    state.losses += losses
    state.step += len(losses)
    state.diverged = not math.isfinite(losses[-1])
