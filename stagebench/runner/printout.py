"""The tables that end a command, on stdout. Cells are `Text`, so that no name is read as markup."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from stagebench.command import printable
from stagebench.report.schema import BenchReport, Report
from stagebench.report.tested_arms import Arms
from stagebench.statistics.precision import ALPHA
from stagebench.statistics.verdicts import BETTER, WORSE
from stagebench.statistics.wording import config_text, counted, figure, next_step, signed

_UNWRAPPED = 200  # the width for a file or a pipe
_COLOURS: dict[str, str] = {BETTER: "green", WORSE: "red"}


def show(content: RenderableType) -> None:
    if sys.stdout.isatty():
        Console(force_jupyter=False).print(content)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(as_text(content).encode(encoding, "replace").decode(encoding))


def as_text(content: RenderableType) -> str:
    text = io.StringIO()
    console = Console(file=text, width=_UNWRAPPED, force_jupyter=False, color_system=None)
    console.print(content, soft_wrap=True)
    return "\n".join(line.rstrip() for line in text.getvalue().strip("\n").splitlines())


def closing_table(report: Report, arms: Arms, folder: Path | None) -> RenderableType:
    bench = report.bench_report
    seeds = counted(bench.n_seeds, "seed")
    facts = f"{bench.metric}, {bench.metric_direction}; {bench.protocol.name}, {seeds}"
    title = plain_text(f"{bench.study}: {report.practical_verdict}", "bold")
    title += plain_text(f" ({facts}, {bench.runtime.wall_s:.1f} s)")
    lines = [plain_text(f"  {remark}") for remark in _remarks(bench)]
    lines += [plain_text(f"  warning {each.code}: {each.message}", "yellow") for each in bench.warnings]
    if folder is not None:
        lines.append(plain_text(f"  report: {folder / 'report.html'}"))
    return Group("", title, _arms_table(bench, arms), *lines)


def _arms_table(bench: BenchReport, arms: Arms) -> Table:
    table = new_table(["arm", "engine", "best config"], ["mean", "diff", "wins", "p"])
    table.add_column("verdict")
    for (key, arm), c in zip(arms.by_key().items(), [None, *bench.comparisons], strict=True):
        name = f"control: {arm.name}" if key.startswith("control") else arm.name
        cells = [name, arm.engine, config_text(arm.best_cfg), figure(arm.mean, "diverged")]
        if c is not None:
            p = f"{c.p_value:.2g}" if c.p_holm is None else f"{c.p_holm:.2g} (Holm)"
            cells += [signed(c.delta_mean), f"{c.idea_wins}/{c.n_pairs}", p]
        verdict = c.verdict if c else ""
        table.add_row(*map(plain_text, cells), plain_text(verdict, _COLOURS.get(verdict, "")))
    return table


def _remarks(bench: BenchReport) -> Iterator[str]:
    if advice := next_step(bench.comparison):
        yield advice
    if bench.comparison.alpha != ALPHA:
        yield (
            f"significant here means p < {bench.comparison.alpha:g}, "
            f"since the looks of --seeds auto share one error rate of {ALPHA:.0%}"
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
