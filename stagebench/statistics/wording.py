"""Figures and comparisons in words, for reports, findings and `compare`."""

from collections.abc import Mapping
from typing import Any

from .comparison import Comparison
from .precision import ALPHA, FEWEST_PAIRS
from .verdicts import BETTER, NO_EFFECT, UNCLEAR, WORSE

_P_NAMES = {"exact": "exact", "monte-carlo": "sampled", "stage2": "stage-2", "sign": "sign-test"}


def figure(value: float | None, missing: str = "none", sign: str = "") -> str:
    """Four significant digits, or all the whole ones of a count."""
    if value is None:
        return missing
    return f"{value:{sign},.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def signed(value: float | None) -> str:
    return figure(value, sign="+")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def config_text(cfg: Mapping[str, Any]) -> str:
    settings = (f"{key}={figure(v) if isinstance(v, float) else v}" for key, v in cfg.items())
    return ", ".join(settings) or "the default config"


def interval_text(comparison: Comparison) -> str:
    return "none" if comparison.ci95 is None else " to ".join(map(signed, comparison.ci95))


def outcome_phrase(comparison: Comparison, other: str) -> str:
    """Follows "The idea"."""
    return {
        BETTER: f"beats {other}",
        WORSE: f"is worse than {other}",
        NO_EFFECT: f"is within {100 * comparison.margin:g}% of {other}",
        UNCLEAR: f"does not differ clearly from {other}",
    }[comparison.verdict]


def evidence(c: Comparison) -> str:
    """One sentence with the figures that the verdict rests on."""
    if c.delta_mean is None:
        size = "diverged runs leave no mean difference"
    else:
        size = f"mean difference {signed(c.delta_mean)}"
        size += "" if c.ci95 is None else f" (95% interval {interval_text(c)})"
    p = f"{_P_NAMES[c.p_method]} p = {figure(c.p_value)}"
    p += "" if c.p_holm is None else f", {figure(c.p_holm)} after Holm's correction"
    p += "" if c.alpha == ALPHA else f", tested at this look's level of {c.alpha:g}"
    return f"The idea wins {c.idea_wins} of {c.n_pairs} paired seeds; {size}; {p}."


def next_step(c: Comparison) -> str:
    """For an open verdict, the seeds that would settle it; otherwise nothing."""
    if c.verdict != UNCLEAR or c.seeds_needed is None or c.seeds_needed <= c.n_pairs:
        return ""
    return f"About {c.seeds_needed:,} seeds would detect a change of {100 * c.margin:g}% with 80% power."


def too_few_pairs(n_pairs: int, family: int) -> str:
    """Why no result could be significant, if that is so; otherwise nothing."""
    least = family * 2.0 ** (1 - n_pairs)
    if n_pairs < FEWEST_PAIRS:
        smallest = figure(least / family)
        return f"{counted(n_pairs, 'pair')} cannot reach p < {ALPHA}: the smallest possible p is {smallest}"
    if least >= ALPHA:
        return f"{n_pairs} pairs cannot reach p < {ALPHA} once corrected for {family} comparisons"
    return ""
