"""bf16 plans against the reference. Where both round the same numbers, they agree as closely as in fp32."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagebench import train
from stagebench_kernels.precision import bf16_is_faster, rounding
from tests.native.harness import assert_function_matches, assert_matches_autograd, bound, weighed

matches = partial(assert_function_matches, precision="bf16")


def penalised(x, weight):
    (slope,) = torch.autograd.grad(weighed(F.linear(x, weight).square()), x, create_graph=True)
    return slope


ROUNDED = {
    "linear": (lambda x, w, b: F.linear(x, w, b).relu(), [(4, 3, 32), (18, 32), (18,)]),
    "a tied weight": (lambda x, w: (x @ w, x @ w.T), [(6, 16), (16, 16)]),
    "batched and broadcast": (lambda x, y: x @ y.mT, [(4, 2, 6, 16), (1, 2, 20, 16)]),
    "every other column": (lambda x, w: x[:, ::2].mm(w), [(6, 40), (20, 17)]),
    "a vector": (lambda x, w: x[0] @ w, [(4, 16), (16, 16)]),
    "an expanded depth": (lambda x, w: x.expand(4, 16) @ w, [(4, 1), (16, 16)]),
    "addmm": (lambda x, w, b: torch.addmm(b, x, mat2=w, beta=0.5, alpha=2), [(4, 16), (16, 16), (16,)]),
    "in place": (lambda x, w: x.clone().addmm_(x, w, beta=0), [(4, 16), (16, 16)]),
    "baddbmm": (lambda x, w: x.baddbmm(x, w), [(2, 4, 16), (2, 16, 16)]),
    "addbmm": (lambda x, w, b: b.addbmm(x, w), [(2, 4, 8), (2, 8, 16), (4, 16)]),
    "einsum": (lambda x, w: torch.einsum("...ij,kij->...k", x, w), [(4, 3, 4, 6), (16, 4, 6)]),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 1), [(4, 16, 9), (17, 16, 3), (17,)]),
    "groups": (lambda x, w: F.conv2d(x, w, padding="same", groups=2), [(4, 36, 3, 4), (32, 18, 3, 3)]),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2), [(4, 16, 3, 3), (16, 18, 2, 3), (18,)]),
    "a gradient in the loss": (penalised, [(4, 16), (16, 16)]),
}

UNTOUCHED = {
    "few inputs": (F.linear, [(16, 15), (32, 15)]),
    "few outputs": (torch.matmul, [(16, 32), (32, 15)]),
    "few channels": (F.conv2d, [(2, 3, 5, 5), (16, 3, 3, 3)]),
    "pooling": (lambda x: F.avg_pool2d(x, 4), [(2, 32, 8, 8)]),
    "distances": (lambda x, y: (torch.cdist(x, y), x.cov()), [(32, 16), (32, 16)]),
    "three factors": (lambda x, w: torch.einsum("ij,jk,kl", x, w, w), [(16, 16), (16, 16)]),
    "attention": (lambda x, m: F.scaled_dot_product_attention(x, x, x, m), [(2, 1, 16, 16), (16, 16)]),
    "a recurrent cell": (lambda x, w: torch.rnn_tanh_cell(x, x, w / 9, w / 9), [(16, 16), (16, 16)]),
}


def changes(function, shapes):
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with rounding("bf16"):
        rounded = weighed(function(*arguments))
    return bool(rounded != weighed(function(*arguments)))


@pytest.mark.parametrize("name", [*ROUNDED, *UNTOUCHED])
def test_a_call_rounds_where_the_reference_does(name, isa):
    case = (ROUNDED | UNTOUCHED)[name]
    for slices in (1, 2):
        matches(*case, slices=slices)
    assert changes(*case) == (name in ROUNDED)


def test_the_reference_rounds_both_operands_of_all_three_products():
    torch.manual_seed(0)
    x, w, g = (torch.randn(16, 16, dtype=torch.float64, requires_grad=True) for _ in range(3))
    with rounding("bf16"):
        y = x @ w
    a, b, c = (each.bfloat16().double() for each in (x, w, g))
    torch.testing.assert_close((y, *torch.autograd.grad(y, (x, w), g)), (a @ b, c @ b.T, a.T @ c))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_repeated_with_the_same_rounding(reentrant):
    torch.manual_seed(0)
    layer, x = nn.Linear(16, 16), torch.randn(4, 16, requires_grad=True)
    with rounding("bf16"):
        (wanted,) = torch.autograd.grad(weighed(layer(x)), layer.weight)
        weighed(checkpoint(layer, x, use_reentrant=reentrant)).backward()
    assert torch.equal(layer.weight.grad, wanted)


def test_the_reference_leaves_integer_and_sparse_products_alone():
    x = torch.arange(1000, 1256).reshape(16, 16)
    with rounding("bf16"):
        products = (
            torch.einsum("ij,jk", [x, x]),
            torch.matmul(input=x, other=x),
            x.double().to_sparse() @ x.double(),
        )
    assert all(torch.equal(each.long(), x @ x) for each in products)


def test_the_reference_works_under_vmap():
    torch.manual_seed(0)
    x, weights = torch.randn(5, 16), torch.randn(3, 16, 16)

    def loss(weight):
        with rounding("bf16"):
            return weighed(F.linear(x, weight))

    each = [torch.autograd.grad(loss(w), w)[0] for w in weights.clone().requires_grad_().unbind()]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(weights), torch.stack(each))


@settings(max_examples=25)
@given(m=st.integers(1, 110), k=st.integers(16, 70) | st.integers(500, 600), n=st.integers(16, 140))
def test_products_of_any_size(isa, m, k, n):
    matches(F.linear, [(m, k), (n, k), (n,)])


@settings(max_examples=15)
@given(
    sizes=st.tuples(st.integers(1, 6), st.integers(16, 40), st.integers(16, 70), st.integers(3, 7)),
    taps=st.integers(1, 3),
    stride=st.integers(1, 2),
    padding=st.integers(0, 2),
)
def test_convolutions_of_any_size(isa, sizes, taps, stride, padding):
    samples, inputs, outputs, side = sizes
    shapes = [(samples, inputs, side, side), (outputs, inputs, taps, taps), (outputs,)]
    matches(partial(F.conv2d, stride=stride, padding=padding), shapes)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_rounds_its_projections_alone(need_weights, isa):
    def loss(model, x):
        output, weights = model(x, x, x, need_weights=need_weights)
        return weighed((output, weights) if need_weights else output)

    torch.manual_seed(0)
    model, data = nn.MultiheadAttention(32, 2, batch_first=True), (torch.randn(2, 16, 32),)
    # An activation that differs in its last bit may round the other way.
    assert_matches_autograd(model, loss, data, tolerance=5e-4, precision="bf16")


def test_a_machine_that_multiplies_pairs_gets_them(isa):
    model, data = nn.Linear(16, 16), (torch.randn(4, 16),)
    plan = bound(model, lambda model, x: weighed(model(x)), data, precision="bf16").plan
    assert any(each.op == "pair" for each in plan.graph.instructions) == bf16_is_faster()
    assert isa == "avx512" or not bf16_is_faster()


def test_a_run_with_checkpointing_trains_as_one_without():
    def losses(forward):
        data = (torch.linspace(-1, 1, 256).reshape(16, 16),)
        loss = lambda model, x: forward(model, x).square().mean()  # noqa: E731
        return train(lambda: nn.Linear(16, 16), data, loss, epochs=3, engine="eager", precision="bf16")[
            0
        ].losses

    assert list(losses(partial(checkpoint, use_reentrant=False))) == list(losses(nn.Module.__call__))
