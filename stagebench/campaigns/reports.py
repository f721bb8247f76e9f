"""An idea's stage-2 report, from the runs that decided it, and what the ledger keeps of that."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from stagebench.campaigns.ledger import WINS, Entry
from stagebench.campaigns.referee import Contest, Ruling
from stagebench.campaigns.request import Request
from stagebench.report.files import write_report, write_suite
from stagebench.report.schema import Report
from stagebench.report.suites import build_suite
from stagebench.runner import reporting
from stagebench.runner.ledger import Ledger
from stagebench.runner.saving.store import writing
from stagebench.statistics.wording import figure

_SEALED = "The campaign keeps the test split sealed, so every figure here is from validation data."
_LONGEST_FOLDER = 60


def written(
    request: Request,
    entry: Entry,
    ruling: Ruling,
    contests: Sequence[Contest],
    runs: Sequence[Ledger],
    seconds: float,
) -> dict[str, Any]:
    """Returns the fields of the entry. A confirmed idea's verdict is its report's."""
    name = re.sub(r"[^\w.+]+", "-", entry.name, flags=re.ASCII)[:_LONGEST_FOLDER].strip("-")
    folder = request.folder / (relative := f"ideas/{entry.number}-{name}".rstrip("-"))
    reports: dict[str, Report] = {}
    with writing(folder):
        for contest, ledger in zip(contests, runs, strict=True):
            protocol, study = contest.protocol, contest.protocol.study
            protocol.rule = (
                replace(protocol.rule, alpha=ruling.grant.alpha) if ruling.grant else protocol.rule
            )
            protocol.study = replace(
                study, limitations=" ".join([_SEALED, _story(ruling), study.limitations])
            )
            facts = request.provenance, ledger, reporting.checked_math(study), seconds / len(contests)
            report, arms = reporting.study_report(protocol, contest.evidence, *facts, ruling.seeds.start)
            write_report(report, arms, folder / study.name if len(contests) > 1 else folder)
            reports[study.name] = report
        verdict, p = report.practical_verdict, report.bench_report.comparison.p_value
        if len(contests) > 1:
            tasks = [each.bench_report for each in reports.values()]
            write_suite(suite := build_suite(entry.name, tasks, request.provenance.how_to_run), folder)
            verdict, p = suite.practical_verdict, suite.ideas[0].overall.p_value  # type: ignore[assignment]
    if ruling.is_clear_loser or (verdict == WINS and not ruling.wins):
        verdict = "harms" if ruling.is_clear_loser else "inconclusive"
    return {
        "verdict": verdict,
        "p": p if ruling.grant else None,
        "seeds": len(ruling.seeds),
        "folder": relative,
        "tasks": {
            name: _figures(contest, reports[name]) for name, contest in zip(reports, contests, strict=True)
        },
    }


def _story(ruling: Ruling) -> str:
    if ruling.grant is None:
        reason = "was clearly behind" if ruling.is_clear_loser else "showed too little promise"
        return f"The screen dropped the idea, which {reason} after a rough tuning."
    looks = ", ".join(map(str, ruling.grant.looks))
    return (
        f"The idea passed the screen, and met seeds that no earlier decision had used. To win it needed "
        f"p < {figure(ruling.grant.alpha)} after {looks} seeds, which keeps the campaign within its bound."
    )


def _figures(contest: Contest, report: Report) -> dict[str, Any]:
    bench, finished = report.bench_report, [r.value for r in contest.screened if r.value is not None]
    return {
        "metric": bench.metric,
        "higher_is_better": bench.higher_is_better,
        "baseline": fmean(finished) if finished else None,
        "difference": bench.comparison.delta_mean,
        "config": bench.idea.best_cfg,
    }
