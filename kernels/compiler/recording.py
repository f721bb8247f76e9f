"""A step, recorded for one batch size."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import Unsupported
from .graph import Graph
from .recorder import Recorder
from .stand_ins import StandIns, address
from .value import FLOAT, Value, empty


@dataclass(frozen=True)
class Step:
    """What there is to record."""

    loss: Callable[[tuple[Tensor, ...], Tensor], Tensor]  # (batch, progress)
    parameters: list[Tensor]
    buffers: list[Tensor]  # the tensors that it may write to
    data: tuple[Tensor, ...]  # a batch has their types, and rows of their shapes


@dataclass(frozen=True)
class Recording:
    graph: Graph
    batch_size: int
    columns: list[Value]
    progress: Value
    parameters: list[Value]  # the first residents
    updates: dict[int, Value]  # new contents of the residents that the step writes to, by buffer
    foreign: list[Value]
    loss: Value
    sources: list[tuple[Tensor, Tensor]]  # tensors that constants came from, and what they held

    def fingerprint(self) -> Hashable:
        updates = tuple([(buffer, value.view) for buffer, value in self.updates.items()])
        ends = self.batch_size, len(self.parameters), updates, self.loss.view, self.loss.tracked
        return self.graph.fingerprint(), ends, tuple([value.view for value in self.foreign])


def changed(sources: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    def same(now: Tensor, then: Tensor) -> bool:
        return now.shape == then.shape and bool(((now == then) | (now != now) & (then != then)).all())

    return [(now, then) for now, then in sources if not (torch.equal(now, then) or same(now, then))]


def record(step: Step, batch_size: int, inside: AbstractContextManager[Any] | None = None) -> Recording:
    """Raises Unsupported. `inside` is entered within the recorder, so it sees each call first."""
    return record_sizes(step, [batch_size], inside)[0]


def record_sizes(
    step: Step, batch_sizes: Sequence[int], inside: AbstractContextManager[Any] | None = None
) -> list[Recording]:
    """The recordings that one run takes turns with. What any of them writes is a constant in none."""
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in step.parameters):
        raise Unsupported("a parameter has a gradient hook")
    varying: set[int] = set()
    while True:
        buffers = [buffer for buffer in step.buffers if address(buffer) in varying]
        attempts = [_record(step, buffers, size, inside) for size in batch_sizes]
        written = {place for _, places in attempts for place in places}
        if not written:
            return [recording for recording, _ in attempts]
        if not written <= set(map(address, step.buffers)):
            raise Unsupported("the step writes to a tensor that is no buffer of the model")
        varying |= written  # they were taken for constants until the write, so the step is recorded again


def _record(
    step: Step,
    buffers: list[Tensor],
    batch_size: int,
    inside: AbstractContextManager[Any] | None,
) -> tuple[Recording, dict[int, Tensor]]:
    graph = Graph()
    stand_ins = StandIns(graph)
    recorder = Recorder(stand_ins)
    try:
        trained = [stand_ins.keep(parameter, trained=True) for parameter in step.parameters]
        homes = [stand_ins.keep(buffer, trained=False) for buffer in buffers]
        columns = [empty(graph, (batch_size, *column.shape[1:]), column.dtype) for column in step.data]
        progress = empty(graph, ())
        batch, clock = tuple(map(stand_ins.stand_in, columns)), stand_ins.stand_in(progress)
        with torch.enable_grad(), recorder, inside or nullcontext():
            result = step.loss(batch, clock)
        loss = stand_ins.value_of(result).reshape()
    except Exception as error:
        if recorder.refusal is None:
            raise Unsupported(str(error) or type(error).__name__) from error
        raise recorder.refusal from recorder.refusal.__cause__
    finally:
        drew = not torch.equal(torch.get_rng_state(), recorder.random_state)
        if drew:
            torch.set_rng_state(recorder.random_state)
        overwritten = changed(list(recorder.sources.values()))
        for tensor, before in overwritten:
            tensor.data.copy_(before)

    if recorder.refusal:
        raise recorder.refusal
    if drew or overwritten:
        raise Unsupported("the step changes the random generator or a tensor behind the recorder's back")
    if loss.dtype != FLOAT or not loss.tracked:
        raise Unsupported("the loss is no float32 function of the parameters")
    updates = {
        home.view.buffer: stand_ins.value_of(buffer) for home, buffer in zip(homes, buffers, strict=True)
    }
    if any(value.tracked for value in updates.values()):
        raise Unsupported("a buffer keeps a step's autograd graph")
    for tensor in graph.consulted:
        recorder.remember_source(tensor)
    sources = list(recorder.sources.values())
    recording = Recording(
        graph, batch_size, columns, progress, trained, updates, stand_ins.foreign, loss, sources
    )
    return recording, stand_ins.written
