"""The user's files that a study imports or reads, as Python's audit hooks report them."""

import contextlib
import functools
import hashlib
import linecache
import os
import stat
import sys
import time
import traceback
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagebench import user_code
from stagebench.training.interface import namespace, nested_code

_RUNNER = Path(__file__).parents[1]
_BUILT_IN_STUDIES = os.path.join(_RUNNER.with_name("studies"), "")
# What is opened under these is not opened by the study, whoever called them.
_NOT_THE_STUDY = ("<frozen importlib", linecache.__file__, os.path.join(_RUNNER, ""))
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/")
_PROGRAM_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND

_watchers: list["Inputs"] = []


@dataclass(frozen=True)
class InputFile:
    """A file's digest, and enough to find it again from another directory or after the project has moved."""

    path: str
    digest: str | None
    is_code: bool
    from_study: str  # the path from the study's folder
    searched: str | None  # the path that was looked up: code on sys.path, or data in the working directory


class Inputs:
    """Each file is digested when it is first used. What the study itself writes is no input."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.path.realpath(folder)
        self._started = time.time()
        self.files: dict[str, InputFile | None] = {}  # None for an output
        self._news: set[str] = set()  # the paths that are yet to be saved
        self.source: str | None = None  # the digest of a study file and of what it imports as it loads
        self.words: set[str] = set()  # the strings in the code that ran, which may name environment variables
        self.heard: set[str | None] = set()  # the digests of all that it has read, its own outputs too

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        self._started = time.time()
        _watchers.append(self)
        try:
            yield
        finally:
            _watchers.remove(self)

    def add(self, name: str, is_code: bool) -> None:
        path = os.path.abspath(name)
        if path in self.files or path.startswith(_SYSTEM_FOLDERS) or not is_study_code(path):
            return
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and not self._started < status.st_ctime <= time.time():
                searched = _on_import_path(path) if is_code else None if os.path.isabs(name) else name
                real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
                from_study = os.path.relpath(real, self._folder)
                self.files[path] = InputFile(path, file_digest(path), is_code, from_study, searched)
                self._news.add(path)

    def add_output(self, name: str) -> None:
        path = os.path.abspath(name)
        if self.files.get(path) is not None:
            self._news.add(path)
        self.files[path] = None

    def adopt(self, files: Iterable[InputFile]) -> None:
        """Those that another process used, by this one's copy, which is what a resumption can check."""
        for file in files:
            self.add(file.path if file.is_code else file.searched or file.path, file.is_code)

    def renew(self) -> None:
        """For a suite's next study, whose saved runs must also list what an earlier one used first."""
        self._news.update(self.files)

    def take_news(self) -> dict[str, InputFile | None]:
        news, self._news = self._news, set()
        return {path: self.files[path] for path in news}

    def loaded(self, path: Path) -> None:
        """The study's own file counts by its text alone, so that it may be renamed, but not replaced."""
        own = self.files.get(os.path.abspath(path))
        imported = {file.digest for file in self.files.values() if file and file.is_code}
        self.source = combined({own.digest if own else file_digest(path), *imported})
        self.files[os.path.abspath(path)] = None

    def has_changed(self, saved: InputFile) -> bool:
        """Looks where the study would look for it now."""
        roots = sys.path if saved.is_code else [os.curdir]
        places = [os.path.join(root, saved.searched) for root in roots] if saved.searched else []
        places += [os.path.join(self._folder, saved.from_study), saved.path]
        found = [os.path.abspath(place) for place in places if os.path.isfile(place)]
        if used := next(filter(None, map(self.files.get, found)), None):
            return used.digest != saved.digest
        return not found or file_digest(found[0]) != saved.digest

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            code = arguments[0]
            if isinstance(code, types.CodeType) and user_code.origin(code.co_filename) == user_code.USER:
                self.add(code.co_filename, is_code=True)
                self.words.update(c for part in nested_code(code) for c in part.co_consts if type(c) is str)
        elif event == "import":
            if arguments[1] is not None:  # an extension module
                self.add(arguments[1], is_code=True)
        elif event == "subprocess.Popen":
            if _called_by_study():
                self.heard.add(str(time.time()))  # it may answer anything
                for word in _words(arguments[1]):
                    if word.endswith(_PROGRAM_SUFFIXES):
                        self.add(os.path.join(os.fsdecode(arguments[2] or ""), word), is_code=False)
        elif not isinstance(name := arguments[event == "os.rename"], int) and _called_by_study():
            if event == "open" and not arguments[2] & _WRITING:
                self.add(path := os.fsdecode(name), is_code=False)
                if self.source is None and os.path.abspath(path) in self.files:  # while the study loads
                    known = self.files[os.path.abspath(path)]
                    self.heard.add(known.digest if known else file_digest(path))
            else:
                self.add_output(os.fsdecode(name))


def watchers() -> tuple[Inputs, ...]:
    return tuple(_watchers)


def _words(command: Iterable[Any]) -> list[str]:
    """A shell's command is one argument, with its words inside."""
    return [word for argument in map(os.fsdecode, command) for word in (argument, *argument.split())]


def is_study_code(file: str) -> bool:
    return user_code.origin(file) == user_code.USER or file.startswith(_BUILT_IN_STUDIES)


def file_digest(path: str | Path) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def combined(texts: Iterable[str | None]) -> str:
    return hashlib.sha256(repr(sorted(map(str, texts))).encode()).hexdigest()


def user_modules() -> dict[str, str]:
    """The files of the imported modules that are neither installed packages nor ours, by module name."""
    files = {name: namespace(module).get("__file__") for name, module in sys.modules.copy().items()}
    return {
        name: file
        for name, file in files.items()
        if type(file) is str and file.endswith(".py") and os.path.isabs(file)
        if user_code.origin(file) == user_code.USER
    }


@functools.cache
def _install_hook() -> None:
    """Python cannot remove a hook, and calls it as often as `id`, so it must do little."""
    events = frozenset({"exec", "import", "open", "os.remove", "os.rename", "subprocess.Popen"})

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events:
            for watcher in tuple(_watchers):
                with contextlib.suppress(OSError, ValueError):  # a bad path is for its caller to report
                    watcher.hear(event, arguments)

    sys.addaudithook(hook)


def _called_by_study() -> bool:
    """Whether the user's code is behind the event, by itself or through a library such as `np.load`."""
    for frame, _ in traceback.walk_stack(sys._getframe(3)):  # past this function, `hear` and the hook
        file = frame.f_code.co_filename
        if file.startswith(_NOT_THE_STUDY):
            return False
        if user_code.origin(file) == user_code.USER and file != "<string>":
            return True
    return False


def _on_import_path(path: str) -> str | None:
    roots = [os.path.join(os.path.abspath(root), "") for root in sys.path]
    return min((path.removeprefix(root) for root in roots if path.startswith(root)), key=len, default=None)
