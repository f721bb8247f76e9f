"""The stopping rule of `--seeds auto`.

Each look tests at its own level, and the levels sum to 5%. So a false win or loss has a chance of 5% at most,
wherever the run stops and whatever the distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stagebench_kernels.permutation import plain_test

from .comparison import Rule, differences, holm, is_within_margin, sign_test, wins_and_losses
from .summary import Values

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
    corrected = holm([_p_value(baseline, idea, rule) for idea in ideas])
    clear = all(
        p < alpha or is_within_margin(baseline, idea, rule.margin, alpha)
        for idea, p in zip(ideas, corrected, strict=True)
    )
    return Look(len(baseline), alpha, corrected, clear)


def is_clear(baseline: Values, ideas: Sequence[Values], rule: Rule) -> bool:
    """Whether to stop at this look. The last look ends the run whatever this says."""
    return look_at(baseline, ideas, rule).clear


def looks_taken(baseline: Values, ideas: Sequence[Values], rule: Rule) -> list[Look]:
    return [look_at(baseline[:n], [idea[:n] for idea in ideas], rule) for n in LOOKS if n <= len(baseline)]


def _p_value(baseline: Values, idea: Values, rule: Rule) -> float:
    diffs = differences(baseline, idea)
    if diffs is None:
        return sign_test(*wins_and_losses(baseline, idea, rule.higher_is_better))
    return plain_test(diffs, method="stage2" if rule.p_method == "stage2" else "auto").p_value
