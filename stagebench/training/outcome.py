"""What one step did to a run's numbers, and whether two engines did the same."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.protocol import Engine
from stagebench.training.state import BuiltinOptimizer, RunState

LR_FACTOR = 0.75  # not 1, which an engine could ignore
_NOISE = 1e-5  # of the whole gradient's norm: a part that is zero in theory carries the others' rounding
ROUNDING = 3e-7  # of a weight
EXPLODING = 1e17  # beyond it squares overflow, and the order of a sum decides what is finite


@dataclass(frozen=True)
class Outcome:
    loss: float
    # By the parameter's name. Under a fused update, the running mean stands for the gradient.
    gradients: dict[str, np.ndarray]
    squares: dict[str, np.ndarray]  # Adam's root mean square
    roundings: dict[str, float]  # of the weights before the step
    updates: dict[str, np.ndarray]
    counts: dict[str, int]
    buffers: dict[str, np.ndarray]

    @cached_property
    def gradient_norm(self) -> float:
        return math.hypot(*map(norm, self.gradients.values()))

    @cached_property
    def exploding(self) -> bool:
        sizes = abs(self.loss), self.gradient_norm, *map(norm, self.updates.values())
        return not all(size < EXPLODING for size in sizes)


def outcome_of(engine: Engine, state: RunState, whole: bool) -> Outcome:
    """Takes the next step, or only its backward pass, and leaves the run changed."""
    named = dict(state.model.named_parameters())
    if not whole:
        loss = engine.backward(state, 0).item()
        gradients = {name: as_array(each.grad) for name, each in named.items() if each.grad is not None}
        for parameter in named.values():
            parameter.grad = None
        return Outcome(loss, gradients, {}, {}, {}, {}, _buffers(state))
    assert isinstance(state.optimizer, BuiltinOptimizer)
    slots, before = state.optimizer.slots, {name: as_array(each) for name, each in named.items()}
    roundings = {name: ROUNDING * norm(each) for name, each in before.items()}
    [loss] = engine.train(state, np.array([LR_FACTOR])).tolist()
    with np.errstate(all="ignore"):
        updates = {name: np.subtract(_view(named[name]), old, out=old) for name, old in before.items()}
        squares = {name: np.sqrt(_view(slot.second)) for name, slot in slots.items()}
    # Without momentum, SGD's update is its gradient.
    keeps_mean = state.optimizer.keeps_mean
    means = {name: as_array(slot.first) if keeps_mean else updates[name] for name, slot in slots.items()}
    counts = {name: slot.count for name, slot in slots.items()}
    return Outcome(loss, means, squares, roundings, updates, counts, _buffers(state))


@np.errstate(all="ignore")
def difference(
    ours: Outcome, plain: Outcome, tolerance: float, scale: float, shaken: Outcome | None = None
) -> str:
    """Names what differs, or nothing. Every comparison is one that NaN fails.

    `scale` is the norm that the gradient had before it shrank. `shaken` is the plain outcome from weights
    that differ by rounding: where that alone moves a result, an engine may be as far off.
    """
    shaken = shaken or plain

    def agree(field: str, name: str, floor: float) -> bool:
        found, expected, moved = (getattr(each, field)[name] for each in (ours, plain, shaken))
        return close(found, expected, tolerance, floor, moved)

    if not abs(ours.loss - plain.loss) <= tolerance / 10 * abs(plain.loss) + 1e-6 + 10 * abs(
        shaken.loss - plain.loss
    ):
        return "loss"
    noise = _NOISE * max(plain.gradient_norm, scale)
    if ours.gradients.keys() != plain.gradients.keys() or ours.counts != plain.counts:
        return "set of parameters with a gradient"
    for name, expected in plain.gradients.items():
        rounding = plain.roundings[name] if expected is plain.updates.get(name) else 0
        if not agree("gradients", name, noise + rounding):
            return f"gradient of `{name}`"
    for name in plain.squares:
        if not agree("squares", name, noise):
            return f"optimiser state of `{name}`"
    for name, expected in plain.updates.items():
        if close(ours.updates[name], expected, tolerance, plain.roundings[name]):
            continue
        # Adam gives rounding noise a full step, so an update is compared where its inputs agree.
        firm = np.ones(expected.shape, bool)
        for found, wanted in ((ours.gradients, plain.gradients), (ours.squares, plain.squares)):
            if name in wanted:
                firm &= np.abs(found[name] - wanted[name]) <= tolerance / 4 * np.abs(wanted[name])
        if not close(ours.updates[name][firm], expected[firm], tolerance, plain.roundings[name]):
            return f"update of `{name}`"
    for name in plain.buffers:
        if not agree("buffers", name, 1e-6):
            return f"buffer `{name}`"
    return ""


@np.errstate(all="ignore")
def close(
    found: np.ndarray, expected: np.ndarray, tolerance: float, floor: float, moved: np.ndarray | None = None
) -> bool:
    """Within that share of the expected norm, plus the floor, plus ten times the distance to `moved`."""
    if not math.isfinite(error := norm(found - expected)):  # as a buffer may hold infinity
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        error = norm(np.where(same, 0, found - expected))
    if moved is not None and moved is not expected:
        floor += 10 * norm(np.nan_to_num(moved - expected))
    return error <= floor or error <= floor + tolerance * finite_norm(expected)


@np.errstate(all="ignore")
def norm(array: np.ndarray) -> float:
    squares = float(np.vdot(array, array).real)
    if not 1e-25 < squares < math.inf and array.any():  # beyond the range of float32
        squares = np.square(np.abs(array), dtype=np.float64).sum()
    return math.sqrt(squares)


def finite_norm(array: np.ndarray) -> float:
    return size if math.isfinite(size := norm(array)) else norm(array[np.isfinite(array)])


def _buffers(state: RunState) -> dict[str, np.ndarray]:
    return {
        name: as_array(each) for name, each in state.model.named_buffers() if each.layout is torch.strided
    }


def as_array(tensor: Tensor) -> np.ndarray:
    return _view(tensor).copy()


def _view(tensor: Tensor) -> np.ndarray:
    wide = torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.float64)
    return tensor.detach().to_dense().to("cpu", wide).numpy().ravel()
