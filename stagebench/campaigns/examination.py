"""One idea's test, in a process of its own: from loading the idea to its verdict in the ledger."""

import contextlib
import fcntl
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stagebench.campaigns import reports
from stagebench.campaigns.baseline import BaselineProcess, divided
from stagebench.campaigns.fingerprint import fingerprint
from stagebench.campaigns.ideas import Idea, Loader
from stagebench.campaigns.isolation import Limit, Tell
from stagebench.campaigns.ledger import BUDGETS, WINS, CampaignLedger, Entry
from stagebench.campaigns.referee import Contest, judge
from stagebench.campaigns.request import Request, lineage_of, no_fault_of_the_idea
from stagebench.campaigns.saved_runs import Setting, SharedRuns, Shelf
from stagebench.campaigns.sealing import sealed
from stagebench.campaigns.unchanged import check_unchanged
from stagebench.runner import budget, leaks
from stagebench.runner.evaluation import Scoring
from stagebench.runner.ledger import Ledger
from stagebench.runner.pool.parcels import Parcel
from stagebench.runner.preflight import check_study
from stagebench.runner.progress import Display
from stagebench.runner.runs import StudyJob
from stagebench.runner.saving.digests import data_digest
from stagebench.runner.session import executing
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.worker import Advance, Finished
from stagebench.spec import Arm, StudySpec, with_sources
from stagebench.tracks.track import Splits
from stagebench_kernels.errors import InputError

# Without a timeout, an idea may go so long without finishing a run: the larger of these.
LEAST_TIMEOUT_S, TIMEOUT_IN_RUNS = 300, 20


class Begun(NamedTuple):
    """News for the caller, who must record the failure if this process does not live to."""

    number: int
    seen: bool


