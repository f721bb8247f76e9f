"""Keeps an untouched Adam, AdamW or SGD off the tape: the engines' kernel for it takes a rate by step."""

import math
from typing import Any

from torch import Tensor

from stagebench.training.guard.values import storage_of
from stagebench.training.guard.watch import Retry
from stagebench.training.optimizers.build import as_builtin
from stagebench.training.run import BuiltinOptimizer, RunState, groups_of
from stagebench.training.updates.numbers import Log
from stagebench.training.updates.places import Places
from stagebench_kernels.compiler.trace.measured import Measured


class Unfusable(Retry):
    """The update does more to the optimiser than to scale all its rates."""


class Fusion:
    """A built-in optimiser on the state of the user's. Its slots hold each group's share of one rate."""

    def __init__(self, optimizer: BuiltinOptimizer, stock: Any) -> None:
        self.optimizer, self._groups = optimizer, groups_of(stock)
        self.state = [
            each for state in stock.state.values() for each in state.values() if isinstance(each, Tensor)
        ]
        self._leader = max(self._groups, key=lambda group: group["lr"])
        self._shares = [
            group["lr"] / self._leader["lr"] if self._leader["lr"] else 1.0 for group in self._groups
        ]
        share_of = {
            id(x): share
            for group, share in zip(self._groups, self._shares, strict=True)
            for x in group["params"]
        }
        for slot in optimizer.slots.values():
            slot.lr = float(share_of[id(slot.parameter)])

    @classmethod
    def of(cls, state: RunState, trained: list[Tensor]) -> "Fusion | None":
        """`trained` are the parameters that get a gradient, each of which must have its state by now."""
        builtin = as_builtin(state.own_optimizers, state.model) if state.own_optimizers else None
        if builtin is None or (
            builtin.keeps_mean and not all(map(state.own_optimizers[0].state.get, trained))
        ):
            return None
        return cls(builtin, state.own_optimizers[0])

    def step(self, log: Log) -> None:
        """Logs the rate as the first column of the table."""
        rate = self._leader["lr"]
        if any(type(group["lr"]) is Measured for group in self._groups):
            raise Unfusable
        log.column(rate)
        for group, share in zip(self._groups, self._shares, strict=True):
            if group is not self._leader and not log.decide(math.isclose, group["lr"], share * rate):
                raise Unfusable

    def check(self, places: Places, changed: Any) -> None:
        """After a recording, in which the numbers at the `changed` positions have."""
        holders, groups = places.snapshot.holders, set(map(id, self._groups))
        settings = {
            holders[at.holder].keys[at.offset] for at in changed if id(holders[at.holder].target) in groups
        }
        used = {*map(storage_of, places.tensors), *places.counters}
        if settings - {"lr"} or not used.isdisjoint(map(storage_of, self.state)):
            raise Unfusable
