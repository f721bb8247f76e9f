"""Runs one study from its checks to its report."""

import contextlib
import functools
import html
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from stagebench.options import Options
from stagebench.report.files import write_index, write_report
from stagebench.report.page import report_page
from stagebench.report.schema import AnySuite, Report
from stagebench.report.tested_arms import Arms
from stagebench.runner import cluster, printout, reporting
from stagebench.runner.ledger import Ledger
from stagebench.runner.loading import LOADING
from stagebench.runner.pool.dispatch import Dispatcher
from stagebench.runner.pool.scheduler import pool_of
from stagebench.runner.preflight import check_study
from stagebench.runner.progress import Display
from stagebench.runner.provenance import Provenance, of_call
from stagebench.runner.saving.resumption import SavedRuns
from stagebench.runner.saving.store import Store, writing
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.tested_models import TestedModels
from stagebench.runner.worker import Announce, Execute, Worker
from stagebench.spec import StudySpec
from stagebench.training.interface import resolve_device
from stagebench_kernels.errors import InputError

# Gives some of a study's jobs to another trainer.
Reroute = Callable[[Worker, Execute], Execute]


class Reported(ABC):
    """A finished study or suite. It prints as the closing table, and a notebook shows its HTML report."""

    _report: Report | AnySuite

    @property
    def report(self) -> dict[str, Any]:
        """The contents of report.json."""
        return self._report.to_dict()

    @property
    def verdict(self) -> str:
        """For the first idea: `helps`, `harms`, `no_effect` or `inconclusive`, or in a suite `mixed`."""
        return self._report.practical_verdict

    @abstractmethod
    def __rich__(self) -> printout.RenderableType: ...

    @abstractmethod
    def _page(self) -> str: ...

    def __repr__(self) -> str:
        return printout.as_text(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's leave each other alone."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe sandbox srcdoc="{html.escape(self._page())}" style="{style}"></iframe>'


@dataclass(eq=False, repr=False)
class StudyResult(Reported):
    _report: Report
    _arms: Arms
    folder: Path | None  # of the report's files, if they were written
    _models: TestedModels

    def model(self, arm: str, seed: int) -> nn.Module:
        """The model that was tested, in evaluation mode. Its run is trained again, and checked."""
        return self._models.of(arm, seed)

    def __rich__(self) -> printout.RenderableType:
        return printout.closing_table(self._report, self._arms, self.folder)

    def _page(self) -> str:
        return report_page(self._report, self._arms)


class Session:
    """A study in three steps, so that a suite can take each for all its studies before the next."""

    def __init__(
        self,
        study: StudySpec,
        options: Options,
        provenance: Provenance,
        quiet: bool,
        stack: contextlib.ExitStack,
        reroute: Reroute | None = None,
    ) -> None:
        started = time.perf_counter()
        self._options, self._provenance, self._reroute = options, provenance, reroute
        self._folder = options.folder_of(study.name)
        self._display = display = Display(study.name, quiet)
        self._protocol = protocol = Protocol(study, options, display.say)
        if options.controls and not study.controls:
            display.say("this study has no controls to run")
        if options.precision != "fp32" and any(arm.run for arm in study.arms):
            display.say(f"an arm with `run` keeps its own precision, not {options.precision}")
        self._worker, self._ledger = protocol.worker, Ledger(display)
        self._saved: SavedRuns | None = None
        if self._folder is not None:
            store = stack.enter_context(contextlib.closing(Store(self._folder)))
            self._saved = self._ledger.saved = SavedRuns(store, protocol, provenance, display)
            if options.resume:
                self._saved.resume(options.trust_saved)
        self._seconds = time.perf_counter() - started

    def check(self) -> None:
        started, protocol, saved = time.perf_counter(), self._protocol, self._saved
        if saved is None or not saved.is_resumed or self._options.controls:
            check_study(self._worker, [*protocol.main_arms, *protocol.controls])
        self._math_check = reporting.checked_math(protocol.study)
        protocol.constant_prediction(1)
        self._seconds += time.perf_counter() - started

    def run(self, narrower: StudyResult | None = None) -> StudyResult:
        """On a ladder, each arm's search starts from its best config at the `narrower` width."""
        started = time.perf_counter() - self._seconds
        if narrower is not None:
            self._protocol.starts = {arm.name: arm.best_cfg for arm in narrower._arms.by_key().values()}
        protocol, worker, ledger, folder = self._protocol, self._worker, self._ledger, self._folder
        with contextlib.ExitStack() as stack:
            execute = stack.enter_context(executing(worker, self._display.say))
            execute = self._reroute(worker, execute) if self._reroute else execute
            if self._saved is not None:  # only now, so that a study that fails its checks moves nothing
                self._saved.begin(execute)
            with self._display.showing(sum(protocol.planned_runs().values())):
                evidence = protocol.carry_out(functools.partial(ledger.obtain, execute=execute))

            for note in reporting.reuse_notes(ledger):
                self._display.mention(note)
            facts = self._provenance, ledger, self._math_check, time.perf_counter() - started
            report, arms = reporting.study_report(protocol, evidence, *facts)
            if folder is not None:
                with writing(folder):
                    write_report(report, arms, folder)
                    write_index(folder.parent)
        compared = {name: (evidence.sweeps[name].best, runs) for name, runs in evidence.compared.items()}
        return StudyResult(report, arms, folder, TestedModels(protocol.study, self._options, compared))


@contextlib.contextmanager
def executing(worker: Worker, say: Announce) -> Iterator[Execute]:
    """On Ray, or else in this process and a pool of workers."""
    if worker.options.ray is not None:
        with cluster.dispatching(worker) as execute:
            yield execute
    else:
        with pool_of(worker.options) as pool:
            yield Dispatcher(worker, pool, say).execute


def run_study(
    study: StudySpec,
    options: Options,
    provenance: Provenance,
    quiet: bool = False,
    reroute: Reroute | None = None,
) -> StudyResult:
    with contextlib.ExitStack() as stack:
        session = Session(study, options, provenance, quiet, stack, reroute)
        session.check()
        return session.run()


def called_from_python(options: Options) -> Provenance:
    if LOADING.get():
        raise InputError(
            'the command runs the study itself: put this call under `if __name__ == "__main__":`'
        )
    resolve_device(options.device)
    return of_call(options)
