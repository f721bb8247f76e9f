"""A campaign at a glance: its ideas in order of merit, as data, as a table and as a page."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Group, RenderableType

from stagebench.campaigns.ledger import CLOSED, FINAL, TERMS, WINS, CampaignLedger, Entry
from stagebench.report import charts
from stagebench.report.axes import axis_over
from stagebench.report.files import replace_files
from stagebench.report.page import board_page
from stagebench.runner import printout
from stagebench.runner.saving.store import writing
from stagebench.statistics.wording import counted, figure

PAGE = "board.html"


def percent(gain: float | None) -> str:
    return "none" if gain is None else f"{100 * gain:+z.2f}%"


@dataclass(frozen=True)
class Board:
    name: str
    fdr: float
    first_baseline: str
    entries: Sequence[Entry]
    folder: Path
    is_closed: bool = False
    final: dict[str, str] | None = None  # the `verdict` on the test split, and its `sentence`

    @staticmethod
    def of(ledger: CampaignLedger) -> "Board":
        terms = ledger.fact(TERMS)
        facts = terms["fdr"], terms["baseline"], ledger.entries(), ledger.folder
        return Board(ledger.folder.name, *facts, bool(ledger.fact(CLOSED)), ledger.fact(FINAL))

    @functools.cached_property
    def baselines(self) -> list[str]:
        """The name of each generation's."""
        return [self.first_baseline, *(entry.name for entry in self.entries if entry.accepted)]

    @functools.cached_property
    def tasks(self) -> dict[str, dict[str, Any]]:
        """As the first idea with a verdict met them."""
        judged = [entry for entry in self.entries if entry.tasks]
        return min(judged, key=lambda entry: entry.generation).tasks if judged else {}

    def rows(self) -> list[dict[str, Any]]:
        """The winners by where they brought the baseline, then the others by their own gain, if any."""

        def rank(row: dict[str, Any]) -> tuple[bool, float]:
            gain = row["total_gain" if row["verdict"] == WINS else "gain"]
            return row["verdict"] != WINS, math.inf if gain is None else -gain

        return sorted(map(self.row, self.entries), key=rank)

    def row(self, entry: Entry) -> dict[str, Any]:
        values = {name: _value(task) for name, task in entry.tasks.items()}
        return {
            "name": entry.name,
            "verdict": entry.verdict,
            "error": entry.error,
            "number": entry.number,
            "accepted": entry.accepted,
            "baseline": self.baselines[entry.generation],
            "stage": "confirmation" if entry.grant else "screen",
            "gain": _gain(values, entry.tasks),
            "total_gain": _gain(values, self.tasks),
            "values": values,
            "configs": {name: task["config"] for name, task in entry.tasks.items()},
            "p": entry.p,
            "alpha": entry.grant and entry.grant["alpha"],
            "seeds": entry.seeds,
            "runs": entry.runs,
            "baseline_runs": entry.baseline_runs,
            "seconds": round(entry.seconds, 1),
            "folder": entry.folder and str(self.folder / entry.folder),
        }

    @property
    def headline(self) -> str:
        accepted = [entry for entry in self.entries if entry.accepted]
        wins = sum(entry.verdict == WINS for entry in self.entries)
        counts = f"{counted(len(self.entries), 'idea')}, {wins} confirmed, {len(accepted)} accepted"
        if not accepted:
            return f"{counts}. The baseline is still {self.first_baseline}."
        gain = percent(self.row(accepted[-1])["total_gain"])
        return f"{counts}. The baseline has gained {gain} on validation."

    def progress(self, task: str) -> charts.Chart | None:
        """The baseline's level at each test, with a dot for the idea. One that is far off is on the edge."""
        line, dots = self._levels(task), self._values(task)
        if not line:
            return None
        levels = [level for _, level in line] + [value for entry, value in dots if entry.verdict == WINS]
        room = max((max(levels) - min(levels)) / 2, 0.05 * abs(levels[0]))
        places = [min(max(value, min(levels) - room), max(levels) + room) for _, value in dots]
        x = axis_over([0.5, len(self.entries) + 1], charts.LEFT, charts.RIGHT)
        ticks = [(place, label) for place, label in x.ticks() if label.isdecimal() and label != "0"]
        chart = charts.Chart("idea", x, ticks, axis_over([*levels, *places], charts.BOTTOM, charts.TOP))
        chart.add_line("arm1", line)
        for (entry, value), place in zip(dots, places, strict=True):
            style = ("arm3" if entry.verdict == WINS else "dropped") + " diverged" * (place != value)
            chart.dots.append(
                (style, x.at(entry.number), chart.y.at(place), f"{entry.name}: {figure(value)}")
            )
        return chart

    def _values(self, task: str) -> list[tuple[Entry, float]]:
        values = [(entry, _value(entry.tasks[task])) for entry in self.entries if entry.tasks]
        return [(entry, value) for entry, value in values if value is not None]

    def _levels(self, task: str) -> list[tuple[float, float]]:
        """The corners of a staircase. An accepted idea that no later test has met adds the last step."""
        met = [entry for entry in self.entries if entry.tasks and entry.tasks[task]["baseline"] is not None]
        line = [(entry.number + side, entry.tasks[task]["baseline"]) for entry in met for side in (-0.5, 0.5)]
        for entry, value in self._values(task):
            if entry.accepted and entry.generation == met[-1].generation:
                line += [(met[-1].number + 0.5, value), (len(self.entries) + 1, value)]
        return line

    percent = staticmethod(percent)

    def write_page(self) -> None:
        with writing(self.folder):
            replace_files(self.folder, {PAGE: board_page(self)})

    def __rich__(self) -> RenderableType:
        cells = [
            (
                r["name"],
                r["verdict"] + ", accepted" * r["accepted"],
                r["baseline"],
                percent(r["gain"]),
                figure(r["p"], ""),
                str(r["runs"]),
            )
            for r in self.rows()
        ]
        table = printout.new_table(["idea", "verdict", "against"], ["gain", "p", "runs"], cells)
        remarks = [*([self.final["sentence"]] if self.final else []), f"page: {self.folder / PAGE}"]
        title = printout.plain_text(f"{self.name}: {self.headline}", "bold")
        return Group(title, table, *(printout.plain_text(f"  {remark}") for remark in remarks))


def _value(task: dict[str, Any]) -> float | None:
    """The idea's, on the scale of the baseline's own seeds: the luck of a seed moves both arms."""
    return None if None in (task["baseline"], task["difference"]) else task["baseline"] + task["difference"]


def _gain(values: dict[str, float | None], tasks: dict[str, dict[str, Any]]) -> float | None:
    """As a share of the tasks' baselines, and positive where the idea is better."""
    gains = []
    for name, value in values.items():
        if value is None or not (baseline := tasks[name]["baseline"]):
            return None
        gains.append(
            (value - baseline if tasks[name]["higher_is_better"] else baseline - value) / abs(baseline)
        )
    return fmean(gains) if gains else None
