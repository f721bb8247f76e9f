"""Trains the baseline in a process that never meets the idea, whose code may change any global state."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from stagebench.campaigns.ideas import Loader
from stagebench.campaigns.isolation import Isolated, Tell
from stagebench.campaigns.ledger import CampaignLedger
from stagebench.campaigns.request import Request, lineage_of, no_fault_of_the_idea
from stagebench.runner.evaluation import Scoring
from stagebench.runner.preflight import check_study
from stagebench.runner.runs import StudyJob
from stagebench.runner.session import executing
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.worker import Advance, Execute, Finished, Worker
from stagebench.spec import StudySpec, with_sources

Adapt = Callable[[StudySpec], StudySpec]
# Takes the task's name, the scoring and the precision.
Train = Callable[[str, Scoring, str, Sequence[StudyJob]], Finished]


class BaselineProcess:
    def __init__(self, request: Request, adapt: Adapt) -> None:
        """Start it before an idea is loaded. The idea's studies have had the same `adapt`."""
        self._process = Isolated(_Trainer, request, adapt)

    def train(self, task: str, scoring: Scoring, precision: str, jobs: Sequence[StudyJob]) -> Finished:
        with no_fault_of_the_idea():
            yield from self._process.call("train", task, scoring, precision, jobs)


def divided(worker: Worker, here: Execute, there: Train) -> Execute:
    """The idea's jobs are trained `here`, and all others `there`."""
    study = worker.study
    own = {arm.name for arm in {*with_sources(study.ideas)} - {*with_sources([study.baseline])}}

    def execute(jobs: Sequence[StudyJob], advance: Advance) -> Finished:
        if ours := [job for job in jobs if job.candidate.arm in own]:
            yield from here(ours, advance)
        if theirs := [job for job in jobs if job.candidate.arm not in own]:
            for finished in there(study.name, worker.scoring, worker.options.precision, theirs):
                advance(1)
                yield finished

    return execute


class _Trainer:
    def __init__(self, tell: Tell, request: Request, adapt: Adapt) -> None:
        self._tell, self._options = tell, request.options
        self._loader, self._stack = Loader(), contextlib.ExitStack()  # both last as long as the process
        with contextlib.closing(CampaignLedger(request.folder)) as ledger:
            lineage, _ = lineage_of(
                request.opened(request.definition), request.accepted, ledger, self._loader
            )
        self._studies = {study.name: study for study in map(adapt, lineage.alone())}
        self._executes: dict[tuple[str, Scoring, str], Execute] = {}

    def train(self, task: str, scoring: Scoring, precision: str, jobs: Sequence[StudyJob]) -> None:
        """Tells each job with its result."""
        if (key := (task, scoring, precision)) not in self._executes:
            protocol = Protocol(self._studies[task], replace(self._options, precision=precision))
            protocol.worker.scoring = scoring
            check_study(protocol.worker, [protocol.study.baseline])
            self._executes[key] = self._stack.enter_context(executing(protocol.worker, lambda line: None))
        for finished in self._executes[key](jobs, lambda runs: None):
            self._tell(finished)
