"""Records the next update of a run, and leaves no trace of having done so."""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagebench.training.guard.values import geometry, storage_of
from stagebench.training.guard.watch import Refused, Watch
from stagebench.training.optimizers.step import clip_gradients, closure_for, scaled_lr
from stagebench.training.process import capture
from stagebench.training.run import RunState
from stagebench.training.updates.lookups import with_lookups
from stagebench.training.updates.numbers import Formula, Log, logging_math
from stagebench.training.updates.places import Places, Position
from stagebench.training.updates.recorder import Real, TapeRecorder
from stagebench.training.updates.tape import Tape
from stagebench.user_code import LIBRARY, describe_line, failing_line, origin
from stagebench_kernels.errors import Unsupported


class Recording(NamedTuple):
    tape: Tape
    formula: Formula
    rebinds: set[Any]  # where the Python makes a new tensor or container, and the tape writes to the old one
    pinned: str | None  # the line that took a number's value, so that the formula fits no other step
    reads: Unsupported | None  # for an engine that cannot follow Python's reading of a tensor


def record(
    state: RunState,
    update: Any,
    factor: float,
    loss_change: Callable[[], str],
    lookups: bool,
    real: Real | None,
) -> Recording:
    """`update` is the run's RecordedUpdate. Raises Refused or Retry."""
    log, places, step, before = Log(), update.places, state.step, capture(state.device)
    recorder = TapeRecorder(places, log, update.reading, real)
    try:
        with places.restored(log):
            computed = [table[name] for table, name in state.computed]
            with with_lookups(places) if lookups else nullcontext():
                _run(state, update, recorder, log, factor, loss_change)
            for (table, name), tensor in zip(state.computed, computed, strict=True):
                if table.get(name) is not tensor:
                    raise Refused(f"it sets the attribute `{name}`, which the step computes", "")
            if before.moved_on():
                raise Refused("it draws random numbers", "")
            numbers, tensors, replaced, other = places.changes()
            if other:
                raise Refused(f"it changes `{other}`", "")
            if name := loss_change():
                raise Refused(f"it changes `{name}`, which the loss can read", "")
            if tensors or recorder.moved:
                recorder.assign(_rebound(places, recorder, tensors))
            recorder.assign_numbers([(tensor, numbers[at]) for at, tensor in places.measured.items()])
            formula = log.formula(places.cells_for(numbers) | recorder.counts())
            if update.fusion:
                update.fusion.check(places, numbers)
    finally:
        state.step = step
        for parameter in places.tensors[: places.owned]:
            parameter.grad = None
    return Recording(recorder.tape(), formula, replaced | recorder.moved.keys(), log.pinned, recorder.reads)


def _run(
    state: RunState, update: Any, recorder: TapeRecorder, log: Log, factor: float, loss_change: Any
) -> None:
    """As PlainStep does."""
    parameters, optimizers = list(state.model.parameters()), state.own_optimizers
    step: Any = log.read(0, state.step)
    rate: Any = log.read(1, factor)
    taped = (
        list(zip(optimizers, state.needs.closures, strict=False)) if state.needs and not update.fusion else []
    )

    def gradients() -> Tensor:
        with torch._C.DisableTorchFunction():
            for parameter in parameters:
                parameter.grad = None
            loss = recorder.gradients(update.trained)
        clip_gradients(parameters, state.clip)
        return loss

    def again() -> Tensor:
        with torch._C.DisableTorchFunction():
            if name := loss_change():
                raise Refused(f"it changes `{name}` before its closure", "")
        return gradients()

    try:
        watch = Watch(update.places.snapshot, "it", quiet=True)
        with logging_math(), update.reading.followed(), _no_error_swallowed(), watch, recorder:
            with scaled_lr(optimizers, rate):
                if update.fusion:
                    update.fusion.step(log)
                loss = gradients()
                for optimizer, wants in taped:
                    optimizer.step(*[closure_for(optimizer, loss, again, recorder.watch)] if wants else [])
            if state.hook is not None or state.schedulers is not None:
                state.step = step + 1
                state.after_update()
    except Exception as error:  # if it is the user's mistake, the plain step will report it
        cause = error.__cause__ or error
        raise Refused(f"a recording of it raises {type(cause).__name__}", failing_line(cause)) from error
    finally:
        recorder.take_back()


@contextmanager
def _no_error_swallowed() -> Iterator[None]:
    """A stand-in, or a tensor without its values, may raise an error where a real step has none."""
    caught: list[Refused] = []

    def trace(frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and issubclass(argument[0], TypeError | ValueError | RuntimeError):
            where = describe_line(frame.f_code.co_filename, frame.f_lineno)
            caught.append(Refused(f"it catches a {argument[0].__name__}", where))
        frame.f_trace_lines = False
        return None if origin(frame.f_code.co_filename) == LIBRARY else trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
    if caught:
        raise caught[0]


def _rebound(
    places: Places, recorder: TapeRecorder, tensors: dict[Position, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Each old tensor with its successor, whose values it can take if memory is shared as before."""
    successors: dict[int, tuple[Tensor, Tensor, Any]] = {}  # by the old storage
    origins: dict[int, int] = {}
    held = [(tensors.get(at, tensor), tensor) for at, tensor in places.held()]
    for new, old in held + [(tensor, tensor) for tensor in places.tensors[: places.owned]]:
        stays = new is old and id(old) not in recorder.moved
        new = old if stays else recorder.actual(new)
        moved = None if geometry(new) == geometry(old) else (geometry(old), geometry(new))
        first = successors.setdefault(storage_of(old), (old, new, moved))
        if first[2] != moved or origins.setdefault(storage_of(new), storage_of(old)) != storage_of(old):
            raise Refused(
                f"it changes which tensors share the memory of `{places.snapshot.name_of(old)}`", ""
            )
    return [(recorder.home(old), new) for old, new, moved in successors.values() if moved]
