"""A real step without its update, taken back. It reports mistakes, and finds what only eager gets right."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stagebench.training import streams
from stagebench.training.conditions import Departure, Following
from stagebench.training.engines.protocol import Examined
from stagebench.training.guard.code import Seen
from stagebench.training.guard.outline import outline
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.trial import Trial
from stagebench.training.inspection import StepProfile, inspect_forward
from stagebench.training.state import RunState
from stagebench.user_code import failing_line
from stagebench_kernels.errors import Unsupported

_TRIAL_SEED = 0x5EED_7A1A
_KINDS_OF_CODE = 4
_PROFILES = 256


class Unsettled(Unsupported):
    """The step changes Python state. A cache does so only once."""

    on_short_batch = False


class Trials:
    """Remembers the code that each trial ran. Where all that this code can name is alike, it runs alike."""

    def __init__(self) -> None:
        self._known: list[tuple[Seen, dict[Hashable, Any]]] = []  # the latest used first

    def examine(self, state: RunState) -> Examined:
        """Raises Unwatchable."""
        for index, (seen, profiles) in enumerate(self._known):
            snapshot = Snapshot(state, seen)
            if not snapshot.reach.opaque and (key := outline(state, snapshot)) in profiles:
                found = Examined(snapshot, key, *profiles[key])
                if _keeps_to(found, state):
                    self._known.insert(0, self._known.pop(index))
                    return found
        profile = _try_steps(state, seen := Seen())
        same = next((each for each in self._known if each[0].codes.keys() == seen.codes.keys()), (seen, {}))
        self._known = [same, *(each for each in self._known if each is not same)][:_KINDS_OF_CODE]
        seen, profiles = same
        if len(profiles) >= _PROFILES:
            profiles.clear()
        snapshot = Snapshot(state, seen)
        profiles[key := outline(state, snapshot)] = profile, {}
        return Examined(snapshot, key, *profiles[key])


def _keeps_to(examined: Examined, state: RunState) -> bool:
    """Whether this run's conditions have the answers of the one that was tried. Changes nothing."""
    answers = examined.profile.answers
    if not any(answers.values()) or examined.profile.obstacle:
        return True
    try:
        for step in state.order.one_of_each_size(state.step):
            with Trial(examined.snapshot, state.device, values=True):
                _reseed(state)
                batch = state.batch(step)
                with Following(answers[len(batch[0])]):
                    state.compute_loss(batch)
    except (Departure, Exception):  # a trial of its own reports the error
        return False
    return True


def _reseed(state: RunState) -> None:
    for generator in streams.torch_generators(state.device):
        generator.manual_seed(_TRIAL_SEED)


def _try_steps(state: RunState, seen: Seen) -> StepProfile:
    """The full batch's profile, with the obstacle of either size."""
    full, *short = (_try_step(state, step, seen) for step in state.order.one_of_each_size(state.step))
    late = short[0].obstacle if short else None
    if isinstance(late, Unsettled):
        late.on_short_batch = True
    return replace(
        full, obstacle=full.obstacle or late, answers=full.answers | (short[0].answers if short else {})
    )


def _try_step(state: RunState, step: int, seen: Seen) -> StepProfile:
    parameters = list(state.model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    where = state.loss.where

    def backward(loss: Tensor) -> None:
        torch.autograd.grad(loss, trained, allow_unused=True)

    def find_obstacle(loss: Tensor, trial: Trial) -> Unsupported | None:
        try:
            with trial.watching():
                backward(loss)
        except Exception as error:  # the eager engine will cope with it, or report it
            reason = f"a trial of its backward pass raised {type(error).__name__}"
            return Unsupported(reason, failing_line(error) or where)
        if effect := trial.effect():
            return Unsettled(
                effect, trial.locate(lambda: backward(state.compute_loss(state.batch(step)))) or where
            )
        trial.undo()
        _reseed(state)
        again = state.compute_loss(state.batch(step))
        if not torch.allclose(again, loss, rtol=1e-6 if loss.is_cpu else 1e-4, atol=0, equal_nan=True):
            return Unsupported("the loss differs between two calls on the same batch and seed", where)
        return None

    gradients = [parameter.grad for parameter in parameters]
    try:
        with Trial.of(state, seen) as trial:
            _reseed(state)
            loss, profile = inspect_forward(state, state.batch(step), trial.watching)
            return replace(profile, obstacle=profile.obstacle or find_obstacle(loss, trial))
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
