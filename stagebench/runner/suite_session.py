"""Runs a suite: all its studies are checked before any trains."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagebench.options import Options
from stagebench.report.files import write_index, write_suite
from stagebench.report.page import suite_page
from stagebench.report.schema import SuiteReport
from stagebench.report.suites import build_suite
from stagebench.runner import cluster, printout
from stagebench.runner.provenance import Provenance
from stagebench.runner.saving.store import writing
from stagebench.runner.session import Session, StudyResult, framed
from stagebench.spec import StudySpec, SuiteSpec
from stagebench.statistics.across_tasks import check_size
from stagebench_kernels.errors import InputError


@dataclass(eq=False)
class SuiteResult:
    """A finished suite. It prints as the closing table, and a notebook shows it as the HTML report."""

    _report: SuiteReport
    studies: dict[str, StudyResult]
    folder: Path | None

    @property
    def report(self) -> dict[str, Any]:
        """The contents of report.json."""
        return self._report.to_dict()

    @property
    def verdict(self) -> str:
        """`helps`, `harms`, `mixed`, `no_effect` or `inconclusive`, for the first idea."""
        return self._report.practical_verdict

    def __rich__(self) -> printout.RenderableType:
        return printout.suite_table(self._report, self.folder)

    def __repr__(self) -> str:
        return printout.as_text(self)

    def _repr_html_(self) -> str:
        return framed(suite_page(self._report))


def run_suite(suite: SuiteSpec, options: Options, provenance: Provenance, quiet: bool = False) -> SuiteResult:
    check_options(suite, options)
    folder = None if options.out is None else Path(options.out, suite.name)
    options, sessions, results = dataclasses.replace(options, out=folder), {}, {}
    with contextlib.ExitStack() as stack:
        for study in suite.studies:
            with in_task(study):
                sessions[study] = Session(study, options, provenance, quiet, stack)
        for study in suite.studies:
            with in_task(study):
                sessions[study].check()
        if options.ray is not None:
            stack.enter_context(cluster.connected(options))
        for study in suite.studies:
            with in_task(study):
                results[study.name] = sessions.pop(study).run()
        report = build_suite(
            suite.name, [r._report.bench_report for r in results.values()], provenance.how_to_run
        )
        if folder is not None:
            with writing(folder):
                write_suite(report, folder)
                write_index(folder.parent)
    return SuiteResult(report, results, folder)


def check_options(suite: SuiteSpec, options: Options) -> None:
    if isinstance(options.seeds, str):
        raise InputError(
            "a suite takes a fixed number of seeds, not auto: stopping each task when it looks clear would "
            "make the overall p too small"
        )
    check_size(len(suite.studies), len(suite.studies) * options.seeds)


@contextlib.contextmanager
def in_task(study: StudySpec) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{study.name}: {error}") from error
