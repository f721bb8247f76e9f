"""A profile as text."""

from rich.console import Group, RenderableType

from stagebench.profiling.attention_profile import AttentionProfile, Crossover, FormProfile
from stagebench.profiling.measuring import Timing
from stagebench.profiling.step_profile import ArmProfile, OperatorProfile, TrainingProfile
from stagebench.runner.printout import new_table, plain_text
from stagebench_kernels import _native

_SMALLEST_SHARE = 0.005  # of a step's time, for a row of its own
_FORM_FIGURES = ("MFLOP", "saved", "forward ms", "backward ms", "GFLOP/s", "peak MiB")
_OPERATOR_FIGURES = ("µs", "of step", "MFLOP", "GFLOP/s", "of peak")


def attention_tables(profile: AttentionProfile) -> RenderableType:
    setup = profile.setup
    where = "a GPU" if setup.device == "cuda" else f"{_native.active_isa()}, threads: {profile.threads}"
    title = (
        f"batch {setup.batch}, heads {setup.heads}, head size {setup.head_size}, {setup.dtype}, on {where}"
    )
    parts: list[RenderableType] = [plain_text(title)]
    for each in profile.patterns:
        table = new_table(["form"], _FORM_FIGURES, map(_form_cells, each.forms))
        heading = f"{each.queries} × {each.keys}, {each.pairs:,} pairs, density {each.density:.3g}"
        heading += " (handed over to the dense kernel)" * each.handed_over
        parts += [plain_text(""), plain_text(heading, "bold"), table]
    rows = [(f"{c.queries} × {c.keys}", c.form, _crossover_cell(c)) for c in profile.crossovers]
    table = new_table(["queries × keys", "form"], ["masked SDPA wins from density"], rows)
    return Group(*parts, plain_text(""), table)


def training_tables(profile: TrainingProfile) -> RenderableType:
    peak = f"{profile.peak_flops_per_s / 1e9:.0f} GFLOP/s"
    title = f"{profile.study}: the mean step on one core, whose peak is {peak} ({_native.active_isa()})"
    parts: list[RenderableType] = [plain_text(title)]
    for arm in profile.arms:
        heading = f"{arm.arm}: {arm.steps:,} steps a run, on {arm.engine}"
        if arm.engine != "native":
            heading += "; shown is a plain PyTorch forward and backward pass"
        shown = [*main_operators(arm), arm.total] if arm.operators else []
        table = new_table(["operator"], _OPERATOR_FIGURES, (_operator_cells(each, arm) for each in shown))
        parts += [plain_text(""), plain_text(heading, "bold"), table]
        parts += [plain_text(line) for graph in arm.graphs for line in ("", *graph.splitlines())]
    return Group(*parts)


def main_operators(arm: ArmProfile) -> list[OperatorProfile]:
    """Those that matter, and the others as one."""
    main = [each for each in arm.operators if each.seconds >= _SMALLEST_SHARE * arm.total.seconds]
    rest = arm.operators[len(main) :]
    if len(rest) < 2:
        return arm.operators
    return [*main, OperatorProfile(f"{len(rest)} others", sum(each.seconds for each in rest), 0, 0)]


def _form_cells(form: FormProfile) -> list[str]:
    cells = [form.form, _figure(form.flops / 1e6), f"{form.flops_saved:.1%}"]
    if (measured := form.measured) is None:
        return [*cells, "too large"]
    times = map(_milliseconds, (measured.forward, measured.backward))
    return [*cells, *times, _figure(measured.flops_per_s / 1e9), _figure(measured.peak_bytes / 2**20)]


def _crossover_cell(crossover: Crossover) -> str:
    if crossover.density is None:
        return "too large"
    if crossover.density * crossover.keys <= 1:
        return "any"
    return "never" if crossover.density == 1 else f"{crossover.density:.2g}"


def _operator_cells(each: OperatorProfile, arm: ArmProfile) -> list[str]:
    cells = [each.operator, _figure(1e6 * each.seconds), f"{each.seconds / arm.total.seconds:.1%}"]
    if each.flops and each.seconds:
        rate = each.flops / each.seconds
        cells += [_figure(each.flops / 1e6), _figure(rate / 1e9), f"{each.share_of_peak:.0%}"]
    return cells


def _milliseconds(timing: Timing) -> str:
    return f"{_figure(1e3 * timing.median)} ±{timing.spread / 2 / timing.median:.0%}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
