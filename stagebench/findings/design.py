"""Checks whether the comparison was a fair one, whatever its arithmetic."""

import itertools
from typing import Any

from stagebench.statistics import best_index, doubts, mean_of
from stagebench.statistics.summary import complete
from stagebench.statistics.verdicts import NO_EFFECT, UNCLEAR
from stagebench.statistics.wording import config_text, figure, too_few_pairs

from .reading import ArmReading, ReportReading, read_values

FLAT_SWEEP = 0.05
EXTRA_COST = 0.10


def check_design(report: ReportReading) -> None:
    """The doubts that a study's own settings can leave, and so any report may have."""
    for arm in report.arms:
        _check_diverged(arm)
        _check_against_constant(report, arm)
    for arm in (report.baseline, *report.ideas):
        _check_tuning(report, arm)
        # A search for the budget has seen to it, and a ladder measures what more training would give.
        if not report.bench.get("protocol.budgets_tried", "protocol.width").present:
            _check_budget(report, arm)
    for first, second in itertools.combinations([report.baseline, *report.ideas], 2):
        _check_identical(first, second)
    for idea in report.ideas:
        if report.rule.reference:
            _check_margin(report, idea)
        _check_trials(report.baseline, idea)
        _check_cost(report, idea)
        if report.higher_is_better is False:
            _check_stuck(idea, report.baseline)
            _check_stuck(report.baseline, idea)
    values = report.baseline.values
    for family in filter(None, (report.ideas, report.controls)):
        if values and (reason := too_few_pairs(len(values), len(family))):
            report.bench.get("n_seeds").note("underpowered", reason)


def check_conduct(report: ReportReading) -> None:
    """The faults that stagebench's own studies cannot have."""
    for arm in report.arms:
        _check_selection(report, arm)
    for idea in report.ideas if report.rule.reference else ():
        if doubt := doubts.one_run(report.baseline.values or [], idea.values or []):
            idea.results.get("per_seed").note("one_run", doubt)