class Examination:
    def __init__(self, tell: Tell, request: Request) -> None:
        self._tell, self._request, self._started = tell, request, time.perf_counter()
        self._stack, self._ledger = contextlib.ExitStack(), CampaignLedger(request.folder)
        self._baseline = BaselineProcess(request, sealed)
        self._timeout = request.timeout or LEAST_TIMEOUT_S
        self._trained = {"runs": 0, "baseline_runs": 0}

    def run(self, idea: Idea, with_definition: Parcel) -> None:
        """An Arm travels with the definition too, so that it shows if the two share a tensor."""
        request, ledger, loader = self._request, self._ledger, Loader()
        with self._stack:
            with no_fault_of_the_idea():
                definition, arm = request.opened(with_definition)
                lineage, accepted = lineage_of(definition, request.accepted, ledger, loader)
                alone = [Protocol(sealed(study), request.options) for study in lineage.alone()]
                data = [data_digest(protocol.worker.data(0)) for protocol in alone]
                history = [fingerprint([vars(definition), data]), *(i.digest(arm) for i, arm in accepted)]
                if not ledger.fact(known := _baseline_fact(history)):
                    for protocol in alone:
                        shelf = self._baseline_shelf(protocol.study.baseline)
                        check_unchanged(protocol, shelf, self._train_baseline)
                    ledger.settle(known, True)

            self._tell(Limit(self._timeout))
            arm = arm or loader.load(idea)
            digest = idea.digest(arm)
            entry = ledger.begin(replace(idea, name=arm.name), digest, len(request.accepted))
            self._tell(Begun(entry.number, entry.has_verdict))
            if not entry.has_verdict and self._examine(entry, idea, lineage.against(arm), alone) == WINS:
                ledger.settle(_baseline_fact([*history, digest]), True)

    def _examine(self, entry: Entry, idea: Idea, studies: list[StudySpec], alone: list[Protocol]) -> str:
        request, ledger, named = self._request, self._ledger, len(studies) > 1
        displays = [Display(f"{entry.name}{f', {s.name}' * named}", request.quiet) for s in studies]
        protocols = [
            Protocol(sealed(s), request.options, d.say) for s, d in zip(studies, displays, strict=True)
        ]
        for protocol, own in zip(protocols, alone, strict=True):
            if protocol.worker.budgets and not own.worker.budgets:
                raise InputError("the baseline has no budget to give it: give the idea `epochs` or `steps`")
            _ = protocol.worker.scoring  # it calls the idea's schedule, whose time must count

        self._tell(Limit(None))
        with self._turn_at_the_baseline(), no_fault_of_the_idea():
            pairs = list(map(functools.partial(self._contest, entry), protocols, alone, displays))
            contests, runs = [contest for contest, _ in pairs], [each for _, each in pairs]
            for place, contest in enumerate(contests):
                self._tune_baseline(contest, contests[place - 1] if place and studies[place].width else None)
        slowest = max(result.costs.get("wall_s") or 0 for each in contests for result in each.screened)
        self._timeout = request.timeout or max(LEAST_TIMEOUT_S, TIMEOUT_IN_RUNS * slowest)

        self._tell(Limit(self._timeout))
        for protocol, study in zip(protocols, studies, strict=True):
            trials = check_study(protocol.worker, protocol.main_arms)
            if isinstance(whole := study.track.data, Splits) and study.has_track:
                leaks.check_unread(protocol.worker, trials, [*whole.validation, *whole.test])
        seeds = request.options.seeds
        assert not isinstance(seeds, str)
        ruling = judge(contests, lambda: ledger.grant(entry.number, request.fdr, seeds))
        seconds = time.perf_counter() - self._started
        outcome = reports.written(request, entry, ruling, contests, runs, seconds)
        with ledger.transaction():
            ledger.conclude(entry.number, **outcome, **self._trained, seconds=seconds, error=None)
            if outcome["verdict"] == WINS:
                ledger.keep_code(entry.number, idea.code)
        return outcome["verdict"]

    def _contest(
        self, entry: Entry, protocol: Protocol, alone: Protocol, display: Display
    ) -> tuple[Contest, Ledger]:
        study, worker = protocol.study, protocol.worker
        runs, shared = Ledger(display), SharedRuns()
        runs.saved = shared
        for shelf in self._baseline_shelf(study.baseline), Shelf(self._ledger, entry.number, study.ideas[0]):
            setting = Setting(
                study.name, worker.scoring.select, worker.options.precision, bool(shelf.arm.copy_init)
            )
            shared.take_from(shelf, setting, with_sources([shelf.arm]))
        here = self._stack.enter_context(executing(worker, display.say))
        self._stack.enter_context(display.showing(0))

        def train_idea(jobs: Sequence[StudyJob], advance: Advance) -> Finished:
            for finished in here(jobs, advance):
                self._trained["runs"] += 1
                self._tell(Limit(self._timeout))
                yield finished

        execute = divided(worker, train_idea, self._train_baseline)
        return Contest(protocol, alone, functools.partial(runs.obtain, execute=execute)), runs

    def _train_baseline(
        self, task: str, scoring: Scoring, precision: str, jobs: Sequence[StudyJob]
    ) -> Finished:
        """Its time does not count against the idea's."""
        self._tell(Limit(None))
        for finished in self._baseline.train(task, scoring, precision, jobs):
            self._trained["baseline_runs"] += 1
            yield finished
        self._tell(Limit(self._timeout))

    def _tune_baseline(self, contest: Contest, narrower: Contest | None) -> None:
        """The first baseline's budget holds for the whole campaign, so that all its figures compare."""
        if contest.protocol.worker.budgets:
            task, budgets = contest.protocol.study.name, self._ledger.fact(BUDGETS) or {}
            if task not in budgets:
                budgets[task] = contest.find_budget()[:2]
                self._ledger.record(BUDGETS, budgets)
            epochs, tried = budgets[task]
            contest.found = budget.Found(epochs, tried, set())
        if narrower is not None:
            contest.start_from(narrower)
        contest.tune_baseline()

    def _baseline_shelf(self, baseline: Arm) -> Shelf:
        accepted = self._request.accepted
        return Shelf(self._ledger, accepted[-1].number if accepted else 0, baseline)

    @contextlib.contextmanager
    def _turn_at_the_baseline(self) -> Iterator[None]:
        """Of two tests that begin at once, one tunes the baseline, and the other finds its runs."""
        with (self._request.folder / ".baseline.lock").open("w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield


def _baseline_fact(digests: Sequence[str]) -> str:
    """It says that the saved runs are known to be this baseline's."""
    return f"baseline {fingerprint(digests)}"
