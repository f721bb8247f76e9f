"""The paired comparison of two arms: the `comparison` object of a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from stagebench_kernels.errors import InputError
from stagebench_kernels.permutation import permutation_test, plain_test

from .interval import WORTH_NUMBA, interval
from .margin import MARGIN, Yardstick, yardstick
from .noise import Noise, jackknifed, noise_of
from .power import ALPHA, half_width, seeds_needed
from .summary import Values, as_losses, complete, finite_or_none, mean_of
from .verdicts import BETTER, UNCLEAR, Verdict, Withheld, verdict_of

MOST_PAIRS = 100_000
PMethod = Literal["exact", "monte-carlo", "stage2", "sign", "seeds-and-rows"]


@dataclass(frozen=True)
class Rule:
    """How a comparison is judged. `margin` is the share of the baseline's loss or error too small to matter.

    The `reference` arithmetic is that of stage2, and of every report of revision 1. Its margin is always a
    share of the mean, and its interval is not widened for several comparisons or looks.
    """

    higher_is_better: bool = False
    margin: float = MARGIN
    p_method: Literal["exact", "stage2"] = "exact"
    alpha: float = ALPHA
    reference: bool = False

    def yardstick(self, baseline: Values, idea: Values) -> Yardstick:
        return yardstick(baseline, idea, self.higher_is_better and not self.reference)


class Pair(NamedTuple):
    """Two arms' values, paired by position. None, NaN or infinity is a diverged run, which loses its pair.

    leave_outs: where the seeds share their test rows, [seeds, blocks] of idea - baseline without each block,
        for all the seeds or the first few. A seed on which a run diverged has NaN.
    withheld: why there is no verdict, whatever the values.
    """

    baseline: Values
    idea: Values
    leave_outs: np.ndarray | None = None
    withheld: Withheld | None = None

    def first(self, seeds: int) -> "Pair":
        leave_outs = None if self.leave_outs is None else self.leave_outs[:seeds]
        return Pair(self.baseline[:seeds], self.idea[:seeds], leave_outs, self.withheld)

    @property
    def deviations(self) -> np.ndarray | None:
        if self.leave_outs is None:
            return None
        return jackknifed(self.leave_outs[np.isfinite(self.leave_outs).all(axis=1)])

    @property
    def noise(self) -> Noise | None:
        """Of the pairs in which both runs finished, if there are two."""
        diffs = [diff for diff in _per_seed_diffs(self.baseline, self.idea) if diff is not None]
        return noise_of(diffs, self.deviations) if len(diffs) > 1 else None


def paired_leave_outs(baseline: Sequence[Values], idea: Sequence[Values]) -> np.ndarray | None:
    """A `Pair`'s, from each arm's by seed. A run that has none is an empty row."""
    if not any(baseline) or not any(idea):
        return None
    blocks = max(map(len, [*baseline, *idea]))
    rows = [(b or [None] * blocks, i or [None] * blocks) for b, i in zip(baseline, idea, strict=False)]
    return np.array([_per_seed_diffs(*row) for row in rows], float).reshape(-1, blocks)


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
    p_method: PMethod
    p_holm: float | None
    alpha: float
    margin: float
    # Reports of revision 1 lack these.
    margin_size: float | None = None
    margin_of: Literal["mean", "error"] = "mean"
    seeds_se: float | None = None
    rows_se: float | None = None
    withheld: Withheld | None = None

    @property
    def limited_by_rows(self) -> bool:
        return (self.rows_se or 0.0) > (self.seeds_se or 0.0)


def compare_family(
    pairs: Sequence[Pair | tuple[Values, Values]], rule: Rule | Sequence[Rule]
) -> list[Comparison]:
    """Where there are several pairs, the verdicts rest on Holm-corrected p."""
    rules, family = [rule] * len(pairs) if isinstance(rule, Rule) else rule, [Pair(*pair) for pair in pairs]
    tests = [paired_test(pair, its_rule) for pair, its_rule in zip(family, rules, strict=True)]
    p_values = [p for p, _ in tests]
    corrected = holm(p_values) if len(tests) > 1 else [None] * len(tests)
    levels = holm_levels(p_values, rules[0].alpha) if rules else []
    each = zip(family, tests, corrected, levels, rules, strict=True)
    return [_compare(pair, *test, p, level, its_rule) for pair, test, p, level, its_rule in each]


def paired_test(pair: Pair, rule: Rule) -> tuple[float, PMethod]:
    """p, and the name of its method. With shared test rows it is never below the seeds' own p."""
    baseline, idea = pair.baseline, pair.idea
    if len(baseline) != len(idea) or len(idea) == 0:
        raise InputError(f"the arms need one value per seed each, but have {len(baseline)} and {len(idea)}")
    if len(idea) > MOST_PAIRS:
        raise InputError(f"{len(idea):,} pairs are too many: the limit is {MOST_PAIRS:,}")
    if (diffs := differences(baseline, idea)) is None:
        return _test_with_diverged(pair, rule.higher_is_better), "sign"
    test = permutation_test if len(diffs) > WORTH_NUMBA else plain_test
    result = test(diffs, method="stage2" if rule.p_method == "stage2" else "auto")
    if pair.leave_outs is None or (noise := pair.noise) is None:
        return result.p_value, result.method  # type: ignore[return-value]
    return max(result.p_value, noise.p_value(result.statistic)), "seeds-and-rows"


