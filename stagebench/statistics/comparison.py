"""The paired comparison of two arms: the `comparison` object of a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stagebench_kernels.errors import InputError
from stagebench_kernels.permutation import permutation_test, plain_test

from .interval import WORTH_NUMBA, interval
from .power import ALPHA, half_width, seeds_needed
from .summary import Values, as_losses, complete, finite_or_none, mean_of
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


def compare_family(pairs: Sequence[tuple[Values, Values]], rule: Rule | Sequence[Rule]) -> list[Comparison]:
    """Compares each (baseline, idea). Where there are several, the verdicts rest on Holm-corrected p.

    Values are paired by position. None, NaN or infinity is a diverged run, which loses its pair.
    """
    rules = [rule] * len(pairs) if isinstance(rule, Rule) else rule
    tests = [paired_test(*pair, its_rule) for pair, its_rule in zip(pairs, rules, strict=True)]
    corrected = holm([p for p, _ in tests]) if len(tests) > 1 else [None] * len(tests)
    each = zip(pairs, tests, corrected, rules, strict=True)
    return [_compare(*pair, *test, p, its_rule) for pair, test, p, its_rule in each]


def paired_test(baseline: Values, idea: Values, rule: Rule) -> tuple[float, str]:
    """p, and the name of its method."""
    if len(baseline) != len(idea) or len(idea) == 0:
        raise InputError(f"the arms need one value per seed each, but have {len(baseline)} and {len(idea)}")
    if len(idea) > MOST_PAIRS:
        raise InputError(f"{len(idea):,} pairs are too many: the limit is {MOST_PAIRS:,}")
    if (diffs := differences(baseline, idea)) is None:
        return sign_test(*wins_and_losses(baseline, idea, rule.higher_is_better)), "sign"
    test = permutation_test if len(diffs) > WORTH_NUMBA else plain_test
    result = test(diffs, method="stage2" if rule.p_method == "stage2" else "auto")
    return result.p_value, result.method


def _compare(
    baseline: Values, idea: Values, p_value: float, p_method: str, p_holm: float | None, rule: Rule
) -> Comparison:
    per_seed_diffs = _per_seed_diffs(baseline, idea)
    wins, losses = wins_and_losses(baseline, idea, rule.higher_is_better)
    diffs, delta, scale = complete(per_seed_diffs), mean_of(per_seed_diffs), abs(mean_of(baseline) or 0.0)
    p_exact = mde = needed = None
    if diffs is not None:
        p_exact = plain_test(diffs).p_value if p_method == "stage2" else p_value
        if len(diffs) > 1:
            mde, needed = finite_or_none(half_width(diffs)), seeds_needed(diffs, rule.margin * scale)
    verdict = verdict_of(
        significant=(p_value if p_holm is None else p_holm) < rule.alpha,
        advantage=wins - losses if delta is None else delta if rule.higher_is_better else -delta,
        within_margin=mde is not None and abs(delta or 0.0) + mde <= rule.margin * scale,
    )
    return Comparison(
        delta_mean=delta,
        idea_wins=wins,
        n_pairs=len(idea),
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
        p_holm=p_holm,
        alpha=rule.alpha,
        margin=rule.margin,
    )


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
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running = max(running, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = running
    return corrected
