"""From per-seed values to verdicts: pure functions on numbers. None stands for a diverged run."""

from .comparison import Comparison, Rule, compare_family
from .sequential import LOOKS, is_clear, rule_at_look
from .summary import best_index, mean_of

__all__ = [
    "LOOKS",
    "Comparison",
    "Rule",
    "best_index",
    "compare_family",
    "is_clear",
    "mean_of",
    "rule_at_look",
]
