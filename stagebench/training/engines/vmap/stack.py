"""Several runs of one step as a single model, whose every tensor has a leading dimension of runs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.optimizer import flatten, unflatten
from stagebench.training.engines.vmap.rules import CheckingMode, StackingMode
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench_kernels.attention.pattern import Pattern
from stagebench_kernels.attention.pattern_stack import PatternStack


def trained_parameters(state: RunState) -> dict[str, nn.Parameter]:
    if isinstance(state.optimizer, BuiltinOptimizer):
        return {name: slot.parameter for name, slot in state.optimizer.slots.items()}
    return {name: parameter for name, parameter in state.model.named_parameters() if parameter.requires_grad}


@contextmanager
def without_loop_warnings() -> Iterator[None]:
    """vmap loops over the runs for a few rare operators, which is slower but right."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="There is a performance drop")
        yield


class _LossOf(nn.Module):
    """Makes the whole loss one module call, so that a penalty on the parameters sees the stacked ones too."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        self.model = state.model
        self._loss = state.loss

    def forward(self, batch: tuple[Tensor, ...], progress: Tensor) -> Tensor:
        return self._loss(self.model, batch, progress).reshape(())


class Stack:
    """The first run's modules do the computing. Restore its snapshot afterwards: they are left changed."""

    def __init__(
        self,
        states: Sequence[RunState],
        snapshots: Sequence[Snapshot],
        mode: StackingMode,
        inside: Mode = nullcontext,
    ) -> None:
        self.losses: Tensor  # of the latest step, with their graph
        self._inside = inside
        self._states = states
        self._device = states[0].device
        self._mode = mode
        self._stack_tensors(snapshots)
        self._stack_patterns(snapshots, always=isinstance(mode, CheckingMode))
        self._stack_data()
        self._loss = _LossOf(states[0])
        self._runs = torch.arange(len(states), device=self._device)
        self._batched = torch.func.vmap(self._one_run, randomness="error")
        for module in snapshots[0].modules:
            if isinstance(module, nn.RNNBase):  # on a GPU it would ask stacked weights for their address
                vars(module)["flatten_parameters"] = lambda: None

    def losses_and_gradients(self, elapsed: int) -> tuple[Tensor, list[Tensor | None]]:
        """Each run's loss, `elapsed` steps after its own, and one stacked gradient per trained parameter."""
        steps = [state.step + elapsed for state in self._states]
        progress = self._runs
        if self._states[0].loss.takes_progress:
            values = [state.progress(step) for state, step in zip(self._states, steps, strict=True)]
            progress = torch.tensor(values, dtype=torch.float32, device=self._device)
        losses = self.losses = self._batched(self._tensors, self._batch(steps), progress, self._runs)
        wanted = [leaf for leaf in self._leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(losses.sum(), wanted, allow_unused=True))
        return losses.detach(), [next(found) if leaf.requires_grad else None for leaf in self._leaves]

    def segments(self, flat: Tensor) -> list[Tensor]:
        """Views of a [runs, width] tensor in the shapes of the stacked parameters."""
        parts = flat.split([each.numel() for each in self.parameters[0]], dim=1)
        return [
            part.view(len(flat), *each.shape) for part, each in zip(parts, self.parameters[0], strict=True)
        ]

    def stacked(self, tensor: Tensor) -> Tensor:
        """For a parameter or buffer of the first run."""
        return self._tensors[self._position[id(tensor)]].detach()

    def store_weights(self) -> None:
        unflatten(self.weights, self.parameters)

    def store_buffers(self) -> None:
        with torch.no_grad():
            for stacked, buffers in self._buffers:
                torch._foreach_copy_(buffers, stacked.unbind())

    def _one_run(
        self, tensors: list[Tensor], batch: tuple[Tensor, ...], progress: Tensor, run: Tensor
    ) -> Tensor:
        self._mode.draws.run = run
        for module, name, patterns in self._patterns:
            vars(module)[name] = patterns.select(run)
        named = {name: tensors[index] for name, index in self._names.items()}
        with self._mode, self._inside():
            return torch.func.functional_call(self._loss, named, (batch, progress), tie_weights=False)

    def _stack_tensors(self, snapshots: Sequence[Snapshot]) -> None:
        self.parameters = [list(trained_parameters(state).values()) for state in self._states]
        self.weights = flatten(self.parameters)
        pairs = zip(self.segments(self.weights), self.parameters[0], strict=True)
        self._leaves = [view.detach().requires_grad_(parameter.requires_grad) for view, parameter in pairs]
        self._tensors = list(self._leaves)
        self._buffers: list[tuple[Tensor, list[Tensor]]] = []
        position = self._position = {
            id(parameter): index for index, parameter in enumerate(self.parameters[0])
        }
        registered = ([*snapshot.parameters.values(), *snapshot.buffers.values()] for snapshot in snapshots)
        for tensors in zip(*registered, strict=True):
            if position.setdefault(id(tensors[0]), len(self._tensors)) == len(self._tensors):
                self._tensors.append(torch.stack(tensors).detach())
            # The step may write to a frozen parameter as to a buffer, as for a mean teacher.
            if id(tensors[0]) in snapshots[0].buffers or not tensors[0].requires_grad:
                self._buffers.append((self._tensors[position[id(tensors[0])]], list(tensors)))
        # A tied weight has several names.
        self._names = {
            f"{prefix}.{name}": position[id(tensor)]
            for prefix, module in self._states[0].model.named_modules(prefix="model")
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None
        }

    def _stack_patterns(self, snapshots: Sequence[Snapshot], always: bool) -> None:
        self._patterns: list[tuple[nn.Module, str, PatternStack]] = []
        for modules in zip(*(snapshot.modules for snapshot in snapshots), strict=True):
            for name in [name for name, value in vars(modules[0]).items() if type(value) is Pattern]:
                patterns = [vars(module)[name] for module in modules]
                if always or len(set(patterns)) > 1:
                    self._patterns.append((modules[0], name, PatternStack(patterns)))

    def _stack_data(self) -> None:
        """Lays the distinct data sets end to end, so that one gather serves all runs."""
        distinct = {id(state.data): state.data for state in self._states}
        columns = zip(*distinct.values(), strict=True)
        self._data = [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in columns]
        starts = {key: index * self._states[0].order.rows for index, key in enumerate(distinct)}
        self._starts = np.array([[starts[id(state.data)]] for state in self._states])
        self._order: Any = None

    def _batch(self, steps: list[int]) -> tuple[Tensor, ...]:
        order = self._states[0].order
        position = steps[0] % order.steps_per_epoch
        if self._order is None or position == 0:
            epochs = [step // order.steps_per_epoch for step in steps]
            rows = np.stack(
                [state.order.epoch(epoch) for state, epoch in zip(self._states, epochs, strict=True)]
            )
            self._order = torch.from_numpy(rows + self._starts).to(self._device)
        index = self._order[:, position * order.batch_size : (position + 1) * order.batch_size]
        flat = index.reshape(-1)
        return tuple(column.index_select(0, flat).unflatten(0, index.shape) for column in self._data)
