"""Several runs of one step as a single model, whose every tensor has a leading dimension of runs."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.training.checks.inspection import backward_nodes, saved_bytes
from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.window import Window, batch_size
from stagebench.training.run import BuiltinOptimizer, RunState, registered, tensor_tables
from stagebench.user_code import failing_line
from stagebench_kernels.attention.pattern_stack import PatternStack
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.stacked.batching.draws import Draws
from stagebench_kernels.stacked.batching.rules import StackingMode
from stagebench_kernels.stacked.batching.uploads import Uploads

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


def scatter(stacks: Iterable[Tensor], rows: Sequence[Sequence[Tensor]], runs: slice) -> None:
    """Back to those runs. Writes only what has changed: a constant may be expanded or mapped from a file."""
    for stacked, tensors in zip(stacks, zip(*rows[runs], strict=True), strict=True):
        if not torch.equal(stacked := stacked[runs].to(tensors[0].device), torch.stack(tensors)):
            torch._foreach_copy_(tensors, stacked.unbind())


class Stack:
    """The first run's modules do the computing. Restore their state afterwards: they are left changed.

    Its tensors keep their addresses, so that a captured step serves while these runs last.
    """

    def __init__(
        self,
        states: Sequence[RunState],
        draws: Draws,
        inside: Mode = nullcontext,
        generated: Any = None,
        trial: bool = False,
    ) -> None:
        """`inside` is entered around the loss. `generated` computes in vmap's place.

        A `trial` shows whether the step could take patterns that differ between runs.
        """
        first, models = states[0], [state.model for state in states]
        self.draws, self._inside, self._generated = draws, inside, generated
        self._model, self._loss = first.model, first.loss
        self._uploads = Uploads(draws.device) if draws.device.type == "cuda" else nullcontext()
        self._runs = torch.arange(len(models), device="cpu")  # where reading it makes no GPU wait
        self._rows, self._entries = list(map(registered, models)), tensor_tables(first.model)
        layers, patterns = list(first.model.modules()), [state.compiled.patterns for state in states]
        self._recurrent = [layer for layer in layers if isinstance(layer, nn.RNNBase)]
        self._patterns = [
            (layers[number], name, PatternStack(each))
            for number, name in patterns[0]
            if len(set(each := [own[number, name] for own in patterns])) > 1 or trial
        ]
        self._mode = StackingMode(draws)
        self._checked: set[int] = set()  # the batch sizes that have had a checked pass
        self.trained = row = list(trained_parameters(first).values())
        # A run's parameters lie end to end in one row, each padded with zeros.
        self.bounds = [0, *itertools.accumulate(-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in row)]
        self.segments = {id(x): slice(at, at + x.numel()) for x, at in zip(row, self.bounds, strict=False)}
        self.weights = row[0].new_zeros(len(states), self.bounds[-1])
        self.gradients = torch.zeros_like(self.weights)
        self.gradient_views = self.views_of(self.gradients)
        self.window = window = Window(states, self.weights.dtype)
        views = self.views_of(self.weights)
        others = {id(x): x.new_empty(len(models), *x.shape) for x in self._rows[0] if id(x) not in views}
        self.tensors = {id(x): (views if id(x) in views else others)[id(x)] for x in self._rows[0]}
        self.written = [self.weights, self.gradients, window.cursor, window.losses, *others.values()]
        self.activation_bytes = 0  # of the latest checked pass

    def load(self) -> None:
        gather(self.tensors.values(), self._rows)

    def store(self, runs: slice) -> None:
        scatter(self.tensors.values(), self._rows, runs)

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
        # The first pass on each size checks that the first run's Python keeps to the stack's tensors.
        own = [*self._rows[0], *(stack.patterns[0] for _, _, stack in self._patterns if len(self._rows) > 1)]
        self._mode.error = None
        with nullcontext() if size in self._checked else self._mode.checking(own, failing_line):
            losses = self._losses(self.tensors | leaves, window.batch(size), progress)
        if error := self._mode.error:  # or every run would follow one into its `except`
            raise Unsupported("the step catches an error that not every run need have", failing_line(error))
        if size not in self._checked:  # before the backward pass frees them
            self.activation_bytes = saved_bytes(backward_nodes(losses), list(self.tensors.values()))
            self._checked.add(size)
        # Of the sum, since a gradient given for the losses makes PyTorch import SymPy.
        found = iter(torch.autograd.grad(losses.sum(), [*leaves.values()], allow_unused=True))
        return losses, [next(found) if p.requires_grad else None for p in self.trained]

    def evaluate_once(self, states: Sequence[RunState], elapsed: int = 0, evaluation: int = 0) -> Evaluation:
        """From the runs' own tensors, `elapsed` steps after their next."""
        self.load()
        self.window.move_to(self.window.tables_for(states, range(elapsed, elapsed + 1)))
        return self.evaluate(batch_size(states[0], elapsed), evaluation)

    def _losses(self, tensors: dict[int, Tensor], *arguments: Any) -> Tensor:
        """With these in place of the model's own tensors."""
        for layer in self._recurrent:  # on a GPU it would ask stacked weights for their address
            vars(layer)["flatten_parameters"] = lambda: None

        def one_run(tensors: dict[int, Tensor], run: Tensor, arguments: Any) -> Tensor:
            self.draws.run = run
            for layer, name, patterns in self._patterns:
                vars(layer)[name] = patterns.select(run)
            for table, name, own in self._entries:
                table[name] = tensors[id(own)]
            with self._uploads, self._mode, self._inside():
                return self._loss(self._model, *arguments).reshape(())

        try:
            return torch.func.vmap(one_run, randomness="error")(tensors, self._runs, arguments)
        finally:
            for table, name, own in self._entries:
                table[name] = own