def _test_with_diverged(pair: Pair, higher_is_better: bool) -> float:
    """The sign test. Where the test rows' luck can explain the finished pairs, the others must carry it."""
    wins, losses = wins_and_losses(pair.baseline, pair.idea, higher_is_better)
    if pair.leave_outs is None:
        return sign_test(wins, losses)
    diffs = _per_seed_diffs(pair.baseline, pair.idea)
    gains = [diff if higher_is_better else -diff for diff in diffs if diff is not None]
    beyond_rows = sign_test(wins - sum(gain > 0 for gain in gains), losses - sum(gain < 0 for gain in gains))
    if (noise := pair.noise) is not None and (mean := mean_of(gains) or 0.0) * (wins - losses) > 0:
        beyond_rows = min(beyond_rows, noise.p_value(mean))
    return max(sign_test(wins, losses), beyond_rows)


def _compare(
    pair: Pair, p_value: float, p_method: PMethod, p_holm: float | None, level: float, rule: Rule
) -> Comparison:
    """`level` is the one at which this pair's own p decides."""
    baseline, idea = pair.baseline, pair.idea
    per_seed_diffs = _per_seed_diffs(baseline, idea)
    wins, losses = wins_and_losses(baseline, idea, rule.higher_is_better)
    diffs, delta, scale = complete(per_seed_diffs), mean_of(per_seed_diffs), abs(mean_of(baseline) or 0.0)
    stick, level = rule.yardstick(baseline, idea), ALPHA if rule.reference else level
    margin, noise = rule.margin * stick.size, pair.noise if diffs else None
    p_exact = mde = needed = ends = None
    if diffs is not None:
        p_exact = plain_test(diffs).p_value if p_method in ("stage2", "seeds-and-rows") else p_value
        ends = _interval(pair, diffs, level)
    if diffs is not None and noise is not None:
        mde, needed = finite_or_none(student_half_width(pair, ALPHA)), seeds_needed(diffs, margin, noise.rows)
    shown = () if ends is None or rule.reference else ends
    verdict = verdict_of(
        significant=(p_value if p_holm is None else p_holm) < rule.alpha,
        advantage=wins - losses if delta is None else delta if rule.higher_is_better else -delta,
        within_margin=is_within(margin, pair, level) and all(abs(end) <= margin for end in shown),
    )
    return Comparison(
        delta_mean=delta,
        idea_wins=wins,
        n_pairs=len(idea),
        per_seed_diffs=per_seed_diffs,
        p_value=p_value,
        mde=mde,
        mde_rel_pct=finite_or_none(100 * mde / scale) if mde is not None and scale > 0 else None,
        verdict=UNCLEAR if pair.withheld else verdict,
        system_worked=verdict == BETTER and not pair.withheld,
        p_exact=p_exact,
        ci95=ends,
        seeds_needed=needed,
        p_method=p_method,
        p_holm=p_holm,
        alpha=rule.alpha,
        margin=rule.margin,
        margin_size=finite_or_none(margin),
        margin_of=stick.kind,
        seeds_se=None if noise is None else finite_or_none(noise.seeds),
        rows_se=None if noise is None or pair.leave_outs is None else noise.rows,
        withheld=pair.withheld,
    )


def _interval(pair: Pair, diffs: Sequence[float], level: float) -> tuple[float, float] | None:
    """The shifts that `paired_test` does not reject: those that either of its two tests leaves."""
    ends = interval(diffs, level)
    if ends is None or pair.leave_outs is None:
        return ends
    delta, half = mean_of(diffs) or 0.0, student_half_width(pair, level)
    return (min(ends[0], delta - half), max(ends[1], delta + half)) if np.isfinite(half) else None


def student_half_width(pair: Pair, alpha: float) -> float:
    """Infinite where a run diverged, or there is one pair."""
    diffs, noise = differences(pair.baseline, pair.idea), pair.noise
    if diffs is None or noise is None:
        return np.inf
    return half_width(diffs, alpha) if pair.leave_outs is None else noise.half_width(alpha)


def is_within(margin: float, pair: Pair, alpha: float) -> bool:
    """Whether the whole 1 - alpha Student interval lies inside ± margin."""
    delta = mean_of(_per_seed_diffs(pair.baseline, pair.idea))
    return delta is not None and abs(delta) + student_half_width(pair, alpha) <= margin


def differences(baseline: Values, idea: Values) -> list[float] | None:
    """idea - baseline, or None if a run diverged."""
    return complete(_per_seed_diffs(baseline, idea))


def _per_seed_diffs(baseline: Values, idea: Values) -> list[float | None]:
    pairs = zip(baseline, idea, strict=False)
    return [None if b is None or i is None else finite_or_none(float(i) - float(b)) for b, i in pairs]


def wins_and_losses(baseline: Values, idea: Values, higher_is_better: bool) -> tuple[int, int]:
    """The idea's. A pair in which both runs diverged is a tie."""
    pairs = list(zip(as_losses(baseline, higher_is_better), as_losses(idea, higher_is_better), strict=True))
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
    for rank, index in enumerate(_ranked(p_values)):
        running = max(running, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = running
    return corrected


def holm_levels(p_values: Sequence[float], alpha: float) -> list[float]:
    """The level that Holm's steps hold each p against. Those that fail share that of the first to fail."""
    levels, passed = [0.0] * len(p_values), sum(p < alpha for p in holm(p_values))
    for rank, index in enumerate(_ranked(p_values)):
        levels[index] = alpha / (len(p_values) - min(rank, passed))
    return levels


def _ranked(p_values: Sequence[float]) -> list[int]:
    return sorted(range(len(p_values)), key=p_values.__getitem__)
