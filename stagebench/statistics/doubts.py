"""Reasons to doubt a verdict whose arithmetic is right. Each function gives a clause, or "" for none."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from .across_tasks import Task, share_noise
from .summary import Values, complete, mean_of
from .wording import config_text, figure

SAME = 1e-6  # relative
_CEILINGS = (1, 100)  # of a share and of a percentage


def agree(first: Values, second: Values) -> bool:
    """Whether two arms gave the same values."""
    if len(first) != len(second) or all(value is None for value in first):
        return False
    return all(
        a is b if a is None or b is None else math.isclose(a, b, rel_tol=SAME)
        for a, b in zip(first, second, strict=True)
    )


def untuned(label: str, configs: Sequence[Mapping[str, Any]]) -> str:
    """Takes the configs that the arm tried."""
    if len(configs) == 1:
        return f"{label} ran only at {config_text(configs[0])}, so another setting may change the verdict"
    if configs and all("lr" in config and config["lr"] == configs[0]["lr"] for config in configs):
        rate = config_text({"lr": configs[0]["lr"]})
        return f"{label} ran only at {rate}, so another learning rate may change the verdict"
    return ""


def grid_edge(label: str, configs: Sequence[Mapping[str, Any]], key: str, best: Any) -> str:
    tried = sorted({config[key] for config in configs if _is_number(config.get(key))})
    if len(tried) < 3 or not _is_number(best) or best not in (tried[0], tried[-1]):
        return ""
    return (
        f"{label} is best at {config_text({key: best})}, the {'smallest' if best == tried[0] else 'largest'} "
        f"of the {len(tried)} values tried, so a better one may lie beyond"
    )


def wide_margin(baseline: Values, idea: Values, higher_is_better: bool, margin: float) -> str:
    """For a verdict that is not significant, on a score that looks like a share or a percentage."""
    values, mean = complete([*baseline, *idea]), mean_of(baseline)
    if not higher_is_better or values is None or mean is None:
        return ""
    ceiling = next((top for top in _CEILINGS if max(values) <= top), math.inf)
    if margin * mean <= ceiling - mean:
        return ""
    return (
        f"the margin of {100 * margin:g}% is {figure(margin * mean)}, but the baseline is only "
        f"{figure(ceiling - mean)} short of {ceiling}, so even a perfect score would count as no effect: "
        f"set a smaller margin, or compare error rates"
    )


def still_improving(label: str, curve: Sequence[float], higher_is_better: bool, margin: float) -> str:
    """Whether, at its late pace, as much training again would move the validation curve by the margin.

    The pace is from the best stretch before the last quarter to the last stretch, so noise lowers it.
    """
    if len(curve) == 1:
        return f"{label} was validated only once, so nothing shows that it has levelled off: set eval_every"
    late, width = max(1, round(len(curve) / 4)), max(1, len(curve) // 8)
    sign = 1 if higher_is_better else -1
    ends = range(len(curve) - late, width - 1, -max(1, width // 4))
    before = sign * max(sign * fmean(curve[end - width : end]) for end in ends)
    last = fmean(curve[-width:])
    if sign * (last - before) * len(curve) / late <= margin * abs(last):
        return ""
    return (
        f"{label} went from {figure(before)} to {figure(last)} on validation over the last "
        f"{late / len(curve):.0%} of its training, so a longer run may change the verdict"
    )


def correlated_tasks(tasks: Sequence[Task]) -> str:
    """For tasks whose values are in the order of the same seeds."""
    if not share_noise(tasks):
        return ""
    return (
        "the same seeds favour the idea on several tasks, as when tasks share their data and model, "
        "so the overall p and the intervals are too small"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
