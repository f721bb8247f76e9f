"""Records a run's step, leaves its plans on the run, and runs them on the executor's threads."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from stagebench.training.checks.conditions import Departure, Following
from stagebench.training.checks.trial_step import TriedStep
from stagebench.training.engines.native import execution, update
from stagebench.training.engines.protocol import Mode
from stagebench.training.executor import Executor
from stagebench.training.guard.checkpointing import WithoutCheckpoints
from stagebench.training.guard.values import Saved
from stagebench.training.run import RunState, stepped_by
from stagebench.training.updates.recorded import shared, tables
from stagebench.training.updates.tape import Tape
from stagebench.user_code import user_line
from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu.binding import Binding, Compiled, as_column
from stagebench_kernels.compiler.cpu.plan import Plan, build_plan
from stagebench_kernels.compiler.ir.graph import Graph
from stagebench_kernels.compiler.trace.derandomized import Derandomized
from stagebench_kernels.compiler.trace.recording import Step, record_sizes
from stagebench_kernels.compiler.trace.stand_ins import require_plain
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.precision import Precision, bf16_is_faster


@lru_cache(maxsize=128)
def _plan(graph: Graph, precision: Precision, isa: str) -> Plan:
    """Runs share a plan where their recordings are equal."""
    return build_plan(graph, precision=precision)


def forget_plans() -> None:
    """The next job pays for all of its set-up, as a process's first does."""
    for cache in (_plan, update.lowered, shared):
        cache.cache_clear()
    tables.clear()


def trained_parameters(run: RunState) -> list[Tensor]:
    """Those of a built-in optimiser come first, in its order."""
    stepped = [*(slot.parameter for slot in run.slots.values()), *stepped_by(*run.own_optimizers)]
    wanting = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    return list({id(parameter): parameter for parameter in stepped + wanting}.values())


def step_of(run: RunState) -> Step:
    tensors = trained_parameters(run), list(run.model.buffers()), run.data
    return Step(partial(run.loss, run.model), *tensors, locate=user_line, on_cpu=True)


def _computed(run: RunState) -> list[Tensor]:
    return [table[name] for table, name in run.computed]


def _set_computed(run: RunState, tensors: Sequence[Tensor]) -> None:
    for (table, name), tensor in zip(run.computed, tensors, strict=True):
        table[name] = tensor


def _publish_computed(run: RunState, step: int) -> None:
    """As that step, which is the latest, has left them."""
    if run.computed:
        outputs = run.compiled.bindings[len(run.order.indices(step))].outputs
        _set_computed(run, [each.clone() for each in outputs])


def _compile(run: RunState, answers: Mapping[int, Sequence[int]], mode: Mode = nullcontext) -> Compiled:
    """The plans of the run's step as it is now, without its columns."""
    exact = replace(run.loss, precision="fp32")  # rounding is a pass of the compiler

    def loss(*arguments: Any) -> Tensor:
        with WithoutCheckpoints(), mode():  # within the recorder, so it sees each call first
            return exact(run.model, *arguments)

    step = replace(step_of(run), loss=loss, answers=answers, outputs=lambda: _computed(run))
    computed = _computed(run)
    full, short = run.order.batch_size, run.order.rows % run.order.batch_size
    isa = _native.active_isa()
    try:
        for tensor in run.data:
            require_plain(tensor)
        recordings = record_sizes(step, [size for size in (full, short) if size])
        bindings = {
            each.graph.batch_size: Binding.of(_plan(each.graph, run.loss.precision, isa), each)
            for each in recordings
        }
    except Unsupported as refusal:
        raise Unsupported(refusal.reason, refusal.where or run.loss.where) from refusal
    except (NotImplementedError, IndexError, TypeError) as error:
        raise Unsupported(str(error), run.loss.where) from error
    finally:
        _set_computed(run, computed)
    sources = [source for recording in recordings for source in recording.sources]
    return Compiled(
        bindings,
        [],
        sources,
        any(each.draws for each in recordings),
        any(each.measures for each in recordings),
    )


class Native:
    name = "native"

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def admit(self, state: RunState, step: TriedStep) -> Hashable:
        state.compiled = None
        try:
            compiled = _compile(state, step.answers)
            if compiled.measures and (name := step.snapshot.change()):
                raise Unsupported(f"the step keeps a tensor's value in `{name}`", state.loss.where)
        except Unsupported:
            step.snapshot.restore()  # the refusal may have cut the user's code short
            raise
        # Such as a buffer that a constant was worked out from.
        if not all(step.snapshot.keep_values(source) for source, _ in compiled.sources):
            raise Unsupported(f"the step uses {step.snapshot.opaque}", state.loss.where)
        state.compiled = replace(compiled, columns=list(map(as_column, state.data)), sources=[])
        return tuple([binding.plan for binding in compiled.bindings.values()])

    def differentiated(self, state: RunState) -> list[Tensor]:
        full, *short = state.compiled.bindings.values()
        if any(each.plan.has_gradient != full.plan.has_gradient for each in short):
            raise Unsupported("the short batch trains other parameters than the full one")
        return list(itertools.compress(full.parameters, full.plan.has_gradient))

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        if len(tape.parts) > 1 and any(each.checked for each in state.compiled.bindings.values()):
            # Its later passes would count as steps of their own that leave the plan's path.
            raise Unsupported("it takes several gradients of a loss in which Python tests a tensor")
        update.compiled_parts(state, tape)
        update.require_seen_by_loss(state, tape)

    def train(self, state: RunState, lr_factors: np.ndarray, auditor: Any = None) -> np.ndarray:
        losses = self._train(state, lr_factors)
        if len(losses):
            _publish_computed(state, state.step + len(losses) - 1)
        return losses

    def _train(self, state: RunState, lr_factors: np.ndarray) -> np.ndarray:
        steps = partial(self._executor.offload, execution.train_steps, state)
        factors = state.fused_factors(lr_factors)
        if not state.update:
            return steps(factors, self._executor)
        # On this thread, which has the GIL and the cache of tables.
        if state.update.bound is None:
            state.update.bound = update.bind(state)
        recorded = state.update.bound, state.update.table(lr_factors)
        state.update.places.load_measured()
        before = Saved(execution.changed_by(state, state.update.bound))
        try:
            losses = steps(factors, self._executor, recorded)
        except execution.HalfStep as half:
            before.restore()
            if not half.after:
                raise Departure from None
            losses = steps(factors[: half.after], self._executor, recorded)
        state.update.advance(lr_factors, losses)
        return losses

    def backward(self, state: RunState, draw: int, auditor: Any = None) -> Tensor:
        loss = self._executor.offload(execution.backward, state, draw, self._executor)
        _publish_computed(state, state.step)
        return loss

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
            # A part that PyTorch repeated in the backward pass would get other draws.
            direct = WithoutCheckpoints() if compiled.draws else nullcontext()
            with Following(expected) if expected else nullcontext(), direct, steady():
                yield

        if steady is Derandomized:
            state.compiled = replace(_compile(state, answers, steady), columns=compiled.columns)
        try:
            yield mode
        finally:
            state.compiled = compiled
