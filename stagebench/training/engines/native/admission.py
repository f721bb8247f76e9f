"""Decides whether a run can go native, and if so leaves its plans on it."""

import threading
from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from stagebench.training.engines.native.check import check
from stagebench.training.engines.native.derandomized import Derandomized
from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench_kernels import _native
from stagebench_kernels.compiler.binding import Binding, Compiled, as_column, require_exact
from stagebench_kernels.compiler.planning.plan import build_plan
from stagebench_kernels.compiler.recording import Recording, Step, changed, record, record_sizes
from stagebench_kernels.compiler.stand_ins import require_plain
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.source import definition_line

_PLANS_KEPT = 128
_per_thread = threading.local()  # no lock to share, and none for a fork to inherit


def forget_plans() -> None:
    _per_thread.__dict__.clear()


def trained_parameters(run: RunState) -> list[Tensor]:
    """Those of a built-in optimiser come first, in its order."""
    if isinstance(run.optimizer, BuiltinOptimizer):
        stepped: list[Tensor] = [slot.parameter for slot in run.optimizer.slots.values()]
    else:
        stepped = [
            p for optimizer in run.optimizer for group in optimizer.param_groups for p in group["params"]
        ]
    wanting = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    return list({id(parameter): parameter for parameter in stepped + wanting}.values())


def step_of(run: RunState) -> Step:
    return Step(partial(run.loss, run.model), trained_parameters(run), list(run.model.buffers()), run.data)


def _bound(recording: Recording) -> Binding:
    """Runs share a plan where their recordings are identical."""
    plans = _per_thread.__dict__.setdefault("plans", OrderedDict())
    key = _native.active_isa(), recording.fingerprint()
    plan = plans[key] = plans.pop(key, None) or build_plan(recording)
    if len(plans) > _PLANS_KEPT:
        plans.popitem(last=False)
    binding = Binding.of(plan, recording)
    for tensor in binding.residents:
        require_exact(tensor)
    return binding


def _kind(run: RunState) -> tuple[Any, ...]:
    function = run.loss.function
    return getattr(function, "__code__", type(function)), type(run.model)


def _checked(run: RunState, recording: Recording, step: Step, columns: list[np.ndarray]) -> Binding:
    binding, size = _bound(recording), recording.batch_size
    if _kind(run) not in binding.plan.checked:
        draws = recording.graph.random_calls > 0
        steady = _bound(record(step, size, Derandomized())) if draws else binding
        if check(run, steady, columns, size, draws):
            binding.plan.checked.add(_kind(run))
    return binding


def admit(run: RunState) -> None:
    """Records the run's step as it is now, or raises Unsupported. Changes no tensor and no random state."""
    run.compiled = None
    step = step_of(run)
    full, short = run.order.batch_size, run.order.rows % run.order.batch_size
    try:
        for tensor in run.data:
            require_plain(tensor)
        columns = list(map(as_column, run.data))
        recordings = record_sizes(step, [size for size in (full, short) if size])
        bindings = {each.batch_size: _checked(run, each, step, columns) for each in recordings}
    except Unsupported as refusal:
        raise Unsupported(refusal.reason, refusal.where or definition_line(run.loss.function)) from refusal
    except (NotImplementedError, IndexError, TypeError) as error:
        raise Unsupported(str(error), definition_line(run.loss.function)) from error
    sources = [source for recording in recordings for source in recording.sources]
    run.compiled = Compiled(bindings, columns, sources, [p.requires_grad for p in step.parameters])


def is_stale(run: RunState) -> bool:
    """Whether a tensor that the plans took for granted has changed since `admit`."""
    compiled: Compiled = run.compiled
    parameters = compiled.bindings[run.order.batch_size].parameters
    return [p.requires_grad for p in parameters] != compiled.trainable or bool(changed(compiled.sources))
