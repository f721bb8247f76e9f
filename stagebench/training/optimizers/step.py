"""One step in plain PyTorch, around any engine's gradients."""

import functools
import itertools
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from stagebench.training.checks.explosions import exploded
from stagebench.training.checks.mistakes import as_input_error
from stagebench.training.run import BuiltinOptimizer, RunState, Slot, groups_of, stepped_by
from stagebench_kernels.errors import InputError

Backward = Callable[[int], Tensor]  # (which call of this step) -> the loss, with gradients added to `.grad`
Watch = Callable[[list[Tensor]], Callable[[], bool]]  # (tensors) -> whether they have changed since


class OptimizerFailed(InputError):
    member = 0  # which of the run's optimisers


class PlainStep:
    """Zeroes the gradients, computes them, clips them, and lets the optimisers take their step.

    After its block the run is as every engine leaves it, without gradients.
    """

    def __init__(self, state: RunState, backward: Backward) -> None:
        self._state = state
        self._backward = backward
        self._parameters = list(state.model.parameters())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._zero_gradients()

    def __call__(self, factor: float) -> float:
        """Returns the loss before the update. No update is made from a loss that is not finite."""
        with scaled_lr(self._state.own_optimizers, factor):
            return self._step(factor)

    def _step(self, factor: float) -> float:
        state, draws = self._state, itertools.count()

        def gradients() -> Tensor:
            self._zero_gradients()
            with torch.enable_grad():
                loss = self._backward(next(draws))
            clip_gradients(self._parameters, state.clip)
            return loss

        loss = gradients()
        value = loss.item()
        if not math.isfinite(value):
            return value
        if isinstance(state.optimizer, BuiltinOptimizer):
            _update(state.optimizer, factor)
            return value
        assert state.needs is not None
        for member, optimizer in enumerate(state.optimizer):
            closure = (
                [closure_for(optimizer, loss, gradients, _watch)] if state.needs.closures[member] else []
            )
            try:
                optimizer.step(*closure)
            except Exception as error:
                if state.step and exploded(state.model, functools.partial(optimizer.step, *closure)):
                    return math.nan
                raise _failure(error, optimizer, member) from error
        return value

    def _zero_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def clip_gradients(parameters: list[Any], clip: float | None) -> None:
    if clip is not None:
        torch.nn.utils.clip_grad_norm_(parameters, clip)


@torch.no_grad()
def _update(optimizer: BuiltinOptimizer, factor: float) -> None:
    """By torch.optim's functions. Its classes import dynamo, which takes seconds."""
    groups: dict[tuple[float, float], list[Slot]] = {}
    for slot in optimizer.slots.values():
        if slot.parameter.grad is not None:
            groups.setdefault((slot.lr, slot.wd), []).append(slot)
    for (lr, wd), slots in groups.items():
        weights: list[Any] = [slot.parameter for slot in slots]
        tensors: list[Any] = [
            weights,
            [weight.grad.to_dense() for weight in weights],
            [slot.first for slot in slots],
        ]
        # PyTorch raises on a step size that its type cannot hold, where the run should simply explode.
        rate = min(lr * factor, torch.finfo(weights[0].dtype).max * (1 - optimizer.betas[0]) / 2)
        rates: dict[str, Any] = {"lr": rate, "weight_decay": wd, "maximize": False}
        if optimizer.rule == "sgd":
            sgd(*tensors, momentum=optimizer.momentum, dampening=0, nesterov=False, **rates)
        else:
            counts = torch.tensor([slot.count for slot in slots], dtype=torch.float64, device="cpu")
            tensors += [[slot.second for slot in slots], [], list(counts.unbind())]
            rates |= {"beta1": optimizer.betas[0], "beta2": optimizer.betas[1], "eps": optimizer.eps}
            rates |= {"decoupled_weight_decay": optimizer.rule == "adamw", "amsgrad": False}
            adam(*tensors, has_complex=any(map(torch.is_complex, weights)), **rates)  # type: ignore[misc]
        for slot in slots:
            slot.count += 1


def _failure(error: Exception, optimizer: Any, member: int) -> OptimizerFailed:
    found = as_input_error(error, optimizer.step)
    differentiates = any(
        frame.f_code is torch.autograd.grad.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    advice = "; if it differentiates the gradients, give the optimiser the attribute `create_graph = True`"
    failure = OptimizerFailed(found.cause + advice * differentiates, where=found.where)
    failure.member = member
    return failure


@contextmanager
def scaled_lr(optimizers: list[Any], factor: float) -> Iterator[None]:
    groups = {id(group): group for group in groups_of(*optimizers)} if factor != 1 else {}
    scaled = [(group, group["lr"], group["lr"] * factor) for group in groups.values()]
    for group, _, lr in scaled:
        group["lr"] = lr
    try:
        yield
    finally:
        for group, base, lr in scaled:
            # An optimiser that adapts its own rate keeps the adaptation.
            group["lr"] = base if group["lr"] is lr or not factor else group["lr"] / factor


def _watch(parameters: list[Tensor]) -> Callable[[], bool]:
    start = [each.detach().clone() for each in parameters]
    return lambda: not all(map(torch.equal, parameters, start))


def closure_for(
    optimizer: Any, loss: Tensor, gradients: Callable[[], Tensor], watch: Watch
) -> Callable[[], Tensor]:
    """Some optimisers expect gradients before their step, and others ask for them with a first call.

    Both kinds get one evaluation at the starting point: a first call made there is answered from memory.
    """
    parameters = stepped_by(optimizer)
    start, moved = (
        [each.grad if each.grad is None else each.grad.clone() for each in parameters],
        watch(parameters),
    )

    def closure() -> Tensor:
        saved, start[:] = start[:], []
        if not saved or moved():
            return gradients()
        for parameter, gradient in zip(parameters, saved, strict=True):
            parameter.grad = gradient
        return loss

    return closure


def plain_steps(
    state: RunState, backward: Callable[[RunState, int], Tensor], lr_factors: np.ndarray
) -> float:
    """With the schedulers and the hook, and with no account kept. Returns the last loss."""
    with PlainStep(state, functools.partial(backward, state)) as step:
        for factor in lr_factors.tolist():
            if not math.isfinite(loss := step(factor)):
                break
            state.step += 1
            state.after_update()
    return loss
