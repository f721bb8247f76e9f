"""Finds out what an optimiser needs beyond a bare `step()`: a closure, or gradients with their graph.

Most classes accept a closure that they do not need, and that would recompute a gradient which a subclass or
a hook has just edited. A few need one although it is optional. Only a call tells them apart.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stagebench.training.guard.trial import Trial
from stagebench.training.guard.watch import Watch
from stagebench.training.optimizers.step import OptimizerFailed
from stagebench.training.recipe import parameters_of
from stagebench.training.run import Needs, RunState


def known_needs(optimizers: list[Any]) -> Needs | None:
    """The signatures of PyTorch's own classes tell all. Others must first take a step."""
    is_stock = all(type(each).__module__.startswith("torch.optim.") for each in optimizers)
    return _declared_needs(optimizers) if is_stock else None


def take_first_step(state: RunState, step: Callable[[], float]) -> float:
    """Offers the least. Where an optimiser fails, the step is taken back and it is offered more."""
    optimizers = state.own_optimizers
    state.needs = needs = least = _declared_needs(optimizers)
    trial = Trial(state, further=optimizers, all_values=True)
    while True:
        try:
            with Watch(trial.snapshot, subject=None) as watch:
                loss = step()
            state.needs = replace(needs, rewinds=watch.used_generator and any(needs.closures))
            return loss
        except OptimizerFailed as failure:
            member = failure.member
            if not needs.closures[member] and _step_parameters(optimizers[member]):
                needs = replace(
                    needs, closures=(*needs.closures[:member], True, *needs.closures[member + 1 :])
                )
            elif not needs.graph:
                needs = replace(least, graph=True)
            else:
                raise
            state.needs = needs
            trial.undo()


def _declared_needs(optimizers: list[Any]) -> Needs:
    flags = (
        getattr(each, flag, False) for each in optimizers for flag in ("create_graph", "is_second_order")
    )
    required = [
        any(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in _step_parameters(each))
        for each in optimizers
    ]
    return Needs(tuple(required), any(flag is True for flag in flags))


def _step_parameters(optimizer: Any) -> list[Any]:
    """Those of `step` that would take a closure."""
    first = parameters_of(optimizer.step)[:2]  # a scheduler's wrapper shows `self`
    return [each for each in first if "closure" in each.name or each.kind is each.VAR_POSITIONAL]
