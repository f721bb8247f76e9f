"""Kills `stagebench run` at random moments, and checks that each `--resume` gives the unbroken run's report.

python -m bench.kills [--kills 20] [--signal KILL|INT] [arguments of stagebench.run]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagebench import run

STUDIES = ["partitioned_trunk", "--compiled"]

# Real processes, forked from one that has imported torch already, so that the kills land in the work.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["stagebench.runner.batch"])


@dataclass(frozen=True)
class Kill:
    after_s: float
    answered_s: float  # from the signal to the end of the process
    reused: int
    runs: int
    same_report: bool


def _command(argv: Sequence[str], started: Any, prepare: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare is not None:
        prepare()
    started.send(None)
    sys.exit(run.main(argv))


@contextlib.contextmanager
def running(argv: Sequence[str], prepare: Callable[[], None] | None = None) -> Iterator[Any]:
    """The command in a process of its own, which calls `prepare` first and does not outlive the block."""
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=_command, args=(argv, theirs, prepare))
    process.start()
    try:
        if not ours.poll(120):
            raise RuntimeError("the command did not start")
        yield process
    finally:
        process.kill()
        process.join()


def _silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _finish(argv: Sequence[str], out: Path) -> tuple[list[Any], list[Any], float]:
    """The reports without their `runtime`, those `runtime` objects, and the seconds that it took."""
    with running([*argv, "--out", str(out)], _silence) as process:
        started = time.monotonic()
        process.join()
        seconds = time.monotonic() - started
    if process.exitcode != 0:
        raise RuntimeError(f"stagebench run {' '.join(argv)} ended with status {process.exitcode}")
    reports = [json.loads(path.read_text()) for path in sorted(out.glob("*/report.json"))]
    return reports, [report["bench_report"].pop("runtime") for report in reports], seconds


def kills(argv: Sequence[str], count: int, sent: int = signal.SIGKILL) -> Iterator[Kill]:
    moments = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        unbroken, _, seconds = _finish(argv, Path(folder, "unbroken"))
        for number in range(count):
            share = (number + moments.random()) / count
            while True:
                out, after = Path(tempfile.mkdtemp(dir=folder)), share * seconds
                with running([*argv, "--out", str(out)], _silence) as process:
                    started = time.monotonic()
                    process.join(after)
                    signalled = time.monotonic()
                    if process.is_alive():
                        os.kill(process.pid, sent)
                    process.join()
                    answered = time.monotonic() - signalled
                if process.exitcode != 0:
                    break
                seconds = 0.9 * (signalled - started)  # it had finished, and a miss does not count
            resumed, runtimes, _ = _finish([*argv, "--resume"], out)
            reused, runs = (sum(runtime[key] for runtime in runtimes) for key in ("runs_reused", "runs"))
            yield Kill(after, answered, reused, runs, resumed == unbroken)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--signal", choices=["KILL", "INT"], default="KILL")
    flags, argv = parser.parse_known_args()
    same = 0
    for kill in kills(argv or STUDIES, flags.kills, signal.Signals[f"SIG{flags.signal}"]):
        same += kill.same_report
        print(
            f"signal after {kill.after_s:.2f} s, gone in {kill.answered_s:.2f} s; reused {kill.reused} of "
            f"{kill.runs} runs; {'the same report' if kill.same_report else 'ANOTHER REPORT'}",
            flush=True,
        )
    print(f"{same} of {flags.kills} resumed to the same report")
    return int(same < flags.kills)


if __name__ == "__main__":
    sys.exit(main())
