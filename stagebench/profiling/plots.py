"""A profile as a picture."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stagebench.command import printable
from stagebench.profiling.attention_profile import AttentionProfile, PatternProfile
from stagebench.profiling.step_profile import TrainingProfile
from stagebench.profiling.text_tables import main_operators


def attention(profile: AttentionProfile) -> Figure:
    """Time against density, with a panel for each length."""
    shapes: dict[tuple[int, int], list[PatternProfile]] = {}
    for each in profile.patterns:
        shapes.setdefault((each.queries, each.keys), []).append(each)
    figure = Figure(figsize=(max(3.6 * len(shapes), 6.4), 3.8), dpi=120, layout="constrained")
    panels = figure.subplots(1, len(shapes), squeeze=False)[0]
    for axes, ((queries, keys), patterns) in zip(panels, shapes.items(), strict=True):
        _draw_times(axes, patterns)
        axes.set(title=f"{queries} × {keys}", xlabel="density", xscale="log", yscale="log")
        densities = [each.density for each in patterns]
        axes.set_xticks(densities, [f"{density:.2g}" for density in densities])
        axes.set_xticks([], minor=True)
    panels[0].set_ylabel("forward and backward, ms")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def training(profile: TrainingProfile) -> Figure:
    """Each operator's time, with a panel for each arm."""
    arms = [main_operators(arm) for arm in profile.arms]
    heights = [0.22 * len(operators) + 0.8 for operators in arms]
    figure = Figure(figsize=(8, sum(heights)), dpi=120, layout="constrained")
    panels = figure.subplots(len(arms), 1, squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, arm, operators in zip(panels, profile.arms, arms, strict=True):
        bars = axes.barh([each.operator for each in operators], [1e6 * each.seconds for each in operators])
        labels = [f"{each.share_of_peak:.0%} of peak" if each.flops else "" for each in operators]
        axes.bar_label(bars, labels, padding=3)
        axes.set_title(printable(f"{arm.arm} ({arm.engine})"), parse_math=False)
        axes.invert_yaxis()
        axes.margins(x=0.2)
    panels[-1].set_xlabel("µs in the mean step")
    return figure


def _draw_times(axes: Axes, patterns: list[PatternProfile]) -> None:
    for index, marker in enumerate("s^Do"):
        measured = [(each.density, each.forms[index].measured) for each in patterns]
        times = {density: 1e3 * timing.seconds for density, timing in measured if timing is not None}
        axes.plot(list(times), list(times.values()), marker=marker, label=patterns[0].forms[index].form)
