"""Which charts a folder has. They are those of its page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stagebench.command import print_note
from stagebench.report import charts, ladder_charts, search_charts
from stagebench.report.schema import AnySuite, BenchReport, LadderReport
from stagebench.report.tested_arms import ArmOutcome
from stagebench.runner.saving.store import FILE_NAME

from .folder import arms_of, saved_runs, studies_in


@dataclass(frozen=True)
class Panel:
    """`legend` has each arm's style and name."""

    chart: charts.Chart
    y_label: str
    legend: Sequence[tuple[str, str]]
    title: str = ""


def panels_of(folder: Path, report: BenchReport | AnySuite) -> list[Panel]:
    """Of a suite, the charts of its own page and each task's validation curves."""
    if isinstance(report, BenchReport):
        arms = _outcomes(folder, report)
        return [*_of_results(arms, report), *_of_curves(arms, report).values()]
    first = report.tasks[0]
    legend = _legend([first.baseline.name, *(idea.name for idea in report.ideas)])
    if isinstance(report, LadderReport):
        found = [Panel(ladder_charts.multiplier_chart(report), "compute multiplier", legend[1:])]
        if chart := ladder_charts.compute_chart(report):
            found.insert(0, Panel(chart, f"test {first.metric}", legend))
    else:
        found = [Panel(charts.forest_chart(report), "", legend[1:])]
    for path, task in studies_in(folder, report):
        if panel := _of_curves(_outcomes(path, task), task).get("validation"):
            found.append(replace(panel, title=task.study))
    return found


def _of_results(arms: Sequence[ArmOutcome], bench: BenchReport) -> Iterator[Panel]:
    legend = _legend([arm.name for arm in arms])
    yield Panel(charts.paired_chart(arms, bench.protocol.seeds), f"test {bench.metric}", legend)
    tuning = [charts.sweep_chart(arms)]
    if bench.protocol.ranges:
        tuning = [search_charts.best_so_far(arms, bench.higher_is_better), *search_charts.by_key(arms, bench)]
    split = "test" if bench.protocol.name == "stage2" else "validation"
    yield from (Panel(chart, f"mean {split} {bench.metric}", legend) for chart in tuning if chart)


def _of_curves(arms: Sequence[ArmOutcome], bench: BenchReport) -> dict[str, Panel]:
    legend, validation = _legend([arm.name for arm in arms]), list(map(charts.validation_curves, arms))
    drawn = {
        "training": (charts.curve_chart(list(map(charts.training_curves, arms))), "training loss", legend),
        "validation": (charts.curve_chart(validation), f"validation {bench.metric}", legend),
        "gap": (charts.gap_chart(validation), "idea − baseline on validation", legend[1:]),
    }
    return {kind: Panel(chart, label, names) for kind, (chart, label, names) in drawn.items() if chart}


def _outcomes(folder: Path, bench: BenchReport) -> list[ArmOutcome]:
    """The baseline and the ideas, with the curves of their compared runs."""
    compared = {}
    if (folder / FILE_NAME).exists():
        compared = {(run.arm, run.seed): run for run in saved_runs(folder, bench) if run.compared}
    else:
        print_note(f"{folder} has no {FILE_NAME}, so its curves are left out")
    sweeps = [bench.baseline.sweep, bench.idea_sweep, *(idea.sweep for idea in bench.other_ideas)]
    outcomes = []
    for arm, sweep in zip(arms_of(bench), sweeps, strict=False):
        runs = [compared.get((arm.name, seed)) for seed in bench.protocol.seeds]
        fields: dict[str, Any] = {
            **vars(arm),
            "sweep": sweep,
            "train_curves": [run.result["train_curve"] if run else [] for run in runs],
            "validation_curves": [run.result["validation_curve"] if run else [] for run in runs],
            "validation_epochs": [run.validation_epochs if run else [] for run in runs],
        }
        outcomes.append(ArmOutcome(**fields, engine="", costs={}, wall_s=0))
    return outcomes


def _legend(names: Sequence[str]) -> list[tuple[str, str]]:
    return [(charts.arm_style(index), name) for index, name in enumerate(names)]
