"""PyTorch audits the fast engines: from the same state, both must come to the same result.

The gradients are held against autograd's. The update is held against the plain Python on the engine's own
gradients, since Adam would amplify their rounding. The run then goes on from where it was, to the bit.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.checks.checkpoint import Checkpoint
from stagebench.training.checks.conditions import Departure
from stagebench.training.engines import eager
from stagebench.training.engines.protocol import Engine, Mismatch, Unconfirmed
from stagebench.training.executor import Executor
from stagebench.training.guard.values import Saved
from stagebench.training.optimizers.step import plain_steps
from stagebench.training.run import RunState
from stagebench_kernels.closeness import distance, is_close, length, norm
from stagebench_kernels.errors import InputError

Outcome = dict[Any, Any]  # tensors, each by its name or by its key among the places of a recorded update
Backward = Callable[[RunState, int], Tensor]

_SENTENCE_END = re.compile(r"\. |\n")
_TOLERANCE = {"cpu": 1e-3, "cuda": 1e-2}  # of a tensor's norm. cuDNN's algorithms round in other ways
_ROUNDED = 0.02  # in bf16, an operand near a rounding boundary falls either way, by 2**-8 of its size
_COARSE = 0.05  # for an update that rounds to bfloat16
_NOISE = 1e-5  # of the whole gradient's norm: a part that is zero in theory carries the others' rounding
_ROUNDING = 3e-7  # of a weight
_SCALAR = 1e-5  # of a counter, whose arithmetic a recorded update does in Python
_FLUSHED = 1e-30  # the kernels take what is below float32's normal range for zero
_EXPLODING = 1e17  # beyond it squares overflow, and the order of a sum decides what is finite
_ATTEMPTS = 3  # rounding can, rarely, put a ReLU's input on the other side of zero; a fault shows each time
_NUDGE = 0.1  # of a parameter's size: noise that takes it away from special values, such as zero
_SHAKE = 1e-6  # of a weight: noise as small as rounding, to see how far that alone moves a result
_LR_FACTOR = 0.75  # not 1, which an engine could ignore
_STEPS_BETWEEN_CHECKPOINTS = 1000  # at least; a divergence is confirmed from the latest
_STEPS_BEFORE_DIVERGENCE = 2  # a wrong gradient shows in the loss one step later
_STEPS_AFTER_DIVERGENCE = 4  # and an overflow may come a little later in PyTorch


@dataclass
class _Audited:
    step: int  # the latest
    mismatch: str = ""
    scale: float = 0.0  # the norm that the gradient had at first


class Audit:
    """Of one run on one engine. Runs with the same `plan` share their audits, which are noted in `done`.

    `runs` is the size of the stack in which the engine computes. The methods raise Mismatch.
    """

    def __init__(
        self, engine: Engine, state: RunState, executor: Executor, plan: Hashable, done: Any
    ) -> None:
        self._engine, self._state, self._executor, self._plan = engine, state, executor, plan
        self._done: dict[Hashable, _Audited] = done
        self._checkpoint: Checkpoint | None = None
        self._factors: list[np.ndarray] = []  # of the steps since the checkpoint

    def before_steps(self, runs: int = 1) -> None:
        """Once for each plan. Raises Departure if no batch is on the plan's path."""
        if (key := (self._plan, runs)) not in self._done:
            try:
                if (scale := self._compare_first_gradients()) is not None:
                    self._done[key] = _Audited(self._state.step, scale=scale)
            except Mismatch as mismatch:
                self._done[key] = _Audited(self._state.step, str(mismatch))
        self._require_match(key)
        if not self._state.has_own_update:
            with suppress(Departure):
                self.before_update(_LR_FACTOR, runs)

    def before_update(self, factor: float, runs: int = 1, trained: int = 0) -> None:
        """Once for each branch of the update: the one that the next step takes. May raise Departure."""
        state, update, optimizer = self._state, self._state.update, self._state.builtin
        choices = update.table(np.array([factor])).choices.tolist() if update else []
        if state.has_own_update and not choices:
            return
        branch: Any = (update.tapes[choices[0]], update.formulas[choices[0]].nodes) if update else ()
        rule = optimizer and (optimizer.rule, optimizer.momentum > 0)
        rates = tuple([(slot.lr > 0, slot.wd > 0) for slot in state.slots.values()])
        audited = self._done.get(key := (self._plan, runs, branch, rule, rates, state.clip is None))
        if audited is None or self._is_due(audited, trained):
            tolerance = _COARSE if branch and branch[0].coarse else _TOLERANCE[state.device.type]
            if (mismatch := self._compare_updates(factor, tolerance, late=trained > 0)) is not None:
                self._done[key] = _Audited(trained or state.step, mismatch)
        self._require_match(key)

    def after_steps(self, trained: int, runs: int = 1) -> None:
        """Audits the gradients again after `trained` steps, if no run of this plan has had that of late."""
        audited = self._done.get((self._plan, runs))
        if audited and self._is_due(audited, trained):
            with suppress(Departure), self._steadied() as plain:
                steps = self._state.order.one_of_each_size(trained - 1)
                if None not in [self._compare_gradients(plain, step, audited.scale) for step in steps]:
                    audited.step = trained

    def after_stage(self) -> None:
        state, update, trained = self._state, self._state.update, self._state.step
        self._checkpoint = None
        self.after_steps(trained)
        if not state.has_own_update:
            with suppress(Departure):
                self.before_update(_LR_FACTOR, trained=trained)
        # Each branch gets the numbers of the last step that took it. A schedule may end at 0.
        taken = (
            [x for x in update.formulas if x in update.last_taken] if update and not update.change() else []
        )
        for formula in taken:
            with suppress(Departure), update.rewound(formula) as (choice, factor):
                serves = choice in update.table(np.array([_LR_FACTOR])).choices
                self.before_update(_LR_FACTOR if serves else factor, trained=trained)

    def forget_checkpoint(self) -> None:
        """The run has changed by other means than `train`."""
        self._checkpoint = None

    def train(self, lr_factors: np.ndarray) -> np.ndarray:
        """The engine's steps. If they diverge, PyTorch takes over just before, and must diverge too."""
        state, first = self._state, self._state.step
        if self._checkpoint is None or first - self._checkpoint.step >= _STEPS_BETWEEN_CHECKPOINTS:
            self._checkpoint, self._factors = Checkpoint(state), []
        losses = self._engine.train(state, lr_factors, self)
        self._factors.append(lr_factors[: len(losses)])
        if np.isfinite(losses).all():
            return losses
        factors = np.concatenate(self._factors)
        lead = max(len(factors) - 1 - _STEPS_BEFORE_DIVERGENCE, 0)
        with Checkpoint(state):
            self._checkpoint.restore()
            with self._executor.without_waiting() if self._engine.name == "vmap" else nullcontext():
                while (done := state.step - self._checkpoint.step) < lead:
                    state.step += len(self._engine.train(state, _served(state, factors[done:lead])))
            factors = np.pad(factors[lead:], (0, _STEPS_AFTER_DIVERGENCE), "edge")
            with _python_restored(state):
                if math.isfinite(plain_steps(state, eager.backward, _served(state, factors))):
                    raise self._unconfirmed()
        return losses

    def backward(self, draw: int) -> Tensor:
        """The engine's backward pass. If its loss or gradient is not finite, neither may PyTorch's be."""
        state, parameters = self._state, list(self._state.model.parameters())
        buffers = Saved(state.model.buffers())
        loss = self._engine.backward(state, draw, self)
        gradients = [parameter.grad for parameter in parameters]
        norms = torch._foreach_norm([loss, *(each for each in gradients if each is not None)])
        if not math.isfinite(torch.stack(norms).sum()):
            with Checkpoint(state):
                buffers.restore()
                if not _is_exploding(_gradients(state, eager.backward)):
                    raise self._unconfirmed()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        return loss

    def _compare_first_gradients(self) -> float | None:
        """Also at nudged weights, where neither a gate at zero nor a value taken for a constant can hide."""
        state, order = self._state, self._state.order
        steps, shares = order.one_of_each_size(state.step), (0.618, 1) if state.loss.takes_progress else ()
        later = [order.one_of_each_size(int(share * (state.steps - 1)))[0] for share in shares]
        with self._steadied() as plain:
            scale = self._compare_gradients(plain, steps[0])
            for step in steps + later if scale is not None else ():
                # A nudge may take a weight out of its domain.
                with suppress(InputError, Departure), Checkpoint(state):
                    _displace(state, lambda weight: _NUDGE * (weight.square().mean().sqrt() + 0.2))
                    if self._compare_gradients(plain, step) is not None:
                        continue
                with nullcontext() if step in steps else suppress(Departure):
                    self._compare_gradients(plain, step)
        return scale

    def _compare_gradients(self, plain: Backward, step: int, scale: float = 0.0) -> float | None:
        """Returns the gradient's norm, or None if the run is exploding, so that nothing was learned."""
        state, order, before, what = self._state, self._state.order, Checkpoint(self._state), ""
        tolerance = _ROUNDED if state.loss.precision == "bf16" else _TOLERANCE[state.device.type]

        def outcome(backward: Backward, at: int, shaken: bool = False) -> Outcome | None:
            with before, suppress(Departure):
                state.step = at
                if shaken:
                    _displace(state, lambda weight: _SHAKE * weight)
                return _gradients(state, backward)
            return None

        for at in (order.another_like(step, attempt) for attempt in range(_ATTEMPTS)):
            expected, found = outcome(plain, at), outcome(self._engine.backward, at)
            if found is None or expected is None:
                what = "choice of path" if found else what
                continue
            if _is_exploding(found) and _is_exploding(expected):
                return None
            norms = {name: norm(each).item() for name, each in expected.items()}
            size = math.hypot(*[norms[name] for name in norms if name.startswith("gradient")])
            floors = {"loss": 1e-6, "buffer": 1e-6, "gradient": _NOISE * max(size, scale)}
            allowed = {name: tolerance * norms[name] + floors[name.split()[0]] for name in norms}
            allowed["loss"] -= 0.9 * tolerance * norms["loss"]
            if not (what := _difference(found, expected, allowed, partial(outcome, plain, at, shaken=True))):
                return size
            if _is_exploding(found) or _is_exploding(expected):  # no rounding explains that
                break
        if not what:
            raise Departure
        batch = " on the short batch" * (len(order.indices(step)) < order.batch_size)
        raise Mismatch(f"the {self._engine.name} engine's {what} differs from PyTorch's{batch}")

    def _compare_updates(self, factor: float, tolerance: float, late: bool) -> str | None:
        """What differs, or None if nothing was learned, as when the run is exploding."""
        state, engine, factors = self._state, self._engine, np.array([factor])

        def outcome(plain: bool, shaken: bool = False) -> Outcome:
            with Checkpoint(state), _python_restored(state):
                if shaken:
                    _displace(state, lambda weight: _SHAKE * weight)
                plain_steps(state, engine.backward, factors) if plain else engine.train(state, factors)
                return _updated(state)

        with Checkpoint(state), self._executor.without_waiting():
            for _ in range(_ATTEMPTS):
                try:
                    before, expected = _updated(state), outcome(plain=True)
                except Exception:
                    if late:  # a buffer that counts the steps may point past the end of a table
                        return None
                    raise
                try:
                    found = outcome(plain=False)
                except (RuntimeError, TypeError, IndexError) as error:
                    cause = _SENTENCE_END.split(str(error))[0]
                    return f"the {engine.name} engine cannot make its calls: {cause}"
                allowed = {
                    name: tolerance * distance(each, before[name]).nan_to_num(0, 0)
                    + (_ROUNDING if each.ndim else _SCALAR) * norm(each)
                    + _FLUSHED
                    for name, each in expected.items()
                    if name in before
                }
                if not (
                    what := _difference(found, expected, allowed, partial(outcome, plain=True, shaken=True))
                ):
                    return ""
                if _is_exploding(expected):
                    return None
                _displace(state, lambda weight: _NUDGE / 100 * weight)
        what = what if isinstance(what, str) else f"update of `{state.update.places.name_of(what)}`"
        return f"the {engine.name} engine's {what} differs from PyTorch's"

    @contextmanager
    def _steadied(self) -> Iterator[Backward]:
        """Gives PyTorch's backward pass, on the same draws as the engine's."""
        state, executor = self._state, self._executor
        with executor.without_waiting(), executor.checking(state.model), self._engine.steadied(state) as mode:
            yield partial(eager.backward, mode=mode)

    def _is_due(self, audited: _Audited, trained: int) -> bool:
        """The next audit comes at four times the step of the latest, or at the end of the budget."""
        return audited.step < min(4 * audited.step + 8, self._state.steps) <= trained

    def _require_match(self, key: Hashable) -> None:
        if (audited := self._done.get(key)) and audited.mismatch:
            raise Mismatch(audited.mismatch)

    def _unconfirmed(self) -> Unconfirmed:
        return Unconfirmed(f"a run diverged on the {self._engine.name} engine, and does not in PyTorch")


