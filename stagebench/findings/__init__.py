"""The checks that `audit` applies to any stage-2 report, and `run` to its own."""

from typing import Any

from .design import check_design
from .fields import Field, Finding
from .figures import check_figures
from .reading import BENCH_VERSION, is_report, read_report

__all__ = ["BENCH_VERSION", "Finding", "audit_report", "is_report"]


def audit_report(document: dict[str, Any]) -> list[Finding]:
    """Takes a parsed report.json or bench_report.json. Errors come first."""
    findings: list[Finding] = []
    report = read_report(Field(document, "", findings))
    check_figures(report)
    check_design(report)
    # One field can be read by several checks, which then note the same.
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")
