"""What one step did to a run's numbers, and whether two engines did the same."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.protocol import Engine
from stagebench.training.state import BuiltinOptimizer, RunState

_LR_FACTOR = 0.75  # not 1, which an engine could ignore
_NOISE = 1e-5  # of the whole gradient's norm: a part that is zero in theory carries the others' rounding
_ROUNDING = 3e-7  # of a weight
_EXPLODING = 1e17  # beyond it squares overflow, and the order of a sum decides what is finite


@dataclass(frozen=True)
class Outcome:
    loss: float
    # By the parameter's name. Under a fused update, the running mean stands for the gradient.
    gradients: dict[str, np.ndarray]
    squares: dict[str, np.ndarray]  # Adam's root mean square
    weights: dict[str, np.ndarray]  # before the step
    updates: dict[str, np.ndarray]
    counts: dict[str, int]
    buffers: dict[str, np.ndarray]

    @property
    def gradient_norm(self) -> float:
        return math.hypot(*map(_norm, self.gradients.values()))

    @property
    def exploding(self) -> bool:
        largest = (np.abs(each).max(initial=0) for each in (*self.gradients.values(), *self.updates.values()))
        return not all(size < _EXPLODING for size in (abs(self.loss), *largest))


def outcome_of(engine: Engine, state: RunState, whole: bool) -> Outcome:
    """Takes the next step, or only its backward pass, and leaves the run changed."""
    named = dict(state.model.named_parameters())
    if not whole:
        loss = engine.backward(state, 0).item()
        gradients = {name: _array(each.grad) for name, each in named.items() if each.grad is not None}
        for parameter in named.values():
            parameter.grad = None
        return Outcome(loss, gradients, {}, {}, {}, {}, _buffers(state))
    assert isinstance(state.optimizer, BuiltinOptimizer)
    slots, before = state.optimizer.slots, {name: _array(each) for name, each in named.items()}
    [loss] = engine.train(state, np.array([_LR_FACTOR])).tolist()
    with np.errstate(all="ignore"):
        updates = {name: _array(each) - before[name] for name, each in named.items()}
        squares = {name: np.sqrt(_array(slot.second)) for name, slot in slots.items()}
    # Without momentum, SGD's update is its gradient.
    keeps_mean = state.optimizer.rule != "sgd" or state.optimizer.momentum
    means = {name: _array(slot.first) if keeps_mean else updates[name] for name, slot in slots.items()}
    counts = {name: slot.count for name, slot in slots.items()}
    return Outcome(loss, means, squares, before, updates, counts, _buffers(state))


@np.errstate(all="ignore")
def difference(
    ours: Outcome, plain: Outcome, tolerance: float, scale: float, shaken: Outcome | None = None
) -> str:
    """Names what differs, or nothing. Every comparison is one that NaN fails.

    `scale` is the norm that the gradient had before it shrank. `shaken` is the plain outcome from weights
    that differ by rounding: where that alone moves a result, an engine may be as far off.
    """
    shaken = shaken or plain

    def close(found: np.ndarray, expected: np.ndarray, moved: np.ndarray, floor: float) -> bool:
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))  # as a buffer may hold infinity
        allowed = tolerance * _norm(np.nan_to_num(expected, posinf=0, neginf=0)) + floor
        return _norm(np.where(same, 0, found - expected)) <= allowed + 10 * _norm(
            np.nan_to_num(moved - expected)
        )

    if not abs(ours.loss - plain.loss) <= tolerance / 10 * abs(plain.loss) + 1e-6 + 10 * abs(
        shaken.loss - plain.loss
    ):
        return "loss"
    noise = _NOISE * max(plain.gradient_norm, scale)
    if ours.gradients.keys() != plain.gradients.keys() or ours.counts != plain.counts:
        return "set of parameters with a gradient"
    for name, expected in plain.gradients.items():
        rounding = _ROUNDING * _norm(plain.weights[name]) if expected is plain.updates.get(name) else 0
        if not close(ours.gradients[name], expected, shaken.gradients[name], noise + rounding):
            return f"gradient of `{name}`"
    for name, expected in plain.squares.items():
        if not close(ours.squares[name], expected, shaken.squares[name], noise):
            return f"optimiser state of `{name}`"
    for name, expected in plain.updates.items():
        # Adam gives rounding noise a full step, so an update is compared where its inputs agree.
        firm = np.ones(expected.shape, bool)
        for found, wanted in ((ours.gradients, plain.gradients), (ours.squares, plain.squares)):
            if name in wanted:
                firm &= np.abs(found[name] - wanted[name]) <= tolerance / 4 * np.abs(wanted[name])
        floor = _ROUNDING * _norm(plain.weights[name])
        if not close(ours.updates[name][firm], expected[firm], expected[firm], floor):
            return f"update of `{name}`"
    for name, expected in plain.buffers.items():
        if not close(ours.buffers[name], expected, shaken.buffers[name], 1e-6):
            return f"buffer `{name}`"
    return ""


def _buffers(state: RunState) -> dict[str, np.ndarray]:
    return {name: _array(each) for name, each in state.model.named_buffers() if each.layout is torch.strided}


def _array(tensor: Tensor) -> np.ndarray:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to_dense().to("cpu", wide, copy=True).numpy().ravel()


def _norm(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(np.abs(array)).sum()))
