"""The baseline that the ladder and the standard suite share: AdamW, with warm-up and decay to zero."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from stagebench.grids import Range
from stagebench.study import Arm
from stagebench.tracks.track import Splits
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


def with_own_rates(arm: Arm, model: Callable[..., Any], data: Splits) -> Arm:
    """An optimiser that comes with a scheduler gets no schedule on top of it."""
    if arm.schedule is not None or not callable(arm.optimizer) or isinstance(arm.optimizer, type):
        return arm
    # A mistake in either function is left to the study's checks, which name it.
    with torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
        built = model(**first_keywords(model, arm, data))
        if _has_scheduler(arm.optimizer(built, **first_keywords(arm.optimizer, arm, data))):
            return replace(arm, schedule=False)
    return arm


def _has_scheduler(made: Any) -> bool:
    if isinstance(made, dict | list | tuple):
        return any(map(_has_scheduler, made.values() if isinstance(made, dict) else made))
    return hasattr(made, "optimizer") and not hasattr(made, "param_groups")


def first_keywords(function: Callable[..., Any], arm: Arm, data: Splits) -> dict[str, Any]:
    """Enough to call one of the arm's functions outside a run."""
    first = {key: each.at(0.5) if isinstance(each, Range) else each[0] for key, each in arm.grid.items()}
    offered = {"lr": 0.01, "steps": 100, "epochs": 1, **first, "data": data.for_training(), "seed": 0}
    return {key: value for key, value in offered.items() if names(function, key)}


def names(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def checked_ideas(baseline: Arm, idea: Arm | Sequence[Arm]) -> list[Arm]:
    for arm in (baseline, *(ideas := listed(idea))):
        if not isinstance(arm, Arm):
            raise InputError(f"the baseline and the ideas must each be an Arm, not {arm!r}")
    return ideas


def listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | range) else [given]
