"""One row for each call that the native engine takes: a function, and the shapes of its arguments."""

from importlib import import_module
from pkgutil import iter_modules

TABLE = {
    name: row
    for module in iter_modules(__path__)
    for name, row in import_module(f"{__name__}.{module.name}").TABLE.items()
}
