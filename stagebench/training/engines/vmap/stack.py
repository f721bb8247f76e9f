"""Several runs of one step as a single model, whose every tensor has a leading dimension of runs."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.rules import CheckingMode, StackingMode
from stagebench.training.engines.vmap.uploads import Uploads
from stagebench.training.engines.vmap.window import Window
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


def flatten(rows: Sequence[Sequence[Tensor]], flat: Tensor) -> None:
    with torch.no_grad():
        torch.cat([tensor.reshape(-1) for row in rows for tensor in row], out=flat.view(-1))


def unflatten(flat: Tensor, rows: Sequence[Sequence[Tensor]]) -> None:
    targets = [tensor for row in rows for tensor in row]
    parts = flat.view(-1).split([tensor.numel() for tensor in targets])
    with torch.no_grad():
        torch._foreach_copy_(
            targets, [part.view(each.shape) for part, each in zip(parts, targets, strict=True)]
        )


def segments(flat: Tensor, row: Sequence[Tensor]) -> list[Tensor]:
    """Views of a [runs, width] tensor, each a stack of one of the row's shapes."""
    parts = flat.split([each.numel() for each in row], dim=1)
    return [part.view(len(flat), *each.shape) for part, each in zip(parts, row, strict=True)]


def registered(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, each once."""
    tables = (table for module in model.modules() for table in (module._parameters, module._buffers))
    return list({id(each): each for table in tables for each in table.values() if each is not None}.values())


class _Call(nn.Module):
    """Makes the whole loss one module call, so that a penalty on the parameters sees the stacked ones too."""

    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model
        self._function = function

    def forward(self, *arguments: Any) -> Tensor:
        return self._function(self.model, *arguments)


class StackedModel:
    """The first run's modules do the computing. Restore their state afterwards: they are left changed."""

    def __init__(self, models: Sequence[nn.Module], mode: StackingMode, inside: Mode = nullcontext) -> None:
        self._model, self._mode, self._inside = models[0], mode, inside
        device = mode.draws.device
        self._uploads = Uploads(device) if device.type == "cuda" else nullcontext()
        self._runs = torch.arange(len(models), device="cpu")  # where reading it makes no GPU wait
        modules = [list(model.modules()) for model in models]
        self._recurrent = [module for module in modules[0] if isinstance(module, nn.RNNBase)]
        self._stack_patterns(modules, always=isinstance(mode, CheckingMode))
        self._names = {
            f"{prefix}.{name}": id(tensor)  # a tied weight has several
            for prefix, module in models[0].named_modules(prefix="model")
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None
        }
        by_run = zip(*map(registered, models), strict=True)
        self.tensors = {id(each[0]): list(each) for each in by_run}  # for each of the first run's, all runs'

    def call(self, function: Callable[..., Tensor], stacked: dict[int, Tensor], *arguments: Any) -> Tensor:
        """`function(model, *arguments)` for each run. `stacked` has the keys of `tensors`."""
        whole = _Call(self._model, function)
        for module in self._recurrent:  # on a GPU it would ask stacked weights for their address
            vars(module)["flatten_parameters"] = lambda: None

        def one_run(tensors: dict[int, Tensor], run: Tensor, arguments: Any) -> Tensor:
            self._mode.draws.run = run
            for module, name, patterns in self._patterns:
                vars(module)[name] = patterns.select(run)
            named = {name: tensors[key] for name, key in self._names.items()}
            with self._uploads, self._mode, self._inside():
                return torch.func.functional_call(whole, named, arguments, tie_weights=False)

        return torch.func.vmap(one_run, randomness="error")(stacked, self._runs, arguments)

    def _stack_patterns(self, by_run: Sequence[list[nn.Module]], always: bool) -> None:
        self._patterns: list[tuple[nn.Module, str, PatternStack]] = []
        for modules in zip(*by_run, strict=True):
            for name in [name for name, value in vars(modules[0]).items() if type(value) is Pattern]:
                patterns = [vars(module)[name] for module in modules]
                if always or len(set(patterns)) > 1:
                    self._patterns.append((modules[0], name, PatternStack(patterns)))


class Stack:
    """Its tensors keep their addresses, so that a captured step serves these runs while they train."""

    def __init__(self, states: Sequence[RunState], mode: StackingMode, inside: Mode = nullcontext) -> None:
        self.losses: Tensor  # of the latest step, with their graph
        self.draws = mode.draws
        self.parameters = [list(trained_parameters(state).values()) for state in states]
        row = self.parameters[0]
        self.weights = row[0].new_empty(len(states), sum(each.numel() for each in row))
        self.window = Window(states, self.weights.dtype)
        self._loss = states[0].loss
        self._model = model = StackedModel([state.model for state in states], mode, inside)
        self._stacked = dict(zip(map(id, row), segments(self.weights, row), strict=True))
        self._others = {key: each for key, each in model.tensors.items() if key not in self._stacked}
        for key, each in self._others.items():
            self._stacked[key] = each[0].new_empty(len(states), *each[0].shape)

    @property
    def written(self) -> list[Tensor]:
        return [
            self.weights,
            self.window.cursor,
            self.window.losses,
            *map(self._stacked.__getitem__, self._others),
        ]

    @torch.no_grad()
    def load(self) -> None:
        flatten(self.parameters, self.weights)
        for key, tensors in self._others.items():
            torch.stack(tensors, out=self._stacked[key])

    def losses_and_gradients(self, size: int, evaluation: int = 0) -> tuple[Tensor, list[Tensor | None]]:
        """At the window's cursor, on a batch of this size. One stacked gradient per trained parameter."""
        window = self.window
        # New leaves each time, since autograd ties a leaf to the stream on which it is first used.
        leaves = {
            id(p): self._stacked[id(p)].detach().requires_grad_(p.requires_grad) for p in self.parameters[0]
        }
        progress = window.current(window.progress) if self._loss.takes_progress else window.progress[0]
        self.draws.begin(functools.cache(lambda: window.current(window.keys)), evaluation)
        losses = self.losses = self._model.call(
            lambda *arguments: self._loss(*arguments).reshape(()),
            self._stacked | leaves,
            window.batch(size),
            progress,
        )
        wanted = [leaf for leaf in leaves.values() if leaf.requires_grad]
        found = iter(torch.autograd.grad(losses, wanted, torch.ones_like(losses), allow_unused=True))
        return losses.detach(), [next(found) if leaf.requires_grad else None for leaf in leaves.values()]

    def stacked(self, tensor: Tensor) -> Tensor:
        """For a parameter or buffer of the first run."""
        return self._stacked[id(tensor)]

    def store_weights(self) -> None:
        unflatten(self.weights, self.parameters)

    @torch.no_grad()
    def store_buffers(self) -> None:
        """The step may write to a frozen parameter as to a buffer, as for a mean teacher."""
        for key, tensors in self._model.tensors.items():
            if not (tensors[0].requires_grad and isinstance(tensors[0], nn.Parameter)):
                torch._foreach_copy_(tensors, self._stacked[key].unbind())
