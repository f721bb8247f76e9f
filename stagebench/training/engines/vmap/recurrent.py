"""PyTorch's recurrent layers in operations that vmap can batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagebench.training.engines.vmap.draws import Draws
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.source import user_line

State = tuple[Tensor, ...]  # (h,), or (h, c) for an LSTM
Cell = Callable[[Tensor, Tensor, State], State]  # (projected input, projected h, state) -> the next state


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (x_gates, x_new), (h_gates, h_new) = x.split(sizes, -1), h.split(sizes, -1)
    reset, update = (x_gates + h_gates).sigmoid().chunk(2, -1)
    new = (x_new + reset * h_new).tanh()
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
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def layers(
    cell: Cell, draws: Draws, x: Tensor, hx: Any, weights: Any, has_biases: Any, *options: Any
) -> tuple[Tensor, ...]:
    """Takes the arguments of torch.gru and its relatives."""
    if not isinstance(has_biases, bool):
        raise Unsupported("a packed sequence", user_line())
    depth, dropout, training, bidirectional, batch_first = options
    initial = (hx,) if isinstance(hx, Tensor) else tuple(hx)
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
            output, state = _scan(cell, x.flip(time) if direction else x, state, own, has_biases, time)
            outputs.append(output.flip(time) if direction else output)
            finals.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *(torch.stack(each) for each in zip(*finals, strict=True))


def _scan(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, time: int
) -> tuple[Tensor, State]:
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = rest[:2] if has_biases else (None, None)
    projection = rest[2:] if has_biases else rest
    outputs = []
    for step in x.unbind(time):
        state = cell(F.linear(step, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
        for weight in projection:
            state = (F.linear(state[0], weight), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs, time), state
