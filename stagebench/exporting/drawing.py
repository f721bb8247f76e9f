"""Draws charts with matplotlib, in the pixels and the colours of the page."""

import io
import re
import warnings
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from stagebench.command import print_note
from stagebench.report.charts import WIDTH, Chart

from .markup import one_line
from .panels import Panel

_POINTS = 0.6  # to a pixel: a panel then fits one of a paper's two columns
_LEFT, _RIGHT, _LINE, _LETTER = -18, WIDTH + 6, 17, 7.5
_INK, _RULE = "#1b2028", "#dfe3e9"
_SHEET = files("stagebench.report").joinpath("templates/style.css").read_text(encoding="utf-8")
_COLOURS = dict(reversed(re.findall(r"\.(arm\d) \{ --arm: (#\w+)", _SHEET)))  # the light theme's come first
_SETTINGS = {
    "font.size": 12 * _POINTS,
    "text.color": _INK,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "stagebench",
}


def drawn(panels: Sequence[Panel], kind: str) -> bytes:
    """A PDF has a page for each panel, and an SVG has them side by side."""
    file = io.BytesIO()
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if kind == "svg":
            _figure(panels).savefig(file, format="svg", metadata={"Date": None})
        else:
            with PdfPages(file, metadata={"CreationDate": None}) as pages:
                for panel in panels:
                    pages.savefig(_figure([panel]))
    if kind == "pdf" and any("missing from" in str(warning.message) for warning in caught):
        print_note("the PDF's font lacks some characters of your names; an SVG leaves the font to its viewer")
    return file.getvalue()


def _figure(panels: Sequence[Panel]) -> Figure:
    columns, top = min(2, len(panels)), -_LINE * any(panel.title for panel in panels)
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(map(_bottom, row)) - top for row in rows]
    figure = Figure((columns * (_RIGHT - _LEFT) * _POINTS / 72, sum(heights) * _POINTS / 72))
    grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
    grid.update(left=0, bottom=0, right=1, top=1, wspace=0, hspace=0)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(
            grid[index], xlim=(_LEFT, _RIGHT), ylim=(top + heights[index // columns], top)
        )
        axes.set_axis_off()
        _draw_labels(axes, panel)
        _draw_marks(axes, panel.chart)
    return figure


def _legend_columns(panel: Panel) -> int:
    widest = 24 + _LETTER * max(len(one_line(name)) for _, name in panel.legend)
    return max(1, min(len(panel.legend), int(WIDTH // widest)))


def _bottom(panel: Panel) -> float:
    return panel.chart.height + 8 + _LINE * -(-len(panel.legend) // _legend_columns(panel))


def _draw_labels(axes: Axes, panel: Panel) -> None:
    chart, columns = panel.chart, _legend_columns(panel)
    x, y, middle = chart.x, chart.y, (chart.x.start + chart.x.end) / 2

    def write(left: float, height: float, text: str, most: int = 48, ha: str = "center", **more: Any) -> None:
        text = one_line(text)
        text = text if len(text) <= most else f"{text[: most - 1]}…"
        axes.text(left, height, text, ha=ha, va="center", **more)

    for height, text in chart.y_ticks:
        axes.plot([x.start, x.end], [height, height], color=_RULE, linewidth=_POINTS, zorder=0)
        write(x.start - 6, height, text, ha="right")
    for left, text in chart.x_ticks:
        write(left, y.start + 12, text)
    write(middle, chart.height - 8, chart.x_label)
    write(_LEFT + 10, (y.start + y.end) / 2, panel.y_label, most=30, rotation=90)
    write(middle, -5, panel.title, most=40, weight="bold")
    for index, (style, name) in enumerate(panel.legend):
        left, height = 20 + index % columns * WIDTH / columns, chart.height + 12 + index // columns * _LINE
        axes.plot(left, height, "o", color=_COLOURS[style], markersize=6 * _POINTS)
        write(left + 9, height, name, ha="left")


def _draw_marks(axes: Axes, chart: Chart) -> None:
    def colour(style: str) -> str:
        return _COLOURS.get(style.split()[0], _INK)

    for style, points in chart.bands:
        if points:
            axes.fill(*zip(*points, strict=True), color=colour(style), alpha=0.18, linewidth=0)
    for style, points in chart.lines:
        if points:
            axes.plot(
                *zip(*points, strict=True),
                color=colour(style),
                linewidth=_POINTS * (2 if style in _COLOURS else 1),
                linestyle="--" if style == "zero" else "-",
                alpha=0.07 if "crowded" in style else 0.2 if "faint" in style else 1,
                marker="." if len(points) == 1 else "",
            )
    for style, x, y, _ in chart.dots:
        size = 2 * _POINTS * ((4 if len(chart.dots) <= 64 else 2.5) + ("arm0" in style))
        if "chosen" in style:
            axes.plot(x, y, "o", color=colour(style), markersize=size + 9 * _POINTS, alpha=0.3, mew=0)
        face, edge = ("white", 2 * _POINTS) if "diverged" in style else (colour(style), 0)
        axes.plot(x, y, "o", color=colour(style), markerfacecolor=face, markersize=size, mew=edge)
