"""Several runs of one step as a single model, whose every tensor has a leading dimension of runs."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.rules import CheckingMode, StackingMode
from stagebench.training.engines.vmap.uploads import Uploads
from stagebench.training.engines.vmap.window import Window, batch_size
from stagebench.training.inspection import backward_nodes, saved_bytes
from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench_kernels.attention.pattern import Pattern
from stagebench_kernels.attention.pattern_stack import PatternStack

Evaluation = tuple[Tensor, list[Tensor | None]]  # the losses, and a gradient per trained parameter

_ALIGNMENT = 4  # elements, so that a kernel can load 16 bytes of a weight at once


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


@torch.no_grad()
def gather(stacks: Iterable[Tensor], rows: Sequence[Sequence[Tensor]]) -> None:
    """Fills the stacked tensors from each run's row of its own."""
    for stacked, tensors in zip(stacks, zip(*rows, strict=True), strict=True):
        stacked.copy_(torch.stack(tensors))


def scatter(stacks: Iterable[Tensor], rows: Sequence[Sequence[Tensor]]) -> None:
    """Writes only what has changed: a constant may be expanded, memory-mapped or from inference mode."""
    for stacked, tensors in zip(stacks, zip(*rows, strict=True), strict=True):
        if not torch.equal(stacked := stacked.to(tensors[0].device), torch.stack(tensors)):
            torch._foreach_copy_(tensors, stacked.unbind())


def _entries(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Where its modules keep their parameters and buffers. A tied weight has several entries."""
    tables = (table for module in model.modules() for table in (module._parameters, module._buffers))
    return ((table, name, each) for table in tables for name, each in table.items() if each is not None)


def registered(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, each once."""
    return list({id(each): each for *_, each in _entries(model)}.values())


class StackedModel:
    """The first run's modules do the computing. Restore their state afterwards: they are left changed."""

    def __init__(self, models: Sequence[nn.Module], mode: StackingMode, inside: Mode = nullcontext) -> None:
        self.draws, self._model, self._mode, self._inside = mode.draws, models[0], mode, inside
        self._uploads = Uploads(mode.draws.device) if mode.draws.device.type == "cuda" else nullcontext()
        self._runs = torch.arange(len(models), device="cpu")  # where reading it makes no GPU wait
        self._rows = list(map(registered, models))
        # By the first run's own. `load` fills them.
        self.tensors = {id(each): each.new_empty(len(models), *each.shape) for each in self._rows[0]}
        self._entries = list(_entries(models[0]))
        self._recurrent = [module for module in models[0].modules() if isinstance(module, nn.RNNBase)]
        self._patterns: list[tuple[nn.Module, str, PatternStack]] = []
        for modules in zip(*(model.modules() for model in models), strict=True):
            for name in [name for name, value in vars(modules[0]).items() if type(value) is Pattern]:
                patterns = [vars(module)[name] for module in modules]
                if isinstance(mode, CheckingMode) or len(set(patterns)) > 1:
                    self._patterns.append((modules[0], name, PatternStack(patterns)))

    def load(self) -> None:
        gather(self.tensors.values(), self._rows)

    def store(self) -> None:
        scatter(self.tensors.values(), self._rows)

    def call(self, function: Callable[..., Tensor], tensors: dict[int, Tensor], *arguments: Any) -> Tensor:
        """`function(model, *arguments)` for each run, with these in place of the model's own tensors."""
        for module in self._recurrent:  # on a GPU it would ask stacked weights for their address
            vars(module)["flatten_parameters"] = lambda: None

        def one_run(tensors: dict[int, Tensor], run: Tensor, arguments: Any) -> Tensor:
            self.draws.run = run
            for module, name, patterns in self._patterns:
                vars(module)[name] = patterns.select(run)
            for table, name, own in self._entries:
                table[name] = tensors[id(own)]
            with self._uploads, self._mode, self._inside():
                return function(self._model, *arguments)

        try:
            return torch.func.vmap(one_run, randomness="error")(tensors, self._runs, arguments)
        finally:
            for table, name, own in self._entries:
                table[name] = own


class Stack(StackedModel):
    """In training. Its tensors keep their addresses, so that a captured step serves while these runs last."""

    def __init__(
        self,
        states: Sequence[RunState],
        mode: StackingMode,
        inside: Mode = nullcontext,
        generated: Any = None,
    ) -> None:
        """`generated` computes in vmap's place."""
        super().__init__([state.model for state in states], mode, inside)
        self._loss, self._generated = states[0].loss, generated
        self.activation_bytes = 0  # measured in a trial
        self.trained = row = list(trained_parameters(states[0]).values())
        # A run's parameters lie end to end in one row, each padded with zeros.
        self.bounds = [0, *itertools.accumulate(-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in row)]
        self.segments = {id(x): slice(at, at + x.numel()) for x, at in zip(row, self.bounds, strict=False)}
        self.weights = row[0].new_zeros(len(states), self.bounds[-1])
        self.gradients = torch.zeros_like(self.weights)
        self.gradient_views = self.views_of(self.gradients)
        self.window = window = Window(states, self.weights.dtype)
        views = self.views_of(self.weights)
        others = [stacked for key, stacked in self.tensors.items() if key not in views]
        self.written = [self.weights, self.gradients, window.cursor, window.losses, *others]
        self.tensors |= views

    def views_of(self, rows: Tensor) -> dict[int, Tensor]:
        """Of a tensor like `weights`: for each trained parameter, a stack of its shape."""
        return {id(x): rows[:, self.segments[id(x)]].view(len(rows), *x.shape) for x in self.trained}

    def flat(self, key: int) -> Tensor:
        """One of `tensors` as [runs, elements]."""
        is_trained = key in self.segments
        return (
            self.weights[:, self.segments[key]]
            if is_trained
            else self.tensors[key].view(len(self.weights), -1)
        )

    @torch.enable_grad()
    def evaluate(self, size: int, evaluation: int) -> Evaluation:
        """At the window's cursor, on a batch of this size. vmap's losses keep their graph."""
        window = self.window
        progress = window.current(window.progress) if self._loss.takes_progress else window.progress[0]
        if self._generated:
            return self._generated(self, size, progress)
        # New leaves each time, since autograd ties a leaf to the stream on which it is first used.
        leaves = {
            id(p): self.tensors[id(p)].detach().requires_grad_() for p in self.trained if p.requires_grad
        }
        self.draws.begin(functools.cache(lambda: window.current(window.keys)), evaluation)
        losses = self.call(
            lambda *arguments: self._loss(*arguments).reshape(()),
            self.tensors | leaves,
            window.batch(size),
            progress,
        )
        if isinstance(self._mode, CheckingMode):  # before the backward pass frees them
            self.activation_bytes = saved_bytes(backward_nodes(losses), list(self.tensors.values()))
        # Of the sum, since a gradient given for the losses makes PyTorch import SymPy.
        found = iter(torch.autograd.grad(losses.sum(), [*leaves.values()], allow_unused=True))
        return losses, [next(found) if p.requires_grad else None for p in self.trained]

    def evaluate_once(self, states: Sequence[RunState], elapsed: int = 0, evaluation: int = 0) -> Evaluation:
        """From the runs' own tensors, `elapsed` steps after their next."""
        self.load()
        self.window.move_to(self.window.tables_for(states, range(elapsed, elapsed + 1)))
        return self.evaluate(batch_size(states[0], elapsed), evaluation)
