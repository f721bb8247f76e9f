"""What `Study.run` returns."""

import html
from pathlib import Path
from typing import Any

from stagebench.report.outcome import StudyOutcome
from stagebench.report.page import report_page
from stagebench.report.schema import Report
from stagebench.runner import tables


class StudyResult:
    """A finished study. It prints as the closing table, and a notebook shows it as the HTML report."""

    def __init__(self, outcome: StudyOutcome, report: Report, folder: Path | None) -> None:
        self._outcome = outcome
        self._report = report
        self.folder = folder  # of the report's files, if they were written

    @property
    def report(self) -> dict[str, Any]:
        """The contents of report.json."""
        return self._report.to_dict()

    @property
    def verdict(self) -> str:
        """`helps`, `harms`, `no_effect` or `inconclusive`, for the first idea."""
        return self._report.practical_verdict

    def __repr__(self) -> str:
        return tables.as_text(tables.closing_table([(self._report, self.folder)]))

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        page = html.escape(report_page(self._report, self._outcome))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 48rem; border: 0"></iframe>'


def closing_table(results: list[StudyResult]) -> tables.RenderableType:
    return tables.closing_table([(result._report, result.folder) for result in results])
