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
    title, is_suite = f"Idea {entry.number}{_fate(ruling)}", len(contests) > 1
    reports: dict[str, Report] = {}
    with writing(folder):
        for contest, ledger in zip(contests, runs, strict=True):
            protocol, study = contest.protocol, contest.protocol.study
            limitations = " ".join([_SEALED, _story(ruling), study.limitations])
            protocol.study = replace(study, name=study.name if is_suite else title, limitations=limitations)
            if ruling.grant:
                protocol.rule = replace(protocol.rule, alpha=ruling.grant.alpha)
            facts = request.provenance, ledger, reporting.checked_math(study), seconds / len(contests)
            report, arms = reporting.study_report(protocol, contest.evidence, *facts, ruling.seeds.start)
            write_report(report, arms, folder / study.name if is_suite else folder)
            reports[study.name] = report
        verdict: str = report.practical_verdict
        p = report.bench_report.comparison.p_value
        if is_suite:
            tasks = [each.bench_report for each in reports.values()]
            write_suite(suite := build_suite(title, tasks, request.provenance.how_to_run), folder)
            verdict, p = suite.practical_verdict, suite.ideas[0].overall.p_value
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


def _fate(ruling: Ruling) -> str:
    if ruling.grant:
        return ""
    return " - dropped as a clear loser" if ruling.is_clear_loser else " - dropped by the screen"


def _story(ruling: Ruling) -> str:
    if ruling.grant is None:
        return "The screen dropped the idea after a rough tuning, on too few seeds for a study's verdict."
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