def _gradients(state: RunState, backward: Backward) -> Outcome:
    """Of the next step, with its loss and the buffers after it."""
    state.model.zero_grad()
    try:
        outcome = {"loss": backward(state, 0).reshape(())}
        named = state.model.named_parameters()
        outcome |= {f"gradient of `{name}`": each.grad for name, each in named if each.grad is not None}
    finally:
        state.model.zero_grad()
    return outcome | {name: each.detach().clone() for name, each in _buffers(state).items()}


def _buffers(state: RunState) -> Outcome:
    return {f"buffer `{name}`": x for name, x in state.model.named_buffers() if x.layout is torch.strided}


def _updated(state: RunState) -> Outcome:
    """All that an update can change."""
    kept: Outcome = {f"update of `{name}`": each for name, each in state.model.named_parameters()}
    kept |= _buffers(state)
    for name, slot in state.slots.items():
        if state.builtin and state.builtin.keeps_mean:
            kept[f"first moment of `{name}`"] = slot.first
        if state.builtin and state.builtin.rule != "sgd":
            kept[f"second moment of `{name}`"] = slot.second
            kept[f"count of updates of `{name}`"] = torch.tensor(slot.count, device="cpu")
    kept |= state.update.places.outcome() if state.update else {}
    return {name: each.detach().clone() for name, each in kept.items()}


