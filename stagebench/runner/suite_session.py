"""Runs a suite: all its studies are checked before any trains."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stagebench.options import Options
from stagebench.report.files import write_index, write_suite
from stagebench.report.ladders import build_ladder
from stagebench.report.page import suite_page
from stagebench.report.schema import AnySuite, LadderReport
from stagebench.report.suites import build_suite
from stagebench.runner import cluster, printout
from stagebench.runner.pool.scheduler import pool_of
from stagebench.runner.progress import Display
from stagebench.runner.provenance import Provenance
from stagebench.runner.saving.store import writing
from stagebench.runner.session import Reported, Reroute, Session, StudyResult
from stagebench.runner.study_protocol import default_seeds
from stagebench.spec import StudySpec, SuiteSpec
from stagebench.statistics.across_tasks import check_size
from stagebench_kernels.errors import InputError


@dataclass(eq=False, repr=False)
class SuiteResult(Reported):
    _report: AnySuite
    studies: dict[str, StudyResult]
    folder: Path | None

    def __rich__(self) -> printout.RenderableType:
        if isinstance(self._report, LadderReport):
            return printout.ladder_table(self._report, self.folder)
        return printout.suite_table(self._report, self.folder)

    def _page(self) -> str:
        return suite_page(self._report)


def run_suite(
    suite: SuiteSpec,
    options: Options,
    provenance: Provenance,
    quiet: bool = False,
    reroute: Reroute | None = None,
) -> SuiteResult:
    options = suite_options(suite, options)
    folder = options.folder_of(suite.name)
    options, sessions, results = dataclasses.replace(options, out=folder), {}, {}
    with pool_of(options, len(suite.studies)) as pool, contextlib.ExitStack() as stack:
        for study in suite.studies:
            with in_task(study):
                sessions[study] = Session(study, options, provenance, quiet, stack, reroute)
        for study in suite.studies:
            with in_task(study):
                sessions[study].check()
        stack.enter_context(cluster.connected(options))

        def run(study: StudySpec, narrower: StudyResult | None = None) -> StudyResult:
            with in_task(study):
                return sessions.pop(study).run(narrower)

        if suite.is_ladder:
            narrower = None
            for study in suite.studies:
                narrower = results[study.name] = run(study, narrower)
                Display(suite.name, quiet).mention(
                    build_ladder("", [narrower._report.bench_report], "").verdict
                )
        else:
            results = pool.overlapping({study.name: functools.partial(run, study) for study in suite.studies})
        build = build_ladder if suite.is_ladder else build_suite
        report = build(suite.name, [r._report.bench_report for r in results.values()], provenance.how_to_run)
        if folder is not None:
            with writing(folder):
                write_suite(report, folder)
                write_index(folder.parent)
    return SuiteResult(report, results, folder)


def suite_options(suite: SuiteSpec, options: Options) -> Options:
    """All tasks get the same seeds."""
    if isinstance(options.seeds, str):
        raise InputError(
            "a suite takes a fixed number of seeds, not auto: stopping each task when it looks clear would "
            "make the overall p too small"
        )
    tasks = 1 if suite.is_ladder else len(suite.studies)  # a ladder's verdict is that of one width
    seeds = options.seeds or max(default_seeds(study, tasks) for study in suite.studies)
    check_size(tasks, tasks * seeds)
    return dataclasses.replace(options, seeds=seeds)


@contextlib.contextmanager
def in_task(study: StudySpec) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{study.name}: {error}") from error
