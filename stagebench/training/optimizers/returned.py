"""Finds the optimisers and the schedulers in what the user's optimiser function has returned."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stagebench.training.recipe import check_count, parameters_of
from stagebench.training.run import Schedulers
from stagebench_kernels.errors import InputError

# The dicts of `configure_optimizers`, whose schedulers go by the epoch unless they say otherwise.
_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler", "monitor")
_SCHEDULER_KEYS = ("scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau")


def sorted_out(made: Any, model: nn.Module, steps_per_epoch: int) -> tuple[list[Any], Schedulers | None]:
    parts = [each for part in _listed(made) for each in _listed(part)]
    two_lists = len(_listed(made)) == 2 and isinstance(_listed(made)[0], list | tuple)
    interval = "epoch" if two_lists and hasattr(model, "configure_optimizers") else "step"
    if parts and isinstance(parts[-1], str):
        interval = parts.pop()
    optimizers, configs = [], []
    for part in parts:
        if isinstance(part, Mapping) and "scheduler" not in part:
            optimizers.append(_checked(part, _OPTIMIZER_KEYS)["optimizer"])
            if (given := part.get("lr_scheduler")) is not None:
                configs.append(given if isinstance(given, Mapping) else {"scheduler": given})
        elif isinstance(part, Mapping):
            configs.append(part)
        elif hasattr(part, "param_groups"):
            optimizers.append(part)
        else:
            configs.append({"scheduler": part, "interval": interval})
    schedulers = [_checked(config, _SCHEDULER_KEYS)["scheduler"] for config in configs]
    if not (
        optimizers
        and all(hasattr(each, "param_groups") and hasattr(each, "step") for each in optimizers)
        and all(hasattr(each, "optimizer") and hasattr(each, "step") for each in schedulers)
    ):
        raise InputError(
            "optimizer must return a torch.optim.Optimizer or several, and may add their schedulers, "
            f"not {', '.join(type(each).__name__ for each in optimizers + schedulers) or 'nothing'}"
        )
    for each in schedulers:
        _check_scheduler(each, optimizers)
    intervals = [_steps_between(config, steps_per_epoch) for config in configs]
    return optimizers, Schedulers(schedulers, intervals) if schedulers else None


def _checked(config: Mapping[str, Any], keys: tuple[str, ...]) -> Mapping[str, Any]:
    if keys[0] not in config or not config.keys() <= set(keys):
        raise InputError(
            f"a dict from the optimizer function has {keys[0]!r}, and may have "
            f"{', '.join(map(repr, keys[1:]))}, but this one has {list(config)}"
        )
    return config


def _steps_between(config: Mapping[str, Any], steps_per_epoch: int) -> int:
    interval, frequency = config.get("interval", "epoch"), config.get("frequency", 1)
    if interval not in ("step", "epoch"):
        raise InputError(f"a scheduler is stepped after each 'step' or 'epoch', not {interval!r}")
    check_count("a scheduler's frequency", frequency)
    if interval == "step" and steps_per_epoch % frequency:
        raise InputError(
            f"a scheduler's frequency counts from the start of each epoch, so it must divide an epoch's "
            f"{steps_per_epoch} steps, which {frequency} does not"
        )
    return frequency * (steps_per_epoch if interval == "epoch" else 1)


def _check_scheduler(scheduler: Any, optimizers: list[Any]) -> None:
    name = type(scheduler).__name__
    if not any(scheduler.optimizer is own for own in nested(optimizers)):
        raise InputError(f"the {name} schedules an optimiser that is not returned with it")
    parameters = parameters_of(scheduler.step)
    if needed := [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]:
        raise InputError(
            f"{name}.step needs `{needed[0]}`, which only you can give it: keep it as `model.scheduler`, "
            "return the optimiser alone, and step it in a `procedure`, between calls of `run.train(epochs=1)`"
        )


def _listed(item: Any) -> list[Any]:
    return list(item) if isinstance(item, tuple | list) else [item]


def nested(optimizer: Any) -> Iterator[Any]:
    for each in optimizer if isinstance(optimizer, list) else ():
        yield each
        yield from nested(inner(each))


def inner(wrapper: Any) -> list[Any]:
    return [value for value in vars(wrapper).values() if isinstance(value, torch.optim.Optimizer)]
