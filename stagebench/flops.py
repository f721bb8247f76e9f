"""How FLOPs are counted, for reports and profiles alike: two for each multiply-add of a matrix product."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagebench_kernels.einsum import explicit

Argument = Callable[..., Any]  # (position, name, default=None) -> the value
PASSES = 3  # a product that a gradient flows through is followed by one as large for each operand


def attention_flops(pairs: int, key_width: int, value_width: int) -> int:
    """Of a forward pass over so many pairs of a query and a key."""
    return 2 * pairs * (key_width + value_width)


def forward_flops(name: str, argument: Argument, result: Any) -> int:
    """Of one PyTorch call."""
    rule = _RULES.get(name.strip("_"))
    return 2 * rule(argument, result) if rule else 0


def _product(position: int, name: str) -> Callable[[Argument, Tensor], int]:
    """For a product that sums over the last dimension of the given operand."""
    return lambda argument, result: result.numel() * argument(position, name).shape[-1]


def _grouped_product(argument: Argument, result: Tensor) -> int:
    left, right = argument(0, "input"), argument(1, "mat2")
    return left.numel() * right.shape[-1] if left.dim() == 2 else result.numel() * left.shape[-1]


def _convolution(argument: Argument, result: Tensor) -> int:
    return result.numel() * argument(1, "weight")[0].numel()


def _transposed_convolution(argument: Argument, result: Tensor) -> int:
    return argument(0, "input").numel() * argument(1, "weight")[0].numel()


def _recurrent(argument: Argument, result: Any) -> int:
    packed = not isinstance(argument(3, "has_biases"), bool)
    weights = argument(3 if packed else 2, "params")
    return _rows(argument(0, "input")) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _cell(argument: Argument, result: Any) -> int:
    return _rows(argument(0, "input")) * (argument(2, "w_ih").numel() + argument(3, "w_hh").numel())


def _attention(argument: Argument, result: Tensor) -> int:
    query, key = argument(0, "query"), argument(1, "key")
    pairs = _pairs(query.shape[-2], key.shape[-2], argument(5, "is_causal", False))
    return attention_flops(math.prod(result.shape[:-2]) * pairs, query.shape[-1], result.shape[-1]) // 2


def _pairs(queries: int, keys: int, is_causal: bool) -> int:
    """Without those that a causal kernel skips, or sparse attention would be credited with them."""
    return sum(min(seen, keys) for seen in range(1, queries + 1)) if is_causal else queries * keys


def _sparse_attention(argument: Argument, result: Tensor) -> int:
    pairs = math.prod(result.shape[:-2]) * argument(3, "pattern").pair_count
    return attention_flops(pairs, argument(0, "q").shape[-1], result.shape[-1]) // 2


def _multi_head_attention(argument: Argument, result: Any) -> int:
    query, key, value = argument(0, "query"), argument(1, "key"), argument(2, "value")
    projections = (2 * query.numel() + key.numel() + value.numel()) * query.shape[-1]
    is_causal = argument(24, "is_causal", False)
    return projections + 2 * query[0].numel() * _pairs(len(query), len(key), is_causal)


def _einsum(argument: Argument, result: Tensor) -> int:
    """Contracts from left to right. A step that sums over nothing is no matrix product."""
    equation, first = argument(0, "equation"), argument(1, "operands")
    if not isinstance(equation, str):
        return 0
    count = equation.count(",") + 1
    operands = [argument(1 + i, "") for i in range(count)] if isinstance(first, Tensor) else first
    terms, output = explicit(equation, [operand.dim() for operand in operands])
    indices = [dict(zip(term, each.shape, strict=True)) for term, each in zip(terms, operands, strict=True)]
    total, current = 0, indices[0]
    for done, following in enumerate(indices[1:], 2):
        joined = {key: max(current.get(key, 1), following.get(key, 1)) for key in current | following}
        needed = set(output).union(*indices[done:])
        current = {key: size for key, size in joined.items() if key in needed}
        total += math.prod(joined.values()) if len(current) < len(joined) else 0
    return total


def _tensordot(argument: Argument, result: Tensor) -> int:
    return math.isqrt(argument(0, "a").numel() * argument(1, "b").numel() * result.numel())


def _rows(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


_RULES: dict[str, Callable[[Argument, Any], int]] = {
    **dict.fromkeys(("linear", "matmul", "linalg_matmul", "mm", "bmm", "mv", "dot"), _product(0, "input")),
    **dict.fromkeys(("addmm", "rmatmul"), _product(1, "mat1")),
    "grouped_mm": _grouped_product,
    "addmv": _product(1, "mat"),
    "baddbmm": _product(1, "batch1"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed_convolution),
    **dict.fromkeys(("gru", "lstm", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(("gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell"), _cell),
    "bilinear": lambda argument, result: result.numel() * argument(2, "weight")[0].numel(),
    "einsum": _einsum,
    "multi_head_attention_forward": _multi_head_attention,
    "scaled_dot_product_attention": _attention,
    "sparse_attention": _sparse_attention,
    "tensordot": _tensordot,
}
