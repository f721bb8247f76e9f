"""One record for each operator, next to the function that emits it. Importing the modules fills the table."""

from . import attention, draws, elementwise, movement, products, recurrent, reductions, rows
from .table import OPS

__all__ = [
    "OPS",
    "attention",
    "draws",
    "elementwise",
    "movement",
    "products",
    "recurrent",
    "reductions",
    "rows",
]
