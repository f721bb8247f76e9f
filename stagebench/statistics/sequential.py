"""The stopping rule of `--seeds auto`.

Each look tests at its own level, and the levels sum to 5%. So a false win or loss has a chance of 5% at most,
wherever the run stops and whatever the distribution.
"""

from collections.abc import Sequence
from dataclasses import replace

from stagebench_kernels.permutation import permutation_test

from .comparison import Rule, differences, holm, is_within_margin, sign_test, wins_and_losses
from .summary import Values

# Seeds -> level. Eight unanimous pairs have p = 0.0078, so a plain effect stops at the first look.
LOOKS = {8: 0.01, 16: 0.01, 32: 0.01, 64: 0.02}


def rule_at_look(rule: Rule, n_pairs: int) -> Rule:
    return replace(rule, alpha=LOOKS[n_pairs])


def is_clear(baseline: Values, ideas: Sequence[Values], rule: Rule) -> bool:
    """Whether to stop at this look: each idea is significant, or inside the margin, at the look's level.

    Every arm has the same seeds, as many as one of LOOKS. The last look ends the run whatever this says.
    """
    alpha = LOOKS[len(baseline)]
    corrected = holm([_p_value(baseline, idea, rule) for idea in ideas])
    return all(
        p < alpha or is_within_margin(baseline, idea, rule.margin, alpha)
        for idea, p in zip(ideas, corrected, strict=True)
    )


def _p_value(baseline: Values, idea: Values, rule: Rule) -> float:
    diffs = differences(baseline, idea)
    if diffs is None:
        return sign_test(*wins_and_losses(baseline, idea, rule.higher_is_better))
    return permutation_test(diffs, method="stage2" if rule.p_method == "stage2" else "auto").p_value
