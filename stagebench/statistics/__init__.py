"""From per-seed values to verdicts: pure functions on numbers. None stands for a diverged run."""

from .comparison import Comparison, Pair, Rule, compare_family
from .sequential import LOOKS, look_at, rule_at_look
from .summary import best_index, mean_of

__all__ = [
    "LOOKS",
    "Comparison",
    "Pair",
    "Rule",
    "best_index",
    "compare_family",
    "look_at",
    "mean_of",
    "rule_at_look",
]
