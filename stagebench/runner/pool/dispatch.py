"""Decides where a study's runs train: here while the study is short, and then in the pool's workers.

An arm stays here if a worker might not give the same results, or if this process would miss what it does.
"""

import contextlib
import functools
import math
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stagebench.runner import scripts, shipping
from stagebench.runner.blame import StudyError
from stagebench.runner.pickling import pickled
from stagebench.runner.pool import tasks
from stagebench.runner.pool.keeper import Died, Raised, Returned, Work
from stagebench.runner.pool.parcels import Parcel, written
from stagebench.runner.pool.scheduler import Pool, Task
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.worker import Advance, Announce, Finished, Worker
from stagebench.tracks.track import Splits
from stagebench.training.interface import Indivisible, Share, describe_error

ATTEMPTS = 3  # at a run whose worker dies
_PIECE_S = 0.25  # short runs go several at a time


class _HandOver(BaseException):
    """The workers are ready. The runs that are under way here start again there."""


class _Unshippable(Exception):
    pass


@dataclass(eq=False)
class _Unit:
    """Jobs that would be one stack on vmap, and are otherwise trained in pieces."""

    jobs: list[StudyJob]
    waiting: list[StudyJob]
    whole: "_Piece | None" = None  # a piece with all the jobs, while it is under way
    error: str = ""  # that a worker met

    @property
    def arm(self) -> str:
        return self.jobs[0].candidate.arm

    @property
    def kind(self) -> tuple[str, int | None]:
        """Equal for runs that take about as long."""
        return self.arm, self.jobs[0].candidate.epochs


@dataclass(eq=False)
class _Piece:
    unit: _Unit
    jobs: list[StudyJob]
    advanced: float = 0.0


@dataclass(eq=False)
class Dispatcher:
    """Its `execute` is an `Execute`."""

    worker: Worker
    pool: Pool
    say: Announce
    obstacle: str = ""  # to shipping the study
    staying: set[str] = field(default_factory=set)  # the arms that train here
    confirmed: set[str] = field(default_factory=set)  # those that a worker has been seen to train alike
    stacking: set[tuple[str, int]] = field(default_factory=set)  # arms, with the size of a unit that stacks
    seconds: dict[tuple[str, int | None], float] = field(default_factory=dict)  # of a run, by `_Unit.kind`
    _study: Parcel | None = None
    _data: weakref.WeakKeyDictionary[Splits, Parcel] = field(default_factory=weakref.WeakKeyDictionary)

    def execute(self, jobs: Sequence[StudyJob], advance: Advance) -> Finished:
        return _Request(self, jobs, advance).results()

    def spreads(self, arm: str) -> bool:
        is_possible = self.pool.cores > 1 and self.worker.options.device == "cpu"
        return is_possible and not self.obstacle and arm not in self.staying

    def keep_here(self, arm: str, reason: str) -> None:
        if arm not in self.staying:
            self.staying.add(arm)
            self.say(f"arm {arm!r} trains in this process, not in one for each core: {reason}")

    def give_up(self, obstacle: str) -> None:
        if not self.obstacle:
            self.obstacle, tasks.unshipped[id(self.worker)] = obstacle, self.worker
            has_scripts = any(arm.run for arm in self.worker.study.arms)
            where = "in this process" + ", and its scripts in forks of it" * has_scripts
            self.say(f"the study cannot be sent to worker processes ({obstacle}), so it runs {where}")

    def shipment(self, seeds: Sequence[int]) -> tasks.Shipment:
        data = {seed: self.worker.data(seed) for seed in seeds}
        try:
            if self._study is None:
                if name := shipping.patched_name():
                    raise _Unshippable(f"your code has replaced `{name}`")
                self._study = written(shipping.packed(self.worker, shares_files=True), self.pool.folder)
            for splits in data.values():
                if splits not in self._data:
                    self._data[splits] = written(pickled(splits, shares_files=True), self.pool.folder)
        except Exception as error:
            self.give_up(str(error) if isinstance(error, _Unshippable) else describe_error(error))
            raise _Unshippable from None
        return tasks.Shipment(self._study, {seed: self._data[splits] for seed, splits in data.items()})


