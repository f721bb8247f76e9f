"""Answers the calls that a metric makes of a model from a fast engine.

The metric's own Python runs each time, so it may read values, raise, or hand the outputs to NumPy. The
calls that it made last time are worked out before it starts, since a metric may keep state and
cannot take turns with another run's. Any call that is not one of those is PyTorch's.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from stagebench.training.conditions import Following
from stagebench.training.guard.access import PLAIN
from stagebench.training.guard.code import Seen
from stagebench.training.guard.outline import outline_of
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.trial import Trial, Unwatchable
from stagebench.training.outcome import EXPLODING, as_array, close
from stagebench.training.process import modes
from stagebench.training.replay import shaking
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import Loss, RunState
from stagebench.user_code import definition_line
from stagebench_kernels.compiler.cpu.binding import as_floats
from stagebench_kernels.compiler.trace.recording import changed
from stagebench_kernels.errors import Unsupported

_INPUTS = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_MOST_CALLS = 64  # of one metric
_FREE_RECORDINGS = 3
_USES_PER_RECORDING = 8  # beyond the free ones
_TOLERANCE = 1e-4  # of the outputs' norm

# It copies nothing. A graph's features are compared at every step, and copying them took half of a run.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass(eq=False)
class Known:
    """What one recipe's runs have shown about their forward passes."""

    seen: Seen = field(default_factory=Seen)
    answers: dict[Hashable, tuple[int, ...] | Unsupported] = field(default_factory=dict)  # by outline
    audited: dict[Any, float] = field(default_factory=dict)  # by plan, the use at which it is next due
    stackable: WeakValueDictionary[int, "Planned"] = field(default_factory=WeakValueDictionary)


@dataclass(eq=False)
class Planned:
    """A call that an engine has taken on."""

    identity: Hashable  # equal where one audit serves
    snapshot: Snapshot
    sources: list[tuple[Tensor, Tensor]]
    outputs: tuple[list[Any], Any]  # the shapes of the leaves, or None, and their tree
    uses: int = field(default=0, init=False)
    latest: tuple[Tensor, Any] | None = field(default=None, init=False)  # the outputs, and their weights

    def is_current(self) -> bool:
        """Whether the model still has the weights that gave the latest outputs."""
        raise NotImplementedError

    def result(self) -> Any:
        assert self.latest is not None
        (shapes, tree), flat = self.outputs, self.latest[0].clone()
        if tree.is_leaf():
            return flat
        parts = iter(flat.split([math.prod(shape) for shape in shapes if shape is not None]))
        return tree.unflatten([None if shape is None else next(parts).view(shape) for shape in shapes])


