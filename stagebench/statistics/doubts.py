"""Reasons to doubt a verdict whose arithmetic is right. Each function gives a clause, or "" for none."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from stagebench.grids import Range

from .across_tasks import Task, share_noise
from .margin import yardstick
from .summary import Values, complete, mean_of
from .wording import config_text, figure, too_few_pairs

SAME = 1e-6  # relative
_AS_NO_DECAY = 2e-4


def agree(first: Values, second: Values) -> bool:
    """Whether two arms gave the same values."""
    if len(first) != len(second) or all(value is None for value in first):
        return False
    return all(
        a is b if a is None or b is None else math.isclose(a, b, rel_tol=SAME)
        for a, b in zip(first, second, strict=True)
    )


def is_constant(values: Values) -> bool:
    """Whether two seeds or more all gave one value."""
    finished = complete(values) or []
    return len(finished) > 1 and math.isclose(min(finished), max(finished), rel_tol=SAME)


def one_run(baseline: Values, idea: Values) -> str:
    if not is_constant(baseline) or not is_constant(idea):
        return ""
    return (
        f"each arm has one value on all {len(idea)} seeds ({figure(baseline[0])} and {figure(idea[0])}), so "
        f"the seeds are one run, which cannot tell an effect from luck"
    )


def untuned(label: str, configs: Sequence[Mapping[str, Any]]) -> str:
    """Takes the configs that the arm tried."""
    if len(configs) == 1:
        return f"{label} ran only at {config_text(configs[0])}, so another setting may change the verdict"
    if configs and all("lr" in config and config["lr"] == configs[0]["lr"] for config in configs):
        rate = config_text({"lr": configs[0]["lr"]})
        return f"{label} ran only at {rate}, so another setting may change the verdict"
    return ""


def grid_edge(
    label: str, configs: Sequence[Mapping[str, Any]], key: str, best: Any, searched: Range | None = None
) -> str:
    """A search gathers around its best, so there the furthest value counts only near the range's end."""
    tried = sorted({config[key] for config in configs if _is_number(config.get(key))})
    # A config without a weight decay has the optimiser's own, which is below those that the tuner adds.
    edges = tried[-1:] + tried[:1] * (key != "wd" or all(key in config for config in configs))
    if len(tried) < 3 or not _is_number(best) or best not in edges:
        return ""
    if searched and (not searched.edge_of(best) or (key == "wd" and best == tried[0] < _AS_NO_DECAY)):
        return ""
    return (
        f"{label} is best at {config_text({key: best})}, the {'smallest' if best == tried[0] else 'largest'} "
        f"of the {len(tried)} values tried, so a better one may lie beyond"
    )


def wide_margin(baseline: Values, idea: Values, higher_is_better: bool, margin: float) -> str:
    """For a verdict that is not significant, where the margin is a share of the mean of any metric."""
    stick, mean = yardstick(baseline, idea, higher_is_better), mean_of(baseline)
    if mean is None or stick.kind != "error" or margin * mean <= stick.size:
        return ""
    return (
        f"the margin of {100 * margin:g}% is {figure(margin * mean)}, but the baseline's error is only "
        f"{figure(stick.size)}, so even a perfect score would count as no effect"
    )


def still_improving(
    label: str, steps: Sequence[float], curve: Sequence[float], higher_is_better: bool, margin: float
) -> str:
    """Whether, at its late pace, as much training again would move the validation curve by the margin.

    `margin` is in the metric's unit. The pace is from the best stretch before the last quarter to the last
    stretch, so noise lowers it.
    """
    if len(curve) == 1:
        return f"{label} was validated only once, so a longer run may change the verdict"
    width, sign = max(1, len(curve) // 8), 1 if higher_is_better else -1
    early = min(max(width, sum(step <= 0.75 * steps[-1] for step in steps)), len(curve) - 1)
    before = sign * max(
        sign * fmean(curve[end - width : end]) for end in range(early, width - 1, -max(1, width // 4))
    )
    last, late = fmean(curve[-width:]), 1 - steps[early - 1] / (steps[-1] or 1)
    if sign * (last - before) <= margin * late:
        return ""
    return (
        f"{label} went from {figure(before)} to {figure(last)} on validation over the last {late:.0%} of its "
        f"training, so a longer run may change the verdict"
    )


def correlated_tasks(tasks: Sequence[Task]) -> str:
    """For tasks whose values are in the order of the same seeds."""
    if not share_noise(tasks):
        return ""
    return (
        "the same seeds favour the idea on several tasks, as when tasks share their data and model, "
        "so the overall p and the intervals are too small"
    )


def too_few_for_tasks(tasks: Sequence[Task]) -> str:
    reason = too_few_pairs(min(len(task.idea) for task in tasks), len(tasks))
    return reason and f"{reason}, so a harm on one task would go unnamed: add seeds"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
