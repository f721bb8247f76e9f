"""One recurrent layer in one direction, on [batch, time, features]."""

from math import prod
from typing import Any, NamedTuple

from .operators import Result, define
from .products import right_gradient, times_matrix
from .reductions import sum_over
from .value import Call, Value

CELLS = "gru", "lstm", "rnn_tanh", "rnn_relu"  # PyTorch's names, as recurrent.cpp numbers them
GRU, LSTM, TANH, RELU = range(4)
_SAVED = {GRU: 4, LSTM: 6, TANH: 1, RELU: 1}  # vectors of the hidden width that one step keeps


class Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None


def recurrent(
    cell: int, x: Value, weights: Weights, hidden: Value | None, memory: Value | None, reverse: bool = False
) -> tuple[Value, Value | None]:
    """Every step's hidden state, and an LSTM's last cell state. Without `hidden`, it starts from zeros."""
    with x.builder.exactly():
        inputs = times_matrix(x.contiguous(), weights.input.transpose(), weights.input_bias)
    operands = inputs, weights.hidden.transpose(), weights.hidden_bias, hidden, memory
    outputs, _, _, last_memory = x.builder.emit("recurrent", *operands, cell=cell, reverse=reverse)
    return outputs, last_memory


def _results(inputs: Value, matrix: Value, *others: Any, cell: int, reverse: bool) -> list[Result | None]:
    """The states after and before each step, what the steps keep, and the last cell state."""
    steps, width, memory = inputs.shape[:2], matrix.shape[0], others[2]
    states = Result((*steps, width))
    return [states, states, Result((*steps, _SAVED[cell] * width)), memory and Result(memory.shape)]


def _gradient(call: Call, g: Value | None, _: None, __: None, g_memory: Value | None) -> list[Value]:
    (inputs, matrix, _bias, hidden, _memory), (outputs, previous, saved, _last) = call.inputs, call.outputs
    operands = g or outputs.zeros(), g_memory, matrix.transpose(), previous, saved
    by_inputs, by_products, by_hidden, by_memory = inputs.builder.emit(
        "recurrent_backward", *operands, **call.attributes, to_start=bool(hidden and hidden.tracked)
    )
    rows = (by_products or by_inputs).reshape(1, -1, inputs.shape[2])
    by_matrix = right_gradient(previous.reshape(1, -1, matrix.shape[0]), matrix.unsqueeze(0), rows)
    return [by_inputs, by_matrix.select(0, 0), sum_over(rows, (1,)).reshape(-1), by_hidden, by_memory]


def _backward_results(
    g: Value, _: Any, matrix: Value, *__: Any, cell: int, **___: bool
) -> list[Result | None]:
    """Only a GRU's recurrent products have another gradient than its inputs."""
    gates, state = Result((*g.shape[:2], matrix.shape[0])), Result((g.shape[0], g.shape[2]))
    return [gates, gates if cell == GRU else None, state, state if cell == LSTM else None]


define(
    "recurrent",
    results=_results,
    gradient=_gradient,
    products=lambda inputs, matrix, *_: 2 * prod(inputs[:2]) * prod(matrix),
)
define(
    "recurrent_backward",
    results=_backward_results,
    gradient="the gradient of a recurrent layer cannot be differentiated again",
    products=lambda g, memory, matrix, *_: 2 * prod(g[:2]) * prod(matrix),
)
