"""Elementwise chains: their bits, on operands of any layout, and the passes through memory they save."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagebench.models import Gpt
from stagebench_kernels.compiler.cpu.binding import as_column, differentiate
from tests.native.harness import assert_matches_autograd, bound, weighed

# Each gives a [batch, heads, rows, columns] operand, or one that broadcasts to it, from a larger tensor.
LAYOUTS = {
    "dense": lambda x, r, c: x.flatten(1)[:, : 2 * r * c].reshape(-1, 2, r, c),
    "with gaps": lambda x, r, c: x[:, :, :r, 1 : c + 1],
    "every other": lambda x, r, c: x[:, :, :r, 1 : 2 * c : 2],
    "every third": lambda x, r, c: x[:, :, :r, : 3 * c : 3],
    "transposed": lambda x, r, c: x.flatten(2)[..., : r * c].unflatten(2, (c, r)).mT,
    "heads inside": lambda x, r, c: x.flatten(1)[:, : 2 * r * c].reshape(-1, r, 2, c).transpose(1, 2),
    "by row": lambda x, r, c: x[:, :, :r, :1],
    "by column": lambda x, r, c: x[:, :1, :1, :c],
    "by sample": lambda x, r, c: x[:, :1, :1, :1],
}
FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a / (b.abs() + 1),
    "neg": lambda a, _: -a,
    "copy": lambda a, _: a.clone(),
    "scale": lambda a, _: a * 0.3,
    "where": lambda a, b: torch.where(a < b, a, b * 2),
}
JOINS = {
    "side by side": lambda parts: torch.cat(parts, -1),
    "interleaved": lambda parts: torch.stack(parts, -1),
    "turned": lambda parts: torch.cat([part.mT for part in parts], -1),
}
earlier = st.integers(0, 5)


def on_native(function, x, slices, threads):
    """The gradient of w in sum(w * f(x)) is f(x)."""
    model = nn.ParameterList([torch.ones(function(x).shape)])
    binding = bound(model, lambda model, x: (model[0] * function(x)).sum(), (x,), slices)
    return differentiate(binding, [as_column(x)], np.arange(len(x)), 0.0, 0, 0, threads)[1][0]


@settings(max_examples=120)
@given(
    layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=1, max_size=4),
    program=st.lists(st.tuples(st.sampled_from(list(FUNCTIONS)), earlier, earlier), min_size=2, max_size=30),
    join=st.sampled_from(list(JOINS)),
    rows=st.sampled_from([1, 2, 7, 16, 37]),
    columns=st.sampled_from([1, 3, 5, 8, 12, 16, 50, 88, 1030]),
    slices=st.sampled_from([1, 2]),
    threads=st.sampled_from([1, 3]),
)
def test_arithmetic_has_the_bits_of_pytorch(
    isa, always_divided, layouts, program, join, rows, columns, slices, threads
):
    def function(x):
        values = [LAYOUTS[name](x, rows, columns) for name in layouts]
        for name, first, second in program:
            values.append(
                FUNCTIONS[name](values[-1 - first % len(values)], values[-1 - second % len(values)])
            )
        return JOINS[join]([each.expand(-1, 2, rows, columns) for each in values[-3:]])

    torch.manual_seed(0)
    x = (torch.rand(4, 2, rows, 3 * columns) + 0.5) * torch.randn(4, 2, rows, 3 * columns).sign()
    # Denormal numbers count as zero.
    torch.testing.assert_close(
        on_native(function, x, slices, threads), function(x), rtol=0, atol=1e-30, equal_nan=True
    )


def test_equal_products_cancel_exactly(isa):
    x = torch.randn(4, 2, 64)
    assert not on_native(lambda x: x[:, 0] * x[:, 1] - x[:, 1] * x[:, 0], x, 1, 1).any()


def next_token(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


@pytest.mark.parametrize(("width", "length", "slices"), [(32, 64, 2), (48, 21, 1), (16, 3, 4)])
def test_a_modern_transformer_matches_double_precision_autograd(width, length, slices, isa):
    torch.manual_seed(0)
    data = (torch.randint(29, (4, length)),)
    model = Gpt(29, width, norm=lambda width: nn.RMSNorm(width, 1e-6))
    assert_matches_autograd(model, next_token, data, slices, in_double=True)


def large_chains(model, loss, data, least):
    instructions = bound(model, loss, data).plan.graph.instructions
    return [each for each in instructions if each.op == "elementwise" and each.writes[0].size >= least]


def test_a_modern_block_has_one_chain_each_way_for_each_rotation_and_for_its_gate():
    chains = large_chains(Gpt(29, 32, layers=1), next_token, (torch.randint(29, (4, 64)),), least=4 * 64 * 16)
    assert [len(each.writes) for each in chains] == [2] * 6


def test_an_activation_by_hand_stores_only_its_costly_step_for_the_gradient():
    def loss(model, x):
        h = model[0](x)
        return weighed(model[1](0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h**3)))))

    model = nn.ModuleList([nn.Linear(8, 64), nn.Linear(64, 2)])
    forward, backward = large_chains(model, loss, (torch.randn(16, 8),), least=16 * 64)
    assert len(forward.writes) == 2 and len(backward.reads) == 3


def test_a_relu_before_a_pooling_gates_the_pooled_gradient():
    model = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    loss = lambda model, x: weighed(model(x))  # noqa: E731
    assert not large_chains(model, loss, (torch.randn(4, 1, 8, 8),), least=4 * 6 * 8 * 8)
