"""The verdict fields of a report, from its figures."""

from typing import Any, Literal

Verdict = Literal[
    "idea better (significant)", "idea worse (significant)", "no measurable effect", "no significant win"
]
BETTER: Verdict = "idea better (significant)"
WORSE: Verdict = "idea worse (significant)"
NO_EFFECT: Verdict = "no measurable effect"
UNCLEAR: Verdict = "no significant win"
PRACTICAL = {BETTER: "helps", WORSE: "harms", NO_EFFECT: "no_effect", UNCLEAR: "inconclusive"}
# Why a comparison gives no verdict, whatever its figures.
Withheld = Literal["learned_nothing", "one_run", "not_levelled", "too_few_rows"]
DIRECTIONS = {False: "lower is better", True: "higher is better"}


def verdict_of(significant: bool, advantage: float, within_margin: bool) -> Verdict:
    """`advantage` is positive where the figures favour the idea."""
    if significant and advantage != 0:
        return BETTER if advantage > 0 else WORSE
    return NO_EFFECT if within_margin else UNCLEAR


def headline_fields(verdict: Verdict, signature_confirmed: bool) -> dict[str, Any]:
    """The fields at the top of report.json that follow from the comparison and the signature."""
    mechanism_ok = signature_confirmed and verdict != WORSE
    return {
        "worked": verdict == BETTER,
        "system_verdict": "worked" if verdict == BETTER else "partial" if mechanism_ok else "failed",
        "practical_verdict": PRACTICAL[verdict],
        "mechanism_ok": int(mechanism_ok),
    }
