"""One record for each operator, next to the function that emits it. Importing the modules fills the table."""

from importlib import import_module
from pkgutil import iter_modules

from .operators import OPS

__all__ = ["OPS"]

for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
