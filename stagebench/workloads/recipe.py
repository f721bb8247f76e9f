"""The baseline that the ladder and the standard suite share: AdamW, with warm-up and decay to zero."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stagebench.grids import Range
from stagebench.study import Arm
from stagebench_kernels.errors import InputError

WARM_UP = 0.2  # of the steps
_DECAYS = Range(1e-4, 1)
# These add the decay to the gradient, where it must be far smaller.
_COUPLED, _COUPLED_DECAYS = ("adam", "sgd", torch.optim.Adam, torch.optim.SGD), Range(1e-7, 0.01)


def warm_up_and_decay(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps), 1.0)


ADAMW = Arm("AdamW", optimizer="adamw", schedule=warm_up_and_decay)


def weight_decays(arm: Arm, baseline: Arm) -> dict[str, Any]:
    """For the arm's grid: the baseline's weight decays, by default a range, if its optimiser takes one."""
    optimizer = arm.optimizer or baseline.optimizer or "adam"
    keyword = "weight_decay" if isinstance(optimizer, type) else "wd"
    if {"wd", "weight_decay"} & arm.grid.keys() or not (
        isinstance(optimizer, str) or names(optimizer, keyword)
    ):
        return {}
    default = _COUPLED_DECAYS if optimizer in _COUPLED else _DECAYS
    return {"wd": baseline.grid.get("wd", baseline.grid.get("weight_decay", default))}


def names(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def checked_ideas(baseline: Arm, idea: Arm | Sequence[Arm]) -> list[Arm]:
    for arm in (baseline, *(ideas := listed(idea))):
        if not isinstance(arm, Arm):
            raise InputError(f"the baseline and the ideas must each be an Arm, not {arm!r}")
    return ideas


def listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | range) else [given]
