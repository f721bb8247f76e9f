"""A metric's calls of the model on a GPU: the first run that asks works them out for its whole stack.

No run waits for another, which would part the stack. Each finds its outputs ready, and takes them if its
weights, its inputs and its Python state are those that they came from.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from stagebench.training.engines.forward import Call, Forward, Planned, as_bytes, end_to_end
from stagebench.training.engines.vmap.draws import Draws
from stagebench.training.engines.vmap.rules import StackingMode
from stagebench.training.engines.vmap.stack import StackedModel, registered, without_loop_warnings
from stagebench.training.guard.outline import constants, outline_of
from stagebench.training.state import RunState
from stagebench.training.streams import torch_generators
from stagebench.user_code import failing_line
from stagebench_kernels.errors import Unsupported

_MOST_INPUT_BYTES = 1 << 25  # of one stack; larger calls are not bound by their launches
_numbers = itertools.count()


@dataclass(eq=False)
class _Planned(Planned):
    kind: Hashable  # equal for calls that can be stacked
    state: RunState
    model: nn.Module
    inputs: list[Tensor]
    served: object = None  # the steps after which the latest outputs were worked out

    @property
    def is_due(self) -> bool:
        return self.served is not self.state.compiled.served

    def is_current(self) -> bool:
        if self.latest is None or self.is_due:
            return False
        return torch.equal(self.latest[1], torch.cat(list(map(as_bytes, registered(self.model)))))


class StackedForward(Forward):
    engine = "vmap"

    def _plan(self, call: Call) -> _Planned:
        snapshot, _ = self._examine(self._model, call)
        inputs = [each for each in call.values if type(each) is Tensor]
        kind, number = (outline_of(snapshot.reach), constants(snapshot), call.signature), next(_numbers)
        # Each run is audited, as one run's weights could have stood in for the others'.
        planned = _Planned(number, snapshot, [], ([], None), kind, self._state, self._model, inputs)
        self._known.stackable[number] = planned
        return planned

    def _fetch(self, stale: list[_Planned]) -> None:
        served = self._state.compiled.served
        for call in itertools.chain(*self._calls.values()):
            own: Any = call.planned
            if own not in stale or not own.is_due or own.snapshot.change():
                continue
            known: Any = self._known.stackable.values()
            together = [x for x in known if x.state.compiled.served is served and x is not own]
            others = [x for x in together if x.is_due and x.kind == own.kind]
            room = _MOST_INPUT_BYTES // max(sum(each.nbytes for each in own.inputs), 1)
            if others and room > 1:
                _evaluate(call, [own, *others][:room])


@torch.no_grad()
def _evaluate(call: Call, members: list[_Planned]) -> None:
    first, device = members[0], members[0].state.device
    draws = Draws([torch_generators(device)[-1].get_state()] * len(members), device)
    outputs: list[Any] = []

    def forward(model: nn.Module, *inputs: Tensor) -> Tensor:
        leaves, tree = tree_flatten(call.on(model, inputs))
        outputs[:] = [each if each is None else each.shape for each in leaves], tree
        return leaves[0] if tree.is_leaf() else end_to_end(leaves)

    def by_run() -> Tensor:
        return torch.cat([as_bytes(each).view(len(members), -1) for each in model.tensors.values()], 1)

    try:
        model = StackedModel([each.model for each in members], StackingMode(draws))
        model.load()
        weights = by_run()
        inputs = map(torch.stack, zip(*(each.inputs for each in members), strict=True))
        with without_loop_warnings():
            results = model.call(forward, model.tensors, *inputs)
    except Exception as error:  # PyTorch has made this call, so it is the stack that cannot
        raise Unsupported("the models cannot be called as a stack", failing_line(error)) from None
    finally:
        first.snapshot.restore()
    if draws.count:
        raise Unsupported("it draws random numbers")
    if not torch.equal(weights, by_run()):
        raise Unsupported("it writes to the model's buffers")
    for member, result, row in zip(members, results, weights, strict=True):
        member.outputs, member.latest = tuple(outputs), (result, row)
        member.served = first.state.compiled.served
