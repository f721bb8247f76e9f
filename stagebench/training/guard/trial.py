"""A step that must leave no trace: what it did to the Python state, and how to take that back."""

import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor

from stagebench.training import streams
from stagebench.training.guard.code import Seen, watching
from stagebench.training.guard.snapshot import Snapshot, holds
from stagebench.training.state import RunState
from stagebench.user_code import USER, describe_line, origin


class Unwatchable(BaseException):
    """Stops a trial before it touches what could not be put back. The user's `except` must not catch it."""


class Trial:
    """With `values`, the contents of all tensors are saved too, for a step that really computes."""

    def __init__(self, snapshot: Snapshot, device: torch.device, values: bool = False) -> None:
        self.snapshot = snapshot
        self._random = streams.capture(device)
        self._values: dict[int, tuple[Tensor, Tensor]] | None = {} if values else None
        self._save_values()

    @classmethod
    def of(cls, state: RunState, seen: Seen, further: Iterable[Any] = ()) -> "Trial":
        return cls(Snapshot(state, seen, further), state.device, values=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    @contextmanager
    def watching(self, stop_at_opaque: bool = True) -> Iterator[None]:
        """Notes the state of each function that runs in the block, as it is entered."""
        reach = self.snapshot.reach

        def check() -> None:
            if reach.opaque and stop_at_opaque:
                raise Unwatchable(reach.opaque)

        def entered(code: types.CodeType, module: dict[str, Any]) -> None:
            with torch._C.DisableTorchFunction():
                reach.enter(code, module)
                self.snapshot.catch_up()
                self._save_values()
            check()

        check()
        with watching(reach.seen, entered), _refusing_scripts() if stop_at_opaque else nullcontext():
            yield

    def effect(self) -> str:
        if name := self.snapshot.change():
            return f"the step changes the Python state `{name}`"
        if random.getstate() != self._random.python:
            return "the step draws from Python's `random`"
        if streams.numpy_state() != self._random.numpy:
            return "the step draws from `numpy.random`"
        buffers = self.snapshot.buffers
        for tensor, saved in (self._values or {}).values():
            writable = id(tensor) in buffers or (
                id(tensor) not in self.snapshot.parameters and self.snapshot.owns(tensor)
            )
            if not writable and not holds(tensor, saved):
                return f"the step writes to `{self.snapshot.reach.name_of(tensor)}`"
        return ""

    def undo(self) -> None:
        self.snapshot.restore()
        self._random.restore()
        for tensor, saved in (self._values or {}).values():
            if not holds(tensor, saved):
                tensor.data.copy_(saved)

    def locate(self, step: Callable[[], Any]) -> str:
        """Repeats the step line by line, and returns the user's line that has the effect."""
        found = latest = ""

        def trace(frame: types.FrameType, event: str, argument: Any) -> Any:
            nonlocal found, latest
            if found or origin(frame.f_code.co_filename) != USER:
                return None
            with torch._C.DisableTorchFunction():
                found = latest if latest and self.effect() else ""
            caller = frame.f_back if event == "return" else frame
            while caller is not None and origin(caller.f_code.co_filename) != USER:
                caller = caller.f_back
            if event != "call" and caller is not None:
                latest = describe_line(caller.f_code.co_filename, caller.f_lineno)
            return trace

        self.undo()
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            step()
        finally:
            sys.settrace(previous)
        return found

    def _save_values(self) -> None:
        if self._values is not None:
            for array in self.snapshot.reach.arrays:
                if (
                    id(array) not in self._values
                    and isinstance(array, Tensor)
                    and array.layout is torch.strided
                ):
                    self._values[id(array)] = array, array.detach().clone()


@contextmanager
def _refusing_scripts() -> Iterator[None]:
    """TorchScript runs out of a recorder's sight, and its calls have no frame to be seen by."""

    def refuse(script: Any, *args: Any, **kwargs: Any) -> None:
        raise Unwatchable(f"`{script.name}` (TorchScript)")

    with ExitStack() as stack:
        for cls in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            stack.callback(setattr, cls, "__call__", vars(cls)["__call__"])
            setattr(cls, "__call__", refuse)  # noqa: B010
        yield


@contextmanager
def undone(state: RunState) -> Iterator[None]:
    """Whatever the block does to the run, its tensors included, is taken back. Raises Unwatchable."""
    with Trial.of(state, Seen()) as trial, trial.watching():
        yield
