"""Finds the study behind a STUDY argument: a built-in name, or a user's .py file."""

import contextlib
import contextvars
import importlib
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from stagebench import studies
from stagebench.runner.blame import blame
from stagebench.runner.saving.inputs import StudyFiles, user_modules
from stagebench.runner.settings import Definition
from stagebench.spec import StudySpec, SuiteSpec
from stagebench.studies import NAMES
from stagebench.training.interface import namespace
from stagebench_kernels.errors import InputError

# Set while a study file's top level runs, where `study.run()` would train everything once too often.
LOADING = contextvars.ContextVar("loading", default=False)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Origin:
    """Where a study comes from. Each file has its own neighbours, even if two are both `helpers.py`."""

    argument: str
    path: Path
    files: StudyFiles | None
    modules: dict[str, types.ModuleType] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return self.argument in NAMES

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """Inside the block, the file and the modules beside it can be imported, as in a script."""
        if self.is_built_in:
            yield
            return
        known = set(sys.modules)
        sys.modules.update(self.modules)
        sys.path.insert(0, str(self.path.parent))
        try:
            yield
        finally:
            sys.path.remove(str(self.path.parent))
            own = user_modules().keys() - known
            # A folder without __init__.py has no file, but keeps the modules that came from it.
            parents = {name.rsplit(".", depth)[0] for name in own for depth in range(1, name.count(".") + 1)}
            folders = {name for name in parents - known if "__path__" in namespace(sys.modules.get(name))}
            for name in own | folders:
                self.modules[name] = sys.modules.pop(name)

    def load(self) -> Definition:
        """Runs the file. Call it inside `importable`."""
        if self.is_built_in:
            return importlib.import_module(f"stagebench.studies.{self.argument}").study
        module = self._executed(self.path.read_bytes)
        named = getattr(module, "study", None)
        if isinstance(named, StudySpec | SuiteSpec) or callable(named):
            return named
        values = vars(module).values()
        found: set[Definition] = {value for value in values if isinstance(value, SuiteSpec)}
        found = found or {value for value in values if isinstance(value, StudySpec)}
        if len(found) != 1:
            raise InputError(
                f"{self.argument} must define `study`: a Study, a Suite, or a function that returns one"
            )
        return found.pop()

    def defined(self, name: str, kind: type[Value], source: Callable[[], bytes]) -> Value:
        """Runs the source as the file's. Call it inside `importable`."""
        value = getattr(self._executed(source), name, None)
        with blame(self.argument, value):
            value = value() if callable(value) else value
        if not isinstance(value, kind):
            raise InputError(
                f"{self.argument} must define `{name}`: the {kind.__name__}, or a function that returns it"
            )
        return value

    def _executed(self, source: Callable[[], bytes]) -> types.ModuleType:
        module = types.ModuleType(f"study_file_{self.path.stem}".replace(".", "_"))
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        linecache.checkcache(str(self.path))
        token = LOADING.set(True)
        try:
            with blame(f"cannot load {self.argument}"):
                # From the source, since cached bytecode can miss an edit made within the same second.
                exec(compile(source(), self.path, "exec", dont_inherit=True), vars(module))
        finally:
            LOADING.reset(token)
        return module


def locate(argument: str) -> Origin:
    if argument not in NAMES and not argument.endswith(".py"):
        raise InputError(f"unknown study {argument!r}; choose from {', '.join(NAMES)}, or name a .py file")
    built_in = Path(studies.__file__).parent / f"{argument}.py"
    path = built_in if argument in NAMES else Path(argument).absolute()
    if not path.is_file():
        raise InputError(f"there is no file {argument}")
    return Origin(argument, path, None if argument in NAMES else StudyFiles(path))
