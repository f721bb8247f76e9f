"""Answers requests for results: from saved runs where it can, else by training and saving at once."""

import contextlib
from collections.abc import Callable, Generator, Sequence

from stagebench.runner.jobs import Result, StudyJob
from stagebench.runner.saved import SavedRuns
from stagebench.runner.terminal import Display

# Trains the jobs, calls its second argument with each share of a run done, and yields results as they come.
Execute = Callable[
    [Sequence[StudyJob], Callable[[float], None]], Generator[tuple[StudyJob, Result], None, None]
]


class ResultLedger:
    def __init__(self, display: Display, saved: SavedRuns | None = None) -> None:
        self._display = display
        self._saved = saved
        self.results: dict[str, tuple[StudyJob, Result]] = {}  # all that was asked for
        self.reused: list[Result] = []

    def obtain(self, jobs: Sequence[StudyJob], execute: Execute) -> list[Result]:
        saved = self._saved.results if self._saved else {}
        unseen = {job.key: job for job in jobs if job.key not in self.results}
        missing = [job for key, job in unseen.items() if key not in saved]
        if unseen:
            self._display.begin(len(missing), len(unseen) - len(missing))
        for key in filter(saved.__contains__, unseen):
            self._enter(unseen[key], saved[key])
            self.reused.append(saved[key])
        if missing:
            with contextlib.closing(execute(missing, self._display.advance)) as finished:
                for job, result in finished:
                    if self._saved is not None:
                        self._saved.add(job, result)
                    self._enter(job, result)
        return [self.results[job.key][1] for job in jobs]

    def _enter(self, job: StudyJob, result: Result) -> None:
        self.results[job.key] = job, result
        if result.engine_note:
            self._display.say(result.engine_note)
