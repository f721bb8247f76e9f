"""Records a run's step, leaves its plans on the run, and runs them on the scheduler's threads."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from stagebench.training.conditions import Following
from stagebench.training.engines.derandomized import Derandomized
from stagebench.training.engines.native import execution, update
from stagebench.training.engines.native.reuse import reused
from stagebench.training.engines.protocol import Examined, Mode
from stagebench.training.guard.trial import Trial
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import BuiltinOptimizer, RunState, stepped_by
from stagebench.training.updates.recorded import shared, tabulated
from stagebench.training.updates.tape import Tape
from stagebench.user_code import user_line
from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu.binding import Binding, Compiled, as_column
from stagebench_kernels.compiler.cpu.plan import Plan, build_plan
from stagebench_kernels.compiler.ir.graph import Graph
from stagebench_kernels.compiler.trace.recording import Recording, Step, record_sizes
from stagebench_kernels.compiler.trace.stand_ins import require_plain
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.precision import Precision, bf16_is_faster


@lru_cache(maxsize=128)
def _plan(graph: Graph, precision: Precision, gradients: bool, isa: str) -> Plan:
    return build_plan(graph, precision=precision, gradients=gradients)


def forget_plans() -> None:
    """The next job pays for all of its set-up, as a process's first does."""
    for cache in (_plan, update.lowered, shared, tabulated):
        cache.cache_clear()


def trained_parameters(run: RunState) -> list[Tensor]:
    """Those of a built-in optimiser come first, in its order."""
    if isinstance(run.optimizer, BuiltinOptimizer):
        stepped: list[Tensor] = [slot.parameter for slot in run.optimizer.slots.values()]
    else:
        stepped = stepped_by(*run.optimizer)
    wanting = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    return list({id(parameter): parameter for parameter in stepped + wanting}.values())


def step_of(run: RunState) -> Step:
    tensors = trained_parameters(run), list(run.model.buffers()), run.data
    return Step(partial(run.loss, run.model), *tensors, locate=user_line)


def bound(recording: Recording, precision: Precision = "fp32", gradients: bool = True) -> Binding:
    """Runs share a plan where their recordings are identical."""
    return Binding.of(_plan(recording.graph, precision, gradients, _native.active_isa()), recording)


def _compile(run: RunState, answers: Mapping[int, Sequence[int]], mode: Mode = nullcontext) -> Compiled:
    """The plans of the run's step as it is now, without its columns."""
    exact = replace(run.loss, precision="fp32")  # rounding is a pass of the compiler

    def loss(*arguments: Any) -> Tensor:
        with mode():  # within the recorder, so it sees each call first
            return exact(run.model, *arguments)

    step = replace(step_of(run), loss=loss, answers=answers)
    full, short = run.order.batch_size, run.order.rows % run.order.batch_size
    try:
        for tensor in run.data:
            require_plain(tensor)
        recordings = record_sizes(step, [size for size in (full, short) if size])
        bindings = {each.graph.batch_size: bound(each, run.loss.precision) for each in recordings}
    except Unsupported as refusal:
        raise Unsupported(refusal.reason, refusal.where or run.loss.where) from refusal
    except (NotImplementedError, IndexError, TypeError) as error:
        raise Unsupported(str(error), run.loss.where) from error
    sources = [source for recording in recordings for source in recording.sources]
    return Compiled(bindings, [], sources, any(each.draws for each in recordings))


class Native:
    name = "native"

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def admit(self, state: RunState, step: Examined) -> Hashable:
        def compile_anew() -> Compiled:
            trial = Trial(step.snapshot, state.device)
            try:
                compiled = _compile(state, step.profile.answers)
                if effect := trial.effect():
                    raise Unsupported(effect, state.loss.where)
            except Unsupported:
                trial.undo()
                raise
            return compiled

        state.compiled = None
        compiled = reused(step.templates, step.snapshot, trained_parameters(state), state.seed, compile_anew)
        state.compiled, state.sources = (
            replace(compiled, columns=list(map(as_column, state.data))),
            compiled.sources,
        )
        # Two models may be recorded alike although PyTorch tells them apart.
        function: Any = state.loss.function
        plans = [binding.plan for binding in compiled.bindings.values()]
        return tuple(plans), getattr(function, "__code__", id(type(function))), type(state.model).__qualname__

    def differentiated(self, state: RunState) -> list[Tensor]:
        full, *short = state.compiled.bindings.values()
        if any(each.plan.has_gradient != full.plan.has_gradient for each in short):
            raise Unsupported("the short batch trains other parameters than the full one")
        return list(itertools.compress(full.parameters, full.plan.has_gradient))

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        if len(tape.parts) > 1 and any(each.checked for each in state.compiled.bindings.values()):
            # A condition that failed in a later pass would leave half a step behind.
            raise Unsupported("it takes several gradients of a loss in which Python tests a tensor")
        update.compiled_parts(state, tape)
        update.require_seen_by_loss(state, tape)

    def train(self, state: RunState, lr_factors: np.ndarray) -> np.ndarray:
        # On this thread, which has the GIL and the cache of tables.
        if state.update and state.update.bound is None:
            state.update.bound = update.bind(state)
        recorded = state.update and (state.update.bound, state.update.table(lr_factors))
        losses = self._scheduler.offload(execution.train_steps, state, lr_factors, self._scheduler, recorded)
        if recorded:
            state.update.advance(lr_factors, losses)
        return losses

    def backward(self, state: RunState, draw: int) -> Tensor:
        return self._scheduler.offload(execution.backward, state, draw, self._scheduler)

    def bf16_obstacle(self, state: RunState) -> str:
        return "" if bf16_is_faster() else "this CPU lacks AVX512-BF16"

    @contextmanager
    def steadied(self, state: RunState) -> Iterator[Mode]:
        compiled: Compiled = state.compiled
        answers = {size: each.checked.answers for size, each in compiled.bindings.items() if each.checked}
        steady: Mode = Derandomized if compiled.draws else nullcontext

        @contextmanager
        def mode() -> Iterator[None]:
            expected = answers.get(len(state.order.indices(state.step)))
            with Following(expected) if expected else nullcontext(), steady():
                yield

        if steady is Derandomized:
            state.compiled = replace(_compile(state, answers, steady), columns=compiled.columns)
        try:
            yield mode
        finally:
            state.compiled = compiled
