"""Records the next update of a run, and leaves no trace of having done so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagebench.training import streams
from stagebench.training.guard.snapshot import geometry, storage_of
from stagebench.training.plain_step import clip_gradients, closure_for, scaled_lr
from stagebench.training.state import RunState
from stagebench.training.updates.effects import harmless
from stagebench.training.updates.numbers import Formula, Log, logging_math
from stagebench.training.updates.places import Places, Slot
from stagebench.training.updates.tape import Tape, Unrecordable
from stagebench.training.updates.taper import Taper
from stagebench.user_code import failing_line


class Attempt(NamedTuple):
    tape: Tape
    formula: Formula
    rebinds: bool  # the Python makes new tensors or containers, where the tape writes to the old ones
    pinned: str | None


def attempt(
    state: RunState, places: Places, trained: list[Tensor], factor: float, loss_change: Callable[[], str]
) -> Attempt:
    """`trained` are the parameters that get a gradient. Raises Unrecordable or Relearn."""
    log, step, before = Log(), state.step, streams.capture(state.device)
    taper = Taper(places, log)
    try:
        with places.restored(log):
            _run(state, places, taper, trained, log.read(0, step), log.read(1, factor), loss_change)
            if before.moved_on():
                raise Unrecordable("it draws random numbers", "")
            numbers, tensors = places.changes()
            if name := loss_change():
                raise Unrecordable(f"it changes `{name}`, which the loss can read", "")
            if tensors or taper.moved:
                taper.assign(_rebound(places, taper, tensors))
            formula = log.formula(places.cells_for(numbers) | taper.counts())
    finally:
        state.step = step
        before.restore()
        for parameter in places.tensors[: places.owned]:
            parameter.grad = None
    return Attempt(taper.tape(), formula, bool(tensors or taper.moved or places.replaces), log.pinned)


def _run(
    state: RunState,
    places: Places,
    taper: Taper,
    trained: list[Tensor],
    step: Any,
    factor: Any,
    loss_change: Callable[[], str],
) -> None:
    """As PlainStep does."""
    parameters = list(state.model.parameters())
    closures = state.needs.closures if state.needs and state.own_optimizers else ()

    def gradients() -> Tensor:
        with torch._C.DisableTorchFunction():
            for parameter in parameters:
                parameter.grad = None
            loss = taper.gradients(trained)
        clip_gradients(parameters, state.clip)
        return loss

    def again() -> Tensor:
        with torch._C.DisableTorchFunction():
            if name := loss_change():
                raise Unrecordable(f"it changes `{name}` before its closure", "")
        return gradients()

    try:
        with logging_math(), harmless(places.reach), taper:
            with scaled_lr(state.own_optimizers, factor):
                loss = gradients()
                for optimizer, wants in zip(state.own_optimizers, closures, strict=True):
                    optimizer.step(*[closure_for(optimizer, loss, again, taper.watch)] if wants else [])
            if state.hook is not None or state.schedulers is not None:
                state.step = step + 1
                state.after_update()
    except Exception as error:  # if it is the user's mistake, the plain step will report it
        cause = error.__cause__ or error
        raise Unrecordable(f"a recording of it raises {type(cause).__name__}", failing_line(cause)) from error


def _rebound(places: Places, taper: Taper, tensors: dict[Slot, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each old tensor with its successor, whose values it can take if memory is shared as before."""
    successors: dict[int, tuple[Tensor, Tensor, Any]] = {}  # by the old storage
    origins: dict[int, int] = {}
    held = [(tensors.get(slot, tensor), tensor) for slot, tensor in places.held()]
    for new, old in held + [(tensor, tensor) for tensor in places.tensors[: places.owned]]:
        stays = new is old and id(old) not in taper.moved
        new = old if stays else taper.actual(new)
        moved = None if geometry(new) == geometry(old) else (geometry(old), geometry(new))
        first = successors.setdefault(storage_of(old), (old, new, moved))
        if first[2] != moved or origins.setdefault(storage_of(new), storage_of(old)) != storage_of(old):
            raise Unrecordable(
                f"it changes which tensors share the memory of `{places.reach.name_of(old)}`", ""
            )
    return [(taper.home(old), new) for old, new, moved in successors.values() if moved]
