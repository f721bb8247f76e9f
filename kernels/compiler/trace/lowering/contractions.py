"""Matrix products and other sums of products."""

from collections import Counter
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....einsum import explicit
from ...ops.grouped import grouped_product
from ...ops.products import matmul
from ...ops.reductions import sum_over
from ...ops.value import Value
from ..calls import listed
from .arithmetic import added
from .rules import composes, lowers, require
from .sparse_products import as_sparse, sparse_matmul


@lowers("matmul", "mm", "bmm", "mv", "dot", "vdot", torch.linalg.matmul)
def _matmul(a: Value, other: Value) -> Value:
    sparse = as_sparse(a)
    return matmul(a, other) if sparse is None else sparse_matmul(sparse, other)


@lowers(torch._grouped_mm)
def grouped_mm(a: Value, mat2: Value, offs: Value, bias: None = None, out_dtype: None = None) -> Value:
    require(
        (a.rank, mat2.rank, bias, out_dtype) == (2, 3, None, None), "other operands than rows and matrices"
    )
    return grouped_product(a, mat2, offs)


lowers(Tensor.__rmatmul__)(lambda a, other: matmul(other, a))
_outer = lowers("outer", "ger")(lambda a, vec2: a.unsqueeze(1) * vec2)


lowers("addmm", "baddbmm", "addmv")(partial(added, matmul))
lowers("addr")(partial(added, _outer))


def _arranged(x: Value, letters: str, *groups: str) -> Value:
    """Sums out the letters that no group has, and makes one axis of each group."""
    wanted = "".join(groups)
    x = sum_over(x, [axis for axis, letter in enumerate(letters) if letter not in wanted])
    lengths = dict(zip(letters, x.shape, strict=True))
    order = sorted(range(x.rank), key=lambda axis: wanted.find(letters[axis]))
    return x.permute(order).reshape(*(prod(lengths[letter] for letter in group) for group in groups))


def _distinct(lengths: dict[str, int], x: Value, term: str) -> tuple[Value, str]:
    """A view along the diagonals of repeated letters, without the axes that only broadcast."""
    strides: Counter[str] = Counter()
    for letter, length, stride in zip(term, x.shape, x.view.strides, strict=True):
        if length == lengths[letter]:
            strides[letter] += stride
    return x.restrided(tuple([lengths[c] for c in strides]), tuple(strides.values())), "".join(strides)


@lowers(torch.einsum)
def einsum(equation: str, *given: Any) -> Value:
    operands = listed(given)
    require(all(x.dtype == torch.float32 for x in operands), "a product of integer matrices")
    terms, output = explicit(equation, [x.rank for x in operands])
    axes = [pair for x, term in zip(operands, terms, strict=True) for pair in zip(term, x.shape, strict=True)]
    lengths = dict(sorted(axes, key=lambda pair: pair[1] != 1))
    (result, letters), *others = map(partial(_distinct, lengths), operands, terms)
    for index, (x, term) in enumerate(others, start=1):
        needed = output + "".join(later for _, later in others[index:])
        batch = "".join(c for c in letters if c in term and c in needed)
        inner = "".join(c for c in letters if c in term and c not in needed)
        left = "".join(c for c in letters if c not in term and c in needed)
        right = "".join(c for c in term if c not in letters and c in needed)
        factors = _arranged(result, letters, batch, left, inner), _arranged(x, term, batch, inner, right)
        with x.builder.exactly(len(operands) > 2):  # PyTorch may take them in another order
            product = matmul(*factors)
        letters = batch + left + right
        result = product.reshape(*(lengths[c] for c in letters))
    return _arranged(result, letters, *output)


lowers("addbmm")(partial(added, partial(einsum, "bij,bjk->ik")))


@composes(torch.tensordot)
def tensor_dot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    pairs = zip(*((range(-dims, 0), range(dims)) if isinstance(dims, int) else dims), strict=True)
    shared = {j % b.ndim: i % a.ndim for i, j in pairs}
    left, right = list(range(a.ndim)), [shared.get(j, a.ndim + j) for j in range(b.ndim)]
    return torch.einsum(a, left, b, right, [n for n in left + right if n not in shared.values()])


@composes("inner")
def inner(a: Tensor, other: Tensor) -> Tensor:
    return tensor_dot(a, other, ([-1], [-1])) if a.ndim and other.ndim else a * other


@composes(F.bilinear)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = (tensor_dot(input1, weight, ([-1], [1])) * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@composes("kron")
def kronecker(a: Tensor, other: Tensor) -> Tensor:
    rank = max(a.ndim, other.ndim)
    pairs = list(zip(*((1,) * (rank - x.ndim) + x.shape for x in (a, other)), strict=True))
    first = a.reshape([length for m, _ in pairs for length in (m, 1)])
    second = other.reshape([length for _, n in pairs for length in (1, n)])
    return (first * second).reshape([m * n for m, n in pairs])


@composes("cross")
def cross(a: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    dim = a.shape.index(3) if dim is None else dim
    return a.roll(-1, dim) * other.roll(1, dim) - a.roll(1, dim) * other.roll(-1, dim)


@composes("matrix_power", torch.linalg.matrix_power)
def matrix_power(x: Tensor, n: int) -> Tensor:
    require(n >= 1, "a power below 1")
    if n == 1:
        return x.clone()
    even = matrix_power(x @ x, n // 2)
    return even @ x if n % 2 else even


composes(torch.linalg.cross)(lambda a, other, *, dim=-1: cross(a, other, dim))
composes(torch.linalg.vecdot)(lambda x, y, *, dim=-1: (x * y).sum(dim))
composes("trace")(lambda x: x.diagonal().sum())
