"""What a study's text shows of its inputs: the user's modules, and the files and variables that they name.

A program can get a value in more ways than its text shows, so this is no proof that a study is unchanged.
It names what did change, and `replay.py` checks the rest.
"""

import ast
import contextlib
import inspect
import linecache
import os
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stagebench import user_code
from stagebench.runner.saving.digests import combined, file_digest
from stagebench.spec import StudySpec
from stagebench.training.interface import class_dict, namespace, nested_code

_FILE_NAME = re.compile(r"[\w./~-]+\.(?:py|sh|yaml|yml|toml|ini|cfg|json|txt)\b")
_SHORT = 4  # digits of a variable's digest: enough to name a change, and too few to give a secret away

Digests = dict[str, str | None]


class StudyFiles:
    """The file that the command ran, and the user's modules that it has imported since."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        self._earlier = set(user_modules().values()) | {str(path)}
        self._digests: Digests = {}  # each from when it was first seen, by path
        self._own, self._modules_seen = file_digest(path), 0
        self.source: str | None = (
            None  # of the file's text, under any name, and of what it imports as it loads
        )

    def loaded(self) -> None:
        self.source = combined({self._own, *self.digests().values()})

    def digests(self) -> Digests:
        """Those in the study's folder go by their path from there, so that the project may move."""
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            for file in set(user_modules().values()) - self._earlier - self._digests.keys():
                self._digests[file] = file_digest(file)
        folder = os.path.join(self._folder, "")
        return {file.removeprefix(folder): digest for file, digest in self._digests.items()}

    def changed(self, saved: Digests) -> list[str]:
        imported = set(self.digests().values())
        return [
            name for name, old in saved.items() if old not in {file_digest(self._folder / name), *imported}
        ]


class Clues:
    """Digests of what a study may or may not depend on, under the names that a message gives them."""

    def __init__(self, study: StudySpec) -> None:
        scopes, self.packages = _reached(_functions_of(study))
        files = [file for scope in scopes if type(file := scope.get("__file__")) is str]
        folders, words = {os.curdir, *map(os.path.dirname, files)}, {w for s in scopes for w in _strings(s)}
        self._fixed = {name: digest for scope in scopes for name, digest in _code_digests(scope)}
        prefixes = tuple(word for word in words if len(word) > 2 and word.endswith("_"))
        self._fixed |= {
            f"${name}": combined([value])[:_SHORT]
            for name, value in os.environ.items()
            if name in words or name.startswith(prefixes)
        }
        names = {name for word in words for name in _FILE_NAME.findall(word)}
        self._paths = {n: [os.path.join(f, os.path.expanduser(n)) for f in sorted(folders)] for n in names}
        self._stamps = {name: _stamp(paths) for name, paths in self._paths.items()}
        found = {
            name: set(map(file_digest, filter(os.path.isfile, paths))) for name, paths in self._paths.items()
        }
        self._files = {name: combined(each) for name, each in found.items() if each}

    def digests(self) -> Digests:
        """None marks a file that has changed while the study ran, and so is one of its outputs."""
        outputs = [name for name, paths in self._paths.items() if _stamp(paths) != self._stamps[name]]
        return {**self._fixed, **self._files, **dict.fromkeys(outputs)}

    def changed(self, saved: Digests) -> list[str]:
        """A function counts only if both have it: a notebook gains cells, and a file may be renamed."""
        now = self.digests()
        may_appear = [name for name in {*saved, *now} if name.startswith("$") or name in self._paths]
        names = {*may_appear, *(saved.keys() & now.keys())}
        return sorted(name for name in names if saved.get(name, "") not in (None, now.get(name, "")))


def user_modules() -> dict[str, str]:
    """The files of the imported modules that are neither installed packages nor ours, by module name."""
    files = {name: namespace(module).get("__file__") for name, module in sys.modules.copy().items()}
    return {name: str(file) for name, file in files.items() if _is_users(file)}


def _is_users(file: Any) -> bool:
    is_source = type(file) is str and file.endswith(".py") and os.path.isabs(file)
    return is_source and user_code.origin(file) == user_code.USER


def _stamp(paths: Iterable[str]) -> list[int]:
    return [os.stat(path).st_mtime_ns for path in paths if os.path.isfile(path)]


def _functions_of(study: StudySpec) -> list[Any]:
    parts = [part for whole in (study, study.track, *study.arms) for part in vars(whole).values()]
    return [user_code.unwrapped(part) for part in parts if callable(part)]


def _reached(values: list[Any]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The user's namespaces that these lead to, and the versions of the packages that those name."""
    scopes: dict[int, dict[str, Any]] = {}
    versions: dict[str, Any] = {}
    while values:
        scope = _home(values.pop())
        name = str(scope.get("__name__"))
        is_notebook = "__file__" not in scope and name not in sys.modules
        if name == "__main__" or is_notebook or _is_users(scope.get("__file__")):
            if scope and id(scope) not in scopes:
                scopes[id(scope)] = scope
                values += scope.values()
        elif (package := name.partition(".")[0]) not in sys.stdlib_module_names:
            versions[package] = namespace(sys.modules.get(package)).get("__version__")
    return list(scopes.values()), {
        name: version for name, version in versions.items() if type(version) is str
    }


def _home(value: Any) -> dict[str, Any]:
    """It goes by `type`, since `isinstance` would run the object's own code."""
    if type(value) is types.FunctionType:
        return value.__globals__
    if issubclass(type(value), types.ModuleType):
        return namespace(value)
    module = class_dict(value if issubclass(type(value), type) else type(value)).get("__module__")
    return namespace(sys.modules.get(module)) if type(module) is str else {}


def _definitions(scope: Mapping[str, Any]) -> Iterator[tuple[str, types.CodeType]]:
    """The functions and methods that were defined in this namespace."""
    for value in list(scope.values()):
        for member in class_dict(value).values() if issubclass(type(value), type) else [value]:
            if type(member) is types.FunctionType and member.__globals__ is scope:
                yield member.__qualname__, member.__code__


def _code_digests(scope: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Code that is running now has just gained `resume=True`, so its file counts function by function."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if _is_users(file := scope.get("__file__")) and all(frame.f_globals is not scope for frame in frames):
        yield f"the module {scope.get('__name__')}", file_digest(str(file))
        return
    for name, code in _definitions(scope):
        if code.co_name != "<lambda>" and all(frame.f_code is not code for frame in frames):
            with contextlib.suppress(OSError, SyntaxError):
                yield f"the function {name}", combined([inspect.getsource(code)])


def _strings(scope: Mapping[str, Any]) -> set[str]:
    """The literals of a file, or of a notebook's functions."""
    constants = [
        each for _, code in _definitions(scope) for part in nested_code(code) for each in part.co_consts
    ]
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(str(scope.get("__file__"))))))
        constants += [node.value for node in nodes if isinstance(node, ast.Constant)]
    return {each for each in constants if type(each) is str}
