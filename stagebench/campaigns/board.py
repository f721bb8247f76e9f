"""A campaign at a glance: its ideas in order of merit, as data, as a table and as a page."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Group, RenderableType

from stagebench.campaigns.ledger import FINAL, TERMS, WINS, CampaignLedger, Entry
from stagebench.report import charts
from stagebench.report.axes import axis_over
from stagebench.report.files import replace_files
from stagebench.report.page import board_page
from stagebench.runner import printout
from stagebench.runner.saving.store import writing
from stagebench.statistics.wording import counted, figure

PAGE = "board.html"
_MOST_TICKS = 8


def percent(gain: float | None) -> str:
    return "none" if gain is None else f"{100 * gain:+.3g}%"


@dataclass(frozen=True)
class Board:
    name: str
    fdr: float
    first_baseline: str
    entries: Sequence[Entry]
    folder: Path
    final: dict[str, str] | None = None  # the `verdict` on the test split, and its `sentence`

    @staticmethod
    def of(ledger: CampaignLedger) -> "Board":
        terms = ledger.fact(TERMS)
        facts = terms["fdr"], terms["baseline"], ledger.entries(), ledger.folder, ledger.fact(FINAL)
        return Board(ledger.folder.name, *facts)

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
        """The winners first, as only theirs are more than a few seeds' luck. Those without a figure last."""
        rows = map(self.row, self.entries)
        return sorted(
            rows, key=lambda r: (r["verdict"] != WINS, r["total_gain"] is None, -(r["total_gain"] or 0))
        )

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
        return f"{counts}. The baseline is now {' + '.join(self.baselines)}: a gain of {gain} on validation."

    def progress(self, task: str) -> charts.Chart | None:
        """The baseline's level at each test, with a dot for the idea. Those far behind are on the edge."""
        judged = [
            (e, e.tasks[task]) for e in self.entries if e.tasks.get(task, {}).get("baseline") is not None
        ]
        if not judged:
            return None
        line = [(e.number + side, own["baseline"]) for e, own in judged for side in (-0.5, 0.5)]
        dots = [(entry, value) for entry, own in judged if (value := _value(own)) is not None]
        last = len(self.entries)
        line += [
            (x, v)
            for e, v in dots
            if e.accepted and e.generation == judged[-1][0].generation
            for x in (last + 0.5, last + 1)
        ]
        levels = [level for _, level in line] + [value for entry, value in dots if entry.verdict == WINS]
        room = max(max(levels) - min(levels), 0.05 * abs(levels[0]))
        low, high = min(levels) - room, max(levels) + room
        shown = [(entry, min(max(value, low), high), value) for entry, value in dots]
        x = axis_over([0.5, last + 1], charts.LEFT, charts.RIGHT)
        y = axis_over([*levels, *(place for _, place, _ in shown)], charts.BOTTOM, charts.TOP)
        ticks = [(x.at(number), str(number)) for number in range(1, last + 1, -(-last // _MOST_TICKS))]
        chart = charts.Chart("idea", x, ticks, y)
        chart.add_line("arm1", line)
        for entry, place, value in shown:
            style = ("arm3" if entry.verdict == WINS else "dropped") + " diverged" * (place != value)
            chart.dots.append((style, x.at(entry.number), y.at(place), f"{entry.name}: {figure(value)}"))
        return chart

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
