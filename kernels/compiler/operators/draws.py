"""Random tensors. Each call in a step has a stream of its own."""

from math import prod

import torch

from ..graph import Graph
from ..layout import Shape, inverse
from ..value import FLOAT, Value, empty


def draw(graph: Graph, distribution: str, shape: Shape, *reals: float) -> Value:
    """`distribution` is uniform, normal, dropout_mask (with its probability) or permutation."""
    if prod(shape) >= 2**32:
        raise NotImplementedError("2^32 random numbers in one call")
    flat = empty(graph, (prod(shape),), torch.int64 if distribution == "permutation" else FLOAT)
    graph.emit(distribution, (), (flat,), (graph.random_calls,), reals)
    graph.random_calls += 1
    return flat.reshape(*shape)


def draw_like(x: Value, distribution: str, *reals: float) -> Value:
    """Laid out in memory like x."""
    return draw(x.graph, distribution, x.permute(x.order).shape, *reals).permute(inverse(x.order))


def dropout(x: Value, p: float) -> Value:
    return x * draw_like(x, "dropout_mask", float(p)) if p > 0 else x
