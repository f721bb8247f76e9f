"""Rules that turn PyTorch calls into a graph's operators. Importing the modules fills the table."""

from . import activations, arithmetic, attention, bounds, draws, indexing, layers, losses, reductions, shapes
from .table import RULES, Rule, Updated

__all__ = [
    "RULES",
    "Rule",
    "Updated",
    "activations",
    "arithmetic",
    "attention",
    "bounds",
    "draws",
    "indexing",
    "layers",
    "losses",
    "reductions",
    "shapes",
]
