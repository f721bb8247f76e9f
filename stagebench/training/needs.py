"""Finds out what an optimiser needs beyond a bare `step()`: a closure, or gradients with their graph.

Most classes accept a closure that they do not need, and that would recompute a gradient which a subclass or
a hook has just edited. A few need one although it is optional. Only a call tells them apart.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from stagebench.training.guard.access import PLAIN
from stagebench.training.guard.code import Seen
from stagebench.training.guard.reach import Foreseen
from stagebench.training.guard.trial import Trial
from stagebench.training.plain_step import OptimizerFailed
from stagebench.training.recipe import parameters_of
from stagebench.training.state import Needs, RunState
from stagebench.user_code import PACKAGE, USER

Learned = dict[Hashable, Needs]

# A first gradient has a low rank, so rounding alone picks most directions of a basis that is taken from it.
_DECOMPOSITIONS = frozenset({"eig", "eigh", "svd", "svd_lowrank", "pca_lowrank", "lobpcg", "qr"})


def is_stock(optimizers: list[Any]) -> bool:
    """Whether their signatures tell all that they need."""
    return all(type(each).__module__.startswith("torch.optim.") for each in optimizers)


def _declared_needs(optimizers: list[Any]) -> Needs:
    flags = (
        getattr(each, flag, False) for each in optimizers for flag in ("create_graph", "is_second_order")
    )
    required = [
        any(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in _step_parameters(each))
        for each in optimizers
    ]
    return Needs(tuple(required), any(flag is True for flag in flags))


def known_needs(optimizers: list[Any], learned: Learned) -> Needs | None:
    """None until an optimiser of this kind has taken a step."""
    return _declared_needs(optimizers) if is_stock(optimizers) else learned.get(_kind(optimizers))


def take_first_step(state: RunState, step: Callable[[], float], learned: Learned) -> float:
    """Offers the least. Where an optimiser fails, the step is taken back and it is offered more."""
    assert isinstance(state.optimizer, list)
    optimizers, kind = state.optimizer, _kind(state.optimizer)
    if kind in learned:  # by another run, since this one was admitted
        state.needs = learned[kind]
        return step()
    exact = Foreseen([each.step for each in optimizers], (USER, PACKAGE)).may_name(_DECOMPOSITIONS)
    state.needs = needs = least = replace(_declared_needs(optimizers), exact=exact)
    trial = Trial.of(state, Seen(), further=optimizers)
    while True:
        try:
            with trial.watching(stop_at_opaque=False):
                loss = step()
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
        else:
            learned[kind] = needs
            return loss


def _step_parameters(optimizer: Any) -> list[Any]:
    """Those of `step` that would take a closure."""
    first = parameters_of(optimizer.step)[:2]  # a scheduler's wrapper shows `self`
    return [each for each in first if "closure" in each.name or each.kind is each.VAR_POSITIONAL]


def _kind(optimizers: list[Any]) -> Hashable:
    settings = [{**vars(each), **each.param_groups[0], "lr": None} for each in optimizers]
    plain = [tuple([item for item in each.items() if type(item[1]) in PLAIN]) for each in settings]
    return *map(type, optimizers), *plain
