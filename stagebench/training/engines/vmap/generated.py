"""A stack's loss and gradients from kernels that the compiler generates, in place of vmap's many launches."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from stagebench.training.engines.vmap.stack import Evaluation, Stack
from stagebench.training.run import RunState, registered
from stagebench.user_code import user_line
from stagebench_kernels.compiler.gpu.plan import build_plan
from stagebench_kernels.compiler.ir.graph import Graph
from stagebench_kernels.compiler.trace.recording import Step, record_sizes
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.precision import Precision

FEWEST_STEPS = 1000  # in a run's budget; a shorter job would end before the kernels were compiled


def is_worth_generating(state: RunState) -> bool:
    """It reads no clock and no cache, so that a repeated job takes the same kernels."""
    return state.device.type == "cuda" and (state.steps >= FEWEST_STEPS or state.loss.precision == "bf16")


@lru_cache(maxsize=64)
def _program(graph: Graph, full_batch: int, precision: Precision) -> Any:
    from stagebench_kernels.compiler.gpu.program import Program  # it imports Triton

    try:
        return Program(build_plan(graph, full_batch, precision))
    except NotImplementedError as lacking:
        raise Unsupported(f"there are none for {lacking}") from None


class Generated:
    """Recorded from one run. It serves all whose steps make the same calls on the same constants."""

    def __init__(self, state: RunState) -> None:
        """Raises Unsupported."""
        model, order, exact = state.model, state.order, replace(state.loss, precision="fp32")
        if state.compiled.patterns:
            raise Unsupported("each run may have a pattern of its own", state.loss.where)
        step = Step(
            partial(exact, model),
            [*model.parameters()],
            [*model.buffers()],
            state.data,
            buffers_vary=True,
            locate=user_line,
        )
        recordings = record_sizes(
            step, [size for size in (order.batch_size, order.rows % order.batch_size) if size]
        )
        if any(each.checked or each.draws for each in recordings):
            raise Unsupported("the step draws random numbers, or tests a tensor", state.loss.where)
        places = {id(tensor): place for place, tensor in enumerate(registered(model))}
        # By batch size: the program, and for each resident a constant or its place among the model's tensors.
        self._programs: dict[int, tuple[Any, list[int | Tensor]]] = {}
        for graph, tensors in ((each.graph, each.tensors) for each in recordings):
            # A constant is copied, since the run that it belongs to may go on to change it.
            residents = [
                places[id(x)] if id(x) in places else x.detach().to(state.device, copy=True).contiguous()
                for x in tensors
            ]
            self._programs[graph.batch_size] = (
                _program(graph, order.batch_size, state.loss.precision),
                residents,
            )

    def __call__(self, stack: Stack, size: int, progress: Tensor) -> Evaluation:
        """The gradients are the stack's own, which the next call overwrites."""
        runs, window, (program, residents) = len(progress), stack.window, self._programs[size]
        graph, batches, own = program.plan.graph, program.plan.batches, list(stack.tensors)
        given = {buffer: _shared(x, runs) for buffer, x in zip(batches.data, window.data, strict=True)}
        given[batches.cursor], given[batches.rows] = _shared(window.cursor, runs), window.rows.flatten(1)
        given[graph.progress.buffer] = progress[:, None]
        gradients = {}
        for resident, source in zip(graph.residents, residents, strict=True):
            if isinstance(source, Tensor):
                given[resident.view.buffer] = _shared(source, runs)
                continue
            given[resident.view.buffer] = stack.flat(own[source])
            if resident.gradient:
                given[resident.gradient.buffer] = stack.gradients[:, stack.segments[own[source]]]
                gradients[own[source]] = stack.gradient_views[own[source]]
        losses = given[graph.loss.buffer] = progress.new_empty(runs, graph.buffers[graph.loss.buffer].size)
        program.run(given)
        return losses[:, graph.loss.offset], [gradients.get(id(each)) for each in stack.trained]


def _shared(tensor: Tensor, runs: int) -> Tensor:
    """A contiguous tensor as every run's row."""
    return tensor.as_strided((runs, tensor.numel()), (0, 1))
