"""Recurrent cells, and whole scans of a stack of GRUs or LSTMs.

A scan takes the projected inputs [stack, steps, batch, gates * width], the hidden weight [stack, gates *
width, width] and bias, and the first state [stack, parts, batch, width], whose parts are h and an LSTM's c.
It gives every state, the first included: [stack, parts, steps + 1, batch, width].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

State = tuple[Tensor, ...]  # (h,), or (h, c) for an LSTM
Cell = Callable[[Tensor, Tensor, State], State]  # (projected input, projected h, state) -> the next state

# Each program reads the whole weight at every step, which a wider layer's would not stay in the cache for.
WIDEST = 256
_ROWS = 16


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (x_gates, x_new), (h_gates, h_new) = x.split(sizes, -1), h.split(sizes, -1)
    reset, update = (x_gates + h_gates).sigmoid_().chunk(2, -1)
    new = (x_new + reset * h_new).tanh_()
    return (new + update * (state[0] - new),)


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    write, forget, new, read = (x + h).chunk(4, -1)
    c = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * c.tanh(), c


CELLS: dict[str, Cell] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_tanh": lambda x, h, state: ((x + h).tanh(),),
    "rnn_relu": lambda x, h, state: ((x + h).relu(),),
}


def reference_scan(inputs: Tensor, weight: Tensor, bias: Tensor, first: Tensor) -> Tensor:
    cell, states = _lstm if first.shape[1] == 2 else _gru, [first.unbind(1)]
    for x in inputs.unbind(1):
        states.append(cell(x, torch.baddbmm(bias[:, None], states[-1][0], weight.mT), states[-1]))
    return torch.stack([torch.stack(part, 1) for part in zip(*states, strict=True)], 1)


def triton_scan(inputs: Tensor, weight: Tensor, bias: Tensor, first: Tensor) -> Tensor:
    """One launch forward and one backward, in float32."""
    return _Scan.apply(inputs, weight, bias, first)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, first: Tensor) -> Tensor:
        from .triton_recurrent import scan_forward

        stack, parts, batch, width = first.shape
        states = first.new_empty(stack, parts, inputs.shape[1] + 1, batch, width)
        states[:, :, 0] = first
        gates = first.new_empty(*inputs.shape[:3], 4 * width)
        _launch(scan_forward, states, gates, inputs.contiguous(), weight.mT.contiguous(), bias.contiguous())
        ctx.save_for_backward(states, gates, weight)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor, ...]:
        from .triton_recurrent import scan_backward

        states, gates, weight = ctx.saved_tensors
        direct = grad_states.contiguous()
        total = direct.clone()
        grad_inputs = gates.new_empty(*gates.shape[:3], weight.shape[1])
        # An LSTM adds its two projections, so they have one gradient.
        grad_hidden = grad_inputs if states.shape[1] == 2 else torch.empty_like(grad_inputs)
        _launch(scan_backward, states, gates, weight.contiguous(), direct, total, grad_inputs, grad_hidden)
        by_row = grad_hidden.flatten(1, 2)
        return grad_inputs, by_row.mT @ states[:, 0, :-1].flatten(1, 2), by_row.sum(1), total[:, :, 0]


def _launch(kernel: Any, states: Tensor, *tensors: Tensor) -> None:
    stack, parts, length, batch, width = states.shape
    columns = 16 if width <= 16 else 32 if width <= 32 else 64
    with torch.cuda.device_of(states):
        kernel[(-(-batch // _ROWS), stack)](
            states, *tensors, length - 1, batch,
            LSTM=parts == 2, WIDTH=width, ROWS=_ROWS, COLUMNS=columns, DEPTH=16, num_stages=2,
            maxnreg=255,  # left to itself, ptxas spills to reach a round number
        )  # fmt: skip
