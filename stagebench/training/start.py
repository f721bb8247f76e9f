"""Builds the state that a run starts from."""

import math
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from stagebench.training.checks.mistakes import reported
from stagebench.training.guard.reach import Reach
from stagebench.training.optimizers.build import build_optimizer
from stagebench.training.optimizers.state import copy_together
from stagebench.training.process import capture, seed_all
from stagebench.training.recipe import Job, Recipe, call_with, keyword_names, named_by
from stagebench.training.run import BatchOrder, Loss, RunState, as_columns, derive_key
from stagebench.training.trainer import Trainer
from stagebench_kernels.errors import InputError
from stagebench_kernels.precision import Precision

_KEPT_DATA_BYTES = 1 << 27
# A note is given if an optimiser's default rate is this many times the grid's largest, or below its smallest
# by the square of this: SGD's default is far below its usual rates.
_FAR = 50


class Starter:
    """Leaves the global generators where the run's training is to draw from."""

    def __init__(self, trainer: Trainer) -> None:
        recipe, self._device = trainer.recipe, trainer.executor.streams.device
        self.trainer = trainer
        self._data = recipe.data if callable(recipe.data) else as_columns(recipe.data, self._device)
        self._made: OrderedDict[Any, tuple[Tensor, ...]] = OrderedDict()
        self._made_bytes = 0
        reach = Reach([recipe.make_model], foresees=True)
        self._callers = [*reach.tensors, *reach.arrays]  # what a model might be built around
        self._callers_storage = {_storage(array) for array in self._callers}
        self._trained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._watched: set[int] = set()

    def data(self, job: Job, offered: Mapping[str, Any]) -> tuple[Tensor, ...]:
        if not callable(self._data):
            return self._data
        key = (job.seed, *(id(value) for value in named_by(self._data, 1, job.config).values()))
        if key not in self._made:
            seed_all(derive_key(job.seed, "data"), self._device)
            with reported(self._data):
                made = self._made[key] = as_columns(call_with(self._data, offered, job.seed), self._device)
            self._made_bytes += sum(column.nbytes for column in made)
            while self._made_bytes > _KEPT_DATA_BYTES and len(self._made) > 1:
                self._made_bytes -= sum(column.nbytes for column in self._made.popitem(last=False)[1])
        return self._made[key]

    def start(
        self, recipe: Recipe, job: Job, offered: Mapping[str, Any], data: tuple[Tensor, ...]
    ) -> RunState:
        seed_all(job.seed, self._device)
        watch = id(job.config) not in self._watched
        self._watched.add(id(job.config))
        with reported(recipe.make_model):
            with self.trainer.memory.watching_construction() if watch else nullcontext():
                model = call_with(recipe.make_model, offered)
            model = self._own(check_model(model), data)
        self.trainer.memory.require_weights(
            sum(each.nbytes for each in model.parameters() if each.requires_grad)
        )
        if recipe.initialise is not None:
            before = capture(self._device)
            recipe.initialise(model, job)
            before.restore()
        if self._device.type != "cpu":
            model.to(self._device)
        with reported(recipe.make_model):
            _enter_training(model)
        shuffle = derive_key(job.seed, "order") if recipe.shuffle else None
        order = BatchOrder(len(data[0]), int(recipe.batch_size), shuffle)
        state = RunState(
            seed=job.seed,
            key=derive_key(job.seed, "draws"),
            model=model,
            data=data,
            loss=bind_loss(recipe, len(data), offered),
            order=order,
            optimizer=[],
            steps=int(recipe.steps or recipe.epochs * order.steps_per_epoch),
            clip=clip_of(offered),
        )
        self.equip(recipe, state, offered)
        return state

    def equip(self, recipe: Recipe, state: RunState, offered: Mapping[str, Any]) -> None:
        """Gives the run a new optimiser, with its schedulers."""
        state.optimizer, state.schedulers, own_lr = build_optimizer(recipe, state, offered)
        rates = self.trainer.selector.findings.rates
        if own_lr and rates and not min(rates) / _FAR**2 < own_lr < max(rates) * _FAR:
            name = type(state.own_optimizers[0]).__name__
            self.trainer.announce(
                f"the grid's lr replaces the rate {own_lr:g} that {name} has of its own, and comes nowhere "
                f"near it; if it wants that rate, use the grid {{'lr': [{own_lr!r}]}}"
            )

    def _own(self, model: nn.Module, data: tuple[Tensor, ...]) -> nn.Module:
        """The model, or a copy if training it would write to the caller's tensors or to the data."""
        parameters = list(model.parameters())
        if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
            raise InputError(
                "the model has lazy layers; call it once inside make_model, so that they get their shapes"
            )
        foreign = self._callers_storage.union(map(_storage, data))
        if any(_storage(tensor) in foreign for tensor in (*parameters, *model.buffers()) if tensor.numel()):
            return copy_together(model, [], {})[0]
        for parameter in parameters:
            if parameter.requires_grad and id(parameter) in self._trained:
                raise InputError("make_model returned parameters that another run trains; build them anew")
        self._trained.update((id(parameter), parameter) for parameter in parameters)
        return model


def check_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no parameters to train")
    return model


def _enter_training(model: nn.Module) -> None:
    """A module's own `train` may do more than set a flag. What was put into evaluation mode stays there."""
    if model.training and any(type(module).train is not nn.Module.train for module in model.modules()):
        frozen = [module for module in model.modules() if not module.training]
        model.train()
        for module in frozen:
            if module.training:
                module.eval()


def bind_loss(recipe: Recipe, columns: int, offered: Mapping[str, Any]) -> Loss:
    function = recipe.loss
    if isinstance(function, nn.Module) and any(
        parameter.requires_grad for parameter in function.parameters()
    ):
        raise InputError("the loss has parameters, which all runs would share; make them part of the model")
    takes_progress = "progress" in keyword_names(function, 1 + columns)
    precision = cast(Precision, recipe.precision)
    return Loss(function, named_by(function, 1 + columns, offered), takes_progress, precision)


def clip_of(offered: Mapping[str, Any]) -> float | None:
    clip = offered.get("clip")
    return None if clip in (None, math.inf) else float(clip)


def _storage(array: Any) -> int:
    if not isinstance(array, Tensor):
        return array.ctypes.data
    return array.untyped_storage().data_ptr() if array.layout is torch.strided else id(array)
