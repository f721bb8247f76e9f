"""The runs that a campaign keeps. An accepted idea's serve the baseline that it has become."""

import dataclasses
import json
from typing import Any, NamedTuple

from stagebench.campaigns.ledger import CampaignLedger
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.selection import Select
from stagebench.spec import Arm


class Setting(NamedTuple):
    """What else decides a run's result, beside its job."""

    task: str
    select: Select
    precision: str
    copy_init: bool


class Shelf:
    """The runs of one arm and of its sources. The arm's own are kept without its name."""

    def __init__(self, ledger: CampaignLedger, test: int, arm: Arm) -> None:
        """`test` is the number of the one that the arm was the idea of, or 0 for the first baseline."""
        self._ledger, self._owner, self.arm = ledger, str(test), arm

    def read(self) -> dict[Setting, dict[str, Result]]:
        """By the keys of their jobs."""
        found: dict[Setting, dict[str, Result]] = {}
        for setting, (seed, name, *rest), result in self._ledger.runs(self._owner):
            key = json.dumps([seed, name or self.arm.name, *rest])
            found.setdefault(Setting(*setting), {})[key] = Result(**result)
        return found

    def add(self, setting: Setting, job: StudyJob, result: Result) -> None:
        """A crash is not kept: its cause may be mended."""
        if not result.has_crashed:
            seed, name, *rest = json.loads(job.key)
            identity: list[Any] = [seed, None if name == self.arm.name else name, *rest]
            self._ledger.add_run(self._owner, setting, identity, dataclasses.asdict(result))


class SharedRuns:
    """What a study's `Ledger` takes saved runs from, and gives new ones to."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}
        self.packages: dict[str, str] = {}
        self._places: dict[str, tuple[Shelf, Setting]] = {}  # by arm

    def take_from(self, shelf: Shelf, setting: Setting, arms: list[Arm]) -> None:
        self.results |= shelf.read().get(setting, {})
        self._places = {arm.name: (shelf, setting) for arm in arms} | self._places

    def add(self, job: StudyJob, result: Result) -> None:
        shelf, setting = self._places[job.candidate.arm]
        shelf.add(setting, job, result)
