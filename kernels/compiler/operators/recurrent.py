"""One recurrent layer in one direction, on [batch, time, features]."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..value import Value, empty
from .products import packed, right_gradient, times_matrix
from .reductions import sum_over

if TYPE_CHECKING:
    from ..gradients import Gradients


class Cell(NamedTuple):
    """As recurrent.cpp numbers it, with the hidden-width vectors that one step keeps."""

    number: int
    saved: int


GRU, LSTM, TANH, RELU = Cell(0, 4), Cell(1, 6), Cell(2, 1), Cell(3, 1)


class Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None


def recurrent(
    cell: Cell, x: Value, weights: Weights, hidden: Value, memory: Value | None, reverse: bool = False
) -> tuple[Value, Value | None]:
    """Every step's hidden state, and an LSTM's last cell state."""
    graph = x.graph
    batch, length, width = *x.shape[:2], hidden.shape[1]
    inputs = times_matrix(x.contiguous(), weights.input.transpose(), weights.input_bias)
    memory, bias = (s and s.with_adjacent_columns() for s in (memory, weights.hidden_bias))
    outputs, previous = empty(graph, (batch, length, width)), empty(graph, (batch, length, width))
    saved = empty(graph, (batch, length, cell.saved * width))
    last_memory = memory and empty(graph, memory.shape)
    matrix, ints = weights.hidden, (cell.number, reverse)
    start = None if graph.scalars.get(hidden.view.buffer) == 0 else hidden.with_adjacent_columns()
    operands = inputs, packed(matrix.transpose()), bias, start, memory
    graph.emit("recurrent", operands, (outputs, previous, saved, last_memory), ints)

    def backward(gradients: Gradients, g: Value | None, g_memory: Value | None = None) -> None:
        upstream = (
            (g or outputs.zeros()).with_adjacent_columns(),
            g_memory and g_memory.with_adjacent_columns(),
        )
        d_inputs, d_hidden = empty(graph, inputs.shape), empty(graph, (batch, width))
        d_products = empty(graph, inputs.shape) if cell == GRU else None  # the others' equals d_inputs
        d_memory = memory and empty(graph, memory.shape)
        results = d_inputs, d_products, d_hidden, d_memory
        graph.emit(
            "recurrent_backward",
            (*upstream, packed(matrix), previous, saved),
            results,
            (*ints, hidden.tracked),
        )
        rows = (d_products or d_inputs).reshape(1, batch * length, -1)
        right = matrix.transpose().unsqueeze(0)
        gradients.add(right, right_gradient(previous.reshape(1, -1, width), right, rows))
        gradients.add(bias, sum_over(rows, (1,)).reshape(-1))
        gradients.add(inputs, d_inputs)
        gradients.add(hidden, d_hidden)
        if d_memory:
            gradients.add(memory, d_memory)

    results = (outputs, last_memory) if last_memory else (outputs,)
    graph.differentiate_with(backward, (inputs, matrix, bias, hidden, memory), results)
    return outputs, last_memory
