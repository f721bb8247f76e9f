"""A step, recorded for one batch size."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ..ir.graph import FLOAT, Graph, Resident, Role
from ..ops.value import Builder
from ..passes.differentiate import gradients_of
from .checks import Checked
from .custom_functions import recording_functions
from .lowering.rules import require
from .measured import Reading
from .recorder import Recorder
from .sparse_tensors import dense_parts
from .stand_ins import StandIns, address


@dataclass(frozen=True)
class Step:
    """What there is to record."""

    loss: Callable[[tuple[Tensor, ...], Tensor], Tensor]  # (batch, progress)
    parameters: list[Tensor]
    buffers: list[Tensor]  # the tensors that it may write to
    data: tuple[Tensor, ...]  # a batch has their types, and rows of their shapes
    # By batch size, what Python's conditions on tensors came to in a real step.
    answers: Mapping[int, Sequence[int]] = field(default_factory=dict)
    buffers_vary: bool = False  # whether one that it only reads is no constant either, as in a stack of runs
    locate: Callable[[], str] = str  # gives the user's line that is running, for a refusal
    on_cpu: bool = False  # whether the plan is for the CPU, and so can call PyTorch
    outputs: Callable[[], list[Tensor]] = list  # gives further tensors that the loss has just made


@dataclass(frozen=True)
class Recording:
    graph: Graph  # recordings with equal graphs can share a plan
    tensors: list[Tensor]  # one for each of its residents
    patterns: list[Any]
    draws: bool  # whether the step draws random numbers
    sources: list[tuple[Tensor, Tensor]]  # tensors that constants came from, and what they held
    checked: Checked | None = None
    measures: bool = False  # whether the step has been handed stand-ins for floats, which it must not keep
    outputs: Sequence[Tensor] = ()  # where a step leaves those


def changed(sources: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    def same(now: Tensor, then: Tensor) -> bool:
        if torch.equal(now, then):
            return True
        return now.shape == then.shape and bool(((now == then) | (now != now) & (then != then)).all())

    return [(now, then) for now, then in sources if not all(map(same, dense_parts(now), dense_parts(then)))]


def record(step: Step, batch_size: int) -> Recording:
    """Raises Unsupported."""
    return record_sizes(step, [batch_size])[0]


def record_sizes(step: Step, batch_sizes: Sequence[int]) -> list[Recording]:
    """The recordings that one run takes turns with. What any of them writes is a constant in none."""
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in step.parameters):
        raise Unsupported("a parameter has a gradient hook")
    varying = set(map(address, step.buffers if step.buffers_vary else ()))
    reading = Reading()
    while True:
        buffers, known = [buffer for buffer in step.buffers if address(buffer) in varying], reading.known
        try:
            with reading.followed():
                attempts = [_record(step, buffers, size, reading) for size in batch_sizes]
        except Unsupported:
            if reading.known == known:
                raise
            continue
        written = {place for _, places in attempts for place in places}
        if not written:
            return [recording for recording, _ in attempts]
        if not written <= set(map(address, step.buffers)):
            raise Unsupported("the step writes to a tensor that is no buffer of the model")
        varying |= written  # they were taken for constants until the write, so the step is recorded again


def _output(stand_ins: StandIns, tensor: Tensor) -> Resident:
    require(tensor.dtype is FLOAT or not tensor.is_floating_point(), f"it keeps a tensor in {tensor.dtype}")
    home = stand_ins.builder.resident(torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
    return Resident(home.view, "state", stand_ins.value_of(tensor).view)


def _record(
    step: Step, buffers: list[Tensor], batch_size: int, reading: Reading
) -> tuple[Recording, dict[int, Tensor]]:
    builder = Builder()
    builder.device = step.data[0].device
    stand_ins = StandIns(builder)
    recorder = Recorder(stand_ins, step.answers.get(batch_size, ()), step.locate, step.on_cpu)
    recorder.reading = reading
    try:
        trained = [stand_ins.keep(parameter, trained=True) for parameter in step.parameters]
        homes = [stand_ins.keep(buffer, trained=False) for buffer in buffers]
        columns = [builder.new((batch_size, *column.shape[1:]), column.dtype) for column in step.data]
        progress = builder.new(())
        batch, clock = tuple(map(stand_ins.stand_in, columns)), stand_ins.stand_in(progress)
        with recording_functions(recorder) if step.on_cpu else nullcontext():
            with torch.enable_grad(), recorder:
                result = step.loss(batch, clock)
            loss = stand_ins.value_of(result).reshape()
            wanting = [each.view for each in (*trained, *builder.constants.values()) if each.tracked]
            gradients = gradients_of(builder, loss.view, wanting) if builder.backwards else {}
        updates = list(map(stand_ins.value_of, buffers))
        outputs = [_output(stand_ins, each) for each in step.outputs()]
    except Exception as error:
        if recorder.refusal is None:
            raise Unsupported(str(error) or type(error).__name__) from error
        raise recorder.refusal from recorder.refusal.__cause__
    finally:
        if drew := recorder.drew():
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
    loss, checked = recorder.checks.guarding(loss, trained)
    residents = {
        value.view.buffer: Resident(value.view, "parameter", None, gradients.get(value.view))
        for value in trained
    }
    for home, update in zip(homes, updates, strict=True):
        if update.tracked:
            raise Unsupported("a buffer keeps a step's autograd graph")
        written = None if update.view == home.view else update.view
        residents[home.view.buffer] = Resident(home.view, "state", written)
    residents |= {each.view.buffer: each for each in outputs}
    for buffer, value in builder.constants.items():
        role: Role = "outsider" if value.tracked else "constant"
        residents[buffer] = Resident(value.view, role, None, gradients.get(value.view))
    for tensor in builder.consulted:
        recorder.remember_source(tensor)
    inputs = tuple([column.view for column in columns]), progress.view
    graph = builder.into(Graph((), (), *inputs, tuple(residents.values()), loss.view))
    tensors, sources = [builder.tensors[buffer] for buffer in residents], list(recorder.sources.values())
    facts = (
        builder.draws > 0,
        sources,
        checked,
        reading.has_begun,
        [builder.tensors[x.view.buffer] for x in outputs],
    )
    return Recording(graph, tensors, builder.patterns, *facts), stand_ins.written
