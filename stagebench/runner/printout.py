"""The tables that end a command, on stdout. Cells are `Text`, so that no name is read as markup."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from stagebench.command import printable
from stagebench.report import ladders, prose, suites
from stagebench.report.schema import BenchReport, LadderReport, Report, ReportWarning, SuiteReport
from stagebench.report.tested_arms import Arms
from stagebench.statistics import Comparison
from stagebench.statistics.across_widths import Multiplier
from stagebench.statistics.power import ALPHA
from stagebench.statistics.verdicts import BETTER, PRACTICAL, WORSE
from stagebench.statistics.wording import (
    WITHHELD,
    config_text,
    counted,
    figure,
    next_step,
    overall_evidence,
    signed,
)

_UNWRAPPED = 200  # the width for a file or a pipe
_COLOURS: dict[str, str] = {BETTER: "green", WORSE: "red"}


def show(content: RenderableType) -> None:
    if sys.stdout.isatty():
        Console(force_jupyter=False).print(content)
    else:
        print(as_text(content), flush=True)


def as_text(content: RenderableType) -> str:
    text = io.StringIO()
    console = Console(file=text, width=_UNWRAPPED, force_jupyter=False, color_system=None)
    console.print(content, soft_wrap=True)
    return "\n".join(line.rstrip() for line in text.getvalue().strip("\n").splitlines())


def closing_table(report: Report, arms: Arms, folder: Path | None) -> RenderableType:
    bench = report.bench_report
    table = _comparisons(["arm", "engine", "best config"], ["mean"])
    for (key, arm), c in zip(arms.by_key().items(), [None, *bench.comparisons], strict=True):
        name = f"control: {arm.name}" if key.startswith("control") else arm.name
        table.add_row(*_cells([name, arm.engine, config_text(arm.best_cfg), figure(arm.mean, "diverged")], c))
    title = _title(
        bench.study,
        {idea.name: PRACTICAL[c.verdict] for idea, c in bench.ranking},
        f"{bench.metric}, {bench.metric_direction}; {bench.protocol.name}"
        + (f", {budget}" if (budget := prose.budget_text(bench)) else ""),
        [bench],
    )
    return Group("", title, table, *_ending(_remarks(bench), bench.warnings, folder))


def suite_table(suite: SuiteReport, folder: Path | None) -> RenderableType:
    table = _comparisons(["task", "metric", "idea"], ["baseline", "mean"])
    for task in suite.tasks:
        for arm, idea in zip(task.ideas, suite.ideas, strict=True):
            means = (figure(results.mean, "diverged") for results in (task.baseline.full, arm))
            table.add_row(
                *_cells([task.study, task.metric, arm.name, *means], idea.overall.per_task[task.study])
            )
    verdicts = {idea.name: idea.overall.verdict for idea in suite.ranking}
    title = _title(suite.suite, verdicts, counted(len(suite.tasks), "task"), suite.tasks)
    remarks = [suites.headline(suite), *(f"{i.name}: {overall_evidence(i.overall)}" for i in suite.ranking)]
    return Group("", title, table, *_ending(remarks, suite.warnings, folder))


def ladder_table(ladder: LadderReport, folder: Path | None) -> RenderableType:
    table = new_table(["width", "idea"], ["baseline", "mean", "compute multiplier", "p"])
    table.add_column("verdict")
    for place, (width, task) in enumerate(zip(ladder.widths, ladder.tasks, strict=True)):
        for arm, idea in zip(task.ideas, ladder.ideas, strict=True):
            found = idea.overall.per_width[place]
            means = (figure(results.mean, "diverged") for results in (task.baseline.full, arm))
            cells = [
                str(width),
                arm.name,
                *means,
                ladders.multiplier_text(found),
                _p_text(found),
                found.verdict,
            ]
            table.add_row(*map(plain_text, cells))
    verdicts = {idea.name: idea.overall.verdict for idea in ladder.ranking}
    title = _title(ladder.suite, verdicts, counted(len(ladder.widths), "width"), ladder.tasks)
    return Group("", title, table, *_ending([ladder.verdict], ladder.warnings, folder))


def _p_text(test: Comparison | Multiplier) -> str:
    return f"{test.p_value:.2g}" if test.p_holm is None else f"{test.p_holm:.2g} (Holm)"


def _title(name: str, verdicts: Mapping[str, str], facts: str, tasks: Sequence[BenchReport]) -> Text:
    ranked = [verdict if len(verdicts) == 1 else f"{idea} {verdict}" for idea, verdict in verdicts.items()]
    effort = f"{counted(tasks[0].n_seeds, 'seed')}, {sum(task.runtime.wall_s for task in tasks):.1f} s"
    return plain_text(f"{name}: {', '.join(ranked)}", "bold") + plain_text(f" ({facts}, {effort})")


def _ending(remarks: Iterable[str], warnings: Sequence[ReportWarning], folder: Path | None) -> Iterator[Text]:
    yield from (plain_text(f"  {remark}") for remark in remarks)
    yield from (plain_text(f"  warning {each.code}: {each.message}", "yellow") for each in warnings)
    if folder is not None:
        yield plain_text(f"  report: {folder / 'report.html'}")


def _comparisons(words: Sequence[str], means: Sequence[str]) -> Table:
    """For rows of `_cells`."""
    table = new_table(words, [*means, "diff", "wins", "p"])
    table.add_column("verdict")
    return table


def _cells(first: Sequence[str], c: Comparison | None) -> list[Text]:
    if c is None:
        return list(map(plain_text, first))
    figures = [*first, signed(c.delta_mean), f"{c.idea_wins}/{c.n_pairs}", _p_text(c)]
    return [
        *map(plain_text, figures),
        plain_text("no verdict" if c.withheld else c.verdict, _COLOURS.get(c.verdict, "")),
    ]


def _remarks(bench: BenchReport) -> Iterator[str]:
    for code in dict.fromkeys(c.withheld for c in bench.comparisons if c.withheld):
        yield f"no verdict, since {WITHHELD[code]}"
    if bench.protocol.noise == "seeds":
        yield f"the verdict {prose.SEEDS_ALONE}"
    if advice := next_step(bench.comparison):
        yield advice
    if bench.comparison.alpha != ALPHA:
        yield (
            f"significant here means p < {bench.comparison.alpha:g}, "
            f"since the looks of --seeds auto share one error rate of {ALPHA:.0%}"
        )
    for name in bench.idea.metrics:
        arms = [(bench.baseline.name, bench.baseline.full), *((idea.name, idea) for idea in bench.ideas)]
        yield f"{name}: " + ", ".join(
            f"{arm} {figure(r.metrics[name].mean)}" for arm, r in arms if name in r.metrics
        )
    if bench.controls:
        yield f"a control's row compares {bench.idea.name} with that control"
    if bench.mechanism_signature is not None:
        yield f"signature: {'' if bench.mechanism_signature.confirmed else 'not '}confirmed"
    if "passed" in bench.math_check:
        yield f"math check: {'passed' if bench.math_check['passed'] else 'FAILED'}"


def new_table(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 2))
    for title in words:
        table.add_column(title, overflow="fold")
    for title in figures:
        table.add_column(title, justify="right", overflow="fold")
    for cells in rows:
        table.add_row(*map(plain_text, cells))
    return table


def plain_text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
