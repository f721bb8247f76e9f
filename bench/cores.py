"""Simulates how busy the pool keeps many cores, from the CPU times of a real run on one thread.

    python -m bench.cores [studies|suite|ladder|STUDY ...] [--cores 16] [--times build/cores]

`studies` is the five built-in ones in one command. Measured times are kept, and used again.

The simulation follows the pool's rules. The command's own work is serial, and hands out no run meanwhile.
Until the workers have started, one core trains. A round of runs ends before its study's next begins, and
studies overlap unless they are a ladder's rungs. The cores that no run has are shared among the runs.
The first figure takes them to be of no help, and the second to speed up the kernels perfectly, as far as a
plan can use them. Neither counts what each worker repeats: its audits, and the sources that it needs.
"""

import argparse
import importlib
import json
import math
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import stagebench
from stagebench import Arm
from stagebench.runner.ledger import Ledger
from stagebench.runner.session import Session
from stagebench.runner.worker import Worker
from stagebench.studies import NAMES
from stagebench_kernels import _native

KERNEL_CALLS = ("train", "differentiate")
START_S = 2.5  # until the workers take over: from the start of several studies, or from the checks of one


class Run(NamedTuple):
    python: float  # CPU seconds
    kernels: float
    useful: int  # threads that its plan can use

    def seconds(self, cores: int) -> float:
        return self.python + self.kernels / min(cores, self.useful)


class Round(NamedTuple):
    serial: float  # the command's own CPU seconds before it
    runs: list[Run]


def measure(subject) -> list[list[Round]]:
    """The rounds of each study. A study's last has no runs."""
    studies, calls, mark = [], [], time.process_time()
    run_study, obtain, train = Session.run, Ledger.obtain, Worker.train

    def lap() -> float:
        nonlocal mark
        earlier, mark = mark, time.process_time()
        return mark - earlier

    def watched_study(*arguments):
        studies.append([])
        result = run_study(*arguments)
        studies[-1].append(Round(lap(), []))
        return result

    def watched_round(*arguments, **keywords):
        studies[-1].append(Round(lap(), []))
        return obtain(*arguments, **keywords)

    def watched_unit(worker, jobs, *arguments):
        calls.clear()
        yield from train(worker, jobs, *arguments)
        kernels, useful = sum(seconds for seconds, _ in calls), max((n for _, n in calls), default=1)
        studies[-1][-1].runs.extend(
            [Run((lap() - kernels) / len(jobs), kernels / len(jobs), useful)] * len(jobs)
        )

    def watched(call):
        def timed(plans, *arguments):
            start = time.thread_time()
            try:
                return call(plans, *arguments)
            finally:
                useful = plans[0][0].useful_threads if isinstance(plans, list) else 1
                calls.append((time.thread_time() - start, useful))

        return timed

    patches = [
        (Session, "run", watched_study),
        (Ledger, "obtain", watched_round),
        (Worker, "train", watched_unit),
    ]
    with ExitStack() as stack:
        for patch in patches + [(_native, name, watched(getattr(_native, name))) for name in KERNEL_CALLS]:
            stack.enter_context(mock.patch.object(*patch))
        subject.run(out=None, threads=1, quiet=True)
    return studies


def simulate(studies: list[list[Round]], cores: int, lends: bool, start: float) -> float:
    """The seconds that these studies take side by side."""
    left, due = [deque(rounds) for rounds in studies], deque(range(len(studies)))
    waiting: deque[tuple[int, Run]] = deque()
    running: list[list] = []  # a study's index, its run, and the share of that run that is left
    now, serial = 0.0, None  # what is left of the command's work for the first study that is due
    while due or waiting or running:
        workers = cores if now >= start else 1
        while serial is None and waiting and len(running) < workers:
            running.append([*waiting.popleft(), 1.0])
        if serial is None and due:
            serial = left[due[0]][0].serial
        each, extra = divmod(workers, len(running) or 1)
        lengths = [run.seconds(each + (i < extra) if lends else 1) for i, (_, run, _) in enumerate(running)]
        ends = [share * length for (_, _, share), length in zip(running, lengths, strict=True)]
        span = min([*ends, math.inf if serial is None else serial, start - now if now < start else math.inf])
        now += span
        for entry, length in zip(running, lengths, strict=True):
            entry[2] -= span / length
        freed = {index for index, _, share in running if share < 1e-9}
        running = [entry for entry in running if entry[2] >= 1e-9]
        if serial is not None and (serial := serial - span) < 1e-9:
            index, serial = due.popleft(), None
            waiting += [(index, run) for run in left[index].popleft().runs]
            freed.add(index)
        due += [index for index in freed - {entry[0] for entry in (*waiting, *running)} if left[index]]
    return now


def subject_of(name: str):
    if name == "suite":
        return stagebench.standard_suite(name, idea=Arm("adam", optimizer="adam"))
    if name == "ladder":
        return stagebench.ladder(name, Arm("adam", optimizer="adam"))
    return importlib.import_module(f"stagebench.studies.{name}").study()


def times_of(name: str, folder: Path) -> list[list[Round]]:
    if name == "studies":
        return [study for each in NAMES for study in times_of(each, folder)]
    if not (file := folder / f"{name}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(measure(subject_of(name))))
    studies = json.loads(file.read_text())
    studies = [[Round(serial, [Run(*run) for run in runs]) for serial, runs in rounds] for rounds in studies]
    return [[each for rounds in studies for each in rounds]] if name == "ladder" else studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["studies", "suite", "ladder"])
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--times", type=Path, default=Path("build/cores"))
    options = parser.parse_args()
    print(f"{'':20}  runs  rounds  CPU s  serial s  busy cores  with lent cores")
    for name in options.names:
        studies = times_of(name, options.times)
        rounds = [each for study in studies for each in study]
        serial, runs = sum(each.serial for each in rounds), [run for each in rounds for run in each.runs]
        total = serial + sum(run.seconds(1) for run in runs)
        start = START_S + (rounds[0].serial if name in NAMES else 0)
        alone, lent = (total / simulate(studies, options.cores, lends, start) for lends in (False, True))
        print(
            f"{name:20}  {len(runs):4}  {sum(bool(each.runs) for each in rounds):6}  {total:5.0f}  "
            f"{serial:8.1f}  {alone:10.1f}  {lent:15.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
