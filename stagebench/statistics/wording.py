"""Figures and comparisons in words, for reports, findings and `compare`."""

from collections.abc import Mapping
from typing import Any

from .across_tasks import AcrossTasks, Estimate
from .comparison import Comparison
from .power import ALPHA, FEWEST_PAIRS
from .verdicts import BETTER, NO_EFFECT, UNCLEAR, WORSE

_P_NAMES = {
    "exact": "exact p",
    "monte-carlo": "sampled p",
    "stage2": "stage-2 p",
    "sign": "sign-test p",
    "seeds-and-rows": "over seeds and test rows, p",
}
WITHHELD = {
    "learned_nothing": "neither arm learned anything",
    "one_run": "each arm gives the same on every seed, so that the seeds are one run",
    "not_levelled": "training had not levelled off at the longest budget that is tried without `epochs`",
    "too_few_rows": "the test split has too few independent rows for its luck to be measured",
}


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


def margin_text(c: Comparison) -> str:
    share = f"{100 * c.margin:g}%"
    return share if c.margin_of == "mean" else f"{figure(c.margin_size)} ({share} of the error)"


def outcome_phrase(comparison: Comparison, other: str) -> str:
    """Follows "The idea"."""
    if comparison.withheld:
        return f"gets no verdict against {other}"
    return {
        BETTER: f"beats {other}",
        WORSE: f"is worse than {other}",
        NO_EFFECT: f"is within {margin_text(comparison)} of {other}",
        UNCLEAR: f"does not differ clearly from {other}",
    }[comparison.verdict]


def evidence(c: Comparison, subject: str = "the idea") -> str:
    """One sentence with the figures that the verdict rests on."""
    if c.delta_mean is None:
        size = "diverged runs leave no mean difference"
    else:
        size = f"mean difference {signed(c.delta_mean)}"
        size += "" if c.ci95 is None else f" (95% interval {interval_text(c)})"
    p = _p_text(c)
    p += "" if c.alpha == ALPHA else f", tested at this look's level of {c.alpha:g}"
    return f"{subject[0].upper()}{subject[1:]} wins {c.idea_wins} of {c.n_pairs} paired seeds; {size}; {p}."


def next_step(c: Comparison) -> str:
    """Which noise limits the comparison, and for an open verdict the seeds that would settle it."""
    if c.withheld:
        return ""
    sentences = []
    if c.rows_se is not None and (c.rows_se or c.seeds_se):
        seeds, rows = f"the seeds ({figure(c.seeds_se)})", f"the test rows ({figure(c.rows_se)})"
        sentences.append(
            f"The standard error is larger from {rows}, which more seeds cannot shrink, than from {seeds}."
            if c.limited_by_rows
            else f"The standard error is larger from {seeds} than from {rows}."
        )
    if c.verdict == UNCLEAR and c.seeds_needed is not None and c.seeds_needed > c.n_pairs:
        sentences.append(
            f"About {c.seeds_needed:,} seeds would detect a change of {margin_text(c)} with 80% power."
        )
    return " ".join(sentences)


def too_few_pairs(n_pairs: int, family: int) -> str:
    """Why no result could be significant, if that is so; otherwise nothing."""
    least = family * 2.0 ** (1 - n_pairs)
    if n_pairs < FEWEST_PAIRS:
        smallest = figure(least / family)
        return f"{counted(n_pairs, 'pair')} cannot reach p < {ALPHA}: the smallest possible p is {smallest}"
    if least >= ALPHA:
        return f"{n_pairs} pairs cannot reach p < {ALPHA} once corrected for {family} comparisons"
    return ""


def estimate_text(estimate: Estimate, form: str) -> str:
    """`form` is a format, such as ".0%"."""
    if estimate.value is None:
        return "none"
    ends = estimate.ci95 and " to ".join(f"{end:{form}}" for end in estimate.ci95)
    return f"{estimate.value:{form}}" + (f" ({ends})" if ends else "")


def overall_phrase(overall: AcrossTasks, other: str, budget: str = "") -> str:
    """Follows "The idea". It names every task with a significant result, whatever the verdict."""
    tasks = counted(len(overall.per_task), "task") + budget
    phrase = {
        "helps": f"beats {other} across {tasks}",
        "harms": f"is worse than {other} across {tasks}",
        "mixed": f"has mixed results against {other} across {tasks}",
        "no_effect": f"is within the margin of {other} on each of {tasks}",
        "inconclusive": f"does not differ clearly from {other} across {tasks}",
    }[overall.verdict]
    found = {"worse": overall.tasks_with(WORSE), "better": overall.tasks_with(BETTER)}
    named = ", and ".join(f"{way} on {', '.join(names)}" for way, names in found.items() if names)
    return f"{phrase}; it is significantly {named}" if named else phrase


def overall_evidence(overall: AcrossTasks) -> str:
    chance = estimate_text(overall.probability_of_improvement, ".0%")
    gain = estimate_text(overall.iqm, "+.1%")
    return f"Interquartile mean gain {gain}; probability of improvement {chance}; {_p_text(overall)}."


def _p_text(test: Comparison | AcrossTasks) -> str:
    corrected = "" if test.p_holm is None else f", {figure(test.p_holm)} after Holm's correction"
    return f"{_P_NAMES[test.p_method]} = {figure(test.p_value)}{corrected}"
