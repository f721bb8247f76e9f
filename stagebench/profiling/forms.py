"""Four ways to compute attention, each as fast as we could write it, and the operands to try them on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stagebench.flops import PASSES, attention_flops
from stagebench_kernels.attention import Pattern, backends, dense, handover, sparse_attention
from stagebench_kernels.attention.autograd import attend_on
from stagebench_kernels.attention.call import Call
from stagebench_kernels.attention.reference import slots_of

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
DENSE, MASKED, GATHER, OURS = "dense SDPA", "masked SDPA", "gather", "sparse_attention"


@dataclass(frozen=True)
class Setup:
    batch: int
    heads: int
    head_size: int
    dtype: str = "float32"
    device: str = "cpu"

    @property
    def columns(self) -> int:
        return self.batch * self.heads * self.head_size

    def shape(self, length: int) -> tuple[int, ...]:
        return self.batch, self.heads, length, self.head_size

    def cast(self, x: Tensor) -> Tensor:
        return x.to(self.device, getattr(torch, self.dtype))


@dataclass(frozen=True)
class Problem:
    pattern: Pattern
    setup: Setup

    def operands(self) -> tuple[Tensor, ...]:
        """q, k and v, which require gradients, and a gradient for the result."""
        queries, keys = self.pattern.shape
        generator = torch.Generator().manual_seed(0)
        q, k, v, grad_out = (
            self.setup.cast(torch.randn(self.setup.shape(length), generator=generator))
            for length in (queries, keys, keys, queries)
        )
        return q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), grad_out

    def call(self, q: Tensor, k: Tensor, v: Tensor) -> Call:
        return Call(q, k, v, None, None, self.pattern, self.setup.head_size**-0.5)

    @property
    def handed_over(self) -> bool:
        """Whether sparse_attention gives it to the dense kernel."""
        one = self.setup.cast(torch.ones(()))
        if one.is_cuda:
            return backends.has_kernel(one) and handover.is_dense(self.pattern)
        q, v = (one.expand(self.setup.shape(length)) for length in self.pattern.shape)
        return backends.choose_backend(self.call(q, v, v)) is dense


@dataclass(frozen=True)
class Form:
    build: Callable[[Problem], Attend]
    pairs: Callable[[Problem], int]  # whose scores it computes
    bytes_per_pair: Callable[[Problem], int]  # a rough bound, to leave out what would not fit

    def flops(self, problem: Problem) -> int:
        """Of the forward and the backward pass."""
        return PASSES * attention_flops(self.pairs(problem), problem.setup.columns, problem.setup.columns)


def _masked(problem: Problem) -> Attend:
    mask = _additive(problem.pattern.to_mask(), problem)  # a boolean one would be converted on every call
    return lambda q, k, v: scaled_dot_product_attention(q, k, v, mask)


def _gather(problem: Problem) -> Attend:
    """Pads each query's keys to the longest list, and copies their rows with index_select."""
    pattern, heads = problem.pattern, problem.setup.batch * problem.setup.heads
    pair_queries, pair_keys = pattern.pairs
    lists = torch.full((_most_keys(pattern), pattern.shape[0]), -1)
    lists[slots_of(pair_queries), pair_queries] = pair_keys
    rows = (lists.clamp(min=0) + pattern.shape[1] * torch.arange(heads).view(-1, 1, 1)).to(
        problem.setup.device
    )
    padding = None if lists.min() >= 0 else _additive(lists >= 0, problem)

    def gathered(x: Tensor) -> Tensor:  # [heads, slots, queries, head size], the fastest order
        return x.flatten(0, 2).index_select(0, rows.flatten()).view(*rows.shape, -1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q.flatten(0, 1).unsqueeze(1) * gathered(k)).sum(3) * problem.setup.head_size**-0.5
        if padding is not None:
            scores = scores + padding
        return (scores.softmax(1).unsqueeze(3) * gathered(v)).sum(1).view(q.shape)

    return attend


def _ours(problem: Problem) -> Attend:
    return lambda q, k, v: sparse_attention(q, k, v, problem.pattern)


def _sparse_kernel(problem: Problem) -> Attend:
    if not backends.has_kernel(problem.setup.cast(torch.ones(()))):
        return _ours(problem)
    return lambda q, k, v: attend_on(backends.sparse_backend(q), problem.call(q, k, v))


def _additive(attends: Tensor, problem: Problem) -> Tensor:
    return problem.setup.cast(dense.additive_mask(attends, torch.float32))


def _most_keys(pattern: Pattern) -> int:
    return int(pattern.pairs[0].bincount().max())


def _all_pairs(problem: Problem) -> int:
    return math.prod(problem.pattern.shape)


def _padded_pairs(problem: Problem) -> int:
    return problem.pattern.shape[0] * _most_keys(problem.pattern)


def _our_pairs(problem: Problem) -> int:
    return _all_pairs(problem) if problem.handed_over else problem.pattern.pair_count


FORMS = {
    DENSE: Form(lambda problem: scaled_dot_product_attention, _all_pairs, lambda problem: 0),
    MASKED: Form(_masked, _all_pairs, lambda problem: 5),
    GATHER: Form(_gather, _padded_pairs, lambda problem: 16 * problem.setup.columns),
    OURS: Form(_ours, _our_pairs, lambda problem: 24 + 4 * problem.setup.batch * problem.setup.heads),
}
# Ours without the handover, to find out where it should be.
SPARSE_KERNEL = replace(FORMS[OURS], build=_sparse_kernel, pairs=lambda problem: problem.pattern.pair_count)
