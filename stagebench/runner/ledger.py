"""Answers requests for results: from saved runs where it can, else by training and saving at once."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from stagebench.runner.progress import Display
from stagebench.runner.runs import VERSIONS, Result, StudyJob
from stagebench.runner.worker import Execute
from stagebench_kernels.errors import InputError


class Saved(Protocol):
    """A study's saved runs, or a campaign's."""

    @property
    def results(self) -> Mapping[str, Result]: ...

    @property
    def packages(self) -> dict[str, str]: ...

    def add(self, job: StudyJob, result: Result) -> None: ...


class Ledger:
    def __init__(self, display: Display) -> None:
        self._display = display
        self.saved: Saved | None = None
        self.results: dict[str, tuple[StudyJob, Result]] = {}  # all that was asked for
        self.reused: list[Result] = []
        # Seconds by arm, of its reused runs and of its new ones; and all that were spent waiting for these.
        self._earlier, self._trained = (defaultdict[str, float](float) for _ in range(2))
        self._waited = 0.0

    def obtain(self, jobs: Sequence[StudyJob], execute: Execute) -> list[Result]:
        saved = self.saved.results if self.saved else {}
        unseen = {job.key: job for job in jobs if job.key not in self.results}
        missing = [job for key, job in unseen.items() if key not in saved]
        epochs = max((job.candidate.epochs or 0 for job in missing), default=0)
        self._display.begin(len(missing), len(unseen) - len(missing), epochs)
        for key, job in unseen.items():
            if key in saved:
                self._enter(job, saved[key], self._earlier)
                self.reused.append(saved[key])
        began = time.perf_counter()
        with contextlib.closing(execute(missing, self._display.advance)) as finished:
            for job, result in finished:
                if self.saved is not None:
                    self.saved.add(job, result)
                self._enter(job, result, self._trained)
                self._display.finish(job, result)
        self._waited += time.perf_counter() - began
        for arm in dict.fromkeys(job.candidate.arm for job in unseen.values()):
            if all(result.has_crashed for result in self._of_arm(arm)):
                raise InputError(f"every run of arm {arm!r} crashed: {self._of_arm(arm)[0].crash}")
        return [self.results[job.key][1] for job in jobs]

    def _of_arm(self, name: str) -> list[Result]:
        return [result for job, result in self.results.values() if job.candidate.arm == name]

    def seconds_of(self, arm: str, cores: int | None) -> float:
        """Summed over cores. A run's Python overlaps another's kernels, so the cores' time is a bound."""
        total = sum(self._trained.values())
        share = min(1, cores * self._waited / total) if cores and total else 1
        return self._earlier[arm] + share * self._trained[arm]

    @property
    def versions(self) -> dict[str, str]:
        return (self.saved.packages if self.saved else {}) | VERSIONS

    def reused_from(self) -> list[dict[str, Any]]:
        """The reused runs that were trained under other versions than today's, or are taken on trust."""
        current = self.versions
        counts: Counter[tuple[Any, bool]] = Counter()
        for result in self.reused:
            others = [(name, old) for name, old in result.versions.items() if current.get(name, old) != old]
            if others or result.trusted:
                counts[tuple(others), result.trusted] += 1
        return [
            {"runs": n, "versions": dict(old), "trusted": trusted} for (old, trusted), n in counts.items()
        ]

    def _enter(self, job: StudyJob, result: Result, seconds: dict[str, float]) -> None:
        self.results[job.key] = job, result
        seconds[job.candidate.arm] += result.costs.get("wall_s") or 0.0
        for line in (result.engine_note or "").splitlines():
            self._display.say(line)
        if result.crash:
            self._display.say(f"{job} counts as diverged: {result.crash}")
