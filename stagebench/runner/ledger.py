"""Answers requests for results: from saved runs where it can, else by training and saving at once."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stagebench.runner.progress import Display
from stagebench.runner.runs import VERSIONS, Result, StudyJob
from stagebench.runner.saving.resumption import SavedRuns
from stagebench.runner.worker import Execute


class Ledger:
    def __init__(self, display: Display) -> None:
        self._display = display
        self.started = time.perf_counter()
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
            with contextlib.closing(execute(missing, self._display.advance)) as finished:
                for job, result in finished:
                    if self.saved is not None:
                        self.saved.add(job, result)
                    self._enter(job, result)
        return [self.results[job.key][1] for job in jobs]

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
        if result.engine_note:
            self._display.say(result.engine_note)