class Call:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.names = tuple(kwargs)
        # Copies, as a metric may refill its inputs, and through NumPy that leaves no trace.
        self.values = [x.detach().clone() if type(x) is Tensor else x for x in (*args, *kwargs.values())]
        self.buffers = [(each, each.clone()) for each in model.buffers()]
        self.planned: Planned | None = None

    @property
    def signature(self) -> Hashable:
        """All but the contents of its tensors."""
        return self.names, *[(x.shape, x.dtype, x.device) if type(x) is Tensor else x for x in self.values]

    def matches(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        values = (*args, *kwargs.values())
        alike = tuple(kwargs) == self.names and len(values) == len(self.values)
        return alike and all(map(_same, values, self.values))

    def on(self, model: nn.Module, tensors: Any = ()) -> Any:
        """In PyTorch, or with stand-ins for its tensors."""
        given = iter(tensors)
        values = [next(given, each) if type(each) is Tensor else each for each in self.values]
        first_named = len(values) - len(self.names)
        with torch.no_grad():
            return model._call_impl(
                *values[:first_named], **dict(zip(self.names, values[first_named:], strict=True))
            )


class Forward:
    """The forward passes of one run. An engine adds `_plan` and `_fetch`."""

    engine: str

    def __init__(
        self, state: RunState, known: Known, scheduler: Scheduler, announce: Callable[[str], None]
    ) -> None:
        self._state, self._known, self._scheduler, self._announce = state, known, scheduler, announce
        self._model = state.model
        self._calls: dict[Hashable, list[Call]] = {}  # by the caller's key
        self._recordings = self._uses = 0
        self._ended = False

    @contextmanager
    def answering(self, model: nn.Module, key: Hashable) -> Iterator[None]:
        """For a block that is likely to call the model as the last one with this key did."""
        if self._ended or model._compiled_call_impl is not None:
            yield
            return
        if model is not self._model:
            self._model, self._calls = model, {}
        self._prepare(self._calls.get(key, []))
        made: list[Call] = []
        # PyTorch's place for a compiled call, which copies of the model leave out.
        vars(model)["_compiled_call_impl"] = answer = functools.partial(self._answer, model, made, modes())
        try:
            yield
        finally:
            if vars(model).get("_compiled_call_impl") is answer:
                del vars(model)["_compiled_call_impl"]
        self._calls[key] = made[:_MOST_CALLS]

    def _prepare(self, calls: list[Call]) -> None:
        self._uses += 1
        try:
            if unplanned := [call for call in calls if call.planned is None]:
                self._recordings += 1
                if self._recordings > _FREE_RECORDINGS * len(self._calls) + self._uses // _USES_PER_RECORDING:
                    raise Unsupported("the model or its inputs change between two calls")
            for call in unplanned:
                call.planned = self._plan(call)
            if stale := [call.planned for call in calls if call.planned and not call.planned.is_current()]:
                self._fetch(stale)
        except Unsupported as refusal:
            self._end(refusal)

    def _end(self, refusal: Unsupported) -> None:
        self._ended, self._calls = True, {}
        where = refusal.where or definition_line(self._model)
        self._announce(f"PyTorch computes the metric: {Unsupported(refusal.reason, where)}")

    def _answer(self, model: nn.Module, made: list[Call], usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer = vars(model).pop("_compiled_call_impl")
        try:
            plain = not torch.is_grad_enabled() and torch._C._functorch.peek_interpreter_stack() is None
            if self._ended or not (
                plain and all(map(_is_plain, (*args, *kwargs.values()))) and modes() == usual
            ):
                return model._call_impl(*args, **kwargs)
            known = (call for calls in (made, *self._calls.values()) for call in calls)
            call = next((call for call in known if call.matches(args, kwargs)), None) or Call(
                model, args, kwargs
            )
            made += [call] * (call not in made)
            if (planned := call.planned) and (
                planned.snapshot.change() or changed(planned.snapshot.unwatched(planned.sources))
            ):
                planned = call.planned = None
            if planned and planned.is_current() and self._passes_audit(call, planned):
                return planned.result()
            result = model._call_impl(*args, **kwargs)
            if not call.matches(args, kwargs):
                self._end(Unsupported("the model writes to its input"))
            return result
        finally:
            vars(model)["_compiled_call_impl"] = answer

    def _plan(self, call: Call) -> Planned:
        """Raises Unsupported."""
        raise NotImplementedError

    def _fetch(self, stale: list[Any]) -> None:
        """Works out the latest outputs, where it can. Raises Unsupported."""
        raise NotImplementedError

    def _examine(self, model: nn.Module, call: Call) -> tuple[Snapshot, tuple[int, ...]]:
        """The Python state that the call reads, and what its conditions come to. Raises Unsupported."""
        known, state = self._known, replace(self._state, model=model, loss=Loss(Call.on))
        snapshot = Snapshot(state, known.seen)
        if (key := (outline_of(snapshot.reach), call.signature)) not in known.answers:
            found = _tried(state, call, known.seen)
            snapshot = Snapshot(state, known.seen)
            known.answers[key := (outline_of(snapshot.reach), call.signature)] = found
        if isinstance(answers := known.answers[key], Unsupported):
            raise Unsupported(*answers.args)
        if name := snapshot.array_on_weights():
            raise Unsupported(f"the NumPy array `{name}` shares a weight's memory")
        return snapshot, answers

    def _passes_audit(self, call: Call, planned: Planned) -> bool:
        """A plan's first use is held against PyTorch, and so are uses ever further into a run."""
        assert planned.latest is not None
        plan, audited, found = (
            planned.identity,
            self._known.audited,
            planned.latest[0].numpy(force=True).ravel(),
        )
        if not np.abs(found).max(initial=0) < EXPLODING:  # what overflows, and how, is for PyTorch to say
            return False
        planned.uses += 1
        if planned.uses < audited.get(plan, 0):
            return True

        def plainly() -> np.ndarray:
            return as_array(end_to_end(tree_flatten(call.on(self._model))[0]))

        if not close(found, expected := plainly(), _TOLERANCE, 1e-6):
            with shaking(list(self._model.parameters())):
                if not close(found, expected, _TOLERANCE, 1e-6, plainly()):
                    audited[plan] = 0
                    self._end(Unsupported(f"the {self.engine} engine's forward pass differs from PyTorch's"))
                    return False
        audited[plan] = 4 * planned.uses + 4
        return True


def _tried(state: RunState, call: Call, seen: Seen) -> tuple[int, ...] | Unsupported:
    path = Following((), stop=False)
    try:
        with Trial.of(state, seen) as trial:
            with path, trial.watching():
                leaves = tree_flatten(call.on(state.model))[0]
            if not all(
                each is None or (type(each) is Tensor and each.dtype is torch.float32) for each in leaves
            ):
                return Unsupported("the model returns something other than float32 tensors")
            return Unsupported(effect) if (effect := trial.effect()) else tuple(path.taken)
    except Unwatchable as opaque:
        return Unsupported(f"the model uses {opaque}, whose state cannot be checked")
    except Exception as error:  # the metric will meet it too
        return Unsupported(f"a trial of the model raised {type(error).__name__}")


def end_to_end(leaves: list[Any]) -> Tensor:
    return torch.cat([each.reshape(-1) for each in leaves if each is not None])


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor:
        return type(value) in PLAIN
    return value.layout is torch.strided and value.dtype in _INPUTS and not value.is_inference()


def _same(found: Any, noted: Any) -> bool:
    if type(found) is not type(noted):
        return False
    if type(found) is not Tensor:
        return found is noted or found == noted
    if (found.shape, found.dtype, found.device) != (noted.shape, noted.dtype, noted.device):
        return False
    # As bytes, so that NaN equals itself.
    if found.is_cpu:
        first, second = as_floats(found), as_floats(noted)
        return _memcmp(first.ctypes.data, second.ctypes.data, first.nbytes) == 0
    return torch.equal(as_bytes(found), as_bytes(noted))


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
