"""Answers requests for results: from saved runs where it can, else by training and saving at once."""

import contextlib
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from stagebench.runner.data import DataOf
from stagebench.runner.fingerprint import data_digest
from stagebench.runner.jobs import Result, StudyJob
from stagebench.runner.store import Store
from stagebench.runner.terminal import Display
from stagebench_kernels.errors import InputError

# Trains the jobs, calls its second argument with each share of a run done, and yields results as they come.
Execute = Callable[
    [Sequence[StudyJob], Callable[[float], None]], Generator[tuple[StudyJob, Result], None, None]
]

_DATA = "data of seed "


class ResultLedger:
    def __init__(self, store: Store | None, data: DataOf, display: Display) -> None:
        self._store = store
        self._data = data
        self._display = display
        self._saved: dict[str, Result] = {}
        self._digested: set[int] = set()
        self.results: dict[str, tuple[StudyJob, Result]] = {}  # all that was asked for
        self.reused = 0

    def resume(self, facts: Mapping[str, Any]) -> bool:
        """Takes up the saved runs, if any. Refuses if they are of another study than `facts` describes."""
        saved = self._store.results() if self._store else {}
        if not saved:
            self._display.mention("no saved runs to resume, starting afresh")
            return False
        if changes := self._changes(facts):
            raise InputError(
                f"the {len(saved)} saved runs cannot be reused, because {' and '.join(changes)} changed. "
                f"Undo that, or leave out --resume to start afresh"
            )
        self._saved = saved
        self._display.mention(f"resuming with {len(saved)} saved runs")
        return True

    def start(self, facts: Mapping[str, Any]) -> None:
        """Reuses nothing. Saved runs of this very study stay, in case `--resume` was only forgotten."""
        if self._store is not None and self._changes(facts):
            self._store.start_over(dict(facts))

    def obtain(self, jobs: Sequence[StudyJob], execute: Execute) -> list[Result]:
        unseen = {job.key: job for job in jobs if job.key not in self.results}
        missing = [job for key, job in unseen.items() if key not in self._saved]
        if unseen:
            self._display.begin(len(missing), len(unseen) - len(missing))
        for key in unseen.keys() & self._saved.keys():
            self._enter(unseen[key], self._saved[key])
            self.reused += 1
        if missing:
            self._record_data({job.seed for job in missing})
            with contextlib.closing(execute(missing, self._display.advance)) as finished:
                for job, result in finished:
                    if self._store is not None:
                        self._store.save(job, result)
                    self._enter(job, result)
        return [self.results[job.key][1] for job in jobs]

    def _enter(self, job: StudyJob, result: Result) -> None:
        self.results[job.key] = job, result
        if result.engine_note:
            self._display.say(result.engine_note)

    def _record_data(self, seeds: set[int]) -> None:
        if self._store is not None:
            for seed in sorted(seeds - self._digested):
                self._store.add_fact(f"{_DATA}{seed}", data_digest(self._data(seed)))
            self._digested |= seeds

    def _changes(self, facts: Mapping[str, Any]) -> list[str]:
        """What differs between the study that the store has runs of and this one."""
        assert self._store is not None
        old, new = self._store.facts(), json.loads(json.dumps(facts))
        changes = []
        if old.get("code") != new["code"]:
            changes.append("the code")
        before, after = old.get("settings", {}), new["settings"]
        if keys := sorted(key for key in {*before, *after} if before.get(key) != after.get(key)):
            listed = "; ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in keys)
            changes.append(f"the settings ({listed})")
        digests = {int(name.removeprefix(_DATA)): d for name, d in old.items() if name.startswith(_DATA)}
        if any(data_digest(self._data(seed)) != digest for seed, digest in digests.items()):
            changes.append("the data")
        if not changes and old.get("values") != new["values"]:
            changes.append("a value that the code refers to")
        return changes
