"""PyTorch audits the fast engines: it replays their steps from the same state, and the results must agree.

A replay is an experiment beside the run, which goes on from where it was, to the bit.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stagebench.training.checkpoint import Checkpoint
from stagebench.training.conditions import Departure
from stagebench.training.engines.eager import Eager
from stagebench.training.engines.protocol import Engine
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.outcome import LR_FACTOR, Outcome, difference, outcome_of
from stagebench.training.scheduler import Scheduler
from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench.training.updates import kept
from stagebench_kernels.errors import InputError, Unsupported

_SENTENCE_END = re.compile(r"\. |\n")
# Of a tensor's norm. cuDNN's algorithms for a convolution round differently.
_TOLERANCE = {"cpu": 1e-3, "cuda": 1e-2}
# Rounding can, rarely, put a ReLU's input on the other side of zero. A wrong plan fails on any batch.
_ATTEMPTS = 3
_ROUNDED = 0.02  # in bf16, an operand near a rounding boundary falls either way, by 2**-8 of its size
_COARSE = 0.05  # the tolerance for an update that rounds to bfloat16
_NUDGE = 0.1  # of a parameter's size
_SHAKE = 1e-6
_STEPS_BEFORE_DIVERGENCE = 2  # a wrong gradient shows in the loss one step later
_STEPS_AFTER_DIVERGENCE = 4  # and an overflow may come a little later in PyTorch


class Mismatch(BaseException):
    """An engine's plan is wrong, and so is every run on it. The user's `except` must not catch it."""


class Unconfirmed(Mismatch):
    """One run diverged where PyTorch does not."""


@dataclass
class _Audited:
    step: int  # the latest
    scale: float
    mismatch: str = ""


Audits = dict[Hashable, _Audited]


class Replay:
    """The audit of one run on one engine."""

    def __init__(
        self,
        engine: Engine,
        plan: Hashable,
        state: RunState,
        snapshot: Snapshot,
        scheduler: Scheduler,
        audits: Audits,
    ) -> None:
        self.engine, self.state, self.scheduler, self.audits = engine, state, scheduler, audits
        self.parameters, self.buffers = list(snapshot.parameters.values()), list(snapshot.buffers.values())
        self.whole = not state.has_own_update  # the engine takes the update too
        self.key = plan
        if self.whole and isinstance(optimizer := state.optimizer, BuiltinOptimizer):
            rates = [(slot.lr > 0, slot.wd > 0) for slot in optimizer.slots.values()]
            self.key = plan, optimizer.rule, optimizer.momentum > 0, state.clip is None, *rates

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.state, self.parameters + self.buffers)

    def at_start(self) -> None:
        """Raises Unsupported, since no run has used the plan yet."""
        if self.key not in self.audits:
            try:
                self._audit_start()
            except Mismatch as mismatch:
                self.audits[self.key] = _Audited(0, 0, str(mismatch))
            except Departure:
                reason = "Python's path changes between two calls on the same batch"
                raise Unsupported(reason, self.state.loss.where) from None
        if (audited := self.audits.get(self.key)) and audited.mismatch:
            raise Unsupported(audited.mismatch, self.state.loss.where)

    def _audit_start(self) -> None:
        """Also at nudged weights, where neither a gate at zero nor a value taken for a constant can hide."""
        state, order = self.state, self.state.order
        steps, shares = order.one_of_each_size(state.step), (0.618, 1) if state.loss.takes_progress else ()
        later = [order.one_of_each_size(int(share * (state.steps - 1)))[0] for share in shares]
        with self._aside() as (plain, start):
            scale = self._compare(plain, start, steps[0], 0)
            if scale is None:
                return
            _displace(self.parameters, lambda weight: _NUDGE * (weight.square().mean().sqrt() + 0.2))
            nudged = self.checkpoint()
            for step in steps + later:
                with suppress(InputError, Departure):  # a nudge may take a weight out of its domain
                    if self._compare(plain, nudged, step, 0) is not None:
                        continue
                start.restore()
                with nullcontext() if step in steps else suppress(Departure):
                    self._compare(plain, start, step, 0)
                nudged.restore()
        self.audits[self.key] = _Audited(state.step, scale)

    def at_end(self) -> None:
        """For the first run to get this far. Stages within the budget are audited ever more rarely."""
        state, audited = self.state, self.audits.get(self.key)
        if state.update is not None and not state.update.change():
            self._audit_branches()
        if audited is None or not self._is_due(audited):
            return
        with suppress(Departure), self._aside() as (plain, start):
            steps = state.order.one_of_each_size(state.step - 1)
            if None not in [self._compare(plain, start, step, audited.scale) for step in steps]:
                audited.step = state.step

    def audit_update(self, factor: float) -> None:
        """Holds the next whole step against the user's Python on the engine's own gradients.

        Raises Mismatch or Departure.
        """
        for choice in self.state.update.table(np.array([factor])).choices:
            if (key := self._key_of(choice)) not in self.audits:
                self._note(key, self._update_mismatch(choice, factor, late=False))
            self._require_match(key)

    def _audit_branches(self) -> None:
        """On the trained tensors, each with the numbers of the last step that took it."""
        update = self.state.update
        for choice, formula in enumerate(update.formulas):
            audited = self.audits.get(key := self._key_of(choice))
            if formula in update.last_taken and (audited is None or self._is_due(audited)):
                mismatch = None
                with suppress(Departure), self.checkpoint():
                    factor = update.rewind(formula)
                    if choice in update.table(np.array([LR_FACTOR])).choices:  # a schedule may end at 0
                        factor = LR_FACTOR
                    if choice in update.table(np.array([factor])).choices:
                        mismatch = self._update_mismatch(choice, factor, late=True)
                self._note(key, mismatch)
            self._require_match(key)

    def _key_of(self, choice: int) -> Hashable:
        return self.key, self.state.update.tapes[choice], self.state.update.formulas[choice].nodes

    def _note(self, key: Hashable, mismatch: str | None) -> None:
        if mismatch is not None:
            self.audits[key] = _Audited(self.state.step, 0, mismatch)

    def _require_match(self, key: Hashable) -> None:
        if (audited := self.audits.get(key)) and audited.mismatch:
            raise Mismatch(audited.mismatch)

    def _is_due(self, audited: _Audited) -> bool:
        return audited.step < min(4 * audited.step + 8, self.state.steps) <= self.state.step

    def _update_mismatch(self, choice: int, factor: float, late: bool) -> str | None:
        """None if nothing was learned, as when the run is exploding."""
        state, engine, factors = self.state, f"the {self.engine.name} engine", np.array([factor])
        tolerance = _COARSE if state.update.tapes[choice].coarse else _TOLERANCE[state.device.type]

        def outcome(plain: bool, shaken: bool = False) -> kept.Kept:
            with self.checkpoint():
                if shaken:
                    _shake(self.parameters)
                if not plain:
                    self.engine.train(state, factors)
                    return kept.kept_by(state)
                with kept.undone(state):
                    kept.plain_steps(state, self.engine.backward, factors)
                    return kept.kept_by(state)

        with self.checkpoint(), self.scheduler.without_waiting():
            for _ in range(_ATTEMPTS):
                try:
                    before, expected = kept.kept_by(state), outcome(plain=True)
                except Exception:
                    if late:  # a buffer that counts the steps may point past the end of a table
                        return None
                    raise
                try:
                    compared = state.update.places, before, outcome(plain=False), expected, tolerance
                except (RuntimeError, TypeError, IndexError) as error:
                    return f"{engine} cannot make its calls: {_SENTENCE_END.split(str(error))[0]}"
                what = kept.difference(*compared)
                if not (what := what and kept.difference(*compared, outcome(plain=True, shaken=True))):
                    return ""
                if expected.exploding:
                    return None
                _shake(self.parameters, _NUDGE / 100)
        return f"{engine}'s update of {what} differs from PyTorch's"

    def confirm_divergence(self, since: Checkpoint, lr_factors: np.ndarray) -> None:
        """The engine has diverged after these steps from the checkpoint. PyTorch takes over just before."""
        state, end = self.state, self.checkpoint()
        since.restore()
        lead = max(len(lr_factors) - 1 - _STEPS_BEFORE_DIVERGENCE, 0)
        if lead:
            with self.scheduler.without_waiting() if self.engine.name == "vmap" else nullcontext():
                state.step += len(self.engine.train(state, lr_factors[:lead]))
        factors = np.pad(lr_factors[lead:], (0, _STEPS_AFTER_DIVERGENCE), "edge")
        if state.update is None:
            loss = Eager().train(state, factors)[-1]
        else:
            with kept.undone(state):  # only as far as the Python is known to leave no other trace
                recorded = factors[: len(state.update.table(factors).choices)]
                loss = kept.plain_steps(state, Eager().backward, recorded)
        end.restore()
        if math.isfinite(loss):
            raise self._unconfirmed()

    def confirmed_backward(self, draw: int) -> Tensor:
        """The engine's backward pass. If its loss or gradient is not finite, neither may PyTorch's be."""
        state, trained = self.state, [tensor for tensor in self.parameters if tensor.requires_grad]
        buffers = [(tensor, tensor.clone()) for tensor in self.buffers]
        loss = self.engine.backward(state, draw)
        gradients = [parameter.grad for parameter in trained]
        norms = torch._foreach_norm([loss, *(each for each in gradients if each is not None)])
        if math.isfinite(torch.stack(norms).sum()):
            return loss
        end = self.checkpoint()
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.data.copy_(before)
        for parameter in trained:
            parameter.grad = None
        if not outcome_of(Eager(), state, whole=False).exploding:
            raise self._unconfirmed()
        end.restore()
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient
        return loss

    def _unconfirmed(self) -> Unconfirmed:
        return Unconfirmed(f"a run diverged on the {self.engine.name} engine, and does not in PyTorch")

    @contextmanager
    def _aside(self) -> Iterator[tuple[Engine, Checkpoint]]:
        with (
            self.checkpoint() as start,
            self.scheduler.without_waiting(),
            self.scheduler.checking(self.state.model),
            self.engine.steadied(self.state) as mode,
        ):
            yield Eager(mode), start

    def _compare(self, plain: Engine, before: Checkpoint, step: int, scale: float) -> float | None:
        """Returns the gradient's norm, or None if the run is exploding, so that nothing was learned.

        Raises Departure if no batch nearby is on the plan's path.
        """
        state, order = self.state, self.state.order
        tolerance = _ROUNDED if state.loss.precision == "bf16" else _TOLERANCE[state.device.type]

        def outcome(engine: Engine, step: int, shaken: bool = False) -> Outcome | None:
            state.step = step
            if shaken:
                _shake(self.parameters)
            with before, suppress(Departure):
                return outcome_of(engine, state, self.whole)
            return None

        what = ""
        for attempt in range(_ATTEMPTS):
            at = order.another_like(step, attempt)
            expected, found = outcome(plain, at), outcome(self.engine, at)
            if found is None or expected is None:
                what = "choice of path" if found else what
                continue
            if found.exploding and expected.exploding:
                return None
            what = difference(found, expected, tolerance, scale)
            what = what and difference(found, expected, tolerance, scale, outcome(plain, at, shaken=True))
            if not what:
                return expected.gradient_norm
            if found.exploding or expected.exploding:  # no rounding explains that
                break
        if not what:
            raise Departure
        batch = " on the short batch" * (len(order.indices(step)) < order.batch_size)
        raise Mismatch(f"the {self.engine.name} engine's {what} differs from PyTorch's{batch}")


@contextmanager
def shaking(weights: list[Tensor]) -> Iterator[None]:
    """Inside, the weights differ by rounding."""
    saved = [each.detach().clone() for each in weights]
    _shake(weights)
    try:
        yield
    finally:
        torch._foreach_copy_([each.data for each in weights], saved)


def _shake(weights: list[Tensor], share: float = _SHAKE) -> None:
    _displace(weights, lambda weight: share * weight)


@torch.no_grad()
def _displace(tensors: list[Tensor], size: Callable[[Tensor], Tensor]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in tensors:
        if weight.requires_grad:
            weight.data.add_(
                torch.randn(weight.shape, generator=generator, device="cpu").to(weight) * size(weight)
            )
