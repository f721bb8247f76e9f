"""Answers requests for results: from saved runs where it can, else by training and saving at once."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from stagebench.runner.progress import Display
from stagebench.runner.runs import NOT_FINITE, VERSIONS, Result, StudyJob
from stagebench.runner.saving.resumption import SavedRuns
from stagebench.runner.worker import Execute
from stagebench_kernels.errors import InputError


class Ledger:
    def __init__(self, display: Display) -> None:
        self._display = display
        self.elapsed: dict[str, float] = defaultdict(float)  # by arm: the seconds spent waiting for its runs
        self.saved: SavedRuns | None = None
        self.results: dict[str, tuple[StudyJob, Result]] = {}  # all that was asked for
        self.reused: list[Result] = []

    def obtain(self, jobs: Sequence[StudyJob], execute: Execute) -> list[Result]:
        saved = self.saved.results if self.saved else {}
        unseen = {job.key: job for job in jobs if job.key not in self.results}
        missing = [job for key, job in unseen.items() if key not in saved]
        if unseen:
            self._display.begin(len(missing), len(unseen) - len(missing))
        for key, job in unseen.items():
            if key in saved:
                self._enter(job, saved[key])
                self.reused.append(saved[key])
        if missing:
            last = time.perf_counter()
            with contextlib.closing(execute(missing, self._display.advance)) as finished:
                for job, result in finished:
                    if self.saved is not None:
                        self.saved.add(job, result)
                    self._enter(job, result)
                    began, last = last, time.perf_counter()
                    self.elapsed[job.candidate.arm] += last - began
        for arm in dict.fromkeys(job.candidate.arm for job in unseen.values()):
            if all(result.crash not in (None, NOT_FINITE) for result in self.of_arm(arm)):
                raise InputError(f"every run of arm {arm!r} crashed: {self.of_arm(arm)[0].crash}")
        return [self.results[job.key][1] for job in jobs]

    def of_arm(self, name: str) -> list[Result]:
        return [result for job, result in self.results.values() if job.candidate.arm == name]

    def seconds_of(self, arm: str, cores: int | None) -> float:
        """Summed over cores. A run's Python overlaps another's kernels, so the cores' time is a bound."""
        reused = set(map(id, self.reused))
        seconds = [(id(result) in reused, result.costs.get("wall_s") or 0.0) for result in self.of_arm(arm)]
        earlier, now = (sum(taken for was, taken in seconds if was == wanted) for wanted in (True, False))
        return earlier + (now if cores is None else min(now, cores * self.elapsed[arm]))

    @property
    def versions(self) -> dict[str, str]:
        return (self.saved.packages if self.saved else {}) | VERSIONS

    def reused_from(self) -> list[dict[str, Any]]:
        """The reused runs that were trained under other versions than today's, by those versions."""
        current = self.versions
        counts: Counter[tuple[Any, bool]] = Counter()
        for result in self.reused:
            others = [(name, old) for name, old in result.versions.items() if current.get(name, old) != old]
            if others:
                counts[tuple(others), result.trusted] += 1
        return [
            {"runs": n, "versions": dict(old), "trusted": trusted} for (old, trusted), n in counts.items()
        ]

    def _enter(self, job: StudyJob, result: Result) -> None:
        self.results[job.key] = job, result
        for line in (result.engine_note or "").splitlines():
            self._display.say(line)
        if result.crash:
            self._display.say(f"{job} counts as diverged: {result.crash}")
