"""PyTorch's recurrent layers in operations that vmap can batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import Unsupported
from ..fallback import require_close, works
from ..recurrent import CELLS, WIDEST, Cell, State, reference_scan, triton_scan
from .draws import Draws, across_runs


def single_step(
    cell: Cell,
    draws: Draws,
    x: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    state = _step(cell, x, _as_state(hx), w_ih, w_hh, b_ih, b_hh)
    return state if len(state) > 1 else state[0]


def layers(
    cell: Cell, draws: Draws, x: Tensor, hx: Any, weights: Any, has_biases: Any, *options: Any
) -> tuple[Tensor, ...]:
    """Takes the arguments of torch.gru and its relatives."""
    if not isinstance(has_biases, bool):
        raise Unsupported("a packed sequence")
    depth, dropout, training, bidirectional, batch_first = options
    initial = _as_state(hx)
    directions = 2 if bidirectional else 1
    count, time = len(weights) // (depth * directions), 1 if batch_first else 0
    finals = []
    for layer in range(depth):
        if layer:
            x = (
                draws.dropout(x.movedim(time, 0).contiguous(), dropout, training).movedim(0, time)
                if dropout
                else x
            )
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own, state = weights[index * count : (index + 1) * count], tuple(each[index] for each in initial)
            output, state = _scan(cell, draws, x.flip(time) if direction else x, state, own, has_biases, time)
            outputs.append(output.flip(time) if direction else output)
            finals.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *(torch.stack(each) for each in zip(*finals, strict=True))


def _as_state(hx: Any) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _step(cell: Cell, x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> State:
    return cell(_linear(x, w_ih, b_ih), _linear(state[0], w_hh, b_hh), state)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """vmap's own rule adds the bias into a further tensor, and a step is bound by memory."""
    return F.linear(x, weight) if bias is None else F.linear(x, weight).add_(bias)


def _scan(
    cell: Cell, draws: Draws, x: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, time: int
) -> tuple[Tensor, State]:
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = rest[:2] if has_biases else (None, None)
    projection = rest[2:] if has_biases else rest
    has_kernel = x.is_cuda and x.dtype is torch.float32 and cell in (CELLS["gru"], CELLS["lstm"])
    # The kernel has no rule for a transform of the user's own, inside the stack's vmap.
    if (
        has_kernel
        and not projection
        and w_hh.shape[1] <= WIDEST
        and torch._C._functorch.maybe_current_level() == 1
    ):
        inputs, bias = (
            F.linear(x.movedim(time, 0), w_ih, b_ih),
            w_hh.new_zeros(len(w_hh)) if b_hh is None else b_hh,
        )
        states = across_runs(draws.run, _stacked_scan, inputs, w_hh, bias, torch.stack(state))
        return states[0, 1:].movedim(0, time), states[:, -1].unbind()
    outputs = []
    for step in x.unbind(time):
        state = _step(cell, step, state, w_ih, w_hh, b_ih, b_hh)
        for weight in projection:
            state = (F.linear(state[0], weight), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs, time), state


def _stacked_scan(inputs: Tensor, weight: Tensor, bias: Tensor, first: Tensor) -> Tensor:
    kind = (first.shape[1], first.shape[3], first.device)
    trusted = works("the recurrent layers' Triton kernel", kind, lambda: _compare_scans(*kind))
    return (triton_scan if trusted else reference_scan)(inputs, weight, bias, first)


@torch.enable_grad()
def _compare_scans(parts: int, width: int, device: torch.device) -> None:
    generator, gates, steps, batch = torch.Generator().manual_seed(0), (2 + parts) * width, 5, 19
    shapes = (
        (steps, batch, gates),
        (gates, width),
        (gates,),
        (parts, batch, width),
        (parts, steps + 1, batch, width),
    )
    *operands, cotangent = (torch.randn(2, *shape, generator=generator).to(device) for shape in shapes)
    operands[1] *= width**-0.5
    leaves = [each.requires_grad_() for each in operands]
    both = triton_scan(*leaves), reference_scan(*leaves)
    require_close(*((states, *torch.autograd.grad(states, leaves, cotangent)) for states in both))
