"""The tables that end a command, on stdout. Cells are `Text`, so that no name is read as markup."""

import io
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from stagebench.command import printable
from stagebench.report.schema import BenchReport, Report
from stagebench.runner.dry_run import Plan
from stagebench.statistics import Comparison
from stagebench.statistics.precision import ALPHA
from stagebench.statistics.verdicts import BETTER, WORSE
from stagebench.statistics.wording import config_text, figure, next_step, signed

_UNWRAPPED = 200  # the width for a file or a pipe
_COLOURS = {BETTER: "green", WORSE: "red"}


def show(content: RenderableType) -> None:
    if sys.stdout.isatty():
        Console(force_jupyter=False).print(content)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(as_text(content).encode(encoding, "replace").decode(encoding))


def as_text(content: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=_UNWRAPPED, force_jupyter=False, color_system=None).print(
        content, soft_wrap=True
    )
    return "\n".join(line.rstrip() for line in text.getvalue().strip("\n").splitlines())


def closing_table(reports: Sequence[tuple[Report, Path | None]]) -> RenderableType:
    parts: list[RenderableType] = []
    for report, folder in reports:
        bench = report.bench_report
        seeds = "1 seed" if bench.n_seeds == 1 else f"{bench.n_seeds} seeds"
        facts = f"{bench.metric}, {bench.metric_direction}; {bench.protocol.name}, {seeds}"
        parts += [
            Text(),
            plain_text(f"{bench.study}: {report.practical_verdict}", "bold")
            + plain_text(f" ({facts}, {bench.runtime.wall_s:.1f} s)"),
        ]
        parts += [_arms_table(bench), *_remarks(bench)]
        if folder is not None:
            parts.append(plain_text(f"  report: {folder / 'report.html'}"))
    return Group(*parts)


def plan_table(plans: Sequence[Plan]) -> RenderableType:
    parts: list[RenderableType] = []
    for plan in plans:
        table = new_table(["arm", "engine"], ["runs", "estimated time"])
        rows = [(arm.name, arm.engine, arm.runs, arm.seconds) for arm in plan.arms]
        rows.append(("total", "", sum(row[2] for row in rows), sum(row[3] for row in rows)))
        for name, engine, runs, seconds in rows:
            table.add_row(*map(plain_text, (name, engine, str(runs), _duration(seconds))))
        parts += [Text(), plain_text(f"{plan.study}: dry run, {plan.protocol}", "bold"), table]
        parts += [plain_text(f"  note: {caveat}") for caveat in plan.caveats]
    return Group(*parts)


def _arms_table(bench: BenchReport) -> Table:
    table = new_table(["arm", "engine", "best config"], ["mean", "diff", "wins", "p"])
    table.add_column("verdict")
    engines = bench.runtime.engine

    def add(key: str, name: str, config: Mapping[str, Any], mean: float | None, c: Comparison | None) -> None:
        cells = [
            plain_text(cell) for cell in (name, engines[key], config_text(config), figure(mean, "diverged"))
        ]
        if c is not None:
            p = f"{c.p_value:.2g}" if c.p_holm is None else f"{c.p_holm:.2g} (Holm)"
            cells += map(plain_text, (signed(c.delta_mean), f"{c.idea_wins}/{c.n_pairs}", p))
            cells.append(plain_text(c.verdict, _COLOURS.get(c.verdict, "")))
        table.add_row(*cells)

    add("baseline", bench.baseline.name, bench.baseline.best_cfg, bench.baseline.full.mean, None)
    add("idea", bench.idea.name, bench.idea.best_cfg, bench.idea.mean, bench.comparison)
    for idea in bench.other_ideas:
        add(f"idea:{idea.name}", idea.name, idea.best_cfg, idea.mean, idea.comparison)
    for control in bench.controls:
        add(
            f"control:{control.name}",
            f"control: {control.name}",
            control.best_cfg,
            control.mean,
            control.comparison,
        )
    return table


def _remarks(bench: BenchReport) -> list[Text]:
    remarks = []
    if advice := next_step(bench.comparison):
        remarks.append(plain_text(f"  {advice}"))
    if bench.comparison.alpha != ALPHA:
        remarks.append(
            plain_text(
                f"  significant here means p < {bench.comparison.alpha:g}, "
                f"since the looks of --seeds auto share one error rate of {ALPHA:.0%}"
            )
        )
    if bench.controls:
        remarks.append(plain_text(f"  a control's row compares {bench.idea.name} with that control"))
    if bench.mechanism_signature is not None:
        remarks.append(
            plain_text(f"  signature: {'' if bench.mechanism_signature.confirmed else 'not '}confirmed")
        )
    if "passed" in bench.math_check:
        remarks.append(plain_text(f"  math check: {'passed' if bench.math_check['passed'] else 'FAILED'}"))
    return remarks + [
        plain_text(f"  warning {warning.code}: {warning.message}", "yellow") for warning in bench.warnings
    ]


def new_table(words: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 2))
    for title in words:
        table.add_column(title, overflow="fold")
    for title in figures:
        table.add_column(title, justify="right", overflow="fold")
    return table


def plain_text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
