"""Tries a run's step under vmap, and finds which runs can share a stack."""

import itertools
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from stagebench.training.engines.vmap.draws import Draws
from stagebench.training.engines.vmap.rules import CheckingMode, StackingMode
from stagebench.training.engines.vmap.stack import Stack, trained_parameters, without_loop_warnings
from stagebench.training.fingerprint import constants
from stagebench.training.guard import Snapshot, undone
from stagebench.training.state import RunState
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.source import definition_line, failing_line

_MOST_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Kind:
    """Stands for one step. Runs that have the same object can be stacked, unless it holds a refusal."""

    refusal: Unsupported | None = None
    reached: tuple[bool, ...] = ()  # which trained parameters get a gradient


@dataclass(frozen=True)
class _Compiled:
    kind: Kind
    snapshot: Snapshot


def admit(state: RunState, snapshot: Snapshot, outline: Hashable, kinds: dict[Hashable, Kind]) -> None:
    """Raises Unsupported unless vmap gives this step's loss and gradients. `kinds` remembers the answers."""
    if _overlap([*snapshot.parameters.values(), *snapshot.buffers.values()]):
        raise Unsupported("two parameters or buffers share memory", definition_line(state.loss.function))
    key = (outline, constants(snapshot), tuple(trained_parameters(state)))
    kind = kinds.get(key)
    if kind is None:
        if len(kinds) >= _MOST_REMEMBERED:
            kinds.clear()
        try:
            kind = kinds[key] = _examine(state, snapshot)
        except Unsupported as refusal:
            where = refusal.where or definition_line(state.loss.function)
            kind = kinds[key] = Kind(Unsupported(refusal.reason, where))
    if kind.refusal is not None:
        raise Unsupported(*kind.refusal.args)
    state.compiled = _Compiled(kind, snapshot)


def _overlap(tensors: list[Tensor]) -> bool:
    """A stack would give each of them a copy of its own."""

    def span(tensor: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()

    spans = sorted(span(tensor) for tensor in tensors if tensor.layout is torch.strided and tensor.numel())
    return any(start <= end for (_, end), (start, _) in itertools.pairwise(spans))


def _examine(state: RunState, snapshot: Snapshot) -> Kind:
    if {each.dtype for each in trained_parameters(state).values()} not in ({torch.float32}, {torch.float64}):
        raise Unsupported("the parameters are not all float32 or all float64")
    reached = {_compare(state, step, snapshot) for step in state.order.one_of_each_size(state.step)}
    if len(reached) > 1:
        raise Unsupported("the short batch trains other parameters than the full one")
    return Kind(reached=reached.pop())


def _compare(state: RunState, step: int, snapshot: Snapshot) -> tuple[bool, ...]:
    """Takes the step stacked and plainly, and returns which parameters get a gradient."""
    device, parameters = state.data[0].device, list(trained_parameters(state).values())
    draws = Draws([state.key], device)
    mode = CheckingMode(draws, [*snapshot.parameters.values(), *snapshot.buffers.values()])
    with undone(snapshot, device), without_loop_warnings():
        try:
            losses, stacked = Stack([state], [snapshot], mode).losses_and_gradients(step - state.step)
        except Exception as error:  # the plain step has worked, so it is vmap that cannot
            call = "a custom autograd Function" if "autograd.Function" in str(error) else "the step"
            raise mode.refusal or Unsupported(f"{call} cannot be batched", failing_line(error)) from None
    if mode.refusal:
        raise mode.refusal
    with undone(snapshot, device):
        draws.run = torch.tensor(0)
        draws.begin([step], 0)
        with StackingMode(draws) if draws.used else nullcontext():  # the same draws, outside vmap
            loss = state.compute_loss(state.batch(step), step)
        plain = torch.autograd.grad(
            loss, [each for each in parameters if each.requires_grad], allow_unused=True
        )
    found = [gradient for gradient, each in zip(stacked, parameters, strict=True) if each.requires_grad]
    if not (_agree([losses], [loss.detach()]) and _agree(found, plain)):
        raise Unsupported("its stacked loss or gradients differ from the plain ones")
    return tuple(gradient is not None for gradient in stacked)


def _agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> bool:
    if [each is None for each in found] != [each is None for each in expected]:
        return False
    pairs = [
        (a.flatten(), b.to_dense().flatten())
        for a, b in zip(found, expected, strict=True)
        if a is not None and b is not None
    ]
    # A gradient that is zero but for rounding is measured against the others.
    floor = 1e-5 * max((float(b.norm()) for _, b in pairs), default=0) + 1e-7
    return not any((a - b).norm() > 1e-2 * b.norm() + floor for a, b in pairs)
