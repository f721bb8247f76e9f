"""Builds a run's optimiser."""

import numbers
from collections.abc import Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stagebench.training.checks.mistakes import reported
from stagebench.training.optimizers.returned import inner, nested, sorted_out
from stagebench.training.recipe import Recipe, call_with, check_rate, keyword_names, parameters_of
from stagebench.training.run import BuiltinOptimizer, RunState, Schedulers, Slot, stepped_by
from stagebench.user_code import LIBRARY, origin
from stagebench_kernels.errors import InputError

Optimizer = BuiltinOptimizer | list[Any]

DEFAULT_LR = 1e-3
_STOCK: dict[str, Any] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_DEFAULT_WD = {"adam": 0.0, "adamw": 0.01, "sgd": 0.0}  # as in torch.optim


class Built(NamedTuple):
    optimizer: Optimizer
    schedulers: Schedulers | None = None
    own_lr: float | None = None  # the optimiser's default, where the grid's rate has replaced it


def build_optimizer(recipe: Recipe, state: RunState, offered: Mapping[str, Any]) -> Built:
    if isinstance(recipe.optimizer, str):
        builtin = _builtin(recipe.optimizer, recipe, state.model, offered)
        return Built([_as_stock(builtin)] if _globally_hooked() else builtin)
    with reported(recipe.optimizer):
        return _own(recipe, state, offered)


def _globally_hooked() -> bool:
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def _as_stock(builtin: BuiltinOptimizer) -> torch.optim.Optimizer:
    members: dict[tuple[float, float], list[Tensor]] = {}
    for slot in builtin.slots.values():
        members.setdefault((slot.lr, slot.wd), []).append(slot.parameter)
    groups = [{"params": params, "lr": lr, "weight_decay": wd} for (lr, wd), params in members.items()]
    settings = (
        {"momentum": builtin.momentum}
        if builtin.rule == "sgd"
        else {"betas": builtin.betas, "eps": builtin.eps}
    )
    return _STOCK[builtin.rule](groups, **settings)


def _builtin(rule: str, recipe: Recipe, model: nn.Module, offered: Mapping[str, Any]) -> BuiltinOptimizer:
    optimizer = BuiltinOptimizer(rule)
    if rule == "sgd":
        optimizer.momentum = check_rate("momentum", offered.get("momentum", optimizer.momentum))
    else:
        optimizer.eps = check_rate("eps", offered.get("eps", optimizer.eps))
        betas = offered.get("betas", optimizer.betas)
        if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise InputError(f"betas must be a pair in [0, 1), as in betas=[(0.9, 0.99)], not {betas!r}")
        optimizer.betas = _with_beta2((float(betas[0]), float(betas[1])), offered)
    default = (float(offered.get("lr", DEFAULT_LR)), float(offered.get("wd", _DEFAULT_WD[rule])))
    rates = {}
    if (groups := recipe.groups) is not None:
        with reported(groups):
            rates = _group_rates(call_with(groups, offered, model), model, default)
    for name, parameter in model.named_parameters():
        may_thaw = recipe.after_step is not None and parameter.is_floating_point()
        if parameter.requires_grad or may_thaw:
            optimizer.slots[name] = _slot(parameter, *rates.get(id(parameter), default))
    return optimizer


def _with_beta2(betas: Any, offered: Mapping[str, Any]) -> Any:
    """`beta2` is a key of its own, since a range cannot hold pairs."""
    if "beta2" not in offered:
        return betas
    if not isinstance(beta2 := offered["beta2"], numbers.Real) or not 0 <= float(beta2) < 1:
        raise InputError(f"beta2 must be a number in [0, 1), not {beta2!r}")
    if not isinstance(betas, tuple | list):
        raise InputError("beta2 replaces the second of an optimiser's betas, but these have no default")
    return (betas[0], float(beta2), *betas[2:])


def _slot(parameter: nn.Parameter, lr: float, wd: float) -> Slot:
    return Slot(parameter, lr, wd, parameter.new_zeros(parameter.shape), parameter.new_zeros(parameter.shape))