class _Request:
    """One call of `execute`. To the pool it is an `Order`."""

    def __init__(self, dispatcher: Dispatcher, jobs: Sequence[StudyJob], advance: Advance) -> None:
        self._dispatcher, self._worker, self._pool = dispatcher, dispatcher.worker, dispatcher.pool
        self._advance = advance
        self.inbox: deque[tuple[Task | None, Any]] = deque()
        self._left = {job.key: job for job in jobs}
        trained = [job for job in jobs if not self._worker.arms[job.candidate.arm].run]
        self._units = [_Unit(unit, _by_seed_if_sourced(unit)) for unit in self._worker.units(trained)]
        self._calls = deque(call for job in jobs for call in scripts.calls_of(self._worker, job))
        self._parts = Counter(call.job.key for call in self._calls)
        self._answers: dict[str, dict[int | None, Result]] = {key: {} for key in self._parts}
        self._seconds = dict.fromkeys(self._parts, 0.0)
        self._probing: set[str] = set()
        self._deaths: Counter[str] = Counter()
        self._began, self._to_train, self._trained = time.process_time(), len(trained), 0.0

    def results(self) -> Finished:
        with self._pool.serving(self):
            while self._left:
                if self.inbox:
                    task, message = self.inbox.popleft()
                    if task is not None:
                        yield from self._hear(task, message)
                    elif not isinstance(message, _Unshippable):
                        raise message
                elif here := [unit for unit in self._units if unit.waiting and self._is_here(unit)]:
                    yield from self._train_here(here[0])
                else:
                    self._pool.wait(self)

    def take(self) -> Task | None:
        return self._call_task() if self._calls else self._training_task()

    def _is_here(self, unit: _Unit) -> bool:
        return bool(unit.error) or not (self._dispatcher.spreads(unit.arm) and self._pool.has_begun)

    def _train_here(self, unit: _Unit) -> Finished:
        dispatcher, counted = self._dispatcher, time.process_time()
        piece = self._piece_of(unit, len(unit.waiting))
        may_leave = dispatcher.spreads(unit.arm) and not unit.error
        state = self._worker.shared_state(unit.arm) if may_leave else None

        def advance(runs: float) -> None:
            nonlocal counted
            self._advance(runs)
            piece.advanced += runs
            self._trained += runs
            earlier, counted = counted, time.process_time()
            ahead = self._trained and (counted - self._began) * (self._to_train / self._trained - 1)
            if state and dispatcher.spreads(unit.arm) and self._pool.takes_over(counted - earlier, ahead):
                if not (name := state.change()):
                    raise _HandOver
                dispatcher.keep_here(unit.arm, _changing(name))

        try:
            with contextlib.closing(self._worker.train(piece.jobs, advance, self._start(piece))) as finished:
                for job, result in finished:
                    if self._left.pop(job.key, None):
                        piece.advanced -= 1
                        yield job, result
        except Indivisible:
            dispatcher.stacking.add((unit.arm, len(unit.jobs)))
        except _HandOver:
            pass
        else:
            if unit.error:
                dispatcher.keep_here(unit.arm, f"only in a worker does it fail ({unit.error})")
        self._put_back(piece)

    def _call_task(self) -> Task:
        call, dispatcher = self._calls[0], self._dispatcher
        if dispatcher.obstacle:
            shipment, host = tasks.Shipment(id(self._worker), {}), dispatcher
        else:
            seeds = [call.job.seed] if scripts.gets_data(self._worker, call.job) else []
            shipment, host = dispatcher.shipment(seeds), None
        work = Work(functools.partial(tasks.call_script, shipment, call), prepare=shipment.opened)
        return Task(work, self._calls.popleft(), host)

    def _training_task(self) -> Task | None:
        dispatcher = self._dispatcher
        units = [unit for unit in self._units if unit.waiting and not self._is_here(unit)]
        if untried := [unit for unit in units if unit.arm not in dispatcher.confirmed | self._probing]:
            job = untried[0].waiting[0]
            work = Work(functools.partial(tasks.probe, dispatcher.shipment([job.seed]), job))
            self._probing.add(job.candidate.arm)
            return Task(work, job)
        if not (units := [unit for unit in units if unit.arm in dispatcher.confirmed]):
            return None
        unit = max(units, key=lambda unit: dispatcher.seconds.get(unit.kind, math.inf))  # the short ones last
        fitting = int(_PIECE_S // dispatcher.seconds.get(unit.kind, math.inf))
        fair = sum(len(each.waiting) for each in units) // (2 * self._pool.cores)
        is_suspect = unit.waiting[0].key in self._deaths  # and goes alone, to show whether it was the cause
        piece = self._piece_of(unit, 1 if is_suspect else max(1, min(fitting, fair)))
        shipment = dispatcher.shipment([job.seed for job in piece.jobs])
        return Task(Work(functools.partial(tasks.train, shipment, piece.jobs, self._start(piece))), piece)

    def _hear(self, task: Task, message: Any) -> Finished:
        match task.subject, message:
            case _, tasks.Printed(stream, text):
                getattr(sys, stream).write(text)
            case _, tasks.Announced(line):
                self._dispatcher.say(line)
            case _Piece() as piece, tasks.Advanced(runs):
                piece.advanced += runs
                self._advance(runs)
            case _Piece() as piece, _:
                yield from self._hear_of_piece(piece, message)
            case StudyJob() as job, _:
                self._hear_of_probe(job, message)
            case scripts.Call() as call, Raised(error):
                if task.host is not None:
                    raise StudyError(f"cannot start a process for {call.job}: {error}")
                self._dispatcher.give_up(error)
                self._calls.append(call)
            case scripts.Call() as call, Died() | Returned():
                yield from self._hear_of_call(call, message)

    def _hear_of_call(self, call: scripts.Call, ending: Returned | Died) -> Finished:
        answer = ending.value if isinstance(ending, Returned) else scripts.crashed(str(ending))
        if isinstance(answer, StudyError):
            raise answer
        answers = self._answers[key := call.job.key]
        answers[call.block] = answer
        self._seconds[key] += ending.seconds
        self._advance(1 / self._parts[key])
        if len(answers) == self._parts[key]:
            yield self._left.pop(key), scripts.combined(answers, self._seconds[key])

    def _hear_of_probe(self, job: StudyJob, ending: Returned | Raised | Died) -> None:
        dispatcher, arm = self._dispatcher, job.candidate.arm
        self._probing.remove(arm)
        if not isinstance(ending, Returned):
            dispatcher.give_up(ending.error if isinstance(ending, Raised) else f"of a first worker, {ending}")
            return
        if isinstance(figures := tasks.first_figures(self._worker, job), tasks.Changes):
            dispatcher.keep_here(arm, _changing(figures.name))
        elif figures != ending.value.figures:
            dispatcher.keep_here(
                arm, "a worker's first steps differ, so it needs something that is set up here"
            )
        else:
            dispatcher.confirmed.add(arm)
            self._pool.make_room(ending.value.run_bytes)

    def _hear_of_piece(self, piece: _Piece, ending: Returned | Raised | Died) -> Finished:
        dispatcher, unit = self._dispatcher, piece.unit
        match ending:
            case Returned(dict() as results, seconds):
                dispatcher.seconds[unit.kind] = max(seconds / len(piece.jobs), 1e-6)
                new = [job for job in piece.jobs if self._left.pop(job.key, None)]
                self._advance(len(new) - piece.advanced)
                for job in new:
                    yield job, self._worker.with_notes(unit.arm, results[job.key])
                return
            case Returned(tasks.Stacks()):
                dispatcher.stacking.add((unit.arm, len(unit.jobs)))
            case Raised(error):  # a true mistake comes again in this process, with its traceback
                unit.error = error
            case Returned(tasks.Changes(name)):
                dispatcher.keep_here(unit.arm, _changing(name))
            case Died():
                self._deaths.update(job.key for job in piece.jobs)
                if self._deaths[piece.jobs[0].key] >= ATTEMPTS:
                    raise StudyError(
                        f"{piece.jobs[0]} was tried {ATTEMPTS} times, and {ending}. If memory ran out, "
                        f"use fewer --threads; the finished runs are saved for --resume"
                    )
        self._put_back(piece)

    def _piece_of(self, unit: _Unit, most: int) -> _Piece:
        """A stack trains as a whole, whichever of its results are in already."""
        jobs = unit.waiting[:most]
        is_whole = len(jobs) == len(unit.jobs) or (unit.arm, len(unit.jobs)) in self._dispatcher.stacking
        return _Piece(unit, unit.jobs if is_whole else jobs)

    def _start(self, piece: _Piece) -> Share:
        unit = piece.unit
        del unit.waiting[: len(piece.jobs)]
        unit.whole = piece if piece.jobs is unit.jobs else None
        return Share(len(unit.jobs), is_whole=unit.whole is piece)

    def _put_back(self, piece: _Piece) -> None:
        self._advance(-piece.advanced)
        if (unit := piece.unit).whole in (None, piece):
            unit.waiting[:0], unit.whole = [job for job in piece.jobs if job.key in self._left], None


def _by_seed_if_sourced(jobs: list[StudyJob]) -> list[StudyJob]:
    """A piece's runs then share their sources, which each worker trains for itself."""
    return sorted(jobs, key=lambda job: job.seed if job.candidate.source else 0)


def _changing(name: str) -> str:
    return f"its runs share `{name}`, and change it"
