"""Follows code as it runs, so that a snapshot takes in each piece of state before the code can touch it."""

import dis
import functools
import gc
import operator
import sys
import types
from typing import Any, Self

import torch

from stagebench.training.guard import objects
from stagebench.training.guard.snapshot import Snapshot, Tripwire
from stagebench.user_code import LIBRARY, is_ours, origin, user_line
from stagebench_kernels.errors import Unsupported

# Their functions in C keep no state that the walk would miss, and leave the outside world alone.
_PURE_MODULES = {"builtins", "math", "cmath", "itertools", "torch", "numpy"}
_PURE_MODULES |= {"_abc", "_bisect", "_functools", "_heapq", "_operator", "_struct", "_weakref"}
_PURE_FUNCTIONS = ("_getframe", "exc_info", "intern", "get_ident", "allocate_lock", "fspath")
_IMPURE_FUNCTIONS = ("print", "input", "breakpoint", "open", "tofile", "dump")
_MESSAGES = ("print", "warn")
# Through them, Python runs out of sight: in the backward pass, or on another thread.
_OUT_OF_SIGHT = {"register_hook", "register_prehook", "_push_saved_tensors_default_hooks"}
_OUT_OF_SIGHT |= {"start_new_thread", "start_joinable_thread"}
_OF_A_GENERATOR = {"manual_seed", "seed", "initial_seed", "get_state", "set_state"}
_ENTROPY = {"seed", "urandom"}  # by which even the standard library makes each step differ
_ALL_GLOBALS = {"globals", "__globals__", "f_globals"}
_UNSPIED = ("math", "warnings")  # the engines themselves replace their attributes for a while
_SCRIPT: Any = torch.jit.ScriptFunction
_CALL_SCRIPT = vars(_SCRIPT)["__call__"]


class Refused(BaseException):
    """Stops code before it does what cannot be checked. The user's `except` must not catch it."""

    def __init__(self, reason: str, where: str | None = None) -> None:
        self.refusal = Unsupported(reason, user_line() if where is None else where)


class Retry(BaseException):
    """More is known than when the code was started. The caller takes its effects back, and runs it again."""


