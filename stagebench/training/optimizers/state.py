"""Carries an optimiser's progress over to a fork, to other settings or to another model."""

import contextlib
import copy
import itertools
import numbers
import operator
import types
import weakref
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.training.guard.objects import attributes_of
from stagebench.training.optimizers.build import Optimizer, nested
from stagebench.training.run import BuiltinOptimizer, stepped_by
from stagebench_kernels.errors import InputError

Origins = dict[int, tuple[nn.Parameter, Any]]  # id of a new parameter -> the old one, and an index into it
Settings = list[list[dict[str, Any]]]  # by optimiser: the plain values in its attributes, then in each group

_REBUILT = ("params", "param_groups", "state", "defaults", "step")


def is_current(optimizer: Optimizer, model: nn.Module) -> bool:
    """Whether the slots still match the model, which a procedure may have changed in place."""
    if not isinstance(optimizer, BuiltinOptimizer):
        return True
    parameters = dict(model.named_parameters())
    return all(name in optimizer.slots for name, each in parameters.items() if each.requires_grad) and all(
        parameters.get(name) is slot.parameter and slot.first.shape == slot.parameter.shape
        for name, slot in optimizer.slots.items()
    )


def find_origins(old: Mapping[str, Any], model: nn.Module, source: Callable[[str], Any] | None) -> Origins:
    """For each of the model's parameters, the old one whose optimiser state it inherits."""
    kept = {id(parameter) for parameter in old.values()}
    origins: Origins = {}
    for name, parameter in model.named_parameters():
        answer = name if source is None else source(name)
        old_name, index = answer if isinstance(answer, tuple) else (answer, ...)
        if answer == name and id(parameter) in kept:
            origins[id(parameter)] = (parameter, ...)
        elif old_name in old and old[old_name][index].shape == parameter.shape:
            origins[id(parameter)] = (old[old_name], index)
        elif answer not in (name, None):
            found = (
                f"the shape {list(old[old_name][index].shape)}" if old_name in old else "no such parameter"
            )
            raise InputError(f"{name} {list(parameter.shape)} cannot inherit from {old_name}: found {found}")
    return origins


def settings_of(optimizer: Optimizer) -> Settings:
    tables = ([vars(each), *each.param_groups] for each in nested(optimizer))
    return [
        [{key: value for key, value in table.items() if is_plain(value)} for table in each] for each in tables
    ]


def carry_state(
    old: Optimizer, new: Optimizer, origins: Origins, built_with: Settings, given: Set[str]
) -> None:
    """Copies moments, counters and settings from the old optimiser to the new one.

    A setting stays as the new one has it if the user has just `given` it, or if it differs from what the old
    one was `built_with`, since it then follows from a new grid value.
    """
    if isinstance(old, BuiltinOptimizer) and isinstance(new, BuiltinOptimizer):
        slots = {id(slot.parameter): slot for slot in old.slots.values()}
        for slot in new.slots.values():
            parameter, index = origins.get(id(slot.parameter), (None, ...))
            if (origin := slots.get(id(parameter))) and origin.first[index].shape == slot.first.shape:
                slot.first.copy_(origin.first[index])
                slot.second.copy_(origin.second[index])
                slot.count = origin.count
        return
    pairs = list(zip(nested(old), nested(new), built_with, strict=False))
    memo: dict[int, Any] = {id(before): after for before, after, _ in pairs}
    for before, after, _ in pairs:
        for each in stepped_by(after):
            parameter, index = origins.get(id(each), (None, ...))
            if parameter is not None and index is ...:
                memo[id(parameter)] = each
            if parameter is not None and parameter in before.state:
                entries = before.state[parameter].items()
                after.state[each] = {key: _inherit(value, parameter, index) for key, value in entries}
    for before, after, settings in pairs:
        if type(before) is not type(after) or len(before.param_groups) != len(after.param_groups):
            continue
        # Counters are plain. Whatever else an optimiser keeps may be laid out by its parameters.
        alike = [id(memo.get(id(each))) for each in stepped_by(before)] == list(map(id, stepped_by(after)))
        tables = [vars(before), *before.param_groups], [vars(after), *after.param_groups]
        memo |= {id(source): target for source, target in zip(*tables, strict=True)}
        memo |= {id(before.param_groups): after.param_groups, id(before.state): after.state}
        for source, target, was in zip(*tables, settings, strict=False):
            for key, value in source.items():
                if key in given or (key in was and target.get(key) != was[key]):
                    continue
                if is_plain(value) or (alike and key not in _REBUILT and _is_data(key, value, target)):
                    target[key] = copy.deepcopy(value, memo)
        if alike:
            after.state.update(
                {
                    key: copy.deepcopy(value, memo)
                    for key, value in before.state.items()
                    if not isinstance(key, Tensor)
                }
            )


