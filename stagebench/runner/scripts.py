"""`Arm(run=f)`: each call in a forked process, so that its crash and its global state reach no other run."""

import contextlib
import dataclasses
import inspect
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import threadpoolctl
import torch

from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner.blame import StudyError, blame
from stagebench.runner.runs import NOT_FINITE, VERSIONS, Result, StudyJob
from stagebench.runner.seeding import DataOf
from stagebench.spec import Arm
from stagebench.statistics.summary import finite_or_none
from stagebench.training.interface import keyword_names, seed_all

ENGINE = "script"
_SPLITS = ("validation", "test")
_POLL_S = 0.2  # a crashed run's own children can keep its pipe open

Script = Callable[..., Mapping[str, Any]]


def takes(script: Script, keyword: str) -> bool:
    with contextlib.suppress(TypeError):
        inspect.signature(script).bind_partial(0, **{keyword: None})
        return True
    return False


def check_call(arm: Arm, has_track: bool) -> None:
    assert arm.run is not None
    names = [*arm.grid, *["data"] * (has_track and wants_data(arm.run))]
    with blame(
        f"arm {arm.name!r} cannot be called as run({', '.join(['seed', *(f'{n}=...' for n in names)])})",
        arm.run,
    ):
        inspect.signature(arm.run).bind(0, **dict.fromkeys(names))


def run_scripts(
    calls: Sequence[tuple[StudyJob, Script]],
    data: DataOf | None,
    cores: int,
    advance: Callable[[float], None],
) -> Generator[tuple[StudyJob, Result], None, None]:
    waiting = list(reversed(calls))
    running: list[_Call] = []
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                job, script = waiting.pop()
                offered = {"data": data(job.seed)} if data and wants_data(script) else {}
                running.append(_Call(job, script, {**offered, **job.candidate.config}))
            wait([call.pipe for call in running], _POLL_S)
            for call in [call for call in running if call.pipe.poll() or not call.process.is_alive()]:
                result = call.result()
                running.remove(call)
                advance(1)
                yield call.job, result
    finally:
        for call in running:
            call.end()


def wants_data(script: Script) -> bool:
    return "data" in keyword_names(script, 1)


class _Call:
    def __init__(self, job: StudyJob, script: Script, keywords: Mapping[str, Any]) -> None:
        self.job, self._started = job, time.perf_counter()
        context = multiprocessing.get_context("fork")
        self.pipe, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_answer, args=(sender, job, script, keywords))
        # From a new thread: OpenMP hangs in the child of one that has used it.
        starter = threading.Thread(target=self.process.start)
        starter.start()
        starter.join()
        sender.close()
        if self.process.pid is None:
            raise StudyError(f"cannot start a process for {job}")

    def result(self) -> Result:
        answer = None
        with contextlib.suppress(EOFError):
            if self.pipe.poll():
                answer = self.pipe.recv()
        self.process.join(timeout=60)  # it may still be writing its own logs
        self.end()
        if isinstance(answer, StudyError):
            raise answer
        result = answer or _crashed(_ending(self.process.exitcode or 0))
        return dataclasses.replace(result, costs={"wall_s": time.perf_counter() - self._started})

    def end(self) -> None:
        """With whatever it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _crashed(cause: str) -> Result:
    return Result(None, ENGINE, "", versions=VERSIONS, crash=cause)


def _ending(status: int) -> str:
    if status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process ended with status {status}, and returned nothing"


def _answer(pipe: Connection, job: StudyJob, script: Script, keywords: Mapping[str, Any]) -> None:
    """In the child. Sends the result, or the error of a wrong kind of return value."""
    os.setpgid(0, 0)
    os.dup2(2, 1)  # stdout is for results
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv = sys.argv[:1]  # a script's argparse must not meet our flags
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1)
    torch.set_num_threads(1)
    torch.manual_seed(job.seed)  # also for a GPU that the script goes on to use
    seed_all(job.seed, torch.device("cpu"))
    answer: Result | StudyError
    try:
        with blame("its function", script):
            returned = script(job.seed, **keywords)
    except StudyError as crash:
        answer = _crashed(str(crash).removeprefix("its function: "))
    else:
        answer = _result(returned, job)
    pipe.send(answer)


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
        return _crashed(NOT_FINITE)
    value = test if job.seed < FIRST_TUNING_SEED else validation
    reseeded = None if torch.initial_seed() == job.seed else torch.initial_seed()
    return Result(value, ENGINE, "", versions=VERSIONS, metrics=figures, reseeded=reseeded)