class Watch:
    """A context for the code's run. Raises Refused, with a reason that begins with `subject`, or Retry.

    A `quiet` one also refuses what only reaches the outside world, such as printing or logging, or that only
    fills a cache.
    """

    current: "Watch | None" = None

    def __init__(self, snapshot: Snapshot, subject: str | None, quiet: bool = False) -> None:
        """Without a `subject`, nothing is refused, and the snapshot serves only to take the code back."""
        self.snapshot, self._subject, self._quiet = snapshot, subject, quiet
        self.warmed = False  # whether an import or a cache did work that it will not do again
        self.used_generator = False  # whether the code read or set the state of PyTorch's generator
        self._ours = {__file__}
        self._importing: types.FrameType | None = None  # what an import does, it does once
        self._hook: Any = None
        self._spied = 0  # how many of the snapshot's modules report each use of an attribute
        self._judged = 0  # how many of its `called_from_c` have been checked
        # By name: each layer's dict where a tripwire now stands for that attribute, with the real value.
        self._wired: dict[str, list[tuple[dict[str, Any], Any]]] = {}
        self._stopped: BaseException | None = None  # kept, since the user's code may swallow it

    def __enter__(self) -> Self:
        if self._subject is None:
            self.snapshot.reveal()
        self._before = sys.getprofile(), gc.isenabled(), torch.is_grad_enabled(), Watch.current
        gc.disable()  # finalisers and the collector's callbacks are no part of a step
        Watch.current, self._hook = self, self._on_event
        if self._subject is not None:  # TorchScript runs out of sight, and its calls have no event
            _SCRIPT.__call__ = lambda script, *_, **__: self.refuse(f"uses `{script.name}` (TorchScript)")
        try:
            self.check()
        except Refused as refused:
            self.__exit__(Refused, refused, None)
        sys.setprofile(self._hook)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        sys.setprofile(None)
        previous, collects, gradients, Watch.current = self._before
        self._hook, _SCRIPT.__call__ = None, _CALL_SCRIPT
        had_wires = bool(self._wired)
        self._unwire(list(self._wired))
        for module in self.snapshot.modules[: self._spied]:
            if type(module).__name__ == "_Spy":
                object.__setattr__(module, "__class__", type(module).__base__)
        if error is not None:  # a refusal may have cut a `no_grad` short
            torch.set_grad_enabled(gradients)
        if collects:
            gc.enable()
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile's is no function
            previous.enable()  # type: ignore[union-attr]
        # C code may fail on a tripwire without tripping it. An error of the user's recurs in the retry.
        if isinstance(self._stopped, Retry) or (had_wires and isinstance(error, Exception)):
            self.snapshot.reveal()
            raise Retry
        if self._stopped is not None:
            raise self._stopped

    def refuse(self, deed: str) -> None:
        if self._subject is not None:
            self._stopped = self._stopped or Refused(f"{self._subject} {deed}")
            raise self._stopped

    def check(self) -> None:
        """After the snapshot has grown: refuses what is opaque, and watches the new modules and layers."""
        snapshot = self.snapshot
        if snapshot.opaque:
            self.refuse(f"uses {snapshot.opaque}, whose state cannot be checked")
        self._unwire([name for name in self._wired if name not in snapshot.hidden])
        self._wire()
        for function in snapshot.called_from_c[self._judged :]:  # such a call has no event
            self._judged += 1
            self._check_call(function, is_direct=True)
        while self._spied < len(snapshot.modules):
            module, self._spied = snapshot.modules[self._spied], self._spied + 1
            if objects.namespace(module).get("__name__") not in _UNSPIED:
                base: Any = type(module)
                object.__setattr__(module, "__class__", _spy_for(base))

    def touch(self, module: types.ModuleType, name: str) -> None:
        """Code that is no library's reads or writes a module's attribute."""
        scope = objects.namespace(module)
        is_lazy = "__getattr__" in scope or hasattr(type(module), "__getattr__")
        if self._importing or (is_lazy and name not in scope and name != "__dict__"):
            return
        sys.setprofile(None)
        if module is sys and name == "modules":
            self.snapshot.add([each for each in scope[name].values() if isinstance(each, types.ModuleType)])
        elif name == "__dict__":
            self.snapshot.add_all_globals(scope)
        else:
            self.snapshot.add_global(scope, name)
        try:
            self.check()
        finally:
            sys.setprofile(self._hook)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._importing is not None:
            if event == "return" and frame is self._importing:
                self._importing = None
                self._take_in(argument if isinstance(argument, types.ModuleType) else None)
        elif event == "call":
            code = frame.f_code
            if self._quiet and id(code) in self.snapshot.cached:  # with a result that is made of stand-ins
                self.refuse("fills a cache")
            if (
                id(code),
                id(frame.f_globals),
            ) not in self.snapshot.codes and code.co_filename not in self._ours:
                self._enter(frame)
        elif event == "c_call":
            if (caller := frame.f_code.co_filename) not in self._ours:
                self._check_call(argument, self._quiet or caller in self.snapshot.files)
        elif event == "return" and self.snapshot.cached and id(frame.f_code) in self.snapshot.cached:
            self._take_in(argument)

    def _enter(self, frame: types.FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if code.co_filename == "<frozen importlib._bootstrap>":
            self._importing = frame
        elif is_ours(code.co_filename):
            self._ours.add(code.co_filename)
        else:
            if self._quiet and _catches_everything(code):  # it would catch a refusal too, and go on unwatched
                self.refuse("catches every exception")
            self.snapshot.enter(code, scope)
            if not _ALL_GLOBALS.isdisjoint(code.co_names) and origin(code.co_filename) != LIBRARY:
                self.snapshot.add_all_globals(scope)
            self.check()

    def _take_in(self, result: Any) -> None:
        self.warmed = True
        self.snapshot.add([result])
        self.check()

    def _check_call(self, function: Any, is_direct: bool) -> None:
        """Refuses a function written in C that may have state. `is_direct` if no library calls it.

        Methods pass: their object was made by the step, or is in the snapshot.
        """
        name = function.__name__
        if name in _OF_A_GENERATOR and function.__self__ in (
            torch.default_generator,
            *torch.cuda.default_generators,
        ):
            self.used_generator = True
            self.refuse("reads or sets the state of PyTorch's generator")
        if name in _OUT_OF_SIGHT or name in _ENTROPY:
            self.refuse(f"uses `{name}`")
        if is_direct and not _is_pure(function) and (self._quiet or name not in _MESSAGES):
            self.refuse(f"calls `{name}`")

    def _wire(self) -> None:
        for name, entries in self.snapshot.hidden.items():
            wired = self._wired.setdefault(name, [])
            for table, value in entries[len(wired) :]:
                wired.append((table, value))
                if table.get(name) is value:
                    table[name] = wire = object.__new__(Tripwire)
                    object.__setattr__(wire, "value", value)

    def _unwire(self, names: list[str]) -> None:
        for name in names:
            for table, value in self._wired.pop(name):
                if type(table.get(name)) is Tripwire:
                    table[name] = value


def _is_pure(function: Any) -> bool:
    owner, name = function.__self__, function.__name__
    if name in _IMPURE_FUNCTIONS:
        return False
    if name in _PURE_FUNCTIONS or (owner is not None and not issubclass(type(owner), types.ModuleType)):
        return True
    return (function.__module__ or "torch").partition(".")[0] in _PURE_MODULES


@functools.lru_cache(maxsize=4096)
def _catches_everything(code: types.CodeType) -> bool:
    bare = bytes([dis.opmap["PUSH_EXC_INFO"], dis.opmap["POP_TOP"]]) in code.co_code[::2]
    return (bare or "BaseException" in code.co_names) and origin(code.co_filename) != LIBRARY


@functools.cache
def _spy_for(base: Any) -> type:
    """A class that a module can take for a while, and that reports each use of an attribute, by any means."""
    getprofile, getframe = sys.getprofile, sys._getframe  # `sys` may be such a module

    class _Spy(base):
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            watch = Watch.current
            if (
                watch
                and getframe(1).f_code.co_filename in watch.snapshot.files
                and getprofile() is watch._hook
            ):
                watch.touch(self, name)
            return base.__getattribute__(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            watch = Watch.current
            if (
                watch
                and getframe(1).f_code.co_filename in watch.snapshot.files
                and getprofile() is watch._hook
            ):
                watch.touch(self, name)
            base.__setattr__(self, name, value)

    return _Spy


def _trip(*arguments: Any, **keywords: Any) -> None:
    assert Watch.current is not None
    Watch.current._stopped = Retry()
    raise Watch.current._stopped


_USES = "getattribute setattr call iter next len bool hash repr int float enter".split()  # noqa: SIM905
for _name in (*_USES, *(f"{side}{name.strip('_')}" for name in operator.__all__ for side in ("", "r"))):
    setattr(Tripwire, f"__{_name}__", _trip)
