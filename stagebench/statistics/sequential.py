"""The stopping rule of `--seeds auto`.

Each look tests at its own level, and the levels sum to 5%. So a false win or loss has a chance of 5% at most,
wherever the run stops and whatever the distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .comparison import Rule, differences, holm, paired_test
from .power import half_width
from .summary import Values, mean_of

# Seeds -> level. Eight unanimous pairs have p = 0.0078, so a plain effect stops at the first look.
LOOKS = {8: 0.01, 16: 0.01, 32: 0.01, 64: 0.02}


@dataclass(frozen=True)
class Look:
    """A Holm-corrected p per idea. Clear: at this level, each idea is significant or inside the margin."""

    n_pairs: int
    alpha: float
    p_values: list[float]
    clear: bool


def rule_at_look(rule: Rule, n_pairs: int) -> Rule:
    return replace(rule, alpha=LOOKS[n_pairs])


def look_at(baseline: Values, ideas: Sequence[Values], rule: Rule) -> Look:
    """Every arm has the same seeds, as many as one of LOOKS."""
    alpha = LOOKS[len(baseline)]
    corrected = holm([paired_test(baseline, idea, rule)[0] for idea in ideas])
    clear = all(
        p < alpha or _is_within_margin(baseline, idea, rule.margin, alpha)
        for idea, p in zip(ideas, corrected, strict=True)
    )
    return Look(len(baseline), alpha, corrected, clear)


def is_clear(baseline: Values, ideas: Sequence[Values], rule: Rule) -> bool:
    """Whether to stop at this look. The last look ends the run whatever this says."""
    return look_at(baseline, ideas, rule).clear


def looks_taken(baseline: Values, ideas: Sequence[Values], rule: Rule) -> list[Look]:
    return [look_at(baseline[:n], [idea[:n] for idea in ideas], rule) for n in LOOKS if n <= len(baseline)]


def _is_within_margin(baseline: Values, idea: Values, margin: float, alpha: float) -> bool:
    """Whether the whole 1 - alpha Student interval lies inside ± margin · |baseline mean|."""
    if (diffs := differences(baseline, idea)) is None:
        return False
    return abs(mean_of(diffs) or 0.0) + half_width(diffs, alpha) <= margin * abs(mean_of(baseline) or 0.0)
