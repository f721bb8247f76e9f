"""Picks the fastest engine that is right for a run's step, and says why a faster one is not."""

import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from stagebench.training import streams
from stagebench.training.fingerprint import outline
from stagebench.training.guard import Snapshot, Trial, undone
from stagebench.training.inspection import StepProfile, inspect_forward
from stagebench.training.state import RunState
from stagebench_kernels.errors import InputError, Unsupported
from stagebench_kernels.source import definition_line, failing_line, is_users_line

FASTEST_FIRST = ("native", "vmap", "eager")
_TRIAL_SEED = 0x5EED_7A1A
_MOST_REMEMBERED = 256

Profiles = dict[Hashable, StepProfile]  # what the trial of each kind of step showed


@dataclass(frozen=True)
class Admitted:
    engine: str
    snapshot: Snapshot | None = None  # the Python state that the engine's step stands for
    parts: tuple[Any, ...] = ()  # the run's model, loss and optimiser at that time

    def stands_for(self, state: RunState) -> bool:
        """Whether a fast engine's step is still the one that the user's code would take."""
        if self.snapshot is None or not all(map(operator.is_, self.parts, _parts(state))):
            return False
        if self.snapshot.change() or _parameter_hook(self.snapshot):
            return False
        return self.engine != "native" or not engine_module("native").is_stale(state)


def _parts(state: RunState) -> tuple[Any, ...]:
    return state.model, state.loss, state.optimizer


class Admission:
    def __init__(
        self,
        engine: str,
        device: torch.device,
        announce: Callable[[str], None],
        model_line: str = "",
        profiles: Profiles | None = None,
    ) -> None:
        self.engine = engine
        self._model_line = model_line
        self._device = device
        self.announce = announce
        self._profiles = {} if profiles is None else profiles
        self._stackable: dict[Hashable, Any] = {}

    def candidates(self, stepwise: bool) -> tuple[str, ...]:
        if self.engine != "compiled":
            return (self.engine,)
        # With Python between the steps, building a stack for each costs more than it saves.
        ruled_out = {"native": self._device.type != "cpu", "vmap": stepwise}
        return tuple(engine for engine in FASTEST_FIRST if not ruled_out.get(engine))

    def admit(self, state: RunState, stepwise: bool, check: Callable[[StepProfile], None]) -> Admitted:
        """`check` sees the step's profile before a fast engine spends any work on it."""
        candidates = self.candidates(stepwise)
        if candidates == ("eager",):
            if self.engine == "compiled":
                self.announce("training on eager: an after_step or an optimiser of your own is not stacked")
            return Admitted("eager")
        snapshot, where = Snapshot(state), definition_line(state.loss.function)
        if snapshot.reach.opaque:
            reason = f"the step can reach {snapshot.reach.opaque}, whose state cannot be checked"
            return self.refuse(Unsupported(reason, where))
        if hook := _module_hook(snapshot) or _parameter_hook(snapshot):
            return self.refuse(Unsupported("the model has a backward hook", definition_line(hook)))
        if name := snapshot.array_on_weights():
            return self.refuse(Unsupported(f"the NumPy array `{name}` shares a weight's memory", where))
        shape = outline(state, snapshot)
        profile = self._profile(state, snapshot, shape)
        check(profile)
        if profile.obstacle is not None:
            return self.refuse(profile.obstacle)
        refusals: dict[str, Unsupported] = {}
        for engine in candidates:
            try:
                if engine == "native":
                    self._admit_native(state, snapshot)
                elif engine == "vmap":
                    engine_module("vmap").admit(state, snapshot, shape, self._stackable)
            except Unsupported as refusal:
                refusals[engine] = self._at_users_line(refusal)
                continue
            if refusals:
                self.announce(
                    f"training on {engine}: " + "; ".join(f"not {e}: {r}" for e, r in refusals.items())
                )
            return Admitted("eager") if engine == "eager" else Admitted(engine, snapshot, _parts(state))
        return self.refuse(refusals[self.engine])

    def refuse(self, refusal: Unsupported) -> Admitted:
        """For a step that neither fast engine can take."""
        refusal = self._at_users_line(refusal)
        if self.engine != "compiled":
            message = f"the {self.engine} engine cannot run this: {refusal}; 'compiled' picks one that can"
            raise InputError(message) from refusal
        self.announce(f"training on eager: not native or vmap: {refusal}")
        return Admitted("eager")

    def _at_users_line(self, refusal: Unsupported) -> Unsupported:
        """A stock model under a ready-made loss runs no line of the user's, so its definition stands in."""
        if is_users_line(refusal.where) or not is_users_line(self._model_line):
            return refusal
        return Unsupported(refusal.reason, self._model_line)

    def _admit_native(self, state: RunState, snapshot: Snapshot) -> None:
        trial = Trial(snapshot, self._device)
        try:
            engine_module("native").admit(state)
        except Unsupported:
            trial.undo()
            raise
        if effect := trial.effect():
            trial.undo()
            raise Unsupported(effect, definition_line(state.loss.function))

    def _profile(self, state: RunState, snapshot: Snapshot, shape: Hashable) -> StepProfile:
        key = (shape, state.order.rows, state.order.batch_size)
        profile = self._profiles.get(key)
        if profile is None:
            if len(self._profiles) >= _MOST_REMEMBERED:
                self._profiles.clear()
            steps = state.order.one_of_each_size(state.step)
            found = [_dry_step(state, step, snapshot, self._device) for step in steps]
            profile = self._profiles[key] = replace(
                found[0], obstacle=found[0].obstacle or found[-1].obstacle
            )
        return profile