def _difference(found: Outcome, expected: Outcome, allowed: Any, shaken: Callable[[], Outcome | None]) -> Any:
    """The key of what differs, or nothing.

    `shaken` gives PyTorch's outcome from weights that differ by rounding. Where that alone moves a result, an
    engine may be ten times as far off.
    """
    wrong = [name for name in found | expected if name not in found or name not in allowed]
    wrong = wrong or [name for name in expected if not is_close(found[name], expected[name], allowed[name])]
    if wrong and found.keys() == expected.keys() and (moved := shaken()) and moved.keys() == expected.keys():
        slack = {name: 10 * distance(moved[name], expected[name]).nan_to_num(0, 0) for name in wrong}
        wrong = [x for x in wrong if not is_close(found[x], expected[x], allowed.get(x, -1) + slack[x])]
    return wrong[0] if wrong else ""


def _is_exploding(outcome: Outcome) -> bool:
    """A buffer may hold infinity from the start."""
    values = (each for name, each in outcome.items() if not str(name).startswith("buffer"))
    return not all(length(each) < _EXPLODING for each in values)


def _served(state: RunState, lr_factors: np.ndarray) -> np.ndarray:
    """The factors of those steps for which the update is recorded. Only they can be taken back in full."""
    return lr_factors[: len(state.update.table(lr_factors).choices)] if state.update else lr_factors


def _python_restored(state: RunState) -> AbstractContextManager[None]:
    return state.update.places.restored() if state.update else nullcontext()


@torch.no_grad()
def _displace(state: RunState, size: Callable[[Tensor], Tensor]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in state.model.parameters():
        if weight.requires_grad:
            noise = torch.randn(weight.shape, generator=generator, device="cpu")
            weight.data.add_(noise.to(weight) * size(weight))
