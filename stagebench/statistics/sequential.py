"""The stopping rule of `--seeds auto`.

Each look tests at its own level, and the levels sum to 5%. So a false win or loss has a chance of 5% at most,
wherever the run stops.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .comparison import Comparison, Pair, Rule, compare_family, is_within
from .noise import Noise
from .verdicts import UNCLEAR

# Seeds -> level. Eight unanimous pairs have p = 0.0078, so a plain effect stops at the first look.
LOOKS = {8: 0.01, 16: 0.01, 32: 0.01, 64: 0.02}


@dataclass(frozen=True)
class Look:
    """A Holm-corrected p per idea. Clear: each idea has a verdict at this level, or no seeds can give one."""

    n_pairs: int
    alpha: float
    p_values: list[float]
    clear: bool


def rule_at_look(rule: Rule, n_pairs: int) -> Rule:
    return replace(rule, alpha=LOOKS[n_pairs])


def look_at(pairs: Sequence[Pair], rule: Rule) -> Look:
    """Every pair has the same seeds, as many as one of LOOKS. The last look always ends the run."""
    seeds = len(pairs[0].idea)
    found = compare_family(pairs, rule_at_look(rule, seeds))
    p_values = [c.p_value if c.p_holm is None else c.p_holm for c in found]
    clear = all(_is_clear(pair, c, p, rule) for pair, c, p in zip(pairs, found, p_values, strict=True))
    return Look(seeds, LOOKS[seeds], p_values, clear)


def looks_taken(pairs: Sequence[Pair], rule: Rule) -> list[Look]:
    return [look_at([pair.first(n) for pair in pairs], rule) for n in LOOKS if n <= len(pairs[0].idea)]


def _is_clear(pair: Pair, c: Comparison, p: float, rule: Rule) -> bool:
    margin = c.margin_size or 0.0
    if rule.reference:  # whose verdict takes the 95% interval at every look
        return p < c.alpha or is_within(margin, pair, c.alpha)
    if c.verdict != UNCLEAR or c.withheld:
        return True
    if not c.limited_by_rows or (noise := pair.noise) is None:
        return False
    # With endless seeds the test rows' noise would remain.
    size, half = abs(c.delta_mean or 0.0), Noise(0.0, noise.rows, noise.freedom).half_width(LOOKS[max(LOOKS)])
    return size + 2 * noise.seeds < half and size + half > margin
