"""Tells the user's code from that of libraries, and finds the user's own line among the frames."""

import functools
import itertools
import os
import re
import stat
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from stagebench_kernels import errors

USER, PACKAGE, LIBRARY = range(3)


@functools.cache
def _real_folder(folder: str) -> str:
    """It ends with a separator. Paths stay strings here, since thousands of modules are looked at."""
    return os.path.join(os.path.realpath(folder), "")


@functools.cache
def _resolved(filename: str) -> str:
    folder, name = os.path.split(os.path.abspath(filename))
    return os.path.realpath(filename) if os.path.islink(filename) else _real_folder(folder) + name


_KERNELS = _real_folder(os.path.dirname(_resolved(errors.__file__)))
_RUNNER = _real_folder(os.path.dirname(_resolved(__file__)))
_STANDARD_LIBRARY = _real_folder(sysconfig.get_path("stdlib"))
_LIBRARIES = (
    "torch",
    "numpy",
    "scipy",
    "numba",
    "triton",
    "greenlet",
    "rich",
    "typing_extensions.py",
    "_pytest",
    "hypothesis",
)


@functools.cache
def is_ours(filename: str) -> bool:
    """Whether it is a file of the kernels or the engines."""
    path = _resolved(filename)
    return path.startswith((_KERNELS, os.path.join(_RUNNER, "training", ""))) or path == _resolved(__file__)


@functools.cache
def origin(filename: str) -> int:
    """Whose file this is: the USER's, an installed PACKAGE's, or a LIBRARY's, where no idea has state."""
    if filename.startswith("<"):
        return LIBRARY if filename.startswith("<frozen") else USER
    path = _resolved(filename)
    if is_ours(filename):
        return LIBRARY
    # Wherever they are, as after `pip install --target` or a build from source.
    roots = [vars(sys.modules[name]).get("__path__", ()) for name in _LIBRARIES if name in sys.modules]
    if any(path.startswith(_real_folder(folder)) for folders in roots for folder in folders):
        return LIBRARY
    for folder, package in itertools.pairwise(path.split(os.sep)):
        if folder in ("site-packages", "dist-packages"):
            return LIBRARY if package in _LIBRARIES else PACKAGE
    if path.startswith(_STANDARD_LIBRARY):
        return LIBRARY
    return PACKAGE if path.startswith(_RUNNER) or _is_generated(Path(path)) else USER


def _is_generated(path: Path) -> bool:
    """Some packages write code to a file that `tempfile` names, and import that."""
    if (
        not re.search(r"_[a-z0-9_]{8}\.py$", path.name)
        or path.parent != Path(tempfile.gettempdir()).resolve()
    ):
        return False
    return path.exists() and stat.S_IMODE(path.stat().st_mode) == 0o600


def user_line() -> str:
    """The user's innermost "file:line" on the current stack, or nothing."""
    return _closest_to_user(traceback.walk_stack(sys._getframe()))


def failing_line(error: BaseException) -> str:
    """The user's innermost "file:line" in the error's traceback, or nothing."""
    return _closest_to_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def definition_line(function: Any) -> str:
    """Where the user defined a function, or the class of a callable object, or nothing."""
    function = unwrapped(function)
    for candidate in (function, getattr(function, "forward", None), type(function).__call__):
        code = getattr(candidate, "__code__", None)
        if code is not None and origin(code.co_filename) != LIBRARY:
            return describe_line(code.co_filename, code.co_firstlineno)
    return ""


def unwrapped(function: Any) -> Any:
    while hasattr(function, "__wrapped__") or isinstance(function, functools.partial):
        function = getattr(function, "__wrapped__", None) or function.func
    return function


def is_users_line(where: str) -> bool:
    return bool(where) and origin(where.rpartition(":")[0]) == USER


def describe_line(filename: str, line: int) -> str:
    return f"{filename.removeprefix(os.getcwd() + os.sep)}:{line}"


def _closest_to_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    filename, line = min(lines, key=lambda entry: origin(entry[0]), default=(__file__, 0))
    return "" if origin(filename) == LIBRARY else describe_line(filename, line)
