"""Rules that turn PyTorch calls into a graph's operators. Importing the modules fills the table."""

from importlib import import_module
from pkgutil import iter_modules

from .rules import RULES, Rule, Updated

__all__ = ["RULES", "Rule", "Updated"]

for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
