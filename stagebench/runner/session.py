"""Runs one study from its checks to its report."""

import contextlib
import functools
import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagebench.options import Options
from stagebench.report.files import write_index, write_report
from stagebench.report.page import report_page
from stagebench.report.schema import Report
from stagebench.report.tested_arms import Arms
from stagebench.runner import cluster, printout, reporting
from stagebench.runner.ledger import Ledger
from stagebench.runner.loading import LOADING
from stagebench.runner.preflight import check_study
from stagebench.runner.progress import Display
from stagebench.runner.provenance import Provenance, of_call
from stagebench.runner.saving.resumption import SavedRuns
from stagebench.runner.saving.store import Store, writing
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.worker import Execute, Worker
from stagebench.spec import StudySpec
from stagebench.training.interface import resolve_device
from stagebench_kernels.errors import InputError


@dataclass(eq=False)
class StudyResult:
    """A finished study. It prints as the closing table, and a notebook shows it as the HTML report."""

    _report: Report
    _arms: Arms
    folder: Path | None  # of the report's files, if they were written

    @property
    def report(self) -> dict[str, Any]:
        """The contents of report.json."""
        return self._report.to_dict()

    @property
    def verdict(self) -> str:
        """`helps`, `harms`, `no_effect` or `inconclusive`, for the first idea."""
        return self._report.practical_verdict

    def __rich__(self) -> printout.RenderableType:
        return printout.closing_table(self._report, self._arms, self.folder)

    def __repr__(self) -> str:
        return printout.as_text(self)

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        page = html.escape(report_page(self._report, self._arms))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 48rem; border: 0"></iframe>'


def run_study(study: StudySpec, options: Options, provenance: Provenance, quiet: bool = False) -> StudyResult:
    protocol = Protocol(study, options)
    study = protocol.study
    folder = None if options.out is None else Path(options.out, study.name)
    display = Display(study.name, quiet)
    if options.controls and not study.controls:
        display.say("this study has no controls to run")
    worker, ledger = Worker(study, options, display.say), Ledger(display)
    with contextlib.ExitStack() as stack:
        if folder is not None:
            store = stack.enter_context(contextlib.closing(Store(folder)))
            settings = _settings(protocol, provenance)
            ledger.saved = SavedRuns(store, protocol.given, settings, provenance.inputs, worker.data, display)
            if options.resume:
                ledger.saved.resume(options.trust_saved)
        if ledger.saved is None or not ledger.saved.is_resumed or options.controls:
            check_study(worker, [*protocol.main_arms, *protocol.controls])
        math_check = reporting.checked_math(study)
        reporting.constant_prediction(study, worker.data, [0])
        execute: Execute = worker.execute
        if options.ray is not None:
            execute = stack.enter_context(cluster.dispatching(worker, provenance.inputs))
        if ledger.saved is not None:  # only now, so that a study that fails its checks moves nothing
            stack.enter_context(ledger.saved.in_use())

        with display.showing(sum(protocol.planned_runs().values())):
            evidence = protocol.carry_out(functools.partial(ledger.obtain, execute=execute))

        for doubt in (*reporting.doubts(protocol, evidence), *reporting.reuse_notes(ledger)):
            display.mention(doubt)
        report, arms = reporting.study_report(protocol, evidence, worker.data, provenance, ledger, math_check)
        if folder is not None:
            with writing(folder):
                write_report(report, arms, folder)
                write_index(folder.parent)
        return StudyResult(report, arms, folder)


def run_from_python(study: StudySpec, options: Options, quiet: bool) -> StudyResult:
    if LOADING.get():
        raise InputError(
            'the command runs the study itself: put this call under `if __name__ == "__main__":`'
        )
    resolve_device(options.device)
    provenance = of_call(options)
    with contextlib.nullcontext() if options.out is None else provenance.inputs.watching():
        return run_study(study, options, provenance, quiet)


def _settings(protocol: Protocol, provenance: Provenance) -> dict[str, Any]:
    """What a saved run depends on, besides code and data. More seeds or controls only add runs."""
    study, arms = protocol.study, protocol.given.arms
    of_arms = {f"{key} of {arm.name!r}": values for arm in arms for key, values in arm.grid.items()}
    grids = {**study.grid, **of_arms}
    own = {key: getattr(study, key) for key in ("epochs", "batch_size", "margin", "protocol")}
    machine = {"engine": protocol.options.engine, "device": protocol.options.device}
    return {**provenance.settings, **grids, **own, **machine, "higher_is_better": study.prefers_higher}
