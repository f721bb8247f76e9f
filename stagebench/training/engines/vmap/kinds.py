"""Tries a run's step under vmap, and finds which runs can share a stack."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stagebench.training.engines.vmap.counter_draws import draws_for
from stagebench.training.engines.vmap.fallback import fall_back
from stagebench.training.engines.vmap.generated import Generated, is_worth_generating
from stagebench.training.engines.vmap.rules import CheckingMode, StackingMode
from stagebench.training.engines.vmap.stack import (
    Evaluation,
    Stack,
    trained_parameters,
    without_loop_warnings,
)
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.trial import Trial
from stagebench.training.inspection import backward_nodes
from stagebench.training.state import RunState
from stagebench.training.streams import torch_generators
from stagebench.user_code import failing_line
from stagebench_kernels.errors import Unsupported

_TOLERANCE = 0.02  # of a gradient's norm: one ReLU may fall the other way, or an operand round so in bf16


@dataclass(frozen=True, eq=False)
class Kind:
    """Stands for one step. Runs that have the same object can be stacked."""

    reached: tuple[bool, ...]  # which trained parameters get a gradient
    operations: int
    draws: int
    draws_as_eager: bool
    activation_bytes: int  # of one run; vmap's attention keeps its weights, which PyTorch's does not
    generated: Generated | None = None

    @property
    def sources(self) -> list[tuple[Tensor, Tensor]]:
        return self.generated.sources if self.generated else []


def kind_of(state: RunState, snapshot: Snapshot) -> Kind:
    """Raises Unsupported."""
    if {each.dtype for each in trained_parameters(state).values()} not in ({torch.float32}, {torch.float64}):
        raise Unsupported("the parameters are not all float32 or all float64")
    kinds = [_try(state, step, snapshot) for step in state.order.one_of_each_size(state.step)]
    if kinds[0].reached != kinds[-1].reached:
        raise Unsupported("the short batch trains other parameters than the full one")
    generated = _generate(state, snapshot) if is_worth_generating(state) else None
    return replace(kinds[0], draws_as_eager=all(kind.draws_as_eager for kind in kinds), generated=generated)


def overlap(tensors: list[Tensor]) -> bool:
    """A stack would give each of them a copy of its own."""

    def span(tensor: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()

    spans = sorted(span(tensor) for tensor in tensors if tensor.layout is torch.strided and tensor.numel())
    return any(start <= end for (_, end), (start, _) in itertools.pairwise(spans))


def _try(state: RunState, step: int, snapshot: Snapshot) -> Kind:
    generator = torch_generators(state.device)[-1]
    draws = draws_for([generator.get_state()], state.device)
    mode = CheckingMode(draws, [*snapshot.parameters.values(), *snapshot.buffers.values()])
    with Trial(snapshot, state.device, values=True), without_loop_warnings():
        try:
            stack = Stack([state], mode)
            losses, gradients = stack.evaluate_once([state], step - state.step)
        except Exception as error:  # the plain step has worked, so it is vmap that cannot
            call = "a custom autograd Function" if "autograd.Function" in str(error) else "the step"
            raise mode.refusal or Unsupported(f"{call} cannot be batched", failing_line(error)) from None
    if mode.refusal:
        raise mode.refusal
    as_eager = not draws.count
    if draws.count and state.device.type == "cpu":
        with Trial(snapshot, state.device, values=True):
            plain = state.compute_loss(state.batch(step), step)
            as_eager = torch.equal(generator.get_state(), draws.generators[0].get_state())
            as_eager &= torch.allclose(plain, losses[0], rtol=1e-5, atol=1e-7)
    reached = tuple(gradient is not None for gradient in gradients)
    return Kind(reached, len(backward_nodes(losses)), draws.count, as_eager, stack.activation_bytes)


def _generate(state: RunState, snapshot: Snapshot) -> Generated | None:
    """None if the compiler lacks one of the step's calls, or if its kernels do not give vmap's results."""

    def evaluate(generated: Generated | None, step: int) -> Evaluation:
        mode = StackingMode(draws_for([torch_generators(state.device)[-1].get_state()] * 2, state.device))
        with Trial(snapshot, state.device, values=True), without_loop_warnings():
            return Stack([state] * 2, mode, generated=generated).evaluate_once([state] * 2, step - state.step)

    try:
        with Trial(snapshot, state.device):
            generated = Generated(state)
        for step in state.order.one_of_each_size(state.step):
            if not _agree(evaluate(generated, step), evaluate(None, step)):
                raise Unsupported("their result differs from PyTorch's")
    except Exception as error:  # also from Triton's compiler or the driver
        fall_back("generated kernels", error)
        return None
    return generated


def _agree(found: Evaluation, expected: Evaluation) -> bool:
    if [each is None for each in found[1]] != [each is None for each in expected[1]]:
        return False
    ours, plain = (
        [x.detach() for x in (losses, *others) if x is not None] for losses, others in (found, expected)
    )
    errors, sizes = (
        torch.stack(torch._foreach_norm(each)) for each in (torch._foreach_sub(ours, plain), plain)
    )
    # A gradient that is zero in theory carries the others' rounding.
    return bool((errors <= _TOLERANCE * (sizes + sizes[1:].mean() / 100)).all())
