"""The paired comparison of two arms: the `comparison` object of a report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stagebench_kernels.errors import InputError
from stagebench_kernels.permutation import plain_test

from .interval import interval
from .precision import ALPHA, half_width, seeds_needed
from .summary import Values, complete, finite_or_none, mean_of
from .verdicts import BETTER, Verdict, verdict_of

MOST_PAIRS = 100_000


@dataclass(frozen=True)
class Rule:
    """How a comparison is judged. `margin` is the share of |baseline mean| that is too small to matter."""

    higher_is_better: bool = False
    margin: float = 0.05
    p_method: Literal["exact", "stage2"] = "exact"
    alpha: float = ALPHA


@dataclass(frozen=True)
class Comparison:
    """Differences are idea - baseline. The verdict holds `p_holm`, or without it `p_value`, against alpha."""

    delta_mean: float | None
    idea_wins: int
    n_pairs: int
    per_seed_diffs: list[float | None]
    p_value: float
    mde: float | None
    mde_rel_pct: float | None
    verdict: Verdict
    system_worked: bool
    p_exact: float | None
    ci95: tuple[float, float] | None
    seeds_needed: int | None
    p_method: Literal["exact", "monte-carlo", "stage2", "sign"]
    p_holm: float | None
    alpha: float
    margin: float


def compare_pair(baseline: Values, idea: Values, rule: Rule) -> Comparison:
    """Values are paired by position. None, NaN or infinity is a diverged run, which loses its pair."""
    if len(baseline) != len(idea) or len(idea) == 0:
        raise InputError(f"the arms need one value per seed each, but have {len(baseline)} and {len(idea)}")
    if len(idea) > MOST_PAIRS:
        raise InputError(f"{len(idea):,} pairs are too many: the limit is {MOST_PAIRS:,}")
    pairs = list(zip(map(finite_or_none, baseline), map(finite_or_none, idea), strict=True))
    per_seed_diffs = [None if b is None or i is None else finite_or_none(i - b) for b, i in pairs]
    wins, losses = wins_and_losses(baseline, idea, rule.higher_is_better)
    diffs, scale = complete(per_seed_diffs), abs(mean_of(baseline) or 0.0)
    p_exact = mde = needed = None
    if diffs is None:
        p_value, p_method = sign_test(wins, losses), "sign"
    else:
        exact = plain_test(diffs)
        chosen = plain_test(diffs, method="stage2") if rule.p_method == "stage2" else exact
        p_exact, p_value, p_method = exact.p_value, chosen.p_value, chosen.method
        if len(diffs) > 1:
            mde, needed = finite_or_none(half_width(diffs)), seeds_needed(diffs, rule.margin * scale)
    verdict = judge(baseline, idea, p_value, rule)
    return Comparison(
        delta_mean=mean_of(per_seed_diffs),
        idea_wins=wins,
        n_pairs=len(pairs),
        per_seed_diffs=per_seed_diffs,
        p_value=p_value,
        mde=mde,
        mde_rel_pct=finite_or_none(100 * mde / scale) if mde is not None and scale > 0 else None,
        verdict=verdict,
        system_worked=verdict == BETTER,
        p_exact=p_exact,
        ci95=None if diffs is None else interval(diffs),
        seeds_needed=needed,
        p_method=p_method,  # type: ignore[arg-type]
        p_holm=None,
        alpha=rule.alpha,
        margin=rule.margin,
    )


def compare_family(pairs: Sequence[tuple[Values, Values]], rule: Rule) -> list[Comparison]:
    """Compares each (baseline, idea). Where there are several, the verdicts rest on Holm-corrected p."""
    alone = [compare_pair(baseline, idea, rule) for baseline, idea in pairs]
    if len(alone) < 2:
        return alone
    corrected = []
    for (baseline, idea), comparison, p in zip(pairs, alone, holm([c.p_value for c in alone]), strict=True):
        verdict = judge(baseline, idea, p, rule)
        corrected.append(replace(comparison, p_holm=p, verdict=verdict, system_worked=verdict == BETTER))
    return corrected


def judge(baseline: Values, idea: Values, p: float, rule: Rule) -> Verdict:
    """The verdict that goes with these values and this p."""
    diffs = differences(baseline, idea)
    if diffs is None:
        wins, losses = wins_and_losses(baseline, idea, rule.higher_is_better)
        return verdict_of(p < rule.alpha, wins - losses, within_margin=False)
    delta = mean_of(diffs) or 0.0
    advantage = delta if rule.higher_is_better else -delta
    return verdict_of(p < rule.alpha, advantage, is_within_margin(baseline, idea, rule.margin, ALPHA))


def differences(baseline: Values, idea: Values) -> list[float] | None:
    """idea - baseline, or None if a run diverged."""
    first, second = complete(baseline), complete(idea)
    return None if first is None or second is None else complete(map(float.__sub__, second, first))


def is_within_margin(baseline: Values, idea: Values, margin: float, alpha: float) -> bool:
    """Whether the whole 1 - alpha Student interval lies inside ± margin · |baseline mean|."""
    diffs = differences(baseline, idea)
    if diffs is None or len(diffs) < 2:
        return False
    return abs(mean_of(diffs) or 0.0) + half_width(diffs, alpha) <= margin * abs(mean_of(baseline) or 0.0)


def wins_and_losses(baseline: Values, idea: Values, higher_is_better: bool) -> tuple[int, int]:
    """The idea's. A pair in which both runs diverged is a tie."""
    sign = -1 if higher_is_better else 1

    def loss(value: float | None) -> float:
        return math.inf if value is None or not math.isfinite(value) else sign * float(value)

    pairs = [(loss(b), loss(i)) for b, i in zip(baseline, idea, strict=True)]
    return sum(i < b for b, i in pairs), sum(i > b for b, i in pairs)


def sign_test(wins: int, losses: int) -> float:
    """Two-sided and exact."""
    n = wins + losses
    tail, ways = 0, 1
    for k in range(min(wins, losses) + 1):
        tail, ways = tail + ways, ways * (n - k) // (k + 1)
    return min(1.0, 2 * tail / 2**n)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, in the order given: any false verdict in the family has chance alpha."""
    corrected = [0.0] * len(p_values)
    running = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running = max(running, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = running
    return corrected