def copy_together(
    model: nn.Module, optimizer: Optimizer, memo: dict[int, Any]
) -> tuple[nn.Module, Optimizer]:
    """Deep copies that train as the originals would.

    `deepcopy` alone drops a parameter's attributes and gradient hooks, and leaves each closure, such as a
    forward hook that uses `self`, on the original.
    """
    originals = list(nested(optimizer))
    for original in originals:  # first, since the model may hold a scheduler
        memo[id(original)] = object.__new__(type(original))
    # Pruning and the older `weight_norm` compute a weight before each forward pass, which deepcopy refuses.
    computed = [
        x for layer in model.modules() for x in vars(layer).values() if isinstance(x, Tensor) and x.grad_fn
    ]
    memo |= {id(each): each.detach().clone() for each in computed}
    copied = copy.deepcopy(model, memo)
    for original in (*originals, *model.parameters()):
        vars(memo[id(original)]).update(copy.deepcopy(vars(original), memo))
    for each in [*memo.values()]:
        table: Any = each if isinstance(each, dict | list) else attributes_of(each) or {}
        for key, value in [*(enumerate(table) if isinstance(table, list) else table.items())]:
            if type(value) is types.FunctionType and (rebound := _rebound(value, memo)) is not value:
                table[key] = rebound
    for original in model.parameters():
        for hook in (original._backward_hooks or {}).values():
            memo[id(original)].register_hook(_rebound(copy.deepcopy(hook, memo), memo))
        for hook in (original._post_accumulate_grad_hooks or {}).values():
            memo[id(original)].register_post_accumulate_grad_hook(_rebound(copy.deepcopy(hook, memo), memo))
    return copied, copy.deepcopy(optimizer, memo)


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """The same, but with the copies in `memo` wherever it refers to their originals."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, weakref.ref) and id(value()) in memo:
        return weakref.ref(memo[id(value())])
    if isinstance(value, list | tuple) and value and all(id(each) in memo for each in value):
        return copy.deepcopy(value, memo)
    if type(value) is types.MethodType and id(value.__self__) in memo:  # as when `forward` is wrapped
        return types.MethodType(value.__func__, memo[id(value.__self__)])
    if type(value) is types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            if (contents := _rebound(value.cell_contents, memo)) is not value.cell_contents:
                return types.CellType(contents)
    if type(value) is types.FunctionType:
        memo[id(value)] = value  # until it is rebound, as it may refer to itself
        old = value.__defaults__ or (), value.__closure__ or (), (value.__kwdefaults__ or {}).values()
        defaults, closure, named = new = [tuple([_rebound(x, memo) for x in part]) for part in old]
        if any(map(operator.is_not, itertools.chain(*old), itertools.chain(*new))):
            rebound = memo[id(value)] = types.FunctionType(
                value.__code__, value.__globals__, None, defaults, closure
            )
            rebound.__kwdefaults__ = dict(zip(value.__kwdefaults__ or (), named, strict=True))
            vars(rebound).update(vars(value))
            return rebound
    return value


def show_state(builtin: Any, optimizers: list[Any]) -> None:
    """The user's optimiser gets the moments of the built-in one that takes its steps, and follows them."""
    for slot in builtin.slots.values() if builtin.keeps_mean else ():
        state = optimizers[0].state[slot.parameter]
        if builtin.rule == "sgd":
            state["momentum_buffer"] = slot.first
        else:
            state.update(step=torch.from_numpy(slot.counter), exp_avg=slot.first, exp_avg_sq=slot.second)


def is_plain(value: Any) -> bool:
    return (
        all(map(is_plain, value))
        if isinstance(value, tuple)
        else isinstance(value, numbers.Number | str | None)
    )


def _is_data(key: str, value: Any, fresh: dict[str, Any]) -> bool:
    """As against the hooks, and a rate that is given as a tensor."""
    return not (key.endswith("_hooks") or callable(value) or (key == "lr" and key in fresh))


def _inherit(value: Any, parameter: Tensor, index: Any) -> Any:
    shaped = isinstance(value, Tensor) and value.shape == parameter.shape
    return value[index].clone() if shaped else copy.deepcopy(value)
