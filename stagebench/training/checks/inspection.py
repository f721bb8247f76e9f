"""Watches one real forward pass for its cost, for silent mistakes, and for what a recording would miss."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagebench.flops import PASSES, Argument, forward_flops
from stagebench.training.checks.broadcasts import (
    DIFFERENCES,
    PAIRED_LOSSES,
    check_paired_loss,
    check_row_by_row,
)
from stagebench.training.checks.mistakes import check_loss, reported
from stagebench.training.guard.values import storage_of
from stagebench.training.run import RunState
from stagebench.user_code import user_line
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.modes import keywords_of

_AUTOGRAD_CALLS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward", "grad")


@dataclass(frozen=True)
class StepProfile:
    rows: int
    flops: int  # of a step on those rows: 3 times the forward products, or once where no gradient flows
    operations: int  # in the backward pass
    elements: int  # that the forward pass's calls return
    activation_bytes: int  # what autograd keeps for the backward pass, parameters aside
    fewest_classes: int | None  # the smallest table that the step looks indices up in
    ignored_labels: frozenset[int]
    obstacle: Unsupported | None  # why only the eager engine is right


def inspect_forward(state: RunState, batch: tuple[Tensor, ...]) -> tuple[Tensor, StepProfile]:
    """The loss on this batch, ready for its backward pass, and what computing it showed."""
    watcher = _Watcher(batch)
    with reported(state.loss.function):
        with watcher:
            loss = state.compute_loss(batch)
        check_loss(loss)
    nodes = backward_nodes(loss)
    profile = StepProfile(
        rows=len(batch[0]),
        flops=watcher.flops,
        operations=len(nodes),
        elements=watcher.elements,
        activation_bytes=saved_bytes(nodes, [*state.model.parameters(), *state.model.buffers()]),
        fewest_classes=min(watcher.classes, default=None),
        ignored_labels=frozenset(watcher.ignored),
        obstacle=watcher.obstacle,
    )
    return loss, profile


class _Watcher(TorchFunctionMode):
    def __init__(self, batch: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.flops = 0
        self.elements = 0
        self.classes: set[int] = set()
        self.ignored: set[int] = set()
        self.obstacle: Unsupported | None = None
        self._rows = len(batch[0])
        self._device = batch[0].device.type
        self._targets = {id(column): column for column in batch}  # and what is made of them, row by row

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = keywords_of(func, kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", "")

        def argument(position: int, keyword: str, default: Any = None) -> Any:
            return args[position] if position < len(args) else kwargs.get(keyword, default)

        self._check_shapes(name.strip("_"), argument)
        if func is not torch.autograd.grad:  # which can be recorded, unlike reading `.grad`
            self._note_obstacle(name)
        result = func(*args, **kwargs)
        self._note_lookup(name, argument, result)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor):
            self.flops += forward_flops(name, argument, result) * (PASSES if first.requires_grad else 1)
            self.elements += 0 if first._is_view() else first.numel()
            from_targets = any(id(value) in self._targets for value in args)
            if from_targets and not first.requires_grad and first.shape[:1] == (self._rows,):
                self._targets[id(first)] = first
        return result

    def _check_shapes(self, name: str, argument: Argument) -> None:
        if name in PAIRED_LOSSES:
            check_paired_loss(name, argument(0, "input"), argument(1, "target"))
        elif name in DIFFERENCES:
            prediction, target = argument(0, "input"), argument(1, "other")
            if id(prediction) in self._targets:
                prediction, target = target, prediction
            if id(target) in self._targets and getattr(prediction, "requires_grad", False):
                check_row_by_row(name, prediction, target, self._rows)

    def _note_obstacle(self, name: str) -> None:
        if self.obstacle is not None:
            return
        if name in _AUTOGRAD_CALLS:
            self.obstacle = Unsupported(f"the step uses `{name}`", user_line())
        elif torch.is_autocast_enabled(self._device):
            self.obstacle = Unsupported("the step runs under autocast", user_line())

    def _note_lookup(self, name: str, argument: Argument, result: Any) -> None:
        if name in ("cross_entropy", "nll_loss"):
            scores = argument(0, "input")
            self.classes.add(scores.shape[min(scores.dim() - 1, 1)])
            self.ignored.add(argument(4, "ignore_index", -100))
        elif name in ("embedding", "embedding_bag"):
            tables = (argument(0, "weight"), argument(1, "weight"))
            self.classes.update(len(table) for table in tables if table.is_floating_point())
        elif name == "one_hot":
            self.classes.add(result.shape[-1])
        elif name in ("gather", "index_select", "scatter", "scatter_") and type(argument(1, "dim")) is int:
            self.classes.add((argument(0, "input").shape or (1,))[argument(1, "dim")])
        elif name == "__getitem__":
            index = argument(1, "")
            parts = zip(argument(0, "").shape, index if isinstance(index, tuple) else (index,), strict=False)
            self.classes.update(size for size, part in parts if id(part) in self._targets)


def saved_bytes(nodes: list[Any], weights: list[Tensor]) -> int:
    sizes = {storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in _saved_tensors(nodes)}
    for weight in weights:
        sizes.pop(storage_of(weight), None)
    return sum(sizes.values())


def backward_nodes(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:  # grows as it goes
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def _saved_tensors(nodes: list[Any]) -> Iterator[Tensor]:
    for node in nodes:
        kind: type = type(node)
        for name in _saved_attributes(kind):
            saved = getattr(node, name)
            for entry in saved if isinstance(saved, tuple | list) else (saved,):
                tensor = getattr(entry, "data", None)
                if isinstance(tensor, Tensor) and tensor.layout is torch.strided:
                    yield tensor


@functools.cache
def _saved_attributes(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))
