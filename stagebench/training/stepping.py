"""One step in plain PyTorch: the eager engine, and any engine's gradients under the user's own optimiser."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stagebench.training.mistakes import reported
from stagebench.training.recipe import parameters_of
from stagebench.training.state import BuiltinOptimizer, RunState

Backward = Callable[[int], Tensor]  # (which call of this step) -> the loss, with gradients added to `.grad`


class PlainStep:
    """Zeroes the gradients, computes them, clips them, and lets torch.optim optimisers take their step."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.parameters = list(state.model.parameters())
        builtin = isinstance(state.optimizer, BuiltinOptimizer)
        self.optimizers: list[Any] = [_torch_optimizer(state)] if builtin else state.optimizer  # type: ignore[assignment]
        self.takes_closure = [not builtin and _takes_closure(optimizer) for optimizer in self.optimizers]

    def __call__(self, factor: float, backward: Backward) -> float:
        """Returns the loss before the update. No update is made from a loss that is not finite."""
        draws = itertools.count()

        def gradients() -> Tensor:
            for parameter in self.parameters:
                parameter.grad = None
            with torch.enable_grad():
                loss = backward(next(draws))
            if self.state.clip is not None:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.state.clip)
            return loss

        loss = gradients()
        value = loss.item()
        if math.isfinite(value):
            for optimizer, takes_closure in zip(self.optimizers, self.takes_closure, strict=True):
                with _scaled_lr(optimizer, factor), reported(optimizer.step):
                    optimizer.step(
                        _closure(optimizer, loss, gradients)
                    ) if takes_closure else optimizer.step()
        return value

    def finish(self) -> None:
        """Leaves the run's state as every engine does: counts up to date, and no gradients."""
        for parameter in self.parameters:
            parameter.grad = None
        if isinstance(self.state.optimizer, BuiltinOptimizer):
            for slot in self.state.optimizer.slots.values():
                slot.count = int(self.optimizers[0].state[slot.parameter].get("step", slot.count))


def _torch_optimizer(state: RunState) -> Any:
    """The torch.optim optimiser that works on the built-in one's moments in place."""
    builtin = state.optimizer
    assert isinstance(builtin, BuiltinOptimizer)
    members: dict[tuple[float, float], list[Tensor]] = {}
    for slot in builtin.slots.values():
        members.setdefault((slot.lr, slot.wd), []).append(slot.parameter)
    groups = [{"params": params, "lr": lr, "weight_decay": wd} for (lr, wd), params in members.items()]
    optimizer: Any
    if builtin.rule == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=builtin.momentum)
    else:
        adam = torch.optim.AdamW if builtin.rule == "adamw" else torch.optim.Adam
        optimizer = adam(groups, betas=builtin.betas, eps=builtin.eps)
    for slot in builtin.slots.values():
        adam_state = {
            "step": torch.tensor(float(slot.count)),
            "exp_avg": slot.first,
            "exp_avg_sq": slot.second,
        }
        optimizer.state[slot.parameter] = (
            {"momentum_buffer": slot.first} if builtin.rule == "sgd" else adam_state
        )
    return optimizer


def _takes_closure(optimizer: Any) -> bool:
    return any(parameter.name == "closure" for parameter in parameters_of(optimizer.step))


@contextmanager
def _scaled_lr(optimizer: Any, factor: float) -> Iterator[None]:
    scaled = [(group, group["lr"], group["lr"] * factor) for group in optimizer.param_groups if factor != 1]
    for group, _, lr in scaled:
        group["lr"] = lr
    yield
    for group, base, lr in scaled:
        # An optimiser that adapts its own rate keeps the adaptation.
        group["lr"] = base if group["lr"] is lr or not factor else group["lr"] / factor


def _closure(optimizer: Any, loss: Tensor, gradients: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Some optimisers expect gradients before their step, and others ask for them with a first call.

    Both kinds get one evaluation at the starting point: a first call made there is answered from memory.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    start = [
        (each.detach().clone(), each.grad if each.grad is None else each.grad.clone()) for each in parameters
    ]

    def closure() -> Tensor:
        saved, start[:] = start[:], []
        if not saved or not all(
            torch.equal(each, value) for each, (value, _) in zip(parameters, saved, strict=True)
        ):
            return gradients()
        for parameter, (_, gradient) in zip(parameters, saved, strict=True):
            parameter.grad = gradient
        return loss

    return closure
