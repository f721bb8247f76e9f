"""An idea in a form that can be kept: a file's text as it was tested, or an Arm with its functions' code."""

import ast
import contextlib
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagebench.campaigns.fingerprint import fingerprint
from stagebench.runner.blame import blame
from stagebench.runner.loading import Origin
from stagebench.runner.pickling import Pickled, pickled, unpickled
from stagebench.spec import Arm
from stagebench_kernels.errors import InputError

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Idea:
    """`code` is the text of the `file`, or without one a pickle, which only that `python` can read."""

    name: str  # a file's stands in until it is loaded
    code: bytes
    file: str | None = None
    python: str = PYTHON

    @staticmethod
    def of(given: Any) -> "Idea":
        if isinstance(given, Arm):
            with blame(f"cannot send the idea {given.name!r} to a process of its own"):
                return Idea(given.name, as_bytes(given))
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"an idea is an Arm, or a file that defines `idea`, not {given!r:.100}")
        try:
            return Idea((path := Path(given)).stem, path.read_bytes(), str(path.absolute()))
        except OSError as error:
            raise InputError(f"cannot read {os.fspath(given)}: {error.strerror}") from None

    def digest(self, arm: Arm) -> str:
        """Whatever it is called. A file's other statements count too, since they may change a setting."""
        text = ast.dump(ast.parse(self.code)).replace(repr(arm.name), "") if self.file else ""
        return fingerprint([text, {**vars(arm), "name": None}])


def as_bytes(value: Any) -> bytes:
    stream, buffers = pickled(value)
    return pickle.dumps((stream, list(map(bytearray, buffers))))


def from_bytes(data: bytes) -> Any:
    return unpickled(Pickled(*pickle.loads(data)), apart=True)


class Loader:
    """Each file meets its own `helpers.py`, and its modules stay importable until the loader is closed."""

    def __init__(self) -> None:
        self._origins: list[Origin] = []
        self._importable = contextlib.ExitStack()

    def load(self, idea: Idea) -> Arm:
        if idea.file is None:
            if idea.python != PYTHON:
                raise InputError(
                    f"the idea {idea.name!r} was given as an Arm, which only Python {idea.python} can load"
                )
            with blame(f"cannot load the idea {idea.name!r}"):
                return from_bytes(idea.code)
        self.close()
        self._origins.append(origin := Origin(idea.file, Path(idea.file), None))
        with origin.importable():
            arm = origin.defined("idea", Arm, lambda: idea.code)
        for each in self._origins:
            self._importable.enter_context(each.importable())
        return arm

    def close(self) -> None:
        self._importable.close()
