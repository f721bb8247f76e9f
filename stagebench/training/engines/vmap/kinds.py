"""Tries a step under vmap, once for all runs whose steps make the same calls on the same constants."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import maybe_current_level
from torch._functorch.autograd_function import custom_function_call
from torch.overrides import TorchFunctionMode

from stagebench.training.checks.checkpoint import Checkpoint
from stagebench.training.checks.inspection import backward_nodes
from stagebench.training.engines.vmap.generated import Generated, is_worth_generating
from stagebench.training.engines.vmap.stack import Stack, trained_parameters, without_loop_warnings
from stagebench.training.process import torch_generators
from stagebench.training.run import RunState
from stagebench.user_code import failing_line, user_line
from stagebench_kernels.closeness import is_close, norm
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.modes import keywords_of, leaves
from stagebench_kernels.stacked.batching.counter_draws import draws_for
from stagebench_kernels.stacked.fallback import fall_back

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


def kind_of(state: RunState) -> Kind:
    """Raises Unsupported."""
    if {each.dtype for each in trained_parameters(state).values()} not in ({torch.float32}, {torch.float64}):
        raise Unsupported("the parameters are not all float32 or all float64")
    kinds = [_try(state, step) for step in state.order.one_of_each_size(state.step)]
    if kinds[0].reached != kinds[-1].reached:
        raise Unsupported("the short batch trains other parameters than the full one")
    generated = _generate(state) if is_worth_generating(state) else None
    return replace(kinds[0], draws_as_eager=all(kind.draws_as_eager for kind in kinds), generated=generated)


def overlap(tensors: list[Tensor]) -> bool:
    """A stack would give each of them a copy of its own."""

    def span(tensor: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()

    spans = sorted(span(tensor) for tensor in tensors if tensor.layout is torch.strided and tensor.numel())
    return any(start <= end for (_, end), (start, _) in itertools.pairwise(spans))


@contextmanager
def _undone(state: RunState) -> Iterator[None]:
    with Checkpoint(state), without_loop_warnings():
        try:
            yield
        finally:
            state.compiled.step.snapshot.restore()


class _Calls(TorchFunctionMode):
    """Lists the calls that make a tensor, but for custom Functions and what is inside a further transform."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Any, str]] = []  # each function, with its plain arguments and the shapes
        self.lines: list[str] = []

    def __enter__(self) -> "_Calls":
        self._level = maybe_current_level()
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = keywords_of(func, kwargs)
        result = func(*args, **kwargs)
        is_nested = not torch._C._is_fwd_grad_enabled() or maybe_current_level() != self._level
        if not is_nested and func is not custom_function_call and leaves(result, Tensor):
            given: list[Any] = leaves((args, kwargs), (Tensor, int, float, str))
            self.made.append((func, repr([x.shape if isinstance(x, Tensor) else x for x in given])))
            self.lines.append(user_line())
        return result


def _require_same_calls(plain: _Calls, stacked: _Calls) -> None:
    """A stacked weight is another object, without the attributes of the Parameter. Python can tell.

    The audit would miss a term as small as a penalty often is, though Adam makes much of one.
    """
    for at, (one, other) in enumerate(itertools.zip_longest(plain.made, stacked.made)):
        if one != other:
            reason = "the step makes other calls in a stack, as when it tests a parameter's attributes"
            raise Unsupported(reason, (plain if one else stacked).lines[at])


def _try(state: RunState, step: int) -> Kind:
    generator = torch_generators(state.device)[-1]
    draws = draws_for([generator.get_state()], state.device)
    plain_calls, stacked_calls, batch, clock = _Calls(), _Calls(), state.batch(step), state.clock(step)
    with _undone(state):
        try:
            stack = Stack([state], draws, lambda: stacked_calls, trial=True)
            losses, gradients = stack.evaluate_once([state], step - state.step)
        except Exception as error:  # the plain step has worked, so it is vmap that cannot
            unbatchable = Unsupported("the step cannot be batched", failing_line(error))
            raise error if isinstance(error, Unsupported) else unbatchable from None
    as_eager = not draws.count
    with _undone(state):
        with plain_calls:
            plain = state.loss(state.model, batch, clock).reshape(())
        if draws.count and state.device.type == "cpu":
            as_eager = torch.equal(generator.get_state(), draws.generators[0].get_state())
            as_eager &= is_close(losses[0], plain, 1e-5 * norm(plain) + 1e-7)
    _require_same_calls(plain_calls, stacked_calls)
    reached = tuple(gradient is not None for gradient in gradients)
    return Kind(reached, len(backward_nodes(losses)), draws.count, as_eager, stack.activation_bytes)


def _generate(state: RunState) -> Generated | None:
    """None if the compiler lacks one of the step's calls, or if its kernels do not give vmap's results."""

    def evaluate(generated: Generated | None, step: int) -> dict[int, Tensor]:
        draws = draws_for([torch_generators(state.device)[-1].get_state()] * 2, state.device)
        with _undone(state):
            stack = Stack([state] * 2, draws, generated=generated)
            losses, gradients = stack.evaluate_once([state] * 2, step - state.step)
        return {index: each for index, each in enumerate((losses, *gradients)) if each is not None}

    try:
        with _undone(state):
            generated = Generated(state)
        for step in state.order.one_of_each_size(state.step):
            found, expected = evaluate(generated, step), evaluate(None, step)
            sizes = {index: norm(each) for index, each in expected.items()}
            # A gradient that is zero in theory carries the others' rounding.
            noise = torch.stack([*sizes.values()][1:]).mean() / 100
            if found.keys() != expected.keys() or not all(
                is_close(found[index], expected[index], _TOLERANCE * (size + noise))
                for index, size in sizes.items()
            ):
                raise Unsupported("their result differs from PyTorch's")
    except Exception as error:  # also from Triton's compiler or the driver
        fall_back("generated kernels", error)
        return None
    return generated
