"""`Arm(run=f)`: the calls that a job takes, what each does in its process, and the result that they give."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner import blocks
from stagebench.runner.blame import StudyError, blame
from stagebench.runner.runs import NOT_FINITE, VERSIONS, Result, StudyJob
from stagebench.runner.worker import Worker
from stagebench.spec import Arm
from stagebench.statistics.summary import finite_or_none
from stagebench.training.interface import keyword_names, seed_all

ENGINE = "script"
_SPLITS = ("validation", "test")

Script = Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class Call:
    """Where the seeds share a test split, a script is also called without each `block` of it."""

    job: StudyJob
    block: int | None = None


def check_call(arm: Arm, has_track: bool) -> None:
    assert arm.run is not None
    names = [*arm.grid, *["data"] * (has_track and wants_data(arm.run))]
    with blame(
        f"arm {arm.name!r} cannot be called as run({', '.join(['seed', *(f'{n}=...' for n in names)])})",
        arm.run,
    ):
        inspect.signature(arm.run).bind(0, **dict.fromkeys(names))


def wants_data(script: Script) -> bool:
    return "data" in keyword_names(script, 1)


def gets_data(worker: Worker, job: StudyJob) -> bool:
    script = worker.arms[job.candidate.arm].run
    return script is not None and worker.study.has_track and wants_data(script)


def calls_of(worker: Worker, job: StudyJob) -> list[Call]:
    """None for an arm that has no script."""
    if worker.arms[job.candidate.arm].run is None:
        return []
    cut = worker.scoring.blocks
    if not (cut and blocks.place_of(job.seed) < blocks.SCRIPT_SEEDS and gets_data(worker, job)):
        return [Call(job)]
    return [Call(job, block) for block in (None, *range(len(cut.of(worker.data(job.seed)))))]


def answer(worker: Worker, call: Call) -> Result | StudyError:
    """In the call's own process. The error is that of a wrong kind of return value."""
    job, offered = call.job, {}
    script = worker.arms[job.candidate.arm].run
    assert script is not None
    if gets_data(worker, job):
        data = offered["data"] = worker.data(job.seed)
        if call.block is not None and worker.scoring.blocks:
            masks = worker.scoring.blocks.of(data)
            rows = ~masks[call.block] if len(masks) > 1 else masks[0]
            offered["data"] = replace(
                data, test=tuple(column[rows] for column in data.test), test_groups=None
            )
    torch.manual_seed(job.seed)  # also for a GPU that the script goes on to use
    seed_all(job.seed, torch.device("cpu"))
    try:
        with blame("its function", script):
            returned = script(job.seed, **{**offered, **job.candidate.config})
    except StudyError as crash:
        return crashed(str(crash).removeprefix("its function: "))
    return _result(returned, job)


def crashed(cause: str) -> Result:
    return Result(None, ENGINE, "", versions=VERSIONS, crash=cause)


def combined(answers: Mapping[int | None, Result], seconds: float) -> Result:
    """A job's result from those of its calls, by their blocks."""
    whole, others = answers[None], [answers[block] for block in range(len(answers) - 1)]
    values = [each.value if len(others) > 1 else None for each in others]
    leave_outs = blocks.defined(values) if whole.value is not None else []
    return replace(whole, leave_outs=leave_outs, costs={"wall_s": seconds})


def _result(returned: Any, job: StudyJob) -> Result | StudyError:
    """Its single numbers; whatever else it returns is left out."""
    items = returned.items() if isinstance(returned, Mapping) else ()
    single = {name: value for name, value in items if math.prod(getattr(value, "shape", ())) == 1}
    plain = {name: value.item() if hasattr(value, "item") else value for name, value in single.items()}
    figures = {
        str(name): finite_or_none(value) for name, value in plain.items() if isinstance(value, int | float)
    }
    if not figures.keys() >= {*_SPLITS}:
        return StudyError(
            f'`run` must return two numbers, as in {{"validation": 0.31, "test": 0.33}}, '
            f"but {job} returned {returned!r:.200}"
        )
    validation, test = map(figures.pop, _SPLITS)
    if validation is None or test is None:
        return crashed(NOT_FINITE)
    value = test if job.seed < FIRST_TUNING_SEED else validation
    reseeded = None if torch.initial_seed() == job.seed else torch.initial_seed()
    return Result(value, ENGINE, "", versions=VERSIONS, metrics=figures, reseeded=reseeded)
