"""Which model of a run is tested: the last, or the one that was best on validation."""

import math
from collections.abc import Iterator
from typing import Literal

from stagebench.runner.spaces import probing_configs
from stagebench.spec import Arm, StudySpec
from stagebench.training.interface import Handle, call_with, keyword_names, parameters_of

Select = Literal["best", "last"]

MOST_VALIDATIONS = 25
_CROWDING = 1.5  # validations are closer early on, where a run that soon overfits has its best point
_PROBED_STEPS = 1000


def select_of(study: StudySpec) -> Select:
    """An earlier checkpoint counts only if a shorter run would have ended with it, and then in all arms."""
    if study.select is not None:
        return study.select
    return "last" if study.protocol == "stage2" or any(map(_depends_on_its_end, study.arms)) else "best"


def next_validation(in_epochs: bool, run: Handle) -> int:
    """The step of the run's next validation. With `in_epochs`, it is at the end of an epoch."""
    unit = run.steps_per_epoch if in_epochs else 1
    return next(unit * point for point in _points(run.steps // unit) if unit * point > run.step)


def validation_count(length: int) -> int:
    return min(length, MOST_VALIDATIONS)


def _points(length: int) -> Iterator[int]:
    """They go on past the budget, as a procedure may."""
    count = validation_count(length)
    for k in range(1, count + 1):
        yield max(k, math.ceil(length * (k / count) ** _CROWDING))
    yield from range(length, 1 << 62, math.ceil(length / count))


def _depends_on_its_end(arm: Arm) -> bool:
    if arm.run is not None:
        return False
    of_optimizer = parameters_of(arm.optimizer) if callable(arm.optimizer) else ()
    return bool(
        arm.after_step
        or arm.procedure
        or (arm.loss is not None and "progress" in keyword_names(arm.loss, 1))
        or any(p.name in ("steps", "epochs") and p.default in (None, p.empty) for p in of_optimizer)
        or _schedule_reads_the_budget(arm)
    )


def _schedule_reads_the_budget(arm: Arm) -> bool:
    """A warm-up or a cycle is the same in a run of any length. A decay is not."""
    if not (schedule := arm.schedule):
        return False
    try:
        return any(
            call_with(schedule, config, step, _PROBED_STEPS)
            != call_with(schedule, config, step, 2 * _PROBED_STEPS)
            for config in probing_configs(arm.grid)
            for step in range(_PROBED_STEPS)
        )
    except Exception:  # it needs what only a run has, or has a mistake, which the checks will name
        return True
