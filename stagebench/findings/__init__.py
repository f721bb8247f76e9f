"""The checks that `audit` applies to any stage-2 report, and those of them that `run` needs for its own."""

from typing import Any

from .design import check_conduct, check_design
from .fields import Field, Finding
from .figures import check_figures
from .ladders import check_ladder
from .reading import BENCH_REVISION, BENCH_VERSION, SUITE_VERSION, is_report, read_report
from .suites import check_suite

__all__ = [
    "BENCH_REVISION",
    "BENCH_VERSION",
    "SUITE_VERSION",
    "Finding",
    "audit_report",
    "doubts_of",
    "is_report",
]


def audit_report(document: dict[str, Any]) -> list[Finding]:
    """Takes a parsed report.json or bench_report.json, or a suite's report. Errors come first."""
    findings: list[Finding] = []
    root, is_suite = Field(document, "", findings), "suite_version" in document
    reports = list(map(read_report, root.get("tasks").required().items() if is_suite else [root]))
    for report in reports:
        check_figures(report)
        check_conduct(report)
        check_design(report)
    if is_suite:
        (check_ladder if "widths" in document else check_suite)(root, reports)
    # One field can be read by several checks, which then note the same.
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")


def doubts_of(bench: dict[str, Any]) -> list[Finding]:
    """Takes a bench_report that stagebench has just made."""
    findings: list[Finding] = []
    check_design(read_report(Field(bench, "", findings)))
    return findings