def _check_selection(report: ReportReading, arm: ArmReading) -> None:
    choice = arm.choice
    if choice is None or not arm.sweep or report.higher_is_better is None:
        return
    chosen, rivals = [entry for entry in arm.sweep if _agree(entry.cfg, choice)], arm.sweep
    if not report.rule.reference:
        # A race ends among the configs with the most seeds, and a near-tie goes to the other arm's config.
        seeds = [len(entry.results.get("per_seed").items()) for entry in arm.sweep]
        rivals = [entry for entry, count in zip(arm.sweep, seeds, strict=True) if count == max(seeds)]
    best = rivals[best_index([entry.mean for entry in rivals], report.higher_is_better)]
    if chosen and not report.rule.reference and arm is not report.baseline:
        other = (report.ideas[0] if arm in report.controls else report.baseline).choice or {}
        moved = [key for key in {*choice, *best.cfg} if choice.get(key) != best.cfg.get(key)]
        if all(choice.get(key) == other.get(key) for key in moved):
            return
    if not any(entry.mean == best.mean for entry in chosen):
        score = f"mean {figure(chosen[0].mean, 'diverged')}" if chosen else "not in the sweep"
        arm.choice_field.note(
            "selection",
            f"{arm.label} ran at {config_text(choice)} ({score}), but its sweep's best is "
            f"{config_text(best.cfg)} (mean {figure(best.mean, 'diverged')})",
        )


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Some reports give a fixed setting in only one of two places."""
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _check_tuning(report: ReportReading, arm: ArmReading) -> None:
    configs = [entry.cfg for entry in arm.sweep]
    for key, best in (arm.choice or {}).items():
        if doubt := doubts.grid_edge(arm.label, configs, key, best, report.range_of(arm, key)):
            arm.choice_field.note("grid_edge", doubt)
    if arm.trials == 1 and not configs:
        configs = [arm.choice or {}]
    if doubt := doubts.untuned(arm.label, configs):
        arm.choice_field.note("untuned", doubt)


def _check_budget(report: ReportReading, arm: ArmReading) -> None:
    """A report without a curve still shows it where every run was at its best when it ended."""
    field, best_epochs = arm.results.get("curve.validation"), arm.results.get("best_epochs")
    if (curve := complete(read_values(field) or [])) and report.higher_is_better is not None:
        steps = complete(read_values(arm.results.get("curve.steps")) or []) or []
        steps = steps if len(steps) == len(curve) else list(range(1, len(curve) + 1))
        margin = (
            report.rule.margin * report.rule.yardstick(report.baseline.values or [], arm.values or []).size
        )
        if doubt := doubts.still_improving(arm.label, steps, curve, report.higher_is_better, margin):
            field.note("still_improving", doubt)
    elif epochs := [item.number() for item in best_epochs.items()]:
        own = report.bench.get("protocol.arm_epochs").members().get(arm.key)
        last = (own or report.bench.get("protocol.epochs")).number()
        if last and set(epochs) == {last}:
            doubt = (
                f"every run of {arm.label} was best at its last epoch, so a longer run may change the verdict"
            )
            best_epochs.note("still_improving", doubt)


def _check_margin(report: ReportReading, idea: ArmReading) -> None:
    values = report.baseline.values or [], idea.values or []
    if idea.comparison.get("verdict").value in (NO_EFFECT, UNCLEAR) and (
        doubt := doubts.wide_margin(*values, bool(report.higher_is_better), report.rule.margin)
    ):
        report.bench.get("comparison.margin").note("wide_margin", doubt)


def _check_diverged(arm: ArmReading) -> None:
    if arm.values and None in arm.values:
        arm.results.get("per_seed").note(
            "diverged",
            f"{arm.label} diverged in {arm.values.count(None)} of {len(arm.values)} compared runs; such a "
            f"run loses its pair, and p is the sign test's",
        )


def _check_against_constant(report: ReportReading, arm: ArmReading) -> None:
    constant, mean = report.bench.get("constant_prediction").number(), mean_of(arm.values or [])
    if constant is None or mean is None or report.higher_is_better is None:
        return
    if best_index([constant, mean], report.higher_is_better) == 0:
        arm.results.get("mean").note(
            "collapsed",
            f"{arm.label} scores {figure(mean)}, no better than a constant prediction's {figure(constant)}",
        )


def _check_stuck(arm: ArmReading, other: ArmReading) -> None:
    loss, other_loss = mean_of(arm.values or []), mean_of(other.values or [])
    means = complete(entry.mean for entry in arm.sweep)
    if loss is None or other_loss is None or means is None or len(means) < 2 or min(means) <= 0:
        return
    movement = max(means) / min(means) - 1
    if other_loss >= 0 and loss > 2 * other_loss and movement < FLAT_SWEEP:
        arm.results.get("mean").note(
            "collapsed",
            f"{arm.label} has a loss of {figure(loss)}, over twice the {figure(other_loss)} of "
            f"{other.label}, and moves only {movement:.1%} across its sweep: it may have learned nothing",
        )


def _check_identical(baseline: ArmReading, idea: ArmReading) -> None:
    baseline_means, idea_means = ([entry.mean for entry in arm.sweep] for arm in (baseline, idea))
    for what, field, first, second in (
        ("per-seed values", idea.results.get("per_seed"), baseline.values or [], idea.values or []),
        ("sweeps", idea.sweep_field, baseline_means, idea_means),
    ):
        if doubts.agree(first, second):
            field.note(
                "identical_arms",
                f"the {what} of {baseline.label} and {idea.label} agree to a relative {doubts.SAME:g}: "
                f"the idea did nothing, or one arm's numbers were copied",
            )
            return


def _check_trials(baseline: ArmReading, idea: ArmReading) -> None:
    if baseline.trials and idea.trials and baseline.trials != idea.trials:
        (idea if idea.sweep_field.present else baseline).sweep_field.note(
            "unequal_grids", f"the baseline had {baseline.trials} trials and {idea.label} had {idea.trials}"
        )


def _check_cost(report: ReportReading, idea: ArmReading) -> None:
    runtime = report.bench.get("runtime")
    for what, spellings in (
        ("parameters", ["parameters"]),
        ("training FLOPs", ["training_flops", "flops_per_step"]),
    ):
        per_arm = runtime.get(*spellings).members()
        if "baseline" not in per_arm or idea.key not in per_arm:
            continue
        base, cost = per_arm["baseline"].number(), per_arm[idea.key].number()
        if base and cost and cost - base > EXTRA_COST * base:
            per_arm[idea.key].note(
                "unequal_cost",
                f"{idea.label} has {cost / base - 1:.0%} more {what} than the baseline ({cost:,.0f} "
                f"against {base:,.0f})",
            )