def engine_module(name: str) -> Any:
    """Each engine is imported when it is first needed."""
    return import_module(f".engines.{name}", __package__)


def _dry_step(state: RunState, step: int, snapshot: Snapshot, device: torch.device) -> StepProfile:
    """A real step without its update. It reports mistakes, and finds what only eager gets right."""
    trained = [parameter for parameter in snapshot.parameters.values() if parameter.requires_grad]
    where = definition_line(state.loss.function)

    def reseed() -> None:
        for generator in streams.torch_generators(device):
            generator.manual_seed(_TRIAL_SEED)

    def backward(loss: Tensor) -> None:
        torch.autograd.grad(loss, trained, allow_unused=True)

    def find_obstacle(loss: Tensor, trial: Trial) -> Unsupported | None:
        try:
            backward(loss)
        except Exception as error:  # the eager engine will cope with it, or report it
            return Unsupported(
                f"a trial of its backward pass raised {type(error).__name__}", failing_line(error) or where
            )
        if effect := trial.effect():
            return Unsupported(
                effect, trial.locate(lambda: backward(state.compute_loss(state.batch(step)))) or where
            )
        trial.undo()
        reseed()
        again = state.compute_loss(state.batch(step))
        if not torch.allclose(again, loss, rtol=1e-6 if loss.is_cpu else 1e-4, atol=0, equal_nan=True):
            return Unsupported("the loss differs between two calls on the same batch and seed", where)
        return None

    gradients = [parameter.grad for parameter in trained]
    with undone(snapshot, device) as trial:
        reseed()
        loss, profile = inspect_forward(state, state.batch(step))
        obstacle = profile.obstacle or find_obstacle(loss, trial)
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.grad = gradient
    return replace(profile, obstacle=obstacle)


def _module_hook(snapshot: Snapshot) -> Any:
    return _first(table for m in snapshot.modules for table in (m._backward_hooks, m._backward_pre_hooks))


def _parameter_hook(snapshot: Snapshot) -> Any:
    parameters = snapshot.parameters.values()
    return _first(table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))


def _first(tables: Iterable[Any]) -> Any:
    return next((hook for table in tables if table for hook in table.values()), None)
