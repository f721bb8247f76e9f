"""Decides whether a run can go native, and if so leaves its plans on it."""

import threading
from collections import OrderedDict
from typing import Any

import numpy as np
from torch import Tensor

from ... import _native
from ..source import definition_line
from ..state import RunState, Unsupported
from .binding import Binding, Compiled, as_column, require_exact
from .check import check
from .derandomized import Derandomized
from .planning.plan import build_plan
from .recording import Recording, changed, record, trained_parameters
from .stand_ins import require_plain

_PLANS_KEPT = 128
_per_thread = threading.local()  # no lock to share, and none for a fork to inherit


def forget_plans() -> None:
    _per_thread.__dict__.clear()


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


def _checked(
    run: RunState, recording: Recording, parameters: list[Tensor], columns: list[np.ndarray]
) -> Binding:
    binding, size = _bound(recording), recording.batch_size
    if _kind(run) not in binding.plan.checked:
        draws = recording.graph.random_calls > 0
        steady = _bound(record(run, parameters, size, Derandomized())) if draws else binding
        if check(run, steady, columns, size, draws):
            binding.plan.checked.add(_kind(run))
    return binding


def admit(run: RunState) -> None:
    """Records the run's step as it is now, or raises Unsupported. Changes no tensor and no random state."""
    run.compiled = None
    parameters = trained_parameters(run)
    full, short = run.order.batch_size, run.order.rows % run.order.batch_size
    try:
        for tensor in run.data:
            require_plain(tensor)
        columns = list(map(as_column, run.data))
        recordings = [record(run, parameters, size) for size in (full, short) if size]
        bindings = {each.batch_size: _checked(run, each, parameters, columns) for each in recordings}
    except Unsupported as refusal:
        raise Unsupported(refusal.reason, refusal.where or definition_line(run.loss.function)) from refusal
    except (NotImplementedError, IndexError, TypeError) as error:
        raise Unsupported(str(error), definition_line(run.loss.function)) from error
    sources = [source for recording in recordings for source in recording.sources]
    run.compiled = Compiled(bindings, columns, sources, [p.requires_grad for p in parameters])


def is_stale(run: RunState) -> bool:
    """Whether a tensor that the plans took for granted has changed since `admit`."""
    compiled: Compiled = run.compiled
    parameters = compiled.bindings[run.order.batch_size].parameters
    return [p.requires_grad for p in parameters] != compiled.trainable or bool(changed(compiled.sources))
