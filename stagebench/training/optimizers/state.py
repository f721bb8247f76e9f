"""Carries an optimiser's progress over to a fork, to other settings or to another model."""

import copy
import numbers
import types
import weakref
from collections.abc import Callable, Mapping, Set
from typing import Any

from torch import Tensor, nn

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
    """The new one keeps the settings that were `given`, and those that differ from the old one's first."""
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
    """Deep copies, with the attributes of wrappers and parameters that PyTorch's own copies would drop."""
    originals = list(nested(optimizer))
    for original in originals:  # first, since the model may hold a scheduler
        memo[id(original)] = object.__new__(type(original))
    # Pruning and the older `weight_norm` compute a weight before each forward pass, which deepcopy refuses.
    computed = [
        x for layer in model.modules() for x in vars(layer).values() if isinstance(x, Tensor) and x.grad_fn
    ]
    memo |= {id(each): each.detach().clone() for each in computed}
    copied = copy.deepcopy(model, memo)
    for original in originals:
        attributes = vars(original)
        hooks = [
            hook for name, table in attributes.items() if name.endswith("_hooks") for hook in table.values()
        ]
        for function in (*attributes.values(), *hooks):
            if isinstance(function, types.FunctionType) and function.__closure__:
                memo[id(function)] = _rebound(function, memo)
    for original in (*originals, *model.parameters()):
        vars(memo[id(original)]).update(copy.deepcopy(vars(original), memo))
    return copied, copy.deepcopy(optimizer, memo)


def _rebound(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """A hook, or a scheduler's wrapper of `step`, that refers to the copies instead."""

    def cell(original: types.CellType) -> types.CellType:
        value = original.cell_contents
        if isinstance(value, weakref.ref) and id(value()) in memo:
            return types.CellType(weakref.ref(memo[id(value())]))
        if isinstance(value, list | tuple) and value and all(id(each) in memo for each in value):
            return types.CellType(copy.deepcopy(value, memo))
        return types.CellType(memo[id(value)]) if id(value) in memo else original

    closure = tuple(map(cell, function.__closure__ or ()))
    rebound = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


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
