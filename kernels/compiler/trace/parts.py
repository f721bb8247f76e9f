"""Records arithmetic without gradients in parts, between which other plans run.

Each part is a graph of its own. Its one column is a row of numbers: see `as_rows`. Its residents are memory
that the caller knows by a key. A resident with an update is only written, and any other is only read.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ir.graph import FLOAT, Graph, Resident
from ..ir.strides import View
from ..ops.python_floats import BITS, python_float
from ..ops.value import Builder
from ..passes.prune import prune
from .lowering.arithmetic import cast
from .lowering.rules import require
from .measured import in_python
from .recorder import Recorder
from .stand_ins import StandIns


class Carried(NamedTuple):
    """The key of memory that takes a buffer from one part to a later one."""

    buffer: int
    size: int
    dtype: torch.dtype


class Part(NamedTuple):
    graph: Graph
    keys: list[Any]  # for each resident: the caller's key, a Carried, or a constant tensor


_NUMBER = np.dtype([("single", np.float32), ("double", np.float64)])  # without padding: three floats


def as_rows(numbers: np.ndarray) -> np.ndarray:
    """A table of doubles, as the parts read it: each number as a float, and then as its own bits."""
    rows = np.empty(numbers.shape, _NUMBER)
    with np.errstate(over="ignore"):
        rows["single"], rows["double"] = numbers, numbers
    return rows.view(np.float32)


class PartsRecorder:
    """Its methods raise Unsupported or NotImplementedError."""

    def __init__(self, numbers: int) -> None:
        self._builder = builder = Builder()
        self._stand_ins = StandIns(builder)
        self._recorder = Recorder(self._stand_ins)
        self._row, self._progress = builder.new((1, 3 * max(numbers, 1))), builder.new(())
        self._numbers = self._stand_ins.stand_in(self._row)
        self._loaded: dict[int, Hashable] = {}  # keys, by buffer
        self._held: dict[Hashable, tuple[Tensor, View]] = {}  # each stand-in, and what its memory holds
        self._ends: list[tuple[int, int, dict[Hashable, View]]] = []  # of instructions and buffers; stores

    def load(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype, kept: bool) -> Tensor:
        """A stand-in for that memory. If it is `kept`, each part ends by storing what it wrote to it."""
        require(dtype in (FLOAT, torch.float64) or not dtype.is_floating_point, f"a tensor in {dtype}")
        value = self._builder.new(tuple(shape), BITS if dtype is torch.float64 else dtype)
        self._loaded[value.view.buffer], tensor = key, self._stand_ins.stand_in_as(value, dtype)
        if kept:
            self._held[key] = tensor, value.view
        return tensor

    def reload(self, key: Hashable) -> None:
        """For kept memory that something else has written since the last part."""
        if key in self._held:
            tensor = self._held[key][0]
            self.write(tensor, self.load(key, tensor.shape, tensor.dtype, kept=False))
            self._held[key] = tensor, self._stand_ins.value_of(tensor).view

    def number(self, column: int, dtype: torch.dtype) -> Tensor:
        if dtype is not torch.float64:
            return self._numbers[0, 3 * column]
        bits = self._row.narrow(1, 3 * column + 1, 2)
        return self._stand_ins.stand_in_as(python_float("float", [bits]), dtype)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self._recorder.call(function, *args, **kwargs)

    def round_to_bfloat16(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.stand_in(self._stand_ins.value_of(tensor).apply("bfloat16"))

    def write(self, target: Tensor, source: Tensor) -> None:
        if torch.float64 not in (target.dtype, source.dtype):
            contents = cast(self._stand_ins.value_of(source), target.dtype)
        elif target.dtype is torch.float64:
            contents = self._stand_ins.bits_of(self.cast(source, target.dtype, copy=False))
        else:
            contents = self._stand_ins.value_of(self.cast(source, target.dtype))
        # No buffer is written twice, so two tensors can stand for one.
        self._stand_ins.overwrite(target, contents, fresh=True)

    def cast(self, tensor: Tensor, dtype: torch.dtype, copy: bool = True) -> Tensor:
        if tensor.dtype is dtype and not copy:
            return tensor
        if not tensor.ndim and {tensor.dtype, dtype} == {FLOAT, torch.float64}:
            return self.call(in_python, "float", tensor, dtype=dtype)
        return self.call(Tensor.to, tensor, dtype, copy=True)

    def end_part(self) -> None:
        stores = {}
        for key, (tensor, before) in self._held.items():
            if (now := self._stand_ins.value_of(tensor).view) != before:
                stores[key], self._held[key] = now, (tensor, now)
        self._ends.append((len(self._builder.instructions), len(self._builder.buffers), stores))

    def parts(self) -> list[Part]:
        """From the last to the first, which then knows what the later ones need of it."""
        builder, parts = self._builder, []
        carried: dict[int, Carried] = {}
        starts = [(0, 0), *[end[:2] for end in self._ends]]
        for (start, first), (end, last, stores) in reversed(list(zip(starts, self._ends, strict=False))):
            stores = stores | {key: self._whole(n) for n, key in carried.items() if first <= n < last}
            written = [
                Resident(builder.new(view.shape, builder.value(view).dtype).view, "state", view)
                for view in stores.values()
            ]
            inputs = (self._row.view,), self._progress.view
            instructions = tuple(builder.instructions[start:end])
            graph = prune(Graph((), instructions, *inputs, tuple(written), loss=self._progress.view))
            needed = graph.results.union(*[each.needs for each in graph.instructions])
            read: dict[int, Any] = {}
            for n in sorted(needed - {self._row.view.buffer, self._progress.view.buffer}):
                if n in builder.tensors:
                    read[n] = builder.tensors[n]
                elif n < first:
                    read[n] = carried.setdefault(n, Carried(n, *builder.buffers[n]))
                elif n in self._loaded:
                    read[n] = self._loaded[n]
            residents = (*written, *[Resident(self._whole(n), "constant") for n in read])
            graph = graph._replace(buffers=tuple(builder.buffers), residents=residents)
            parts.append(Part(graph, [*stores, *read.values()]))
        return parts[::-1]

    def _whole(self, buffer: int) -> View:
        return View(buffer, 0, (self._builder.buffers[buffer].size,), (1,))
