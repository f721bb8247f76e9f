"""report.html and index.html: single files, with no script and nothing to fetch."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import jinja2

from stagebench.findings import BENCH_VERSION
from stagebench.statistics import wording
from stagebench.statistics.verdicts import PRACTICAL

from . import charts, ladder_charts, ladders, prose, search_charts, suites
from .schema import AnySuite, LadderReport, Report
from .tested_arms import Arms

_MOST_LISTED = 64  # entries of a list; report.json has them all


def report_page(report: Report, tested: Arms) -> str:
    return PAGES.get_template("report.html").render(report=report, tested=tested)


def suite_page(suite: AnySuite) -> str:
    if isinstance(suite, LadderReport):
        return PAGES.get_template("ladder.html").render(ladder=suite)
    return PAGES.get_template("suite.html").render(suite=suite)


def board_page(board: Any) -> str:
    return PAGES.get_template("board.html").render(board=board)


def index_page(reports: Mapping[str, Report | AnySuite]) -> str:
    """`reports` has each under the name of its folder."""
    links = {f"{quote(folder, errors='surrogateescape')}/report.html": r for folder, r in reports.items()}
    return PAGES.get_template("index.html").render(reports=links)


def _value_text(value: Any) -> str:
    """Any figure of a signature or a math check."""
    if isinstance(value, list):
        more = ["…"] if len(value) > _MOST_LISTED else []
        return f"[{', '.join([*map(_value_text, value[:_MOST_LISTED]), *more])}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_value_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return wording.figure(value) if value is None or isinstance(value, float) else str(value)


def _scaled(value: float | None, unit: str = "") -> str:
    """With an SI prefix, as in 12.4 GFLOP."""
    if value is None:
        return "none"
    power = max((k for k in range(6) if value >= 1000**k), default=0)
    return f"{value / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"


PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("stagebench.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
PAGES.filters.update(
    figure=wording.figure,
    signed=wording.signed,
    config=wording.config_text,
    interval=wording.interval_text,
    evidence=wording.evidence,
    next_step=wording.next_step,
    practical=PRACTICAL.__getitem__,
    estimate=wording.estimate_text,
    overall_evidence=wording.overall_evidence,
    training_curves=charts.training_curves,
    validation_curves=charts.validation_curves,
    multiplier=ladders.multiplier_text,
    trend=ladders.trend_text,
    value=_value_text,
    scaled=_scaled,
)
PAGES.globals.update(
    charts=charts,
    search_charts=search_charts,
    ladder_charts=ladder_charts,
    headline=prose.headline,
    suite_headline=suites.headline,
    bench_version=BENCH_VERSION,
)
