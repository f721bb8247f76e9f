"""Checks stage-2 reports: do the figures follow from the per-seed values, and was the comparison fair?"""

import json
import sys
from dataclasses import asdict

from stagebench.command import BAD_INPUT, Parser, command, print_error, printable
from stagebench.findings import BENCH_REVISION, BENCH_VERSION, SUITE_VERSION, Finding, audit_report, is_report
from stagebench.findings.fields import PrintedFloat
from stagebench.tables.json_text import read_json
from stagebench_kernels.errors import InputError

FOUND_ERROR = 1


@command
def main(argv: list[str]) -> int:
    parser = Parser("stagebench audit", __doc__)
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a study's or a suite's report.json, or a bench_report.json"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_intermixed_args(argv)
    status, audited = 0, []
    for file in options.files:
        try:
            findings = _audit_file(file)
        except InputError as error:  # the other files still get their audit
            print_error(error)
            status = BAD_INPUT
            continue
        if any(finding.severity == "error" for finding in findings):
            status = max(status, FOUND_ERROR)
        audited.append({"file": file, "findings": [asdict(finding) for finding in findings]})
        if not options.json:
            print(printable(_describe(file, findings)))
    if options.json and audited:
        print(json.dumps(audited, indent=2))
    return status


def _audit_file(file: str) -> list[Finding]:
    reports = [value for value in read_json(file, PrintedFloat) if is_report(value)]
    if not reports:
        raise InputError(f"{file} is not a stage-2 report: it has no bench_report, and no baseline and idea")
    if len(reports) > 1:
        raise InputError(f"{file} holds {len(reports)} reports: give each its own file")
    bench = reports[0].get("bench_report", reports[0])
    newest = {
        "bench_version": BENCH_VERSION,
        "bench_revision": BENCH_REVISION,
        "suite_version": SUITE_VERSION,
    }
    for key, known in newest.items():
        version = bench.get(key) if isinstance(bench, dict) else None
        if isinstance(version, int | float) and version > known:
            raise InputError(f"{file} has {key} {version}, but this stagebench reads {known}")
    return audit_report(reports[0])


def _describe(file: str, findings: list[Finding]) -> str:
    errors = sum(finding.severity == "error" for finding in findings)
    counts = [(errors, "error"), (len(findings) - errors, "warning")]
    summary = ", ".join(f"{count} {kind}{'s' * (count > 1)}" for count, kind in counts if count)
    lines = [f"  {f.severity} [{f.code}] {f.path}: {f.message}" for f in findings]
    return "\n".join([f"{file}: {summary or 'no findings'}", *lines])


if __name__ == "__main__":
    sys.exit(main())