def _group_rates(
    groups: Any, model: nn.Module, default: tuple[float, float]
) -> dict[int, tuple[float, float]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    rates = {}
    for group in [groups] if isinstance(groups, Mapping) else groups:
        if not isinstance(group, Mapping) or not {"params"} <= set(group) <= {"params", "lr", "wd"}:
            given = list(group) if isinstance(group, Mapping) else type(group).__name__
            raise InputError(f"a group is a dict with 'params' and optionally 'lr' and 'wd', not {given}")
        rate = (check_rate("lr", group.get("lr", default[0])), check_rate("wd", group.get("wd", default[1])))
        for parameter in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            if id(parameter) not in names:
                raise InputError("a group holds something that is not one of the model's parameters")
            if id(parameter) in rates:
                raise InputError(f"the parameter {names[id(parameter)]} is in two groups")
            rates[id(parameter)] = rate
    return rates


def _own(recipe: Recipe, state: RunState, offered: Mapping[str, Any]) -> Built:
    make: Any = recipe.optimizer
    model = state.model
    defaults = {each.name: each.default for each in parameters_of(make)}
    unnamed = {
        key: offered[key] for key in ("lr", "wd") if key in offered and key not in keyword_names(make, 1)
    }
    own_lr = None
    if isinstance(make, type) and issubclass(make, torch.optim.Optimizer):
        renamed = {"weight_decay": offered["wd"]} if "wd" in offered else {}
        if "beta2" in offered and "betas" in defaults:
            renamed["betas"] = _with_beta2(offered.get("betas", defaults["betas"]), offered)
        made = call_with(make, {**offered, **renamed}, model.parameters())
        own_lr = defaults.get("lr") if "lr" in offered else None
    else:
        budget = {"steps": state.steps, "epochs": state.epochs}
        # With a default, the name means something else, such as the iterations of Muon.
        budget = {key: value for key, value in budget.items() if defaults.get(key) in (None, Parameter.empty)}
        made = call_with(make, {**budget, **offered}, model)
    optimizers, schedulers = sorted_out(made, model, state.order.steps_per_epoch)
    if {id(p) for p in stepped_by(*optimizers) if p.requires_grad} - set(map(id, model.parameters())):
        raise InputError("the optimizer holds a parameter that is not the model's; make it part of the model")
    for key, value in unnamed.items():
        option = "weight_decay" if key == "wd" else key
        groups = optimizers[0].param_groups
        # Where groups differ, nothing tells which of them meant to follow the grid.
        # And a scheduler has already copied the rate.
        scheduled = key == "lr" and (schedulers or (recipe.intervenes and scheduled_rates(optimizers)))
        if (
            scheduled
            or len(optimizers) > 1
            or any(option not in each or each[option] != groups[0][option] for each in groups)
        ):
            raise InputError(
                f"the grid has {key!r}, so the optimizer function must name it and say where it goes"
            )
        own_lr = groups[0]["lr"] if key == "lr" else own_lr
        for group in groups:
            group[option] = value
    return Built(optimizers, schedulers, float(own_lr) if isinstance(own_lr, numbers.Real) else None)


def as_builtin(optimizers: list[Any], model: nn.Module) -> BuiltinOptimizer | None:
    """An untouched Adam, AdamW or SGD as the built-in one, which the fast engines fuse into their step.

    The two share the state that the first has so far.
    """
    stock = optimizers[0]
    rule = next((name for name, cls in _STOCK.items() if type(stock) is cls), None)
    hooked = rule and (stock._optimizer_step_pre_hooks or stock._optimizer_step_post_hooks)
    if rule is None or len(optimizers) > 1 or hooked or _globally_hooked() or _is_patched(stock):
        return None
    first = stock.param_groups[0]
    if rule != "sgd":  # the two classes differ only in this setting
        rule = "adamw" if first["decoupled_weight_decay"] else "adam"
    optimizer = BuiltinOptimizer(rule)
    optimizer.betas = tuple(first.get("betas", optimizer.betas))
    optimizer.eps, optimizer.momentum = first.get("eps", optimizer.eps), first.get("momentum", 0.0)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for group in stock.param_groups:
        shared = all(
            group.get(k) == first.get(k) for k in ("betas", "eps", "momentum", "decoupled_weight_decay")
        )
        variant = any(group.get(key) for key in ("amsgrad", "nesterov", "dampening", "maximize"))
        plain = all(
            isinstance(value, numbers.Real)
            for value in (group["lr"], group["weight_decay"], *optimizer.betas)
        )
        if not shared or variant or not plain or any(id(each) not in names for each in group["params"]):
            return None
        for each in group["params"]:
            if names[id(each)] in optimizer.slots:  # listed twice, and so updated twice
                return None
            state = stock.state.get(each, {})
            kept = [state.get("exp_avg", state.get("momentum_buffer")), state.get("exp_avg_sq")]
            first_moment, second_moment = (each.new_zeros(each.shape) if x is None else x for x in kept)
            count = state.get("step", torch.zeros((), dtype=torch.float32, device="cpu"))
            if not (isinstance(count, Tensor) and count.is_cpu) or not _are_dense(
                first_moment, second_moment
            ):
                return None
            rates = float(group["lr"]), float(group["weight_decay"])
            optimizer.slots[names[id(each)]] = Slot(each, *rates, first_moment, second_moment, count.numpy())
    # Clipping covers all of the model's gradients, and the fused step sees only those in its slots.
    complete = all(name in optimizer.slots for name, each in model.named_parameters() if each.requires_grad)
    return optimizer if complete else None


def _are_dense(*moments: Tensor) -> bool:
    return all(each.layout is torch.strided and each.is_contiguous() for each in moments)


def _is_patched(stock: Any) -> bool:
    layers = [stock.step]
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    files = [getattr(getattr(layer, "__code__", None), "co_filename", "<unknown>") for layer in layers]
    is_wrapped = "step" in vars(stock) and not hasattr(stock.step, "_wrapped_by_lr_sched")
    return is_wrapped or any(origin(file) != LIBRARY for file in files)


def set_mode(optimizer: Optimizer, mode: str) -> None:
    """Calls `train` or `eval` where an optimiser has both: it trains other weights than it puts forward."""
    for each in optimizer if isinstance(optimizer, list) else ():
        if all(callable(getattr(each, name, None)) for name in ("train", "eval")):
            with reported(getattr(each, mode)):
                getattr(each, mode)()
        else:
            set_mode(inner(each), mode)


def scheduled_rates(optimizer: Optimizer) -> list[float]:
    """The rates of the groups that a learning-rate scheduler has left its mark on."""
    # Some optimisers set `initial_lr` themselves, but PyTorch's do not.
    marked = [
        each
        for each in nested(optimizer)
        if "step" in vars(each) or type(each).__module__.startswith("torch.")
    ]
    return [float(group["lr"]) for each in marked for group in each.param_groups if "initial_lr" in group]
