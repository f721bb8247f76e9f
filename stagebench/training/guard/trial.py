"""Runs a run's own code for a look at it, and takes back whatever that did."""

import itertools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from stagebench.training.guard.calls import CallLog
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.values import Saved, storage_of
from stagebench.training.guard.watch import Retry, Watch
from stagebench.training.process import capture
from stagebench.training.run import RunState, registered
from stagebench.user_code import USER, describe_line, origin
from stagebench_kernels.attention.pattern import Pattern

Result = TypeVar("Result")

_GLOBAL_HOOKS = [
    table for name, table in vars(torch_module).items() if name.endswith(("ward_hooks", "ward_pre_hooks"))
]


class Trial:
    """A `with` block ends by undoing. The values of parameters and buffers are not in the snapshot."""

    def __init__(self, state: RunState, further: Iterable[Any] = (), all_values: bool = False) -> None:
        """`further` are objects that the code gets beside the model and the loss's keywords."""
        roots = [state.model, state.loss.function, *state.loss.keywords.values(), *_GLOBAL_HOOKS, *further]
        self.snapshot = Snapshot(roots, all_values=all_values)
        self.own, self.patterns = registered(state.model), patterns_of(state.model)
        self._gradients = [(each, each.grad) for each in self.own if isinstance(each, nn.Parameter)]
        self._weights = Saved(each for each, _ in self._gradients)
        self._buffers = Saved(each for each in self.own if not isinstance(each, nn.Parameter))
        self._random = capture(state.device)
        self._found: list[bool] | None = None  # which of these the code computes
        self._attributes = [
            (vars(layer), name, each)
            for layer in state.model.modules()
            for name, each in vars(layer).items()
            if type(each) is torch.Tensor
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def run(self, code: Callable[[CallLog], Result], warm: bool = False) -> Result:
        """Watches the code, and leaves its effects. Raises Refused.

        With `warm`, code that has imported or filled a cache runs again, as it would in any later run.
        """
        while True:
            watch = Watch(self.snapshot, "the step")
            log = CallLog(watch, [*self.own, *self.patterns.values()])
            try:
                with watch, log:
                    result = code(log)
                if not (warm and watch.warmed):
                    return result
                warm = False
                self.snapshot.add_cached_results()
            except Retry:
                pass
            self.undo()

    def find_computed(self, log: CallLog) -> bool:
        """An attribute to which the code has given a new tensor, without reading the old, is no state.

        Returns whether they are the same attributes as the last time.
        """
        found = [
            type(new := table.get(name)) is torch.Tensor
            and new is not old
            and storage_of(new) not in self.snapshot.storages
            and not log.has_taken(old)
            for table, name, old in self._attributes
        ]
        self.snapshot.computed = [each[:2] for each in itertools.compress(self._attributes, found)]
        self._found, before = found, self._found
        return before in (None, found)

    def effect(self) -> str:
        """What the code has done that a fast engine would not do."""
        if name := self.snapshot.change():
            return f"the step changes the Python state `{name}`"
        if source := self._random.drawn_in_python():
            return f"the step draws from {source}"
        if not self._weights.holds():
            return f"the step writes to `{self.snapshot.name_of_values(self._weights.changed()[0][0])}`"
        return ""

    def drew(self) -> bool:
        return self._random.moved_on()

    def undo(self, harmless: bool = False) -> None:
        """After `effect` has found it `harmless`, only buffers and draws are left to take back."""
        if not harmless:
            self.snapshot.restore()
            self._weights.restore()
        for table, name, old in self._attributes if self.snapshot.computed else ():
            table[name] = old
        self._buffers.restore()
        self._random.restore(only_tensors=harmless)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient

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


def patterns_of(model: nn.Module) -> dict[tuple[int, str], Pattern]:
    """The sparse patterns that its layers hold, by the layer's number and the attribute."""
    layers = enumerate(model.modules())
    return {(at, name): x for at, layer in layers for name, x in vars(layer).items() if type(x) is Pattern}
