"""Trains lists of jobs, and hands each run over as it finishes."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .. import resources
from ..errors import InputError
from .admission import Admission, Profiles
from .handle import Run, carry_out
from .memory import Memory
from .process import borrowed, resolve_device
from .recipe import ENGINES, Job, Recipe, check_count
from .scheduler import Scheduler
from .source import definition_line
from .start import Starter
from .streams import Streams
from .trainer import Entangled, Trainer


class Machine(NamedTuple):
    engine: str = "compiled"
    device: str | torch.device = "cpu"
    threads: int | None = None


@dataclass(frozen=True)
class Group:
    """Jobs of one recipe."""

    recipe: Recipe
    jobs: Sequence[Job]
    # Gets one line for each distinct reason for a slower engine.
    announce: Callable[[str], None] = lambda line: print(f"stagebench: {line}", file=sys.stderr)
    profiles: Profiles = field(default_factory=dict)  # groups that share these try each kind of step once
    blame: Callable[[], AbstractContextManager[None]] = nullcontext  # each run happens inside it


class Position(NamedTuple):
    group: int
    job: int


Finished = Generator[tuple[Position, Run], None, None]


def run_groups(
    groups: Sequence[Group],
    machine: Machine,
    *,
    progress: Callable[[float], None] | None = None,
    kept_runs: int = 1,
    make_trainer: Callable[[Recipe, Admission, Memory, Scheduler], Trainer] = Trainer,
) -> Finished:
    """The groups take turns to start a run, so that one's Python overlaps another's kernels.

    Only a bounded number of runs is under way; closing the generator stops them. `progress` gets increments
    that add up to 1 for each run. `kept_runs` is how many finished runs the caller holds at once, for the
    memory estimate.
    """
    device = _checked_device(machine)
    threads, memory = int(machine.threads or resources.usable_cores()), Memory(device, kept_runs)
    admissions = []
    for group in groups:
        with group.blame():
            group.recipe.check({id(job.config): job.config for job in group.jobs}.values())
        once, line = functools.cache(group.announce), definition_line(group.recipe.make_model)
        admissions.append(Admission(machine.engine, device, once, line, group.profiles))

    def make_trainers(numbers: set[int], alone: bool) -> dict[int, Trainer]:
        scheduler = Scheduler(threads, Streams(device), memory.available)
        scheduler.alone = alone
        return {n: make_trainer(groups[n].recipe, admissions[n], memory, scheduler) for n in numbers}

    return _run(make_trainers, groups, progress or (lambda _: None))


def _checked_device(machine: Machine) -> torch.device:
    if machine.engine not in ENGINES:
        raise InputError(f"unknown engine {machine.engine!r}: use one of {', '.join(ENGINES)}")
    if machine.engine == "native" and str(machine.device).startswith("cuda"):
        raise InputError("the native engine runs on the CPU; on cuda use vmap, eager or compiled")
    device = resolve_device(machine.device)
    if machine.threads is not None:
        check_count("threads", machine.threads)
    return device


def _run(
    make_trainers: Callable[[set[int], bool], dict[int, Trainer]],
    groups: Sequence[Group],
    progress: Callable[[float], None],
) -> Finished:
    every = [Position(n, job) for n, group in enumerate(groups) for job in range(len(group.jobs))]
    # The progress of each job that has not finished.
    reported = dict.fromkeys(sorted(every, key=lambda position: position.job), 0.0)

    def report(position: Position, fraction: float) -> None:
        if (increment := min(fraction, 1.0) - reported[position]) > 0:
            reported[position] += increment
            progress(increment)

    entangled: set[int] = set()  # once there is one, the groups go one after another
    while reported:
        first = next(iter(reported)).group
        positions = [position for position in reported if not entangled or position.group == first]
        trainers = make_trainers({position.group for position in positions}, first in entangled)
        try:
            for position, run in _schedule(trainers, groups, positions, report):
                report(position, 1.0)
                del reported[position]
                yield position, run
        except Entangled as shared:
            entangled.update(n for n, trainer in trainers.items() if trainer is shared.trainer)
            shared.trainer.admission.announce(
                f"training one run at a time: they share `{shared.name}`, and change it"
            )


def _schedule(
    trainers: Mapping[int, Trainer],
    groups: Sequence[Group],
    positions: Sequence[Position],
    report: Callable[[Position, float], None],
) -> Finished:
    first = trainers[positions[0].group]
    scheduler, streams = first.scheduler, first.streams
    starters = {}
    for number in trainers:
        with groups[number].blame():
            starters[number] = Starter(groups[number].recipe, streams.device, first.memory)

    def body(position: Position) -> tuple[Position, Run]:
        number, group = position.group, groups[position.group]
        job, advance = group.jobs[position.job], functools.partial(report, position)
        with group.blame():
            return position, carry_out(trainers[number], starters[number], group.recipe, job, advance)

    # Around the native engine PyTorch gets one thread, so that no result depends on the thread count.
    threads = 1 if first.admission.candidates(stepwise=False)[0] == "native" else scheduler.threads
    finished = scheduler.run(functools.partial(body, position) for position in positions)
    try:
        for _ in positions:
            with borrowed(streams, threads):
                (position, run), seconds = next(finished)
            yield position, dataclasses.replace(run, cost=dataclasses.replace(run.cost, wall_s=seconds))
    finally:
        with borrowed(streams, threads):
            scheduler.close()
